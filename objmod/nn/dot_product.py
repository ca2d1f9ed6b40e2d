"""Attention between heads that are already projected."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from objmod.nn.parameters import cast, widened

Implementation: TypeAlias = Literal["xla", "cudnn"]

_LOWEST_FOR_CUDNN = -1e4  # a logit this far below the highest has no weight, and float16 holds it


class Reach(NamedTuple):
    """Which keys a query may see, by their distance from it."""

    is_causal: bool
    window: tuple[int, int] | None  # how many keys before the query, and how many after
    start: Any  # the index of the key at the first query's position, if that may not be 0
    places: Any = None  # the position of each key, if padding among them is not to be counted

    def masks(self, queries: Any, keys: Any) -> list[Bool[Array, "... queries keys"]]:
        if not self.is_causal and self.window is None:
            return []
        own = jnp.arange(queries) + (0 if self.start is None else self.start)
        ahead = jnp.arange(keys) - own[:, None]
        masks = [ahead <= 0] if self.is_causal else []
        if self.window is not None:
            if self.places is not None:
                ahead = self.places[..., None, None, :] - self.places[..., None, own, None]
            masks.append((-self.window[0] <= ahead) & (ahead <= self.window[1]))
        return masks

    def as_options(self, implementation: Implementation | None) -> dict[str, Any] | None:
        """The same for `jax.nn.dot_product_attention`, or `None` if the kernel has no such options.

        cuDNN's window bounds only the past, and leaves the future to its causal mask.
        """
        is_causal = bool(self.is_causal) or (self.window is not None and self.window[1] == 0)
        if self.window is not None and not is_causal and implementation == "cudnn":
            return None
        return {"is_causal": is_causal, "local_window_size": self.window}


def attend(
    q: Float[Array, "*batch queries heads head_dim"],
    k: Float[Array, "*batch keys kv_heads head_dim"],
    v: Float[Array, "*batch keys kv_heads head_dim"],
    *,
    bias: Float[Array, "..."] | None,
    masks: Sequence[Bool[Array, "..."]],
    reach: Reach,
    scale: float | None,
    dropout: Callable[..., Any] | None,
    implementation: Implementation | None,
    show: Callable[[Float[Array, "*batch heads queries keys"]], None] | None = None,
) -> Float[Array, "*batch queries heads head_dim"]:
    """`bias` and `masks` broadcast to the shape of the weights, which are given to `show`."""
    queries, keys = q.shape[-3], k.shape[-3]
    # JAX's attention has no dropout, hides its weights, takes the softmax of float64 in float32,
    # and asks XLA for a float16 product that some backends lack.
    is_unsupported = q.dtype in (jnp.float16, jnp.float64) and implementation != "cudnn"
    by_hand = dropout is not None or show is not None or is_unsupported
    is_square = reach.start is None and isinstance(keys, int) and queries == keys
    kernel = {"implementation": implementation, "scale": scale}
    options = reach.as_options(implementation)
    if is_square and not by_hand and not masks and bias is None and options is not None:
        # Every query sees itself, and a fused kernel can skip the keys that are out of reach.
        return _by_jax(q, k, v, **kernel, **options)

    masks = [*masks, *reach.masks(queries, keys)]
    if bias is not None:
        bias = cast(bias, jnp.promote_types(q.dtype, jnp.float32))
        masks.append(bias != -jnp.inf)
    allowed = functools.reduce(jnp.logical_and, masks) if masks else None
    sees_a_key = None if allowed is None else allowed.any(-1, keepdims=True)
    if bias is not None and allowed is not None and sees_a_key is not None:
        # A mask only makes a logit very low, and a padding bias may make the others lower still.
        bias, allowed = jnp.where(sees_a_key, jnp.where(allowed, bias, -jnp.inf), 0), None
    if by_hand:
        gathered, weights = _by_hand(q, k, v, bias, allowed, dropout, scale)
        if show is not None:
            show(weights if sees_a_key is None else jnp.where(sees_a_key, weights, 0))
    else:
        if implementation == "cudnn":
            bias, allowed = _for_cudnn(q, keys, bias, allowed)
        gathered = _by_jax(q, k, v, bias, allowed, **kernel)
    if sees_a_key is None:
        return gathered
    # A softmax over nothing is uniform, which would average the very values that are masked.
    return jnp.where(jnp.atleast_2d(sees_a_key[..., 0]).swapaxes(-1, -2)[..., None], gathered, 0)


def _for_cudnn(q: Array, keys: Any, bias: Any, allowed: Any) -> list[Any]:
    """cuDNN broadcasts no axis of queries or keys, and under a map none at all.

    It also takes a bias in the dtype of the queries, and an infinite one can give NaN.
    """
    if bias is not None:
        allowed = bias != -jnp.inf
        # Softmax ignores a shift, and after this one every row has a key that is far above a mask.
        bias = bias - jax.lax.stop_gradient(bias.max(-1, keepdims=True))
        bias = cast(jnp.where(allowed, jnp.maximum(bias, _LOWEST_FOR_CUDNN), 0), q.dtype)
    *batch, queries, heads, _ = q.shape
    shape = *batch, heads, queries, keys
    return [None if x is None else jnp.broadcast_to(x, shape) for x in (bias, allowed)]


def _by_hand(
    q: Array, k: Array, v: Array, bias: Any, allowed: Any, dropout: Any, scale: float | None
) -> tuple[Array, Array]:
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    logits = jnp.einsum("...qhd,...khd->...hqk", widened(q), widened(k))
    logits = logits / math.sqrt(q.shape[-1]) if scale is None else logits * scale
    logits = logits if bias is None else logits + bias
    if allowed is not None:
        logits = jnp.where(allowed, logits, jnp.finfo(logits.dtype).min)
    weights = jax.nn.softmax(logits)
    weights = cast(weights if dropout is None else dropout(weights), v.dtype)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v), weights


def _by_jax(q: Array, *others: Any, **options: Any) -> Array:
    arrays = [_one_batch_axis(x, q.shape[:-3]) for x in (q, *others)]
    return jax.nn.dot_product_attention(*arrays, **options).reshape(q.shape)


def _one_batch_axis(x: Any, batch: tuple[int, ...]) -> Any:
    """Flatten the axes before the last three. JAX broadcasts an array that has none."""
    if x is None or x.ndim <= 3 or len(batch) == 1:
        return x
    return jnp.broadcast_to(x, batch + x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])
