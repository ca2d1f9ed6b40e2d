"""Forward derivatives of a field that holds a `custom_vjp`, which has none of its own.

The solver takes all its second derivatives in forward mode, even a gradient's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from objmod.core.base.kinds import is_inexact

Function: TypeAlias = Callable[..., list[Any]]


def _vjp(fn: Function, inputs: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    """`jax.vjp` with respect to the inexact ones of `inputs`."""

    def of_inexact(*inexact: Any) -> list[Any]:
        stream = iter(inexact)
        return fn(*[next(stream) if is_inexact(x) else x for x in inputs])

    return jax.vjp(of_inexact, *filter(is_inexact, inputs))


def _pushed_by_reverse(fn: Function) -> Function:
    """`fn`, with the transpose of its reverse derivative as its forward one, to any order."""
    wrapped = jax.custom_jvp(fn)

    @wrapped.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        def push(*both: Any) -> list[Any]:
            outputs, pull_back = _vjp(fn, both[:count])
            return jax.vjp(pull_back, [*map(jnp.zeros_like, outputs)])[1](both[count:])[0]

        count = len(primals)
        inexact = [x for x, primal in zip(tangents, primals, strict=True) if is_inexact(primal)]
        return wrapped(*primals), _pushed_by_reverse(push)(*primals, *inexact)

    return wrapped


def with_forward_mode(fn: Function) -> tuple[Function, Function]:
    """`fn` for code under `jax.jvp`: one to call directly, and one to call under `jax.vjp`."""
    value = _pushed_by_reverse(fn)

    def backward(inputs: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        def pull(*both: Any) -> list[Any]:
            return [*_vjp(fn, both[:count])[1]([*both[count:]])]

        count = len(inputs)
        stream = iter(_pushed_by_reverse(pull)(*inputs, *cotangents))
        return tuple(next(stream) if is_inexact(x) else None for x in inputs)

    wrapped = jax.custom_vjp(value)
    wrapped.defvjp(lambda *inputs: (value(*inputs), inputs), backward)
    return value, wrapped
