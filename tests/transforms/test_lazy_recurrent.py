"""The recurrent model of the examples: lazy layers in a scan in a scan, under vmap over keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from examples.lazy_recurrent import FirstUseLinear, Reader, on_first_use
from objmod import nn
from tests.models import assert_close, assert_same, key, keys, plain

SIZE, CLASSES, REPLICAS = 16, 3, 3
IMAGE = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)


def build(key):
    return om.materialize(Reader(SIZE, CLASSES, key=key), IMAGE)


def read_with_python_loops(model, image):
    h = jnp.zeros(SIZE)
    for row in image:
        summary = jnp.zeros(SIZE)
        for patch in row:
            summary = model.patch_cell(summary, patch)
        h = model.row_cell(h, summary)
    return model.head(h)


def replica(models, index):
    return jax.tree.map(lambda array: array[index], models)


@pytest.fixture(scope="module")
def ensemble():
    return om.filter_vmap(build)(keys(REPLICAS))


def test_the_dry_run_finds_each_size(ensemble):
    assert {path: weight.shape for path, weight in om.state(ensemble, "*.weight").items()} == {
        "patch_cell.linear.layer.weight": (REPLICAS, SIZE + 4, SIZE),
        "row_cell.linear.layer.weight": (REPLICAS, SIZE + SIZE, SIZE),
        "head.layer.weight": (REPLICAS, SIZE, CLASSES),
    }


@pytest.mark.full_run
def test_the_dry_run_builds_from_the_layers_own_key_and_draws_no_mask():
    model = Reader(SIZE, CLASSES, key=key())
    cell = model.patch_cell
    linear, dropout = nn.Linear(SIZE + 4, SIZE, key=cell.linear.key), om.clone(cell.dropout)
    om.materialize(model, IMAGE)
    assert_same((cell.linear.layer, cell.dropout), (linear, dropout))


@pytest.mark.full_run
def test_a_replica_equals_the_model_built_alone_and_run_by_python_loops(ensemble):
    models = om.clone(ensemble)
    logits = om.filter_vmap(lambda model: model(IMAGE))(models)
    for index, one_key in enumerate(keys(REPLICAS)):
        alone = build(one_key)
        assert_same(replica(ensemble, index), alone)
        assert_close(logits[index], read_with_python_loops(alone, IMAGE))
        assert_same(replica(models, index), alone)


@pytest.mark.full_run
def test_first_use_gives_the_dry_runs_weights_and_the_state_of_python_loops(ensemble):
    models = om.filter_vmap(lambda key: on_first_use(SIZE, CLASSES, IMAGE, key))(keys(REPLICAS))
    assert_same(om.state(models, om.Param), om.state(ensemble, om.Param))
    alone = Reader(SIZE, CLASSES, FirstUseLinear, key=keys(REPLICAS)[1])
    read_with_python_loops(alone, IMAGE)
    assert_same(replica(models, 1), alone)


def test_dropout_in_nested_scans_equals_the_python_loops_call_after_call(ensemble):
    scanned, looped = replica(ensemble, 0), replica(ensemble, 0)
    first, second = scanned(IMAGE), scanned(IMAGE)
    assert not np.allclose(first, second)
    assert_close(first, read_with_python_loops(looped, IMAGE))
    assert_close(second, read_with_python_loops(looped, IMAGE))
    assert_same(scanned, looped)


def test_keys_drawn_by_closure_in_nested_scans_equal_the_python_loops():
    rng, twin = om.Rng(key()), om.Rng(key())

    def draw_row(_, __):
        return None, om.filter_scan(lambda _, __: (None, rng()), None, length=2)[1]

    _, drawn = om.filter_scan(draw_row, None, length=3)
    expected = [[plain(twin()) for _ in range(2)] for _ in range(3)]
    np.testing.assert_array_equal(plain(drawn), expected)
    assert_same(rng, twin)
