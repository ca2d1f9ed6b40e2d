"""Fields that compare, round or look up the time, whose breaks the solver must find by itself."""

import itertools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import objmod as om
from objmod import nn
from tests.models import key, refused
from tests.ode.problems import assert_like, assert_near, solve

END = 10.0
TABLE = np.array([0.5, -1, 2, 0, 1, -2, 0.3, 1.5])
KNOTS = np.array([0, 0.1, 0.15, 1.1, 2.0])


@jax.jit
def in_helper(t, a, b):
    return jax.lax.cond(t > a, lambda: jnp.where(t <= a + b, t, 0.0), lambda: 0.0)


def in_scan(t, a, b):
    def add(total, start):
        return total + ((t >= start) & (t < start + b)), None

    return jax.lax.scan(add, 0.0, a + np.arange(2.0))[0]


def every(period, *offsets):
    return [n * period + offset for n in range(int(END / period) + 1) for offset in offsets]


# Each input has a place `a` and a small width `b`. It is given in JAX, in NumPy, and by its breaks.
INPUTS = [
    (
        lambda t, a, b: jnp.abs(t - a) < b,
        lambda t, a, b: abs(t - a) < b,
        lambda a, b: [a - b, a + b],
    ),
    (
        lambda t, a, b: jnp.heaviside(b * b - (t - a) ** 2, 0.5),
        lambda t, a, b: abs(t - a) < b,
        lambda a, b: [a - b, a + b],
    ),
    (lambda t, a, b: t % a < b, lambda t, a, b: t % a < b, lambda a, b: every(a, 0, b)),
    (
        lambda t, a, b: jnp.asarray(TABLE)[(t / a + b).astype(int)],
        lambda t, a, b: TABLE[int(t / a + b)],
        lambda a, b: every(a, -a * b),
    ),
    (
        lambda t, a, b: jnp.interp(t, a + KNOTS, b * TABLE[:5], 0.0, 0.0),
        lambda t, a, b: np.interp(t, a + KNOTS, b * TABLE[:5], 0, 0),
        lambda a, b: a + KNOTS,
    ),
    (
        lambda t, a, b: jnp.maximum(1 - jnp.abs(t - a) / b, 0),
        lambda t, a, b: max(1 - abs(t - a) / b, 0),
        lambda a, b: [a - b, a, a + b],
    ),
    (
        lambda t, a, b: jnp.cos(2 * np.pi * t / a) > jnp.cos(b),
        lambda t, a, b: np.cos(2 * np.pi * t / a) > np.cos(b),
        lambda a, b: every(a, -a * b / 2 / np.pi, a * b / 2 / np.pi),
    ),
    (in_helper, lambda t, a, b: t * (a < t <= a + b), lambda a, b: [a, a + b]),
    (
        in_scan,
        lambda t, a, b: (a <= t < a + b) + 1.0 * (a + 1 <= t < a + 1 + b),
        lambda a, b: [a, a + b, a + 1, a + 1 + b],
    ),
]


def driven(y, t, settings, side=0, xp=jnp):
    drive = sum(c * each[side](t, a, b) for each, (a, b, c) in zip(INPUTS, settings, strict=True))
    return drive * (1 + 0.3 * xp.sin(y)) - 0.1 * y


def piece_by_piece(settings, ts):
    edges = [t for each, (a, b, _) in zip(INPUTS, settings, strict=True) for t in each[2](a, b)]
    edges = sorted({*ts, *[t for t in edges if 0 < t < END]}, reverse=ts[0] > ts[-1])
    found = {ts[0]: 0.0}
    for t0, t1 in itertools.pairwise(edges):
        low, high = min(t0, t1) + 1e-13, max(t0, t1) - 1e-13

        def field(t, y, low=low, high=high):
            return driven(y, min(max(t, low), high), settings, 1, np)

        found[t1] = solve_ivp(field, (t0, t1), [found[t0]], "DOP853", rtol=1e-12, atol=1e-13).y[
            0, -1
        ]
    return np.array([found[t] for t in ts])


def random_cases(count):
    """Each input is off in half of the cases, so that `y` often rests before a brief one."""
    random, shape = np.random.default_rng(0), (count, len(INPUTS))
    scales = random.normal(size=shape) * (random.uniform(size=shape) < 0.5)
    settings = np.stack([random.uniform(2, 8, shape), random.uniform(0.02, 0.3, shape), scales], -1)
    ts = np.array([[0, random.uniform(1, 9), END][:: (-1) ** lane] for lane in range(count)])
    return settings, ts, random.normal(size=settings.shape)


