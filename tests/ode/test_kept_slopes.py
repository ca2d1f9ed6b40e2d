"""The slopes that a gradient keeps for a large field, so that it need not find them again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.ode.problems import assert_near, by_fixed_steps, solve

WEIGHTS = np.random.default_rng(0).normal(size=(2, 2, 64)) / np.reshape([1, 8], (2, 1, 1))
Y0S = np.array([[1.0, -0.5], [0.1, 2.0], [-3.0, 0.3]])


def network(y, t, weights):
    return weights[1] @ jnp.tanh(y @ weights[0] + t)


def gradient_of(lane):
    def loss(weights, y0s, end):
        return jnp.sum(jnp.sin(jax.vmap(lane, (None, 0, None))(weights, y0s, end)))

    return jax.jit(jax.grad(loss, (0, 1, 2)))


@pytest.mark.full_run(but="3")
@pytest.mark.parametrize("checkpoints", [3, 32])
def test_the_gradient_is_that_of_a_hand_written_scan(checkpoints, x64):
    def ours(weights, y0, end):
        ts = jnp.stack([0, end / 3, end])
        return solve(network, y0, ts, weights, tol=1e-9, checkpoints=checkpoints)[1:]

    def by_hand(weights, y0, end):
        ends = jnp.stack([end / 3, end])
        return jax.vmap(lambda t: by_fixed_steps(lambda *x: network(*x, weights), y0, t, 400))(ends)

    assert_near(*[gradient_of(lane)(WEIGHTS, Y0S, 2.0) for lane in (ours, by_hand)], 1e-6)


@pytest.mark.full_run
def test_a_lane_that_fails_adds_nothing_to_the_others_gradient():
    def lane(weights, y0, end):
        ys, stats = solve(network, y0, jnp.stack([0, end]), weights, stats=True)
        return jnp.where(stats.ok, ys[-1], 0)

    y0s, gradient = np.concatenate([Y0S, [[np.nan, 1]]]), gradient_of(lane)
    assert_near(gradient(WEIGHTS, y0s, 2.0)[0], gradient(WEIGHTS, Y0S, 2.0)[0], 1e-4)


@pytest.mark.parametrize(("size", "width", "states"), [(2, 64, 6), (50, 64, 1), (50, 1, 1)])
def test_they_are_kept_only_where_they_are_small_beside_the_fields_work(size, width, states):
    def end(y0, weights):
        return om.filter_odeint(lambda y, t: network(y, t, weights.mT), y0, [0, 1], checkpoints=31)

    _, pull_back = jax.eval_shape(
        lambda *x: jax.vjp(end, *x), jnp.ones(size), jnp.ones((2, width, size))
    )
    assert [x.shape for x in jax.tree.leaves(pull_back)].count((31, size)) == states
