"""Layers made of other layers."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

import objmod as om
from objmod.nn.linear import Linear


class Sequential(om.Module):
    """Calls each layer on the result of the one before."""

    layers: list[Callable[..., Any]]

    def __init__(self, *layers: Any):
        self.layers = list(layers)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class MLP(om.Module):
    """`depth` hidden layers of `width` features, then a linear output layer."""

    layers: list[Linear]
    activation: Callable[..., Any]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        depth: int,
        activation: Callable[..., Any] = jax.nn.relu,
        *,
        key: PRNGKeyArray,
    ):
        sizes = [in_features, *[width] * depth, out_features]
        keys = jax.random.split(key, depth + 1)
        self.layers = [Linear(sizes[i], sizes[i + 1], key=keys[i]) for i in range(depth + 1)]
        self.activation = activation

    def __call__(
        self, x: Float[Array, "*batch in_features"]
    ) -> Float[Array, "*batch out_features"]:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)
