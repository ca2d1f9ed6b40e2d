"""`om.filter_shard_map`. The references are NumPy, one device and `om.filter_vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Counter,
    Gain,
    Pair,
    Total,
    assert_close,
    assert_same,
    bits,
    f32,
    key,
    keys,
    plain,
    refused,
)
from tests.sharding.meshes import assert_placed, make_mesh

X = np.arange(8, dtype=np.float32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    with jax.set_mesh(mesh := make_mesh(request.param, x=4, y=2)):
        yield mesh


@pytest.fixture
def x(mesh):
    return jax.device_put(X, P("x"))


def over_x(fn, **options):
    return om.filter_shard_map(fn, **{"in_specs": P("x"), "out_specs": P("x")} | options)


def draw(rng):
    return jax.random.key_data(rng())[None]


def distinct(rows):
    return len(np.unique(plain(rows), axis=0))


def test_a_captured_module_is_read_afresh_and_written_once(mesh, x):
    model = Counter(2)
    run = over_x(lambda x: model(x))
    y = run(x)
    assert_close(y, 2 * X)
    assert_placed(y, mesh, P("x"))
    model.w = f32(5)
    assert_close(run(x), 5 * X)
    assert model.calls == 2


@pytest.mark.parametrize("spec", [P(), None, {...: P()}], ids=str)
def test_a_replicated_argument_is_the_callers_own_module(x, spec):
    model = Counter(2)

    def body(given, scale, x):
        assert given is model
        return given, scale * given(x)

    returned, y = over_x(body, in_specs=(spec, None, P("x")), out_specs=(P(), P("x")))(model, 3, x)
    assert returned is model
    assert_close(y, 6 * X)
    assert model.calls == 1


def test_the_mesh_may_be_given_and_not_set():
    model, mesh = Counter(2), make_mesh(AxisType.Auto, x=8)

    @om.filter_shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def run(x):
        return model(x)

    assert_close(run(X), 2 * X)
    assert_close(om.filter_jit(run)(X), 2 * X)
    assert model.calls == 2


def test_sharded_state_is_written_shard_by_shard(mesh, x):
    rules = {"left.*": P("x"), ...: P()}
    model = om.shard(Pair(Total(np.ones(8, np.float32)), Counter(2)), mesh, rules)
    y = over_x(lambda m, x: m.left(m.right(x)), in_specs=(rules, P("x")))(model, x)
    assert_close(y, 1 + 2 * X)
    assert_close(model.left.total, 1 + 2 * X)
    assert_placed(model.left.total, mesh, P("x"))
    assert model.right.calls == 1


def test_a_sharded_module_that_is_captured_is_seen_whole(mesh, x):
    model = om.shard(Gain(X), mesh, {...: P("y")})
    assert_close(over_x(lambda x: x + model.w.sum())(x), X + 28)
    assert_placed(model.w, mesh, P("y"))


def test_a_captured_array_is_seen_whole():
    # On Explicit axes JAX's own shard_map refuses to close over a bare array.
    with jax.set_mesh(make_mesh(AxisType.Auto, x=4)):
        offset = jax.device_put(X, P("x"))
        assert_close(over_x(lambda x: x + offset.sum())(X), X + 28)


def test_a_module_may_be_built_on_the_devices(mesh, x):
    built = over_x(lambda x: Pair(x, f32(1)), out_specs={"left": P("x"), ...: P()})(x)
    assert_same(built, Pair(X, f32(1)))
    assert_placed(built.left, mesh, P("x"))


def test_changes_of_structure_come_back(mesh, x):
    captured, given = Box(), om.shard(Pair(X), mesh, {...: P("x")})

    def body(given):
        captured.value = ["sum", jax.lax.psum(given.left.sum(), "x")]
        given.right = -given.left

    over_x(body)(given)
    assert captured.value == ["sum", 28]
    assert_close(given.right, -X)


@pytest.mark.full_run
def test_each_device_draws_what_that_lane_of_vmap_would(x):
    ours, theirs = om.Rng(key()), om.Rng(key())
    run = om.filter_jit(over_x(lambda _: draw(ours)))
    drawn = np.concatenate([run(x), run(x)])
    lanes = om.filter_vmap(lambda: draw(theirs)[0], axis_size=4)
    np.testing.assert_array_equal(drawn, np.concatenate([lanes(), lanes()]))
    assert distinct(drawn) == 8
    assert_same(ours, theirs)


@pytest.mark.full_run
def test_keys_differ_along_just_the_axes_in_in_specs(x):
    rng, everywhere = om.Rng(key()), P(("x", "y"))
    assert distinct(over_x(lambda _: draw(rng), out_specs=everywhere)(x)) == 4
    run = over_x(lambda _: draw(rng), in_specs=everywhere, out_specs=everywhere)
    assert distinct(run(jax.device_put(X, everywhere))) == 8
    assert distinct(over_x(lambda: draw(rng), in_specs=(), out_specs=everywhere)()) == 1


@pytest.mark.full_run(but="explicit")
def test_the_same_keys_on_every_device(x):
    rng, eager = om.Rng(key()), om.Rng(key())
    drawn = over_x(lambda _: draw(rng), rng="same")(x)
    assert plain(drawn).tolist() == [list(bits(eager()))] * 4
    assert_same(rng, eager)


def test_a_stream_that_is_not_drawn_from_stays(x):
    model = Pair(Gain(), om.Rng(key()))
    over_x(lambda m, x: m.left(x) + m.right.key.ndim, in_specs=(P(), P("x")))(model, x)
    assert_same(model.right, om.Rng(key()))


@pytest.mark.full_run
def test_a_sharded_stack_of_streams_is_not_forked(mesh):
    def build():
        return om.filter_vmap(om.Rng)(keys(4))

    draws = om.filter_vmap(lambda rng: draw(rng)[0])
    ours, theirs = om.shard(build(), mesh, {...: P("x")}), build()
    np.testing.assert_array_equal(over_x(draws)(ours), draws(theirs))
    assert_same(ours, theirs)


@pytest.mark.full_run
def test_draws_in_loops_branches_and_lanes_on_a_device_all_differ(x):
    rng = om.Rng(key())

    def body(x):
        _, steps = om.filter_scan(lambda h, _: (h + x, draw(rng)[0]), jnp.zeros(2), length=2)
        branch = om.filter_cond(x[0] > 3, lambda: draw(rng), lambda: draw(rng))
        return jnp.concatenate([steps, branch, om.filter_vmap(lambda _: draw(rng)[0])(x)])

    assert distinct(om.filter_jit(over_x(body))(x)) == 4 * 5


@pytest.mark.full_run(but="explicit")
def test_inside_a_scan(x):
    model, rng = Counter(2), om.Rng(key())
    step = over_x(lambda h: (model(h), draw(rng)))
    y, drawn = om.filter_scan(lambda h, _: step(h), x, length=3)
    assert_close(y, 8 * X)
    assert (model.calls, distinct(plain(drawn).reshape(-1, 2))) == (3, 12)


@pytest.mark.full_run
def test_inside_a_vmap(mesh):
    model, rng = Counter(2), om.Rng(key())
    rows = jax.device_put(np.stack([X, -X]), P(None, "x"))
    y, drawn = om.filter_jit(om.filter_vmap(over_x(lambda x: (model(x), draw(rng)))))(rows)
    assert_close(y, 2 * plain(rows))
    assert (model.calls, distinct(plain(drawn).reshape(-1, 2))) == (1, 8)


def test_a_loop_on_a_device_may_write_sharded_state(mesh, x):
    model = om.shard(Total(np.zeros(8, np.float32)), mesh, {...: P("x")})

    def body(model, x):
        model.total = jnp.zeros(2)  # the same on every device, until the loop adds to it
        return om.filter_fori_loop(0, 3, lambda _, __: model(x), jnp.zeros(2))

    assert_close(over_x(body)(model, x), 3 * X)
    assert_close(model.total, 3 * X)


def test_batch_norm_over_a_mesh_axis_equals_one_device(mesh):
    batch = np.random.default_rng(0).normal(3, 2, (8, 2)).astype(np.float32)
    norm = nn.BatchNorm(2, axis_name="x")
    y = om.filter_jit(over_x(norm))(jax.device_put(batch, P("x")))
    assert_close(y, (batch - batch.mean(0)) / np.sqrt(batch.var(0) + 1e-5))
    assert_close(norm.running_mean, 0.1 * batch.mean(0))
    assert_close(norm.running_var, 0.9 + 0.1 * batch.var(0, ddof=1))


def test_batch_norm_without_the_axis_raises(mesh):
    model = nn.Sequential(nn.Dropout(key=key()), nn.BatchNorm(1))
    with refused(om.MutationError, "running_mean", "layers.1", "axis_name", keeps=model):
        over_x(model)(jax.device_put(X[:, None], P("x")))


@pytest.mark.parametrize(
    "gradient_is", ["inside", pytest.param("outside", marks=pytest.mark.leaks_by_itself)]
)
@pytest.mark.full_run(but="explicit-outside")
def test_training_equals_one_device(mesh, gradient_is):
    batch = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)

    def build(axis_name):
        model = nn.Sequential(nn.BatchNorm(2, axis_name=axis_name), nn.Linear(2, 1, key=key()))
        return model, om.Optimizer(model, optax.sgd(0.1, momentum=0.9))

    def local_loss(model, x):
        return jnp.mean((model(x) - x[:, :1] ** 2) ** 2)

    def loss(model, x):
        return jax.lax.pmean(local_loss(model, x), "x")

    def step_by(loss):
        return lambda model, optimizer, x: optimizer.update(model, om.filter_grad(loss)(model, x))

    steps = {
        "inside": over_x(step_by(loss), in_specs=(P(), P(), P("x"))),
        "outside": step_by(over_x(loss, in_specs=(P(), P("x")), out_specs=P())),
    }
    ours, theirs = build("x"), build(None)
    om.filter_jit(steps[gradient_is])(*ours, jax.device_put(batch, P("x")))
    om.filter_jit(step_by(local_loss))(*theirs, batch)
    assert_same(om.state(ours), om.state(theirs))


@pytest.mark.full_run(but="explicit")
def test_gradients_reach_captured_and_sharded_parameters(mesh, x):
    model = om.shard(Pair(Gain(X), Counter(2)), mesh, {"left.w": P("x"), ...: P()})

    def loss(model):
        return over_x(lambda left, x: model.right(left(x)))(model.left, x).sum()

    grads = om.filter_grad(loss)(model)
    assert_close(grads.left.w, 2 * X)
    assert_close(grads.right.w, X @ X)
    assert model.right.calls == 1


def test_a_reduced_write_to_replicated_state(x):
    model = Total()
    over_x(lambda x: model(jax.lax.psum(x.sum(), "x")), out_specs=P())(x)
    assert model.total == 28


def test_a_write_that_differs_between_devices_raises(mesh, x):
    model = Pair(Counter(), Total())
    with refused(om.MutationError, "Total.total", "filter_shard_map", "pmean", keeps=model):
        over_x(lambda x: x * model.right(model.left(x).sum()))(x)


def test_a_write_that_differs_along_another_axis_raises(mesh):
    model = om.shard(Total(X), mesh, {...: P("x")})
    with refused(om.MutationError, "Total.total", "every mesh axis", keeps=model):
        over_x(lambda m: m(jax.lax.axis_index("y")) is None)(model)


@pytest.mark.parametrize(
    "control",
    [
        lambda step, x: om.filter_cond(x[0] > 3, step, lambda x: x, x),
        lambda step, x: om.filter_switch(x[0].astype(int), [step, lambda x: x], x),
        lambda step, x: om.filter_while_loop(lambda x: x[0] < 20, step, x + 1),
        lambda step, x: om.filter_fori_loop(0, x[0].astype(int), lambda _, x: step(x), x),
    ],
    ids=["cond", "switch", "while_loop", "fori_loop"],
)
def test_a_write_that_only_some_devices_make_raises(x, control):
    model = Counter()
    with refused(om.MutationError, "Counter.calls", keeps=model):
        over_x(lambda x: control(model, x))(x)


@pytest.mark.full_run
def test_a_draw_that_only_some_devices_make(x):
    rng, moved = om.Rng(key()), om.Rng(key())

    def body(x):
        return om.filter_cond(x[0] > 3, lambda: x + jax.random.uniform(rng()), lambda: x)

    with refused(om.MutationError, "Rng.key", keeps=rng):
        over_x(body, rng="same")(x)
    over_x(body)(x)
    moved()
    assert {bits(shard.data) for shard in rng.key.addressable_shards} == {bits(moved.key)}


def test_a_result_that_differs_needs_a_spec(x):
    model = Counter()
    with refused(ValueError, "out_specs", keeps=model):
        over_x(model, out_specs=P())(x)


def test_an_error_in_the_body_rolls_back(x):
    model = Counter()
    with refused(ZeroDivisionError, keeps=model):
        over_x(lambda x: model(x) + 1 / 0)(x)


@pytest.mark.full_run
def test_without_check_vma_only_streams_and_fully_sharded_state_may_be_written(mesh, x):
    rng, counter = om.Rng(key()), Counter()
    assert distinct(over_x(lambda _: draw(rng), check_vma=False)(x)) == 4
    assert bits(rng()) != bits(om.Rng(key())())
    with refused(om.MutationError, "Counter.calls", "check_vma", keeps=counter):
        over_x(counter, check_vma=False)(x)
    everywhere = P(("x", "y"))
    total = om.shard(Total(X), mesh, {...: everywhere})
    over_x(lambda m: m(1), in_specs=everywhere, out_specs=everywhere, check_vma=False)(total)
    assert_close(total.total, X + 1)


def test_a_sharded_argument_cannot_be_read_by_a_second_route(mesh):
    model = om.shard(Gain(X), mesh, {...: P("x")})
    with refused(om.StructureError, "Gain.w", "second route", keeps=model):
        over_x(lambda given: given.w + model.w[0])(model)
    with refused(om.StructureError, "in_specs.0", "in_specs.1", keeps=model):
        over_x(lambda a, b: a.w, in_specs=(P("x"), P()))(model, model)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"in_specs": (P(),)}, ["in_specs", "one entry for each"]),
        ({"in_specs": (0, P("x"))}, ["0 is not a spec"]),
        ({"in_specs": P("x")}, ["argument 0.w", "jax.P()"]),
        ({"in_specs": ({om.Param: P()}, P("x"))}, ["No filter matches calls"]),
        ({"in_specs": (P(), P("z"))}, ["argument 1", "'z'"]),
        ({"out_specs": "x"}, ["'x' is not a spec"]),
        ({"rng": "shared"}, ['"split"']),
    ],
    ids=str,
)
def test_bad_options(x, options, phrases):
    model = Counter()
    with refused(om.StructureError, *phrases, keeps=model):
        over_x(lambda m, x: m(x), **{"in_specs": (P(), P("x"))} | options)(model, x)


def test_a_shape_that_the_mesh_does_not_divide_is_named(mesh):
    with refused(ValueError, "argument 0.w", "6"):
        over_x(lambda model: model.w)(Gain(np.ones(6)))


def test_keywords_are_refused(x):
    with refused(TypeError, "'scale'", "functools.partial"):
        over_x(lambda x, scale: x)(x, scale=2)


def test_a_missing_mesh_is_named():
    with refused(ValueError, "mesh"):
        over_x(Gain())(X)
