"""Loops and branches under `jax.disable_jit` and `jax.debug_nans`."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Pair, Total, f32, refused, unchanged
from tests.transforms.once import CONTROL_FLOW, each


@pytest.fixture
def no_jit():
    with jax.disable_jit():
        yield


def test_each_step_of_a_loop_sees_concrete_values(no_jit):
    total, seen = Total(), []

    def step(carry, x):
        seen.append((float(carry), float(x), float(total(x))))
        return carry + x

    om.filter_scan(lambda carry, x: (step(carry, x), None), 0, np.float32([1, 2]), reverse=True)
    om.filter_fori_loop(3, 5, lambda index, carry: step(carry, index), 0)
    om.filter_while_loop(lambda carry: carry < 2, lambda carry: step(carry, 1), 0)
    assert seen == [(0, 2, 2), (2, 1, 3), (0, 3, 6), (3, 4, 10), (0, 1, 11), (1, 1, 12)]


def test_only_the_chosen_branch_runs(no_jit):
    assert om.filter_cond(-0.5, float, lambda _: 1 / 0, f32(3)) == 3
    assert om.filter_switch(7, [lambda _: 1 / 0, float], f32(3)) == 3


def test_a_loop_of_no_steps_gives_its_carry_and_empty_ys(no_jit):
    counter = Counter()
    final, ys = om.filter_scan(lambda h, x: (counter(h), x), 1.0, jnp.ones((0, 2)))
    assert (final, ys.shape, counter.calls) == (1, (0, 2), 0)
    assert om.filter_fori_loop(2, 2, lambda index, _: float(index), 1.0) == 1


def test_numbers_among_the_ys_are_stacked_only_if_they_differ(no_jit):
    assert om.filter_scan(lambda c, x: (c, 7), None, f32([1, 2]))[1] == 7
    assert om.filter_scan(lambda c, x: (c, float(x)), None, f32([1, 2]))[1].tolist() == [1, 2]


@pytest.mark.parametrize("length", [1, 2])
def test_modules_among_the_ys_are_stacked_as_in_a_compiled_scan(no_jit, length):
    def step(gain, layer):
        return Gain(layer(gain.w)), (gain, layer, captured)

    layers, captured = Counter([2, 3][:length]), Gain()
    _, (history, *others) = om.filter_scan(step, Gain(1), layers)
    assert (history.w.tolist(), others) == ([1, 2][:length], [layers, captured])
    assert layers.calls.tolist() == [1] * length


@each(CONTROL_FLOW)
def test_an_error_still_undoes_the_writes(no_jit, run):
    counter = Counter()
    with unchanged(counter), pytest.raises(ZeroDivisionError):
        run(lambda x: (counter(x), 1 / 0), f32(1))


def test_a_derivative_keeps_the_predicate_concrete(no_jit):
    def power(gain):
        return om.filter_while_loop(lambda x: bool(x < 5), gain, 1.0)

    assert om.filter_grad(power)(Gain(2)).w == 12


def test_a_predicate_that_comes_to_differ_between_lanes_is_staged(no_jit):
    def count(tests, stride):
        return om.filter_while_loop(lambda x: (tests(1.0) > 0) & (x < 3), lambda x: x + stride, 0.0)

    tests = Total(f32([0, 0]))
    assert om.filter_vmap(count)(tests, f32([1, 2])).tolist() == [3, 4]
    assert tests.total.tolist() == [4, 3]


def test_steps_whose_ys_cannot_be_stacked_raise(no_jit):
    counter = Counter()
    with refused(om.StructureError, "y is float32[1]", "float32[2]", keeps=counter):
        om.filter_scan(lambda h, n: (counter(h), jnp.ones(int(n))), 1.0, f32([1, 2]))


class Log(Box):
    def __call__(self, x):
        return jnp.log(x)


@each(CONTROL_FLOW)
@pytest.mark.parametrize("is_jit_disabled", [False, True])
@pytest.mark.full_run(but="True-switch")
def test_a_nan_raises_at_the_line_that_made_it(run, is_jit_disabled):
    model = Pair(Counter(), Log())
    raises = pytest.raises(FloatingPointError)
    with jax.disable_jit(is_jit_disabled), jax.debug_nans(True), unchanged(model), raises as caught:
        run(lambda x: model.right(model.left(x)), f32(-1))
    assert "return jnp.log(x)" in [frame.line for frame in traceback.extract_tb(caught.tb)]
    assert "Raised in the module at Pair.right (Log)." in caught.value.__notes__
