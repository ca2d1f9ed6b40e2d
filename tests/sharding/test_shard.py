"""`om.shard` and `om.init_sharded`."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import objmod as om
from objmod import nn
from tests.models import Box, Gain, Pair, assert_same, bits, key, refused
from tests.sharding.meshes import assert_all_placed, assert_placed, both_axis_types, make_mesh

RULES = {"*weight": P("x", "y"), om.Param: P("y"), ...: P()}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param, x=4, y=2)


@pytest.fixture
def auto():
    return make_mesh(AxisType.Auto, x=4, y=2)


def linear(seed=0):
    return nn.Linear(8, 8, key=key(seed))


def net(key):
    return Pair(nn.Linear(8, 8, key=key), nn.Dropout(0.5, key=key))


NET_SPECS = {"left.weight": P("x", "y"), "left.bias": P("y")}


def test_shard_places_by_the_first_rule_and_keeps_values(mesh):
    model = net(key())
    layer = model.left
    assert om.shard(model, mesh, RULES) is model
    assert model.left is layer
    assert_all_placed(model, mesh, NET_SPECS)
    assert layer.weight.addressable_shards[0].data.shape == (2, 4)
    assert_same(model, net(key()))


def test_scalars_are_replicated_whatever_the_rule(mesh):
    model = om.shard(Pair(Gain(), net(key())), mesh, {...: P("x")})
    assert_all_placed(model, mesh, {"right.left.weight": P("x"), "right.left.bias": P("x")})


def test_a_tie_is_kept_and_matches_by_any_path(auto):
    shared = linear()
    model = om.shard(Pair(shared, shared), auto, {"right.weight": P("x"), ...: P()})
    assert model.left is model.right
    assert_all_placed(model, auto, {"left.weight": P("x")})


def test_a_model_moves_from_one_mesh_to_another(mesh):
    model = om.shard(net(key()), make_mesh(AxisType.Explicit, z=2), {...: P("z")})
    assert_all_placed(om.shard(model, mesh, RULES), mesh, NET_SPECS)
    assert_same(model, net(key()))


def test_arrays_beside_the_modules_are_placed_too(auto):
    tree = {"model": linear(), "extra": [np.arange(8.0, dtype=np.float32)]}
    extra = tree["extra"]
    om.shard(tree, auto, {...: P("x")})
    assert tree["extra"] is extra
    assert_placed(extra[0], auto, P("x"))


def test_one_array_in_two_fields_survives_donation(auto):
    zeros = jnp.zeros(8)
    model = om.shard(Pair(zeros, zeros), auto, {...: P()})

    @om.filter_jit(donate=True)
    def bump(model):
        model.left += 1

    bump(model)
    assert (model.left.sum(), model.right.sum()) == (8, 0)


def test_an_abstract_model_is_given_shardings(mesh):
    model = om.shard(om.filter_eval_shape(net, key()), mesh, RULES)
    assert isinstance(model.left.weight, jax.ShapeDtypeStruct)
    assert_all_placed(model, mesh, NET_SPECS)


def test_every_misfit_is_listed_and_nothing_moves(auto):
    model = Box({name: jnp.zeros(6) for name in ["fine", "uneven", "unknown", "twice", "long"]})
    rules = {
        "*uneven": P("x"),
        "*unknown": P("z"),
        "*twice": P(("y", "y")),
        "*long": P("y", None),
        ...: P("y"),
    }
    phrases = ["value.uneven", "6 evenly by 4", "value.unknown", "'z'", "twice", "too many"]
    with refused(om.StructureError, *phrases, keeps=model):
        om.shard(model, auto, rules)


@pytest.mark.parametrize(
    ("rules", "phrase"),
    [
        ({"weight": P("x")}, "No filter matches bias"),
        (P("x"), "dict from filter to PartitionSpec"),
        ({...: "x"}, "found 'x'"),
        ({3: P()}, "not a filter"),
    ],
)
def test_bad_rules(auto, rules, phrase):
    model = linear()
    with refused(om.StructureError, phrase, keeps=model):
        om.shard(model, auto, rules)
    with refused(om.StructureError, phrase):
        om.init_sharded(linear, auto, rules)


def test_bad_arguments(auto):
    model = linear()
    with refused(TypeError, "Mesh second", keeps=model):
        om.shard(model, RULES, auto)
    with refused(TypeError, "om.init_sharded"):
        om.shard(linear, auto, RULES)
    with refused(TypeError, "om.shard for a model that exists", keeps=model):
        om.init_sharded(model, auto, RULES)
    with refused(ValueError, "in place", "at 1", keeps=model):
        om.shard((model, jnp.zeros(8)), auto, RULES)
    with refused(ValueError, "inside a transform", keeps=model):
        om.filter_jit(lambda: om.shard(model, auto, RULES))()
    with refused(ValueError, "inside a transform"):
        om.filter_jit(lambda: om.init_sharded(linear, auto, RULES))()


def specs_of(optimizer, mesh, **by_ending):
    """Check the optimizer's arrays by how their paths end. Any others must be replicated."""
    paths = om.state(optimizer)
    specs = {p: spec for end, spec in by_ending.items() for p in paths if p.endswith(end)}
    assert len(specs) >= len(by_ending)
    assert_all_placed(optimizer, mesh, specs)


