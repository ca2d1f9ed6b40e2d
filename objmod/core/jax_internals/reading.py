"""Reading a jaxpr: what it holds, and whether two have the same operations."""

from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax.extend.core as jex
import numpy as np
from jax.extend.linear_util import WrappedFun

from objmod.core.closures.fingerprints import Identity, fingerprint
from objmod.core.jax_internals.jaxprs import is_jaxpr


def weak_conversions(jaxpr: Any) -> list[tuple[Any, Any]]:
    """The old and the new dtype wherever a weakly typed variable is converted to another."""
    found = [pair for inner in jex.subjaxprs(jaxpr) for pair in weak_conversions(inner)]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "convert_element_type" and isinstance(eqn.invars[0], jex.Var):
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval
            if old.weak_type and old.dtype != new.dtype:
                found.append((old.dtype, new.dtype))
    return found


def _equations(jaxpr: Any) -> list[Any]:
    inner = [eqn for called in jex.subjaxprs(jaxpr) for eqn in _equations(called)]
    return [*jaxpr.eqns, *inner]


class Nested(NamedTuple):
    """The jaxprs that one operation holds: a body, or else branches."""

    jaxprs: list[Any]
    runs: int | None  # how often it runs one, if that is known
    copies: int  # how often the lowered program spells one out


def nested_in(jaxpr: Any) -> list[Nested]:
    found = []
    for eqn in jaxpr.eqns:
        name, jaxprs = eqn.primitive.name, [*jex.jaxprs_in_params(eqn.params)]
        if name == "scan":
            length = eqn.params["length"]
            unroll = min(eqn.params["unroll"] or length, length)
            found.append(Nested(jaxprs, length, length and unroll + length % unroll))
        elif name == "while" or name.startswith("objmod_solve"):
            found.append(Nested(jaxprs, None, 1))
        elif jaxprs:
            found.append(Nested(jaxprs, 1, 1))
    return found


def holds_custom_vjp(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "custom_vjp_call" for eqn in _equations(jaxpr))


def holds_checks(jaxpr: Any) -> bool:
    """Whether it calls `checkify.check`."""
    return any(type(effect).__name__ == "ErrorEffect" for effect in jaxpr.effects)


def outward_effects(jaxpr: Any) -> set[Any]:
    """Its effects, but for that of making a `jax.Ref`, which lowering a primitive sees to."""
    return {x for x in jaxpr.effects if type(x).__name__ != "InternalMutableArrayEffect"}


def axis_of(effect: Any) -> Hashable | None:
    """The name of the map or mesh axis, if the effect says that an operation uses one."""
    return effect.name if type(effect).__name__ == "NamedAxisEffect" else None


def collective_axes(jaxpr: Any) -> tuple[Hashable, ...]:
    """The names of the axes outside a jaxpr along which it exchanges values."""
    effects = {
        effect
        for eqn in _equations(jaxpr)
        if eqn.primitive.name != "axis_index" and not any(jex.jaxprs_in_params(eqn.params))
        for effect in eqn.effects & jaxpr.effects
    }
    return tuple(sorted({*map(axis_of, effects)} - {None}, key=repr))


def jaxpr_fingerprint(jaxpr: Any) -> tuple[Hashable, set[str]]:
    """Equal for jaxprs of equal operations; and the primitives whose functions it leaves out."""
    left_out: set[str] = set()
    return _operations(jaxpr, left_out, {}), left_out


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
                constants = tuple(map(Identity, getattr(value, "consts", ())))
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
