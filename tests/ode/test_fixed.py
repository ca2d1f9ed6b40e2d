"""Fixed steps, with and without Brownian noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Counter, Gain, Noisy, Pair, key, refused
from tests.ode.problems import assert_like, assert_near, by_fixed_steps, by_scipy, decay


def forced_pendulum(y, t, force, xp=jnp):
    return y[1], force * xp.cos(t) - xp.sin(y[0])


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("heun", 2), ("rk4", 4), ("leapfrog", 2)]
)
@pytest.mark.full_run(but="leapfrog")
def test_the_order_of_each_method(method, order, x64):
    def end(ts):  # padding takes the place of half the steps, so that one program does for both
        ys = om.filter_odeint(forced_pendulum, (1.0, 0.0), ts, 0.5, method=method, steps=40)
        return jnp.stack(ys)[:, -1]

    found = jax.vmap(end)(np.array([[0, 2, 2], [0, 1, 2.0]]))
    errors = np.linalg.norm(found - by_scipy(forced_pendulum, [1, 0], 0.5, [0, 2])[-1], axis=1)
    assert abs(np.log2(errors[0] / errors[1]) - order) < 0.1


@pytest.mark.full_run
def test_leapfrog_keeps_the_energy_for_5000_units_of_time():
    ts = np.linspace(0, 5000, 501)
    q, p = om.filter_odeint(forced_pendulum, (1.0, 0.0), ts, 0.0, method="leapfrog", steps=100)
    assert np.abs(p**2 / 2 - np.cos(q) + np.cos(1)).max() < 2e-3


@pytest.mark.parametrize("checkpoints", [3, 32])
@pytest.mark.full_run
def test_values_and_derivatives_are_those_of_a_hand_written_scan(checkpoints):
    def field(y, t, rate):
        return jnp.sin(t) - rate * y**2

    def ours(x):
        options = {"method": "rk4", "steps": 11, "checkpoints": checkpoints}
        return om.filter_odeint(field, x[0], x[1] * np.float32([0, 0.5, 1]), x[2], **options)[-1]

    def by_hand(x):
        return by_fixed_steps(lambda y, t: field(y, t, x[2]), x[0], x[1], 22)

    assert_like(ours, by_hand, jnp.array([1.0, 2, 0.7]), 1e-5)


@pytest.mark.full_run
def test_checkpoints_bound_the_memory_of_a_gradient():
    def end(y0):
        return om.filter_odeint(
            lambda y, t: jnp.sin(y), y0, [0, 1], method="heun", steps=4096, checkpoints=16
        ).sum()

    memory = jax.jit(jax.grad(end)).lower(jnp.ones(1000)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100 * 4000


@pytest.mark.full_run
def test_a_lane_that_overflows_fails_alone():
    def loss(rate):
        def lane(y0):
            return om.filter_odeint(
                lambda y, t: rate * y**2, y0, [0, 1, 2], method="euler", steps=8, stats=True
            )

        ys, stats = jax.vmap(lane)(np.float32([0.25, 1e3]))
        return jnp.where(stats.ok, ys[:, -1], 0).sum(), (ys[1], stats.reason)

    def by_hand(rate):
        return jax.lax.fori_loop(0, 16, lambda _, y: y + rate * y**2 / 8, 0.25)

    gradient, (ys, reasons) = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    assert_near((gradient, ys), (jax.grad(by_hand)(1.0), np.array([1e3, np.nan, np.nan])), 1e-5)
    assert reasons.tolist() == [0, 4]


@pytest.mark.full_run
def test_a_control_that_switches_at_the_times_or_between_them():
    def end(lag):
        field = lambda y, t: jnp.array([1.0, 3, 9])[t.astype(int)] + (t > lag)  # noqa: E731
        return om.filter_odeint(field, 0.0, [0, 1, 2], method="heun", steps=5)[-1]

    assert_near(jax.jit(jax.value_and_grad(end))(0.5), (5.5, -1), 1e-5)


def test_a_layer_takes_fixed_steps_with_fixed_noise_and_one_write():
    model, twin = Pair(Noisy(), Counter()), Noisy()
    field = functools.partial(lambda model, y, t: model.left(0.0) + model.right(0.0), model)
    y, stats = nn.NeuralODE(field, method="heun", steps=4, writes="once")(0.0, stats=True)
    assert_near(y, om.pure(twin)(0.0), 1e-6)
    assert (model.right.calls, stats.steps, stats.evaluations) == (1, 4, 8)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"steps": 4}, "steps needs a method"),
        ({"method": "rk4"}, "steps is None"),
        ({"method": "rk5", "steps": 4}, '"leapfrog"'),
        ({"method": "rk4", "steps": 0}, "steps is 0"),
        ({"method": "rk4", "steps": 4, "rtol": 1e-3}, "rtol is an option for adaptive steps"),
        ({"method": "rk4", "steps": 4, "breaks": [0.5]}, "breaks is an option"),
        ({"method": "leapfrog", "steps": 4}, "pair (q, p)"),
    ],
    ids=str,
)
def test_bad_fixed_steps_are_explained(options, phrase):
    with refused(om.ObjmodError, phrase):
        om.filter_odeint(decay, 1.0, [0, 1], **options)


def geometric(method, steps, drift=1.0, noise=0.5, paths=20_000, **options):
    """Geometric Brownian motion at time 1, and the Brownian motion that drove it."""

    def diffusion(y, t):
        return jnp.stack([noise * y[0], 1])[:, None]

    def lane(key):
        field = lambda y, t: jnp.stack([drift * y[0], 0])  # noqa: E731
        given = {"steps": steps, "key": key, "method": method, **options}
        return om.filter_sdeint(field, diffusion, jnp.array([1.0, 0]), [0, 0.5, 1], **given)[-1]

    return jax.vmap(lane, out_axes=1)(jax.random.split(key(), paths))


@pytest.mark.parametrize(("method", "rate", "strong"), [("euler", 0.875, 0.5), ("heun", 1, 1)])
@pytest.mark.full_run
def test_the_strong_and_weak_orders_on_one_brownian_path(method, rate, strong, x64):
    (coarse, path), (fine, same) = geometric(method, 12), geometric(method, 48, checkpoints=5)
    assert_near(path, same, 1e-12)
    assert_near((path.mean(), path.var()), (0, 1), 0.03)
    errors = np.array([coarse, fine]) - np.exp(rate + 0.5 * np.asarray(path))
    orders = (
        np.log2(np.divide(*np.abs(errors).mean(1))) / 2,
        np.log2(np.divide(*errors.mean(1))) / 2,
    )
    assert strong - 0.1 < orders[0] < strong + 0.2
    assert 0.85 < orders[1] < 1.3


@pytest.mark.full_run
def test_an_sdes_derivatives_are_those_along_its_path():
    def ours(point):
        return geometric("heun", 64, *point, paths=3)[0]

    point = jnp.array([0.3, 0.2])
    path = geometric("heun", 64, *point, paths=3)[1]
    assert_like(ours, lambda point: jnp.exp(point[0] + point[1] * path), point, 3e-3)


def test_a_stream_gives_each_solve_lane_element_and_interval_its_own_noise():
    rng, gain = om.Rng(key()), Gain(2)

    def lane():
        diffusion = lambda y, t: jax.tree.map(lambda x: gain(jnp.ones_like(x)), y)  # noqa: E731
        y0, ts = (jnp.zeros(2), 0.0), [0, 0.25, 0.5, 0.5]
        ys = om.filter_sdeint(lambda y, t: (0 * y[0], 0), diffusion, y0, ts, steps=2, key=rng)
        return jnp.diff(jnp.column_stack(ys), axis=0)

    run = om.filter_jit(om.filter_vmap(lane, axis_size=4000))
    rises = np.concatenate([run(), run()], 2)
    assert_near(np.cov(rises[:, :2].reshape(4000, -1).T), np.eye(12), 0.07)
    assert not rises[:, 2].any()


@pytest.mark.parametrize(
    ("diffusion", "options", "phrase"),
    [
        (lambda y, t: 1.0, {}, "one more last axis"),
        (lambda y, t: jnp.ones((3, 2)), {}, "float32[3, 2]"),
        (lambda y, t: y, {"method": "rk4"}, '"euler", "heun"'),
        (lambda y, t: y, {"key": None}, "one JAX key"),
    ],
    ids=["scalar", "transposed", "method", "key"],
)
def test_a_bad_sde_is_explained_and_draws_nothing(diffusion, options, phrase):
    rng = om.Rng(key())
    with refused(om.ObjmodError, phrase, keeps=rng):
        om.filter_sdeint(
            decay, diffusion, jnp.ones(2), [0, 1], **{"steps": 2, "key": rng} | options
        )
