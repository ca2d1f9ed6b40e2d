"""What every transform promises: the results and the state of eager Python, or an error."""

import functools
import types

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
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    key,
    refused,
    unchanged,
)
from tests.transforms.once import CALLS, CONTROL_FLOW, MAIN, ONCE, each

GLOBAL = HELPERS_GLOBAL = None


def helper(x):
    return HELPERS_GLOBAL(x)


def assert_as_in_eager(run, build, program, repeats=3):
    """Repeats reach a cached trace, and then the warm path of jit."""
    ours, eager = build(), build()
    fn = functools.partial(program, ours)
    for _ in range(repeats):
        assert_close(run(fn, f32(3)), program(eager, f32(3)))
        assert_same(ours, eager)


@each(ONCE)
def test_results_draws_and_writes_are_those_of_eager_python(run):
    assert_as_in_eager(run, lambda: Cell(key=key()), lambda cell, x: cell(cell(x)))


@each(ONCE)
def test_a_write_comes_back_once_by_every_route(run, monkeypatch):
    counters = [Counter(2) for _ in range(8)]
    closure, holder = counters[0], types.SimpleNamespace(model=counters[1])
    method, partial = counters[2].__call__, functools.partial(counters[3])
    child = Box({"a": [counters[4]]})
    monkeypatch.setitem(globals(), "GLOBAL", counters[5])
    monkeypatch.setitem(globals(), "HELPERS_GLOBAL", counters[6])

    def fn(x, default=counters[7]):
        routes = closure, holder.model, method, partial, child.value["a"][0], GLOBAL, helper
        return sum(route(x) for route in (*routes, default))

    for calls in (1, 2):
        assert run(fn, f32(1)) == 16
        assert [counter.calls for counter in counters] == [calls] * 8


@each(ONCE)
def test_two_routes_to_one_module_see_each_others_writes(run):
    total = Total()
    pair = Pair(total, Box(total))
    assert run(lambda x: total(x) + pair.left(x) + pair.right.value(x), f32(1)) == 1 + 2 + 3
    assert total.total == 3


@each(ONCE)
def test_the_body_runs_once_and_sees_the_callers_own_objects(run):
    counter, seen = Counter(), []
    box = Box([counter])

    def fn(x):
        seen.append((box.value[0] is counter, counter in box.value, id(box)))
        return counter(x)

    run(fn, f32(1))
    assert seen == [(True, True, id(box))]
    assert box.value[0] is counter


@pytest.mark.full_run(but="jit")
@each(MAIN, "outer")
@each(MAIN | {"while_loop": ONCE["while_loop"], "jvp": ONCE["jvp"]}, "inner")
def test_transforms_nest(outer, inner):
    total, runs = Total(), []

    def innermost(x):
        runs.append(None)
        return total(x)

    def middle(x):
        total(f32(10))
        return inner(innermost, f32(1)) * x + total(f32(100))

    assert outer(middle, f32(2)) == 11 * 2 + 111
    assert (total.total, len(runs)) == (111, 1)


def test_the_body_runs_once_however_deep_the_nesting():
    counter, runs = Counter(2), []

    def fn(x):
        runs.append(None)
        return counter(x)

    for run in [*MAIN.values()] * 2:
        fn = functools.partial(run, fn)
    assert fn(f32(3)) == 6
    assert (counter.calls, len(runs)) == (1, 1)


@each(MAIN, "outer")
@each({name: ONCE[name] for name in ("jit", "vmap", "scan")}, "inner")
def test_a_module_built_inside_one_transform_is_written_inside_another(outer, inner):
    def fn(x):
        total = Total(x)
        inner(total, x)
        return total(x)

    assert outer(fn, f32(1)) == 3


def edit_containers(box, x):
    items = box.value["items"]
    items[0], items[1] = items[1] + x, items[0]
    box.value["pair"] = box.value["pair"][::-1]
    box.value["sum"] += items[0]
    items.reverse()
    return box.value["items"][0]


@each(ONCE)
def test_edits_in_place_come_back(run):
    def build():
        return Box({"sum": f32(0), "pair": (f32(1), f32(2)), "items": [f32(3), f32(4)]})

    assert_as_in_eager(run, build, edit_containers)


@each(MAIN)
def test_arrays_can_be_swapped_copied_and_reset(run):
    def program(modules, x):
        first, second, third, total = modules
        first.w, second.w = second.w, first.w
        third.w = first.w
        before, total.total = total.total, 0.0
        return before + x

    assert_as_in_eager(run, lambda: [Gain(1), Gain(2), Gain(3), Total(5.0)], program)


@each(MAIN)
def test_numpy_and_weakly_typed_values_come_back_as_stored_arrays(run):
    pair = Pair([f32(0), f32(0)], f32(0))

    def fn(x):
        pair.left = [np.ones((), np.float32), jnp.asarray(2.0)]
        pair.right = np.full((), 3, np.float32)
        return x

    run(fn, f32(0))
    arrays = [*pair.left, pair.right]
    assert arrays == [1, 2, 3]
    assert all(isinstance(array, jax.Array) and not array.weak_type for array in arrays)


