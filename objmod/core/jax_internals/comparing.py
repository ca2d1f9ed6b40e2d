"""Whether two jaxprs have the same operations."""

from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

import jax.extend.core as jex
import numpy as np
from jax.extend.linear_util import WrappedFun

from objmod.core.closures.fingerprints import Identity, fingerprint
from objmod.core.closures.links import contents, is_small_array
from objmod.core.jax_internals.jaxprs import is_jaxpr


def jaxpr_fingerprint(jaxpr: Any) -> tuple[Hashable, set[str]]:
    """Equal for jaxprs of equal operations; and the primitives whose functions it leaves out."""
    left_out: set[str] = set()
    return _operations(jaxpr, left_out, {}), left_out


def inner_constants(jaxpr: Any) -> list[Any]:
    """The arrays that the jaxprs inside this one have closed over."""
    found, seen = [], set()
    for outer in (pending := [jaxpr]):
        for eqn in outer.eqns:
            for inner in filter(is_jaxpr, eqn.params.values()):
                found += getattr(inner, "consts", ())
                pending += [] if id(inner) in seen else [inner]
                seen.add(id(inner))
    return found


def _constant(array: Any) -> Hashable:
    return contents(array) if is_small_array(array) else Identity(array)


def _operations(jaxpr: Any, left_out: set[str], known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def use(atom: Any) -> Hashable:
        if isinstance(atom, jex.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    def define(variables: Sequence[Any]) -> Hashable:
        numbers.update({variable: len(numbers) + i for i, variable in enumerate(variables)})
        return tuple(variable.aval for variable in variables)

    def parameter(primitive: str, value: Any) -> Hashable:
        if is_jaxpr(value):
            if id(value) not in known:
                constants = tuple(map(_constant, getattr(value, "consts", ())))
                known[id(value)] = _operations(value, left_out, known), constants
            return known[id(value)]
        if isinstance(value, tuple | list):
            return tuple(parameter(primitive, item) for item in value)
        if isinstance(value, WrappedFun | FunctionType):
            return left_out.add(primitive)
        return fingerprint(value)

    parts = [define([*jaxpr.constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        options = tuple((n, parameter(eqn.primitive.name, v)) for n, v in eqn.params.items())
        operands = tuple(map(use, eqn.invars))
        parts.append((eqn.primitive, options, eqn.ctx, operands, define(eqn.outvars)))
    return *parts, tuple(map(use, jaxpr.outvars))
