"""What objmod adds outside compiled code, on an MLP of 8 layers that is all dispatch."""

from functools import partial

import jax
import jax.numpy as jnp

import objmod as om
from benchmarks.models import WIDTH, Net, forward_by_hand, params_of
from benchmarks.timing import Job, ratios, report
from objmod import nn

DEPTH = 8


def mlp_by_hand(params: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    weight, bias = params[-1]
    return forward_by_hand(params[:-1], x) @ weight + bias


def switching(model: om.Module, x: jax.Array) -> Job:
    jitted = om.filter_jit(lambda model, x: model(x))

    def call() -> jax.Array:
        model.eval()
        y = jitted(model, x)
        model.train()
        return y

    return call


def main() -> None:
    x = jnp.ones((4, WIDTH))
    mlp = nn.MLP(WIDTH, WIDTH, WIDTH, DEPTH - 1, jnp.tanh, key=jax.random.key(0))
    cases = {"a class with a mode": (Net(DEPTH), forward_by_hand), "nn.MLP": (mlp, mlp_by_hand)}
    for title, (model, by_hand) in cases.items():
        params = params_of(model)
        bare, jitted = partial(by_hand, params, x), partial(jax.jit(by_hand), params, x)
        print(f"{title}, {DEPTH} layers")
        for name, baseline, job, target in [
            ("eval() and train() around a jitted call", jitted, switching(model, x), 1.8),
            ("an eager call, against bare JAX", bare, partial(model, x), 1.6),
        ]:
            report(name, ratios(baseline, {name: job})[1][name], target)
