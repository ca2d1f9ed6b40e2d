import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Noisy, Pair, assert_close, assert_same, f32, refused


def at_one(fn, y0, *args):
    return om.filter_odeint(fn, y0, [0, 1], *args, rtol=1e-6, atol=1e-6)[-1]


def drift(noisy):
    """With dy/dt equal to one uniform draw, y(1) is that draw."""
    return at_one(lambda y, t: noisy(0.0), 0.0)


class Decay(Box):
    def __call__(self, y, t):
        return self.value(y)


def test_exponential_decay_and_its_derivative_in_a_childs_weight():
    solve = om.filter_value_and_grad(lambda field: at_one(field, 1.0))
    field = Decay(Gain(-1))
    value, gradient = solve(field)
    assert_close([value, gradient.value.w], [0.36788, 0.36788])
    field.value.w = f32(0)
    assert_close(solve(field)[0], 1)


@pytest.mark.full_run
def test_a_pytree_with_arguments_matches_the_closed_form():
    def field(y, t, gain, name, shift):
        return {"v": -gain(y["x"]) + shift * t * len(name), "x": y["v"]}

    y0, ts, gain = {"x": f32([1, 2]), "v": f32([0, 0])}, f32([0, 0.5, 1]), Gain(2)
    found = om.filter_odeint(field, y0, ts, gain, "ab", f32(3), rtol=1e-6, atol=1e-6)
    t, w = ts[:, None], math.sqrt(2)
    assert list(found) == ["x", "v"]
    assert_close(found["x"], y0["x"] * np.cos(w * t) + 3 * t - 3 / w * np.sin(w * t))
    assert_close(found["v"], -w * y0["x"] * np.sin(w * t) + 3 - 3 * np.cos(w * t))


@pytest.mark.full_run
def test_gradients_reach_y0_the_times_and_the_arguments():
    def solve(y0, end, gain, scale):
        ts = jnp.stack([0, end])
        return om.filter_odeint(lambda y, t, m, s: s * m(y), y0, ts, gain, scale)[-1]

    y0, end, gain, scale = om.filter_grad(solve, (0, 1, 2, 3))(2.0, 1.0, Gain(-1), 1.0)
    assert_close([y0, end, gain.w, scale], np.array([1, -2, 2, -2]) / math.e, 1e-4)


def test_y0_may_be_a_module():
    solution = om.filter_odeint(lambda y, t: Gain(2 * t), Gain(1), [0.0, 1.0, 2.0])
    assert_close(solution.w, [1, 2, 5])


def test_noise_is_fixed_for_a_solve_and_fresh_for_the_next():
    noisy, twin = Noisy(), Noisy()
    solve = om.filter_jit(drift)
    found = [solve(noisy), solve(noisy)]
    assert_close(found, [om.pure(twin)(0.0), om.pure(twin)(0.0)])
    assert abs(found[0] - found[1]) > 1e-3
    assert_same(noisy, twin)


@pytest.mark.full_run
def test_noise_is_independent_across_lanes_and_the_same_in_the_backward_pass():
    def loss(noisy):
        def solve(y0):
            return at_one(lambda y, t: noisy.w * noisy(0.0), y0)

        ys = om.filter_vmap(solve)(jnp.zeros(3))
        return ys.sum(), ys

    gradient, ys = om.filter_grad(loss, has_aux=True)(Noisy(1))
    assert np.diff(np.sort(ys)).min() > 1e-3
    assert_close(gradient.w, ys.sum())


@pytest.mark.full_run
def test_the_field_may_read_integers_and_booleans_exactly_under_grad():
    def field(pair, y):
        big, flag = pair.right
        return jnp.where(flag, pair.left * (big - 2**30), 0) + 0 * y

    pair = Pair(f32(2), [jnp.int32(2**30 + 3), jnp.asarray(True)])
    value, gradient = om.filter_value_and_grad(lambda p: at_one(lambda y, t: field(p, y), 0.0))(
        pair
    )
    assert_close([value, gradient.left], [6, 3])


@pytest.mark.full_run
def test_replicas_are_solved_and_differentiated_at_once():
    solve = om.filter_value_and_grad(lambda field: at_one(field, 1.0))
    values, gradients = om.filter_vmap(solve)(Decay(Gain([-1, 0])))
    assert_close(values, [1 / math.e, 1])
    assert_close(gradients.value.w, [1 / math.e, 1])


def test_a_field_that_counts_its_calls_raises():
    field = Pair(Noisy(), Counter())
    with refused(om.MutationError, "right.calls", "filter_odeint", "outside", keeps=field):
        at_one(lambda y, t: field.right(field.left(y)), 1.0)


def test_a_field_cannot_change_structure():
    box = Box([])
    with refused(om.MutationError, "Box.value", "filter_odeint", keeps=box):
        at_one(lambda y, t: box.value.append(1) or y, 1.0)


def test_a_slope_of_the_wrong_shape_is_explained():
    noisy = Noisy([1, 2])
    with refused(om.StructureError, "y.x", "float32[2]", "float32[]", "y0", keeps=noisy):
        om.filter_odeint(lambda y, t: {"x": noisy(y["x"])}, {"x": 1.0}, [0, 1])


@pytest.mark.parametrize(
    "ts", [1.0, [], [0, 2, 1], [0, math.nan], [0, math.inf], [1.7e9, 1.7e9 + 1]], ids=str
)
def test_times_must_be_a_finite_vector_in_one_direction(ts):
    with refused(om.ObjmodError, "ts", "times"):
        om.filter_odeint(lambda y, t: y, 1.0, ts)


def test_integer_initial_values_are_solved_as_floats():
    assert_close(jax.jit(lambda: at_one(lambda y, t: 0.5, 1))(), 1.5)


def test_a_field_that_uses_a_ref_from_outside_is_refused():
    rate = jax.new_ref(f32(2))
    with refused(om.ObjmodError, "jax.Ref", "before the solve"):
        at_one(lambda y, t: -rate[...] * y, 1.0)


@pytest.mark.parametrize("activation", [abs, jax.nn.relu], ids=["plain", "with a custom rule"])
@pytest.mark.full_run
def test_a_field_may_make_a_ref_of_its_own(activation):
    def field(y, t):
        slope = jax.new_ref(activation(y))
        slope[...] *= -1
        return slope[...]

    assert_close(jax.value_and_grad(lambda y0: at_one(field, y0))(2.0), [2 / math.e, 1 / math.e])
