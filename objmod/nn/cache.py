"""The keys and values that attention keeps between the steps of decoding."""

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import objmod as om
from objmod.nn.checks import check_shape, check_unstacked, mismatch
from objmod.nn.parameters import cast


class KeyValueCache(om.Module):
    """What `MultiheadAttention.init_cache` makes: plain buffers, which any transform can carry.

    Attributes:
        keys: The keys so far, after any rotation, and then room for more.
        values: Likewise.
        length: The number of positions in use. Lower it to go back; 0 starts a new sequence.
    """

    keys: Float[Array, "*batch max_length heads head_dim"] = om.buffer()
    values: Float[Array, "*batch max_length heads head_dim"] = om.buffer()
    length: Int[Array, ""] = om.buffer()

    @property
    def max_length(self) -> int:
        """The number of positions that there is room for."""
        return self.keys.shape[-3]

    def append(
        self,
        keys: Float[Array, "*batch new heads head_dim"],
        values: Float[Array, "*batch new heads head_dim"],
    ) -> None:
        """Store more positions. If they do not fit it raises: at run time, when compiled."""
        check_unstacked(self, self.length, 0)
        new, start = keys.shape[-3], self.length
        for name, array in ("keys", keys), ("values", values):
            check_shape(self, name, array, (*self.keys.shape[:-3], new, *self.keys.shape[-2:]))
        room = f"at most {self.max_length} positions"
        fix = "Call init_cache with a larger max_length, or start again with `cache.length = 0`."
        is_known = not isinstance(start, jax.core.Tracer)
        if new > self.max_length or (is_known and not 0 <= int(start) <= self.max_length - new):
            raise mismatch(self, room, f"{new} after {int(start)}" if is_known else new, fix)
        if not is_known:
            # XLA would move an update that overruns back inside, over earlier positions.
            overruns = (start < 0) | (start + new > self.max_length)
            message = str(mismatch(self, room, "more", fix))
            start = eqx.error_if(start, overruns, message, on_error="raise")
        self.keys, self.values = (
            jax.lax.dynamic_update_slice_in_dim(old, cast(added, old.dtype), start, old.ndim - 3)
            for old, added in ((self.keys, keys), (self.values, values))
        )
        self.length = start + jnp.asarray(new, start.dtype)
