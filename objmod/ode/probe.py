"""Keeping the steps of a differentiated solve short enough for its derivatives.

The error of `y` says nothing of the directions that `y` does not take. From `y = 0`,
`dy/dt = -20 y` is solved exactly by steps of any length, whose derivative is nonsense. So the field
is also differentiated along one fixed direction, the *probe*, for two more checks on each step.

The second check costs as much as the step, so it is made only where `y` may show nothing of what a
weight scales: where a part of `y` rests, a weight is near zero, or the field computes a continuous
input from the time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from objmod.core.jax_internals.array_types import zeros_of_type
from objmod.ode.control import allowed_errors, norm, units
from objmod.ode.inputs import Inputs
from objmod.ode.offsets import find_offsets
from objmod.ode.smoothing import smoothed
from objmod.ode.step import ERROR, ROWS, State, Step, Time, at_fraction, increments
from objmod.ode.switches import FEW
from objmod.ode.system import System, copies, like

SLACK = 10  # times the tolerance, so that the probe seldom decides a step that `y` could
_ERROR_CONSTANT = 6e-4  # the estimated error of a step `h` of `dy/dt = y`, over `h**5`
_CAUTION = 2  # one direction may show only a part of the error of a derivative
_SMALL = 1e-2  # a larger weight shows in `y`, so that its gradient is within 100 tolerances
STAGES = len(ERROR)
# For each stage, its node and the weights of the stages before it.
_TABLE = [[min(sum(row), 1), *row, *[0] * (len(ROWS) - len(row))] for row in ((), *ROWS)]
_LARGEST_CONSTANT = 2**14  # in elements: up to here a constant compiles sooner than its formula


def scattered(aval: Any, seed: int, is_unit: bool = False) -> Any:
    """Numbers of either sign in no pattern that a field would share.

    Each is of size 0.5 to 1.5, or with `is_unit` all together are of about length 1.
    """
    size = aval.size
    xp: Any = np if isinstance(size, int) and size <= _LARGEST_CONSTANT else jnp
    index = xp.arange(size, dtype=np.uint32) + np.uint32(7919 * seed + 1)
    uniform = (index * index * np.uint32(2654435761) >> 16).astype(np.float32) / 2**15 - 1
    numbers = uniform + xp.copysign(0.5, uniform)
    if is_unit:
        numbers /= xp.sqrt(xp.asarray(size, np.float32))
    return zeros_of_type(aval) + numbers.reshape(aval.shape).astype(aval.dtype)


def _jacobian(system: System, y: State, t: Time, args: list[Any]) -> Callable[[State], State]:
    def slope(y: State) -> State:
        return like(system.function(*system.field_inputs(y, t, args)), y)

    if not system.has_custom_vjp:
        return jax.linearize(slope, y)[1]
    _, pull_back = jax.vjp(slope, y)  # no forward mode, but the transpose grows and turns alike
    return lambda direction: pull_back(direction)[0]


def fastest_change(
    system: System, inputs: Inputs, y: State, t: Time, h: Time, probe: State
) -> Time:
    """`h` times the Jacobian's fastest rate, to the fourth power, found by power iteration."""
    jacobian, squares = _jacobian(system, y, t, inputs.args), []
    for _ in range(2):  # by two powers at a time, since an oscillator's odd powers are lopsided
        for _ in range(2):
            probe = [h.astype(x.dtype) * x for x in jacobian(probe)]
        squares.append(sum((jnp.sum(abs(x) ** 2).astype(h.dtype) for x in probe), 0 * h))
    return squares[1] / squares[0]


def probe_at(system: System, inputs: Inputs, y: State) -> State:
    return [
        scattered(jax.typeof(x), seed) * (abs(x) + unit.astype(x.real.dtype)).astype(x.dtype)
        for seed, (x, unit) in enumerate(zip(y, units(system, inputs), strict=True))
    ]


def _is_small(weights: Array) -> Bool[Array, ""]:
    """Among many weights some are always small, and others make up for them."""
    sizes = jnp.abs(weights)
    if isinstance(sizes.size, int) and sizes.size <= FEW:
        return jnp.any(sizes < _SMALL)
    # Whether all are small or any is zero, in one reduction, since each takes long to compile.
    return jnp.max(jnp.where(sizes == 0, np.int8(2), sizes >= _SMALL), initial=0) != 1


def may_hide(system: System, inputs: Inputs) -> Any:
    """Whether even the parts of `y` that move may show nothing of what a weight scales."""
    if _nudged(system) and system.switches.computes_with_time:
        return True
    offsets = find_offsets(system.equation.field, system.equation.size)
    weights = jax.lax.stop_gradient([inputs.args[i] for i in _nudged(system) if i not in offsets])
    return functools.reduce(jnp.logical_or, map(_is_small, weights), False)


