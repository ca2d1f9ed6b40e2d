"""Doses, against sums of exponentials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Counter, Gain, Noisy, Pair, refused
from tests.ode.problems import assert_like, assert_near, decay, solve


def dosed(rate, amounts, times, ts, **options):
    return solve(
        decay, 1.0, ts, rate, breaks=times, at_break=lambda y, i: y + amounts[i], **options
    )


def exact_dosed(rate, amounts, times, ts):
    way = jnp.where(ts[-1] < ts[0], -1, 1)
    is_given = (way * times >= way * ts[0]) & (way * times <= way * ts[:, None])
    ages = jnp.where(is_given, ts[:, None] - times, 0)
    return jnp.exp(-rate * (ts - ts[0])) + jnp.sum(is_given * amounts * jnp.exp(-rate * ages), 1)


# Padded; at both ends and twice at once; at an output, unsorted; backwards; and of no length.
TIMES = np.array([[1, 2.5, np.inf], [0, 4, 4], [3, 2, -1], [0.5, 2, 9], [1, 1, 2]])
TS = np.array([[0, 2, 4, 4], [0, 0, 2, 4], [0, 2, 3.5, 4], [4, 2, 1, 0], [1, 1, 1, 1]], float)
AMOUNTS = np.random.default_rng(0).uniform(1, 2, TIMES.shape)


def test_doses_in_uneven_lanes():
    found = jax.jit(jax.vmap(dosed, (None, 0, 0, 0)))(0.7, AMOUNTS, TIMES, TS)
    assert_near(found, jax.vmap(exact_dosed, (None, 0, 0, 0))(0.7, AMOUNTS, TIMES, TS), 1e-5)


@pytest.mark.full_run
def test_derivatives_in_the_rate_the_amounts_and_all_the_times(x64):
    weights = np.random.default_rng(1).normal(size=TS.shape)

    def loss(fn):
        return lambda point: jnp.sum(weights * jax.vmap(fn, (None, 0, 0, 0))(*point), 1)

    def ours(*point):
        return dosed(*point, tol=1e-10, checkpoints=3)

    assert_like(loss(ours), loss(exact_dosed), (0.7, AMOUNTS, TIMES, TS), 1e-7)


@pytest.mark.full_run
def test_a_second_derivative_in_the_time_of_a_dose_that_starts_an_infusion(x64):
    def end(time):
        options = {"breaks": time[None], "at_break": lambda y, i: y * y + 1, "tol": 1e-10}
        return solve(lambda y, t: (t > time) - y, 1.0, [0, 2], **options)[-1]

    def exact(time):
        return 1 + jnp.exp(-2 * time) * jnp.exp(time - 2)

    time = jnp.array(0.6)
    assert_near(jax.jit(jax.hessian(end))(time), jax.hessian(exact)(time), 1e-7)


@pytest.mark.full_run
def test_a_layer_trains_what_a_dose_uses_but_not_its_times():
    class Dose(om.Module):
        gain: Gain

        def __call__(self, y, i):
            return y + self.gain(1.0 + i)

    layer = nn.NeuralODE(decay, breaks=jnp.array([0.25, 0.5]), at_break=Dose(Gain(2)))
    (gradient,) = om.state(
        om.filter_jit(om.filter_grad(lambda layer: layer(0.0)))(layer), om.Param
    ).values()
    assert_near(gradient, np.exp(-0.75) + 2 * np.exp(-0.5), 1e-4)


@pytest.mark.full_run
def test_a_dose_and_the_field_draw_apart_and_only_the_fields_writes_are_kept():
    model = Pair(Noisy(), Counter())

    def run():
        def field(y, t):
            return model.right(0.0) + model.left(0.0), 0.0

        def dose(y, i):
            return y[0], model.right(0.0) + model.left(0.0)

        return solve(field, (0.0, 0.0), [0, 1], breaks=[0.5], at_break=dose, writes="once")

    draws = [y[-1] for y in (*run(), *run())]
    assert np.diff(np.sort(draws)).min() > 1e-4
    assert model.right.calls == 2


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"breaks": [0.5], "at_break": lambda y, i: jnp.ones(2)}, ("at_break", "float32[2]")),
        ({"at_break": lambda y, i: y}, ("no breaks",)),
        ({"breaks": [[0.5]]}, ("vector of times",)),
        ({"breaks": [0.5], "at_break": 2}, ("function of (y, i)",)),
    ],
    ids=["shape", "no breaks", "matrix", "number"],
)
def test_a_bad_dose_is_explained(options, phrases):
    noisy = Noisy()
    with refused(om.ObjmodError, *phrases, keeps=noisy):
        om.filter_odeint(lambda y, t: noisy(y), 1.0, [0, 1], **options)
