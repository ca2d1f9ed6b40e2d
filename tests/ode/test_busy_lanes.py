"""Lanes that need very different numbers of steps, of which only the busy ones take a round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from objmod.ode import busy
from objmod.ode.offsets import find_offsets
from tests.ode.problems import assert_near, solve

LANES = 37  # which no number of groups divides
SPINS = np.where(np.arange(LANES) % 9 == 8, 12.0, np.linspace(0.1, 1, LANES))
Y0S = np.random.default_rng(0).normal(size=(LANES, 2, 160))


def turning(y, t, spin, rate):
    return spin * jnp.stack([-y[1], y[0]]) - rate * y


def turned(y0, ts, spin, rate):
    zs = (y0[0] + 1j * y0[1]) * jnp.exp((1j * spin - rate) * (ts - ts[0])[:, None])
    return jnp.stack([zs.real, zs.imag], 1)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator runs all the lanes")
def test_a_few_hard_lanes_do_not_make_the_others_evaluate_the_field():
    widths = []

    def count(y):
        widths.append(len(y))
        return y

    def field(y, t, spin):
        y = jax.pure_callback(
            count, jax.ShapeDtypeStruct(y.shape, y.dtype), y, vmap_method="expand_dims"
        )
        return turning(y, t, spin, 0.3)

    ts = jnp.array([0, 0.7, 2])
    ys, stats = jax.vmap(lambda y0, spin: solve(field, y0, ts, spin, stats=True))(Y0S, SPINS)
    assert_near(ys, jax.vmap(turned, (0, None, 0, None))(Y0S, ts, SPINS, 0.3), 1e-4)
    assert stats.evaluations.max() > 4 * stats.evaluations.mean()
    assert stats.evaluations.sum() <= sum(widths) < 1.6 * stats.evaluations.sum()


@pytest.mark.full_run
def test_uneven_lanes_in_two_maps_have_the_gradients_of_the_closed_form():
    def gradients(lane):
        def loss(y0s, times, spins, rates, shared):
            def one(y0, ts, spin, rate):
                return lane(y0, ts, spin, shared * rate)

            replicas = jax.vmap(jax.vmap(one, (0, 0, 0, None)), (None, None, 0, 0))
            return jnp.sum(jnp.sin(replicas(y0s, times, spins, rates)[..., :4]))

        times = np.linspace([0, 0.3, 1], [0.2, 1.2, 1.5], LANES)
        point = Y0S, times, np.stack([SPINS, SPINS / 2]), np.array([0.2, 0.5]), 1.0
        return jax.jit(
            lambda *x: (jax.value_and_grad(loss, range(5))(*x), jax.jacfwd(loss, 4)(*x))
        )(*point)

    found = gradients(lambda y0, ts, *args: solve(turning, y0, ts, *args, checkpoints=4))
    assert_near(found, gradients(turned), 5e-4)


@pytest.mark.full_run
def test_jumps_noise_and_failure_are_as_without_groups(monkeypatch, x64):
    def lane(size, y0, spin, key):
        def field(y, t):
            return turning(y, t, spin, 0.1) + size * jax.random.normal(key, y.shape)

        dose = {"breaks": [size * spin], "at_break": lambda y, i: y + size}
        event = om.Event(lambda y, t: y[0, 0] - size, lambda y, t: y.at[0, 1].add(1), max_events=3)
        ys, stats = solve(field, y0, [0, 1, 2], **dose, event=event, stats=True)
        return jnp.where(stats.ok, ys[1:, 0, :2], 0), (stats.reason, stats.steps, stats.event_ts)

    def loss(size):
        keys = jax.random.split(jax.random.key(0), LANES)
        ys, stats = jax.vmap(lane, (None, 0, 0, 0))(size, Y0S, SPINS, keys)
        return jnp.sin(ys).sum(), stats

    def run():
        return jax.jit(jax.grad(loss, has_aux=True))(0.2)

    with jax.debug_key_reuse(True):
        found = run()
    assert len(set(found[1][0].tolist())) == 2  # the hard lanes meet too many events
    monkeypatch.setattr(busy, "_LEAST_LANES", LANES + 1)
    assert_near(found, run(), 1e-8)


@pytest.mark.full_run
def test_a_controlled_equation_with_a_few_steep_paths_has_the_gradients_of_the_closed_form():
    def ours(weights, y0, xs):
        layer = nn.NeuralCDE(lambda y: y[:, None] * weights, rtol=1e-6, atol=1e-6)
        return layer(y0, np.arange(4.0), xs)

    def exact(weights, y0, xs):
        return y0 * jnp.exp((xs - xs[0]) @ weights.T)

    def gradients(lane):
        def loss(*point):
            return jnp.mean(jnp.sin(jax.vmap(lane, (None, 0, 0))(*point)), (0, 1)).sum()

        return jax.jit(jax.value_and_grad(loss, range(3)))(weights, Y0S[:, 0], paths)

    random = np.random.default_rng(1)
    weights, paths = random.uniform(-0.1, 0.1, (160, 16)), random.uniform(0, 0.3, (LANES, 4, 16))
    paths *= SPINS[:, None, None]
    assert_near(gradients(ours), gradients(exact), 1e-4)


def test_only_what_is_just_added_to_the_slopes_is_an_offset():
    def field(y, t, bias, hidden, scale, both, inner):
        return [
            jnp.tanh(y + hidden) * scale
            + jax.jit(jnp.add)(y, bias)
            - both
            + both * t
            + (inner + y) * y
        ]

    jaxpr = jax.make_jaxpr(field)(jnp.ones(2), 0.0, *[1.0] * 5).jaxpr
    assert find_offsets(jaxpr, 1) == {0}
