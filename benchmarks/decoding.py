"""Decoding with a cache through an `nn.Stack`, beside a list of the same blocks."""

from typing import Any

import jax
import jax.numpy as jnp

import objmod as om
from benchmarks.timing import Job, ratios, report
from objmod import nn

DEPTH, WIDTH, HEADS, TOKENS = 8, 256, 8, 8


class Block(om.Module):
    norm: nn.RMSNorm
    attention: nn.MultiheadAttention
    mlp: nn.MLP

    def __init__(self, key: jax.Array):
        attention_key, mlp_key = jax.random.split(key)
        self.norm = nn.RMSNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, key=attention_key)
        self.mlp = nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, key=mlp_key)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(self.norm(x))


def decode(model: Any, x: jax.Array) -> jax.Array:
    for _, cache in om.modules(model, nn.KeyValueCache):
        cache.length = 0
    return om.filter_scan(lambda x, _: (model(x), None), x, length=TOKENS)[0]


def our_job(model: Any, x: jax.Array) -> Job:
    step = om.filter_jit(decode, donate=True)
    return lambda: step(model, jnp.copy(x))


def by_hand_job(stack: nn.Stack, x: jax.Array) -> Job:
    """The same loop in plain JAX, with the stacked cache carried and written in place."""
    weights = om.state(stack.blocks, om.Param)
    cache = [jnp.copy(a) for a in om.state(stack, ("*cache.keys", "*cache.values")).values()]

    def token(w: Any, position: Any, state: Any) -> Any:
        def block(state: Any, inputs: Any) -> Any:
            (x, cache), (w, index) = state, inputs

            def linear(name: str, x: jax.Array) -> jax.Array:
                return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

            def norm(x: jax.Array) -> jax.Array:
                return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-7) * w["norm.weight"]

            heads = len(x), 1, HEADS, -1
            q, *new = (linear(f"attention.{n}_proj", norm(x)).reshape(heads) for n in "qkv")
            cache = [
                jax.lax.dynamic_update_slice(old, rows[None], (index, 0, position, 0, 0))
                for old, rows in zip(cache, new, strict=True)
            ]
            mask = jnp.arange(cache[0].shape[2]) <= position
            seen = jax.nn.dot_product_attention(q, cache[0][index], cache[1][index], mask=mask)
            x = x + linear("attention.out_proj", seen.reshape(x.shape))
            x = x + linear("mlp.layers.1", jax.nn.relu(linear("mlp.layers.0", norm(x))))
            return (x, cache), None

        return jax.lax.scan(block, state, (w, jnp.arange(DEPTH)))[0]

    step = jax.jit(
        lambda w, x, cache: jax.lax.fori_loop(0, TOKENS, lambda *a: token(w, *a), (x, cache)),
        donate_argnums=2,
    )

    def job() -> jax.Array:
        y, cache[:] = step(weights, x, cache)
        return y

    return job


def compare(batch: int, length: int) -> None:
    stack, x = nn.Stack(Block, DEPTH, key=jax.random.key(0)), jnp.ones((batch, 1, WIDTH))
    stack.blocks.attention.init_cache(length, (batch,))
    memory = om.filter_jit(decode, donate=True).lower(stack, x).compile().memory_analysis()
    cache_bytes = 2 * stack.blocks.attention.cache.keys.nbytes
    listed, by_hand = our_job(nn.Sequential(*stack), x), by_hand_job(stack, x)
    with nn.decoding(other := om.clone(stack), length, (batch,)):
        jobs = {"ours": our_job(stack, x), "decoding": our_job(other, x), "by hand": by_hand}
        seconds, found = ratios(listed, jobs, rounds=7)
    print(f" A batch of {batch} and {length} positions: {seconds / TOKENS * 1e3:.1f} ms a token")
    report("against a list of blocks", found["ours"], 1.25)
    report("within nn.decoding, against that list", found["decoding"], 1.25)
    print(f"  a hand-written scan against that list: {found['by hand']:.3f} x")
    temporary = memory.temp_size_in_bytes
    print(f"  temporaries: {temporary / 2**20:.1f} MiB, for a cache of {cache_bytes >> 20} MiB")


def main() -> None:
    print(f"Decoding through a Stack of {DEPTH} blocks of width {WIDTH}")
    for batch, length in (1, 128), (1, 1024), (8, 512):
        compare(batch, length)
