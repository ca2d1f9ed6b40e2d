"""Choosing the steps of one lane. Nothing here is differentiated: steps count as given.

The rules are those of Hairer, Norsett and Wanner, "Solving Ordinary Differential Equations I",
section II.4. A step's *ratio* is its estimated error over the error that is allowed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from objmod.ode.step import State, Step, Time
from objmod.ode.system import Inputs, Limits, System, direction

_ORDER = 5
# A safety of 0.8 tries no more steps than the usual 0.9, since it rejects fewer, and errs less.
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.8, 0.2, 10.0


def norm(errors: State, scales: Sequence[Any], dtype: Any) -> Float[Array, ""]:
    """The root mean square of `errors / scales`, where no error is within any scale."""
    total, size = jnp.zeros((), dtype), 0
    for error, scale in zip(errors, scales, strict=True):
        total += jnp.sum(jnp.where(error == 0, 0, jnp.abs(error) / scale) ** 2).astype(dtype)
        size += error.size
    return jnp.sqrt(total / jnp.maximum(jnp.asarray(size, dtype), 1))


def allowed_errors(system: System, limits: Limits, sizes: State) -> State:
    def allowed(size: Array, aval: Any) -> Array:
        # Far below the dtype's precision, more steps only gather more rounding errors.
        rtol = jnp.maximum(limits.rtol.astype(size.dtype), float(jnp.finfo(aval.dtype).eps) / 16)
        return limits.atol.astype(size.dtype) + rtol * size

    return [*map(allowed, sizes, system.state_types)]


def error_ratio(system: System, limits: Limits, step: Step, is_shortest: Bool[Array, ""]) -> Time:
    """The step's ratio, which is infinite if anything is not finite.

    At a jump in the field even the shortest step may miss a tight tolerance, since time is only so
    fine. It passes if half of its digits are right, which those at a singularity are not.
    """
    sizes = [jnp.maximum(jnp.abs(a), jnp.abs(b)) for a, b in zip(step.y0, step.y1, strict=True)]
    scales = [
        jnp.maximum(allowed, is_shortest * (1 + size) * float(jnp.finfo(size.dtype).eps) ** 0.5)
        for allowed, size in zip(allowed_errors(system, limits, sizes), sizes, strict=True)
    ]
    errors = [e + 0 * size for e, size in zip(step.error, sizes, strict=True)]  # NaN if y overflows
    ratio = norm(errors, scales, step.t0.dtype)
    return jnp.where(jnp.isnan(ratio), jnp.inf, ratio)


def shortest_step(ts: Float[Array, " times"], *times: Time) -> Time:
    """The shortest step that is sure to move each of `times`."""
    info = jnp.finfo(ts.dtype)
    near_zero = jnp.maximum(float(info.eps) * jnp.abs(ts[-1] - ts[0]), float(info.tiny / info.eps))
    return float(info.eps) * functools.reduce(jnp.maximum, map(jnp.abs, times), near_zero)


def aim(inputs: Inputs, t: Time, length: Time) -> Time:
    """Where a step from `t` of about that length ends.

    It never passes the last time. If it ends there, it has that time's derivative.
    """
    ts = jax.lax.stop_gradient(inputs.ts)
    length = jnp.maximum(jnp.minimum(length, inputs.limits.hmax), shortest_step(ts, t))
    return jnp.where(length < jnp.abs(ts[-1] - t), t + direction(ts) * length, inputs.ts[-1])


def next_length(length: Time, ratio: Time) -> Time:
    return length * jnp.clip(_SAFETY * ratio ** (-1 / _ORDER), _LEAST_FACTOR, _MOST_FACTOR)


def first_length(system: System, inputs: Inputs, slope: State) -> Time:
    """A guess from the slope and from how it changes, at the cost of one more evaluation."""
    y0, ts, dtype = inputs.y0, inputs.ts, inputs.ts.dtype
    scales = allowed_errors(system, inputs.limits, [*map(jnp.abs, y0)])
    size, speed = norm(y0, scales, dtype), norm(slope, scales, dtype)
    trial = jnp.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6)
    t = aim(inputs, ts[0], -system.largest(-trial))
    h = t - ts[0]
    moved = [y + h.astype(y.dtype) * k for y, k in zip(y0, slope, strict=True)]
    change = jax.tree.map(jnp.subtract, system.slope(moved, t, inputs.args), slope)
    rate = jnp.maximum(speed, norm(change, scales, dtype) / jnp.abs(h))
    length = jnp.minimum(100 * jnp.abs(h), rate ** (-1 / _ORDER))
    return -system.largest(-jnp.where(length > 0, length, 1e-6))
