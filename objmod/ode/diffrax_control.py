"""A Diffrax controller that keeps to objmod's limits and breaks, around the user's or Diffrax's.

Diffrax always runs forwards, in the true time multiplied by a `sign`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from objmod.core.base.kinds import is_inexact
from objmod.core.closures.fingerprints import Keyed
from objmod.ode import breaks, control, jumps
from objmod.ode.crossings import Point, find_crossings, level_changes
from objmod.ode.diffrax_probe import hidden_errors
from objmod.ode.inputs import Inputs
from objmod.ode.probe import scattered
from objmod.ode.readings import Reader
from objmod.ode.step import State, Time
from objmod.ode.switches import Switch
from objmod.ode.system import System, choose
from objmod.ode.unreached import unknown_derivatives


def largest_leaf_norm(errors: Any) -> Float[Array, ""]:
    leaves = jax.tree.leaves(stop_gradient(errors))
    return control.norm(leaves, [1] * len(leaves), jnp.result_type(*[x.real for x in leaves]))


def in_staged_order(y: Any, order: tuple[int, ...]) -> State:
    """The arrays of Diffrax's `y`, whose dicts are sorted. `order` has the place of each."""
    leaves = jax.tree.leaves(y)
    return [leaves[order.index(place)] for place in range(len(order))]


def is_jump(switch: Switch) -> bool:
    return switch.makes_breaks and switch.is_differentiable and not switch.is_kink


def derivatives_of(fn: Callable[..., Time], varied: Any, fixed: Any, zero: Time) -> Time:
    """`fn(varied, fixed)`, which is zero, and so is run only where `varied` is differentiated."""
    wrapped = jax.custom_jvp(lambda varied, fixed, zero: zero)

    @wrapped.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        value, dot = jax.jvp(lambda x: fn(x, primals[1]), primals[:1], tangents[:1])
        return jnp.where(jnp.isfinite(value), value, 0), dot

    return wrapped(varied, *stop_gradient((fixed, zero)))


def sources_of(reader: Reader, inputs: Inputs) -> dict[int, Any]:
    places = sorted(frozenset().union(*[switch.sources for switch in reader.switches]))
    return {place: inputs.args[place] for place in places if is_inexact(inputs.args[place])}


def _delay(equation: Any, sources: dict[int, Any], fixed: tuple[Inputs, Time]) -> Time:
    """That of the break at a time. Switches that flip together must also move together."""
    (inputs, t), system = fixed, System(equation)
    reader, zero = system.reader(is_jump), jnp.zeros_like(t)
    flips = jumps.flips_at(system, reader, inputs, t)
    count = jnp.maximum(jnp.sum(flips.is_flipping), 1).astype(t.dtype)

    def lateness(sources: dict[int, Any], delay: Time) -> Float[Array, " values"]:
        given = system.field_inputs(None, flips.after + delay, inputs.with_args(sources).args)
        levels = reader.levels(*given) / jnp.where(flips.is_flipping, flips.rates, 1)
        return jnp.where(flips.is_flipping, levels, 0).astype(t.dtype)

    nudges = {place: scattered(jax.typeof(x), place) for place, x in sources.items()}
    moves = jax.jvp(lambda x: lateness(x, zero), (stop_gradient(sources),), (nudges,))[1]
    is_apart = flips.is_flipping & (abs(moves - jnp.sum(moves) / count) > 1e-3 * abs(moves))
    unknown = unknown_derivatives(jnp.any(is_apart), lateness(sources, zero))
    delay = jumps.delay_until(lambda x: jnp.sum(lateness(sources, x)) / count, zero + 1, zero, 2)
    return delay + jnp.sum(unknown)


def _crossed(equation: Any, varied: Any, fixed: Any) -> Time:
    """A zero whose derivative is NaN if the slope jumped with `y` during an accepted step."""
    (start, args), (inputs, end, accepted), system = varied, fixed, System(equation)
    found = find_crossings(system, inputs, [start, end])
    changes = level_changes(system, inputs.with_args(args), start)
    unknown = unknown_derivatives(accepted & (found.is_jump | found.is_unclear), changes)
    return jnp.sum(unknown).astype(end.t.dtype)


