"""The keys and values that attention keeps between the steps of decoding."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import objmod as om
from objmod.core.jax_internals.exporting import unless_exported
from objmod.nn.appends import appended
from objmod.nn.checks import check_shape, check_unstacked, mismatch
from objmod.nn.meshes import sharded_like
from objmod.nn.parameters import cast
from objmod.nn.sizes import is_surely_less, is_symbolic

_FIX = "Call init_cache with a larger max_length, or start again with `cache.length = 0`."


class KeyValueCache(om.Module):
    """What `MultiheadAttention.init_cache` makes: plain buffers, which any transform can carry.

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
    length: Int[Array, ""] = om.buffer()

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
        check_unstacked(self, self.length, 0)
        new, start = keys.shape[-3], self.length
        for name, array in ("keys", keys), ("values", values):
            check_shape(self, name, array, (*self.keys.shape[:-3], new, *self.keys.shape[-2:]))
        # XLA would move an update that overruns back inside, over earlier positions.
        is_sized = not is_symbolic(new, self.max_length)
        if not isinstance(start, jax.core.Tracer) and is_sized:
            _refuse_overrun(np.asarray(start), new, self.max_length)
        elif is_surely_less(self.max_length, new):
            raise mismatch(self, f"at most {self.max_length} positions", new, _FIX)
        else:
            if is_sized:
                start = _checked_at_run_time(start, new, self.max_length)
            keys, values = (jnp.where(has_room(self, new), x, jnp.nan) for x in (keys, values))
        self.keys, self.values = (
            appended(old, sharded_like(cast(rows, old.dtype), old), start)
            for old, rows in ((self.keys, keys), (self.values, values))
        )
        self.length = start + jnp.asarray(new, start.dtype)


def has_room(cache: KeyValueCache, new: Any) -> Bool[Array, ""]:
    return (cache.length >= 0) & (cache.length <= cache.max_length - new)


def _refuse_overrun(start: np.ndarray, new: int, max_length: int) -> np.ndarray:
    if not 0 <= start <= max_length - new:
        raise mismatch(
            "KeyValueCache", f"at most {max_length} positions", f"{new} after {start}", _FIX
        )
    return start


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checked_at_run_time(start: Int[Array, ""], new: int, max_length: int) -> Int[Array, ""]:
    return unless_exported(functools.partial(_checked_on_host, new, max_length), start)


def _checked_on_host(new: int, max_length: int, start: Int[Array, ""]) -> Int[Array, ""]:
    """`start`, by way of the host only if it overruns. `eqx.error_if` would leak a tracer."""

    def on_host() -> Int[Array, ""]:
        result = jax.pure_callback(
            lambda start: _refuse_overrun(np.asarray(start), new, max_length),
            jax.ShapeDtypeStruct((), start.dtype),
            start,
            vmap_method="sequential",
        )
        return jnp.minimum(start, result)  # both branches must vary over the same mesh axes

    return jax.lax.cond((start < 0) | (start > max_length - new), on_host, lambda: start)
