import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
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
    keys,
    refused,
    unchanged,
)
from tests.transforms.once import CONTROL_FLOW, each


def by_scan(step, init, count):
    return om.filter_scan(lambda carry, _: (step(carry), None), init, length=count)[0]


def by_fori_loop(step, init, count):
    return om.filter_fori_loop(0, count, lambda _, carry: step(carry), init)


def by_while_loop(step, init, count):
    return om.filter_while_loop(
        lambda state: state[0] < count, lambda state: (state[0] + 1, step(state[1])), (0, init)
    )[1]


each_loop = pytest.mark.parametrize("loop", [by_scan, by_fori_loop, by_while_loop])


@pytest.mark.full_run
def test_captured_dropout_gives_the_four_masks_of_a_python_loop_and_of_a_carry():
    captured, carried, eager = (nn.Dropout(0.5, key=key()) for _ in range(3))
    x = jnp.ones(32)
    expected = jnp.stack([eager(x) for _ in range(4)])
    assert len(set(map(tuple, expected.tolist()))) == 4
    assert_close(om.filter_scan(lambda _, __: (None, captured(x)), None, length=4)[1], expected)
    final, masks = om.filter_scan(lambda m, _: (m, m(x)), carried, length=4)
    assert_close(masks, expected)
    assert final is carried
    assert_same([captured, carried], [eager, om.clone(eager)])
    with refused(om.MutationError, "Rng.key", "om.filter_scan", keeps=captured):
        jax.lax.scan(lambda _, __: (None, captured(x)), None, length=4)


@pytest.mark.parametrize(("reverse", "unroll"), [(False, 1), (True, 1), (False, 2), (True, True)])
@pytest.mark.full_run(but="True-True")
def test_scan_matches_plain_scan_with_the_state_threaded_by_hand(reverse, unroll):
    total, xs = Total(), {"b": f32([1, 2, 3]), "a": np.float32([10, 20, 30])}

    def by_hand(state, x):
        carry, total = state[0], state[1] + x["b"]
        return (2 * carry + total, total), {"y": total * x["a"]}

    def step(carry, x):
        return 2 * carry + total(x["b"]), {"y": total.total * x["a"]}

    carry, ys = om.filter_scan(step, 1.0, xs, reverse=reverse, unroll=unroll)
    assert_same(((carry, total.total), ys), jax.lax.scan(by_hand, (1.0, 0.0), xs, reverse=reverse))


@each_loop
def test_writes_pass_from_step_to_step(loop):
    cell, eager = Cell(key=key()), Cell(key=key())
    assert_close(loop(cell, f32(1), 3), eager(eager(eager(f32(1)))))
    assert_same(cell, eager)


@each_loop
def test_a_loop_of_no_steps_writes_nothing(loop):
    counter = Counter()
    assert (loop(counter, f32(3), 0), counter.calls) == (3, 0)


@each_loop
def test_a_carry_may_be_a_module_that_holds_an_activation(loop):
    def step(pair):
        pair.left = pair.right(pair.left)
        return pair

    pair = Pair(f32(2), jnp.square)
    assert loop(step, pair, 2) is pair
    assert pair.left == 16


@each_loop
def test_a_carry_may_hold_numbers_and_static_values(loop):
    def step(carry):
        return {"name": carry["name"], "n": carry["n"] + 1, "on": ~carry["on"], "x": 0.5}

    final = loop(step, {"x": 0.0, "on": True, "n": 0, "name": "text"}, 3)
    assert final == {"x": 0.5, "on": False, "n": 3, "name": "text"}


@pytest.mark.parametrize(
    ("init", "dtype"), [(0.0, "float32"), (0, "float32"), (0.0, "bfloat16"), (0, "int8")]
)
@pytest.mark.full_run(but="0-int8")
def test_a_number_as_carry_takes_the_dtype_that_plain_scan_gives_it(init, dtype):
    def step(carry, x):
        return carry + x, carry

    xs = jnp.ones(3, dtype)
    assert_same(om.filter_scan(step, init, xs), jax.lax.scan(step, init, xs))