def _nudged(system: System) -> list[int]:
    return [position for position in system.probed or () if position < len(system.arg_types)]


def hidden_parts(system: System, inputs: Inputs, step: Step) -> list[Bool[Array, "..."]]:
    """The parts of `y` in which the Jacobian, or the effect of a weight, may change unseen."""
    inputs, step = jax.lax.stop_gradient((inputs, step))
    span, hides = jnp.abs(inputs.ts[-1] - inputs.ts[0]), may_hide(system, inputs)
    allowed = allowed_errors(system, inputs, [*map(jnp.abs, step.y0)])

    def is_hidden(first: Array, last: Array, most: Array) -> Array:
        rests = jnp.maximum(abs(first), abs(last)) * span.astype(most.dtype) <= most
        return (rests | hides) & (step.t1 != step.t0)

    return [*map(is_hidden, step.first_slope, step.last_slope, allowed)]


def hidden_ratio(
    system: System, inputs: Inputs, step: Step, ends: tuple[Time, Time], checked: list[Any]
) -> Time:
    """The ratio for the step's derivative in the `checked` parts. It evaluates each stage again.

    `ends` are the first and the last time at which the step evaluated the field.
    """
    inputs, step, ends = jax.lax.stop_gradient((inputs, step, ends))
    h, probe = step.t1 - step.t0, probe_at(system, inputs, step.y0)
    types = {position: system.arg_types[position] for position in _nudged(system)}
    nudges = {i: scattered(aval, len(probe) + i, is_unit=True) for i, aval in types.items()}
    start = system.field_inputs(step.y0, ends[0], inputs.args)
    function = smoothed(system.equation.field, system.function, *start)

    def increment(weights: Any, slopes: State) -> State:
        return increments(h, weights, [*zip(*map(jnp.unstack, slopes))][: len(weights)])  # noqa: B905

    def add_stage(slopes: State, stage: Any) -> tuple[State, None]:
        is_stage, row = stage
        node, *weights = jnp.unstack(row)
        t, y = (
            jnp.clip(step.t0 + node * h, jnp.minimum(*ends), jnp.maximum(*ends)),
            at_fraction(step, node),
        )
        moved = [*map(jnp.add, probe, increment(weights, slopes))]

        def slope(y: State, chosen: dict[int, Any]) -> State:
            return like(function(*system.field_inputs(y, t, inputs.with_args(chosen).args)), y)

        _, new = jax.jvp(slope, (y, {i: inputs.args[i] for i in types}), (moved, nudges))
        pairs = zip(slopes, new, strict=True)
        return [jnp.where(is_stage.reshape(-1, *[1] * x.ndim), x, k) for k, x in pairs], None

    slopes = [copies(jnp.zeros_like(x), STAGES) for x in step.y0]
    stages = np.eye(STAGES, dtype=bool), np.asarray(_TABLE, h.dtype)
    slopes, _ = jax.lax.scan(add_stage, slopes, stages)
    errors = [jnp.where(x, e, 0) for x, e in zip(checked, increment(ERROR, slopes), strict=True)]
    sizes = [abs(x) + abs(rise) for x, rise in zip(probe, increment(ROWS[-1], slopes), strict=True)]
    return _ratio(system, inputs, _CAUTION * norm(errors, sizes, h.dtype))


def any_flagged(flags: list[Bool[Array, "..."]]) -> Any:
    return functools.reduce(jnp.logical_or, map(jnp.any, flags), False)


def growth_ratio(system: System, inputs: Inputs, step: Step, last: Time) -> Time:
    """The ratio for the Jacobian's fastest change, at the `last` time that the step evaluated."""
    inputs, step, last = jax.lax.stop_gradient((inputs, step, last))
    probe = probe_at(system, inputs, step.y0)
    change = fastest_change(system, inputs, step.y1, last, step.t1 - step.t0, probe)
    return _ratio(system, inputs, _ERROR_CONSTANT * change**1.25)


def _ratio(system: System, inputs: Inputs, error: Time) -> Time:
    rtol, atol = inputs.limits.rtol, inputs.limits.atol
    precision = max((float(jnp.finfo(aval.dtype).eps) for aval in system.state_types), default=0)
    tolerance = SLACK * jnp.maximum(jnp.where(rtol > 0, rtol, atol), precision)
    # Where the field has no finite derivative, no step is short enough, and the gradient says so.
    return jnp.where(jnp.isfinite(error), error, 0) / tolerance
