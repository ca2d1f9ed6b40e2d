"""The keys and values that attention keeps between the steps of decoding."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import objmod as om
from objmod.core.base.hints import Assignable
from objmod.core.base.pickling import pickled_as
from objmod.nn.appends import appended, start_for, written
from objmod.nn.checks import check_shape, describe, mismatch
from objmod.nn.meshes import sharded_like
from objmod.nn.overruns import overrun
from objmod.nn.parameters import cast, widened
from objmod.nn.sizes import is_surely_less, is_symbolic


class KeyValueCache(om.Module):
    """What `nn.decoding` and `init_cache` make: plain buffers, which any transform can carry.

    Args:
        keys: The keys so far, after any rotation, and then room for more.
        values: Likewise.
        length: The number of positions in use. Lower it to go back; 0 starts a new sequence.

    Examples:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, key=jax.random.key(0))
        >>> attention.init_cache(max_length=16)
        >>> _ = attention(jnp.ones((5, 8)), is_causal=True)
        >>> int(attention.cache.length), attention.cache.keys.shape
        (5, (16, 2, 4))
    """

    keys: Float[Array, "*batch max_length heads head_dim"] = om.buffer()
    values: Float[Array, "*batch max_length heads head_dim"] = om.buffer()
    length: Assignable[Int[Array, ""], int] = om.buffer()

    if not TYPE_CHECKING:  # with this in sight, type checkers would accept a misspelt field

        def __setattr__(self, name: str, value: Any) -> None:
            old = vars(self).get("length") if name == "length" else None
            super().__setattr__(name, value)
            if getattr(old, "ndim", 0) and getattr(self.length, "shape", None) == ():
                # The blocks of a `Stack` have a length each.
                super().__setattr__(name, jnp.full_like(old, self.length))

    @property
    def max_length(self) -> int:
        """The number of positions that there is room for."""
        return self.keys.shape[-3]

    def append(
        self,
        keys: Float[Array, "*batch new heads head_dim"],
        values: Float[Array, "*batch new heads head_dim"],
    ) -> None:
        """Store more positions. If they do not fit it raises: at run time, when compiled.

        An exported program cannot raise, so there it stores NaN.

        Args:
            keys: The keys of the new positions.
            values: Their values.
        """
        check_length(self)
        new, start = keys.shape[-3], self.length
        for name, array in ("keys", keys), ("values", values):
            check_shape(self, name, array, (*self.keys.shape[:-3], new, *self.keys.shape[-2:]))
        # XLA would move an update that overruns back inside, over earlier positions.
        if isinstance(start, jax.core.Tracer) and is_surely_less(self.max_length, new):
            raise overrun(self.max_length, new)
        if not is_symbolic(new, self.max_length):
            start = start_for(self, new)
        if isinstance(fits := has_room(self, new), jax.core.Tracer):
            keys, values = (jnp.where(fits, x, jnp.nan) for x in (keys, values))
        self.keys, self.values = (
            appended(old, sharded_like(cast(rows, old.dtype), old), start)
            for old, rows in ((self.keys, keys), (self.values, values))
        )
        self.length = start + jnp.asarray(new, start.dtype)


def has_room(cache: KeyValueCache, new: Any) -> Bool[Array, ""]:
    return (cache.length >= 0) & (cache.length <= cache.max_length - new)


def check_length(cache: KeyValueCache) -> None:
    if cache.length.ndim:
        fix = (
            "Pad the shorter sequences, and pass their key_mask within nn.decoding.\n"
            "Call stacked layers under om.filter_vmap or om.filter_scan."
        )
        raise mismatch("KeyValueCache", "one length for all rows", describe(cache.length), fix)


@pickled_as("TokenCache")
class TokenCache(KeyValueCache):
    """What self-attention has within `nn.decoding`. It also knows which tokens are padding."""

    is_real: Bool[Array, "*batch max_length"] = om.buffer()

    @classmethod
    def of(cls, cache: KeyValueCache) -> "TokenCache":
        return cls(cache.keys, cache.values, cache.length, jnp.ones(cache.keys.shape[:-2], bool))

    def is_real_after(self, new: Bool[Array, "*batch new"]) -> Bool[Array, "*batch max_length"]:
        """What `is_real` will be once tokens with the mask `new` are appended."""
        if is_surely_less(self.max_length, new.shape[-1]):
            raise overrun(self.max_length, new.shape[-1])
        old, rows = (x[..., None, None] for x in (self.is_real, sharded_like(new, self.is_real)))
        return written(old, rows, self.length)[..., 0, 0]

    def places_of(self, new: Bool[Array, "*batch new"]) -> Int[Array, "*batch new"]:
        """For each of the tokens to come, the number of real ones before it."""
        so_far = (self.is_real & (jnp.arange(self.max_length) < self.length)).sum(-1, keepdims=True)
        return so_far + new.cumsum(-1) - new


@pickled_as("MemoryCache")
class MemoryCache(KeyValueCache):
    """What cross-attention has within `nn.decoding`: its memory, projected.

    Here `length` counts the queries so far.
    """

    is_real: Bool[Array, "*batch keys"] | None = om.buffer()
    sketch: Float[Array, "*batch keys 2"] = om.buffer()


def recalled(
    layer: Any, key: Array, value: Array, key_mask: Any, project: Callable[[], Any]
) -> tuple[MemoryCache, Bool[Array, ""]]:
    """The cache of `layer` for this memory, and whether the call agrees with the earlier ones.

    If it is known now that it does not, this raises.
    """
    cache = layer.cache
    sketch, tolerance = (jnp.stack(x, -1) for x in zip(_sketch(key), _sketch(value), strict=True))
    if not isinstance(cache, MemoryCache):
        agrees = cache.length == 0
        keys, values = project()
        cache = MemoryCache(keys, values, cache.length, key_mask, sketch)
    elif agrees := sketch.shape == cache.sketch.shape:
        agrees = jnp.isclose(sketch, cache.sketch, 0, tolerance, equal_nan=True).all()
    if not isinstance(agrees, jax.core.Tracer) and not agrees:
        fix = "For another memory, open another nn.decoding. For self-attention, pass no key."
        raise mismatch(layer, "the same memory on each call of nn.decoding", "another", fix)
    return cache, jnp.asarray(agrees)


def _sketch(memory: Float[Array, "*batch keys features"]) -> tuple[Array, Array]:
    """A random projection of each position, and how far rounding alone could move it.

    It tells memories apart without a copy of the memory for every layer.
    """
    wide = jax.lax.stop_gradient(widened(memory))
    direction = np.random.default_rng(0).normal(size=wide.shape[-1]).astype(wide.dtype)
    is_float = jnp.issubdtype(memory.dtype, jnp.floating)
    error = float(jnp.finfo(memory.dtype if is_float else wide.dtype).eps) ** 0.5
    return (wide * direction).sum(-1), error * jnp.linalg.norm(wide, axis=-1)
