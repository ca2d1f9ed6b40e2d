"""Solving with equal steps between each two of the times, with or without Brownian noise.

It is a scan, which JAX maps and differentiates itself. A gradient stores the state before each
step, and takes the step again. Longer runs are cut into blocks, of which only the start is stored.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from objmod.core.jax_internals.jaxprs import input_and_output_types, pruned
from objmod.ode import brownian
from objmod.ode.breaks import keeping_inside
from objmod.ode.crossings import Point, with_crossings
from objmod.ode.equation import Equation
from objmod.ode.failure import Report, Status
from objmod.ode.forward import are_valid
from objmod.ode.inputs import Inputs
from objmod.ode.running import Result
from objmod.ode.step import State, Time
from objmod.ode.system import System, choose, like
from objmod.ode.tableaux import TABLEAUX, leapfrog_step, tableau_step
from objmod.ode.unreached import with_stand_ins


class _Stretch(NamedTuple):
    """One step's own values."""

    t0: Time
    t1: Time
    length: Time  # which is more precise than the difference of those
    noises: list[Any]  # increments of Brownian motion, for each array of `y`; or none


class _Carry(NamedTuple):
    y: State  # the last that was finite
    t: Time
    steps: Int[Array, ""]
    is_finite: Bool[Array, ""]


