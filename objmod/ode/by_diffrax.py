"""Sending a solve through Diffrax, with the limits and the failures of the default solver."""

import dataclasses
import functools
from typing import Any, Self

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array, Float

from objmod.core.base.errors import BadTypeError
from objmod.core.closures.fingerprints import Keyed
from objmod.core.jax_internals.jaxprs import input_and_output_types, replay
from objmod.core.trees.messages import describe
from objmod.lifting.lift import atomically
from objmod.lifting.programs import Program
from objmod.ode.failure import Report, Status, are_in_order
from objmod.ode.field import Field
from objmod.ode.step import State
from objmod.ode.system import NO_LIMIT, Inputs, Limits, reusable
from objmod.ode.unreached import with_stand_ins


class _VectorField(eqx.Module):
    """The staged field for Diffrax, whose `y` has the user's structure with its dicts sorted."""

    args: list[Any]
    jaxpr: Keyed = eqx.field(static=True)
    order: tuple[int, ...] = eqx.field(static=True)  # the place in the jaxpr of each leaf of `y`

    def __call__(self, t: Any, y: Any, _: Any) -> Any:
        leaves, tree = jax.tree.flatten(y)
        types = input_and_output_types(self.jaxpr.value)[0]
        state = [leaves[self.order.index(place)] for place in range(len(leaves))]
        inputs = [jnp.astype(x, aval.dtype) for x, aval in zip([*state, t], types, strict=False)]
        slopes = replay(self.jaxpr.value, *inputs, *map(reusable, self.args))
        pairs = zip(self.order, leaves, strict=True)
        return tree.unflatten([jnp.astype(slopes[place], x.dtype) for place, x in pairs])


class _Limited(diffrax.AbstractAdaptiveStepSizeController[Any, Any]):
    """A controller that keeps to `hmax`, and gives up where the default solver would."""

    controller: Any
    ts: Float[Array, " times"]
    limits: Limits

    rtol = property(lambda self: self.controller.rtol)  # pyright: ignore
    atol = property(lambda self: self.controller.atol)  # pyright: ignore
    norm = property(lambda self: self.controller.norm)  # pyright: ignore

    def wrap(self, direction: Any) -> Self:
        return dataclasses.replace(
            self, controller=self.controller.wrap(direction), ts=self.ts * direction
        )

    def init(self, terms: Any, t0: Any, *others: Any) -> Any:  # pyright: ignore
        target, state = self.controller.init(terms, t0, *others)
        return jnp.minimum(target, t0 + self.limits.hmax), (state, jnp.int32(0))

    def adapt_step_size(self, t0: Any, t1: Any, *others: Any) -> Any:  # pyright: ignore
        *others, (state, recent) = others  # pyright: ignore
        adapted = self.controller.adapt_step_size(t0, t1, *others, state)
        accepted, start, target, jumped, state, result = adapted
        target = jnp.minimum(target, start + self.limits.hmax)
        recent = jnp.where(accepted & jnp.any((t0 < self.ts) & (self.ts <= t1)), 0, recent + 1)
        is_done = accepted & (t1 >= self.ts.max())
        is_stuck = ~is_done & ~((start < target) & (accepted | (target < t1)))
        result = RESULTS.where(is_stuck, RESULTS.dt_min_reached, result)
        result = RESULTS.where(recent >= self.limits.mxstep, RESULTS.max_steps_reached, result)
        return accepted, start, target, jumped, (state, recent), result


def _evaluations(solver: Any, attempts: Any) -> Any:
    tableau = solver.tableau if isinstance(solver, diffrax.AbstractERK) else None
    if not isinstance(tableau, diffrax.ButcherTableau):
        return jnp.full_like(attempts, jnp.nan, jnp.float32)
    return tableau.fsal + (tableau.num_stages - tableau.fsal) * attempts