def test_an_optimizer_made_after_sharding_follows_the_parameters(mesh):
    model = om.shard(linear(), mesh, RULES)
    optimizer = om.Optimizer(model, optax.adam(0.1))
    for moment in ("mu", "nu"):
        assert_placed(optimizer.state[f"0.{moment}.weight"], mesh, P("x", "y"))
        assert_placed(optimizer.state[f"0.{moment}.bias"], mesh, P("y"))


@pytest.mark.parametrize("filter", [om.Param, nn.Linear, "0.left.*"])
def test_optimizer_state_follows_rules_that_name_only_the_model(auto, filter):
    model = net(key())
    optimizer = om.Optimizer(model, optax.adam(0.1))
    om.shard((model, optimizer), auto, {filter: P("x"), om.RngState: P()})
    specs_of(optimizer, auto, weight=P("x"), bias=P("x"))


def test_a_rule_for_the_optimizer_alone_wins(auto):
    model = linear()
    optimizer = om.Optimizer(model, optax.adam(0.1))
    om.shard((model, optimizer), auto, {om.OptState: P("x"), ...: P()})
    assert_all_placed(model, auto, {})
    specs_of(optimizer, auto, weight=P("x"), bias=P("x"))


def test_each_optimizer_follows_its_own_model(auto):
    class Trainer(om.Module):
        target: nn.Linear = om.buffer()
        first: nn.Linear
        second: nn.Linear
        optimizers: list

    first, second = linear(), linear()
    optimizers = [om.Optimizer(model, optax.adam(0.1)) for model in (first, second)]
    rules = {"first.*": P("x"), "second.*": P("y"), ...: P()}
    om.shard(Trainer(linear(), first, second, optimizers), auto, rules)
    specs_of(optimizers[0], auto, weight=P("x"), bias=P("x"))
    specs_of(optimizers[1], auto, weight=P("y"), bias=P("y"))


@pytest.mark.full_run
def test_optimizer_state_of_other_shapes(auto):
    model = nn.Linear(8, 16, use_bias=False, key=key())
    lbfgs = om.Optimizer(model, optax.scale_by_lbfgs(3))
    adafactor = om.Optimizer(model, optax.scale_by_factored_rms(min_dim_size_to_factor=2))
    om.shard((model, lbfgs, adafactor), auto, {...: P("x", "y")})
    assert_placed(lbfgs.state["params.weight"], auto, P("x", "y"))
    assert_placed(lbfgs.state["diff_params_memory.weight"], auto, P(None, "x", "y"))
    assert_placed(lbfgs.state["weights_memory"], auto, P())
    assert_all_placed(adafactor, auto, {})


