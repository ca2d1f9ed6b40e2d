"""The checkpoints from which the backward pass recomputes a solve, however long it is.

A *record* is the start of one round of steps, one in each lane. The tape is a stack of records
whose top is always the latest. When it is full, a record gives way by the rule of Wang, Moin and
Iaccarino, "Minimal repetition dynamic checkpointing algorithm for unsteady adjoint calculation"
(2009), which needs no count of the steps and recomputes each as few times as is possible.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import dynamic_index_in_dim, dynamic_update_index_in_dim
from jaxtyping import Array, Bool, Float, Int

from objmod.ode.step import State
from objmod.ode.system import copies


class Record(NamedTuple):
    y: State
    t: Float[Array, "*lanes"]
    target: Float[Array, "*lanes"]  # where the step was to end
    accepted: Bool[Array, "*lanes"]


class Tape(NamedTuple):
    rows: Record  # each array with an axis for the records, after those for the lanes
    order: Int[Array, " checkpoints"]  # the rows from the bottom of the stack to its top
    levels: Int[Array, " checkpoints"]  # in that order; one of a higher level is kept for longer
    depth: Int[Array, ""]

    @classmethod
    def like(cls, record: Record, checkpoints: int) -> Self:
        """A tape of one blank record."""
        size = max(checkpoints, 2)  # the initial state, and the step at hand
        axis = record.t.ndim
        rows = jax.tree.map(lambda x: copies(jnp.zeros_like(x), size, axis), record)
        order = jnp.arange(size, dtype=jnp.int32)
        return cls(rows, order, jnp.zeros_like(order), jnp.int32(1))

    def top(self) -> Record:
        row, axis = self.order[self.depth - 1], self.rows.t.ndim - 1
        return jax.tree.map(lambda x: dynamic_index_in_dim(x, row, axis, False), self.rows)

    def with_top(self, record: Record) -> Self:
        row, axis = self.order[self.depth - 1], record.t.ndim
        put = functools.partial(dynamic_update_index_in_dim, index=row, axis=axis)
        return self._replace(rows=jax.tree.map(put, self.rows, record))

    def in_use(self) -> Bool[Array, " checkpoints"]:
        """For each row, whether it is on the stack."""
        is_below = jnp.arange(len(self.order)) < self.depth
        return jnp.zeros_like(is_below).at[self.order].set(is_below)

    def trimmed(self, is_needed: Bool[Array, " checkpoints"]) -> Self:
        """The tape without the rows above the highest one that is needed."""
        heights = jnp.arange(1, len(self.order) + 1, dtype=jnp.int32)
        is_kept = is_needed[self.order] & (heights <= self.depth)
        return self._replace(depth=jnp.max(jnp.where(is_kept, heights, 0)))

    def pushed(self, is_wanted: Bool[Array, ""]) -> Self:
        """The tape with a new top, yet to be written, if one is wanted."""
        order, levels, size = self.order, self.levels, len(self.order)
        position = jnp.arange(size, dtype=jnp.int32)
        above = jnp.roll(levels, -1)
        # The latest record below one of a higher level goes. If there is none the top goes, and
        # its successor has the next level. The bottom, at position 0, always stays.
        outranked = jnp.max(jnp.where((levels < above) & (position < size - 1), position, 0))
        is_full = self.depth == size
        freed = jnp.where(is_full, jnp.where(outranked > 0, outranked, size - 1), size - 1)
        level = jnp.where(is_full & (outranked == 0), levels[-1] + 1, 0)
        depth = jnp.minimum(self.depth + 1, size)
        order = jnp.where(position < freed, order, jnp.roll(order, -1).at[-1].set(order[freed]))
        levels = jnp.where(position == depth - 1, level, jnp.where(position < freed, levels, above))
        new = zip((order, levels, depth), self[1:], strict=True)
        return type(self)(self.rows, *(jnp.where(is_wanted, a, b) for a, b in new))
