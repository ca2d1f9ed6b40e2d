import jax
import jax.numpy as jnp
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
    bits,
    f32,
    key,
    keys,
    plain,
    refused,
    unchanged,
)
from tests.transforms.once import MAIN, each

PARAMS_ONLY = om.Axes({om.Param: 0, ...: None})


def replica(stacked, index):
    return jax.tree.map(lambda array: array[index], stacked)


def distinct(drawn):
    return len(set(map(tuple, plain(drawn).reshape(-1, 2).tolist())))


def test_replica_i_is_the_model_built_from_key_i_and_runs_like_it():
    def build(key):
        return Pair(Cell(jax.random.normal(key), key=key), [jnp.tanh, f32(7)])

    def call(pair, x):
        return pair.right[0](pair.left(x))

    stacked, xs = om.filter_vmap(build)(keys(2)), f32([1, 2])
    singles = [build(one) for one in keys(2)]
    for _ in range(2):
        ys = om.filter_vmap(call)(stacked, xs)
        for index, single in enumerate(singles):
            assert_close(ys[index], call(single, xs[index]))
            assert_same(replica(stacked, index), single)


@pytest.mark.full_run
def test_four_replicas_with_two_outputs_on_one_shared_batch_of_five():
    replicas = om.filter_vmap(lambda key: nn.Linear(3, 2, key=key))(keys(4))
    ys = om.filter_vmap(lambda m, x: m(x), in_axes=(0, None))(replicas, jnp.ones((5, 3)))
    assert ys.shape == (4, 5, 2)
    assert_close(ys[:, 0], replicas.weight.sum(1))


def test_axes_map_only_some_arrays_of_a_module():
    stacked = om.filter_vmap(Counter, out_axes=PARAMS_ONLY)(f32([1, 2]))
    assert (stacked.w.shape, stacked.calls.shape) == ((2,), ())
    ys = om.filter_vmap(Counter.__call__, in_axes=(PARAMS_ONLY, None))(stacked, 3.0)
    assert (ys.tolist(), stacked.calls.tolist()) == ([3, 6], 1)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_writes_go_back_along_the_axis_that_they_came_by(axis):
    start, xs = jnp.arange(6.0).reshape(2, 3), f32([10, 20, 30][: (2, 3)[axis]])
    total = Total(start)
    ys = om.filter_vmap(Total.__call__, in_axes=(axis, 0), out_axes=-1)(total, xs)
    expected = jax.vmap(jnp.add, (axis, 0), axis)(start, xs)
    assert_close(total.total, expected)
    assert_close(ys, jnp.moveaxis(expected, axis, -1))


def test_axes_follow_the_structure_of_arguments_and_results():
    def fn(tree, *, offset):
        return {"b": tree["gain"](tree["x"][0]) + offset, "a": (tree["x"][1], "text")}

    mapped = om.filter_vmap(fn, [{"x": (None, None), "gain": 0}], {"a": None, "b": 0})
    result = mapped({"gain": Gain([1, 2]), "x": (f32(3), f32(7))}, offset=f32([10, 20]))
    assert (list(result), result["b"].tolist(), result["a"]) == (["b", "a"], [13, 26], (7, "text"))


def test_a_module_of_axes_works_as_in_plain_vmap():
    pair = Pair(Gain([1, 2]), Counter(3))
    axes = jax.tree.map(lambda array: 0 if array.ndim else None, pair)
    assert om.filter_vmap(lambda p: p.left(p.right(1.0)), (axes,))(pair).tolist() == [3, 6]
    assert pair.right.calls == 1


def test_a_filter_in_axes_sees_whole_arrays_and_not_one_lane():
    def step(pair):
        pair.left.total = 5.0
        return pair.right(1.0)

    pair = Pair(Total(f32([1, 2])), Counter([3, 4]))
    om.filter_vmap(step, om.Axes({(lambda _, array: array.ndim > 0): 0, ...: None}))(pair)
    assert (pair.left.total.tolist(), pair.right.calls.tolist()) == ([5, 5], [1, 1])


def test_the_paths_of_axes_start_at_their_own_argument():
    pair, axes = Pair(Gain([1, 2]), Gain(3)), om.Axes({"left.*": 0, ...: None})
    ys = om.filter_vmap(lambda x, p: p.left(p.right(x)), (None, axes))(1.0, pair)
    assert ys.tolist() == [3, 6]


def test_one_axes_for_all_arguments_applies_to_each():
    pair, axes = Pair(Gain([1, 2]), Gain([10, 20])), om.Axes({"right.*": None, ...: 0})
    ys = om.filter_vmap(lambda p: p.left.w + p.right.w.sum(), axes)(pair)
    assert ys.tolist() == [31, 32]