def assert_right_in_random_cases(modes, **options):
    def lane(settings, ts, nudge):
        def path(settings):
            return solve(driven, 0.0, ts, settings, tol=1e-10, **options)

        if "forward" in modes:
            ys, slopes = jax.jvp(path, (settings,), (nudge,))
        ys, pull_back = jax.vjp(path, settings)
        slope = jnp.vdot(pull_back(np.ones(3))[0], nudge)
        return ys, slope, slopes.sum() if "forward" in modes else slope

    cases = random_cases(6)
    found = jax.jit(jax.vmap(lane))(*cases)
    for settings, ts, nudge, ys, *slopes in zip(*cases, *found, strict=True):
        above, below = (piece_by_piece(settings + h * nudge, ts) for h in (1e-6, -1e-6))
        assert_near(ys, (above + below) / 2, 1e-7)
        assert_near(slopes, [(above - below).sum() / 2e-6] * 2, 1e-5)


@pytest.mark.full_run
def test_random_breaks_in_lanes_and_both_directions_match_scipy(x64):
    assert_right_in_random_cases(("forward", "reverse"), checkpoints=8)


@pytest.mark.full_run
@pytest.mark.leaks_by_itself
def test_random_breaks_through_diffrax_match_scipy(x64):
    assert_right_in_random_cases(("reverse",), solver=diffrax.Tsit5())


@pytest.mark.full_run
def test_a_brief_infusion_is_found_and_its_edges_get_gradients():
    def end(edges):
        return om.filter_odeint(
            lambda y, t: 1.0 * (t > edges[0]) * (t < edges[1]) - 0.1 * y, 0.0, [0, 24]
        )[-1]

    def exact(edges):
        return 10 * jnp.diff(jnp.exp(-0.1 * (24 - edges)))[0]

    edges = jnp.array([8, 8.5])
    assert_near(jax.jit(jax.value_and_grad(end))(edges), jax.value_and_grad(exact)(edges), 1e-6)


@pytest.mark.full_run
def test_switches_that_flip_together_each_get_their_own_gradient():
    """All four times are equal, as when they are initialized, and one is that of a constant."""

    def end(lags):
        def field(y, t):
            return jnp.where(t >= lags, np.float32([1, 2, 3]), 0) + jnp.where(t < 0.5, 7.0, 0) - y

        return solve(field, jnp.zeros(3), [0, 1])[-1].sum()

    assert_near(jax.jit(jax.grad(end))(jnp.full(3, 0.5)), -np.exp(-0.5) * np.arange(1, 4), 1e-5)


@pytest.mark.full_run
def test_the_second_derivative_in_a_switching_time(x64):
    def end(x):
        return solve(
            lambda y, t: jnp.where(t * t < x, -y, t) + jax.nn.relu(t - 2 * x),
            1.0,
            [0, 2],
            tol=1e-10,
        )[-1]

    def exact(x):
        return jnp.exp(-(x**0.5)) + (4 - x) / 2 + (2 - 2 * x) ** 2 / 2

    assert_near(jax.jit(jax.hessian(end))(0.6), jax.hessian(exact)(0.6), 1e-7)


@pytest.mark.full_run
def test_a_surrogate_gradient_is_not_counted_twice():
    def end(lag):
        soft = lambda t: 0.25 * (t - lag)  # noqa: E731
        return solve(
            lambda y, t: soft(t) + jax.lax.stop_gradient((t > lag) - soft(t)), 0.0, [0, 1]
        )[-1]

    assert_near(jax.jit(jax.value_and_grad(end))(0.3), (0.7, -0.25), 1e-5)


@pytest.mark.full_run
def test_the_nearest_sample_is_looked_up_with_gradients_in_the_times_of_the_samples():
    def end(times):
        field = lambda y, t: jnp.array([1.0, 4, 2])[jnp.argmin(abs(t - times))]  # noqa: E731
        return solve(field, 0.0, [0, 3])[-1]

    found = jax.jit(jax.value_and_grad(end))(jnp.array([0.0, 1, 2]))
    assert_near(found, (7.5, np.array([-1.5, -0.5, 1])), 1e-5)


