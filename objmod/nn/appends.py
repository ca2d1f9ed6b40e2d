"""Holding back what is appended to the caches of a `Stack` until its loop is over.

A scan stacks whatever its steps write, so it would build a second copy of every cache for each
token. Instead a step gives out just the rows that it appended, which are then written in place.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from objmod.core.jax_internals.traces import current_trace
from objmod.nn.sizes import is_symbolic

T = TypeVar("T")

# For the keys and then the values of each cache, the `(rows, start)` of each append in turn.
HeldBack: TypeAlias = list[list[tuple[Array, Array]]]


class _Append(NamedTuple):
    old: Array
    new: Array  # kept, so that no other array gets its id
    rows: Array
    start: Array


# The trace of the step that is running, and its appends by the id of their result.
_watching: ContextVar[tuple[Any, dict[int, _Append]] | None] = ContextVar("appends", default=None)


def appended(old: Array, rows: Array, start: Int[Array, ""]) -> Array:
    """The keys or values `old`, with `rows` written from position `start` on."""
    if is_symbolic(old.shape[-3], rows.shape[-3]):  # a slice would have to be known to fit
        return old.at[..., start + jnp.arange(rows.shape[-3]), :, :].set(rows, mode="clip")
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=old.ndim - 3)
    watching = _watching.get()
    # The arrays of a transform inside the step must not outlive it.
    if watching is None or watching[0] is not current_trace():
        return write(old, rows, start)
    # Or XLA fuses slicing, writing and attention's transposition into one slow loop.
    new = jax.lax.optimization_barrier(write(jax.lax.optimization_barrier(old), rows, start))
    watching[1][id(new)] = _Append(old, new, rows, start)
    return new


def _fields(caches: Sequence[Any]) -> list[tuple[Any, str]]:
    return [(cache, name) for cache in caches for name in ("keys", "values")]


def hold_back(caches: Sequence[Any], step: Callable[[], T]) -> tuple[T, HeldBack]:
    """Run `step`, and undo its appends. A field that it wrote in any other way stays written."""
    before = [getattr(*field) for field in _fields(caches)]
    appends: dict[int, _Append] = {}
    token = _watching.set((current_trace(), appends))
    try:
        result = step()
    finally:
        _watching.reset(token)
    held: HeldBack = []
    for field, original in zip(_fields(caches), before, strict=True):
        array, pieces = getattr(*field), []
        while append := appends.get(id(array)):
            array = append.old
            pieces.insert(0, (append.rows, append.start))
        if array is original:
            setattr(*field, original)
        held.append(pieces if array is original else [])
    return result, held


def write_held_back(caches: Sequence[Any], held: HeldBack) -> None:
    """Make the appends of all the steps, which the scan has stacked, in the stacked `caches`."""
    for field, pieces in zip(_fields(caches), held, strict=True):
        if pieces:
            setattr(*field, functools.reduce(_with_rows, pieces, getattr(*field)))


@jax.jit
def _with_rows(stacked: Array, piece: tuple[Array, Array]) -> Array:
    def write(stacked: Array, block: Any) -> tuple[Array, None]:
        index, rows, start = block
        zero = jnp.zeros_like(start)
        corner = index, *[zero] * (stacked.ndim - 4), start, zero, zero
        return jax.lax.dynamic_update_slice(stacked, rows[None], corner), None

    indices = jnp.arange(len(stacked), dtype=piece[1].dtype)
    return jax.lax.scan(write, stacked, (indices, *piece))[0]
