"""Making a typed random key from its data, as quickly as JAX does for a program's outputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp


def is_key_type(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jax.dtypes.prng_key)


@functools.cache
def _key_class() -> Any:
    with jax.core.eval_context():
        return type(jax.random.key(0))


def key_maker(aval: Any) -> Callable[[Any], Any]:
    """Like `jax.random.wrap_key_data` for keys of this type, but in a tenth of the time."""
    cls, generator = _key_class(), aval.dtype._impl

    def make(data: Any) -> Any:
        if isinstance(data, jax.core.Tracer):
            return jax.random.wrap_key_data(data, impl=generator)
        return cls(generator, data)

    return make
