"""The values of solves, against closed forms, matrix exponentials and SciPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import objmod as om
from objmod.ode.step import interpolate, take_step
from tests.ode.problems import STANDARD, assert_near, by_scipy, decay, solve, van_der_pol


def test_a_step_has_order_five_and_its_interpolant_and_error_estimate_order_four(x64):
    def field(y, t, _, xp=jnp):
        return van_der_pol(y, t, 1.0, xp) + xp.cos(2 * t)

    @jax.jit
    def one_step(y0, h):
        def slope(y, t):
            return [field(y[0], t, None)]

        t0 = jnp.float64(0.3)
        step = take_step(slope, [y0], t0, t0 + h, slope([y0], t0))
        return step.y1[0], interpolate(step, t0 + 0.4 * h)[0], step.error[0]

    def errors(h):
        y0 = np.array([1.0, 0.5])
        _, inside, end = by_scipy(field, y0, None, [0.3, 0.3 + 0.4 * h, 0.3 + h])
        return np.linalg.norm(np.array(one_step(y0, h)) - [end, inside, [0, 0]], axis=1)

    # The error of a single step is of one order more than the method.
    orders = np.log2(errors(0.04) / errors(0.02)) - 1
    assert np.all(orders > [4.8, 3.8, 3.8]), orders
    assert np.all(orders[1:] < 4.3), orders


@pytest.mark.parametrize("name", STANDARD)
@pytest.mark.full_run(but="orbit")
def test_the_error_follows_the_tolerance(name, x64):
    fn, y0, parameter, ts = STANDARD[name]
    exact, tolerances = by_scipy(fn, y0, parameter, ts), np.array([1e-4, 1e-7, 1e-10])
    found = jax.vmap(lambda tol: solve(fn, np.array(y0), ts, parameter, tol=tol))(tolerances)
    errors = (np.abs(found - exact) / (1 + np.abs(exact))).max((1, 2))
    # The tolerance bounds each step's error. They add up, and an orbit or chaos makes them grow.
    assert np.all(errors < 200 * tolerances), errors / tolerances
    assert np.all(errors[1:] < errors[:-1] / 30), errors


@pytest.mark.full_run
def test_a_complex_linear_system_matches_the_matrix_exponential_at_many_times(x64):
    random = np.random.default_rng(0)
    matrix, y0 = random.normal(size=(3, 3, 2)) @ [1, 1j], random.normal(size=(3, 2)) @ [1, 1j]
    ts = np.sort(random.uniform(0, 2, 300))
    ys, stats = solve(lambda y, t: matrix @ y, y0, ts, tol=1e-8, stats=True)
    assert_near(ys, np.stack([expm(matrix * (t - ts[0])) @ y0 for t in ts]), 1e-6)
    assert stats.steps < 100


def test_a_trial_step_that_is_not_finite_is_rejected():
    ts = np.array([0, 10, 100, 1000.0])
    ys, stats = solve(lambda y, t: -(y**1.5), 1.0, ts, tol=1e-3, stats=True)
    assert_near(ys, 4 / (ts + 2) ** 2, 1e-3)
    assert stats.ok
    assert stats.rejected > 0


@pytest.mark.full_run
def test_hmax_finds_a_brief_pulse():
    def pulse(y, t):
        return jnp.exp(-(((t - 50) / 0.3) ** 2))

    assert_near(solve(pulse, 0.0, [0, 100], tol=1e-5, hmax=0.5)[-1], 0.3 * np.pi**0.5, 1e-4)


@pytest.mark.full_run
def test_the_defaults_meet_1e_5_in_float32():
    ts = np.linspace(0, 30, 7)
    ys = om.filter_odeint(lambda y, t: (y[1], -y[0], jnp.cos(3 * t)), (0.0, 1.0, 0.0), ts)
    assert np.abs(np.array(ys) - [np.sin(ts), np.cos(ts), np.sin(3 * ts) / 3]).max() < 1e-5


def test_each_array_has_its_own_tolerance():
    def field(y, t):
        return {"image": jnp.zeros(3072), "small": 1e-5 * jnp.cos(10 * t)}

    y0, atol = (
        {"image": jnp.ones(3072), "small": 0.0},
        {"small": 1e-10, "image": np.full(3072, 1.0)},
    )
    ys = om.filter_odeint(field, y0, [0, 3], rtol=1e-4, atol=atol)
    assert_near(1e6 * ys["small"][-1], np.sin(30), 3e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.full_run(but="cuda")
def test_products_are_precise_below_a_tolerance_of_1e_3_unless_the_user_chose(platform):
    def precisions(**options):
        run = jax.jit(lambda y: om.filter_odeint(lambda y, t: product(y), y, [0, 1], **options))
        text = run.trace(jnp.eye(2)).lower(lowering_platforms=(platform,)).as_text()
        return set(re.findall(r"dot_general.*precision = \[(\w+)", text))

    product = om.filter_jit(lambda y: y @ y)
    assert (precisions(rtol=1e-3), precisions()) == ({"DEFAULT"}, {"HIGHEST"})
    with jax.default_matmul_precision("high"):
        assert precisions() == {"HIGH"}


def test_times_run_either_way_and_may_repeat():
    ts = np.array([[1, 0.5, 0.5, 0], [0, 0, 0.5, 0.5], [2, 2, 2, 2], [-3, -2, -1, 1]], np.float32)
    ys = np.stack([solve(decay, 1.0, each) for each in ts])
    assert_near(ys, np.exp(ts[:, :1] - ts), 1e-5)
    np.testing.assert_array_equal(ys[:, 1:] == ys[:, :-1], np.diff(ts) == 0)
    assert_near(solve(decay, 1.0, [1, 0])[-1], np.e, 1e-5)


@pytest.mark.full_run
def test_one_time_gives_y0():
    value, (by_y0, by_ts) = jax.value_and_grad(lambda y, ts: solve(decay, y, ts).sum(), (0, 1))(
        2.0, jnp.array([3.0])
    )
    assert (value, by_y0, by_ts) == (2, 1, 0)


@pytest.mark.full_run
def test_a_late_start_and_a_tiny_scale_of_time_are_solved():
    assert_near(solve(lambda y, t: 1 - y, 0.0, [1e4, 1e4 + 1], tol=1e-4)[-1], 1 - 1 / np.e, 1e-4)
    assert_near(solve(decay, 1.0, [0, 1e-12], 1e12)[-1], 1 / np.e, 1e-5)


@pytest.mark.full_run
def test_the_field_is_never_asked_beyond_the_times_and_each_evaluation_is_counted():
    asked = []

    def field(y, t):
        jax.debug.callback(asked.append, t)
        return -(y**1.5)

    def end(y0):
        ys, stats = solve(field, y0, [1, 300], tol=1e-3, stats=True)
        return ys[-1], stats

    for run in (end, lambda y0: jax.vjp(end, y0, has_aux=True)[::2]):
        asked.clear()
        _, stats = run(1.0)
        jax.effects_barrier()
        assert stats.evaluations == len(asked) > 6 * (stats.steps + stats.rejected)
        assert (min(asked), max(asked)) == (1, 300)


@pytest.mark.full_run
def test_a_zero_atol_and_an_empty_array_are_accepted():
    y0 = jnp.array([1.0, 0]), jnp.zeros(0)
    ys, _ = om.filter_odeint(lambda y, t: (-y[0], y[1]), y0, [0, 20], rtol=1e-5, atol=0)
    np.testing.assert_allclose(ys[-1], [np.exp(-20), 0], rtol=1e-3)


@pytest.mark.full_run
def test_the_dtype_follows_y0(x64):
    y0 = [jnp.ones((), dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64)]
    seen = []

    def field(y, t):
        seen.extend(x.dtype for x in y)
        return [-jnp.float64(1) * x for x in y]

    ys = om.filter_odeint(field, y0, np.float32([0, 1]))
    assert [y.dtype for y in ys] == seen == [y.dtype for y in y0]
    for y, tolerance in zip(ys, (4e-3, 1e-6, 1e-7, 1e-6), strict=True):
        assert_near(y[-1].astype(complex), 1 / np.e, tolerance)
