"""`filter_checkpoint`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.core.graph import flatten, unflatten
from objmod.core.scope import Scope
from objmod.lifting.lift import Outcome, finish
from objmod.lifting.wrapper import wrap

P = ParamSpec("P")
R = TypeVar("R")


def _checkpoint(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    flat = flatten((args, kwargs), keep=lambda _: True)
    scope = Scope()
    outcomes: list[Outcome] = []

    def checkpointed(arrays: list[Any]) -> list[Any]:
        with scope:
            args, kwargs = unflatten(flat.graph, arrays, flat.kept)
            finished = finish(scope, fn(*args, **kwargs))
        outcomes.append(finished.outcome)
        return finished.arrays

    arrays = jax.checkpoint(checkpointed, **options)(flat.arrays)
    return outcomes[0].commit([*map(jnp.asarray, arrays)])  # a constant comes back as NumPy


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