def test_children_keep_their_axes_when_they_change_places():
    def swap(pair):
        pair.left, pair.right = pair.right, pair.left
        pair.left(1.0)
        pair.right(1.0)

    pair = Pair(Total(f32([1, 2])), Total(5.0))
    om.filter_vmap(swap, (om.Axes({"left.*": 0, ...: None}),))(pair)
    assert (pair.left.total.tolist(), pair.right.total.tolist()) == (6, [2, 3])


def test_a_value_that_is_the_same_in_each_lane_is_stacked_into_a_mapped_module():
    def reset(pair):
        pair.left.total = 0.0
        pair.right = Pair(f32(7), "new")

    pair = Pair(Total(f32([1, 2])))
    om.filter_vmap(reset)(pair)
    assert_same(pair, Pair(Total(f32([0, 0])), Pair(f32([7, 7]), "new")))


def test_a_mapped_module_with_no_arrays_yet_takes_each_lanes_value():
    box = Box()
    om.filter_vmap(lambda box, x: setattr(box, "value", x))(box, f32([1, 2]))
    assert box.value.tolist() == [1, 2]


def test_a_child_that_is_written_and_then_dropped_keeps_its_writes():
    def fn(box, x):
        box.value(x)
        box.value = None

    total = Total(f32([1, 2]))
    om.filter_vmap(fn)(Box(total), f32([10, 20]))
    assert total.total.tolist() == [11, 22]


def test_modules_that_existed_are_returned_as_themselves():
    stacked, captured = Box(Gain([1, 2])), Gain(3)
    same, new = om.filter_vmap(lambda m: (m, Pair(m.value, [captured, m.value.w])))(stacked)
    assert same is stacked
    assert new.left is stacked.value
    assert new.right[0] is captured
    assert (captured.w.shape, new.right[1].shape) == ((), (2,))


def test_nested_maps_write_to_a_grid_of_replicas():
    grid, xs = Total(jnp.zeros((2, 3))), f32([1, 2, 3])
    row = om.filter_vmap(Total.__call__)
    om.filter_vmap(lambda totals, scale: row(totals, scale * xs))(grid, f32([1, 10]))
    assert grid.total.tolist() == [[1, 2, 3], [10, 20, 30]]


@each(MAIN)
def test_a_mapped_module_is_written_by_closure_in_an_inner_transform(run):
    stacked = Total(f32([1, 2]))
    ys = om.filter_vmap(lambda total, x: run(total, x))(stacked, f32([10, 20]))
    assert ys.tolist() == stacked.total.tolist() == [11, 22]


def test_per_example_gradients_write_once():
    counter, xs = Counter(2), f32([1, 3])
    gradients = om.filter_vmap(om.filter_grad(lambda m, x: m(x) ** 2), (None, 0))(counter, xs)
    assert (gradients.w.tolist(), gradients.calls, counter.calls) == ([4, 36], None, 1)


def test_a_gradient_reaches_mapped_and_unmapped_modules():
    def loss(pair):
        return om.filter_vmap(lambda gain: pair.right(gain(1.0)))(pair.left).sum()

    pair = Pair(Counter([1, 2]), Counter(5))
    gradient = om.filter_grad(loss)(pair)
    assert (gradient.left.w.tolist(), gradient.right.w) == ([5, 5], 3)
    assert (pair.left.calls.tolist(), pair.right.calls) == ([1, 1], 1)


@pytest.mark.parametrize("route", ["closure", "argument", "Axes"])
def test_an_unmapped_rng_gives_each_lane_its_own_keys_and_moves_on(route):
    noisy = Noisy([1, 2, 3])

    def draw(noisy):
        return jnp.stack([noisy.rng(), noisy.rng()])

    mapped = {
        "closure": om.filter_vmap(lambda _: draw(noisy), None, axis_size=3),
        "argument": om.filter_vmap(draw, None, axis_size=3),
        "Axes": om.filter_vmap(draw, PARAMS_ONLY),
    }[route]
    drawn = [mapped(noisy), mapped(noisy), *[draw(noisy)[None] for _ in range(2)]]
    assert noisy.rng.key.shape == ()
    assert distinct(jnp.concatenate(drawn)) == 16


def test_rng_same_gives_every_lane_the_keys_of_an_eager_call():
    rng, eager = om.Rng(key()), om.Rng(key())
    drawn = om.filter_vmap(rng, axis_size=3, rng="same")()
    assert {*map(bits, drawn)} == {bits(eager())}
    assert_same(rng, eager)


