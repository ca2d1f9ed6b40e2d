"""Random streams.

Checkpoints and published results depend on the sequence, so the arithmetic here must not change.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PRNGKeyArray

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import RngState
from objmod.core.modules.fields import field
from objmod.core.modules.module import Module
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array

# `fold_in(key, i)` is `split(key, n)[i]`, so this is a branch that no real split reaches.
_SALT = 0xF0B1_30D5


class Rng(Module):
    """A stream of random keys: each call returns a fresh typed key and advances the stream.

    Its keys never equal those of `jax.random.split(key)`, so one key may be given to both.

    Args:
        key: A typed or a legacy JAX key, or an integer seed, which stands for
            `jax.random.key(seed)` and may be traced.

    Examples:
        >>> rng = om.Rng(0)
        >>> print(rng() == rng())
        False
    """

    key: Key[Array, "*replicas"] = field(kind=RngState)

    def __init__(self, key: PRNGKeyArray | int | np.integer | Int[Array, ""]):
        self.key = seed_stream(typed_key(_seeded(key), "om.Rng", " or integer seed"))

    def __call__(self) -> Key[Array, ""]:
        if self.key.ndim:
            raise BadValueError(
                f"Rng.key is a stack of keys, of shape {self.key.shape}, and cannot be drawn from."
                "\nCall stacked modules under om.filter_vmap or om.filter_scan."
            )
        self.key, key = advance(self.key)
        return key


KeySource: TypeAlias = PRNGKeyArray | Rng  # what a layer's `key=` takes


def drawn(key: KeySource) -> PRNGKeyArray:
    """`key` itself, or the next key of a stream."""
    return key() if isinstance(key, Rng) else key


def _seeded(key: Any) -> Any:
    """The key for an integer; anything else as it is."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        bits = 8 * jax.dtypes.canonicalize_dtype(np.int64).itemsize
        if not -(2 ** (bits - 1)) <= int(key) < min(2**bits, 2**63):
            raise BadValueError(
                f"The seed {key} does not fit JAX's {bits} bits, so other seeds would give the "
                "same stream.\nPass seed % 2**32."
            )
        return jax.random.key(int(key))
    is_scalar = getattr(key, "shape", None) == ()
    is_seed = is_scalar and jnp.issubdtype(getattr(key, "dtype", object), jnp.integer)
    return jax.random.key(key) if is_seed else key


def typed_key(key: Any, taker: str, others: str = "") -> Key[Array, ""]:
    if is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_array(key) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise BadTypeError(
            f"{taker} takes one JAX key{others}, not {describe(key)}.\n"
            "Pass jax.random.key(seed); for many keys, build under om.filter_vmap."
        )
    return key


def _for_each(fn: Callable[[Any], Any], keys: Key[Array, "*replicas"]) -> Any:
    for _ in range(keys.ndim):
        fn = jax.vmap(fn)
    return fn(keys)


@jax.jit
def seed_stream(key: Key[Array, "*replicas"]) -> Key[Array, "*replicas"]:
    return _for_each(lambda key: jax.random.fold_in(key, _SALT), key)


@jax.jit
def advance(
    key: Key[Array, "*replicas"],
) -> tuple[Key[Array, "*replicas"], Key[Array, "*replicas"]]:
    """A stream's next state, and the key that it hands out."""
    return _for_each(lambda key: tuple(jax.random.split(key)), key)


@jax.jit
def fork(key: Key[Array, "*replicas"], lane: Any = None) -> tuple[Any, Any]:
    """A stream's next state, and the state of a new stream seeded by one draw from it.

    With a `lane`, the new stream is that of `Rng(jax.random.fold_in(rng(), lane))`.
    """
    following, seed = advance(key)
    if lane is not None:
        seed = _for_each(lambda key: jax.random.fold_in(key, lane), seed)
    return following, seed_stream(seed)
