"""Letting checkify's automatic checks see inside a field, although they skip over a primitive.

A second solve looks for the first point at which each kind of check would fail, and the field is
then evaluated there in plain sight. Nothing uses the result. So unless checkify has added its
checks to that evaluation, it is all dropped, and as a rule the second solve is not even traced.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from objmod.core.jax_internals.array_types import stacked_type
from objmod.core.jax_internals.jaxprs import replay
from objmod.core.jax_internals.primitives import define_primitive, lanes_first
from objmod.lifting.debugging import is_checking_numbers, is_jit_disabled
from objmod.ode import forward
from objmod.ode.crossings import Point
from objmod.ode.equation import Equation
from objmod.ode.failure import Status
from objmod.ode.inputs import Inputs
from objmod.ode.system import System, choose, default_promotion, read_row, reusable
from objmod.ode.trial import step_between

_KINDS = checkify.nan_checks, checkify.div_checks, checkify.index_checks


def _offenders(system: System, inputs: Inputs) -> Point:
    """For each kind, the first point of a step that was kept, or that ended the solve."""

    def offends(kind: Any, point: Point) -> Any:
        checked = checkify.checkify(functools.partial(replay, system.equation.field), kind)
        try:
            error, _ = checked(*system.field_inputs(*point, inputs.args))
        except (ValueError, NotImplementedError):  # if checkify is at work, it says so itself
            error = None
        flags = [leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf) == jnp.bool_]
        return functools.reduce(jnp.logical_or, flags, jnp.zeros_like(point.t, bool))

    def one_round(carry: Any) -> Any:
        trial = forward.next_trials(system, inputs, carry[0])
        (progress, record), step = forward.advance(system, inputs, carry[0], trial), trial.step
        points = step_between(system, inputs, step.y0, step.t0, step.t1)[1]
        points = jax.tree.map(lambda *rows: jnp.stack(rows), *points)
        counts, found = record.accepted | (progress.status != Status.RUNNING), []
        for kind, (is_found, point) in zip(_KINDS, carry[1], strict=True):
            flags = jax.lax.map(functools.partial(offends, kind), points) & counts
            first = jax.tree.map(functools.partial(read_row, row=jnp.argmax(flags)), points)
            found.append((is_found | flags.any(), choose(flags.any() & ~is_found, first, point)))
        return progress, found

    none = [(jnp.zeros_like(inputs.ts[0], bool), Point(inputs.y0, inputs.ts[0]))] * len(_KINDS)
    start = forward.start(system, inputs)[0], none
    _, found = jax.lax.while_loop(lambda x: x[0].status == Status.RUNNING, one_round, start)
    return jax.tree.map(lambda *rows: jnp.stack(rows), *[point for _, point in found])


def _run(*leaves: Any, problem: tuple[Equation, Any], lanes: int) -> list[Any]:
    equation, tree = problem
    search = functools.partial(_offenders, System(equation))
    for _ in range(lanes):
        search = jax.vmap(search)
    with default_promotion():
        return jax.tree.leaves(search(tree.unflatten(leaves)))


def _types(*avals: Any, problem: tuple[Equation, Any], lanes: int) -> Any:
    inputs = problem[1].unflatten(avals)
    return [stacked_type(x, len(_KINDS), lanes) for x in (*inputs.y0, inputs.limits.hmax)], set()


def _batch(axis: Any, leaves: Any, dims: Any, *, problem: Any, lanes: int) -> Any:
    is_mapped = any(dim is not None for dim in dims)
    if is_mapped:
        leaves = [lanes_first(axis, leaf, dim) for leaf, dim in zip(leaves, dims, strict=True)]
    outputs = _offenders_p.bind(*leaves, problem=problem, lanes=lanes + is_mapped)
    return outputs, [0 if is_mapped else None] * len(outputs)


_offenders_p = define_primitive("objmod_offenders", run=_run, types=_types, batch=_batch)


def show_offenders(equation: Equation, inputs: Inputs) -> None:
    # JAX drops nothing that has an effect or a symbolic shape, and the debugging modes run it all.
    is_symbolic = not all(isinstance(n, int) for x in jax.tree.leaves(inputs) for n in jnp.shape(x))
    has_effects = any(jaxpr.effects for jaxpr in equation.jaxprs)
    if is_symbolic or has_effects or is_jit_disabled() or is_checking_numbers():
        return
    inputs = jax.lax.stop_gradient(inputs)
    leaves, tree = jax.tree.flatten(inputs)
    *y, t = _offenders_p.bind(*map(reusable, leaves), problem=(equation, tree), lanes=0)
    system = System(equation)
    jax.lax.map(
        lambda x: replay(equation.field, *system.field_inputs(x[0], x[1], inputs.args)), (y, t)
    )
