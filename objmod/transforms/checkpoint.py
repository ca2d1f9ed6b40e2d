"""`filter_checkpoint`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.lifting.lift import LiftedCall
from objmod.lifting.wrapper import wrap

P = ParamSpec("P")
R = TypeVar("R")


def _checkpoint(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    call = LiftedCall.of(fn, args, kwargs)

    def checkpointed(arrays: list[Any]) -> list[Any]:  # new each time, so JAX cannot reuse a trace
        return call.run(arrays)

    arrays = jax.checkpoint(checkpointed, **options)(call.inputs)
    return call.commit([*map(jnp.asarray, arrays)])  # a constant comes back as NumPy


@overload
def filter_checkpoint(
    fn: Callable[P, R], *, policy: Callable[..., Any] | None = None, prevent_cse: bool = True
) -> Callable[P, R]: ...
@overload
def filter_checkpoint(
    *, policy: Callable[..., Any] | None = None, prevent_cse: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def filter_checkpoint(
    fn: Any = None, *, policy: Callable[..., Any] | None = None, prevent_cse: bool = True
) -> Any:
    """`jax.checkpoint` for functions that use modules.

    Writes happen once, and the recomputation sees the state and the noise of the forward pass.
    """
    return wrap(_checkpoint, fn, policy=policy, prevent_cse=prevent_cse)
