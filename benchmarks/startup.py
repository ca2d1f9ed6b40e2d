"""What is paid once: the import, and the first call's trace and lowering."""

import compileall
import statistics
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import objmod as om
from benchmarks.models import ADAM, Batch
from benchmarks.timing import ratios, report
from objmod import nn

IMPORT = """
import time, equinox, jax, jaxtyping, optax
start = time.perf_counter()
import objmod
print(time.perf_counter() - start)
"""
WIDTH, BLOCKS = 32, 12


def normalize(x: Batch) -> Batch:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def block(x: Batch, query: Any, key: Any, value: Any, out: Any, up: Any, down: Any) -> Batch:
    """A transformer block over six dense layers, which each side supplies in its own way."""
    h = normalize(x)
    x += out(jax.nn.softmax(query(h) @ key(h).T) @ value(h))
    return x + down(jax.nn.gelu(up(normalize(x))))


class Block(om.Module):
    layers: list[nn.Linear]

    def __init__(self, key: jax.Array):
        self.layers = [nn.Linear(WIDTH, WIDTH, key=key) for key in jax.random.split(key, 6)]

    def __call__(self, x: Batch) -> Batch:
        return block(x, *self.layers)


def step(model: nn.Sequential, optimizer: om.Optimizer, x: Batch) -> jax.Array:
    loss, grads = om.filter_value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def step_by_hand(params: Any, opt_state: Any, x: Batch) -> Any:
    def loss_of(params: Any) -> jax.Array:
        h = x
        for pairs in params:
            h = block(h, *[lambda x, w=w, b=b: x @ w + b for w, b in pairs])
        return jnp.mean(h**2)

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, opt_state = ADAM.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def import_seconds() -> float:
    """With compiled bytecode, as pip installs it."""
    compileall.compile_dir(om.__path__[0], quiet=1)
    command = [sys.executable, "-c", IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def main() -> None:
    model = nn.Sequential(*map(Block, jax.random.split(jax.random.key(0), BLOCKS)))
    optimizer, x = om.Optimizer(model, ADAM), jnp.ones((16, WIDTH))
    params = [[(layer.weight, layer.bias) for layer in each.layers] for each in model.layers]
    opt_state = ADAM.init(params)
    # A new lambda each time, so that neither side finds its trace in a cache.
    jobs = {
        "arguments": lambda: om.filter_jit(lambda *args: step(*args)).lower(model, optimizer, x),
        "captured": lambda: om.filter_jit(lambda x: step(model, optimizer, x)).lower(x),
    }
    seconds, found = ratios(
        lambda: jax.jit(lambda *args: step_by_hand(*args)).lower(params, opt_state, x), jobs, 15
    )
    print(f"trace and lowering of a {BLOCKS}-block train step (hand-written: {seconds:.2f} s)")
    for name, ratio in found.items():
        report(name, ratio, 1.25)
    print("import")
    report("import objmod, after its dependencies", import_seconds(), 0.2, "s")