def test_a_path_of_50_knots_takes_few_evaluations():
    ts = jnp.linspace(0, 1, 50)
    xs = np.cumsum(0.15 * np.random.default_rng(0).normal(size=50), dtype=np.float32)
    path = diffrax.LinearInterpolation(ts, jnp.asarray(xs))
    ys, stats = solve(lambda y, t: y * path.derivative(t), 1.0, ts, tol=1e-4, stats=True)
    assert_near(ys, np.exp(xs - xs[0]), 1e-5)
    assert stats.evaluations < 700


@pytest.mark.full_run
def test_a_layers_activations_are_not_breaks_but_as_many_windows_are():
    weights, biases = np.random.default_rng(0).normal(size=(2, 128)).astype(np.float32)
    starts = np.linspace(0.1, 0.9, 128, dtype=np.float32)

    def embedded(y, t):
        return jnp.mean(jax.nn.leaky_relu(t * weights + biases) + jax.nn.softplus(t * weights))

    def windows(y, t):
        return jnp.sum(jnp.maximum(1 - jnp.abs(t * np.full(128, 1024.0) - 1024 * starts), 0))

    assert solve(embedded, 0.0, [-3, 3], tol=1e-4, stats=True)[1].steps < 15
    assert_near(solve(windows, 0.0, [0, 1])[-1], 1 / 8, 1e-4)


@pytest.mark.parametrize("solver", [None, diffrax.Tsit5()], ids=["default", "diffrax"])
@pytest.mark.leaks_by_itself
@pytest.mark.full_run(but="default")
def test_a_narrow_smooth_pulse_can_be_declared(solver):
    def pulse(y, t):
        return jnp.exp(-(((t - 50) / 0.05) ** 2)) / 0.05

    ys = solve(pulse, 0.0, [0, 100], tol=1e-5, breaks=[np.nan, 50, 200], solver=solver)
    assert_near(ys[-1], np.pi**0.5, 3e-4)


@pytest.mark.full_run
def test_a_table_behind_a_callback_is_looked_up_and_never_differentiated():
    def end(rate):
        def field(y, t):
            return jax.pure_callback(np.sin, jax.typeof(t), t) * (t < 2) - rate * y

        return solve(field, 0.0, [0, 3])[-1]

    def exact(rate):
        at_two = (rate * jnp.sin(2) - jnp.cos(2) + jnp.exp(-2 * rate)) / (1 + rate**2)
        return at_two * jnp.exp(-rate)

    assert_near(jax.value_and_grad(end)(1.0), jax.value_and_grad(exact)(1.0), 1e-5)


@pytest.mark.full_run
def test_gradients_of_weights_at_zero_are_within_100_tolerances(x64):
    """Each lane has random frequencies. `y` is linear in time, or decays slowly."""
    random, tol = np.random.default_rng(0), 1e-6
    frequencies, phases = random.uniform(1, 12, (2, 12, 3))
    rates = 0.1 * (np.arange(12) % 2)

    def gradients(frequencies, phases, rate):
        def of_time(weights):
            field = lambda y, t: weights @ jnp.sin(frequencies * t + phases) - rate * y  # noqa: E731
            return solve(field, 1.0, [0, 10], tol=tol)[-1]

        def of_clock(weights):
            field = lambda y, t: (weights @ jnp.sin(frequencies * y[1] + phases) - rate * y[0], 1.0)  # noqa: E731
            return solve(field, (1.0, 0.0), [0, 10], tol=tol)[0][-1]

        return jax.grad(of_time)(np.zeros(3)), jax.jacfwd(of_clock)(np.zeros(3))

    growth = rates[:, None] + 1j * frequencies
    exact = (np.exp(1j * phases - 10 * rates[:, None]) * np.expm1(10 * growth) / growth).imag
    assert_near(jax.jit(jax.vmap(gradients))(frequencies, phases, rates), (exact, exact), 100 * tol)


