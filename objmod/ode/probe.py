"""Keeping the steps of a differentiated solve short enough for its derivatives.

The error of `y` says nothing of the directions that `y` does not take. From `y = 0`,
`dy/dt = -20 y` is solved exactly by steps of any length, whose derivative is nonsense. So the field
is also differentiated along one fixed direction, the *probe*, for two more checks on each step.

Asking that the whole derivative meet the tolerance would be simpler. But a relu makes it jump many
times in each step, and such a solve would take ten times the steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from objmod.core.jax_internals import zeros_of_type
from objmod.ode.control import allowed_errors, norm
from objmod.ode.step import ERROR, ROWS, State, Step, Time, interpolate
from objmod.ode.system import Inputs, System, copies

_SLACK = 10  # times the tolerance, so that the probe seldom decides a step that `y` could
_ERROR_CONSTANT = 6e-4  # the estimated error of a step `h` of `dy/dt = y`, over `h**5`
_STAGES = len(ERROR)
_WEIGHTS = [[*row, *[0.0] * (_STAGES - len(row))] for row in ((), *ROWS)]


def _scattered(aval: Any, seed: int) -> Any:
    """Numbers of either sign and of size 0.5 to 1.5, in no pattern that a field would share."""
    index = jax.lax.iota(jnp.uint32, aval.size).reshape(aval.shape) + jnp.uint32(7919 * seed + 1)
    uniform = (index * index * jnp.uint32(2654435761) >> 16).astype(jnp.float32) / 2**15 - 1
    return zeros_of_type(aval) + (uniform + jnp.copysign(0.5, uniform)).astype(aval.dtype)


def _jacobian(system: System, y: State, t: Time, args: list[Any]) -> Callable[[State], State]:
    def slope(y: State) -> State:
        return system.slope(y, t, args, system.function)

    if not system.has_custom_vjp:
        return jax.linearize(slope, y)[1]
    _, pull_back = jax.vjp(slope, y)  # no forward mode, but the transpose grows and turns alike
    return lambda direction: pull_back(direction)[0]


def _fastest_error(system: System, inputs: Inputs, step: Step, probe: State) -> Time:
    """The step's relative error in the Jacobian's fastest direction, found by power iteration."""
    h, jacobian = step.t1 - step.t0, _jacobian(system, step.y1, step.t1, inputs.args)
    sizes = []
    for _ in range(2):  # by two powers at a time, since an oscillator's odd powers are lopsided
        for _ in range(2):
            probe = [h.astype(x.dtype) * x for x in jacobian(probe)]
        sizes.append(norm(probe, [1] * len(probe), h.dtype))
    return _ERROR_CONSTANT * (sizes[1] / sizes[0]) ** 2.5


def _resting_error(
    system: System, inputs: Inputs, step: Step, probe: State
) -> tuple[Time, Int[Array, ""]]:
    """The relative error of the step's derivative in the parts of `y` that are at rest.

    There the Jacobian, or the effect of a weight that is zero, may change unseen during the step.
    Also gives the number of evaluations, which is zero if every part moves.
    """
    h, span, limits = step.t1 - step.t0, jnp.abs(inputs.ts[-1] - inputs.ts[0]), inputs.limits
    allowed = allowed_errors(system, limits, [*map(jnp.abs, step.y0)])
    resting = [
        (jnp.maximum(abs(first), abs(last)) * span.astype(most.dtype) <= most) & (h != 0)
        for first, last, most in zip(step.first_slope, step.last_slope, allowed, strict=True)
    ]
    any_rests = functools.reduce(jnp.logical_or, map(jnp.any, resting), False)
    count = system.largest(jnp.where(any_rests, _STAGES, jnp.zeros_like(limits.mxstep)))
    types = {position: system.arg_types[position] for position in system.probed or ()}
    nudges = {
        position: _scattered(aval, len(probe) + position)
        * jax.lax.rsqrt(jnp.asarray(aval.size, jnp.float32)).astype(aval.dtype)
        for position, aval in types.items()
    }

    def by_stage(values: Any, slopes: Array) -> Array:
        return jnp.asarray(values).reshape(-1, *[1] * (slopes.ndim - 1))

    def increment(weights: Any, slopes: Array) -> Array:
        weighted = by_stage(weights, slopes).astype(slopes.dtype) * slopes
        return h.astype(slopes.dtype) * weighted.sum(0)

    def add_stage(stage: Any, slopes: State) -> State:
        is_stage = jnp.arange(_STAGES) == stage  # lanes on Explicit mesh axes cannot index a table
        weights = jnp.where(is_stage[:, None], jnp.asarray(_WEIGHTS, h.dtype), 0).sum(0)
        t = step.t0 + jnp.minimum(weights.sum(), 1) * h  # a stage's weights add up to its node
        y = interpolate(step, t)
        moved = [x + increment(weights, k) for x, k in zip(probe, slopes, strict=True)]

        def slope(y: State, chosen: dict[int, Any]) -> State:
            args = [chosen.get(position, x) for position, x in enumerate(inputs.args)]
            return system.slope(y, t, args, system.function)

        if system.has_custom_vjp:
            new = _jacobian(system, y, t, inputs.args)(moved)
        else:
            _, new = jax.jvp(slope, (y, {i: inputs.args[i] for i in types}), (moved, nudges))
        return [jnp.where(by_stage(is_stage, k), x, k) for k, x in zip(slopes, new, strict=True)]

    slopes = [copies(jnp.zeros_like(x), _STAGES) for x in step.y0]
    slopes = jax.lax.fori_loop(jnp.zeros_like(count), count, add_stage, slopes)
    errors = [jnp.where(x, increment(ERROR, k), 0) for x, k in zip(resting, slopes, strict=True)]
    sizes = [abs(x) + abs(increment(_WEIGHTS[-1], k)) for x, k in zip(probe, slopes, strict=True)]
    return norm(errors, sizes, h.dtype), count


def probe_ratio(system: System, inputs: Inputs, step: Step) -> tuple[Time, Int[Array, ""]]:
    """The step's ratio for derivatives, and how often the field was evaluated to find it."""
    inputs, step = jax.lax.stop_gradient((inputs, step))
    rtol, atol = inputs.limits.rtol, inputs.limits.atol
    unit = jnp.where((rtol > 0) & (atol > 0), atol / rtol, 1)
    probe = [
        _scattered(jax.typeof(y), seed) * (abs(y) + unit.astype(y.real.dtype)).astype(y.dtype)
        for seed, y in enumerate(step.y0)
    ]
    resting_error, count = _resting_error(system, inputs, step, probe)
    errors = jnp.stack([_fastest_error(system, inputs, step, probe), resting_error])
    precision = max((float(jnp.finfo(aval.dtype).eps) for aval in system.state_types), default=0)
    tolerance = _SLACK * jnp.maximum(jnp.where(rtol > 0, rtol, atol), precision)
    # Where the field has no finite derivative, no step is short enough, and the gradient says so.
    return jnp.where(jnp.isfinite(errors), errors, 0).max() / tolerance, count + 1
