"""A differential equation as a layer."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.inspecting.capturing import record
from objmod.nn.checks import check_callable, checked_input, describe, mismatch
from objmod.nn.parameters import cast, floating, widened
from objmod.nn.settings import Setting, Tunable, current, setting
from objmod.ode.options import CHECKPOINTS, MXSTEP, Options

_TOLERANCE = 1e-5
_DEFAULTS = {x: value for x, value in Options()._asdict().items() if x not in ("rtol", "atol")}

# The options that may hold arrays: the first are trained, and the second are not.
_FUNCTIONS = "at_break", "event", "discrete_terminating_event"
_SETTINGS = "atol", "breaks", "solver", "stepsize_controller", "adjoint", "progress_meter"
_SETTINGS += "solver_state", "controller_state"


@pickled_as("SolveOptions")
class _Options(om.Module):
    """A dict of options, with the same paths, in which the settings' arrays are buffers."""

    others: dict[str, Any]
    at_break: Any = None
    event: Any = None
    discrete_terminating_event: Any = None
    atol: Any = om.buffer(default=None)
    breaks: Any = om.buffer(default=None)
    solver: Any = om.buffer(default=None)
    stepsize_controller: Any = om.buffer(default=None)
    adjoint: Any = om.buffer(default=None)
    progress_meter: Any = om.buffer(default=None)
    solver_state: Any = om.buffer(default=None)
    controller_state: Any = om.buffer(default=None)

    def items(self) -> list[tuple[str, Any]]:
        held = [(name, getattr(self, name)) for name in _FUNCTIONS + _SETTINGS]
        return [*self.others.items(), *[pair for pair in held if pair[1] is not None]]


def _held(options: dict[str, Any]) -> dict[str, Any] | _Options | None:
    if options.keys().isdisjoint(_SETTINGS):
        return options or None
    fields = {name: options.pop(name) for name in _FUNCTIONS + _SETTINGS if name in options}
    return _Options(options, **fields)


def _option(name: str) -> Any:
    return property(
        lambda layer: layer._solve_options()[name],
        lambda layer, value: layer._set_solve_options(**{name: value}),
    )


