from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from objmod import nn

KEY = jax.random.key(0)
X = jnp.array([1.0, -2.0, 0.5])


class Gain(om.Module):
    """It writes nothing, so plain JAX can run it."""

    weight: jax.Array = om.field(kind=om.Param)

    def __call__(self, x):
        om.record(self, "input", x)
        return self.weight * x


class Scale(Gain):
    calls: jax.Array = om.buffer(default=0)

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x)


class Runner(om.Module):
    layer: Any
    run: Callable = om.field(opaque=True)

    def __call__(self, *args):
        return self.run(self.layer, *args)


def stack_of(weights, **options):
    stack = nn.Stack(lambda key: Scale(1.0), len(weights), key=KEY, **options)
    stack.blocks.weight = jnp.array(weights)
    return stack


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
