"""Steps of one lane in which a comparison on `y` flips, as in a thermostat.

If the slope jumps there, then `y` depends on when it does, which the derivative of a step misses.
Such a step is kept short, and the missing term is added to it: the jump in the slope times the
change in its time. Where the field pushes `y` back from both sides, there is no one such time, and
the derivative is NaN. So are second derivatives, and those of a step with more jumps than fit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from objmod.ode.breaks import bisected
from objmod.ode.control import allowed_errors, norm
from objmod.ode.events import rate_along
from objmod.ode.inputs import Inputs
from objmod.ode.readings import Reading, flipped, mixed
from objmod.ode.step import State, Step, Time
from objmod.ode.switches import FEW
from objmod.ode.system import System, choose, copies, like, read_row
from objmod.ode.unreached import unknown_derivatives

# Times the tolerance. The estimate of a step's error can be 500 times too low across a jump.
_SLACK = 30
_ROOM = 2**20  # in elements, for the effects of one step's jumps


class Point(NamedTuple):
    y: State
    t: Time


def _read(system: System, inputs: Inputs, point: Point) -> list[Reading]:
    return system.crossed.readings(*system.field_inputs(*point, inputs.args))


def crossing_ratio(system: System, inputs: Inputs, step: Step, ends: Sequence[Point]) -> Time:
    """A ratio that is above 1 if the slope changes much in a step in which a switch flips."""
    inputs, step, ends = stop_gradient((inputs, step, ends))
    has_flipped = jnp.any(flipped(*[_read(system, inputs, end) for end in ends]))
    changes = [*map(jnp.subtract, step.last_slope, step.first_slope)]
    scales = allowed_errors(
        system, inputs, [*map(jnp.maximum, map(abs, step.y0), map(abs, step.y1))]
    )
    ratio = abs(step.t1 - step.t0) * norm(changes, scales, step.t0.dtype) / _SLACK
    return jnp.where(has_flipped & jnp.isfinite(ratio), ratio, 0)


class Crossings(NamedTuple):
    """The *values* are those of the field's switches on `y`. Each that jumps takes a *row*."""

    effects: State  # by row: the change in `y` at the step's end, for a unit change in the level
    is_in_row: Bool[Array, "rows values"]
    is_jump: Bool[Array, " values"]
    is_unclear: Bool[Array, " values"]