def test_an_rng_that_no_lane_draws_from_stays_where_it_is():
    dropout = nn.Dropout(0.5, key=key()).eval()
    with unchanged(dropout):
        om.filter_vmap(lambda x: (dropout(x), dropout.rng.key.shape))(f32([1, 2]))


@pytest.mark.full_run
def test_nested_maps_with_one_axis_name_draw_sixteen_keys():
    rng = om.Rng(key())
    inner = om.filter_vmap(rng, axis_size=4, axis_name="batch")
    assert distinct(om.filter_vmap(inner, axis_size=4, axis_name="batch")()) == 16


@pytest.mark.parametrize(
    ("outer", "inner", "expected"), [("split", "same", 2), ("same", "split", 3)]
)
@pytest.mark.full_run
def test_each_of_two_nested_maps_has_its_own_rng_mode(outer, inner, expected):
    draw = om.filter_vmap(om.Rng(key()), axis_size=3, rng=inner)
    assert distinct(om.filter_vmap(draw, axis_size=2, rng=outer)()) == expected


@each(MAIN)
@pytest.mark.full_run
def test_lanes_draw_the_same_whichever_transform_is_inside_or_outside(run):
    def noise(outer, inner):
        noisy = Noisy()
        mapped = om.filter_vmap(lambda x: inner(noisy, x))
        return outer(lambda x: jnp.diff(mapped(jnp.stack([x, x])))[0], f32(0)), noisy

    def eagerly(fn, x):
        return fn(x)

    expected = noise(eagerly, eagerly)
    assert expected[0] != 0
    assert_same(noise(run, eagerly), expected)
    assert_same(noise(eagerly, run), expected)


@pytest.mark.full_run
def test_a_warm_jitted_draw_still_differs_between_lanes():
    rng = om.Rng(key())
    draw = om.filter_jit(lambda: rng())
    before = jnp.stack([draw(), draw()])
    assert distinct(jnp.concatenate([before, om.filter_vmap(draw, axis_size=3)()])) == 5


@pytest.mark.full_run
def test_replicas_that_share_a_batch_draw_apart_for_each_example():
    streams = om.filter_vmap(om.Rng)(keys(2))
    draw = om.filter_vmap(lambda rng: om.filter_vmap(rng, axis_size=3)())
    assert distinct(jnp.stack([draw(streams), draw(streams)])) == 12


@pytest.mark.parametrize("copy", [om.pure, om.clone])
def test_copies_of_an_unmapped_rng_differ_between_lanes(copy):
    rng = om.Rng(key())
    assert distinct(om.filter_vmap(lambda: copy(rng)(), axis_size=3)()) == 3


def test_lanes_may_draw_different_numbers_of_keys_from_an_unmapped_rng():
    noisy = Noisy(0)
    maybe = om.filter_vmap(lambda go: om.filter_cond(go, noisy, lambda x: x, f32(0)))
    first, second = maybe(jnp.array([True, False])), maybe(jnp.array([True, True]))
    assert first[1] == 0
    assert len({*first.tolist(), *second.tolist()}) == 4


def test_a_write_to_unmapped_state_happens_once():
    pair = Pair(Counter(2), [])
    om.filter_vmap(lambda x: pair.right.append(pair.left(f32(3))))(f32([1, 2, 3]))
    assert (pair.left.calls, pair.right) == (1, [6])


@pytest.mark.parametrize("size", [1, 2])
@each(MAIN)
def test_a_write_to_unmapped_state_must_not_depend_on_the_lane(run, size):
    model = Pair(Noisy(), Total())
    phrases = "Total.total", "not mapped", "pmean"
    with refused(om.MutationError, *phrases, keeps=model):
        om.filter_vmap(lambda x: run(model.right, model.left(x)))(jnp.ones(size))


def test_a_write_under_a_predicate_that_depends_on_the_lane_raises():
    counter = Counter()
    with refused(om.MutationError, "Counter.calls", "not mapped", keeps=counter):
        om.filter_vmap(lambda x: om.filter_cond(x > 1, counter, abs, x))(f32([1, 2]))


def test_an_unmapped_array_of_a_mapped_module_must_not_depend_on_the_lane():
    pair = Pair(f32([1, 2]), Total())
    with refused(om.MutationError, "right.total", "not mapped", keeps=pair):
        om.filter_vmap(lambda p: p.right(p.left), PARAMS_ONLY)(pair)