class _State(NamedTuple):
    inner: Any
    recent: Int[Array, ""]  # the steps tried since one of the times was last reached
    wanted: Time  # where the inner controller meant the step to end
    origin: Time  # where the step starts, or the break that it starts just after
    stop: Time  # the break at which it ends instead, or infinity


class Guide(diffrax.AbstractStepSizeController[Any, Any]):
    controller: Any
    inputs: Inputs
    sign: Any
    needs_probe: Bool[Array, ""] | None
    is_explicit: bool = eqx.field(static=True)
    equation: Keyed = eqx.field(static=True)
    order: tuple[int, ...] = eqx.field(static=True)
    sees_state: bool = eqx.field(static=True)  # not if an adjoint reuses it for another system

    def wrap(self, direction: Any) -> Self:
        controller = self.controller.wrap(direction)
        return dataclasses.replace(self, controller=controller, sign=self.sign * direction)

    def _with_ends(self) -> Inputs:
        """The inputs, with the first and the last time in the order in which they are now met."""
        inputs = stop_gradient(self.inputs)
        ends = inputs.ts[0], inputs.ts[-1]
        is_reversed = self.sign * (ends[1] - ends[0]) < 0
        return inputs._replace(ts=jnp.where(is_reversed, jnp.stack(ends[::-1]), jnp.stack(ends)))

    def _aimed(self, system: System, origin: Time, start: Time, target: Time) -> tuple[Time, Time]:
        """The target, which is the float before any break that it would reach; and that break."""
        target = jnp.minimum(target, start + self.inputs.limits.hmax)
        if not system.has_breaks:
            return target, jnp.full_like(target, jnp.inf)
        inputs, sign = self._with_ends(), self.sign
        last = sign * inputs.ts[-1]
        reach = jnp.minimum(stop_gradient(target), last)
        stop = breaks.clipped(system, inputs, sign * origin, sign * reach)
        before = sign * breaks.beside(inputs.ts, stop, -1)
        is_met = breaks.is_break(system, inputs, stop) & (sign * stop < last)
        before = jnp.maximum(before, stop_gradient(start))
        return jnp.where(is_met, before, target), jnp.where(is_met, sign * stop, jnp.inf)

    def init(self, terms: Any, t0: Any, *others: Any) -> Any:  # pyright: ignore
        wanted, inner = self.controller.init(terms, t0, *others)
        system = System(self.equation.value)
        target, stop = self._aimed(system, t0, t0, wanted)
        target += self._delay(system, stop)
        return target, _State(inner, jnp.int32(0), wanted, stop_gradient(t0), stop)

    def _delay(self, system: System, stop: Time) -> Any:
        if not (sources := sources_of(system.reader(is_jump), self.inputs)):
            return 0
        inputs, is_met = self._with_ends(), jnp.isfinite(stop)
        t = jnp.where(is_met, self.sign * stop, inputs.ts[0])
        delay = functools.partial(_delay, system.equation)
        return jnp.where(is_met, self.sign * derivatives_of(delay, sources, (inputs, t), 0 * t), 0)

    def _rescaled(self, system: System, y0: Any, y1: Any, error: Any) -> Any:
        """The error, such that the least `atol` allows as much of it as each array's own would."""
        (rtol, least, *_), atols = self.inputs.limits, system.atols(self.inputs)

        def rescaled(place: int, a: Array, b: Array, error: Array) -> Array:
            relative = rtol * stop_gradient(jnp.maximum(abs(a), abs(b)))
            share = (least + relative) / (atols[place] + relative)
            return error * jnp.where(share > 0, share, 1).astype(error.dtype)

        leaves = map(rescaled, self.order, *map(jax.tree.leaves, (y0, y1, error)))
        return jax.tree.structure(error).unflatten([*leaves])

    def _with_hidden(self, system: System, ends: list[Point], error: Any, order: float) -> Any:
        """The error, or that of the step's derivative where that is larger."""
        tolerances = {x: jnp.asarray(getattr(self.controller, x)) for x in ("rtol", "atol")}
        inputs = self.inputs._replace(limits=self.inputs.limits._replace(**tolerances))
        inputs, (start, end) = stop_gradient((inputs, ends))
        hidden = jax.lax.cond(
            self.needs_probe,
            lambda: hidden_errors(system, inputs, start, end, order, self.is_explicit),
            lambda: [*map(jnp.zeros_like, start.y)],
        )
        pairs = zip([hidden[place] for place in self.order], jax.tree.leaves(error), strict=True)
        larger = [jnp.where(abs(a) > abs(b), a, b) for a, b in pairs]
        return jax.tree.structure(error).unflatten(larger)

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, was: _State
    ) -> Any:
        system, ts = System(self.equation.value), self.sign * stop_gradient(self.inputs.ts)
        pairs = (y0, t0), (y1, t1)
        first, last = (Point(in_staged_order(y, self.order), self.sign * t) for y, t in pairs)
        if self.needs_probe is not None and error is not None:
            error = self._with_hidden(system, [first, last], error, order)
        if system.equation.has_atols and self.sees_state:
            error = self._rescaled(system, y0, y1, error)
        adapted = self.controller.adapt_step_size(t0, t1, y0, y1, args, error, order, was.inner)
        accepted, start, wanted, jumped, inner, result = adapted
        is_at_break = accepted & jnp.isfinite(was.stop)
        if system.has_breaks:
            past = self.sign * breaks.beside(self._with_ends().ts, self.sign * was.stop, 1)
            start += jnp.where(is_at_break, stop_gradient(jnp.maximum(past - start, 0)), 0)
            jumped = jumped | is_at_break
            is_cut = is_at_break & (was.wanted > start)
            if isinstance(self, AdaptiveGuide):
                # As steps grow from a brief one, so would the derivative of their length.
                wanted = stop_gradient(jnp.where(is_cut, jnp.maximum(wanted, was.wanted), wanted))
            else:  # the rest of a step that was cut in two comes next
                wanted, inner = choose(is_cut, (was.wanted, was.inner), (wanted, inner))
            shortest = 2 * control.shortest_step(ts, stop_gradient(start))
            wanted = jnp.where(is_at_break, jnp.maximum(wanted, start + shortest), wanted)
        if system.crossed and self.sees_state:
            varied = first, {i: x for i, x in enumerate(self.inputs.args) if is_inexact(x)}
            crossed = functools.partial(_crossed, system.equation)
            start += derivatives_of(crossed, varied, (self.inputs, last, accepted), 0 * t0)
        origin = jnp.where(
            is_at_break, was.stop, jnp.where(accepted, stop_gradient(start), was.origin)
        )
        target, stop = self._aimed(system, origin, start, wanted)

        recent = jnp.where(accepted & jnp.any((t0 < ts) & (ts <= t1)), 0, was.recent + 1)
        is_done = accepted & (t1 >= ts.max())
        has_room = (start < target) | jnp.isfinite(stop) & accepted
        is_stuck = ~is_done & ~(has_room & (accepted | (target < t1)))
        result = RESULTS.where(is_stuck, RESULTS.dt_min_reached, result)
        result = RESULTS.where(
            recent >= self.inputs.limits.mxstep, RESULTS.max_steps_reached, result
        )
        target += self._delay(system, stop)
        return accepted, start, target, jumped, _State(inner, recent, wanted, origin, stop), result


class AdaptiveGuide(Guide, diffrax.AbstractAdaptiveStepSizeController[Any, Any]):  # pyright: ignore
    """An implicit solver takes its tolerances from such a controller."""

    rtol = property(lambda self: self.controller.rtol)  # pyright: ignore
    atol = property(lambda self: self.controller.atol)  # pyright: ignore
    norm = property(lambda self: self.controller.norm)  # pyright: ignore
