"""The value at a time that a solve did not reach: NaN, with NaN for each derivative that uses it.

A plain NaN will not do. As a constant its gradient is zero, and as a factor it also spoils the
gradient of a loss that leaves it out. So it is a primitive: an unknown function of a *stand-in*,
a weighted sum of the inputs that the solver gives in place of each such state. Its derivatives are
that function times tangents and cotangents, the *factors*: NaN, or zero if a factor is.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from objmod.core.base.kinds import is_inexact
from objmod.core.jax_internals.primitives import as_array, define_primitive, is_linear, is_zero
from objmod.ode.failure import Report, batch_elementwise, succeeded
from objmod.ode.inputs import Inputs
from objmod.ode.step import State


def _value(is_unknown: Any, stand_in: Any, *factors: Any) -> list[Any]:
    is_used = functools.reduce(jnp.logical_and, [factor != 0 for factor in factors], is_unknown)
    with jax.debug_nans(False):  # under `disable_jit`, it would stop at a NaN that is not chosen
        return [jnp.where(is_used, jnp.nan, jnp.zeros_like(stand_in))]


def _jvp(primals: Any, tangents: Any) -> Any:
    terms = [
        [*primals, tangent] if place == 1 else [*primals[:place], tangent, *primals[place + 1 :]]
        for place, tangent in enumerate(tangents)
        if not is_zero(tangent)
    ]
    return [_unknown(*primals)], [functools.reduce(jnp.add, [_unknown(*term) for term in terms])]


def _transpose(bars: Any, *operands: Any) -> Any:
    swapped = [as_array(bars[0]) if is_linear(x) else x for x in operands]
    return [_unknown(*swapped) if is_linear(x) else None for x in operands]


_unknown_p = define_primitive(
    "objmod_unknown",
    run=_value,
    types=lambda is_unknown, stand_in, *factors: ([stand_in], set()),
    batch=lambda *given: batch_elementwise(_unknown_p, *given),
    jvp=_jvp,
    transpose=_transpose,
)


def _unknown(*operands: Any) -> Any:
    return _unknown_p.bind(*operands)[0]


def unknown_derivatives(is_unknown: Any, cause: Array, order: int = 1) -> Array:
    """Zeros whose derivatives of that order in `cause` are NaN where they are flagged, and used."""
    if jnp.iscomplexobj(cause):
        parts = (unknown_derivatives(is_unknown, x, order) for x in (cause.real, cause.imag))
        return jax.lax.complex(*parts)
    still = jax.lax.stop_gradient(cause)
    change = jnp.where(jnp.isfinite(still), cause - jnp.nan_to_num(still), 0)
    return _unknown(is_unknown | (jnp.zeros_like(still) != 0), still, *[change] * order)


def cause_of(arrays: State, start: Array) -> Array:
    """A `cause` of the type of `start`, which depends on it and on each of `arrays`."""
    return sum((jnp.sum(x.real).astype(start.dtype) for x in arrays), start)


def _total(number: int, array: Any, is_weighted: bool) -> Float[Array, ""]:
    real = array.real + math.pi * array.imag if jnp.iscomplexobj(array) else array
    real = real.astype(jnp.float32)
    if is_weighted:
        weights = jnp.sqrt(jax.lax.iota(jnp.float32, array.size) + math.e * (number + 1))
        real *= weights.reshape(array.shape)
    return jnp.sum(real)


def with_stand_ins(
    inputs: Inputs, ys: State, report: Report, is_weighted: bool = True, keeps_last: bool = True
) -> State:
    """`ys`, where the states that were not reached depend on all the `inputs`.

    With `keeps_last`, the last is the state at which the solve ended, as at an event.

    The weights are irrational, so that tangents such as (1, -1) do not cancel. A gradient needs
    none, since only zero or NaN is pulled back.
    """
    arrays = filter(is_inexact, [*inputs.y0, inputs.ts, *inputs.args])
    stand_in = sum(_total(number, array, is_weighted) for number, array in enumerate(arrays))

    def replaced(y: Any) -> Any:
        rows = jnp.arange(y.shape[0]).reshape(-1, *[1] * (y.ndim - 1))
        is_reached = (rows < report.reached) | keeps_last & (rows == y.shape[0] - 1) & succeeded(
            report.status
        )
        both_parts = stand_in * (1 + 1j) if jnp.iscomplexobj(y) else stand_in
        return jnp.where(is_reached, y, jnp.astype(both_parts, y.dtype))

    return [*map(replaced, ys)]


def mark_unreached(ys: State, is_reached: Bool[Array, " times"]) -> State:
    """`ys` that hold stand-ins, with NaN at each time that was not reached."""

    def mark(y: Any) -> Any:
        if jnp.iscomplexobj(y):
            return jax.lax.complex(mark(y.real), mark(y.imag))
        is_known = is_reached.reshape(-1, *[1] * (y.ndim - 1)) | (jnp.zeros_like(y) != 0)
        return jnp.where(is_known, y, 0) + _unknown(~is_known, y)

    return [*map(mark, ys)]
