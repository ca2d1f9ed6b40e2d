"""A differential equation as a layer."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import ArrayLike

import objmod as om
from objmod.inspecting.capturing import record
from objmod.nn.checks import check_callable, checked_input, describe, mismatch
from objmod.nn.parameters import cast, floating, widened
from objmod.nn.settings import Setting, Tunable, current, setting
from objmod.ode.options import check_options

_DEFAULTS = {
    "mxstep": math.inf,
    "hmax": math.inf,
    "checkpoints": 32,
    "writes": "raise",
    "throw": False,
    "solver": None,
}


def _option(name: str) -> Any:
    return property(
        lambda layer: layer._solve_options()[name],
        lambda layer, value: layer._set_solve_options(**{name: value}),
    )


class NeuralODE(Tunable):
    """Solves `dy/dt = field(y, t, *args)` by `om.filter_odeint`, in at least float32.

    A batch is one system, whose examples share their steps; map the layer to give each its own.
    Every option but Diffrax's is also an attribute that may be assigned. For `om.capture`, each
    call records its `stats`.

    Args:
        field: The vector field: a module or a function.
        autonomous: Call it as `field(y, *args)`, without the time, as an `MLP` needs.
        rtol: The solver's relative tolerance. An array is held as a buffer.
        atol: Its absolute tolerance, likewise.
        mxstep: The solve fails if it needs more steps than this between two of the times.
        hmax: The longest step.
        checkpoints: How many states a gradient stores.
        writes: Whether a write in the field should "raise", or the solve should "discard" it or
            keep it "once". A norm layer in training mode needs one of the last two.
        throw: Raise `om.SolveError` if the solve fails, rather than give NaN.
        solver: A Diffrax solver, to use in place of objmod's own.
        **diffrax_options: With `solver`, further options of `diffrax.diffeqsolve`.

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
    # It is private, so that a subclass may have a `solver` or a `writes` of its own.
    _options: dict[str, Any] | None = om.field(default=None, repr=False)

    mxstep, hmax, checkpoints, writes, throw, solver = map(_option, _DEFAULTS)

    def __init__(
        self,
        field: Callable[..., Any],
        *,
        autonomous: bool = False,
        rtol: Setting = 1e-5,
        atol: Setting = 1e-5,
        mxstep: float = math.inf,
        hmax: float = math.inf,
        checkpoints: int = 32,
        writes: Literal["raise", "discard", "once"] = "raise",
        throw: bool = False,
        solver: Any = None,
        **diffrax_options: Any,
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
        self.rtol = rtol
        self.atol = atol
        if all(isinstance(tol, float) and not tol for tol in (self.rtol, self.atol)):
            raise mismatch(self, "rtol or atol to be above 0", "0 for both")
        limits = {"mxstep": mxstep, "hmax": hmax, "checkpoints": checkpoints}
        self._set_solve_options(
            **limits, writes=writes, throw=throw, solver=solver, **diffrax_options
        )

    def _solve_options(self) -> dict[str, Any]:
        return _DEFAULTS | (self._options or {})

    def _set_solve_options(self, **changes: Any) -> None:
        options = self._solve_options() | changes
        check_options(**options)
        for name, value in options.items():
            if isinstance(value, jax.core.Tracer):
                raise mismatch(self, f"{name} to be a Python number", "a traced array")
            if hasattr(value, "item"):  # held as an array, it would be trained
                options[name] = value.item()
        self._options = None if options == _DEFAULTS else options

    def __call__(
        self,
        y0: Any,
        ts: ArrayLike | Sequence[float] | None = None,
        *args: Any,
        stats: bool = False,
    ) -> Any:
        """Give `y` at time 1, from `y0` at time 0; or at each of `ts`, along a new leading axis.

        Args:
            y0: An array or a pytree of arrays.
            ts: The times, starting with that of `y0`. They may run backwards, and may repeat.
            *args: Passed on to the field.
            stats: Return `(y, stats)`, with the `om.SolveStats` of the solve.
        """

        def slope(y: Any, t: Any, *args: Any) -> Any:
            return self.field(y, *args) if self.autonomous else self.field(y, t, *args)

        y0 = jax.tree.map(lambda y: floating(checked_input(self, y)), y0)
        times = jnp.array([0.0, 1.0]) if ts is None else ts
        options = self._solve_options() | {name: current(self, name) for name in ("rtol", "atol")}
        start = jax.tree.map(widened, y0)
        ys, counts = om.filter_odeint(slope, start, times, *args, stats=True, **options)
        record(self, "stats", counts)
        y = jax.tree.map(lambda y, given: cast(y[-1] if ts is None else y, given.dtype), ys, y0)
        return (y, counts) if stats else y
