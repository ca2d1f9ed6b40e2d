"""Adjusting the plain Python values around modules to what JAX needs."""

import functools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from objmod.core.jax_internals.array_types import varying_axes
from objmod.core.trees.tree import Branch, Skeleton, close_container, map_leaves, open_container

NUMBERS = (bool, int, float, complex)


def numbers_to_arrays(tree: Any, types: tuple[type, ...] = NUMBERS) -> Any:
    """Numbers inside an Equinox module or a partial are settings, and stay as they are."""

    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf) if type(leaf) in types else leaf

    return map_leaves(convert, tree, stop=(eqx.Module, functools.partial))


def in_order_of(wanted: Skeleton, tree: Any) -> Any:
    """`tree` with the keys of its dicts in the `wanted` order, since `jax.tree.map` sorts them."""
    if (opened := open_container(tree)) is None or type(wanted) is not Branch:
        return tree
    form, children = opened
    if form.is_dict and wanted.form.is_dict and set(form.keys) == set(wanted.form.keys):
        form, children = wanted.form, [tree[key] for key in wanted.form.keys]
    if len(children) != len(wanted.children):
        return tree
    return close_container(form, [*map(in_order_of, wanted.children, children)])


def vary(array: Any, axes: Iterable[Any]) -> Any:
    missing = tuple(sorted(set(axes) - varying_axes(jax.typeof(array))))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def vary_with(tree: Any, predicate_type: Any) -> Any:
    """Under `shard_map`, results differ between devices if a predicate does. JAX misses that."""
    axes = varying_axes(predicate_type)
    return jax.tree.map(lambda array: vary(array, axes), tree) if axes else tree


def conform(array: Any, aval: Any) -> Any:
    """`array` with the dtype and the varying axes of `aval`."""
    if jax.typeof(array).dtype != aval.dtype:  # a jaxpr's constant may be a Python bool
        array = jax.lax.convert_element_type(array, aval.dtype)
    return vary(array, varying_axes(aval))


def common_dtype(first: Any, second: Any) -> Any:
    """The dtype that two JAX types can share if a weakly typed one yields, or `None`."""
    if first.dtype == second.dtype:
        return first.dtype
    for weak, other in ((first, second), (second, first)):
        may_yield = weak.weak_type and jnp.issubdtype(other.dtype, jnp.number)
        if may_yield and jnp.result_type(weak.dtype.type(0).item(), other.dtype) == other.dtype:
            return other.dtype
    return None
