"""Layers pickled by commit 3fd6204, which lack the fields that were added later.

The file holds `new_layers()` and what two calls of each gave then. It was made on Python 3.11 and
JAX 0.10.2, with that commit checked out in RELEASED. Never make it again.

    PYTHONPATH=RELEASED:. python -P -m tests.nn.test_released
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin

FILE = Path(__file__).with_name("3fd6204.pickle")


def new_layers():
    def block(key):
        attention = nn.MultiheadAttention(4, 2, 0.25, **RANDOM | {"key": key})
        return nn.Sequential(nn.BatchNorm(4), nn.GroupNorm(2, 4, spatial_dims=1), attention)

    stack = nn.Stack(block, 2, checkpoint=True, key=KEY)
    stack.blocks[2].init_cache(6)
    return {"attention": nn.MultiheadAttention(4, 2, **RANDOM), "stack": stack}


@pytest.mark.full_run(but="attention")
@pytest.mark.parametrize("name", ["attention", "stack"])
def test_a_released_layer_runs_as_it_did_under_jit_and_scan(name):
    layer, expected, state = pickle.loads(FILE.read_bytes())[name]
    scanned, x = twin(layer), normal(3, 4)
    _, ys = om.filter_scan(lambda *_: (None, scanned(x)), None, length=2)
    assert_close((ys, om.state(scanned)), (expected, state), 1e-4)
    assert_close(jax.jit(lambda layer: (layer(x), layer))(layer)[0], expected[0], 1e-4)
    assert_close(om.filter_jit(layer)(x), expected[0], 1e-4)


def test_a_released_attention_takes_the_new_options():
    layer, x = pickle.loads(FILE.read_bytes())["attention"][0], normal(3, 4)
    assert layer.window is layer.implementation is None
    layer.window = 0
    assert_close(layer(x), layer.out_proj(layer.v_proj(x)))


def test_a_released_attention_has_the_structure_of_a_new_one():
    old = pickle.loads(FILE.read_bytes())["attention"][0]
    assert jax.tree.structure(old) == jax.tree.structure(nn.MultiheadAttention(4, 2, **RANDOM))


def test_a_subclass_keeps_its_own_meaning_of_window():
    class Local(nn.MultiheadAttention):
        window: int = 0

    x = normal(3, 4)
    assert_close(Local(4, 2, **RANDOM)(x), nn.MultiheadAttention(4, 2, **RANDOM)(x), 0)


if __name__ == "__main__":
    stored = {}
    for name, layer in new_layers().items():
        called = twin(layer)
        stored[name] = layer, np.stack([called(normal(3, 4)) for _ in range(2)]), om.state(called)
    FILE.write_bytes(pickle.dumps(stored, protocol=4))
