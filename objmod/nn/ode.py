"""A differential equation as a layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

import objmod as om
from objmod.nn.checks import check_callable, checked_input, checked_number, describe, mismatch
from objmod.nn.parameters import cast, floating, widened


class NeuralODE(om.Module):
    """Solves `dy/dt = field(y, t, *args)` by `om.filter_odeint`, in at least float32.

    A batch is one system, whose examples share their steps; map the layer to give each its own.

    Args:
        field: The vector field: a module or a function.
        autonomous: Call it as `field(y, *args)`, without the time, as an `MLP` needs.
        rtol: The solver's relative tolerance.
        atol: Its absolute tolerance.
    """

    field: Callable[..., Any]
    autonomous: bool
    rtol: float
    atol: float

    def __init__(
        self,
        field: Callable[..., Any],
        *,
        autonomous: bool = False,
        rtol: float = 1e-5,
        atol: float = 1e-5,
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
        self.rtol = checked_number(self, "rtol", rtol)
        self.atol = checked_number(self, "atol", atol)
        if not rtol and not atol:
            raise mismatch(self, "rtol or atol to be above 0", "0 for both")

    def __call__(self, y0: Any, ts: ArrayLike | Sequence[float] | None = None, *args: Any) -> Any:
        """Give `y` at time 1, from `y0` at time 0; or at each of `ts`, along a new leading axis.

        Args:
            y0: An array or a pytree of arrays.
            ts: Increasing times, starting with that of `y0`.
            *args: Passed on to the field.
        """

        def slope(y: Any, t: Any, *args: Any) -> Any:
            return self.field(y, *args) if self.autonomous else self.field(y, t, *args)

        y0 = jax.tree.map(lambda y: floating(checked_input(self, y)), y0)
        times = jnp.array([0.0, 1.0]) if ts is None else ts
        ys = om.filter_odeint(
            slope, jax.tree.map(widened, y0), times, *args, rtol=self.rtol, atol=self.atol
        )
        return jax.tree.map(lambda y, start: cast(y[-1] if ts is None else y, start.dtype), ys, y0)
