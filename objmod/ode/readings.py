"""Reading a field's switches at a point, and evaluating the field with some of them held."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Shaped

from objmod.core.jax_internals.interpreting import Plan, essential, evaluate, marks_of, narrowed
from objmod.core.jax_internals.jaxprs import input_and_output_types
from objmod.ode.switches import COMPARISONS, ROUNDINGS, Switch
from objmod.ode.unreached import unknown_derivatives


class Reading(NamedTuple):
    """What one switch does at one point."""

    level: Float[Array, "*values"]  # it is continuous, and the switch flips where it has some value
    mode: Any  # it changes on reaching such a value, and again on leaving it, from either side
    side: Shaped[Array, "*values"]  # it changes where the switch's result does
    result: Any


def _order(a: Any, b: Any) -> Array:
    return jnp.greater(a, b).astype(np.int8) - jnp.less(a, b).astype(np.int8)


def _place(x: Any) -> Array:
    return jnp.nan_to_num(jnp.floor(x) + jnp.ceil(x))


def _read_lookup(knots: Array, x: Array, index: Array) -> Reading:
    def knot(index: Array) -> Array:
        index = jnp.clip(index, 0, knots.shape[-1] - 1)
        if knots.ndim == 1:
            return knots[index]
        return jnp.take_along_axis(knots, index[..., None], -1)[..., 0]

    below, above = knot(index - 1), knot(index)
    level = x - jnp.where(abs(x - below) < abs(x - above), below, above)
    return Reading(level, 2 * index - (below == x) + (above == x), index, index)


def _lead(values: Array, axis: int) -> Array:
    """The gap between the two largest, with a sign that goes by their places, and so can change."""
    values = jnp.moveaxis(values, axis, -1)
    pair = jnp.take_along_axis(values, jnp.sort(jax.lax.top_k(stop_gradient(values), 2)[1]), -1)
    return pair[..., 0] - pair[..., 1]


def _read(switch: Switch, inputs: list[Any], results: list[Any]) -> Reading:
    name, result = switch.name, jnp.asarray(results[0])
    x, *others = (jnp.asarray(value) for value in inputs)
    if switch.is_turn:
        halves = {"sin": x / math.pi + 0.5, "cos": x / math.pi}
        mode = [_order(value, 0) for value in (x, *others)]
        return Reading(x, jnp.nan_to_num(jnp.floor(halves[name])) if name in halves else mode, x, x)
    if name in COMPARISONS | {"max", "min", "abs", "sign"}:
        other = others[0] if others else jnp.zeros_like(x)
        side = x > other if switch.is_kink else jnp.nan_to_num(result)
        return Reading(x - other, _order(x, other), side, result)
    if name == "clamp":
        middle, high = others
        mode = _order(middle, x) + _order(middle, high)
        return Reading(middle - stop_gradient(middle), mode, jnp.zeros_like(mode), result)
    if name in ROUNDINGS:
        return Reading(x, _place(x + 0.5 * (name == "round")), jnp.nan_to_num(result), result)
    if name == "rem":
        quotient = jnp.nan_to_num(jnp.round((x - result) / others[0]))
        return Reading(x / others[0], [quotient, result == 0, result < 0], quotient, result)
    if name == "searchsorted" and len(others) == 1 and x.shape[:-1] in ((), result.shape):
        return _read_lookup(x, others[0], result)
    if name in ("argmax", "argmin") and x.shape[switch.axis] != 1:
        return Reading(_lead(x if name == "argmax" else -x, switch.axis), result, result, result)
    # It is plain where any other lookup flips, but not how that place moves.
    indices = [index for index in results if not jnp.issubdtype(index.dtype, jnp.inexact)]
    cause = sum(jnp.sum(x) for x in (x, *others) if jnp.issubdtype(x.dtype, jnp.floating))
    level = unknown_derivatives(True, jnp.broadcast_to(cause, indices[0].shape))
    return Reading(level, indices, indices[0], result)


def _note(switch: Switch, run: Callable[..., Any], inputs: list[Any], _: Any) -> Any:
    results = run(*inputs)
    return results, _read(switch, inputs, results)


def _hold(switch: Switch, run: Callable[..., Any], inputs: list[Any], hint: Any) -> Any:
    (is_held, earlier), (result, *others) = hint, run(*inputs)
    held = earlier.result
    if switch.name == "rem":  # the earlier value, with the derivatives of the earlier quotient
        unwrapped = inputs[0] - earlier.side * inputs[1]
        held += unwrapped - stop_gradient(unwrapped)
    elif switch.name == "abs":
        held = jnp.where(earlier.side, inputs[0], -inputs[0])
    elif switch.name in ("max", "min"):
        held = jnp.where(earlier.side == (switch.name == "max"), *inputs)
    elif jnp.shape(result) != is_held.shape:  # such as a sort, whose level is not known either
        return [result, *others], None
    return [jnp.where(is_held, held, result), *others], None


class Reader:
    """Some switches of the jaxpr `field`. Each method takes that jaxpr's inputs.

    Where switches depend on the time alone, the arrays of `y` may be `None`.
    """

    def __init__(self, field: Any, plan: Plan, is_kept: Callable[[Switch], Any]):
        self.field, self.plan = field, narrowed(plan, is_kept)
        self.switches: list[Switch] = marks_of(self.plan)

    def __bool__(self) -> bool:
        return bool(self.switches)

    def _only(self, pick: Callable[[Reading], Any]) -> Callable[..., Any]:
        def read(*inputs: Any) -> Any:
            return [*map(pick, evaluate(self.field, self.plan, inputs, _note)[1])]

        return essential(read, input_and_output_types(self.field)[0])

    @functools.cached_property
    def modes(self) -> Callable[..., Any]:
        return self._only(lambda reading: reading.mode)

    @functools.cached_property
    def readings(self) -> Callable[..., list[Reading]]:
        return self._only(lambda reading: reading._replace(mode=None))

    def levels(self, *inputs: Any) -> Float[Array, " values"]:
        return joined([reading.level for reading in self.readings(*inputs)])

    def may_follow(self, readings: Sequence[Reading]) -> Bool[np.ndarray, " values"]:
        """Which values could flip only because another has."""
        flags = [switch.reads_switch for switch in self.switches]
        return np.repeat(flags, [reading.side.size for reading in readings])

    def holding(
        self, is_held: Bool[Array, " values"], earlier: Sequence[Reading], *inputs: Any
    ) -> list[Any]:
        """The field's outputs, where the values that are held stay as they were `earlier`."""
        hints = [*zip(_by_switch(is_held, earlier), stop_gradient([*earlier]), strict=True)]
        return evaluate(self.field, self.plan, inputs, _hold, hints)[0]