@pytest.mark.full_run
def test_a_relu_correction_whose_last_layer_is_zero():
    mlp = nn.MLP(2, 1, 32, 1, jax.nn.relu, key=key())
    mlp.layers[-1].weight *= 0
    mlp.layers[-1].bias *= 0

    def end(mlp):
        ys, stats = solve(
            lambda y, t: mlp(jnp.stack([y, t]))[0], 1.0, [-5, 5], tol=1e-5, stats=True
        )
        return ys[-1], stats.steps

    def exact(mlp):
        return jnp.trapezoid(
            mlp(jnp.stack([np.ones(2001), np.linspace(-5, 5, 2001)], 1))[:, 0], dx=0.005
        )

    found, steps = om.filter_jit(om.filter_grad(end, has_aux=True))(mlp)
    assert_near(found, om.filter_grad(exact)(mlp), 1e-2)
    assert steps < 200


def thermostat(point, outside=30.0):
    """It heats quickly below the threshold, and otherwise tends to the temperature outside."""
    threshold, power = point

    def field(y, t):
        return jnp.where(y < threshold, power, 0) + 0.5 * (outside - y)

    return field


def exact_thermostat(point):
    threshold, limit = point[0], 30 + 2 * point[1]
    return 30 + (threshold - 30) * jnp.exp(-1.0) * (limit - 15) / (limit - threshold)


@pytest.mark.full_run
def test_a_thermostat_has_the_gradient_in_its_threshold():
    def end(point):
        return solve(thermostat(point), 15.0, [0, 1, 2])[-1]

    assert_like(end, exact_thermostat, jnp.array([20.0, 10]), 1e-3)


@pytest.mark.full_run
def test_a_batch_of_thermostats_in_one_system_has_the_gradient_of_each():
    def ends(points):  # the first ten switch at the same time
        return solve(thermostat(points), jnp.full(24, 15.0), [0, 2])[-1]

    points = jnp.stack([jnp.maximum(jnp.linspace(15, 24, 24), 18.6), jnp.full(24, 10.0)])
    gradient = jax.jit(jax.grad(lambda points: ends(points).sum()))(points)
    assert_near(gradient, jax.grad(lambda points: exact_thermostat(points).sum())(points), 1e-3)


@pytest.mark.full_run
def test_more_jumps_in_a_step_than_fit_give_nan_and_as_many_kinks_do_not():
    def end(jump):
        field = lambda y, t: jnp.where(y < 1, 1.0, 2 * y - 1 + jump)  # noqa: E731
        return solve(field, jnp.zeros(800), [0, 2], tol=1e-4)[-1].mean()

    gradient = jax.jit(jax.grad(end))
    first = jax.grad(lambda x: solve(thermostat((x, 10)), jnp.full(800, 15.0), [0, 2])[-1, 0])
    assert np.isnan(jax.jit(first)(20.0))
    assert_near(gradient(0.0), np.expm1(2) / 2, 1e-2)


@pytest.mark.full_run
def test_one_heater_among_many_rooms_that_have_none_has_its_gradient():
    def ends(threshold):  # all the rooms reach it at once, and the heated one is examined last
        field = lambda y, t: 1 + jnp.where(y < threshold, heaters, 0)  # noqa: E731
        return solve(field, jnp.zeros(12).at[-1].set(-1), [0, 2], tol=1e-4)[-1].sum()

    heaters = jnp.zeros(12).at[-1].set(1)
    assert_near(jax.jit(jax.grad(ends))(1.0), 0.5, 1e-2)


@pytest.mark.full_run
def test_a_thermostat_that_chatters_has_a_value_and_no_gradient():
    def end(point):
        return solve(thermostat(point, outside=10.0), 15.0, [0, 2], tol=1e-4)[-1]

    value, gradient = jax.jit(jax.value_and_grad(end))(jnp.array([20.0, 10]))
    assert_near((value, gradient[0]), (20, np.nan), 1e-2)


@pytest.mark.full_run
@pytest.mark.leaks_by_itself
def test_no_other_method_gives_a_thermostat_a_wrong_gradient():
    def gradient(**options):
        end = lambda point: om.filter_odeint(thermostat(point), 15.0, [0, 2], **options)[-1]  # noqa: E731
        return jax.jit(jax.grad(end))(point)

    point = jnp.array([20.0, 10])
    assert_near(gradient(method="heun", steps=2000), jax.grad(exact_thermostat)(point), 5e-3)
    assert np.isnan(gradient(solver=diffrax.Bosh3())[0])
    with refused(om.ObjmodError, "BacksolveAdjoint", "jumps"):
        gradient(solver=diffrax.Bosh3(), adjoint=diffrax.BacksolveAdjoint())
