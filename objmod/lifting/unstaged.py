"""What loops and branches do before any staging. Under `jax.disable_jit` they are Python's own."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.errors import BadTypeError
from objmod.core.graph import flatten_loose
from objmod.core.messages import describe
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
