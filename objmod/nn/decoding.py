"""`decoding`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.typing import DTypeLike

from objmod.core.graphs.graph import flatten
from objmod.nn.attention import MultiheadAttention
from objmod.nn.cache import TokenCache
from objmod.nn.checks import describe, mismatch


@contextlib.contextmanager
def decoding(
    model: Any,
    max_length: int,
    batch_shape: Sequence[int] = (),
    *,
    dtype: DTypeLike | None = None,
) -> Iterator[None]:
    """Give each `MultiheadAttention` in `model` a cache, for the length of a `with` block.

    Self-attention adds each call's tokens to its cache, and sees them all. It remembers their
    `key_mask`, which has the shape `(*batch, queries)`, and `rotary` and `window` count only real
    tokens. Cross-attention projects its memory on the first call, and must be given the same
    memory on every later one.

    Args:
        model: A module, or a pytree of modules. Of an encoder and a decoder, pass the decoder.
        max_length: The number of tokens to make room for, padding included. More is an error.
        batch_shape: The batch axes of the inputs to come.
        dtype: How self-attention stores its keys and values; by default as its parameters are.

    Examples:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, key=jax.random.key(0))
        >>> with nn.decoding(attention, 16):
        ...     prompt = attention(jnp.ones((5, 8)), is_causal=True)
        ...     following = attention(prompt[-1:])
        ...     print(attention.cache.length)
        6
    """
    layers = _attention_layers(model)
    before = [layer.cache for layer in layers]
    try:
        for layer in layers:
            layer.init_cache(max_length, batch_shape, **({} if dtype is None else {"dtype": dtype}))
            layer.cache = TokenCache.of(layer.cache)
        yield
    finally:
        for layer, cache in zip(layers, before, strict=True):
            if layer.cache is not cache:
                layer.cache = cache


def _attention_layers(model: Any) -> list[Any]:
    flat = flatten(model, allow_hidden=True)
    nodes = [n for n, module in enumerate(flat.modules) if isinstance(module, MultiheadAttention)]
    if not nodes:
        fix = "Pass the model itself, with its lazy layers built."
        raise mismatch("nn.decoding", "a model with a MultiheadAttention", describe(model), fix)
    for node in nodes:
        if len(paths := flat.layout.all_module_paths[node]) > 1:
            received = f"one at both {paths[0]} and {paths[1]}"
            fix = "Both would fill one cache. Give each a layer of its own, and share the Linears."
            raise mismatch("nn.decoding", "each attention layer to have one path", received, fix)
    return [flat.modules[node] for node in nodes]
