"""Kinds say what an array is for. They are used as classes and never instantiated."""

import functools
from typing import Any

import jax.numpy as jnp


class Kind:
    """The base of all kinds. Subclass it, or a built-in kind, to make your own.

    Examples:
        >>> class Cache(om.Kind): ...
        >>> list(om.state([om.Shared(0.0), om.Shared(0.0, kind=Cache)], Cache))
        ['1.value']
    """


class Param(Kind):
    """A trainable array: the kind of every floating or complex array that has no other.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> list(om.state(model, om.Param))
        ['weight', 'bias']
    """


class Frozen(Kind):
    """A parameter that `freeze` has taken out of training.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> list(om.state(om.freeze(model, "bias"), om.Frozen))
        ['bias']
    """


class Buffer(Kind):
    """State that is not trained: the kind of every other array that has no kind.

    Examples:
        >>> list(om.state([om.Shared(0.5), om.Shared(1)], om.Buffer))
        ['1.value']
    """


class RngState(Kind):
    """The state of a random stream.

    Examples:
        >>> rng = om.Rng(jax.random.key(0))
        >>> list(om.state(rng, om.RngState))
        ['key']
    """


class OptState(Kind):
    """The state of an optimizer.

    Examples:
        >>> optimizer = om.Optimizer(om.Shared(1.0), optax.sgd(0.1))
        >>> list(om.state(optimizer, om.OptState))
        ['step']
    """


def is_kind(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Kind)


_is_subdtype = functools.cache(jnp.issubdtype)


def is_inexact(array: Any) -> bool:
    return _is_subdtype(array.dtype, jnp.inexact)


def default_kind(array: Any) -> type[Kind]:
    return Param if is_inexact(array) else Buffer
