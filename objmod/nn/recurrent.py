"""Running a cell along a sequence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, Shaped

import objmod as om
from objmod.nn.checks import (
    check_callable,
    check_shape,
    checked_input,
    checked_padding_mask,
    describe,
    mismatch,
)
from objmod.nn.parameters import cast


class RNN(om.Module):
    """Runs a cell along the time axis of `(*batch, time, features)`, by `om.filter_scan`.

    Args:
        cell: Any module for which `cell(x, state)` gives the next state, and which has
            `initial_state(x)` unless every call passes one. The state's arrays have the batch axes
            first, and the first array is the step's output.
        reverse: Run from the end of each sequence to its start. Outputs keep the inputs' order.

    Examples:
        >>> rnn = nn.RNN(nn.GRUCell(3, 4, key=jax.random.key(0)))
        >>> outputs, state = rnn(jnp.ones((5, 3)))
        >>> outputs.shape, state.shape
        ((5, 4), (4,))
    """

    cell: Any
    reverse: bool

    def __init__(self, cell: Callable[..., Any], *, reverse: bool = False):
        if isinstance(cell, RNN | type):
            raise mismatch(self, "a cell, such as nn.GRUCell(...)", describe(cell))
        check_callable(self, "cell", cell)
        self.cell = cell
        self.reverse = reverse

    def __call__(
        self,
        xs: Shaped[Array, "*batch time features"],
        state: Any = None,
        *,
        lengths: Integer[Array, "*batch"] | None = None,
        mask: Bool[Array, "*batch time"] | None = None,
    ) -> tuple[Float[Array, "*batch time outputs"], Any]:
        """Give the output of every step, and the final state.

        Args:
            xs: The inputs.
            state: The state to start from; by default the cell's `initial_state`.
            lengths: The number of steps of each sequence that are not padding. Padding leaves the
                state as it is, and its outputs are zeros.
            mask: False at each step that is padding, wherever it lies. It combines with `lengths`.
        """
        xs = checked_input(self, xs, "time", getattr(self.cell, "input_size", "features"))
        time_axis = xs.ndim - 2
        mask = checked_padding_mask(self, mask, xs)
        if lengths is not None:
            within = self._within(lengths, xs.shape[:-1])
            mask = within if mask is None else mask & within
        is_real = None if mask is None else jnp.moveaxis(mask, time_axis, 0)
        steps = jnp.moveaxis(xs, time_axis, 0)
        if state is None:
            if not hasattr(self.cell, "initial_state"):
                raise mismatch(self, "a state, since its cell has no initial_state", None)
            state = self.cell.initial_state(steps.sum(0) if steps.shape[0] == 0 else steps[0])

        def step(state: Any, inputs: Any) -> tuple[Any, Array]:
            x, is_real = inputs
            # Padding is replaced, or a NaN in it would reach the gradients.
            new = self.cell(_where(is_real, x, 0), state)
            output = _where(is_real, jax.tree.leaves(new)[0], 0)
            kept = jax.tree.map(lambda a, b: _where(is_real, cast(a, b.dtype), b), new, state)
            return kept, output

        state, outputs = om.filter_scan(step, state, (steps, is_real), reverse=self.reverse)
        return jnp.moveaxis(outputs, 0, time_axis), state

    def _within(self, lengths: Any, shape: tuple[int, ...]) -> Bool[Array, "*batch time"]:
        lengths = checked_input(self, lengths, name="lengths")
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise mismatch(self, "integer lengths", describe(lengths))
        check_shape(self, "lengths", lengths, shape[:-1])
        return jnp.arange(shape[-1]) < lengths[..., None]


def _where(is_real: Bool[Array, "*batch"] | None, array: Array, otherwise: Any) -> Array:
    if is_real is None:
        return array
    return jnp.where(jnp.expand_dims(is_real, range(is_real.ndim, array.ndim)), array, otherwise)


class Bidirectional(om.Module):
    """Runs one cell forwards and another backwards, and joins their outputs feature-wise.

    It is called like `RNN`, and its state is the pair of the two cells' states.

    Args:
        forward_cell: The cell that runs from the start of each sequence; any that `RNN` takes.
        backward_cell: The cell that runs from its end.

    Examples:
        >>> cells = [nn.GRUCell(3, 4, key=jax.random.key(seed)) for seed in (0, 1)]
        >>> outputs, (forward, backward) = nn.Bidirectional(*cells)(jnp.ones((5, 3)))
        >>> outputs.shape, forward.shape
        ((5, 8), (4,))
    """

    forward: RNN
    backward: RNN

    def __init__(self, forward_cell: Callable[..., Any], backward_cell: Callable[..., Any]):
        self.forward = RNN(forward_cell)
        self.backward = RNN(backward_cell, reverse=True)

    def __call__(
        self,
        xs: Shaped[Array, "*batch time features"],
        state: Any = None,
        *,
        lengths: Integer[Array, "*batch"] | None = None,
        mask: Bool[Array, "*batch time"] | None = None,
    ) -> tuple[Float[Array, "*batch time outputs"], tuple[Any, Any]]:
        xs = checked_input(self, xs, "time", getattr(self.forward.cell, "input_size", "features"))
        state = (None, None) if state is None else state
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise mismatch(self, "a state that is a pair (forward, backward)", describe(state))
        # A subclass of `RNN` in either place need only take the options that are used.
        padding = {"lengths": lengths} | ({} if mask is None else {"mask": mask})
        ahead, forward_state = self.forward(xs, state[0], **padding)
        behind, backward_state = self.backward(xs, state[1], **padding)
        return jnp.concatenate([ahead, behind], -1), (forward_state, backward_state)
