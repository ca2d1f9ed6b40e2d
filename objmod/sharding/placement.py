"""Putting arrays on devices and then into an object: what loading and sharding share.

A *loose* array is one outside every module, as in `{"model": model, "epoch": epoch}`. It is
written through the nearest list or dict above it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from objmod.core.base.errors import BadValueError
from objmod.core.graphs.graph import Flat
from objmod.core.trees.messages import abridge
from objmod.core.trees.tree import is_array, map_children, open_container


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def put(array: Any, sharding: Sharding | None) -> Any:
    """`jax.device_put`, also for abstract arrays and where the sharding spans processes."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if is_key(array):  # JAX cannot put typed keys across processes
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    if isinstance(array, np.ndarray):  # `device_put` would gather every process's copy to compare
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return jax.device_put(array, sharding)


def _is_loose_array(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, np.number | np.bool_)


def _are_writable(tree: Any, is_held: bool = False) -> list[bool]:
    """For each loose array, whether there is a list or dict above it."""
    if opened := open_container(tree):
        _, children = opened
        is_held = is_held or isinstance(tree, list | dict)
        return [flag for child in children for flag in _are_writable(child, is_held)]
    return [is_held] if _is_loose_array(tree) else []


def refuse_unwritable(caller: str, obj: Any, flat: Flat) -> None:
    flags = _are_writable(obj)
    if stuck := [flat.layout.paths[i] or "the root" for i, ok in enumerate(flags) if not ok]:
        raise BadValueError(
            f"{caller} works in place, and cannot replace the arrays at {abridge(stuck)}.\n"
            "Hold them in a field of an om.Module, or in a list or a dict."
        )


def write_arrays(obj: Any, flat: Flat, arrays: Mapping[int, Any]) -> Any:
    """Write `arrays`, by index. Gives `obj`, or a new root if that could not take them."""
    flat.write({index: x for index, x in arrays.items() if not flat.slots[index].is_loose})
    return _with_loose(obj, (arrays.get(index, old) for index, old in enumerate(flat.arrays)))


def _with_loose(tree: Any, arrays: Iterator[Any]) -> Any:
    if _is_loose_array(tree):
        return next(arrays)
    rebuilt = map_children(lambda _, child: _with_loose(child, arrays), tree)
    if rebuilt is tree:
        return tree
    if isinstance(tree, dict):
        tree.update(rebuilt)
    elif isinstance(tree, list):
        tree[:] = rebuilt
    else:
        return rebuilt
    return tree