def _rows_for(y: State, values: int) -> int:
    size = values + sum(x.size for x in y)
    return min(values, max(FEW, _ROOM // size if isinstance(size, int) else 0))


class _Passage:
    """The flips in a step that evaluated the field at `points`, from its start to its end."""

    def __init__(self, system: System, inputs: Inputs, points: Sequence[Point]):
        self.system, self.inputs, (self.start, *others) = system, inputs, points
        self.earlier = _read(system, inputs, self.start)
        self.stages = jax.tree.map(lambda *rows: jnp.stack(rows), *others)
        self.flips: Bool[Array, "stages values"] = system.at_each(self._flipped, self.stages)

    def _flipped(self, point: Point) -> Bool[Array, " values"]:
        return flipped(self.earlier, _read(self.system, self.inputs, point))

    def _around(self, is_this: Any, far: Point) -> tuple[Point, Point]:
        """The points just before and after one value flips, on the line from the start to `far`."""

        def point_at(share: Any) -> Point:
            line = jax.tree.map(lambda a, b: a + share.astype(a.dtype) * (b - a), self.start, far)
            return choose(share == 1, far, line)

        def is_past(share: Any) -> Any:
            return jnp.any(self._flipped(point_at(share)) & is_this)

        zero = jnp.zeros_like(self.start.t)
        short, past = bisected(is_past, zero, zero + 1, float(jnp.finfo(zero.dtype).eps))
        return point_at(short), point_at(past)

    def _slopes(self, is_this: Any, together: Any, point: Point, far: Point) -> list[State]:
        """The slope before all that flip `together`, on each side of this one, and after all."""
        given = self.system.field_inputs(*point, self.inputs.args)

        def slope(is_held: Any) -> State:
            # This value is held on either side: read again so near, rounding could put it back.
            readings = mixed(is_held, self.earlier, _read(self.system, self.inputs, far))
            return like(self.system.crossed.holding(is_held | is_this, readings, *given), point.y)

        # They flip one by one, in order.
        later = together & (np.arange(len(is_this)) > jnp.argmax(is_this))
        masks = jnp.stack([together, later | is_this, later, jnp.zeros_like(later)])
        return [*map(list, zip(*map(jnp.unstack, self.system.at_each(slope, masks)), strict=True))]

    def examine(self, is_this: Bool[Array, " values"]) -> tuple[State, Any, Any]:
        """One value's effect on `y`, whether the slope jumps there, and if that is unclear."""
        system, inputs, start, reader = self.system, self.inputs, self.start, self.system.crossed

        def level(y: State, t: Time) -> Any:
            levels = reader.levels(*system.field_inputs(y, t, inputs.args))
            return jnp.sum(jnp.where(is_this, levels, 0))

        has_flipped = jnp.any(self.flips & is_this, 1)
        stage = jnp.where(has_flipped[-1], len(has_flipped) - 1, jnp.argmax(has_flipped))
        far = jax.tree.map(lambda stages: read_row(stages, stage), self.stages)
        short, point = self._around(is_this, far)
        together = read_row(self.flips, stage)
        arriving, before, after, leaving = self._slopes(is_this, together, point, far)
        rate, rate_after = rate_along(level, *point, [arriving, leaving])

        jumps, span = [*map(jnp.subtract, before, after)], abs(inputs.ts[-1] - inputs.ts[0])
        allowed = allowed_errors(system, inputs, [*map(abs, start.y)])
        is_jump = span * norm(jumps, allowed, span.dtype) > 10
        # At a kink on which `y` comes to rest, what is left of the jump is rounding.
        farther = system.slope(*start, inputs.args)
        is_sharp = norm(jumps, [abs(k) for k in farther], span.dtype) > 1e-3
        leap = abs(level(*point) - level(*short)) / abs(level(*far) - level(*start))
        is_caused = (leap > 0.5) & jnp.any(reader.may_follow(self.earlier) & is_this)
        is_through = rate * rate_after > 0
        is_unclear = is_jump & (is_caused | is_sharp & ~is_through)
        is_jump &= is_through & has_flipped[-1]
        effects = [jnp.where(is_jump, -jump / rate.astype(jump.dtype), 0) for jump in jumps]
        return effects, is_jump, is_unclear


def find_crossings(system: System, inputs: Inputs, points: Sequence[Point]) -> Crossings:
    """Those of a step that evaluated the field at `points`, from its start to its end."""
    passage = _Passage(system, *stop_gradient((inputs, [*points])))
    values = np.arange(passage.flips.shape[1])
    rows = np.arange(_rows_for(passage.start.y, len(values)))

    def add_next(carry: tuple[Any, Crossings]) -> Any:
        is_pending, found = carry
        is_this = values == jnp.argmax(is_pending)
        effects, is_jump, is_unclear = passage.examine(is_this)
        is_row = is_jump & (rows == jnp.sum(found.is_jump))
        is_unclear |= is_jump & ~jnp.any(is_row)

        def put(array: Array, value: Array) -> Array:
            return jnp.where(is_row.reshape(-1, *[1] * value.ndim), value, array)

        is_pending &= ~is_this
        # Among many, one that is unclear spares the rest their turn: they count as unclear too.
        is_given_up = is_pending & is_unclear & (len(values) > FEW)
        return is_pending & ~is_given_up, Crossings(
            [*map(put, found.effects, effects)],
            put(found.is_in_row, is_this),
            found.is_jump | is_this & is_jump,
            found.is_unclear | is_this & is_unclear | is_given_up,
        )

    def goes_on(carry: Any) -> Any:
        return system.largest(jnp.any(carry[0]).astype(jnp.int32)) > 0

    is_pending = jnp.any(passage.flips, 0)
    effects = [copies(jnp.zeros_like(y), len(rows)) for y in passage.start.y]
    nowhere = jnp.zeros_like(is_pending)
    nothing = Crossings(effects, copies(nowhere, len(rows)), nowhere, nowhere)
    return jax.lax.while_loop(goes_on, add_next, (is_pending, nothing))[1]


def level_changes(system: System, inputs: Inputs, point: Point) -> Float[Array, " values"]:
    """Zeros that have the derivatives of the switches' levels."""
    levels = system.as_seen(lambda *x: [system.crossed.levels(*x)])(
        *system.field_inputs(*point, inputs.args)
    )[0]
    return jnp.where(jnp.isfinite(levels), levels - stop_gradient(levels), 0)


def with_crossings(
    system: System, inputs: Inputs, y: State, points: Sequence[Point], is_smooth: bool = True
) -> State:
    """The state `y` at the end of a step, with the derivatives that its crossings add.

    A path that is not smooth, as an SDE's is not, has no one time at which it crosses. And a lane
    cannot correct the others that it exchanges values with.
    """
    found, changes = (
        find_crossings(system, inputs, points),
        level_changes(system, inputs, points[0]),
    )
    is_unclear = (
        found.is_unclear if is_smooth and not system.coupled else found.is_unclear | found.is_jump
    )
    unknown = unknown_derivatives(is_unclear, changes) + unknown_derivatives(
        found.is_jump, changes, 2
    )

    def corrected(y: Array, effects: Array) -> Array:
        factors = jnp.sum(jnp.where(found.is_in_row, changes, 0), 1)
        factors = factors.astype(y.dtype).reshape(-1, *[1] * y.ndim)
        return y + jnp.sum(factors * effects, 0) + jnp.sum(unknown).astype(y.dtype)

    return [*map(corrected, y, found.effects)]
