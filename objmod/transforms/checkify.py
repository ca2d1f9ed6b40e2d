"""`filter_checkify`."""

from collections.abc import Callable, Set
from typing import Any, ParamSpec, TypeVar, overload

import jax.numpy as jnp
from jax.experimental import checkify

from objmod.core.base.pickling import pickled_as
from objmod.lifting.lift import LiftedCall
from objmod.lifting.wrapper import wrap

P = ParamSpec("P")
R = TypeVar("R")


@pickled_as("checkify")
def _checkify(fn: Any, args: Any, kwargs: Any, *, errors: Any) -> Any:
    call = LiftedCall.of(fn, args, kwargs)
    error, arrays = checkify.checkify(lambda: call.run(call.inputs), errors)()
    return error, call.commit([*map(jnp.asarray, arrays)])  # a constant comes back as NumPy


@overload
def filter_checkify(
    fn: Callable[P, R], errors: Set[Any] = checkify.user_checks
) -> Callable[P, tuple[checkify.Error, R]]: ...
@overload
def filter_checkify(
    *, errors: Set[Any] = checkify.user_checks
) -> Callable[[Callable[P, R]], Callable[P, tuple[checkify.Error, R]]]: ...
def filter_checkify(fn: Any = None, errors: Set[Any] = checkify.user_checks) -> Any:
    """`checkify.checkify` for functions that use modules. A call gives `(error, result)`.

    A failed check does not stop the function, so its writes are made either way.

    Args:
        fn: The function to check.
        errors: Which checks to make, such as `checkify.user_checks | checkify.index_checks`.

    Examples:
        >>> from jax.experimental import checkify
        >>> stock = om.Shared(1)
        >>> def take(count):
        ...     stock.value -= count
        ...     checkify.check(stock.value >= 0, "{} are left", stock.value)
        >>> error, _ = om.filter_checkify(take)(3)
        >>> print(error.get())
        -2 are left (`check` failed)
    """
    return wrap(_checkify, fn, errors=frozenset(errors))
