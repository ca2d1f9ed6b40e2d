import jax
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Noisy, assert_close, assert_same, plain
from tests.sharding.meshes import assert_placed, both_axis_types, make_mesh


@both_axis_types
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["members", "features"])
@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit], ids=["eager", "jit"])
@pytest.mark.full_run
def test_a_sharded_population_stays_in_its_place(axis_type, spec, transform):
    def exploit(population, index):
        best = om.take(population, 3)
        om.blend(best, om.take(population, index[0]), 0.5)
        om.put(population, index, best)
        om.put(population, 2, om.take(om.take(population, index), 0))

    mesh = make_mesh(axis_type, x=2)
    expected = om.stack(Noisy(np.arange(2.0) + seed, seed=seed) for seed in range(4))
    population = om.shard(om.clone(expected), mesh, {"w": spec, ...: jax.P(*spec[:1])})
    exploit(expected, np.array([0, 1]))
    with jax.set_mesh(mesh):
        transform(exploit)(population, np.array([0, 1]))
    assert_same(population, expected)
    assert_placed(population.w, mesh, spec)


@both_axis_types
@pytest.mark.full_run
def test_a_loop_over_a_sharded_stack(axis_type):
    def loop(blocks, x):
        for block in blocks:
            x = om.filter_checkpoint(block)(x)
        return x

    mesh, blocks = make_mesh(axis_type, x=2), [Noisy([1, 2], seed=seed) for seed in range(2)]
    sharded = om.shard(nn.Stack.of(blocks), mesh, {"*.w": jax.P(None, "x"), ...: jax.P()})
    for run in loop, om.filter_jit(loop):
        with jax.set_mesh(mesh):
            y = run(sharded, np.ones(2, np.float32))
        assert_close(plain(y), loop(blocks, 1.0))
    assert_same(sharded.blocks, om.stack(blocks))
