"""Kinds say what an array is for. They are used as classes and never instantiated."""

import functools
from typing import Any

import jax.numpy as jnp


class Kind:
    """The base of all kinds. Subclass it, or a built-in kind, to make your own."""


class Param(Kind):
    """A trainable array: the kind of every floating or complex array that has no other."""


class Frozen(Kind):
    """A parameter that `freeze` has taken out of training."""


class Buffer(Kind):
    """State that is not trained: the kind of every other array that has no kind."""


class RngState(Kind):
    """The state of a random stream."""


class OptState(Kind):
    """The state of an optimizer."""


def is_kind(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Kind)


_is_subdtype = functools.cache(jnp.issubdtype)


def is_inexact(array: Any) -> bool:
    return _is_subdtype(array.dtype, jnp.inexact)


def default_kind(array: Any) -> type[Kind]:
    return Param if is_inexact(array) else Buffer
