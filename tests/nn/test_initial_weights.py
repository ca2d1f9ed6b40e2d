"""A key gives the weights that JAX's own initializer gives, bit for bit."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from objmod import nn
from tests.nn.helpers import KEY


def assert_identical(actual, expected):
    assert jax.typeof(actual) == jax.typeof(expected)
    assert (actual.committed, actual.sharding) == (expected.committed, expected.sharding)
    assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()


def check(layer, key=KEY):
    weight_key, bias_key = jax.random.split(key)
    weight, bias = layer.weight, layer.bias
    lecun_normal = jax.nn.initializers.lecun_normal()
    assert_identical(weight, lecun_normal(weight_key, weight.shape, weight.dtype))
    assert_identical(bias, jax.nn.initializers.zeros(bias_key, bias.shape, bias.dtype))


@pytest.mark.full_run(but="7-13")
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 13), (128, 128), (331, 409)])
def test_linear(inputs, outputs):
    check(nn.Linear(inputs, outputs, key=KEY))


@pytest.mark.full_run
def test_a_convolution_and_an_embedding():
    check(nn.Conv2d(3, 5, (7, 3), key=KEY))
    expected = jax.nn.initializers.lecun_normal(-1, -2)(KEY, (7, 13), jnp.float32)
    assert_identical(nn.Embedding(7, 13, key=KEY).weight, expected)


CIRCUMSTANCES = {
    "bfloat16": {"dtype": jnp.bfloat16},
    "float64": {"dtype": jnp.float64, "context": jax.enable_x64},
    "complex": {"dtype": jnp.complex64},
    "a legacy key": {"key": lambda: jax.random.PRNGKey(3)},
    "another generator": {"key": lambda: jax.random.key(3, impl="rbg")},
    "the older threefry": {"context": lambda: jax.threefry_partitionable(False)},
    "a key on a device": {"key": lambda: jax.device_put(KEY, jax.devices()[1])},
    "a default device": {"context": lambda: jax.default_device(jax.devices()[1])},
}


@pytest.mark.full_run
@pytest.mark.parametrize("name", CIRCUMSTANCES)
def test_other_circumstances(name):
    given = {"dtype": jnp.float32, "key": lambda: KEY, "context": contextlib.nullcontext}
    dtype, key, context = (given | CIRCUMSTANCES[name]).values()
    with context():
        check(nn.Linear(7, 13, dtype=dtype, key=key()), key())


def test_a_new_shape_compiles_nothing(caplog):
    nn.Linear(7, 13, key=KEY)
    with jax.log_compiles():
        nn.Linear(17, 19, key=KEY)
        assert "Compiling" not in caplog.text
        jnp.zeros((17, 19, 23))
        assert "Compiling" in caplog.text