@dataclasses.dataclass(frozen=True)
class Fixed:
    name: str
    steps: int
    checkpoints: int
    positions: int = 0  # for leapfrog: how many of the arrays of `y` are those of q
    is_stochastic: bool = False  # if so the field gives the diffusion too, and `args` end in a key

    def __call__(self, equation: Equation, inputs: Inputs) -> Result:
        system, ts, count = System(equation), inputs.ts, inputs.ts.shape[0]
        is_valid = are_valid(system, inputs) & jnp.isfinite(ts[-1] - ts[0])
        is_coarse = self._is_coarse(equation, ts)
        between = functools.partial(self._between, _guarded(self, equation), equation, inputs)
        is_short = isinstance(count, int) and (
            count <= 2 or (count - 1) * self.steps <= self.checkpoints
        )
        if self.steps > 1 and not is_short:
            between = jax.checkpoint(between, prevent_cse=False)
        zero = jnp.zeros_like(inputs.limits.mxstep)
        start = _Carry(inputs.y0, jax.lax.stop_gradient(ts[0]), zero, is_valid & ~is_coarse)
        end, rows = jax.lax.scan(between, start, (jnp.arange(count - 1), ts[:-1], ts[1:]))

        endings = [~is_valid, is_coarse, ~end.is_finite]
        failures = [*map(np.int32, (Status.BAD_INPUT, Status.STUCK, Status.NOT_FINITE))]
        status = jnp.select(endings, failures, np.int32(Status.OK))
        reached = (1 + end.steps // self.steps) * is_valid
        stages = 3 if self.name == "leapfrog" else len(TABLEAUX[self.name].rows)
        report = Report(status, end.t, reached, end.steps, zero, stages * end.steps)
        ys = [jnp.concatenate([y[None], x]) for y, x in zip(inputs.y0, rows, strict=True)]
        t = jnp.where(end.is_finite, ts[-1], end.t)
        return Result(with_stand_ins(inputs, ys, report), report, end.y, t)

    def _is_coarse(self, equation: Equation, ts: Float[Array, " times"]) -> Any:
        """Whether the field reads times that rounding has moved by much of a step."""
        reads_time = pruned(equation.field, len(equation.field.outvars), 0)[1][equation.size]
        lengths, rounding = abs(ts[1:] - ts[:-1]), float(jnp.finfo(ts.dtype).eps) * abs(ts[1:])
        # Two times that are close by chance make no difference.
        is_vital = lengths * ts.shape[0] > abs(ts[-1] - ts[0]) / 2
        return reads_time & jnp.any(is_vital & (lengths < 2 * self.steps * rounding))

    def _between(
        self,
        step: Callable[..., Any],
        equation: Equation,
        inputs: Inputs,
        start: _Carry,
        times: Any,
    ) -> tuple[_Carry, State]:
        number, t0, t1 = times
        length, most = (t1 - t0) / self.steps, max(self.checkpoints, 2)

        def time(index: Any) -> Time:
            return jnp.where(index == self.steps, t1, t0 + index.astype(t0.dtype) * length)

        def one(stop: Any, was: _Carry, given: Any) -> tuple[_Carry, None]:
            index, noises = given
            stretch = _Stretch(time(index), time(index + 1), length, noises)
            is_real = index < stop  # the last block may be too long
            y, is_taken = step(was.y, stretch, inputs, is_real & was.is_finite)
            t = jnp.where(is_taken, jax.lax.stop_gradient(stretch.t1), was.t)
            return _Carry(y, t, was.steps + is_taken, was.is_finite & (is_taken | ~is_real)), None

        def run(count: int, stop: Any, was: _Carry, first: Any) -> tuple[_Carry, None]:
            stop = jnp.minimum(stop, first + count)
            if count <= most:
                noises = self._noises(equation, inputs, number, first, count, length)
                indices = first + np.arange(count, dtype=np.int32)
                return jax.lax.scan(functools.partial(one, stop), was, (indices, noises))
            blocks = min(most, -(-count // most))
            size = -(-count // blocks)
            block = jax.checkpoint(functools.partial(run, size, stop), prevent_cse=False)
            return jax.lax.scan(block, was, first + size * np.arange(blocks, dtype=np.int32))

        end, _ = run(self.steps, np.int32(self.steps), start, np.int32(0))
        return end, end.y

    def _noises(
        self, equation: Equation, inputs: Inputs, number: Any, first: Any, count: int, length: Time
    ) -> list[Any]:
        if not self.is_stochastic:
            return []
        key = jax.random.fold_in(jax.random.clone(inputs.args[-1]), number)
        scale = jnp.where(length == 0, 0, jnp.sqrt(abs(jnp.where(length == 0, 1, length))))

        @functools.cache
        def noise(stream: int, shape: Any, dtype: Any) -> Any:
            own = jax.random.fold_in(key, stream)
            return scale.astype(dtype) * brownian.normals(
                own, self.steps, first, count, shape, dtype
            )

        # An array has noise of its own, or else shares the one vector of noises.
        diffusions = input_and_output_types(equation.field)[1][equation.size :]
        return [
            noise(0, g.shape[-1:], length.dtype)
            if g.ndim > y.ndim
            else noise(1 + place, y.shape, jnp.finfo(y.dtype).dtype)
            for place, (y, g) in enumerate(zip(inputs.y0, diffusions, strict=True))
        ]

    def step(self, system: System, inputs: Inputs, y: State, stretch: _Stretch) -> State:
        t0, t1, length, noises = stretch
        inside, points = keeping_inside(system, inputs, t0, t1), []

        def evaluate(y: State, t: Time) -> list[Any]:
            points.append(Point(y, t))
            return system.call("field", y, inside(t), inputs.args)

        def slope(y: State, t: Time) -> State:
            return like(evaluate(y, t), y)

        def increment(y: State, share: Time) -> State:
            found = evaluate(y, t0 + share * length)
            parts = like(found, y), like(found[len(y) :], y), noises
            return [length.astype(f.dtype) * f + _times(g, f, w) for f, g, w in zip(*parts)]  # noqa: B905

        if self.name == "leapfrog":
            end = leapfrog_step(self.positions, slope, y, t0, length)
        elif self.is_stochastic:
            end = tableau_step(TABLEAUX[self.name], increment, y, 0 * t0, 0 * t0 + 1)
        else:
            end = tableau_step(TABLEAUX[self.name], slope, y, t0, length)
        if system.order and system.crossed:
            points = [Point(y, t0), *points[1:], Point(end, t1)]
            return with_crossings(system, inputs, end, points, is_smooth=not self.is_stochastic)
        return end


def _times(diffusion: Array, y: Array, noise: Array) -> Array:
    product = diffusion * noise.astype(y.dtype)
    return jnp.sum(product, -1) if diffusion.ndim > y.ndim else product


def _guarded(method: Fixed, equation: Equation) -> Callable[..., tuple[State, Bool[Array, ""]]]:
    """A step that leaves `y` as it is unless it is wanted and comes out finite, and says which.

    The derivative of a step that is not taken is that of a step of no length from `y0`. Otherwise
    one lane's overflow would add `0 * NaN` to the gradient of a weight that the lanes share.
    """
    plain = System(equation)

    @jax.custom_jvp
    def step(y: State, stretch: _Stretch, inputs: Inputs, is_wanted: Any) -> Any:
        end = method.step(plain, inputs, y, stretch)
        is_taken = functools.reduce(
            jnp.logical_and, [jnp.isfinite(x).all() for x in end], is_wanted
        )
        return choose(is_taken, end, y), is_taken

    @functools.partial(step.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        end, is_taken = step(*primals)
        leaves, tree = jax.tree.flatten(primals[:3])
        dots = {i: x for i, x in enumerate(jax.tree.leaves(tangents[:3])) if not _is_zero(x)}
        probed = [i for i, x in enumerate(tangents[2].args) if not _is_zero(x)]
        system = System(equation, probed=probed, order=1, crosses_breaks=True)

        def again(varied: dict[int, Any]) -> State:
            y, stretch, inputs = tree.unflatten([varied.get(i, x) for i, x in enumerate(leaves)])
            y0, t0 = jax.tree.map(jnp.nan_to_num, jax.lax.stop_gradient((inputs.y0, inputs.ts[0])))
            idle = _Stretch(t0, t0, 0 * t0, [*map(jnp.zeros_like, stretch.noises)])
            safe = choose(is_taken, (y, stretch), (y0, idle))
            return choose(is_taken, method.step(system, inputs, *safe), y)

        again = jax.checkpoint(again, prevent_cse=False)
        _, dot = jax.jvp(again, ({i: leaves[i] for i in dots},), (dots,))
        return (end, is_taken), (dot, SymbolicZero(jax.typeof(is_taken).to_tangent_aval()))

    return step


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0
