"""Multi-head attention."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real

import objmod as om
from objmod.nn.cache import KeyValueCache
from objmod.nn.checks import (
    check_callable,
    check_divides,
    check_shape,
    check_sizes,
    checked_input,
    checked_mask,
    checked_number,
    describe,
    mismatch,
)
from objmod.nn.dropout import Dropout
from objmod.nn.linear import Linear
from objmod.nn.parameters import LECUN_NORMAL, ZEROS, cast, check_dtype, widened


class MultiheadAttention(om.Module):
    """Scaled dot-product attention with several heads, between learned projections.

    Args:
        embed_dim: The number of features of the queries and of the output.
        num_heads: The number of heads.
        dropout: The rate of dropout on the attention weights.
        num_kv_heads: The number of heads of keys and values, each shared by a group of
            consecutive query heads; by default `num_heads`.
        head_dim: The size of each head; by default `embed_dim // num_heads`.
        kdim: The number of features of the keys; by default `embed_dim`.
        vdim: That of the values; by default `kdim`.
        rotary: A `RotaryEmbedding`, applied to the heads of the queries and keys.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Attributes:
        cache: The `KeyValueCache` that `init_cache` made, or `None`. Assign `None` to drop it.

    Example:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, key=jax.random.key(0))
        >>> attention(jnp.ones((5, 8)), is_causal=True).shape
        (5, 8)
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: Linear
    dropout: Dropout | None
    rotary: Callable[..., Any] | None
    cache: KeyValueCache | None
    # The projections know these too, but surgery may put any callable in their place.
    input_sizes: tuple[int, int, int]
    head_dim: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        rotary: Callable[..., Any] | None = None,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: PRNGKeyArray,
    ):
        kdim = embed_dim if kdim is None else kdim
        vdim = kdim if vdim is None else vdim
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_sizes(self, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        check_divides(self, "num_kv_heads", num_kv_heads, num_heads=num_heads)
        if head_dim is None:
            check_divides(self, "num_heads", num_heads, embed_dim=embed_dim)
            head_dim = embed_dim // num_heads
        check_sizes(self, head_dim=head_dim)
        check_dtype(self, dtype)
        if rotary is not None:
            check_callable(self, "rotary", rotary, "Pass nn.RotaryEmbedding().")
        rate = checked_number(self, "dropout", dropout, most=1.0)
        linear = functools.partial(
            Linear, use_bias=use_bias, dtype=dtype, weight_init=weight_init, bias_init=bias_init
        )
        keys = jax.random.split(key, 5)
        self.q_proj = linear(embed_dim, num_heads * head_dim, key=keys[0])
        self.k_proj = linear(kdim, num_kv_heads * head_dim, key=keys[1])
        self.v_proj = linear(vdim, num_kv_heads * head_dim, key=keys[2])
        self.out_proj = linear(num_heads * head_dim, embed_dim, key=keys[3])
        self.dropout = Dropout(rate, key=keys[4]) if rate else None
        self.rotary = rotary
        self.cache = None
        self.input_sizes = embed_dim, kdim, vdim
        self.head_dim = head_dim

    def init_cache(
        self, max_length: int, batch_shape: Sequence[int] = (), *, dtype: DTypeLike | None = None
    ) -> None:
        """Start decoding: each later call adds its keys and values to `cache`, and sees them all.

        Args:
            max_length: The number of positions to make room for. More is an error.
            batch_shape: The batch axes of the inputs to come.
            dtype: How the keys and values are stored; by default as the parameters are.
        """
        if not isinstance(batch_shape, Sequence):
            raise mismatch(self, "batch_shape to be a tuple of sizes", describe(batch_shape))
        check_sizes(self, max_length=max_length)
        _, projection = om.modules(self.k_proj, Linear)[0]  # it may be wrapped, as by `LoRA`
        *stacked, _, features = projection.weight.shape  # as the blocks of a `Stack` are
        shape = *stacked, *batch_shape, max_length, features // self.head_dim, self.head_dim
        dtype = projection.weight.dtype if dtype is None else dtype
        check_dtype(self, dtype)
        self.cache = KeyValueCache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(stacked, jnp.int32)
        )

    def __call__(
        self,
        query: Float[Array, "*batch queries embed_dim"],
        key: Float[Array, "*batch keys kdim"] | None = None,
        value: Float[Array, "*batch keys vdim"] | None = None,
        *,
        mask: Bool[Array, "..."] | None = None,
        key_mask: Bool[Array, "*batch _"] | None = None,
        bias: Float[Array, "..."] | None = None,
        is_causal: bool = False,
        positions: Real[Array, "... queries"] | None = None,
    ) -> Float[Array, "*batch queries embed_dim"]:
        """Attend from `query` to `key` and `value`. A query that may see no key gathers zeros.

        With a cache, `keys` in the shapes below is its `max_length`.

        Args:
            query: `(*batch, queries, embed_dim)`.
            key: `(*batch, keys, kdim)`; by default `query`.
            value: `(*batch, keys, vdim)`; by default `key`.
            mask: True where a query may see a key: `(queries, keys)`, `(*batch, queries, keys)` or
                `(*batch, heads, queries, keys)`. Any axis may have size 1.
            key_mask: `(*batch, keys)`, false where a key is padding.
            bias: Added to the logits; shaped like `mask`.
            is_causal: Let no query see a later key.
            positions: For `rotary`, if the queries and keys do not simply count up from 0, or
                from the cache's length: `(queries,)` or `(*batch, queries)`.
        """
        cache = self.cache
        q, k, v = self._heads(query, key, value)
        *batch, queries, heads, _ = q.shape
        keys = k.shape[-3] if cache is None else cache.max_length
        start = 0 if cache is None else cache.length
        query_places = start + jnp.arange(queries)
        if self.rotary is not None:
            key_places = start + jnp.arange(k.shape[-3])
            q = self.rotary(q, query_places if positions is None else positions)
            k = self.rotary(k, key_places if positions is None else positions)
        elif positions is not None:
            raise mismatch(self, "no positions, since it has no rotary", describe(positions))

        masks = []
        if mask is not None:
            mask = checked_mask(self, mask, "mask")
            masks.append(self._per_head("a mask", mask, (*batch, heads, queries, keys)))
        if key_mask is not None:
            key_mask = checked_mask(self, key_mask, "key_mask")
            check_shape(self, "a key_mask", key_mask, (*batch, keys))
            masks.append(key_mask[..., None, None, :])
        if bias is not None:
            bias = checked_input(self, bias, name="bias")
            if not jnp.issubdtype(bias.dtype, jnp.floating):
                raise mismatch(self, "a floating bias", describe(bias), "Pass booleans as `mask`.")
            bias = self._per_head("a bias", bias, (*batch, heads, queries, keys))
            masks.append(bias != -jnp.inf)
        if is_causal:
            masks.append(jnp.arange(keys) <= query_places[:, None])
        if cache is not None:  # last, so that a bad input leaves it as it was
            cache.append(k, v)
            k, v = cache.keys, cache.values
            masks.append(jnp.arange(keys) < cache.length)

        allowed = functools.reduce(jnp.logical_and, masks) if masks else None
        gathered = self._attend(q, cast(k, q.dtype), cast(v, q.dtype), bias, allowed)
        return self.out_proj(gathered.reshape(*batch, queries, heads * self.head_dim))

    def _heads(self, query: Any, key: Any, value: Any) -> list[Float[Array, "..."]]:
        """The checked and projected inputs, each as `(*batch, length, heads, head_dim)`."""
        if self.cache is not None and key is not None and key is not query:
            fix = "Each call would store them again. Give cross-attention no cache."
            raise mismatch(self, "self-attention, since it has a cache", "other keys", fix)
        key = query if key is None else key
        value = key if value is None else value
        embed_dim, kdim, vdim = self.input_sizes
        query = checked_input(self, query, "queries", embed_dim, name="a query")
        key = checked_input(self, key, "keys", kdim, name="a key")
        value = checked_input(self, value, "keys", vdim, name="a value")
        check_shape(self, "a key", key, query.shape[:-2] + key.shape[-2:])
        check_shape(self, "a value", value, (*key.shape[:-1], vdim))
        if self.cache is not None and self.cache.keys.shape[:-3] != query.shape[:-2]:
            expected = f"the batch shape of its cache, {self.cache.keys.shape[:-3]}"
            fix = "Pass batch_shape to init_cache."
            raise mismatch(self, expected, query.shape[:-2], fix)
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        size = self.head_dim
        return [x.reshape(*x.shape[:-1], x.shape[-1] // size, size) for x in projected]

    def _per_head(self, name: str, array: Array, shape: tuple[int, ...]) -> Array:
        """`array` with an axis of heads. Its rank tells, so a batch axis is never taken for one."""
        without_heads = shape[:-3] + shape[-2:]
        for form in shape[-2:], without_heads, shape:
            pairs = zip(array.shape, form, strict=False)
            if array.ndim == len(form) and all(size in (1, full) for size, full in pairs):
                return array if form is shape else array[..., None, :, :]
        expected = f"{name} of shape {shape[-2:]}, {without_heads} or {shape}"
        raise mismatch(self, expected, array.shape, "Any axis may have size 1.")

    def _attend(
        self,
        q: Float[Array, "*batch queries heads head_dim"],
        k: Float[Array, "*batch keys kv_heads head_dim"],
        v: Float[Array, "*batch keys kv_heads head_dim"],
        bias: Float[Array, "..."] | None,
        allowed: Bool[Array, "..."] | None,
    ) -> Float[Array, "*batch queries heads head_dim"]:
        batch = q.shape[:-3]
        # JAX's attention has no dropout, takes the softmax of float64 in float32, and asks for a
        # float16 product that some backends lack.
        is_dropping = self.dropout is not None and getattr(self.dropout, "training", True)
        if is_dropping or q.dtype in (jnp.float16, jnp.float64):
            k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
            logits = jnp.einsum("...qhd,...khd->...hqk", widened(q), widened(k))
            logits = logits / math.sqrt(self.head_dim) + (0 if bias is None else bias)
            if allowed is not None:
                logits = jnp.where(allowed, logits, jnp.finfo(logits.dtype).min)
            weights = jax.nn.softmax(logits)
            weights = weights if self.dropout is None else self.dropout(weights)
            gathered = jnp.einsum("...hqk,...khd->...qhd", cast(weights, v.dtype), v)
        else:
            arrays = [_one_batch_axis(x, batch) for x in (q, k, v, bias, allowed)]
            gathered = jax.nn.dot_product_attention(*arrays).reshape(q.shape)
        if allowed is None:
            return gathered
        # A softmax over nothing is uniform, which would average the very values that are masked.
        sees_a_key = jnp.atleast_2d(allowed.any(-1)).swapaxes(-1, -2)
        return jnp.where(sees_a_key[..., None], gathered, 0)


def _one_batch_axis(x: Any, batch: tuple[int, ...]) -> Any:
    """Flatten the axes before the last three. JAX broadcasts an array that has none."""
    if x is None or x.ndim <= 3 or len(batch) == 1:
        return x
    return jnp.broadcast_to(x, batch + x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])