def _with_defaults(
    solver: Any, checkpoints: int, mxstep: int, inputs: Inputs, given: dict[str, Any]
) -> dict[str, Any]:
    limits, ts = jax.lax.stop_gradient((inputs.limits, inputs.ts))
    options = {"dt0": None, "max_steps": None} | given
    if isinstance(solver, diffrax.AbstractAdaptiveSolver):
        options.setdefault("stepsize_controller", diffrax.PIDController(limits.rtol, limits.atol))
    controller = options.setdefault("stepsize_controller", diffrax.ConstantStepSize())
    if isinstance(controller, diffrax.AbstractAdaptiveStepSizeController):
        options["stepsize_controller"] = _Limited(controller=controller, ts=ts, limits=limits)  # pyright: ignore
    elif mxstep < NO_LIMIT and "max_steps" not in given:
        options["max_steps"] = mxstep * max(len(ts) - 1, 1)
    if options["dt0"] is None and isinstance(controller, diffrax.ConstantStepSize):
        raise BadTypeError(
            f"filter_odeint needs dt0 for {type(solver).__name__} with steps of one length.\n"
            "Pass that length as dt0=..., or use an adaptive solver, such as diffrax.Tsit5()."
        )
    if options["dt0"] is not None:  # a length, whichever way the times run
        length = jnp.minimum(jnp.abs(options["dt0"]), limits.hmax)
        options["dt0"] = jnp.where(ts[-1] < ts[0], -length, length).astype(ts.dtype)
    adjoint = options.setdefault("adjoint", diffrax.RecursiveCheckpointAdjoint())
    if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint) and adjoint.checkpoints is None:
        options["adjoint"] = diffrax.RecursiveCheckpointAdjoint(checkpoints)
    elif isinstance(adjoint, diffrax.BacksolveAdjoint):  # its own solve must not fail in silence
        options["adjoint"] = diffrax.BacksolveAdjoint(**{"throw": True} | adjoint.kwargs)
    return options


def _report(solver: Any, solution: Any, ts: Float[Array, " times"], is_valid: Any) -> Report:
    times, stats = jax.lax.stop_gradient(solution.ts), solution.stats
    rows = [jnp.isfinite(y).all(range(1, y.ndim)) for y in jax.tree.leaves(solution.ys)]
    is_finite = functools.reduce(jnp.logical_and, rows, jnp.isfinite(times))
    reached = jnp.sum(jnp.cumsum(~(is_finite & (times == ts))) == 0, dtype=jnp.int32) * is_valid
    endings = {
        Status.BAD_INPUT: ~is_valid,
        Status.TOO_MANY_STEPS: solution.result == RESULTS.max_steps_reached,
        Status.STUCK: solution.result == RESULTS.dt_min_reached,
        Status.BY_DIFFRAX: ~diffrax.is_okay(solution.result),
        Status.NOT_FINITE: jnp.any(is_finite != jnp.isfinite(times)),
    }
    status = jnp.select([*endings.values()], [*map(jnp.int32, endings)], jnp.int32(Status.OK))
    time = times[jnp.maximum(jnp.sum(is_finite) - 1, 0)]
    counts = stats["num_accepted_steps"], stats["num_rejected_steps"]
    return Report(status, time, reached, *counts, _evaluations(solver, stats["num_steps"]))


def solve(
    jaxpr: Any,
    inputs: Inputs,
    *,
    solver: Any,
    given: dict[str, Any],
    checkpoints: int,
    mxstep: int,
    field: Field,
    program: Program,
) -> tuple[State, Report, diffrax.Solution]:
    """Solve for `jaxpr`, which was made from `program`, with the user's options `given`."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise BadTypeError(
            f"solver is {describe(solver)}, which is not a Diffrax solver.\n"
            "Pass an instance, such as diffrax.Tsit5(), or None for objmod's own."
        )
    rtol, atol, hmax, _ = inputs.limits
    is_valid = are_in_order(inputs.ts) & (rtol >= 0) & (atol >= 0) & (rtol + atol > 0) & (hmax > 0)
    ts = jnp.where(is_valid, inputs.ts, 0)
    options = _with_defaults(solver, checkpoints, mxstep, inputs._replace(ts=ts), given)
    if "event" in given:
        options["args"] = field.args.rebuild(field.args.arrays)

    marks = [jax.ShapeDtypeStruct((place,), bool) for place in range(len(inputs.y0))]
    marked = eqx.filter(field.state.rebuild(marks), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    leaves, tree = jax.tree.flatten(marked)
    order = tuple(mark.shape[0] for mark in leaves)
    # Diffrax compiles nothing for an eager call whose field has the operations of an earlier one.
    compared = Keyed(jaxpr if program.fingerprint is None else program, jaxpr)
    term = diffrax.ODETerm(_VectorField(inputs.args, compared, order))
    y0 = tree.unflatten([inputs.y0[place] for place in order])
    # The last time is saved as `t1`, so that a solve which stops early saves where it stopped.
    saveat = diffrax.SaveAt(ts=ts[:-1] if len(ts) > 1 else None, t1=True)
    call = functools.partial(diffrax.diffeqsolve, saveat=saveat, throw=False, **options)
    # An event may read modules. In a scope, JAX does not reuse a trace that has read one.
    solution = atomically(lambda: call(term, solver, ts[0], ts[-1], y0=y0))

    saved = jax.tree.leaves(solution.ys)
    ys = [saved[order.index(place)] for place in range(len(order))]
    report = _report(solver, solution, ts, is_valid)
    return with_stand_ins(inputs, ys, report.reached), report, solution
