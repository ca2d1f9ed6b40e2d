"""Activations with parameters. The others are functions, in `jax.nn`."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import objmod as om
from objmod.core.base.hints import Assignable
from objmod.nn.checks import check_sizes, check_unstacked, checked_input
from objmod.nn.parameters import check_dtype, floating, held, ready_for


class PReLU(om.Module):
    """A leaky ReLU whose slope below zero is learned.

    Args:
        num_parameters: 1 for a single slope, or the number of channels for one each.
        init: The slope to start from.
        dtype: How the slopes are stored.

    Examples:
        >>> nn.PReLU(init=0.5)(jnp.array([-2.0, 3.0])).tolist()
        [-1.0, 3.0]
    """

    weight: Assignable[Float[Array, " num_parameters"], om.Shared]

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = jnp.float32
    ):
        check_sizes(self, num_parameters=num_parameters)
        check_dtype(self, dtype)
        self.weight = jnp.full(num_parameters, init, dtype)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        weight = held(self.weight)
        check_unstacked(self, weight, 1)
        slope = weight[0] if weight.size == 1 else weight
        x = floating(checked_input(self, x, *slope.shape), slope)
        return jnp.where(x > 0, x, ready_for(x, slope) * x)
