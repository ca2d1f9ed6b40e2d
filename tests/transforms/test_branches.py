import jax
import jax.numpy as jnp
import pytest

import objmod as om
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
)


def test_only_the_taken_branch_writes_and_draws():
    def program(cond, cell, total, go):
        return cond(go, lambda x: cell(cell(x)), lambda x: total(x) + cell.last, f32(1))

    def in_python(go, true_fn, false_fn, x):
        return true_fn(x) if go else false_fn(x)

    ours, eager = ((Cell(key=key()), Total()) for _ in range(2))
    jitted = om.filter_jit(program)
    for go in (True, False, False, True):
        for call in (program, jitted):
            result = call(om.filter_cond, *ours, jnp.asarray(go))
            assert_close(result, program(in_python, *eager, go))
            assert_same(ours, eager)


def test_each_branch_starts_from_the_state_before_the_call():
    total = Total(1.0)
    for go, expected in [(False, 101), (True, 111)]:
        assert om.filter_cond(go, lambda: total(10.0), lambda: total(100.0)) == expected


@pytest.mark.parametrize(("index", "taken"), [(-5, 0), (0, 0), (1, 1), (2, 2), (7, 2)])
def test_switch_clamps_its_index_and_takes_modules_as_branches(index, taken):
    counters = [Counter(w) for w in range(3)]
    assert om.filter_switch(index, counters, f32(1)) == taken
    assert [counter.calls for counter in counters] == [i == taken for i in range(3)]


def test_a_switch_with_one_branch_runs_it():
    counter = Counter(2)
    assert (om.filter_switch(5, [counter], f32(3)), counter.calls) == (6, 1)


def test_a_number_as_predicate_is_tested_against_zero():
    assert [om.filter_cond(x, lambda: 1, lambda: 0) for x in (0, 2, f32(-0.5))] == [0, 1, 1]


def test_operands_may_be_modules_and_static_values():
    def true_fn(counter, n, name):
        return counter, counter(f32(len(name * n)))

    counter = Counter(2)
    result = om.filter_cond(True, true_fn, lambda m, *_: (m, 0.0), counter, 2, "abc")
    assert (result, counter.calls) == ((counter, 12), 1)


@pytest.mark.parametrize("go", [True, False])
def test_results_may_be_numbers_new_modules_and_static_values(go):
    shared = Gain()

    def true_fn():
        return {"n": 1, "model": Pair(Gain(1), shared), "name": "text"}

    def false_fn():
        return {"name": "text", "model": Pair(Gain(0), shared), "n": 0}

    result = om.filter_cond(go, true_fn, false_fn)
    assert isinstance(result["n"], jax.Array)
    assert (result["n"], result["model"].left.w, result["name"]) == (go, go, "text")
    assert result["model"].right is shared


@pytest.mark.parametrize("go", [True, False])
def test_a_number_takes_the_dtype_of_the_other_branch(go):
    result = om.filter_cond(go, lambda: 0, lambda: jnp.full((), 0.5, jnp.bfloat16))
    assert (result.dtype, result) == (jnp.bfloat16, 0 if go else 0.5)


DISAGREEMENTS = {
    "shape": (lambda: f32([1]), lambda: f32([1, 2]), "float32[1]", "float32[2]"),
    "dtype": (lambda: f32(1), lambda: jnp.int32(1), "float32[]", "int32[]"),
    "a fraction and an integer": (lambda: 0.5, lambda: jnp.int32(1), "float32[]", "int32[]"),
    "static value": (lambda: "a", lambda: "b", "'a'", "'b'"),
    "None": (lambda: f32(1), lambda: None, "None"),
    "static field": (lambda: Box(1), lambda: Box(2), "y.value"),
    "existing modules": (lambda m=Gain(): m, lambda m=Gain(): m, "Gain"),
    "an existing and a new module": (lambda m=Gain(): m, Gain, "Gain"),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_branches_must_return_the_same_structure(name):
    first, second, *phrases = DISAGREEMENTS[name]
    counter = Counter()
    with refused(om.StructureError, "filter_cond", "at y", "the same", *phrases, keeps=counter):
        om.filter_cond(
            True, lambda x: {"x": counter(x), "y": first()}, lambda x: {"x": x, "y": second()}, 1.0
        )


def test_a_switch_needs_a_branch():
    with refused(om.ObjmodError, "filter_switch", "at least one"):
        om.filter_switch(0, [])


def test_a_bad_predicate_changes_nothing():
    counter = Counter()
    with refused(TypeError, "scalar", keeps=counter):
        om.filter_cond(jnp.ones(2, bool), counter, counter, f32(1))


def test_a_gradient_reaches_only_the_taken_branch():
    gradient = om.filter_grad(lambda p, go: om.filter_cond(go, p.left, p.right, f32(3)))
    pair = Pair(Counter(), Counter())
    assert om.state(gradient(pair, True)) == {"left.w": 3, "right.w": 0}
    assert om.state(gradient(pair, False)) == {"left.w": 0, "right.w": 3}
    assert (pair.left.calls, pair.right.calls) == (1, 1)


def test_each_lane_takes_its_own_branch():
    def choose(pair, index):
        return om.filter_switch(index, [pair.left, pair.right, abs], f32(1))

    pair = Pair(Counter([1, 2, 3]), Counter([10, 20, 30]))
    assert om.filter_vmap(choose)(pair, jnp.array([1, 0, 2])).tolist() == [10, 2, 1]
    assert (pair.left.calls.tolist(), pair.right.calls.tolist()) == ([0, 1, 0], [1, 0, 0])
