"""`om.filter_jit` on a mesh: `in_shardings`, `out_shardings` and what the cache must notice."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import objmod as om
from objmod import nn
from tests.models import Box, Gain, Pair, Total, assert_close, assert_same, key, refused
from tests.sharding.meshes import assert_all_placed, assert_placed, make_mesh

X = np.arange(8, dtype=np.float32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    with jax.set_mesh(mesh := make_mesh(request.param, x=4, y=2)):
        yield mesh


@pytest.mark.parametrize("donate", [False, True])
def test_in_shardings_by_filter_hold_for_what_is_written(mesh, donate):
    rules = {om.Buffer: P("x"), ...: P()}
    model = om.shard(Pair(Gain(2), Total(X)), mesh, rules)

    @om.filter_jit(in_shardings=(rules, P("x")), out_shardings=P("y"), donate=donate)
    def run(model, x):
        return model.right(model.left(x))

    for calls in (1, 2, 3):
        y = run(model, jax.device_put(X, P("x")))
        assert_close(y, X + 2 * calls * X)
        assert_placed(y, mesh, P("y"))
        assert_all_placed(model, mesh, {"right.total": P("x")})


def test_in_shardings_place_arrays_that_have_no_place_yet():
    mesh = make_mesh(AxisType.Auto, x=8)
    model, sharding = Total(X), NamedSharding(mesh, P("x"))
    run = om.filter_jit(lambda name, m, x: m(x), in_shardings=(None, sharding, sharding))
    assert_placed(run("static", model, X), mesh, P("x"))
    assert_placed(model.total, mesh, P("x"))
    assert run.lower("static", model, X).compile().input_shardings[0] == (sharding, sharding)


def test_in_shardings_decide_the_types_on_explicit_axes():
    mesh, seen = make_mesh(AxisType.Explicit, x=8), []

    def body(model, x):
        seen.extend(jax.typeof(array).sharding.spec for array in (model.w, x))
        return model(x)

    model = Gain(X)
    with jax.set_mesh(mesh):
        y = om.filter_jit(body, in_shardings=P("x"))(model, X)
        expected = jax.jit(body, in_shardings=P("x"))(model, X)
    assert seen[:2] == seen[2:]
    assert y.sharding == expected.sharding


def test_an_array_in_another_place_than_in_shardings_says_raises(mesh):
    model = om.shard(Total(X), mesh, {...: P("y")})
    with refused(ValueError, "does not match the sharding", keeps=model):
        om.filter_jit(lambda model: model(1), in_shardings=P("x"))(model)


@pytest.mark.full_run(but="explicit")
def test_out_shardings_by_filter_place_a_new_module(mesh):
    def build(key):
        return Pair(nn.Linear(8, 8, key=key), om.Rng(key)), jnp.ones(8)

    shardings = {"*.weight": P("x", "y"), ...: P()}, NamedSharding(mesh, P("y"))
    model, ones = om.filter_jit(build, out_shardings=shardings)(key())
    assert_all_placed(model, mesh, {"left.weight": P("x", "y")})
    assert_placed(ones, mesh, P("y"))
    assert_same(model, build(key())[0])


def test_out_shardings_leave_what_is_written_alone(mesh):
    model = om.shard(Total(X), mesh, {...: P("x")})
    assert_placed(om.filter_jit(lambda: model(1), out_shardings=P())(), mesh, P())
    assert_placed(model.total, mesh, P("x"))


def test_out_shardings_for_a_module_that_is_passed_through(mesh):
    model = om.shard(Box(X), mesh, {...: P()})
    run = om.filter_jit(lambda model: model, out_shardings=P("x"))
    for _ in range(2):
        assert run(model) is model
        assert_placed(model.value, mesh, P("x"))
    assert_close(model.value, X)


def test_a_warm_function_follows_a_model_to_its_new_place(mesh):
    model = Total(X)
    run = om.filter_jit(lambda: model(1))
    for spec in (P("x"), P("y"), P("x")):
        om.shard(model, mesh, {...: spec})
        run(), run()
        assert_placed(model.total, mesh, spec)
    assert_close(model.total, X + 6)


def test_a_warm_function_follows_a_model_to_another_mesh():
    model = Total(X)
    run = om.filter_jit(lambda model: model(1))
    for axis_type, size in [(AxisType.Explicit, 8), (AxisType.Explicit, 2), (AxisType.Auto, 4)]:
        with jax.set_mesh(mesh := make_mesh(axis_type, x=size)):
            om.shard(model, mesh, {...: P("x")})
            run(model), run(model)
        assert_placed(model.total, mesh, P("x"))
    assert_close(model.total, X + 6)


@pytest.mark.parametrize(
    "rules",
    [{"*weight": P("x"), ...: P()}, {om.OptState: P("x"), ...: P()}],
    ids=["weights", "optimizer state"],
)
@pytest.mark.full_run(but="explicit-optimizer state")
def test_training_leaves_every_array_where_the_rules_put_it(mesh, rules):
    model = nn.Linear(8, 8, key=key())
    run = om.shard((model, om.Optimizer(model, optax.adam(0.1))), mesh, rules)
    specs = {path: array.sharding.spec for path, array in om.state(run).items()}

    # On Auto axes it is the compiler that places what is written, unless it is told.
    pinned = *jax.tree.map(lambda array: array.sharding, run), None

    @om.filter_jit(in_shardings=None if mesh.explicit_axes else pinned)
    def step(model, optimizer, x):
        optimizer.update(model, om.filter_grad(lambda model: jnp.sum(model(x) ** 2))(model))

    step(*run, jax.device_put(np.eye(8, dtype=np.float32), P("x")))
    assert_all_placed(run, mesh, specs)


@pytest.mark.parametrize(
    ("shardings", "phrase"),
    [((P(), P()), "in_shardings"), (({om.Param: P()},), "No filter matches total")],
)
def test_bad_in_shardings(mesh, shardings, phrase):
    model = Total()
    with refused(om.StructureError, phrase, keeps=model):
        om.filter_jit(lambda model: model(1), in_shardings=shardings)(model)