def test_a_number_as_carry_does_not_lose_precision_after_the_first_step():
    def step(carry, x):
        return carry + x, carry * jnp.ones((), jnp.bfloat16)

    assert_close(om.filter_scan(step, 0.0, f32([1.001, 1.001]))[1], [0, 1.001])


@each_loop
def test_a_module_may_be_both_carried_and_captured(loop):
    total = Total()

    def step(carried):
        carried(total(1.0))
        return total

    assert loop(step, total, 2) is total
    assert total.total == 6


@each_loop
def test_a_carry_may_be_replaced_by_a_new_module_in_each_step(loop):
    start = Pair(Gain(1), Counter(2))

    def step(pair):
        return Pair(Gain(pair.right(pair.left.w)), pair.right)

    final = loop(step, start, 3)
    assert (final.left.w, start.left.w) == (8, 1)
    assert final.right is start.right
    assert start.right.calls == 3


@each_loop
def test_a_carry_may_be_rebuilt_by_tree_map(loop):
    start = Pair(Gain(1), {"b": f32(2), "a": f32(3)})
    with unchanged(start):
        final = loop(lambda pair: jax.tree.map(lambda x: 2 * x, pair), start, 2)
    assert_same(final, Pair(Gain(4), {"b": f32(8), "a": f32(12)}))


@each_loop
@pytest.mark.parametrize("route", ["carry", "closure"])
def test_a_carried_module_cannot_be_both_written_and_replaced(loop, route):
    start = Total()

    def step(total):
        (total if route == "carry" else start)(1.0)
        return Total(total.total + 10)

    with refused(om.StructureError, "Total", "replaced", keeps=start):
        loop(step, start, 2)


@each_loop
def test_a_tie_in_the_carry_cannot_be_broken_silently(loop):
    gain = Gain(1)
    with refused(om.StructureError, "carry", keeps=gain):
        loop(lambda pair: (Gain(pair[0].w + 1), pair[1]), (gain, gain), 2)


@each_loop
def test_two_modules_cannot_change_places_in_the_carry(loop):
    pair = Counter(1), Counter(2)
    with refused(om.StructureError, "carry", "own place", keeps=pair):
        loop(lambda pair: pair[::-1], pair, 1)


@each_loop
@pytest.mark.parametrize(
    ("new", "phrase"),
    [
        (np.ones(2, "f"), "float32[2]"),
        (np.ones((), "i"), "int32[]"),
        (None, "None"),
        ("text", "'text'"),
    ],
    ids=["shape", "dtype", "None", "static"],
)
def test_the_carry_must_keep_its_type(loop, new, phrase):
    counter = Counter()
    with refused(om.StructureError, "carry at", "h", "float32[]", phrase, "`init`", keeps=counter):
        loop(lambda c: {"x": counter(c["x"]), "h": new}, {"x": f32(1), "h": f32(1)}, 2)


def test_gradients_may_be_summed_in_the_carry():
    def add(total, x):
        return jax.tree.map(jnp.add, total, om.filter_grad(Counter.__call__)(counter, x)), None

    counter = Counter()
    zeros = om.filter_grad(lambda _: 0.0)(counter)
    assert (om.filter_scan(add, zeros, f32([1, 2, 3]))[0].w, counter.calls) == (6, 3)


def test_scan_over_stacked_layers_with_gains_two_three_and_four():
    layers = om.filter_vmap(Counter)(f32([2, 3, 4]))

    def forward(layers):
        return om.filter_scan(lambda x, layer: (layer(x), None), 1.0, layers)[0]

    value, gradient = om.filter_value_and_grad(forward)(layers)
    assert (value, gradient.w.tolist()) == (24, [12, 8, 6])
    assert om.filter_jit(forward)(layers) == 24
    assert layers.calls.tolist() == [2, 2, 2]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.full_run(but="True")
