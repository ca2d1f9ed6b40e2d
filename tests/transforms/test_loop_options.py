"""`axes` and `max_steps`, and the options and inputs that JAX's own loops and branches take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.counting import equations
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Noisy,
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    key,
    refused,
)
from tests.sharding.meshes import make_mesh
from tests.transforms.once import CONTROL_FLOW, each

PARAMS_ONLY = om.Axes({om.Param: 0, ...: None})


@pytest.mark.parametrize("is_jit_disabled", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.full_run(but="True-True")
def test_layers_may_share_a_stream_and_buffers(reverse, is_jit_disabled):
    layers, eager, h = Cell([2, 3, 4], key=key()), Cell(key=key()), f32(1)
    for w in [2, 3, 4][:: -1 if reverse else 1]:
        eager.gain.w = f32(w)
        h = eager(h)
    eager.gain.w = layers.gain.w
    with jax.disable_jit(is_jit_disabled):
        found = om.filter_scan(
            lambda h, m: (m(h), None), 1.0, layers, None, reverse, axes=PARAMS_ONLY
        )
    assert_same((found[0], layers), (h, eager))


def test_one_module_may_hold_stacked_and_shared_arrays_and_write_to_both():
    def step(h, layer):
        layer.left += h
        layer.right["count"] += 1
        return h * layer.left * layer.right["count"], None

    def run(layers):
        return om.filter_scan(step, 1.0, layers, axes=om.Axes({"left": 0, ...: None}))[0]

    def by_hand(left, count):
        h = (left[0] + 1) * (count + 1)
        return h * (left[1] + h) * (count + 2)

    layers = Pair(f32([1, 2]), {"count": f32(0)})
    value, gradient = om.filter_jit(om.filter_value_and_grad(run))(layers)
    expected, (left, count) = jax.value_and_grad(by_hand, (0, 1))(f32([1, 2]), f32(0))
    assert_same((value, gradient), (expected, Pair(left, {"count": count})))
    assert_same(layers, Pair(f32([2, 4]), {"count": f32(2)}))


def test_axes_may_have_an_entry_for_each_part_of_xs():
    def step(_, x):
        layer, number, total = x
        return None, total(layer(number))

    layers, total = Counter([1, 2]), Total()
    layers.calls = 0
    _, ys = om.filter_scan(
        step, None, (layers, np.int32([3, 4]), total), axes=(PARAMS_ONLY, 0, None)
    )
    assert (ys.tolist(), layers.calls, total.total) == ([3, 11], 2, 11)


def grow_until(limit, gain, max_steps, x=1.0):
    return om.filter_while_loop(lambda x: x < limit, gain, x, max_steps=max_steps)


@pytest.mark.parametrize(("max_steps", "steps"), [(0, 0), (2, 2), (3, 3), (6, 3)])
@pytest.mark.full_run(but="6-3")
def test_a_bounded_while_loop_stops_at_the_first_limit_and_has_a_gradient(max_steps, steps):
    counter = Counter(2)
    value, gradient = om.filter_value_and_grad(lambda m: grow_until(5, m, max_steps))(counter)
    assert (value, gradient.w, counter.calls) == (2**steps, steps * 2 ** (steps - 1), steps)


@pytest.mark.parametrize("is_jit_disabled", [False, True])
@pytest.mark.parametrize("max_steps", [2, 20])
@pytest.mark.full_run(but="20-True")
def test_a_bounded_predicate_writes_as_in_a_for_loop_with_a_break(max_steps, is_jit_disabled):
    noisy, eager, expected = Noisy(), Noisy(), f32(0)
    for _ in range(max_steps):
        if not eager(0.0) < 0.9:
            break
        expected = eager(expected)
    with jax.disable_jit(is_jit_disabled):
        found = om.filter_while_loop(lambda _: noisy(0.0) < 0.9, noisy, 0.0, max_steps=max_steps)
    assert_same((found, noisy), (expected, eager))


def test_a_lane_that_has_stopped_gets_no_nan_from_the_steps_that_it_skips():
    def shrink(x):
        return om.filter_while_loop(lambda x: x > 0, jnp.log, x, max_steps=4)

    def total(xs):
        return om.filter_vmap(shrink)(xs).sum()

    assert_close(om.filter_grad(total)(f32([0, 0.5, 2])), [1, 2, 1 / (2 * np.log(2))])


def test_the_gradient_of_a_bounded_loop_stores_no_weights_for_each_step():
    gain = Gain(np.ones(7))
    loss = om.filter_grad(lambda gain: grow_until(5, lambda x: jnp.sin(gain(x)).sum(), 11))
    found = equations(om.filter_make_jaxpr(loss)(gain).jaxpr)
    shapes = {variable.aval.shape for eqn in found for variable in eqn.outvars}
    assert (11,) in shapes and (11, 7) not in shapes


@pytest.mark.leaks_by_itself  # as does plain JAX's gradient of a checkpointed cond in a shard_map
@pytest.mark.full_run
def test_the_devices_of_a_shard_map_must_agree_on_a_bounded_predicate():
    def loss(gain, reduce):
        def grow(gain, x):
            return om.filter_while_loop(lambda x: reduce(x[0], "x") < 5, gain, x, max_steps=4)

        specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P("x")}
        return om.filter_shard_map(grow, **specs)(gain, f32([1, 2])).sum()

    gradient = om.filter_jit(om.filter_grad(loss))
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, x=2)):
        assert gradient(Gain(2), jax.lax.pmax).w == 12  # two steps: (1 + 2) * 2 * w
        with refused(ValueError, "differs between the devices", "pmax"):
            gradient(Gain(2), lambda x, _: x)


@pytest.mark.parametrize("unroll", [None, False, True, 0, 1, 2, np.int32(2)], ids=repr)
def test_fori_loop_unrolls_as_its_namesake_does(unroll):
    def loops_in(fori_loop):
        run = jax.jit(lambda x: fori_loop(1, 5, lambda i, x: jnp.sin(x) + i, x, unroll=unroll))
        text = run.lower(1.0).as_text()
        return text.count("stablehlo.while"), text.count("call @closed_call"), text.count(".sine")

    assert loops_in(om.filter_fori_loop) == loops_in(jax.lax.fori_loop)


@pytest.mark.parametrize("bounds", [(0, 2), (0, np.int8(2)), (np.uint8(0), np.uint8(2))], ids=repr)
def test_the_index_has_the_type_of_the_bounds(bounds):
    types = []
    om.filter_fori_loop(*bounds, lambda index, _: types.append(jax.typeof(index)), None)
    assert types == [jax.typeof(jnp.asarray(bounds[1]))]


@each(CONTROL_FLOW)
@pytest.mark.parametrize("is_jit_disabled", [False, True])
def test_constants_come_out_as_jax_arrays(run, is_jit_disabled):
    pair = Pair(jnp.array(True), f32(1))

    def write(_):
        pair.left, pair.right = jnp.array(False), jnp.array(2.0, jnp.float32)
        return False

    with jax.disable_jit(is_jit_disabled):
        found = [run(write, jnp.array(True)), pair.left, pair.right]
    assert all(isinstance(array, jax.Array) for array in found)
    assert found == [False, False, 2]


def test_constant_booleans_serve_as_predicates_and_as_first_steps():
    box = Box()

    def step(carry, _):
        box.value = jnp.array(False)
        return False, jnp.array(True)

    final, ys = om.filter_jit(om.filter_scan)(step, True, length=2)
    assert (final, ys.tolist(), box.value.dtype, box.value) == (False, [True, True], bool, False)
    assert om.filter_while_loop(lambda _: False, abs, -1) == -1
    assert not om.filter_cond(True, lambda: False, lambda: True)


def test_a_branch_takes_its_operand_by_keyword():
    assert om.filter_cond(False, abs, Gain(2), operand=f32(3)) == 6
    assert om.filter_switch(1, [abs, Gain(2)], operand=f32(3)) == 6


def summed_with_a_first_step(xs):
    first = Box()

    def step(total, x):
        first.value = x if first.value is None else first.value
        return total + x * first.value, total

    return om.filter_scan(step, 0.0, xs, reverse=True)


SYMBOLIC = {
    "xs": lambda xs: om.filter_scan(lambda c, x: (c + x, c), 0.0, xs),
    "xs and length": lambda xs: om.filter_scan(lambda c, x: (c + x, c), 0.0, xs, xs.shape[0]),
    "length": lambda xs: om.filter_scan(lambda c, _: (2 * c, c), 1.0, length=xs.shape[0]),
    "bound": lambda xs: om.filter_fori_loop(0, xs.shape[0], lambda i, c: c + xs[i], 0.0),
    "first step": summed_with_a_first_step,
}


@each(SYMBOLIC)
@pytest.mark.full_run
def test_loops_export_with_a_symbolic_length(run):
    least = 2 if run is summed_with_a_first_step else 1  # JAX must know that a scan is not empty
    shape = jax.export.symbolic_shape("time", constraints=[f"time >= {least}"])
    exported = jax.export.export(jax.jit(run))(jax.ShapeDtypeStruct(shape, jnp.float32))
    for xs in (f32([2, 5][:least]), f32([1, 2, 3])):
        with jax.disable_jit():
            expected = run(xs)
        assert_same(exported.call(xs), expected)


def carried(carry, _):
    return carry, None


BIG = np.int64([1, 2**40])
MISUSES = {
    "an axis of 1": (lambda: om.filter_scan(carried, 0, f32([[1]]), axes=1), "0, None", "not 1"),
    "no filter": (lambda: om.filter_scan(carried, 0, Gain([1]), axes=om.Axes({})), "No filter"),
    "a Ref": (lambda: om.filter_scan(carried, 0, jax.new_ref(f32([1])), 1), "jax.Ref"),
    "text as length": (lambda: om.filter_scan(carried, 0, length="2"), "length", "'2'"),
    "negative length": (lambda: om.filter_scan(carried, 0, length=-1), "length", "-1"),
    "traced length": (
        lambda: jax.jit(lambda n: om.filter_scan(carried, 0, length=n))(1),
        "om.filter_fori_loop",
    ),
    "unroll": (lambda: om.filter_scan(carried, 0, length=1, unroll=1.5), "unroll", "1.5"),
    "unroll, traced bounds": (
        lambda: jax.jit(lambda n: om.filter_fori_loop(0, n, max, 0, unroll=2))(1),
        "cannot unroll",
    ),
    "max_steps": (lambda: grow_until(2, abs, -1), "max_steps", "-1"),
    "traced max_steps": (lambda: jax.jit(lambda n: grow_until(2, abs, n))(1), "max_steps"),
    "no function": (lambda: om.filter_cond(True, 1.0, abs, 1.0, abs), "true_fn", "1.0"),
    "no branch": (lambda: om.filter_switch(0, [abs, None], 1.0), "branch 1", "None"),
    "operands twice": (lambda: om.filter_cond(True, abs, abs, 1, operand=1), "not both"),
    "wide xs": (lambda: om.filter_scan(carried, 0, {"ids": BIG}), "xs.ids", "32 bits"),
    "wide carry": (lambda: om.filter_scan(carried, BIG, length=1), "init", "32 bits"),
    "wide while carry": (lambda: grow_until(2, abs, None, BIG[1]), "init", "32 bits"),
    "wide bound": (lambda: om.filter_fori_loop(0, BIG[1], max, 0), "upper", "32 bits"),
    "wide operand": (lambda: om.filter_cond(True, abs, abs, BIG), "operands.0", "32 bits"),
    "wide index": (lambda: om.filter_switch(BIG[1], [abs, abs], 1), "selector", "32 bits"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_bad_option_or_input_is_named(name):
    call, *phrases = MISUSES[name]
    with refused(om.StructureError, *phrases):
        call()
