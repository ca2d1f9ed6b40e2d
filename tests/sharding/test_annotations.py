"""`om.annotate`, logical axes, and rules that match nothing."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import objmod as om
from objmod import nn
from tests.models import Box, Pair, assert_same, key, keys, refused
from tests.sharding.meshes import assert_all_placed, assert_placed, both_axis_types, make_mesh


class Dense(om.Module):
    weight: jax.Array
    bias: jax.Array
    gain: jax.Array

    def __init__(self, key=None):
        self.weight, self.bias, self.gain = jnp.ones((4, 8)), jnp.zeros(8), jnp.ones(())
        om.annotate(self, {("weight", "gain"): P("in", "out")})

    def __call__(self, x):
        return x


AXES = {"in": "x", "out": "y"}


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Auto, x=2, y=2)


def test_mesh_axes_need_no_rules_and_nothing_moves_before(mesh):
    model = Pair(jnp.ones(2), [jnp.ones(2)])
    assert om.annotate(model, {"right.0": P("x")}) is model
    assert len(model.right[0].devices()) == 1
    assert_all_placed(om.shard(model, mesh), mesh, {"right.0": P("x")})
    assert_all_placed(om.shard(Box(jnp.ones(2)), mesh), mesh, {})


@pytest.mark.parametrize(
    ("axes", "spec"),
    [
        (AXES, P("x", "y")),
        ({"out": "x"}, P(None, "x")),
        ({"in": None, "out": ("x", "y")}, P(None, ("x", "y"))),
        ({}, P()),
    ],
)
def test_axes_turn_logical_names_into_mesh_axes(mesh, axes, spec):
    assert_all_placed(om.shard(Dense(), mesh, axes=axes), mesh, {"weight": spec})


def test_rules_win_and_may_use_logical_names_too(mesh):
    model = om.shard(Pair(Dense(), Dense()), mesh, {"left.*": P(("in", "y"))}, axes=AXES)
    both = P(("x", "y"))
    specs = {"left.weight": both, "left.bias": both, "right.weight": P("x", "y")}
    assert_all_placed(model, mesh, specs)


def test_the_first_rule_and_the_latest_annotation_win(mesh):
    model = om.annotate(Dense(), {"bias": P("x")})
    om.annotate(model, {"weight": P("y"), "w*": P("x")})
    assert_all_placed(om.shard(model, mesh), mesh, {"weight": P("y"), "bias": P("x")})


def assigned(model):
    model.weight = jnp.zeros((4, 8))
    return model


def annotated_under_jit(_):
    model = Dense()
    om.annotate(model, {"weight": P()})
    om.filter_jit(lambda: om.annotate(model, {"weight": P("in", "out")}))()
    return model


ROUTES = {
    "assigned": assigned,
    "annotated under jit": annotated_under_jit,
    "clone": om.clone,
    "merge": lambda model: om.merge(*om.split(model)),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "frozen": om.freeze,
    "unfrozen": lambda model: om.unfreeze(om.freeze(model)),
    "tree map": lambda model: jax.tree.map(jnp.negative, model),
    "plain jit": jax.jit(lambda model: model),
    "jit": om.filter_jit(om.clone),
    "abstract": lambda _: om.filter_eval_shape(Dense),
    "gradient": om.filter_grad(lambda model: model.gain),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_annotation_sticks_to_its_slot(mesh, route):
    model = om.shard(ROUTES[route](Dense()), mesh, axes=AXES)
    assert_placed(model.weight, mesh, P("x", "y"))


@pytest.mark.full_run
def test_stacking_adds_leading_axes_and_indexing_takes_them_away(mesh):
    stack = nn.Stack(Dense, 2, key=key())
    ensemble = om.filter_vmap(lambda key: nn.Stack(Dense, 2, key=key))(keys(2))
    om.annotate(stack, {"blocks.bias": P(None, "x")})
    specs = {
        "0.blocks.weight": P(None, "x", "y"),
        "0.blocks.bias": P(None, "x"),
        "1.blocks.weight": P(None, None, "x", "y"),
        "2.weight": P("x", "y"),
        "2.bias": P("x"),
    }
    assert_all_placed(om.shard([stack, ensemble, stack[0]], mesh, axes=AXES), mesh, specs)


@both_axis_types
def test_an_optimizer_and_an_average_follow_the_annotations(axis_type):
    def build():
        model = om.freeze(Pair(Dense(), Dense()), "right.*")
        optimizer = om.Optimizer(model, optax.trace(0.5))
        optimizer.add(om.unfreeze(model), om.Param)
        return om.MovingAverage(model), model, optimizer

    mesh = make_mesh(axis_type, x=2, y=2)
    run = om.init_sharded(build, mesh, axes=AXES)
    weights = [path for path in om.state(run) if path.endswith("weight")]
    assert len(weights) == 6
    assert_all_placed(run, mesh, dict.fromkeys(weights, P("x", "y")))
    assert_same(run, build())
    with refused(ValueError, "without the model", keeps=run):
        om.shard(run[2], mesh, axes=AXES)


def test_a_tied_array_has_one_annotation(mesh):
    tied = om.Shared(jnp.ones(2))
    model = om.annotate(Pair(tied, tied), {"right.value": P("x")})
    assert_all_placed(om.shard(model, mesh), mesh, {"left.value": P("x")})


@pytest.mark.parametrize(
    "call",
    [
        lambda mesh, rules: om.shard(Dense(), mesh, rules, axes={}),
        lambda mesh, rules: om.init_sharded(Dense, mesh, rules, axes={}),
        lambda mesh, rules: om.annotate(Dense(), rules),
    ],
    ids=["shard", "init_sharded", "annotate"],
)
def test_a_rule_that_matches_nothing_warns_once(mesh, call):
    with pytest.warns(UserWarning, match=r"(?s)'\*.wieght' matches nothing.*weight") as caught:
        call(mesh, {"*.wieght": P("x"), "bias": P(), "b*": P("x"), ...: P()})
    assert [warning.filename for warning in caught] == [__file__]


def test_a_logical_name_that_nothing_uses_warns_before_anything_moves(mesh):
    model = Dense()
    with (
        warnings.catch_warnings(action="error"),
        refused(UserWarning, "'ot'", "'out'", keeps=model),
    ):
        om.shard(model, mesh, axes={"ot": "x"})


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({}, ["weight", "'in'", "axes="]),
        ({"axes": {"in": "z"}}, ["'z'", "('x', 'y')"]),
        ({"axes": {"in": "x", "out": "x"}}, ["weight", "twice"]),
        ({"axes": ["x"]}, ["dict from logical name"]),
        ({"axes": AXES, "rules": {"bias": P("z")}}, ["bias", "'z'"]),
    ],
)
def test_bad_axes_change_nothing(mesh, options, phrases):
    model = Dense()
    with refused(om.StructureError, *phrases, keeps=model):
        om.shard(model, mesh, **options)


def test_bad_annotations_change_nothing():
    model = [Dense(), jnp.ones(2)]
    with refused(om.StructureError, "0.bias", "too long", "om.Shared", keeps=model):
        om.annotate(model, {...: P("x", "y")})
    with refused(TypeError, "dict from filter to PartitionSpec", keeps=model):
        om.annotate(model, {"0.bias": "x"})
