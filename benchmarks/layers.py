"""Train steps of layers at real sizes, beside the same layers in Flax NNX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import objmod as om
from benchmarks.timing import Job, ratios, report
from objmod import nn

KEY = jax.random.key(0)
SGD = optax.sgd(1e-3)
SEQUENCES, IMAGES = (8, 256, 512), (32, 32, 32, 32)


def _train_step(grad: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The input's gradient is a result too, as it would be for a layer inside a network."""

    def step(model: Any, optimizer: Any, x: jax.Array) -> jax.Array:
        grads, x_grad = grad(lambda m, x: jnp.mean(forward(m, x) ** 2), argnums=(0, 1))(model, x)
        optimizer.update(model, grads)
        return x_grad

    return step


def ours(model: Any, forward: Callable[..., Any] = lambda m, x: m(x)) -> Callable[[Any], Job]:
    step, optimizer = om.filter_jit(_train_step(om.filter_grad, forward)), om.Optimizer(model, SGD)
    return lambda x: lambda: step(model, optimizer, x)


def theirs(model: Any, forward: Callable[..., Any] = lambda m, x: m(x)) -> Callable[[Any], Job]:
    step = nnx.jit(_train_step(nnx.grad, forward))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    return lambda x: lambda: step(model, optimizer, x)


def cases() -> dict[str, tuple[Any, Any, tuple[int, ...], float]]:
    """By name: our step, Flax's, the shape of the input, and the target."""
    rngs, affine = nnx.Rngs(0), {"use_weight": True, "use_bias": True}
    return {
        "causal attention, 8 heads": (
            ours(nn.MultiheadAttention(512, 8, key=KEY), lambda m, x: m(x, is_causal=True)),
            theirs(
                nnx.MultiHeadAttention(8, 512, decode=False, rngs=rngs),
                lambda m, x: m(x, mask=nnx.make_causal_mask(x[..., 0])),
            ),
            SEQUENCES,
            1.1,
        ),
        "LSTM of 256": (
            ours(nn.RNN(nn.LSTMCell(256, 256, key=KEY)), lambda m, x: m(x)[0]),
            theirs(nnx.RNN(nnx.OptimizedLSTMCell(256, 256, rngs=rngs))),
            (32, 64, 256),
            1.1,
        ),
        "LayerNorm": (
            ours(nn.LayerNorm(512)),
            theirs(nnx.LayerNorm(512, rngs=rngs)),
            SEQUENCES,
            1.1,
        ),
        "RMSNorm": (ours(nn.RMSNorm(512)), theirs(nnx.RMSNorm(512, rngs=rngs)), SEQUENCES, 1.1),
        "BatchNorm": (ours(nn.BatchNorm(32)), theirs(nnx.BatchNorm(32, rngs=rngs)), IMAGES, 1.1),
        "GroupNorm, 8 groups": (
            ours(nn.GroupNorm(8, 32)),
            theirs(nnx.GroupNorm(32, 8, rngs=rngs)),
            IMAGES,
            1.1,
        ),
        "InstanceNorm": (
            ours(nn.InstanceNorm(32, **affine)),
            theirs(nnx.InstanceNorm(32, rngs=rngs)),
            IMAGES,
            1.1,
        ),
        "WeightNorm of a Linear": (
            ours(nn.WeightNorm(nn.Linear(512, 512, key=KEY))),
            theirs(nnx.WeightNorm(nnx.Linear(512, 512, rngs=rngs), rngs=rngs)),
            SEQUENCES,
            1.1,
        ),
        "SpectralNorm of a Linear": (
            ours(nn.SpectralNorm(nn.Linear(512, 512, key=KEY), key=KEY)),
            theirs(nnx.SpectralNorm(nnx.Linear(512, 512, rngs=rngs), rngs=rngs)),
            SEQUENCES,
            1.1,
        ),
        "Conv2d, BatchNorm, relu, MaxPool2d": (
            ours(
                nn.Sequential(
                    nn.Conv2d(32, 32, 3, padding="same", key=KEY),
                    nn.BatchNorm(32),
                    jax.nn.relu,
                    nn.MaxPool2d(2),
                )
            ),
            theirs(
                nnx.Sequential(
                    nnx.Conv(32, 32, (3, 3), rngs=rngs),
                    nnx.BatchNorm(32, rngs=rngs),
                    jax.nn.relu,
                    lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
                )
            ),
            IMAGES,
            0.7,
        ),
    }


def compare(name: str, our_step: Any, their_step: Any, shape: Any, target: float) -> None:
    x = jax.random.normal(KEY, shape)
    seconds, found = ratios(their_step(x), {name: our_step(x)}, rounds=11, seconds=0.05)
    report(f"{name} (Flax: {seconds * 1e3:.1f} ms)", found[name], target)


def main() -> None:
    print("A train step, as a multiple of Flax NNX's")
    for name, case in cases().items():
        compare(name, *case)
