"""Embeddings of tokens and of positions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Inexact, Integer, Real

import objmod as om
from objmod.core.base.hints import Assignable
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import (
    check_sizes,
    check_unstacked,
    checked_input,
    checked_number,
    describe,
    is_integer,
    mismatch,
)
from objmod.nn.meshes import gathered, out_sharding, spec_of
from objmod.nn.parameters import (
    LECUN_NORMAL_ROWS,
    cast,
    check_dtype,
    floating,
    held,
    initialized,
    project,
    widened,
)


class Embedding(om.Module):
    """A table with one vector for each id. An id outside the table gives NaN.

    Args:
        num_embeddings: The number of ids.
        embedding_dim: The size of each vector.
        padding_idx: An id whose vector starts as zeros, and gets no gradient from look-ups.
        dtype: How the table is stored, and the dtype of the vectors.
        weight_init: One of `jax.nn.initializers`; by default the variance is `1 / embedding_dim`.
        key: The key for the initializer.

    Examples:
        >>> embedding = nn.Embedding(10, 4, key=jax.random.key(0))
        >>> vectors = embedding(jnp.array([7, 0, 7]))
        >>> vectors.shape, embedding.attend(vectors).shape
        ((3, 4), (3, 10))
    """

    weight: Assignable[Inexact[Array, "num_embeddings embedding_dim"], om.Shared]
    padding_idx: int | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL_ROWS,
        key: KeySource,
    ):
        check_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        check_dtype(self, dtype)
        weight = initialized(weight_init, drawn(key), (num_embeddings, embedding_dim), dtype)
        if padding_idx is not None:
            if not is_integer(padding_idx) or not -num_embeddings <= padding_idx < num_embeddings:
                expected = f"padding_idx to be one of its {num_embeddings} ids"
                raise mismatch(self, expected, describe(padding_idx))
            padding_idx %= num_embeddings
            weight = weight.at[padding_idx].set(0)
        self.weight = weight
        self.padding_idx = padding_idx

    def __call__(self, ids: Integer[Array, "*batch"]) -> Inexact[Array, "*batch embedding_dim"]:
        weight = held(self.weight)
        check_unstacked(self, weight, 2)
        ids = checked_input(self, _narrowed(ids, len(weight)))
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise mismatch(self, "integer ids", describe(ids))
        table, sharding = gathered(weight, ids), out_sharding(*spec_of(ids), None)
        # JAX's own indexing would clamp or wrap a bad id, and so hide it.
        vectors = table.at[ids].get(mode="fill", wrap_negative_indices=False, out_sharding=sharding)
        if self.padding_idx is None:
            return vectors
        is_padding = ids[..., None].astype(int) == self.padding_idx
        return jnp.where(is_padding, jax.lax.stop_gradient(vectors), vectors)

    def attend(
        self, x: Inexact[Array, "*batch embedding_dim"]
    ) -> Inexact[Array, "*batch num_embeddings"]:
        """The dot product of `x` with every vector: the logits of a head tied to the table."""
        weight = held(self.weight)
        check_unstacked(self, weight, 2)
        x = floating(checked_input(self, x, weight.shape[1]), weight)
        return project(x, weight.T)


def _narrowed(ids: Any, count: int) -> Any:
    """Ids too wide for 32 bits would wrap round into the table, so put them just outside it."""
    if is_integer(ids):
        return max(-1, min(int(ids), count))
    if isinstance(ids, jax.Array | np.ndarray) and ids.dtype in (np.int64, np.uint64):
        return ids.clip(-1 if ids.dtype == np.int64 else 0, count)
    return ids


class RotaryEmbedding(om.Module):
    """Rotates pairs of features by angles that grow with position. It has no parameters.

    The dot product of a rotated query and key depends on their positions only through the
    difference. Give one to `MultiheadAttention` as `rotary`.

    Args:
        base: Pair `i` of `n` turns by `base ** (-i / n)` radians from one position to the next.
        interleaved: Pair each even feature with the next (as GPT-J does), and not the first half
            with the second (as Llama does in `transformers`).

    Examples:
        >>> x = jnp.array([[[1.0, 0.0]]])  # one position, with one head of two features
        >>> turned = nn.RotaryEmbedding()(x, positions=jnp.array([jnp.pi]))
        >>> round(float(turned[0, 0, 0]), 3)
        -1.0
    """

    base: float
    interleaved: bool

    def __init__(self, *, base: float = 10_000.0, interleaved: bool = False):
        self.base = checked_number(self, "base", base)
        if not base:
            raise mismatch(self, "a base above 0", base)
        self.interleaved = interleaved

    def __call__(
        self,
        x: Float[Array, "*batch length heads features"],
        positions: Real[Array, "... length"] | None = None,
    ) -> Float[Array, "*batch length heads features"]:
        """Rotate `x`. `positions` is `(length,)` or `(*batch, length)`; by default 0, 1, 2, ..."""
        x = floating(checked_input(self, x, "length", "heads", "features"))
        length, _, features = x.shape[-3:]
        if features % 2:
            raise mismatch(self, "an even number of features in each head", features)
        positions = jnp.arange(length) if positions is None else positions
        positions = checked_input(self, positions, name="positions")
        if positions.shape not in ((length,), x.shape[:-2]):
            expected = f"positions of shape {(length,)} or {x.shape[:-2]}"
            raise mismatch(self, expected, positions.shape)
        wide = widened(x)
        speeds = self.base ** -(jnp.arange(0, features, 2, dtype=wide.dtype) / features)
        angles = positions[..., None, None].astype(wide.dtype) * speeds
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = (wide[..., ::2], wide[..., 1::2]) if self.interleaved else jnp.split(wide, 2, -1)
        pairs = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        return cast(pairs.reshape(x.shape), x.dtype)