def test_stacked_layers_draw_and_write_as_separate_layers_do(reverse):
    layers, shared = om.filter_vmap(lambda key: Cell(key=key))(keys(3)), Total()
    singles, expected, total = [Cell(key=one) for one in keys(3)], f32(1), Total()
    for layer in singles[:: -1 if reverse else 1]:
        expected = total(layer(expected))
    result, _ = om.filter_scan(lambda x, m: (shared(m(x)), None), 1.0, layers, reverse=reverse)
    assert_close(result, expected)
    assert_same([layers, shared], [jax.tree.map(lambda *xs: jnp.stack(xs), *singles), total])


def test_stacked_layers_are_written_in_a_scan_over_time():
    layers = Total(f32([0, 0]))

    def through_layers(_, x):
        return None, om.filter_scan(lambda x, layer: (layer(x), None), x, layers)[0]

    _, ys = om.filter_scan(through_layers, None, f32([1, 10]))
    assert (ys.tolist(), layers.total.tolist()) == ([1, 12], [11, 12])


def test_a_tie_inside_stacked_layers_holds_in_each_step():
    total = Total(f32([0, 10]))
    xs = Pair(total, [total])
    _, ys = om.filter_scan(lambda _, p: (None, p.left(1.0) + p.right[0](1.0)), None, xs)
    assert (ys.tolist(), total.total.tolist()) == ([3, 23], [2, 12])


def test_a_module_may_scan_over_its_own_layers_and_write_to_itself():
    class Stack(Counter):
        layers: Total = None

        def __call__(self, x):
            def step(x, layer):
                return Counter.__call__(self, layer(x)), None

            return om.filter_scan(step, x, self.layers)[0]

    stack = Stack(2)
    stack.layers = Total(f32([1, 2]))
    assert om.filter_jit(stack)(f32(1)) == 12
    assert (stack.calls, stack.layers.total.tolist()) == (2, [2, 6])


def test_new_modules_among_the_outputs_are_stacked_and_others_are_themselves():
    layers, captured = Gain([1, 2]), Gain(3)
    _, ys = om.filter_scan(lambda _, m: (None, (Box(m(2.0)), m, captured, "text")), None, layers)
    assert ys[0].value.tolist() == [2, 4]
    assert ys[1:] == (layers, captured, "text")


def test_a_clone_among_the_outputs_records_the_history():
    total = Total()
    _, history = om.filter_scan(lambda _, x: (total(x), om.clone(total)), 0.0, f32([1, 2, 3]))
    assert history.total.tolist() == [1, 3, 6]


SCAN_MISUSES = {
    "lengths differ": (lambda m: (None, (m, jnp.ones(3))), "xs.0.w", "xs.1", "leading axes"),
    "no length": (lambda m: (None, None), "length"),
    "not stacked": (lambda m: (None, Pair(m, Gain())), "xs.right.w", "om.filter_vmap"),
    "also carried": (lambda m: (m, m), "Counter.w", "second route"),
}


@pytest.mark.parametrize("name", SCAN_MISUSES)
def test_bad_operands_of_scan_are_explained(name):
    operands, *phrases = SCAN_MISUSES[name]
    layers = Counter([1, 2])
    with refused(om.ObjmodError, *phrases, keeps=layers):
        om.filter_scan(lambda carry, layer: (carry, layer(carry.w)), *operands(layers))


def test_the_body_of_a_scan_must_return_a_pair():
    counter = Counter()
    with refused(TypeError, "filter_scan", "(carry, y)", keeps=counter):
        om.filter_scan(lambda x, _: counter(x), 1.0, length=2)


def test_a_while_predicate_that_draws_keys_stops_where_the_python_loop_stops():
    def go(noisy, x):
        return noisy(0.0) < 0.9

    noisy, eager, expected = Noisy(), Noisy(), f32(0)
    while go(eager, expected):
        expected = eager(expected)
    assert expected > 0
    assert_close(om.filter_while_loop(lambda x: go(noisy, x), noisy, 0.0), expected)
    assert_same(noisy, eager)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_while_predicate_runs_once_more_than_the_body(steps):
    tests, bodies = Total(), Total()
    om.filter_while_loop(lambda _: tests(1.0) <= steps, lambda _: bodies(tests.total), 0.0)
    assert (tests.total, bodies.total) == (steps + 1, steps * (steps + 1) / 2)