def test_an_optimizer_without_its_model(auto):
    optimizer = om.Optimizer(linear(), optax.adam(0.1))
    with refused(ValueError, "Param", "(model, optimizer)", keeps=optimizer):
        om.shard(optimizer, auto, RULES)
    om.shard(optimizer, auto, {"*.weight": P("x"), ...: P()})
    specs_of(optimizer, auto, weight=P("x"))


@pytest.mark.parametrize("is_set", [False, True], ids=["no mesh set", "mesh set"])
@pytest.mark.full_run(but="explicit-mesh set")
def test_init_sharded_equals_building_and_then_sharding(mesh, is_set):
    traces = []
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        captured = key()
        model = om.init_sharded(lambda: traces.append(1) or net(captured), mesh, RULES)
    assert traces == [1]
    assert_all_placed(model, mesh, NET_SPECS)
    assert_same(model, net(key()))


@both_axis_types
@pytest.mark.full_run
def test_no_device_holds_a_whole_array_during_init(axis_type, monkeypatch):
    compiled, jit = [], jax.jit

    def recording_jit(fn, **options):
        def call(*args):
            compiled.append(jit(fn, **options).lower(*args).compile())
            return compiled[-1](*args)

        return call if "out_shardings" in options else jit(fn, **options)

    def build():
        keys = jax.random.split(captured)
        stack = om.filter_vmap(lambda key: nn.Linear(128, 128, key=key))(keys)
        model = Pair(nn.Linear(256, 128, key=captured), stack)
        return model, om.Optimizer(model, optax.adam(0.1))

    monkeypatch.setattr(jax, "jit", recording_jit)
    mesh = make_mesh(axis_type, x=8)
    with jax.set_mesh(mesh):
        captured = key()
        rules = {"*.left.weight": P("x"), "*.right.weight": P(None, "x"), ...: P()}
        _, optimizer = om.init_sharded(build, mesh, rules)
    assert_placed(optimizer.state["0.nu.right.weight"], mesh, P(None, "x"))
    # The compiled text is the program of one device.
    (program,) = compiled
    shapes = re.findall(r"\b[a-z]\d+\[([\d,]+)\]", program.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == 256 * 128 // 8


@pytest.mark.full_run
def test_init_sharded_takes_any_transform_in_build(mesh):
    def build():
        rng = om.Rng(captured)
        _, rows = om.filter_scan(
            lambda _, __: (None, jax.random.uniform(rng(), (8,))), None, length=8
        )
        rows = om.filter_cond(rows[0, 0] > 2, jnp.negative, jax.nn.relu, rows)
        rows = om.filter_while_loop(lambda x: x.sum() < 100, lambda x: 2 * x, rows)
        return Box(om.filter_shard_map(jnp.sin, in_specs=P(), out_specs=P())(rows))

    with jax.set_mesh(mesh):
        captured = key()
        model = om.init_sharded(build, mesh, {...: P("x")})
        assert_same(model, om.filter_jit(build)())
    assert_placed(model.value, mesh, P("x"))


@pytest.mark.full_run
def test_init_sharded_advances_a_captured_stream(mesh):
    with jax.set_mesh(mesh):
        rng = om.Rng(key())
        model = om.init_sharded(lambda: net(rng()), mesh, RULES)
        following = rng()
    eager = om.Rng(key())
    assert_same(model, net(eager()))
    assert bits(following) == bits(eager())


@pytest.mark.full_run(but="explicit")
def test_init_sharded_places_modules_that_existed_before(mesh):
    body, lazy = linear(), nn.LazyLinear(8, key=key())

    def build():
        return om.materialize(nn.Sequential(body, lazy), jnp.ones(8))

    model = om.init_sharded(build, mesh, RULES)
    assert model.layers == [body, lazy]
    for layer in (body, lazy.layer):
        assert_all_placed(layer, mesh, {"weight": P("x", "y"), "bias": P("y")})
        assert_same(layer, linear())


def test_init_sharded_returns_bare_arrays_too(mesh):
    first, second = om.init_sharded(lambda: (jnp.ones(8), Box(jnp.ones(8))), mesh, {...: P("x")})
    assert_placed(first, mesh, P("x"))
    assert_placed(second.value, mesh, P("x"))
