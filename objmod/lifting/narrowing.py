"""Refusing NumPy integers that JAX would silently wrap round as it narrows them to 32 bits."""

from typing import Any

from objmod.core.errors import BadValueError
from objmod.core.tree import leaves_with_paths, would_wrap


def refuse_wrapping(tree: Any, name: str) -> None:
    """Call this on what is about to be handed to JAX. `name` starts the path in the message."""
    for path, leaf in leaves_with_paths(tree, name):
        if would_wrap(leaf):
            raise BadValueError(
                f"The NumPy {leaf.dtype} at {path} holds values from {leaf.min()} to {leaf.max()}, "
                "which JAX would wrap round to fit 32 bits.\nBring them into range, convert them "
                "to floats, or turn on jax_enable_x64."
            )
