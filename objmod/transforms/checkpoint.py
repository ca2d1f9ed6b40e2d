"""`filter_checkpoint`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.core.base.pickling import pickled_as
from objmod.core.trees.narrowing import would_wrap
from objmod.lifting.debugging import is_jit_disabled
from objmod.lifting.lift import LiftedCall
from objmod.lifting.unstaged import run_directly
from objmod.lifting.wrapper import wrap
from objmod.transforms.options import refusing

P = ParamSpec("P")
R = TypeVar("R")


@pickled_as("checkpoint")
def _checkpoint(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    if is_jit_disabled():  # `jax.checkpoint` would trace all the same
        return run_directly(fn, args, kwargs)
    call = LiftedCall.of(fn, args, kwargs)
    too_large = {index: x for index, x in enumerate(call.inputs) if would_wrap(x)}

    def checkpointed(arrays: list[Any]) -> list[Any]:  # new each time, so JAX cannot reuse a trace
        return call.run([too_large.get(index, array) for index, array in enumerate(arrays)])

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
@refusing("static_argnums", "static_argnames", "concrete")
def filter_checkpoint(
    fn: Any = None, *, policy: Callable[..., Any] | None = None, prevent_cse: bool = True
) -> Any:
    """`jax.checkpoint` for functions that use modules.

    Writes happen once, and the recomputation sees the state and the noise of the forward pass.

    Args:
        fn: The function to recompute in the backward pass.
        policy: Which intermediates to store instead, from `jax.checkpoint_policies`.
        prevent_cse: Keep the compiler from merging the two runs. It is not needed inside a scan.

    Examples:
        >>> count = om.Shared(0)
        >>> @om.filter_checkpoint
        ... def square(x):
        ...     count.value += 1
        ...     return x**2
        >>> print(om.filter_grad(square)(3.0), count.value)
        6.0 1
    """
    prevent_cse = any(jax.tree.leaves(prevent_cse))  # JAX also takes one for each argument
    return wrap(_checkpoint, fn, policy=policy, prevent_cse=prevent_cse)
