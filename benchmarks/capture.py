"""A captured run, beside the same model written to return those values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import objmod as om
from benchmarks.timing import ratios, report
from objmod import nn

KEY = jax.random.key(0)
DEPTH, TARGET = 8, 1.1


class Block(om.Module):
    norm: nn.LayerNorm
    mlp: nn.MLP

    def __init__(self, width: int, *, key: jax.Array):
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.MLP(width, width, 2 * width, 1, key=key)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.mlp(self.norm(x))


def block_by_hand(x: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
    update = block.mlp(block.norm(x))
    return x + update, update


def stack_by_hand(stack: nn.Stack, x: jax.Array) -> Any:
    y, updates = om.filter_scan(block_by_hand, x, stack.blocks)
    return y, {"blocks.mlp": updates}


def sequence_by_hand(sequence: nn.Sequential, x: jax.Array) -> Any:
    seen = {}
    for index, block in enumerate(sequence):
        x, seen[f"layers.{index}.mlp"] = block_by_hand(x, block)
    return x, seen


def captured(model: om.Module, x: jax.Array) -> Any:
    return om.capture(model, "*.mlp")(x)


def gradient(run: Callable[..., Any]) -> Callable[..., Any]:
    """Of a loss with a penalty on each value that is returned."""
    return om.filter_grad(
        lambda model, x: sum((a**2).mean() for a in jax.tree.leaves(run(model, x)))
    )


def main() -> None:
    for width, batch in [(16, 4), (256, 256)]:
        x, build = jax.random.normal(KEY, (batch, width)), partial(Block, width)
        print(f"om.capture under jit: {DEPTH} blocks of width {width}, a batch of {batch}")
        for name, model, by_hand in [
            ("nn.Stack", nn.Stack(build, DEPTH, key=KEY), stack_by_hand),
            (
                "nn.Sequential",
                nn.Sequential(*[build(key=key) for key in jax.random.split(KEY, DEPTH)]),
                sequence_by_hand,
            ),
        ]:
            for title, wrap in [(name, lambda run: run), (f"{name}, gradient", gradient)]:
                theirs, ours = (
                    partial(om.filter_jit(wrap(f)), model, x) for f in (by_hand, captured)
                )
                report(title, ratios(theirs, {title: ours}, rounds=31)[1][title], TARGET)
