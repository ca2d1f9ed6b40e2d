"""Solves with `solver=`."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest

import objmod as om
from objmod import nn
from tests.counting import compilations
from tests.models import Counter, Gain, Noisy, Pair, assert_same, f32, refused
from tests.ode.problems import assert_near, by_scipy, decay, solve

pytestmark = pytest.mark.leaks_by_itself


@pytest.mark.full_run
def test_a_stiff_system(x64):
    def robertson(y, t, rate, xp=jnp):
        first, second = rate * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return xp.stack([-first, first - second, second])

    y0, ts = np.array([1.0, 0, 0]), [0, 1, 1e2, 1e4]
    ys, stats = solve(robertson, y0, ts, 0.04, tol=1e-9, solver=diffrax.Kvaerno5(), stats=True)
    assert_near(ys, by_scipy(robertson, y0, 0.04, ts, "Radau", 1e-10), 1e-6)
    assert stats.steps == stats.solution.stats["num_accepted_steps"] < 1000
    assert np.isnan(stats.evaluations)


class Cooling(om.Module):
    rate: Gain
    threshold: jax.Array

    def is_cool(self, t, y, args, **_):
        return y["heat"] - args[0] * self.threshold

    def __call__(self):
        event = diffrax.Event(self.is_cool, optimistix.Newton(1e-6, 1e-6))
        ys, stats = solve(
            lambda y, t, _: {"time": 1.0, "heat": self.rate(y["heat"])},
            {"time": 0.0, "heat": 1.0},
            [0, 0.1, 50],
            0.5,
            solver=diffrax.Tsit5(),
            event=event,
            stats=True,
        )
        return stats.solution.ts[-1], (ys["time"], stats.ok)


@pytest.mark.full_run
def test_an_event_has_a_threshold_that_can_be_learned():
    model = Cooling(Gain(-2), f32(0.5))
    step = om.filter_jit(om.filter_value_and_grad(Cooling.__call__, has_aux=True))
    for threshold in (0.5, 0.1):
        model.threshold = f32(threshold)
        (time, (times, ok)), grads = step(model)
        exact = -np.log(threshold / 2) / 2
        assert_near(
            (time, grads.threshold, grads.rate.w), (exact, -0.5 / threshold, exact / 2), 1e-3
        )
        assert_near(times, np.array([0, 0.1, np.nan]), 1e-6)
        assert ok


@pytest.mark.full_run
def test_an_eager_event_sees_an_edit():
    def end():
        options = {"solver": diffrax.Euler(), "dt0": 1.0, "event": event, "stats": True}
        return solve(lambda y, t: 1.0, 0.0, [0, 9], **options)[1].solution.ts[-1]

    limit = om.Shared(2.5)
    event = diffrax.Event(lambda t, y, args, **_: y > limit.value)
    first = end()
    limit.value = f32(4.5)
    assert (first, end()) == (3, 5)


@pytest.mark.full_run
def test_the_backsolve_adjoint_with_fixed_noise_and_one_write():
    def loss(model):
        def field(y, t):
            return model.left(0.0) * model.right(y)

        options = {"solver": diffrax.Tsit5(), "adjoint": diffrax.BacksolveAdjoint()}
        return solve(field, 1.0, [2, 1.5, 1], writes="once", **options).sum()

    model, twin = Pair(Noisy(), Counter(1)), Noisy()
    value, grads = om.filter_jit(om.filter_value_and_grad(loss))(model)
    exponents = -om.pure(twin)(0.0) * np.array([0, 0.5, 1])
    exact = np.exp(exponents).sum(), (exponents * np.exp(exponents)).sum()
    assert_near((value, grads.right.w), exact, 1e-4)
    assert_same(model.left, twin)
    assert model.right.calls == 1


@pytest.mark.full_run
def test_a_backward_solve_that_fails_raises():
    def end(y0):
        options = {"solver": diffrax.Tsit5(), "adjoint": diffrax.BacksolveAdjoint()}
        return solve(decay, y0, [0, 5], mxstep=12, **options)[-1]

    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(jax.jit(jax.grad(end))(0.0))  # `y` rests, but its adjoint does not


@pytest.mark.parametrize(
    "options",
    [
        {"solver": diffrax.Tsit5()},
        {"solver": diffrax.Heun()},
        {"solver": diffrax.Euler(), "dt0": 1},
    ],
    ids=["Tsit5", "Heun", "Euler"],
)
@pytest.mark.full_run
def test_padded_times_hmax_and_the_count_of_evaluations(options):
    asked = []

    def field(y, t):
        jax.debug.callback(asked.append, t)
        return -y

    ys, stats = solve(field, 1.0, [1, 0, 0], tol=1e-2, hmax=1 / 64, stats=True, **options)
    jax.effects_barrier()
    assert_near(ys, np.exp([0, 1, 1]), 1e-2)
    assert stats.steps >= 64
    assert_near(stats.evaluations, np.nan if "dt0" in options else len(asked), 0)


def test_a_layer_takes_a_solver_and_gains_no_array():
    layer = nn.NeuralODE(Gain(-1), autonomous=True, solver=diffrax.Bosh3(), dt0=f32(0.1))
    y, stats = om.filter_jit(layer)(1.0, stats=True)
    assert_near(y, 1 / np.e, 1e-4)
    assert stats.solution.result == diffrax.RESULTS.successful
    assert list(om.state(layer)) == ["field.w"]


@pytest.mark.full_run
def test_a_repeated_eager_solve_sees_new_weights_without_compiling():
    def end(scale):
        return solve(lambda y, t: scale * gain(y), 1.0, [0, 1], solver=diffrax.Bosh3())[-1]

    gain = Gain(-1)
    first = end(1)
    gain.w = f32(-2)
    with compilations() as found:
        second = end(1)
    assert found == []
    assert_near((first, second, end(0.25)), tuple(np.exp([-1, -2, -0.5])), 1e-4)


def test_a_write_raises_as_with_the_default_solver():
    counter = Counter()
    with refused(om.MutationError, "Counter.calls", 'writes="once"', keeps=counter):
        solve(lambda y, t: counter(y), 1.0, [0, 1], solver=diffrax.Tsit5())
