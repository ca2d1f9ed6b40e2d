"""Holding back what is appended to the caches of a `Stack` until its loop is over.

A scan stacks whatever its steps write, so it would build a second copy of every cache for each
token. Instead a step gives out just the rows that it appended, which are then written in place.
They are checked for an overrun then too, once for all the blocks.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.nn.overruns import checked_start
from objmod.nn.sizes import is_symbolic

T = TypeVar("T")


class HeldBack(NamedTuple):
    # For the keys and then the values of each cache, the `(rows, start)` of each append in turn.
    pieces: list[list[tuple[Array, Array]]]
    unchecked: list[list[tuple[Array, int]]]  # for each cache, the `(start, new)` of each append


class _Append(NamedTuple):
    old: Array
    new: Array  # kept, so that no other array gets its id
    rows: Array
    start: Array


class _Step(NamedTuple):
    trace: Any
    appends: dict[int, _Append]  # by the id of their result
    unchecked: dict[int, list[tuple[Array, int]]]  # by the id of each cache that is checked later


_running: ContextVar[_Step | None] = ContextVar("appends", default=None)


def _current_step() -> _Step | None:
    """The arrays of a transform inside the step must not outlive it, so that is no part of it."""
    step = _running.get()
    return step if step is not None and step.trace is current_trace() else None


def start_for(cache: Any, new: int) -> Int[Array, ""]:
    """Where `new` more positions go. If they do not fit, this raises, or the stack will."""
    step = _current_step()
    if step is None or id(cache) not in step.unchecked:
        return checked_start(cache, cache.length, new)
    step.unchecked[id(cache)].append((cache.length, new))
    return cache.length


def written(old: Array, rows: Array, start: Int[Array, ""]) -> Array:
    """`old`, with `rows` written from `start` on along the third axis from the end."""
    if is_symbolic(old.shape[-3], rows.shape[-3]):  # a slice would have to be known to fit
        return old.at[..., start + jnp.arange(rows.shape[-3]), :, :].set(rows, mode="clip")
    return jax.lax.dynamic_update_slice_in_dim(old, rows, start, old.ndim - 3)


def appended(old: Array, rows: Array, start: Int[Array, ""]) -> Array:
    """`written`, for keys or values, which a stack may hold back."""
    if (step := _current_step()) is None or is_symbolic(old.shape[-3], rows.shape[-3]):
        return written(old, rows, start)
    # Or XLA fuses slicing, writing and attention's transposition into one slow loop.
    new = jax.lax.optimization_barrier(written(jax.lax.optimization_barrier(old), rows, start))
    step.appends[id(new)] = _Append(old, new, rows, start)
    return new


def _fields(caches: Sequence[Any]) -> list[tuple[Any, str]]:
    return [(cache, name) for cache in caches for name in ("keys", "values")]


def hold_back(
    caches: Sequence[Any], step: Callable[[], T], outer_trace: Any = EAGER
) -> tuple[T, HeldBack]:
    """Run `step`, and undo its appends. A field that it wrote in any other way stays written.

    `outer_trace` is the one in which the stack was called. Outside all transforms nothing would
    undo the loop's writes after an overrun, so there each step checks for itself.
    """
    before = [getattr(*field) for field in _fields(caches)]
    appends: dict[int, _Append] = {}
    unchecked = {} if outer_trace is EAGER else {id(cache): [] for cache in caches}
    token = _running.set(_Step(current_trace(), appends, unchecked))
    try:
        result = step()
    finally:
        _running.reset(token)
    held = []
    for field, original in zip(_fields(caches), before, strict=True):
        array, pieces = getattr(*field), []
        while append := appends.get(id(array)):
            array = append.old
            pieces.insert(0, (append.rows, append.start))
        if array is original:
            setattr(*field, original)
        held.append(pieces if array is original else [])
    return result, HeldBack(held, [unchecked.get(id(cache), []) for cache in caches])


def write_held_back(caches: Sequence[Any], held: HeldBack) -> None:
    """Make the appends of all the steps, which the scan has stacked, in the stacked `caches`."""
    for cache, appends in zip(caches, held.unchecked, strict=True):
        for start, new in appends:
            cache.length += checked_start(cache, start, new) - start  # 0, which keeps the check
    for field, pieces in zip(_fields(caches), held.pieces, strict=True):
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
