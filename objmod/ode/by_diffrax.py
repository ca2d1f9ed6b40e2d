"""Sending a solve through Diffrax, with the limits, breaks and failures of the default solver."""

import dataclasses
import functools
from typing import Any, NoReturn

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.closures.fingerprints import Keyed
from objmod.core.jax_internals.primitives import define_primitive, is_zero
from objmod.core.trees.messages import describe
from objmod.lifting.lift import atomically
from objmod.lifting.programs import Program
from objmod.ode import breaks, diffrax_control, options
from objmod.ode.diffrax_control import AdaptiveGuide, Guide, in_staged_order
from objmod.ode.diffrax_probe import needs_probe
from objmod.ode.diffrax_roots import with_root_finder
from objmod.ode.equation import Equation
from objmod.ode.failure import Report, Status
from objmod.ode.field import Stager
from objmod.ode.forward import are_valid
from objmod.ode.inputs import Inputs
from objmod.ode.running import Result
from objmod.ode.step import State
from objmod.ode.system import System, choose, direction, read_row
from objmod.ode.unreached import with_stand_ins

_DIRECT_STEPS = 4096  # by default, for `DirectAdjoint`, whose cost grows with its bound
_REVERSE_ONLY = diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint
_WITHOUT_STEPS = diffrax.BacksolveAdjoint, diffrax.ImplicitAdjoint  # they differentiate no step


class _VectorField(eqx.Module):
    """The staged field for Diffrax, whose `y` has the user's structure with its dicts sorted."""

    args: list[Any]
    ends: Float[Array, " 2"] | None  # the times at which to keep the field from its breaks
    equation: Keyed = eqx.field(static=True)
    order: tuple[int, ...] = eqx.field(static=True)  # the place in the jaxpr of each leaf of `y`

    def __call__(self, t: Any, y: Any, _: Any) -> Any:
        system = System(self.equation.value)
        t = jnp.astype(t, system.time_type.dtype)
        if self.ends is not None:
            t += stop_gradient(jnp.clip(t, self.ends[0], self.ends[1]) - t)
        slopes = system.slope(in_staged_order(y, self.order), t, self.args)
        return jax.tree.structure(y).unflatten([slopes[place] for place in self.order])


class _InTrueTime(eqx.Module):
    """An event's condition, to which Diffrax would give the time negated in a backward solve."""

    condition: Any
    sign: Any

    def __call__(self, t: Any, y: Any, args: Any, **others: Any) -> Any:
        return self.condition(self.sign * t, y, args, **others)


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise BadTypeError(
        "This adjoint of Diffrax has no forward mode.\n"
        "Pass adjoint=diffrax.ForwardMode() to filter_odeint, or use reverse mode."
    )


def _mark_tangents(primals: Any, tangents: Any) -> Any:
    return primals, [x if is_zero(x) else _tangent_p.bind(x)[0] for x in tangents]


# Identities. The second marks tangents: reverse mode transposes it, and forward mode runs it.
_reverse_only_p = define_primitive(
    "objmod_reverse_only",
    run=lambda *arrays: [*arrays],
    types=lambda *types: ([*types], set()),
    batch=lambda _, arrays, dims: (_reverse_only_p.bind(*arrays), dims),
    jvp=_mark_tangents,
)
_tangent_p = define_primitive(
    "objmod_reverse_only_tangent",
    run=_refuse_forward_mode,
    types=lambda aval: ([aval], set()),
    batch=lambda _, arrays, dims: (
        _refuse_forward_mode() if dims[0] is not None else (_tangent_p.bind(*arrays), dims)
    ),
    transpose=lambda bars, _: bars,
)


def _refuse_moving_jumps(*_: Any) -> NoReturn:
    raise BadTypeError(
        "BacksolveAdjoint cannot differentiate where the vector field of filter_odeint jumps, and "
        "that depends on y or on what is differentiated.\nLeave out adjoint=, or solver= too."
    )


def _dropped(name: str, beside: str, fix: str = "Leave one of them out.") -> BadValueError:
    return BadValueError(f"filter_odeint would ignore {name} beside {beside}.\n{fix}")


