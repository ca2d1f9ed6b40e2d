"""A solve that fails gives NaN, a warning or an error, by our solver and by Diffrax's."""

import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Counter, Noisy, Pair, refused, unchanged
from tests.ode.problems import assert_near, decay, solve

NAN = math.nan
SOLVERS = pytest.mark.parametrize(
    "solver",
    [None, pytest.param(diffrax.Tsit5(), marks=pytest.mark.leaks_by_itself)],
    ids=["default", "diffrax"],
)


def decay_until(y, t, rate, end):
    return jnp.where(t > end, jnp.nan, 0) - rate * y


@SOLVERS
@pytest.mark.full_run(but="default")
def test_a_field_that_turns_nan_gives_the_earlier_values_and_a_warning(solver):
    with pytest.warns(om.SolveWarning, match=r"at t = (1|0\.9999\d*):") as caught:
        ys, stats = solve(decay_until, 1.0, [0, 0.5, 5], 1.0, 1.0, stats=True, solver=solver)
    assert_near((ys, stats.t, stats.y), (np.array([1, math.exp(-0.5), NAN]), 1, 1 / math.e), 1e-5)
    assert not stats.ok
    assert [warning.filename for warning in caught] == [solve.__code__.co_filename]


@SOLVERS
@pytest.mark.full_run(but="default")
def test_mxstep_limits_the_steps_between_two_times(solver):
    with pytest.warns(om.SolveWarning, match="mxstep"):
        ys, stats = solve(decay, 1.0, [0, 10], mxstep=3, stats=True, solver=solver)
    assert_near(ys, np.array([1, NAN]), 0)
    assert stats.steps + stats.rejected == 3
    _, stats = solve(decay, 1.0, np.linspace(0, 10, 50), mxstep=3, stats=True, solver=solver)
    assert stats.ok
    assert stats.steps > 10


@pytest.mark.parametrize(
    ("fn", "y0", "cause"),
    [
        (lambda y, t: y**2, 1.0, "too short"),
        (lambda y, t: -0.5 / y, 1.0, "too short"),
        (lambda y, t: 1 / (1 - t) ** 2, 1.0, "too short|not finite"),
        (lambda y, t: jnp.log(y), -1.0, "t = 0: y or its slope is not finite"),
        (lambda y, t: 3e38, 0.0, "not finite"),
    ],
    ids=["blow-up", "infinite slope", "pole", "NaN at once", "overflow"],
)
@pytest.mark.full_run(but="blow-up")
def test_no_solve_steps_over_a_singularity(fn, y0, cause):
    for tol in (1e-4, 1.4e-8):
        with pytest.warns(om.SolveWarning, match=cause):
            assert_near(solve(fn, y0, [0, 0, 2], tol=tol), np.array([y0, y0, NAN]), 0)


@SOLVERS
@pytest.mark.full_run(but="default")
def test_traced_times_and_limits_that_cannot_be_used_give_nan(solver):
    def lane(ts, tol, hmax):
        ys, stats = solve(decay, 1.0, ts, tol=tol, hmax=hmax, stats=True, solver=solver)
        return ys, stats.ok

    ts = np.float32([[0, 1, 2], [0, 2, 1], [0, NAN, 2], *[[0, 1, 2]] * 3])
    tol, hmax = np.float32([1e-5, 1e-5, 1e-5, -1, NAN, 1e-5]), np.float32([1, 1, 1, 1, 1, 0])
    ys, ok = jax.jit(jax.vmap(lane))(ts, tol, hmax)
    assert ok.tolist() == [True] + [False] * 5
    assert_near(ys, np.array([np.exp(-ts[0]), *[[NAN] * 3] * 5]), 1e-4)


@SOLVERS
@pytest.mark.full_run
def test_only_the_derivatives_of_unreached_values_are_nan(solver):
    def path(point):
        return solve(decay, point[0], [0, 0.01, 50], point[1], mxstep=5, solver=solver)

    exact = np.array([[1, 0], [math.exp(-0.01), -0.01 * math.exp(-0.01)], [NAN, NAN]])
    assert_near(jax.jit(jax.jacrev(path))(jnp.ones(2)), exact, 1e-5)
    if solver is None:
        assert_near(
            jax.jvp(path, (jnp.ones(2),), (jnp.array([1.0, -1]),))[1], exact @ [1, -1], 1e-5
        )


@pytest.mark.full_run
def test_second_derivatives_of_unreached_values_are_nan():
    def path(rate):
        return solve(decay, 1.0, [0, 0.5, 200], rate, mxstep=8, hmax=0.5)

    assert_near(jax.jit(jax.jacrev(jax.jacrev(path)))(0.0), np.array([0, 0.25, NAN]), 1e-5)