def test_each_lane_leaves_a_while_loop_with_its_own_state():
    def count_to(tests, bodies, limit):
        om.filter_while_loop(lambda _: tests(1.0) <= limit, lambda _: bodies(1.0), 0.0)

    tests, bodies = Total(f32([0, 0, 0])), Total(f32([0, 0, 0]))
    om.filter_vmap(count_to)(tests, bodies, f32([0, 1, 3]))
    assert (tests.total.tolist(), bodies.total.tolist()) == ([1, 2, 4], [0, 1, 3])


@pytest.mark.parametrize("go", [np.array([True]), np.float32(1), None], ids=str)
def test_a_while_predicate_must_return_one_boolean(go):
    counter = Counter()
    with refused(TypeError, "predicate", "one boolean", keeps=counter):
        om.filter_while_loop(lambda _: go, counter, 1.0)


def test_a_while_predicate_must_keep_structure():
    box = Box(0)
    with refused(om.StructureError, "Box.value", "filter_while_loop", keeps=box):
        om.filter_while_loop(lambda _: setattr(box, "value", 1) or False, abs, 1.0)


@pytest.mark.parametrize(("lower", "upper"), [(2, 5), (-2, 0), (3, 1)])
@pytest.mark.parametrize("traced", [False, True])
def test_fori_loop_counts_like_range(lower, upper, traced):
    total = Total()

    def run(lower, upper):
        return om.filter_fori_loop(lower, upper, lambda i, _: total(i), 0.0)

    om.filter_jit(run)(np.int32(lower), np.int32(upper)) if traced else run(lower, upper)
    assert total.total == sum(range(lower, upper))


def test_fori_loop_refuses_bounds_that_are_not_integers():
    counter = Counter()
    with refused(TypeError, "filter_fori_loop", "2.5", "integer", keeps=counter):
        om.filter_fori_loop(0, 2.5, lambda _, x: counter(x), 1.0)


@each(CONTROL_FLOW)
@pytest.mark.full_run(but="switch")
def test_a_repeated_eager_call_sees_everything_that_has_changed(run):
    pair, scale, table = Pair(Gain(2), 1), 1.0, np.ones(2, np.float32)

    def fn(x):
        return pair.left(x) * pair.right * scale * jnp.sum(table)

    assert run(fn, f32(1)) == 4
    pair.left.w = f32(3)
    assert run(fn, f32(1)) == 6
    pair.right = 2
    assert run(fn, f32(1)) == 12
    scale = 2.0
    assert run(fn, f32(1)) == 24
    table = 2 * table
    assert run(fn, f32(1)) == 48


def test_eager_loops_that_differ_only_in_which_module_they_write_are_told_apart():
    pair = Pair(Total(), Total())
    for written in (pair.left, pair.right, pair.right):
        by_scan(lambda x, m=written: pair.left.total + pair.right.total + m(1.0), 0.0, 1)
    assert (pair.left.total, pair.right.total) == (1, 2)


def test_eager_loops_that_differ_only_in_a_callback_are_told_apart():
    settings = Box(1)

    def step(x):
        scale = np.float32(settings.value)
        return jax.pure_callback(lambda x: np.asarray(x) * scale, x, x)

    for scale in (2, 3):
        settings.value = scale
        assert by_scan(step, f32(1), 2) == scale**2


def test_eager_loops_that_differ_only_in_a_derivative_rule_are_told_apart():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return identity

    def gradient(slope):
        return om.filter_grad(lambda x: by_scan(with_slope(slope), x, 1))(1.0)

    assert [gradient(2.0), gradient(3.0)] == [2, 3]
