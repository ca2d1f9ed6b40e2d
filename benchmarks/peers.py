"""The same MLP and train step in Equinox and Flax NNX."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.models import ADAM, WIDTH, Batch, Net, params_of
from benchmarks.timing import Job


class EquinoxLinear(eqx.Module):
    weight: jax.Array
    bias: jax.Array


class EquinoxNet(eqx.Module):
    layers: list[EquinoxLinear]

    def __init__(self, model: Net):
        self.layers = [EquinoxLinear(*pair) for pair in params_of(model)]

    def __call__(self, x: Batch) -> Batch:
        for layer in self.layers:
            x = jnp.tanh(x @ layer.weight + layer.bias)
        return x


class FlaxNet(nnx.Module):
    def __init__(self, depth: int):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(depth)])

    def __call__(self, x: Batch) -> Batch:
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def _loss(model: Any, x: Batch) -> jax.Array:
    return jnp.mean(model(x) ** 2)


def forward_jobs(depth: int, x: Batch) -> dict[str, Job]:
    equinox_model, flax_model = EquinoxNet(Net(depth)), FlaxNet(depth)

    def forward(model: Any, x: Batch) -> Batch:
        return model(x)

    equinox_forward, flax_forward = eqx.filter_jit(forward), nnx.jit(forward)
    flax_partial = nnx.jit_partial(forward, flax_model, graph=False)
    return {
        "Equinox": lambda: equinox_forward(equinox_model, x),
        "nnx.jit": lambda: flax_forward(flax_model, x),
        "nnx.jit_partial": lambda: flax_partial(x),
    }


def train_jobs(depth: int, x: Batch) -> dict[str, Job]:
    model = EquinoxNet(Net(depth))
    opt_state = ADAM.init(model)  # pyright: ignore[reportArgumentType]

    @eqx.filter_jit
    def equinox_step(model: Any, opt_state: Any, x: Batch) -> Any:
        loss, grads = eqx.filter_value_and_grad(_loss)(model, x)
        updates, opt_state = ADAM.update(grads, opt_state, model)
        return eqx.apply_updates(model, updates), opt_state, loss

    def equinox_job() -> jax.Array:
        nonlocal model, opt_state
        model, opt_state, loss = equinox_step(model, opt_state, x)
        return loss

    def flax_step(model: FlaxNet, optimizer: nnx.Optimizer, x: Batch) -> jax.Array:
        loss, grads = nnx.value_and_grad(_loss)(model, x)
        optimizer.update(model, grads)
        return loss

    def flax_pair() -> tuple[FlaxNet, nnx.Optimizer]:
        model = FlaxNet(depth)
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    pair, flax_jitted = flax_pair(), nnx.jit(flax_step)
    flax_partial = nnx.jit_partial(flax_step, *flax_pair(), graph=False)
    return {
        "Equinox": equinox_job,
        "nnx.jit": lambda: flax_jitted(*pair, x),
        "nnx.jit_partial": lambda: flax_partial(x),
    }
