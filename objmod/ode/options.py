"""Checking the times and the options of a solve, as far as they are known before it runs."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from objmod.core.base.errors import BadTypeError, BadValueError, StructureError
from objmod.core.base.kinds import is_inexact
from objmod.core.graphs.graph import Flat, flatten
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array, join, map_leaves
from objmod.ode.events import Event, check_functions
from objmod.ode.step import State
from objmod.ode.tableaux import ODE_METHODS

MXSTEP, CHECKPOINTS = 100_000, 32
KNOTS = object()  # as `breaks`, it sets `Equation.has_knots`
NO_LIMIT = 2**31 - 1  # for `mxstep`
# The default `rtol` and `atol`, by the precision of `y`.
DOUBLE_TOLERANCES, SINGLE_TOLERANCES = (1.4e-8, 1.4e-8), (1e-7, 1.4e-8)
_PRECISE = 1e-3  # about the rounding of TF32, which would pass for the error of a finer step
_SET_BY_THE_CALL = ("terms", "t0", "t1", "args", "saveat")


def _is_known(value: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def checked_times(ts: Any, y0: State, may_be_endless: bool) -> Float[Array, " times"]:
    """`ts` as an array that is as precise as `y0`, since times enter each step's arithmetic."""
    times = jnp.asarray(ts)
    if times.ndim != 1 or times.size == 0 or jnp.iscomplexobj(times):
        raise BadValueError(f"ts is {describe(times)}. Pass a vector of times, starting with y0's.")
    dtypes = [jnp.float32, times.dtype if is_inexact(times) else jnp.result_type(float)]
    dtypes += [jnp.finfo(y.dtype).dtype for y in y0]
    dtype = jnp.dtype(max(dtypes, key=lambda x: jnp.dtype(x).itemsize))
    if _is_known(ts):
        _check_times(np.asarray(ts, float), dtype, may_be_endless)
    converted = jax.lax.convert_element_type(times, dtype)
    if _is_known(ts) or is_inexact(times):
        return converted
    moved = jnp.max(jnp.abs(converted.astype(times.dtype) - times))  # as timestamps would be
    return jnp.where(moved > (times.max() - times.min()) // 100, jnp.nan, converted)


def _check_times(ts: Float[np.ndarray, " times"], dtype: Any, may_be_endless: bool) -> None:
    finite = ts[:-1] if may_be_endless and len(ts) > 1 and np.isinf(ts[-1]) else ts
    if not np.isfinite(finite).all():
        raise BadValueError("ts holds NaN or infinity.\nPass finite times; to pad, repeat one.")
    if not ((np.diff(ts) >= 0).all() or (np.diff(ts) <= 0).all()):
        raise BadValueError(
            "The times in ts go both forwards and backwards.\n"
            "Sort them, in either direction; to pad, repeat the last one."
        )
    # Times that rounding had made equal would pass for padding.
    if 0 < np.ptp(finite) < 100 * np.abs(finite.astype(dtype) - finite).max():
        raise BadValueError(
            f"The times in ts are too close together for {dtype}, so far from zero.\n"
            "Subtract ts[0] from them first, or turn on jax_enable_x64."
        )


def _check_number(name: str, value: Any, least: float, may_be_traced: bool = False) -> None:
    if not isinstance(value, numbers.Real | jax.Array | np.ndarray) or np.ndim(value):
        raise BadTypeError(f"{name} is {describe(value)}. Pass one number.")
    if not _is_known(value) and not may_be_traced:
        raise BadTypeError(f"{name} is traced, but it shapes the program. Pass a Python number.")
    if _is_known(value) and not float(value) >= least:
        bound = "above 0" if 0 < least < 1 else f"of at least {least}"
        raise BadValueError(f"{name} is {value}. Pass a number {bound}.")


def check_length(name: str, value: Any) -> None:
    """That of a step, whose sign does not matter."""
    is_number = isinstance(value, numbers.Real | jax.Array | np.ndarray)
    _check_number(name, abs(value) if is_number else value, math.ulp(0), may_be_traced=True)


def checked_tolerances(rtol: Any, atol: Any, state: Flat) -> tuple[Any, State | None]:
    """The least `atol`; and that of each array of `y`, unless it is one number for all."""
    _check_number("rtol", rtol, 0, may_be_traced=True)
    atols = None
    if not isinstance(atol, numbers.Real | jax.Array | np.ndarray) or np.ndim(atol):
        atols = _by_array(atol, state)
        xp = np if _is_known(atols) else jnp
        atol = xp.min(xp.stack([xp.min(x, initial=np.inf) for x in atols]))
    _check_number("atol", atol, 0, may_be_traced=True)
    if _is_known((rtol, atol)) and not float(rtol) + float(atol):
        raise BadValueError("rtol and atol are both 0, which no step can meet. Raise one of them.")
    return atol, atols


def _by_array(atol: Any, state: Flat) -> State:
    y = dict(zip(state.layout.paths, state.arrays, strict=True))
    is_flat = isinstance(atol, list | tuple) and all(isinstance(x, numbers.Real) for x in atol)
    if is_flat and [*y] == [""]:
        atol = np.asarray(atol, float)
    flat = flatten(
        map_leaves(lambda x: np.asarray(x, float) if isinstance(x, numbers.Real) else x, atol)
    )
    given: dict[str, Any] = (
        dict.fromkeys(y, atol) if is_array(atol) else flat.by_path(range(len(flat.arrays)))
    )
    for path in y | given:
        shapes = [side[path].shape for side in (given, y) if path in side]
        fits = len(shapes) == 2 and len(shapes[0]) <= len(shapes[1])
        if not fits or any(a not in (1, b) for a, b in zip(*map(reversed, shapes), strict=False)):
            was, now = (describe(side[path]) if path in side else "nothing" for side in (y, given))
            raise StructureError(
                f"atol has {now} for {join('y', path)}, which is {was}.\n"
                "Pass one number, or a pytree like y0 whose arrays broadcast to its shapes."
            )
    return [given[path] if is_inexact(given[path]) else given[path] * 1.0 for path in y]


def is_precise(rtol: Any, atol: Any) -> bool:
    """Whether the tolerance is, or may be, finer than a quick matrix product."""
    return not _is_known((rtol, atol)) or (float(rtol) or float(atol)) < 0.999 * _PRECISE


def checked_breaks(breaks: Any, dtype: Any) -> Float[Array, " breaks"] | None:
    times = jnp.atleast_1d(jnp.asarray(() if breaks is None else breaks))
    if times.ndim != 1 or jnp.iscomplexobj(times) or times.dtype == bool:
        raise BadValueError(f"breaks is {describe(times)}. Pass a vector of times.")
    return None if times.size == 0 else jax.lax.convert_element_type(times, dtype)


def check_common(checkpoints: Any, writes: Any, throw: Any) -> None:
    _check_number("checkpoints", checkpoints, 1)
    if math.isinf(checkpoints):
        raise BadValueError("checkpoints is inf, but their memory is set aside. Pass a count.")
    if not isinstance(throw, bool):
        raise BadTypeError(f"throw is {describe(throw)}. Pass True or False.")
    if writes not in ("raise", "discard", "once"):
        raise BadValueError(f'writes is "raise", "discard" or "once", not {writes!r}.')


def check_fixed(method: Any, steps: Any, methods: Sequence[str]) -> None:
    if not isinstance(method, str) or method not in methods:
        names = ", ".join(f'"{name}"' for name in methods)
        found = "steps needs a method" if method is None else f"method is {method!r}"
        raise BadValueError(f"{found}. Pass one of {names} as method.")
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or steps < 1:
        raise BadValueError(
            f"steps is {describe(steps) if is_array(steps) else repr(steps)}.\n"
            "Pass a Python integer: the number of equal steps between each two of ts."
        )


class Options(NamedTuple):
    """Those of `filter_odeint`, with their defaults."""

    rtol: Any = None
    atol: Any = None
    mxstep: Any = MXSTEP
    hmax: Any = math.inf
    checkpoints: Any = CHECKPOINTS
    writes: Any = "raise"
    throw: Any = False
    breaks: Any = ()
    at_break: Any = None
    event: Any = None
    method: Any = None
    steps: Any = None
    solver: Any = None

    def chosen(self) -> set[str]:
        """The names of those that are not the default."""

        def is_default(name: str, value: Any) -> bool:
            default = self._field_defaults[name]
            if name == "breaks":
                return value is None or (isinstance(value, tuple | list) and not value)
            return value is default or (isinstance(value, numbers.Real | str) and value == default)

        return {name for name, value in self._asdict().items() if not is_default(name, value)}

    def check(self, diffrax_options: dict[str, Any]) -> None:
        """All that can be checked without `y0`, and without Diffrax."""
        _check_number("mxstep", self.mxstep, 1)
        _check_number("hmax", self.hmax, math.ulp(0), may_be_traced=True)
        check_common(self.checkpoints, self.writes, self.throw)
        chosen = self.chosen()
        if chosen & {"method", "steps"}:
            check_fixed(self.method, self.steps, ODE_METHODS)
            adaptive = chosen - {"method", "steps", "checkpoints", "writes", "throw"}
            if others := sorted(adaptive | {*diffrax_options}):
                raise BadValueError(
                    f"{others[0]} is an option for adaptive steps, but method and steps ask for "
                    f"fixed ones.\nLeave out either {others[0]} or those two."
                )
        if self.at_break is not None and not callable(self.at_break):
            raise BadTypeError(f"at_break is {describe(self.at_break)}. Pass a function of (y, i).")
        if self.solver is None:
            self._check_own(diffrax_options)
        elif self.at_break is not None or isinstance(self.event, Event):
            raise BadTypeError(
                f"{'at_break' if self.at_break else 'An om.Event'} needs objmod's own solver.\n"
                "Leave out solver=, or make one solve from each jump to the next."
            )
        for name in _SET_BY_THE_CALL:
            if name in diffrax_options:
                raise BadTypeError(
                    f"filter_odeint sets Diffrax's {name!r} itself, from fn, ts and args.\n"
                    "To choose it, call diffrax.diffeqsolve on diffrax.ODETerm(om.pure(module))."
                )

    def _check_own(self, diffrax_options: dict[str, Any]) -> None:
        if diffrax_options:
            raise BadTypeError(
                f"filter_odeint has no option {next(iter(diffrax_options))!r} of its own.\nIf it "
                "is one of Diffrax's, pass a solver too, such as solver=diffrax.Tsit5()."
            )
        if isinstance(self.event, Event):
            check_functions(self.event)
        elif self.event is not None:
            raise BadTypeError(
                f"event is {describe(self.event)}. Pass an om.Event.\n"
                "For one of Diffrax's, pass a solver too, such as solver=diffrax.Tsit5()."
            )
