import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Counter, Noisy, Pair, Total, assert_same, key, unchanged
from tests.ode.problems import assert_near, solve


def test_each_evaluation_starts_from_the_state_before_the_solve():
    total, log = Total(jnp.float32(3)), Box([])

    def field(y, t):
        log.value.append(t)
        total(t)
        return total(t) * len(log.value)

    with unchanged((total, log)):
        assert_near(solve(field, 0.0, [0, 2], writes="discard")[-1], 3 * 2 + 2**2, 1e-5)


@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit], ids=["eager", "jit"])
@pytest.mark.full_run
def test_once_keeps_the_writes_of_one_evaluation_at_the_start(transform):
    def field(y, t, model):
        model.right.append(model.left.left(y + t))
        model.left.right.total = model.noise(0.0)
        return model.left.right.total

    class Model(Pair):
        noise: Noisy = None

    ours, twin = (Model(Pair(Total(), Total()), [], Noisy()) for _ in range(2))
    run = transform(lambda model: solve(field, 5.0, [2, 3], model, writes="once")[-1])
    for calls in (1, 2):
        y, slope = run(ours), om.pure(twin.noise)(0.0)
        assert_near((y, ours.left.right.total), (5 + slope, slope), 1e-6)
        assert ours.right == [7, 14][:calls]
        assert_same(ours.noise, twin.noise)


@pytest.mark.parametrize("writes", ["discard", "once"])
@pytest.mark.full_run(but="once")
def test_a_batch_norm_in_a_field_uses_the_batchs_statistics(writes):
    norm, twin, x = nn.BatchNorm(1), nn.BatchNorm(1), jnp.array([[1.0], [5]])
    assert_near(nn.NeuralODE(norm, autonomous=True, writes=writes)(x), np.array([[0], [6]]), 1e-4)
    if writes == "once":
        twin(x)
    assert_same(norm, twin)


@pytest.mark.full_run
def test_once_writes_once_under_a_map_and_a_gradient():
    def loss(counter):
        lane = lambda y0: solve(lambda y, t: counter(y), y0, [0, 1], writes="once")[-1]  # noqa: E731
        return om.filter_vmap(lane)(jnp.ones(3)).sum()

    counter = Counter(-1)
    assert_near((om.filter_grad(loss)(counter).w, counter.calls), (3 / np.e, 1), 1e-5)


@pytest.mark.full_run
def test_a_spectral_norm_in_a_field_keeps_its_norm_while_it_is_trained():
    field = nn.SpectralNorm(nn.Linear(3, 3, use_bias=False, key=key()), key=key(1))
    layer = nn.NeuralODE(field, autonomous=True, rtol=1e-3, atol=1e-3, writes="once")
    optimizer = om.Optimizer(layer, optax.adam(0.02))

    def step(*_):
        optimizer.update(layer, om.filter_grad(lambda m: -jnp.sum(m(jnp.eye(3)) ** 2))(layer))

    om.filter_fori_loop(0, 60, step, None)
    assert_near(np.linalg.norm(field.eval()(jnp.eye(3)), 2), 1, 0.1)