def joined(arrays: Sequence[Array]) -> Shaped[Array, " values"]:
    return jnp.concatenate([array.ravel() for array in arrays])


def _by_switch(flags: Bool[Array, " values"], readings: Sequence[Reading]) -> list[Array]:
    """The inverse of `joined`."""
    parts = jnp.split(flags, np.cumsum([reading.side.size for reading in readings])[:-1])
    return [part.reshape(reading.side.shape) for part, reading in zip(parts, readings, strict=True)]


def flipped(first: Sequence[Reading], second: Sequence[Reading]) -> Bool[Array, " values"]:
    return joined([a.side != b.side for a, b in zip(first, second, strict=True)])


def mixed(
    is_first: Bool[Array, " values"], first: Sequence[Reading], second: Sequence[Reading]
) -> list[Reading]:
    def mix(flags: Array, a: Reading, b: Reading) -> Reading:
        def pick(x: Any, y: Any) -> Any:
            return jnp.where(flags, x, y) if x.shape == a.side.shape else x

        return a._replace(side=pick(a.side, b.side), result=pick(a.result, b.result))

    return [*map(mix, _by_switch(is_first, first), first, second)]


def differ(first: Any, second: Any) -> Bool[Array, ""]:
    """Whether any of two sets of modes do."""
    flags = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.any(a != b), first, second))
    return functools.reduce(jnp.logical_or, flags)