def test_a_new_child_of_an_unmapped_module_must_not_depend_on_the_lane():
    box = Box()
    with refused(om.ObjmodError, "Gain.w", "lanes", keeps=box):
        om.filter_vmap(lambda x: setattr(box, "value", Gain(x)))(f32([1, 2]))


def test_a_new_child_that_is_stored_unmapped_and_returned_is_not_stacked_silently():
    box = Box()

    def fn(x):
        box.value = Gain(x)
        return box.value

    with refused(om.ObjmodError, "lanes", keeps=box):
        om.filter_vmap(fn)(f32([1, 2]))


def test_a_shared_batch_norm_with_an_axis_name():
    norm = nn.BatchNorm(1, axis_name="batch")
    for mean in (0.2, 0.38):
        assert_close(om.filter_vmap(norm, axis_name="batch")(f32([[1], [3]])), [[-1], [1]], 1e-4)
        assert_close(norm.running_mean, [mean])


@pytest.mark.full_run
def test_a_shared_batch_norm_without_an_axis_name():
    norm = nn.BatchNorm(1)
    with refused(om.MutationError, "BatchNorm.running_", "axis_name", keeps=norm):
        om.filter_vmap(norm)(f32([[[1], [2]], [[3], [4]]]))


def test_a_mean_over_one_of_two_maps_is_written_to_a_module_mapped_by_the_other():
    totals = Total(f32([0, 0]))

    def row(total, xs):
        om.filter_vmap(lambda x: total(jax.lax.pmean(x, "i")), axis_name="i")(xs)

    om.filter_vmap(row)(totals, f32([[1, 3], [10, 30]]))
    assert totals.total.tolist() == [2, 20]


def test_a_mapped_array_cannot_be_read_by_closure():
    box = Box(Counter([1, 2]))
    with refused(om.ObjmodError, "Counter.w", "mapped", "second route", keeps=box):
        om.filter_vmap(lambda m: m(box.value.w))(box.value)


def test_the_parent_of_a_mapped_module_may_be_held_and_passed():
    pair = Pair(Gain([1, 2]), Counter(3))
    ys = om.filter_vmap(lambda p, gain: pair.right(p.right(gain.w)), (None, 0))(pair, pair.left)
    assert (ys.tolist(), pair.right.calls) == ([9, 18], 2)


@pytest.mark.parametrize("axes", [(0, 1), (0, None), (None, 0)])
def test_one_module_cannot_have_two_axes(axes):
    gain = Gain(jnp.ones((2, 2)))
    with refused(om.ObjmodError, "in_axes.0", "in_axes.1", "om.clone", keeps=gain):
        om.filter_vmap(lambda a, b: a.w + b.w, axes)(gain, gain)


def test_one_module_twice_with_one_axis_is_one_module():
    total = Total(f32([0, 10]))
    ys = om.filter_vmap(lambda a, b: a(1.0) + b.value(1.0))(total, Box(total))
    assert (ys.tolist(), total.total.tolist()) == ([3, 23], [2, 12])


MISUSES = {
    "sizes differ": (lambda m: om.filter_vmap(Counter.__call__)(m, jnp.ones(3)), "0.w", "3", "2"),
    "nothing is mapped": (lambda m: om.filter_vmap(Counter.__call__, None)(m, 1.0), "axis_size"),
    "a scalar": (lambda m: om.filter_vmap(lambda p: p)(Pair(m, Gain())), "right.w", "om.Axes"),
    "too few axes": (lambda m: om.filter_vmap(Counter.__call__, (0,))(m, 1.0), "in_axes", "each"),
    "not an axis": (lambda m: om.filter_vmap(Counter.__call__, "i")(m, 1.0), "'i'", "om.Axes"),
    "unmatched": (
        lambda m: om.filter_vmap(Counter.__call__, om.Axes({om.Param: 0}))(m, 1.0),
        "calls",
        "`...`",
    ),
    "no axis out": (lambda m: om.filter_vmap(Counter.__call__, 0, None)(m, 1.0), "out_axes"),
    "axis out too big": (lambda m: om.filter_vmap(Counter.__call__, 0, 2)(m, 1.0), "axis 2"),
    "rng": (lambda m: om.filter_vmap(m, rng="shared"), "'shared'", '"split"', '"same"'),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuses_are_explained_and_change_nothing(name):
    misuse, *phrases = MISUSES[name]
    stacked = Counter([1, 2])
    with refused(om.ObjmodError, *phrases, keeps=stacked):
        misuse(stacked)


@pytest.mark.full_run
def test_a_map_with_no_lanes_has_empty_results():
    assert om.filter_vmap(Noisy())(jnp.zeros(0)).shape == (0,)
