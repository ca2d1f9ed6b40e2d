"""What transforms do without staging, as under `jax.disable_jit`, where they are Python's own."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError
from objmod.core.graphs.graph import flatten_loose
from objmod.core.trees.messages import describe
from objmod.core.trees.narrowing import would_wrap
from objmod.lifting.lift import LiftedCall
from objmod.lifting.values import numbers_to_arrays


def check_functions(transform: str, **functions: Any) -> None:
    for name, fn in functions.items():
        if not callable(fn):
            raise BadTypeError(f"{transform} takes a function as {name}, not {describe(fn)}.")


def is_concrete(value: Any) -> bool:
    """Whether Python can branch on it, as it can under a derivative but not under a map."""
    return not isinstance(value, jax.core.Tracer) or value.to_concrete_value() is not None


def as_result(tree: Any) -> Any:
    """A carry or a branch's result as staging would give it: its numbers are JAX arrays."""
    flat = flatten_loose(numbers_to_arrays(tree))
    return flat.rebuild(map(jnp.asarray, flat.arrays))


def run_directly(fn: Any, args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)` on JAX arrays, with its writes made together or not at all."""
    call = LiftedCall.of(fn, args, kwargs)
    return call.commit(call.run([x if would_wrap(x) else jnp.asarray(x) for x in call.inputs]))
