"""Keeping the steps of a differentiated solve short enough for its derivatives.

The error of `y` alone says nothing where `y` is at rest: from `y = 0`, `dy/dt = -20 y` is solved
exactly by steps of any length, whose derivative is nonsense. So each step is also differentiated
along one fixed direction in `y` and the field's arguments, the *probe*, and that derivative's
error must be small too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.jax_internals import zeros_of_type
from objmod.ode.control import norm
from objmod.ode.step import State, Step, Time
from objmod.ode.system import Inputs, System

_SLACK = 10  # times the tolerance, so that the probe seldom decides a step that `y` could


def _scattered(aval: Any, seed: int) -> Any:
    """Numbers of either sign and of size 0.5 to 1.5, in no pattern that a field would share."""
    index = jax.lax.iota(jnp.uint32, aval.size).reshape(aval.shape) + jnp.uint32(7919 * seed + 1)
    uniform = (index * index * jnp.uint32(2654435761) >> 16).astype(jnp.float32) / 2**15 - 1
    return zeros_of_type(aval) + (uniform + jnp.copysign(0.5, uniform)).astype(aval.dtype)


def probed_step(
    system: System, inputs: Inputs, y: State, take: Callable[[State, list[Any]], Step]
) -> tuple[Step, Time]:
    """`take(y, args)`, and the ratio of the error of its derivative along the probe."""
    dtype = inputs.ts.dtype
    rtol, atol = inputs.limits.rtol, inputs.limits.atol
    unit = jnp.where((rtol > 0) & (atol > 0), atol / rtol, 1)
    sizes = [jax.lax.stop_gradient(abs(x) + unit.astype(x.real.dtype)) for x in y]
    signs = [_scattered(jax.typeof(x), seed) for seed, x in enumerate(y)]

    if system.has_custom_vjp:  # no forward mode, but the transpose grows and turns alike

        def error_of(y: State) -> tuple[State, Step]:
            step = take(y, inputs.args)
            return step.error, step

        _, pull_back, step = jax.vjp(error_of, y, has_aux=True)
        (errors,) = pull_back([s / size.astype(s.dtype) for s, size in zip(signs, sizes)])  # noqa: B905
        sizes = [1 / size for size in sizes]
    else:
        types = {position: system.arg_types[position] for position in system.probed or ()}
        nudges = {
            position: _scattered(aval, len(y) + position)
            * jax.lax.rsqrt(jnp.asarray(aval.size, jnp.float32)).astype(aval.dtype)
            for position, aval in types.items()
        }
        step, moved = jax.jvp(
            lambda y, chosen: take(y, [chosen.get(i, x) for i, x in enumerate(inputs.args)]),
            (y, {position: inputs.args[position] for position in types}),
            ([s * size.astype(s.dtype) for s, size in zip(signs, sizes)], nudges),  # noqa: B905
        )
        errors = moved.error
        sizes = [jnp.maximum(size, abs(x)) for size, x in zip(sizes, moved.y1, strict=True)]

    tolerance = jnp.where(rtol > 0, rtol, atol)
    scales = [
        _SLACK * jnp.maximum(tolerance.astype(size.dtype), float(jnp.finfo(aval.dtype).eps)) * size
        for size, aval in zip(sizes, system.state_types, strict=True)
    ]
    ratio = norm(*jax.lax.stop_gradient((errors, scales)), dtype)
    # Where the field has no finite derivative, no step is short enough, and the gradient says so.
    return step, jnp.where(jnp.isfinite(ratio), ratio, 0)
