"""Solves with `solver=`."""

import pickle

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


def robertson(y, t, rate, xp=jnp):
    first, second = rate * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return xp.stack([-first, first - second, second])


@pytest.mark.full_run
def test_a_stiff_failure_names_a_solver_that_then_works_with_the_defaults():
    y0, ts = np.array([1.0, 0, 0]), [0, 1, 1e2, 1e5]
    with pytest.warns(om.SolveWarning, match="(?s)looks stiff.*Kvaerno5"):
        om.filter_odeint(robertson, y0, ts, 0.04)
    ys, stats = om.filter_odeint(robertson, y0, ts, 0.04, solver=diffrax.Kvaerno5(), stats=True)
    assert_near(ys, by_scipy(robertson, y0, 0.04, ts, "Radau", 1e-10), 1e-4)
    assert stats.steps == stats.solution.stats["num_accepted_steps"] < 1000
    assert np.isnan(stats.evaluations)


@pytest.mark.full_run
def test_an_implicit_solver_takes_few_steps_in_float32_at_any_rate():
    def run(rate):
        field = lambda y, t: rate * (jnp.cos(t) - y)  # noqa: E731
        return om.filter_odeint(field, 0.0, [0, 10], solver=diffrax.Kvaerno5(), stats=True)

    ys, stats = jax.jit(jax.vmap(run))(f32([9e4, 1e5, 1e7]))
    assert_near(ys[:, -1], np.cos(10), 1e-4)
    assert stats.steps.max() < 500


@pytest.mark.full_run
@pytest.mark.parametrize("solver", [diffrax.Bosh3(), diffrax.Kvaerno5()], ids=["Bosh3", "Kvaerno5"])
def test_a_weight_at_zero_has_its_gradient(solver):
    def end(a):
        field = lambda y, t: -0.1 * y + a * jnp.sin(5 * t)  # noqa: E731
        return solve(field, 1.0, [0, 10], solver=solver, tol=1e-5)[-1]

    exact = (0.1 * np.sin(50) - 5 * np.cos(50) + 5 * np.exp(-1)) / 25.01
    assert_near(jax.grad(jax.jit(end))(0.0), exact, 1e-3)


@pytest.mark.full_run
def test_a_state_at_rest_has_its_gradient():
    def end(y0):
        return solve(decay, y0, [0, 1], 5.0, solver=diffrax.Tsit5(), tol=1e-5)[-1]

    assert_near(jax.jit(jax.grad(end))(0.0), np.exp(-5), 1e-4)


@pytest.mark.full_run
def test_the_implicit_adjoint_gives_the_gradient_of_a_steady_state():
    def steady(supply):
        options = {
            "adjoint": diffrax.ImplicitAdjoint(),
            "event": diffrax.Event(diffrax.steady_state_event()),
        }
        return solve(
            lambda y, t: supply - y**2,
            1.0,
            [0, np.inf],
            tol=1e-4,
            solver=diffrax.Bosh3(),
            **options,
        )[-1]

    assert_near(jax.value_and_grad(steady)(4.0), (2, 0.25), 1e-3)


@pytest.mark.full_run
def test_the_direct_adjoint_and_a_span_of_no_length_have_their_gradients():
    def end(rate, ts):
        options = {
            "solver": diffrax.Euler(),
            "dt0": 1 / 8,
            "adjoint": diffrax.DirectAdjoint(),
            "mxstep": 15,
        }
        return om.filter_odeint(decay, 1.0, ts, rate, **options)[-1]

    gradient = jax.jit(jax.grad(end, (0, 1)))
    assert_near(gradient(1.0, jnp.array([0.0, 1]))[0], -((7 / 8) ** 7), 1e-5)
    assert_near(gradient(2.0, jnp.ones(2)), (0, np.array([2, -2])), 1e-5)


@pytest.mark.full_run
def test_forward_mode_names_the_adjoint_that_has_it():
    def slope(**options):
        end = lambda rate: solve(decay, 1.0, [0, 1], rate, solver=diffrax.Bosh3(), **options)[-1]  # noqa: E731
        return jax.jit(jax.jacfwd(end))(1.0)

    with refused(om.ObjmodError, "diffrax.ForwardMode()"):
        slope()
    assert_near(slope(adjoint=diffrax.ForwardMode()), -1 / np.e, 1e-4)


@pytest.mark.full_run
def test_a_backward_solve_gives_its_event_the_true_time_and_finds_its_breaks():
    event = diffrax.Event(lambda t, y, args, **_: t - 0.3, optimistix.Newton(1e-6, 1e-6))
    options = {"solver": diffrax.Euler(), "dt0": 0.25, "event": event, "stats": True}
    _, stats = om.filter_odeint(lambda y, t: 1.0 * (abs(t - 0.6) < 0.01), 0.0, [1, 0], **options)
    assert_near((stats.t, stats.y, stats.reason), (0.3, -0.02, 1), 1e-5)


def test_a_layer_does_not_train_its_solvers_settings():
    steps = diffrax.ClipStepSizeController(diffrax.PIDController(1e-4, 1e-4), jump_ts=f32([0.5]))
    layer = nn.NeuralODE(
        Gain(-1), autonomous=True, solver=diffrax.Tsit5(), stepsize_controller=steps
    )
    assert list(om.state(layer, om.Param)) == ["field.w"]
    layer.event = diffrax.Event(Cooling(Gain(1), f32(1)).is_cool)
    for held in (layer, pickle.loads(pickle.dumps(layer))):
        assert list(om.state(held, om.Buffer)) == ["_options.stepsize_controller.jump_ts"]
        assert [path.split(".")[:2] for path in om.state(held, om.Param)][1:] == [
            ["_options", "event"]
        ] * 2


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
        return om.filter_odeint(lambda y, t: 1.0, 0.0, [0, 9], **options)[1].solution.ts[-1]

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
        {"solver": diffrax.Tsit5(), "rtol": 1e-2},
        {"solver": diffrax.Heun(), "dt0": 1},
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

    ys, stats = om.filter_odeint(field, 1.0, [1, 0, 0], hmax=1 / 64, stats=True, **options)
    jax.effects_barrier()
    assert_near(ys, np.exp([0, 1, 1]), 1e-2)
    assert stats.steps >= 64
    assert_near(stats.evaluations, len(asked), 0)


@pytest.mark.full_run
def test_a_layer_takes_a_solver_and_gains_no_array():
    layer = nn.NeuralODE(Gain(-1), autonomous=True, solver=diffrax.Bosh3(), dt0=f32(0.1))
    y, stats = om.filter_jit(layer)(1.0, stats=True)
    assert_near((y, stats.steps), (1 / np.e, 10), 1e-4)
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
