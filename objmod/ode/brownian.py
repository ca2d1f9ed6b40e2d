"""The Brownian path between two of the times, made a few steps at a time.

A count of steps is an odd number times a power of two. The path is drawn in that odd number of
pieces, and each is halved again and again by a Brownian bridge. Every draw has a key of its own,
so twice the steps refine the same path.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray


def normals(
    key: PRNGKeyArray, steps: int, first: Int[Array, ""], count: int, shape: Any, dtype: Any
) -> Float[Array, " count *shape"]:
    """The increments of `count` of the steps from the `first`, each scaled to a variance of 1."""
    halvings = (steps & -steps).bit_length() - 1
    # By level, coarsest first: the first piece that those steps lie in, and how many they can span.
    starts = [first >> (halvings - level) for level in range(halvings + 1)]
    counts = [count]
    for _ in range(halvings):
        counts.insert(0, counts[0] // 2 + 1)
    pieces = [start + np.arange(n, dtype=np.int32) for start, n in zip(starts, counts, strict=True)]
    bridges = [(steps >> (halvings - level)) + pieces[level] for level in range(halvings)]

    def draw(number: Int[Array, ""]) -> Float[Array, " *shape"]:
        return jax.random.normal(jax.random.fold_in(key, number), shape, dtype)

    drawn = jax.vmap(draw)(jnp.concatenate([pieces[0], *bridges]))
    increments, *swings = jnp.split(drawn, np.cumsum([counts[0], *counts[:-1]])[:-1])
    for level, swing in enumerate(swings, 1):
        halves = jnp.stack([increments + swing, increments - swing], 1) * math.sqrt(0.5)
        halves = halves.reshape(2 * len(increments), *shape)
        increments = jax.lax.dynamic_slice_in_dim(halves, starts[level] & 1, counts[level])
    return increments
