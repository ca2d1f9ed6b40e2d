"""Toy modules and assertions that the tests share. Scalars keep compilation short."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om


def key(seed=0):
    return jax.random.key(seed)


def keys(count, seed=0):
    return jax.random.split(key(seed), count)


def f32(value):
    return jnp.asarray(np.asarray(value, np.float32))


class Box(om.Module):
    value: Any = None


class Pair(om.Module):
    left: Any = None
    right: Any = None


class Gain(om.Module):
    w: jax.Array

    def __init__(self, w=2.0):
        self.w = jnp.asarray(w, jnp.float32)

    def __call__(self, x):
        return self.w * x


class Counter(Gain):
    calls: jax.Array = om.buffer()

    def __init__(self, w=2.0):
        super().__init__(w)
        self.calls = jnp.zeros(self.w.shape, jnp.int32)

    def __call__(self, x):
        self.calls += 1
        return self.w * x


class Total(om.Module):
    total: jax.Array = om.buffer(default=0.0)

    def __call__(self, x):
        self.total += x
        return self.total


class Noisy(Gain):
    rng: om.Rng

    def __init__(self, w=2.0, *, seed=0):
        super().__init__(w)
        self.rng = om.Rng(key(seed))

    def __call__(self, x):
        return self.w * x + jax.random.uniform(self.rng())


class Cell(om.Module):
    """A parameter in a child, a counter, a buffer that depends on the input, and a stream."""

    gain: Gain
    rng: om.Rng
    calls: jax.Array = om.buffer(default=0)
    last: jax.Array = om.buffer(default=0.0)

    def __init__(self, w=0.5, *, key):
        self.gain = Gain(w)
        self.rng = om.Rng(key)

    def __call__(self, x):
        self.calls += 1
        self.last = self.gain(x) + self.last / 2 + jax.random.uniform(self.rng())
        return self.last


def plain(array):
    """An array or a key as NumPy."""
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def bits(one_key):
    return tuple(plain(one_key).tolist())


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (np.asarray(plain(x), np.float64) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_same(actual, expected):
    """The same structure and dtypes, equal integers and keys, and close floats."""
    (graph, state), (wanted_graph, wanted) = om.split(actual), om.split(expected)
    assert list(state) == list(wanted)
    assert graph == wanted_graph
    for path, array in state.items():
        assert array.dtype == wanted[path].dtype, path
        if jnp.issubdtype(array.dtype, jnp.floating):
            assert_close(array, wanted[path])
        else:
            np.testing.assert_array_equal(plain(array), plain(wanted[path]), path, strict=True)


@contextlib.contextmanager
def unchanged(obj):
    """Afterwards `obj` must hold the very same modules and arrays."""
    (graph, state), modules = om.split(obj), om.modules(obj)
    yield
    graph_after, state_after = om.split(obj)
    assert graph_after == graph
    assert om.modules(obj) == modules
    assert [path for path in state if state_after[path] is not state[path]] == []


@contextlib.contextmanager
def refused(error, *phrases, keeps=None):
    """The block must raise a short `error` with all the `phrases`, and not change `keeps`."""
    with unchanged(keeps), pytest.raises(error) as caught:
        yield
    message = str(caught.value)
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    assert len(message.splitlines()) <= 6, message