@pytest.mark.full_run
def test_a_failed_lane_harms_neither_the_others_nor_a_loss_that_leaves_it_out():
    def loss(rate, y0s, is_masked):
        def lane(y0, end):
            return solve(decay_until, y0, [0, 1], rate, end, stats=True)

        ys, stats = jax.vmap(lane)(y0s, np.float32([9, 0.5, 9]))
        return jnp.sum(jnp.where(stats.ok | ~is_masked, ys[:, -1], 0) ** 2), ys[:, -1]

    gradient, y0s = jax.jit(jax.grad(loss, (0, 1), has_aux=True)), np.float32([1, 1, NAN])
    slope = 2 * math.exp(-2)
    gradients, ys = gradient(1.0, y0s, True)
    assert_near(
        (gradients, ys), (-slope, np.array([slope, 0, 0]), np.array([1 / math.e, NAN, NAN])), 1e-5
    )
    assert_near(gradient(1.0, y0s, False)[0], (NAN, np.array([slope, NAN, NAN])), 1e-5)


def thrower(model, end, solver=None):
    def field(y, t):
        return model.left(0.0) - model.right(y)

    ts = jnp.stack([0, end])
    return solve(field, 1.0, ts, mxstep=6, throw=True, writes="once", solver=solver)[-1]


@SOLVERS
@pytest.mark.full_run(but="default")
def test_throw_raises_and_changes_nothing(solver):
    model = Pair(Noisy(), Counter())
    with refused(om.SolveError, "at t = ", "mxstep", keeps=model):
        thrower(model, 50.0, solver)


@pytest.mark.full_run
def test_throw_raises_under_an_eager_map_and_gradient():
    model = Pair(Noisy(), Counter())
    with refused(om.SolveError, "1 of 2 lanes", "[1]", "mxstep", keeps=model):
        om.filter_vmap(om.filter_grad(thrower), (None, 0))(model, jnp.array([0.01, 50]))


@pytest.mark.full_run
def test_compiled_code_raises_when_it_runs_and_changes_nothing():
    model = Pair(Noisy(), Counter())
    step = om.filter_jit(om.filter_vmap(om.filter_grad(thrower, 1), (None, 0)))
    for calls in (1, 2):
        assert jnp.isfinite(step(model, jnp.array([0.01, 0.02]))).all()
        assert model.right.calls == calls
    with unchanged(model), pytest.raises(Exception, match=r"SolveError: filter_odeint .*mxstep"):
        jax.block_until_ready(step(model, jnp.array([0.01, 50])))


@pytest.mark.full_run
def test_times_too_coarse_for_the_solve_make_it_fail():
    def run(ts, rate):
        return om.filter_odeint(decay, 1e-6, ts, rate, rtol=1e-5, atol=1e-13, stats=True)[1].ok

    assert not jax.jit(run)(np.float32([86400, 86400 + 1 / 64]), 200.0)
    assert not jax.jit(run)(np.int32([1_700_000_000, 1_700_000_001]), 1.0)


def test_a_complex_slope_for_a_real_state_raises():
    with refused(TypeError, "y.x", "complex64", "Make y0 complex"):
        solve(lambda y, t: {"x": 1j * y["x"]}, {"x": 1.0}, [0, 1])


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"rtol": -1}, "rtol is -1"),
        ({"atol": NAN}, "atol is nan"),
        ({"rtol": 0, "atol": 0}, "both 0"),
        ({"rtol": [1e-3, 1e-3]}, "one number"),
        ({"hmax": 0}, "above 0"),
        ({"mxstep": 0}, "mxstep is 0"),
        ({"checkpoints": 0}, "checkpoints is 0"),
        ({"checkpoints": math.inf}, "checkpoints is inf"),
        ({"writes": "keep"}, '"once"'),
        ({"max_steps": 4}, "'max_steps'"),
        ({"solver": "rk4"}, "not a Diffrax solver"),
        ({"solver": diffrax.Tsit5(), "saveat": diffrax.SaveAt(t1=True)}, "'saveat'"),
        ({"solver": diffrax.Euler()}, "dt0"),
        ({"solver": diffrax.Euler(), "dt0": 0}, "dt0 is 0"),
        ({"solver": diffrax.Euler(), "dt0": 1, "rtol": 1e-3}, "would ignore rtol"),
        ({"solver": diffrax.SemiImplicitEuler(), "dt0": 1}, "several terms"),
        ({"solver": diffrax.Tsit5(), "event": om.Event(decay)}, "own solver"),
        ({"atol": [1e-3, 1e-3]}, "pytree like y0"),
    ],
    ids=lambda x: x if isinstance(x, str) else ",".join(x),
)
def test_a_bad_option_is_named(options, phrase):
    noisy = Noisy()
    with refused(om.ObjmodError, phrase, keeps=noisy):
        om.filter_odeint(lambda y, t: noisy(y), 1.0, [0, 1], **options)
