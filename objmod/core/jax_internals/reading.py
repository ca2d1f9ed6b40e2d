"""Reading what a jaxpr holds."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.extend.core as jex


def weak_conversions(jaxpr: Any) -> list[tuple[Any, Any]]:
    """The old and the new dtype wherever a weakly typed variable is converted to another."""
    found = [pair for inner in jex.subjaxprs(jaxpr) for pair in weak_conversions(inner)]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "convert_element_type" and isinstance(eqn.invars[0], jex.Var):
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval
            if old.weak_type and old.dtype != new.dtype:
                found.append((old.dtype, new.dtype))
    return found


# Operations that only call a jaxpr, with the parameter that holds it.
_CALLS = dict.fromkeys(["jit", "remat2", "checkpoint", "eval_jaxpr"], "jaxpr")
_CALLS |= dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
# Under the flags `jax_remat3` and `jax_custom_vjp3`, one primitive holds an object for each.
_NEW_STYLE = {
    "RematTraced": "remat2",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}


def name_of(eqn: Any) -> str:
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name
    name = type(eqn.params["_prim"]).__name__
    return _NEW_STYLE.get(name, name)


def called_by(eqn: Any) -> Any:
    """The jaxpr that an operation calls on its operands, if that is all that it does."""
    name = name_of(eqn)
    if name not in _CALLS:
        return None
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.params.get(_CALLS[name])
    held = eqn.params["_prim"]
    jaxpr = held.jaxpr if name == "remat2" else held.traced.jaxpr
    return jaxpr if len(getattr(jaxpr, "jaxpr", jaxpr).invars) == len(eqn.invars) else None


def _equations(jaxpr: Any) -> list[Any]:
    hidden = [called_by(eqn) for eqn in jaxpr.eqns if eqn.primitive.name == "call_hi_primitive"]
    called = [*jex.subjaxprs(jaxpr), *[getattr(x, "jaxpr", x) for x in hidden if x is not None]]
    return [*jaxpr.eqns, *[eqn for inner in called for eqn in _equations(inner)]]


def operation_names(jaxpr: Any) -> set[str]:
    """Those of all its operations, however deep."""
    return {*map(name_of, _equations(jaxpr))}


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
