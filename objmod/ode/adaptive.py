"""objmod's own adaptive method, as a call sees it."""

import dataclasses

import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError
from objmod.core.jax_internals.reading import collective_axes
from objmod.ode import checking, primitives
from objmod.ode.equation import Equation
from objmod.ode.failure import Status
from objmod.ode.inputs import Inputs
from objmod.ode.running import Result
from objmod.ode.unreached import cause_of, unknown_derivatives


@dataclasses.dataclass(frozen=True)
class Adaptive:
    checkpoints: int

    def __call__(self, equation: Equation, inputs: Inputs) -> Result:
        ts = inputs.ts
        if equation.condition is not None and any(map(collective_axes, equation.jaxprs)):
            raise BadTypeError(
                "filter_odeint cannot find the events of lanes or devices that exchange values.\n"
                "Solve them as one system, with one condition."
            )
        if equation.has_jumps:  # the loop gives `y0` and the last state for its first and last time
            inputs = inputs._replace(ts=jnp.concatenate([ts[:1], ts, ts[-1:]]))
        checking.show_offenders(equation, inputs)
        (ys, delays), report = primitives.solve(equation, inputs, self.checkpoints)
        y, t = [rows[-1] for rows in ys], jnp.where(report.status == Status.OK, ts[-1], report.time)
        if equation.has_jumps:
            ys, report = [rows[1:-1] for rows in ys], report._replace(reached=report.reached - 1)
        if delays is None or report.event_ts is None:
            return Result(ys, report, y, t)
        has_ended = report.status == Status.EVENT
        # The step that would have given an event its derivative may be the one that failed.
        is_cut_off = (report.status > Status.EVENT) & (report.event_ts == report.time)
        cause = cause_of(y, jnp.zeros_like(delays))
        event_ts = report.event_ts + delays + unknown_derivatives(is_cut_off, cause)
        event_ts = jnp.where(jnp.isfinite(report.event_ts), event_ts, jnp.nan)
        return Result(ys, report, y, t + jnp.where(has_ended, delays[0], 0), event_ts)
