"""One tanh MLP and its train step, by hand and with objmod."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import objmod as om
from objmod import nn

WIDTH = 8
ADAM = optax.adam(1e-3)
Batch = Float[Array, "batch width"]
Params = list[tuple[Array, Array]]


class Net(om.Module):
    layers: list[nn.Linear]
    training: bool = True

    def __init__(self, depth: int, width: int = WIDTH):
        keys = jax.random.split(jax.random.key(0), depth)
        self.layers = [nn.Linear(width, width, key=key) for key in keys]

    def __call__(self, x: Batch) -> Batch:
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def step(model: Net, optimizer: om.Optimizer, x: Batch) -> Float[Array, ""]:
    loss, grads = om.filter_value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def params_of(model: Net) -> Params:
    return [(layer.weight, layer.bias) for layer in model.layers]


def forward_by_hand(params: Params, x: Batch) -> Batch:
    for weight, bias in params:
        x = jnp.tanh(x @ weight + bias)
    return x


def step_by_hand(params: Params, opt_state: Any, x: Batch) -> tuple[Any, Any, Float[Array, ""]]:
    loss, grads = jax.value_and_grad(lambda p: jnp.mean(forward_by_hand(p, x) ** 2))(params)
    updates, opt_state = ADAM.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


_jitted_step = jax.jit(lambda p, s, x, training=True: step_by_hand(p, s, x), static_argnums=3)


def training_by_hand(depth: int, x: Batch) -> Callable[..., Float[Array, ""]]:
    """A function that takes one more step. It may be given a mode, which is static."""
    params = params_of(Net(depth))
    opt_state = ADAM.init(params)

    def train(*mode: bool) -> Float[Array, ""]:
        nonlocal params, opt_state
        params, opt_state, loss = _jitted_step(params, opt_state, x, *mode)
        return loss

    return train
