"""The checkpoints from which the backward pass recomputes a solve, however long it is.

A *record* is the start of one round of steps, one in each lane. The tape is a stack of records
whose top is always the latest. When it is full, a record gives way by the rule of Wang, Moin and
Iaccarino, "Minimal repetition dynamic checkpointing algorithm for unsteady adjoint calculation"
(2009), which needs no count of the steps and recomputes each as few times as is possible.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from objmod.core.jax_internals.jaxprs import input_and_output_types
from objmod.ode.equation import Equation
from objmod.ode.step import NODES, State, unfused
from objmod.ode.system import copies, read_row, with_row
from objmod.ode.work import sizes_of

_FEEDING_STAGES = len(NODES) - 1  # those from whose slopes a later stage is found


class Record(NamedTuple):
    y: State
    t: Float[Array, "*lanes"]
    target: Float[Array, "*lanes"]  # where the step was to end
    accepted: Bool[Array, "*lanes"]
    slopes: Sequence[State]  # of the step's first stages, if they are kept


def slopes_to_keep(equation: Equation, checkpoints: int) -> int:
    """How many slopes a record holds, to spare the backward pass a part of each evaluation.

    That pays only for a field that is large beside its state, and then takes about as much memory
    as undoing one step does. An event cuts a step short, which changes its slopes.
    """
    sizes = sizes_of(equation)
    is_large = sizes is not None and checkpoints * sizes.state <= 2 * sizes.work
    return _FEEDING_STAGES if is_large and equation.condition is None else 0


class Tape(NamedTuple):
    rows: Record  # each array with an axis for the records, after those for the lanes
    heights: Int[Array, " checkpoints"]  # of each row in the stack, whose bottom is at 0
    levels: Int[Array, " checkpoints"]  # by height; a record of a higher level is kept for longer
    depth: Int[Array, ""]

    @classmethod
    def blank(cls, y: State, t: Any, checkpoints: int, slopes: int) -> Self:
        """A tape of one record, for states like `y` and times like `t`."""
        size = max(checkpoints, 2)  # the initial state, and the step at hand
        record = Record(y, t, t, jnp.zeros_like(t, bool), [y] * slopes)
        rows = jax.tree.map(lambda x: copies(jnp.zeros_like(x), size, t.ndim), record)
        return cls(rows, *map(jnp.asarray, (_upto(size), 0 * _upto(size), np.int32(1))))

    @classmethod
    def types(cls, y: list[Any], time: Any, checkpoints: int, slopes: int) -> list[Any]:
        """The JAX types of a tape's arrays, given those of a state and a time."""
        traced = jax.make_jaxpr(lambda y, t: cls.blank(y, t, checkpoints, slopes))(y, time)
        return input_and_output_types(traced)[1]

    def _top_row(self) -> Int[Array, ""]:
        return last_where(self.heights == self.depth - 1)

    def top(self) -> Record:
        row, axis = self._top_row(), self.rows.t.ndim - 1
        return jax.tree.map(lambda x: read_row(x, row, axis), self.rows)

    def with_top(self, record: Record) -> Self:
        put = functools.partial(with_row, row=self._top_row(), axis=record.t.ndim)
        return self._replace(rows=jax.tree.map(put, self.rows, record))

    def in_use(self) -> Bool[Array, " checkpoints"]:
        """For each row, whether it is on the stack."""
        return self.heights < self.depth

    def trimmed(self, is_needed: Bool[Array, " checkpoints"]) -> Self:
        """The tape without the rows above the highest one that is needed."""
        depth = jnp.max(jnp.where(is_needed & self.in_use(), self.heights + 1, 0))
        return self._replace(depth=depth)

    def pushed(self, is_wanted: Bool[Array, ""]) -> Self:
        """The tape with a new top, yet to be written, if one is wanted."""
        rows, heights, levels, depth = self
        last, height, is_wanted = len(heights) - 1, _upto(len(heights)), unfused(is_wanted)
        # The latest record below one of a higher level goes. If there is none the top goes, and
        # its successor has the next level. The bottom always stays.
        outranked = last_where(levels[:-1] < levels[1:])
        overflows = is_wanted & (depth > last)
        freed = jnp.where(overflows & (outranked > 0), outranked, last)
        level = jnp.where(overflows & (outranked == 0), levels[-1] + 1, 0)
        heights = jnp.where(heights == freed, last, heights - (heights > freed))
        levels = jnp.where(height < freed, levels, jnp.concatenate([levels[1:], levels[-1:]]))
        levels = jnp.where(is_wanted & (height == jnp.minimum(depth, last)), level, levels)
        return type(self)(rows, heights, levels, jnp.minimum(depth + is_wanted, last + 1))


def last_where(flags: Bool[Array, " size"], otherwise: int = 0) -> Int[Array, ""]:
    return jnp.max(jnp.where(flags, _upto(len(flags)), otherwise))


def _upto(size: int) -> Int[np.ndarray, " size"]:
    return np.arange(size, dtype=np.int32)  # a constant, where JAX's would be one more kernel
