"""Recurrent cells: `cell(x, state)` gives the next state."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import (
    check_callable,
    check_shape,
    check_sizes,
    checked_input,
    describe,
    mismatch,
)
from objmod.nn.linear import Linear
from objmod.nn.parameters import LECUN_NORMAL, ZEROS, cast, check_dtype, floating


@pickled_as("Cell")
class _Cell(om.Module):
    gates: ClassVar[int]

    input_proj: Linear
    hidden_proj: Linear
    # The projections know these too, but surgery may put any callable in their place.
    input_size: int
    hidden_size: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        check_sizes(self, input_size=input_size, hidden_size=hidden_size)
        check_dtype(self, dtype)
        options: dict[str, Any] = {"weight_init": weight_init, "bias_init": bias_init}
        keys = jax.random.split(drawn(key))
        self.input_proj, self.hidden_proj = (
            Linear(size, self.gates * hidden_size, use_bias=use_bias, dtype=dtype, key=k, **options)
            for size, k in zip((input_size, hidden_size), keys, strict=True)
        )
        self.input_size = input_size
        self.hidden_size = hidden_size

    def initial_state(self, x: Float[Array, "*batch input_size"]) -> Any:
        """The state before the first step: zeros, with the batch axes and the dtype of `x`."""
        x = self._checked(x)
        # Made from `x`, so that it is sharded as the batch is.
        return jnp.broadcast_to(jnp.zeros_like(x[..., :1]), (*x.shape[:-1], self.hidden_size))

    def _checked(self, x: Any) -> Float[Array, "*batch input_size"]:
        return floating(checked_input(self, x, self.input_size))

    def _checked_state(self, x: Array, state: Any) -> Float[Array, "*batch hidden_size"]:
        state = checked_input(self, state, name="a state")
        check_shape(self, "a state", state, (*x.shape[:-1], self.hidden_size))
        return cast(state, x.dtype)


class RNNCell(_Cell):
    """An Elman cell: `activation(input_proj(x) + hidden_proj(h))`.

    Args:
        input_size: The number of features of each input.
        hidden_size: The number of features of the state.
        activation: The function that gives the next state.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> cell = nn.RNNCell(3, 4, key=jax.random.key(0))
        >>> h = cell(jnp.ones(3))  # the state starts as zeros
        >>> cell(jnp.ones(3), h).shape
        (4,)
    """

    gates: ClassVar[int] = 1

    activation: Callable[..., Any]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        activation: Callable[..., Any] = jnp.tanh,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        check_callable(self, "activation", activation, "Pass a function, such as jax.nn.relu.")
        inits: dict[str, Any] = {"weight_init": weight_init, "bias_init": bias_init}
        super().__init__(input_size, hidden_size, use_bias=use_bias, dtype=dtype, key=key, **inits)
        self.activation = activation

    def __call__(
        self,
        x: Float[Array, "*batch input_size"],
        state: Float[Array, "*batch hidden_size"] | None = None,
    ) -> Float[Array, "*batch hidden_size"]:
        x = self._checked(x)
        h = self.initial_state(x) if state is None else self._checked_state(x, state)
        return self.activation(self.input_proj(x) + self.hidden_proj(h))


class GRUCell(_Cell, init=False):
    """A gated recurrent unit. Each projection gives the reset gate, update gate and candidate.

    Args:
        input_size: The number of features of each input.
        hidden_size: The number of features of the state.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> cell = nn.GRUCell(3, 4, key=jax.random.key(0))
        >>> h = cell(jnp.ones(3))  # the state starts as zeros
        >>> cell(jnp.ones(3), h).shape
        (4,)
    """

    gates: ClassVar[int] = 3

    def __call__(
        self,
        x: Float[Array, "*batch input_size"],
        state: Float[Array, "*batch hidden_size"] | None = None,
    ) -> Float[Array, "*batch hidden_size"]:
        x = self._checked(x)
        h = self.initial_state(x) if state is None else self._checked_state(x, state)
        x_reset, x_update, x_new = jnp.split(self.input_proj(x), 3, -1)
        h_reset, h_update, h_new = jnp.split(self.hidden_proj(h), 3, -1)
        reset, update = jax.nn.sigmoid(x_reset + h_reset), jax.nn.sigmoid(x_update + h_update)
        return (1 - update) * jnp.tanh(x_new + reset * h_new) + update * h


class LSTMCell(_Cell, init=False):
    """A long short-term memory, whose state is the pair `(h, c)`.

    Each projection gives the input gate, forget gate, candidate and output gate.

    Args:
        input_size: The number of features of each input.
        hidden_size: The number of features of the state.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> cell = nn.LSTMCell(3, 4, key=jax.random.key(0))
        >>> state = cell(jnp.ones(3))  # the state starts as zeros
        >>> h, c = cell(jnp.ones(3), state)
        >>> h.shape, c.shape
        ((4,), (4,))
    """

    gates: ClassVar[int] = 4

    def initial_state(self, x: Float[Array, "*batch input_size"]) -> Any:
        """The pair `(h, c)` before the first step: zeros, with the batch axes and dtype of `x`."""
        return super().initial_state(x), super().initial_state(x)

    def __call__(
        self, x: Float[Array, "*batch input_size"], state: Any = None
    ) -> tuple[Float[Array, "*batch hidden_size"], Float[Array, "*batch hidden_size"]]:
        x = self._checked(x)
        state = self.initial_state(x) if state is None else state
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise mismatch(self, "a state that is a pair (h, c)", describe(state))
        h, c = (self._checked_state(x, part) for part in state)
        write, keep, new, read = jnp.split(self.input_proj(x) + self.hidden_proj(h), 4, -1)
        c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(write) * jnp.tanh(new)
        return jax.nn.sigmoid(read) * jnp.tanh(c), c