class NeuralODE(Tunable):
    """Solves `dy/dt = field(y, t, *args)` by `om.filter_odeint`, in at least float32.

    A batch is one system, whose examples share their steps; map the layer to give each its own.
    Every option but Diffrax's is also an attribute that may be assigned, and their arrays are
    buffers. For `om.capture`, each call records its `stats`.

    Args:
        field: The vector field: a module or a function.
        autonomous: Call it as `field(y, *args)`, without the time, as an `MLP` needs.
        rtol: The solver's relative tolerance, by default 1e-5.
        atol: Its absolute tolerance, likewise. It may be an array, or a pytree like `y`.
        mxstep: The solve fails if it needs more steps than this between two of the times.
        hmax: The longest step.
        checkpoints: How many states a gradient stores.
        writes: Whether a write in the field should "raise", or the solve should "discard" it or
            keep it "once". A norm layer in training mode needs one of the last two.
        throw: Raise `om.SolveError` if the solve fails, rather than give NaN.
        solver: A Diffrax solver, to use in place of objmod's own.
        **options: Any other of `om.filter_odeint`: `breaks`, `at_break`, `event`, `method` and
            `steps`; or with `solver`, those of `diffrax.diffeqsolve`.

    Examples:
        >>> field = nn.MLP(2, 2, 8, 1, jnp.tanh, key=jax.random.key(0))
        >>> y, stats = nn.NeuralODE(field, autonomous=True)(jnp.ones((5, 2)), stats=True)
        >>> print(y.shape, stats.ok)
        (5, 2) True
    """

    field: Callable[..., Any]
    autonomous: bool
    rtol: Setting = om.buffer(metadata=setting())
    atol: Setting = om.buffer(metadata=setting())
    # These are private, so that a subclass may have a `solver` or a `writes` of its own.
    _options: dict[str, Any] | _Options | None = om.field(default=None, repr=False)
    _has_tolerances: bool = om.field(default=False, repr=False)

    mxstep, hmax, checkpoints, writes, throw, breaks, at_break, event, method, steps, solver = map(
        _option, _DEFAULTS
    )

    def __init__(
        self,
        field: Callable[..., Any],
        *,
        autonomous: bool = False,
        rtol: Setting | None = None,
        atol: Any = None,
        mxstep: float = MXSTEP,
        hmax: float = math.inf,
        checkpoints: int = CHECKPOINTS,
        writes: Literal["raise", "discard", "once"] = "raise",
        throw: bool = False,
        solver: Any = None,
        **options: Any,
    ):
        check_callable(self, "field", field)
        self.field = field
        if isinstance(field, om.Module) and not autonomous:
            try:
                inspect.signature(self.field.__call__).bind_partial("y", "t")
            except TypeError:
                received = f"{describe(field)} that takes no t"
                raise mismatch(self, "a field(y, t)", received, "Pass autonomous=True.") from None
        self.autonomous = autonomous
        self._has_tolerances = rtol is not None or atol is not None
        if isinstance(atol, tuple | list | dict) or np.ndim(atol):  # `atol` itself is one number
            options["atol"], atol = atol, None
        self.rtol = _TOLERANCE if rtol is None else rtol
        self.atol = _TOLERANCE if atol is None else atol
        if all(isinstance(tol, float) and not tol for tol in (self.rtol, self.atol)):
            raise mismatch(self, "rtol or atol to be above 0", "0 for both")
        limits = {"mxstep": mxstep, "hmax": hmax, "checkpoints": checkpoints}
        self._set_solve_options(**limits, writes=writes, throw=throw, solver=solver, **options)

    def _solve_options(self) -> dict[str, Any]:
        return _DEFAULTS | dict(() if self._options is None else self._options.items())

    def _with_tolerances(self, options: dict[str, Any], read: Callable[..., Any]) -> dict[str, Any]:
        """`options` and the layer's tolerances, unless those are only its defaults and unwanted."""
        tolerances = {name: read(self, name) for name in ("rtol", "atol")}
        are_default = all(isinstance(x, float) and x == _TOLERANCE for x in tolerances.values())
        has_steps = any(
            options.get(x) is not None for x in ("method", "dt0", "stepsize_controller")
        )
        return (
            options
            if has_steps and are_default and not self._has_tolerances
            else tolerances | options
        )

    def _set_solve_options(self, **changes: Any) -> None:
        options = self._solve_options() | changes
        given = {**self._with_tolerances(options, getattr)}
        own = {name: given.pop(name) for name in Options._fields if name in given}
        Options(**own).check(given)
        for name in options.keys() - {"breaks", "atol"}:
            if isinstance(options[name], jax.core.Tracer):
                raise mismatch(self, f"{name} to be a Python number", "a traced array")
            if hasattr(options[name], "item"):
                options[name] = options[name].item()
        chosen = Options(**own).chosen()
        options = {x: value for x, value in options.items() if x in chosen or x not in _DEFAULTS}
        self._options = _held(options)

    def _solve(self, slope: Any, y0: Any, ts: Any, *args: Any, **changes: Any) -> Any:
        """The states and the stats, in the dtypes of `y0`."""
        y0 = jax.tree.map(lambda y: floating(checked_input(self, y)), y0)
        options = self._with_tolerances(self._solve_options() | changes, current)
        ys, counts = om.filter_odeint(
            slope, jax.tree.map(widened, y0), ts, *args, stats=True, **options
        )
        return jax.tree.map(lambda y, given: cast(y, given.dtype), ys, y0), counts

    def __call__(
        self,
        y0: Any,
        ts: ArrayLike | Sequence[float] | None = None,
        *args: Any,
        stats: bool = False,
        **options: Any,
    ) -> Any:
        """Give `y` at time 1, from `y0` at time 0; or at each of `ts`, along a new leading axis.

        Without `ts`, an event that ends the solve early gives the state at that event.

        Args:
            y0: An array or a pytree of arrays.
            ts: The times, starting with that of `y0`. They may run backwards, and may repeat.
            *args: Passed on to the field.
            stats: Return `(y, stats)`, with the `om.SolveStats` of the solve.
            **options: Those of `om.filter_odeint` that hold for this call alone, such as one
                patient's `breaks` and `at_break`.
        """

        def slope(y: Any, t: Any, *args: Any) -> Any:
            return self.field(y, *args) if self.autonomous else self.field(y, t, *args)

        ys, counts = self._solve(slope, y0, [0.0, 1.0] if ts is None else ts, *args, **options)
        record(self, "stats", counts)
        if ts is None:
            ys = jax.tree.map(lambda y: y[-1], ys)
            if (self._solve_options() | options)["event"] is not None:
                ends = jax.tree.map(lambda end, y: cast(end, y.dtype), counts.y, ys)
                ys = jax.tree.map(functools.partial(jnp.where, counts.ok), ends, ys)
        return (ys, counts) if stats else ys
