"""The other transforms and tools on sharded modules. The reference is the same call unsharded."""

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import objmod as om
from tests.models import Counter, Gain, Pair, Total, assert_close, assert_same, key
from tests.sharding.meshes import assert_placed, both_axis_types, make_mesh

X = np.arange(8, dtype=np.float32) / 8


def call(model, x):
    return model.left.right(model.left.left(x)) + jax.random.uniform(model.right())


def vmap_over_sharded_data(model, x):
    return om.filter_vmap(lambda x: x + jax.random.uniform(model.right()))(x)


def vmap_over_a_sharded_ensemble(model, x):
    return om.filter_vmap(lambda left, x: call(Pair(left, model.right), x))(model.left, x)


def scan(model, x):
    return om.filter_scan(lambda h, _: (call(model, h), h), x, length=2)


def while_loop(model, x):
    return om.filter_while_loop(lambda _: model.left.left.calls.sum() < 9, model.left.left, x)


def cond(model, x):
    return om.filter_cond(x.sum() > 0, lambda: call(model, x), lambda: x)


def checkpointed_gradient(model, x):
    return om.filter_grad(lambda model: om.filter_checkpoint(call)(model, x).sum())(model)


def jvp(model, x):
    return om.filter_jvp(lambda x: call(model, x), (x,), (x,))


def snapshot(model, x):
    return jax.jit(lambda gain, x: gain(x))(om.pure(Gain(model.left.left.w)), x)


def scanned_training(model, x):
    optimizer, average = om.Optimizer(model, optax.adam(0.1)), om.MovingAverage(model)

    def step(_, __):
        optimizer.update(model, om.filter_grad(lambda model: call(model, x).sum())(model))
        average.update(model)

    om.filter_fori_loop(0, 2, step, None)
    return om.state((optimizer, average))


def metric(model, x):
    mean = om.metrics.Mean()
    mean.update(call(model, x))
    return mean.compute()


@both_axis_types
@pytest.mark.parametrize(
    "program",
    [
        vmap_over_sharded_data,
        vmap_over_a_sharded_ensemble,
        scan,
        while_loop,
        cond,
        checkpointed_gradient,
        jvp,
        snapshot,
        scanned_training,
        metric,
    ],
)
@pytest.mark.full_run(but=("scan-explicit", "vmap_over_sharded_data-auto"))
def test_sharding_changes_no_result(program, axis_type):
    def build():
        return Pair(Pair(Counter(X + 1), Total(X)), om.Rng(key()))

    run, ours, theirs = om.filter_jit(program), build(), build()
    expected = run(theirs, X)
    with jax.set_mesh(mesh := make_mesh(axis_type, x=8)):
        actual = run(om.shard(ours, mesh, {...: P("x")}), jax.device_put(X, P("x")))
    assert_same((actual, ours), (expected, theirs))
    assert_placed(ours.left.left.w, mesh, P("x"))


def decay(model, x):
    return om.filter_odeint(lambda y, t: model(y), x, np.array([0.0, 1.0]))[1]


@pytest.mark.full_run
def test_a_solve_on_auto_axes():
    with jax.set_mesh(make_mesh(AxisType.Auto, x=8)):
        assert_close(om.filter_jit(decay)(Gain(-1), jax.device_put(X, P("x"))), X / np.e)


@pytest.mark.full_run
def test_a_solve_on_each_device():
    solve = om.filter_shard_map(decay, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=False)
    with jax.set_mesh(make_mesh(AxisType.Explicit, x=8)):
        assert_close(solve(Gain(-1), jax.device_put(X, P("x"))), X / np.e)


def test_a_snapshot_passes_through_auto_axes():
    apply = jax.sharding.auto_axes(lambda fn, x: fn(x), out_sharding=P("x"))
    with jax.set_mesh(make_mesh(AxisType.Explicit, x=8)):
        run, x = om.filter_jit(lambda model, x: apply(om.pure(model), x)), jax.device_put(X, P("x"))
        assert_close(run(Gain(2), x), 2 * X)
        with pytest.raises(om.MutationError):
            run(Counter(), x)


@both_axis_types
def test_copies_keep_the_sharding(axis_type):
    mesh = make_mesh(axis_type, x=8)
    model = om.shard(Gain(X), mesh, {...: P("x")})
    for copy in (om.clone(model), om.merge(*om.split(model))):
        assert_placed(copy.w, mesh, P("x"))
