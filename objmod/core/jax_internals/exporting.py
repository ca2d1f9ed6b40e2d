"""Leaving a run-time check out of a program that `jax.export` makes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.extend.core as jex
from jax.interpreters import batching, mlir


def _lower_check(context: Any, x: Any, *, check: Callable[[Any], Any]) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return [x]
    return mlir.lower_fun(check, multiple_results=False)(context, x)


def _batch_check(_: Any, arrays: Any, dims: Any, *, check: functools.partial[Any]) -> Any:
    (x,), (dim,) = arrays, dims
    mapped = check if dim is None else functools.partial(jax.vmap(check, dim, dim))
    return unless_exported(mapped, x), dim


_check = jex.Primitive("objmod_check")
_check.def_impl(lambda x, *, check: check(x))
_check.def_abstract_eval(lambda x, *, check: x)
mlir.register_lowering(_check, _lower_check)
batching.fancy_primitive_batchers[_check] = _batch_check


def unless_exported(check: functools.partial[Any], x: Any) -> Any:
    """`check(x)`, which gives the integer array `x` back or raises from a callback.

    A program made by `jax.export` can hold no callback, so there this is just `x`. JAX shares
    traces between `jit` and `export`, so only lowering can tell the two apart.
    """
    return _check.bind(x, check=check)