@each(MAIN)
def test_split_merge_update_and_clone_work_inside(run):
    def program(counter, x):
        copy = om.merge(*om.split(counter))
        y = om.clone(copy)(copy(x))
        om.update(counter, om.state(copy, om.Buffer), {"w": counter.w + 1})
        return y

    assert_as_in_eager(run, Counter, program)


@each(MAIN)
def test_what_is_only_read_keeps_its_very_arrays(run):
    pair = Pair(Gain(), {"cell": Cell(key=key()), "items": [f32(1)]})
    with unchanged(pair):
        run(lambda x: pair.left(x) + pair.right["cell"].rng.key.size, f32(1))


def reshape_everything(pair, x):
    pair.left["count"] += 1
    pair.left["cache"] = jnp.stack([x] * pair.left["count"])
    pair.left.pop("gone", None)
    pair.left["layers"].append(Counter(x))
    pair.left["layers"].reverse()
    pair.right = Pair(pair, pair.left["layers"][0])
    return pair.right.right(x)


@each(CALLS)
def test_changes_of_structure_come_back(run):
    def build():
        return Pair({"count": 0, "gone": f32(1), "cache": None, "layers": [Gain()]})

    assert_as_in_eager(run, build, reshape_everything, repeats=2)


@each(CALLS)
def test_an_existing_module_that_is_moved_stays_itself(run):
    counter, source, target = Counter(), Box(), Box([])
    source.value = counter

    def fn(x):
        target.value.append(source.value)
        source.value = None
        return counter(x)

    run(fn, f32(1))
    assert (source.value, target.value, counter.calls) == (None, [counter], 1)


CHANGES = {
    "static value": ({"a": 1}, lambda: {"a": 2}),
    "None to an array": ({"a": None}, lambda: {"a": f32(1)}),
    "shape": ({"a": np.float32([1])}, lambda: {"a": f32([1, 2])}),
    "dtype": ({"a": np.float32([1])}, lambda: {"a": jnp.ones(1, int)}),
    "length": ([], lambda: [f32(1)]),
    "new child": (None, Gain),
}


@pytest.mark.parametrize("transform", ["while_loop", "cond", "switch"])
@pytest.mark.parametrize("change", CHANGES)
def test_while_loops_and_branches_must_keep_structure(transform, change):
    before, after = CHANGES[change]
    pair = Pair(Counter(), Box(before))

    def fn(x):
        pair.right.value = after()
        return pair.left(x)

    phrases = "right.value", f"filter_{transform}", "keep structure", "outside"
    with refused(om.StructureError, *phrases, keeps=pair):
        CONTROL_FLOW[transform](fn, f32(1))


def test_the_error_points_into_a_container():
    box = Box({"rate": 1, "other": f32(1)})
    with refused(om.StructureError, "value.rate", "1", "2", keeps=box):
        ONCE["cond"](lambda x: box.value.update(rate=2) or x, f32(1))


@each(CONTROL_FLOW)
def test_a_change_of_structure_that_is_undone_is_allowed(run):
    pair = Pair(nn.Dropout(0.5, key=key()), [])

    def fn(x):
        pair.right.append(pair.eval().left(x))
        return pair.train().right.pop()

    with unchanged(pair):
        assert run(fn, f32(3)) == 3


@each(ONCE)
def test_an_error_rolls_every_write_back(run):
    pair = Pair(Cell(key=key()), [f32(1)])

    def fn(x):
        pair.right.append(pair.left(x))
        pair.left = None
        raise ZeroDivisionError

    with unchanged(pair), pytest.raises(ZeroDivisionError):
        run(fn, f32(1))
    pair.left(f32(1))
    assert pair.left.calls == 1


# In plain JAX too, an error caught from `jax.checkpoint` trips the leak checker.
@each(MAIN | {"checkpoint": pytest.param(MAIN["checkpoint"], marks=pytest.mark.leaks_by_itself)})
def test_an_error_caught_inside_rolls_back_only_the_inner_transform(run):
    total = Total()

    def failing(x):
        total(x)
        raise ZeroDivisionError

    @om.filter_jit
    def outer():
        total(f32(1))
        with pytest.raises(ZeroDivisionError):
            run(failing, f32(10))
        total(f32(100))

    outer()
    assert total.total == 101


@each(MAIN)
def test_an_array_read_beforehand_is_just_a_value(run):
    gain = Gain(2)
    before = gain.w

    def fn(x):
        gain.w *= 5
        return before * x

    assert (run(fn, f32(3)), gain.w) == (6, 10)


@each(MAIN)
def test_transforms_work_with_jit_disabled(run):
    with jax.disable_jit():
        assert_as_in_eager(run, Counter, Counter.__call__, repeats=2)


@each(MAIN)
def test_a_function_that_hides_a_module_cannot_be_stored_from_inside(run):
    box, gain = Box([]), Gain()

    def fn(x):
        box.value.append(lambda x: gain(x))
        return x

    with refused(om.ObjmodError, "Box.value", "closes over a module", keeps=box):
        run(fn, f32(1))


@pytest.mark.leaks_by_itself  # the closure is a real leak, which the checker reports first
@pytest.mark.parametrize("transform", [om.filter_jit, om.filter_vmap])
def test_a_module_cannot_leave_with_a_function_that_closes_over_a_tracer(transform):
    with refused(om.ObjmodError, "Box.value", "trace"):
        transform(lambda scale: Box(lambda x: scale * x))(f32([1]))
