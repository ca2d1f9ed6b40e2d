"""Keeping notes for the length of one `jax.tree` call."""

from types import FrameType
from typing import Any

import jax
import jax.core


def notes_of_walk(caller: FrameType | None) -> dict[Any, Any]:
    """A dict that lasts for one `jax.tree` call, given the caller of a node's flatten function.

    JAX walks a tree in C++, so each node has the same caller, and the dict dies with that frame.
    Any other frame, such as the caller of a jitted function, may go on to edit the tree.
    """
    if caller is None or caller.f_code.co_filename != jax.tree_util.tree_map.__code__.co_filename:
        return {}
    return caller.f_locals.setdefault("objmod notes", {})
