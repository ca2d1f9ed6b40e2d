"""Events, against the closed forms of a bouncing ball and a thermostat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Counter, Gain, refused
from tests.ode.problems import assert_like, assert_near, decay, solve

MOST = 6


def fall(y, t):
    return y[1], -2.0


def bounce(height, restitution, end, floor=0.0, most=MOST, **options):
    event = om.Event(
        lambda y, t: y[0] - floor, lambda y, t: (y[0], -restitution * y[1]), max_events=most
    )
    ts = end * jnp.array([0, 0.6, 1])
    return om.filter_odeint(fall, (height + floor, 0.0), ts, event=event, stats=True, **options)


def exact_bounce(height, restitution, end):
    """The heights at the three times, and the times of the bounces."""
    speeds = 2 * height**0.5 * restitution ** np.arange(1, MOST + 1)
    times = height**0.5 + jnp.cumsum(speeds) - speeds
    ts = end * jnp.array([0, 0.6, 1])
    ages = ts[:, None] - times
    flights = jnp.where((ages >= 0) & (ages < speeds), speeds * ages - ages**2, 0)
    return jnp.where(ts < times[0], height - ts**2, flights.sum(1)), jnp.where(
        times < end, times, jnp.nan
    )


BALLS = np.array([[1, 0.8, 4.5], [2, 0.9, 1], [0.3, 0.7, 2.5], [4, 0.5, 4.3]])


def test_lanes_bounce_different_numbers_of_times():
    (heights, _), stats = jax.jit(jax.vmap(bounce))(*BALLS.T)
    assert_near((heights, stats.event_ts), jax.vmap(exact_bounce)(*BALLS.T), 2e-5)
    assert np.isfinite(stats.event_ts).sum(1).tolist() == [3, 0, 5, 2]
    assert stats.ok.all()


@pytest.mark.full_run
def test_both_modes_in_the_height_the_restitution_and_the_last_time(x64):
    def ours(*ball):
        (heights, _), stats = bounce(*ball, checkpoints=3)
        return heights, stats.event_ts

    def in_lanes(fn):
        return lambda shift: jax.tree.map(jnp.nan_to_num, jax.vmap(fn)(*(BALLS + shift).T))

    assert_like(in_lanes(ours), in_lanes(exact_bounce), np.zeros(3), 1e-7)


@pytest.mark.full_run
def test_a_second_derivative_through_bounces(x64):
    def ours(ball):
        (heights, _), stats = bounce(*ball, 4.5)
        return heights[-1] + stats.event_ts[2]

    def exact(ball):
        heights, times = exact_bounce(*ball, 4.5)
        return heights[-1] + times[2]

    assert_near(jax.jit(jax.hessian(ours))(BALLS[0, :2]), jax.hessian(exact)(BALLS[0, :2]), 1e-6)


@pytest.mark.full_run
def test_endless_bounces_fail_and_never_fall_through_the_floor():
    restitutions, floors = np.meshgrid(np.linspace(0, 0.7, 71), [0, 0.1, 1, 3, -30])
    run = jax.vmap(lambda restitution, floor: bounce(1.0, restitution, 20.0, floor, most=100))
    (heights, _), stats = jax.jit(run)(restitutions.ravel(), floors.ravel())
    assert stats.reason.tolist() == [8] * floors.size
    assert np.isnan(heights[:, 1:]).all()
    assert_near(stats.y[0], floors.ravel(), 1e-4)
    with pytest.warns(om.SolveWarning, match="max_events"):
        bounce(1.0, 0.9, 20.0, most=2)


@pytest.mark.full_run
def test_an_event_without_a_reset_ends_the_solve_with_derivatives():
    def ours(point):
        event = om.Event(lambda y, t: y - point[1])
        ys, stats = solve(decay, 1.0, [0, 0.1, 9], point[0], event=event, stats=True, throw=True)
        return ys[1], stats.t, stats.event_ts[0], stats.y, ys[2]

    def exact(point):
        time = -jnp.log(point[1]) / point[0]
        return jnp.exp(-0.1 * point[0]), time, time, point[1], jnp.nan * point.sum()

    assert_like(ours, exact, jnp.array([2, 0.25]), 1e-4)


@pytest.mark.parametrize("direction", [-1, 0, 1])
@pytest.mark.full_run
def test_crossings_that_change_nothing_are_each_counted_once(direction):
    """`y` is a polynomial, so it would allow one step for all of them."""
    event = om.Event(lambda y, t: jnp.sin(5 * y) - 0.99, lambda y, t: y, direction, max_events=12)
    _, stats = solve(lambda y, t: 1.0, 0.0, [0, 5], event=event, stats=True)
    rises = (np.arcsin(0.99) + 2 * np.pi * np.arange(4)) / 5
    falls = rises + 2 * np.arccos(0.99) / 5
    expected = np.sort([*rises[: 4 * (direction >= 0)], *falls[: 4 * (direction <= 0)]])
    assert_near(stats.event_ts[: len(expected) + 1], np.append(expected, np.nan), 1e-5)


@pytest.mark.full_run
def test_a_thermostat_with_a_mode_learns_its_threshold_beside_a_dose():
    class Band(om.Module):
        threshold: Gain

        def __call__(self, y, t):
            return y["heat"] - self.threshold(y["mode"])

    event = om.Event(Band(Gain(1)), lambda y, t: y | {"mode": -y["mode"]})
    options = {
        "event": event,
        "breaks": [0.5],
        "at_break": lambda y, i: y | {"heat": y["heat"] + 0.25},
    }
    layer = nn.NeuralODE(lambda y, t: {"heat": y["mode"], "mode": 0.0}, **options)

    def end(layer):  # it turns at w - 1/4 and 3 w - 1/4, and then rises from -w
        return layer({"heat": 0.0, "mode": 1.0}, [0, 3.5])["heat"][-1]

    value, gradient = om.filter_jit(om.filter_value_and_grad(end))(layer)
    assert_near((value, *om.state(gradient, om.Param).values()), (-0.25, -4), 1e-4)


@pytest.mark.parametrize(
    ("event", "phrases"),
    [
        (lambda _: om.Event(lambda y, t: jnp.ones(2)), ("condition", "float32[2]", "scalar")),
        (lambda _: om.Event(lambda y, t: y > 0), ("condition", "bool", "crosses zero")),
        (lambda _: om.Event(lambda y, t: y, lambda y, t: (y, y)), ("reset", "shapes of y0")),
        (lambda counter: om.Event(lambda y, t: counter(y)), ("Counter.calls", "condition")),
        (lambda _: om.Event(1.0), ("Event.condition",)),
        (lambda _: om.Event(decay, direction=2), ("-1, 0 or 1",)),
        (lambda _: om.Event(decay, max_events=0), ("max_events",)),
        (lambda _: decay, ("Pass an om.Event",)),
    ],
    ids=["vector", "flag", "reset", "write", "number", "direction", "max_events", "function"],
)
def test_a_bad_event_is_explained(event, phrases):
    counter = Counter()
    with refused(om.ObjmodError, *phrases, keeps=counter):
        om.filter_odeint(decay, 1.0, [0, 1], event=event(counter))


@pytest.mark.full_run
def test_a_condition_that_jumps_across_zero_has_a_time_and_no_derivative():
    def time(speed, leap):
        event = om.Event(lambda y, t: (1 - leap) * (y - 1) + leap * jnp.sign(y - 1))
        return solve(lambda y, t: speed, 0.0, [0, 3], event=event, stats=True)[1].t

    found = jax.jit(jax.vmap(jax.value_and_grad(time), (None, 0)))(2.0, jnp.array([0, 0.5, 1]))
    assert_near(found, (np.full(3, 0.5), np.array([-0.25, np.nan, np.nan])), 1e-5)
