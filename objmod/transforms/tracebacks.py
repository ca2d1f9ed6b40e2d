"""Making an exception that passes through a transform point at the user's code."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def explain(error: Exception) -> None:
    pass


def explained(transform: Callable[P, R]) -> Callable[P, R]:
    """For the transforms that call their function at once."""

    @functools.wraps(transform)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return transform(*args, **kwargs)
        except Exception as error:
            explain(error)
            raise

    return call
