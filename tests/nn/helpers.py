import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from tests.models import plain

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def random_init(key, shape, dtype):
    """An initializer that compiles nothing, and differs from shape to shape."""
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / 2, dtype)


RANDOM = {"weight_init": random_init, "bias_init": random_init, "key": KEY}


def assert_close(actual, expected, tolerance=1e-5):
    """Compare pytrees. NaN is close to nothing, and shapes do not broadcast."""

    def compare(a, b):
        a, b = plain(a), plain(b)
        allowed = 0 if np.issubdtype(a.dtype, np.integer) else tolerance
        a, b = (x.astype(complex if np.iscomplexobj(x) else float) for x in (a, b))
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, allowed, allowed, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def twin(module):
    """Like `om.clone`, but it compiles no copies."""
    return om.merge(*om.split(module))
