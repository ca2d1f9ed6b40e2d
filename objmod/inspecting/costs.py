"""Counting the floating-point operations of a jaxpr, by XLA's cost analysis."""

import functools
from typing import Any, NamedTuple

import jax

from objmod.core.jax_internals.jaxprs import input_and_output_types, pruned, replay
from objmod.core.jax_internals.reading import nested_in


class Flops(NamedTuple):
    number: float
    is_complete: bool  # if not, a loop of unknown length was counted as one step


def count_flops(jaxpr: Any) -> Flops:
    """XLA counts a loop's body once, so the other steps of each scan are added."""
    used, _ = pruned(jaxpr, len(jaxpr.outvars), len(jaxpr.invars))
    missed = _missed(used)
    return Flops(_by_xla(used) + missed.number, missed.is_complete)


def _missed(jaxpr: Any) -> Flops:
    total, is_complete = 0.0, True
    for jaxprs, runs, copies in nested_in(jaxpr):
        inner = [*map(_missed, jaxprs)]
        is_complete &= runs is not None and all(flops.is_complete for flops in inner)
        if runs is None:
            total += sum(flops.number for flops in inner)
        else:  # of several branches, XLA counts the dearest
            total += runs * max(flops.number for flops in inner)
            total += (runs - copies) * _by_xla(jaxprs[0]) if runs != copies else 0
    return Flops(total, is_complete)


def _by_xla(jaxpr: Any) -> float:
    types, _ = input_and_output_types(jaxpr)
    lowered = jax.jit(functools.partial(replay, jaxpr)).lower(*types)
    # Some backends analyse only what they have compiled.
    analysis: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    return max(analysis.get("flops", 0), 0)