def check_solver(solver: Any, given: dict[str, Any], chosen: set[str]) -> None:
    """`given` are Diffrax's options, and `chosen` names those of ours that are not the default."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise BadTypeError(
            f"solver is {describe(solver)}, which is not a Diffrax solver.\n"
            "Pass an instance, such as diffrax.Tsit5(), or None for objmod's own."
        )
    name, terms = type(solver).__name__, solver.term_structure
    if not (isinstance(terms, type) and issubclass(diffrax.ODETerm, terms)):
        raise BadTypeError(
            f"{name} needs several terms, but filter_odeint has one vector field.\n"
            'For a Hamiltonian pass method="leapfrog", and for an SDE use om.filter_sdeint.\n'
            "Or call diffrax.diffeqsolve, with terms made from om.pure(module)."
        )
    tolerances, controller = chosen & {"rtol", "atol"}, given.get("stepsize_controller")
    if tolerances and controller is not None:
        raise _dropped(min(tolerances), "stepsize_controller")
    if tolerances and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise _dropped(min(tolerances), f"{name}, which estimates no error", "Pass only dt0.")
    if "hmax" in chosen and isinstance(controller, diffrax.StepTo):
        raise _dropped("hmax", "StepTo")
    adjoint = given.get("adjoint")
    is_open = (
        isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint) and adjoint.checkpoints is None
    )
    if "checkpoints" in chosen and adjoint is not None and not is_open:
        raise _dropped("checkpoints", "this adjoint")
    if not isinstance(given.get("event"), diffrax.Event | None):
        raise BadTypeError(
            f"event is {describe(given['event'])}. With solver=, pass a diffrax.Event."
        )
    if (dt0 := given.get("dt0")) is not None:
        options.check_length("dt0", dt0)
    elif isinstance(controller, diffrax.ConstantStepSize) or not (
        controller is not None or isinstance(solver, diffrax.AbstractAdaptiveSolver)
    ):
        raise BadTypeError(
            f"filter_odeint needs dt0 for {name} with steps of one length.\n"
            "Pass that length as dt0=..., or use an adaptive solver, such as diffrax.Tsit5()."
        )


def default_tolerances(solver: Any, is_double: bool) -> tuple[float, float]:
    """`rtol` and `atol`. The iterations of an implicit solver must converge well within them."""
    if is_double:
        return options.DOUBLE_TOLERANCES
    return (1e-5, 1e-7) if isinstance(solver, diffrax.AbstractImplicitSolver) else (1e-6, 1e-7)


def _evaluations(solver: Any, attempts: Any) -> Any:
    if type(solver) is diffrax.Euler:
        return attempts
    tableau = solver.tableau if isinstance(solver, diffrax.AbstractERK) else None
    if not isinstance(tableau, diffrax.ButcherTableau):
        return jnp.full_like(attempts, jnp.nan, jnp.float32)
    return tableau.fsal + (tableau.num_stages - tableau.fsal) * attempts


@dataclasses.dataclass(eq=False)
class ByDiffrax:
    solver: Any
    given: dict[str, Any]  # the user's options for `diffeqsolve`
    chosen: set[str]
    checkpoints: int
    mxstep: int
    stager: Stager
    program: Program  # from which the field was made

    @property
    def adjoint(self) -> Any:
        adjoint = self.given.get("adjoint") or diffrax.RecursiveCheckpointAdjoint()
        if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint) and adjoint.checkpoints is None:
            return diffrax.RecursiveCheckpointAdjoint(self.checkpoints)
        if isinstance(adjoint, diffrax.BacksolveAdjoint):  # its own solve must not fail in silence
            return diffrax.BacksolveAdjoint(**{"throw": True} | adjoint.kwargs)
        return adjoint

    def _controller(self, inputs: Inputs) -> Any:
        if (controller := self.given.get("stepsize_controller")) is not None:
            return controller
        if self.given.get("dt0") is not None and not self.chosen & {"rtol", "atol"}:
            return diffrax.ConstantStepSize()
        rtol, atol = stop_gradient(inputs.limits[:2])
        return diffrax.PIDController(rtol, atol, norm=diffrax_control.largest_leaf_norm)

    def _options(self, inputs: Inputs, equation: Keyed, order: tuple[int, ...]) -> dict[str, Any]:
        ts, limits = stop_gradient((inputs.ts, inputs.limits))
        found = {"dt0": None, "max_steps": None} | self.given | {"adjoint": self.adjoint}
        controller = self._controller(inputs)
        is_adaptive = isinstance(controller, diffrax.AbstractAdaptiveStepSizeController)
        sees_state = not isinstance(self.adjoint, _WITHOUT_STEPS)
        held = Inputs([], ts, limits, inputs.args if sees_state else stop_gradient(inputs.args))
        guide: Any = AdaptiveGuide if is_adaptive else Guide
        one = jnp.ones_like(ts[0])
        is_explicit, is_probed = not isinstance(self.solver, diffrax.AbstractImplicitSolver), None
        if is_adaptive and sees_state:
            is_probed = needs_probe(equation.value, inputs, is_explicit)
        found["stepsize_controller"] = guide(
            controller, held, one, is_probed, is_explicit, equation, order, sees_state
        )
        solver = with_root_finder(self.solver, None if is_adaptive else (limits.rtol, limits.atol))
        if found["dt0"] is not None:  # a length, whichever way the times run
            length = jnp.minimum(jnp.abs(found["dt0"]), limits.hmax).astype(ts.dtype)
            found["dt0"] = direction(ts) * jnp.where(length > 0, length, jnp.inf)
        if isinstance(self.adjoint, diffrax.DirectAdjoint) and "max_steps" not in self.given:
            most = self.mxstep * max(len(ts) - 1, 1)
            found["max_steps"] = most if "mxstep" in self.chosen else _DIRECT_STEPS
        if (event := found.get("event")) is not None:
            in_true_time = functools.partial(_InTrueTime, sign=direction(ts))
            conditions = jax.tree.map(in_true_time, event.cond_fn, is_leaf=callable)
            found["event"] = diffrax.Event(conditions, event.root_finder, event.direction)
            found["args"] = self.stager.args.rebuild(self.stager.args.arrays)
        # The last time is saved as `t1`, so that a solve which stops early saves where it stopped.
        saved = None if len(ts) == 1 or self._is_steady else inputs.ts[:-1]
        return found | {"solver": solver, "saveat": diffrax.SaveAt(ts=saved, t1=True)}

    @property
    def _is_steady(self) -> bool:
        return isinstance(self.adjoint, diffrax.ImplicitAdjoint)

    def _guarded(self, system: System, inputs: Inputs) -> Inputs:
        """The same inputs, which refuse any derivative that the adjoint cannot give."""
        if isinstance(self.adjoint, _REVERSE_ONLY):
            leaves, tree = jax.tree.flatten(inputs)
            marked = iter(_reverse_only_p.bind(*filter(is_inexact, leaves)))
            inputs = tree.unflatten([next(marked) if is_inexact(x) else x for x in leaves])
        if isinstance(self.adjoint, diffrax.BacksolveAdjoint):
            jumping = system.reader(lambda x: diffrax_control.is_jump(x) and not x.is_activation)
            causes: Any = diffrax_control.sources_of(jumping, inputs)
            if any(not switch.is_activation for switch in system.crossed.switches):
                causes = [*inputs.y0, *filter(is_inexact, inputs.args)]
            if causes:
                zero = diffrax_control.derivatives_of(
                    _refuse_moving_jumps, causes, (), 0 * inputs.ts[0]
                )
                inputs = inputs._replace(y0=[y + zero.astype(y.dtype) for y in inputs.y0])
        return inputs

    def __call__(self, equation: Equation, inputs: Inputs) -> Result:
        if self._is_steady and len(inputs.ts) > 2:
            raise BadValueError("ImplicitAdjoint gives only the last state. Pass just two times.")
        system = System(equation)
        is_valid = are_valid(system, inputs)
        if (dt0 := self.given.get("dt0")) is not None:
            is_valid &= jnp.abs(dt0) > 0
        safe = self._guarded(system, inputs._replace(ts=jnp.where(is_valid, inputs.ts, 0)))
        ts = safe.ts

        marks = [jax.ShapeDtypeStruct((place,), bool) for place in range(len(inputs.y0))]
        marked = self.stager.state.rebuild(marks)
        leaves, tree = jax.tree.flatten(
            eqx.filter(marked, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        )
        order = tuple(mark.shape[0] for mark in leaves)
        # Diffrax compiles nothing for an eager call with the operations of an earlier one.
        same = equation.field if self.program.fingerprint is None else self.program
        keyed = Keyed((same, equation._replace(field=None)), equation)
        own_args = safe.args[equation.place_of("field")]
        term = diffrax.ODETerm(_VectorField(own_args, _inner_ends(system, safe), keyed, order))
        y0 = tree.unflatten([safe.y0[place] for place in order])
        chosen = self._options(safe, keyed, order)
        call = functools.partial(diffrax.diffeqsolve, term, throw=False, **chosen)
        # An event may read modules. In a scope, JAX does not reuse a trace that has read one.
        solution = atomically(lambda: call(t0=ts[0], t1=ts[-1], y0=y0))

        ys, times = in_staged_order(solution.ys, order), solution.ts
        if isinstance(self.adjoint, _WITHOUT_STEPS):
            times = stop_gradient(times)
        if self._is_steady and len(ts) == 2:
            ys = [jnp.concatenate([y[None], rows]) for y, rows in zip(inputs.y0, ys, strict=True)]
            times = jnp.concatenate([ts[:1], times])
        report, last = self._report(
            solution, ys, times, ts, is_valid, chosen["stepsize_controller"], chosen["dt0"]
        )
        ys = _of_no_length(system, inputs, ys)
        end, t = [read_row(rows, last) for rows in ys], read_row(times, last)
        return Result(
            with_stand_ins(inputs, ys, report, keeps_last=False), report, end, t, None, solution
        )

    def _report(
        self, solution: Any, ys: State, times: Any, ts: Any, is_valid: Any, guide: Guide, dt0: Any
    ) -> tuple[Report, Any]:
        """The report, and the row of the last state that was saved."""
        times, ts = stop_gradient((times, ts))
        rows = [jnp.isfinite(y).all(range(1, y.ndim)) for y in ys]
        is_finite = functools.reduce(jnp.logical_and, rows, jnp.isfinite(times))
        is_reached = is_finite & (
            (times == ts) | self._is_steady & diffrax.is_okay(solution.result)
        )
        is_coarse = False
        if dt0 is not None and not isinstance(guide, AdaptiveGuide):
            # Diffrax takes the last hundred floats before the end in one step.
            spacing, span = abs(jnp.spacing(jnp.max(abs(ts)))), abs(ts[-1] - ts[0])
            is_coarse = (span > 0) & (100 * spacing > jnp.maximum(abs(dt0), span / 100))
        is_kept = is_valid & ~jnp.asarray(is_coarse)
        reached = jnp.sum(jnp.cumsum(~is_reached) == 0, dtype=jnp.int32) * is_kept
        endings = {
            Status.BAD_INPUT: ~is_valid,
            Status.STUCK: (solution.result == RESULTS.dt_min_reached) | is_coarse,
            Status.TOO_MANY_STEPS: solution.result == RESULTS.max_steps_reached,
            Status.BY_DIFFRAX: ~diffrax.is_okay(solution.result),
            Status.NOT_FINITE: jnp.any(is_finite != jnp.isfinite(times)),
            Status.EVENT: solution.result == RESULTS.event_occurred,
        }
        status = jnp.select([*endings.values()], [*map(jnp.int32, endings)], jnp.int32(Status.OK))
        last, stats = (
            jnp.maximum(jnp.sum(is_finite, dtype=jnp.int32) - 1, 0) * is_kept,
            solution.stats,
        )
        counts = stats["num_accepted_steps"], stats["num_rejected_steps"]
        evaluations = _evaluations(self.solver, stats["num_steps"])
        return Report(status, times[last], reached, *counts, evaluations), last


def _inner_ends(system: System, inputs: Inputs) -> Float[Array, " 2"] | None:
    if not system.has_breaks:
        return None
    ends = stop_gradient((inputs.ts[0], inputs.ts[-1]))
    inside = breaks.keeping_inside(system, inputs, *ends)
    return jnp.sort(jnp.stack([jnp.where(jnp.isfinite(t), inside(t), t) for t in ends]))


def _of_no_length(system: System, inputs: Inputs, ys: State) -> State:
    """`ys`, with their derivatives in the times if those are all equal, which Diffrax omits."""
    y0, ts, args, equation = inputs.y0, inputs.ts, inputs.args, system.equation
    is_empty = ts[0] == ts[-1]
    moved = jax.custom_jvp(
        lambda ts, fixed: [jnp.zeros((len(ts), *y.shape), y.dtype) for y in fixed[0]]
    )

    @moved.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        (ts, (y0, args)), dot = primals, tangents[0] - tangents[0][0]
        slopes = System(equation).slope(y0, stop_gradient(ts[0]), args)
        slopes = [jnp.where(ts[0] == ts[-1], k, 0) for k in slopes]
        return moved(*primals), [dot.astype(k.dtype).reshape(-1, *[1] * k.ndim) * k for k in slopes]

    starts = map(jnp.add, y0, moved(ts, stop_gradient((y0, args))))
    return choose(is_empty, [*starts], ys)
