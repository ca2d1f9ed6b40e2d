"""A rate or a momentum is a static number or a buffer, and is checked whenever it is assigned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import refused
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def test_a_number_stays_static_and_an_array_is_a_buffer():
    dropout, x = nn.Dropout(0.5, key=KEY), np.ones(100, np.float32)
    run = om.filter_jit(dropout)
    for rate, paths in (0.75, []), (jnp.array(0.5), ["rate"]), (np.array(0), ["rate"]), (0.5, []):
        dropout.rate = rate
        assert list(om.state(dropout, om.Not(om.RngState))) == paths
        assert list(om.state(dropout, om.Buffer)) == paths
        assert set(run(x).tolist()) - {0} == {1 / (1 - float(rate))}


@pytest.mark.full_run
def test_a_map_sweeps_the_rate():
    rates, x = [0.0, 0.25, 1.0], normal(20)

    def run(rate):
        return om.filter_value_and_grad(lambda x: nn.Dropout(rate, key=KEY)(x) @ x)(x)

    expected = jax.tree.map(lambda *parts: np.stack(parts), *map(run, rates))
    assert_close(om.filter_jit(om.filter_vmap(run))(np.float32(rates)), expected)


def test_a_map_sweeps_the_momentum():
    norms = om.filter_vmap(lambda m: nn.BatchNorm(1, momentum=m))(jnp.array([0.0, 0.75]))
    assert list(om.state(norms, om.Param)) == ["weight", "bias"]
    om.filter_jit(om.filter_vmap(lambda norm: norm(jnp.array([[3.0], [5.0]]))))(norms)
    assert_close(norms.running_mean, np.array([[4.0], [1.0]]))


def test_attention_takes_an_array_for_its_dropout():
    layer = nn.MultiheadAttention(4, 2, jnp.array(0.0), **RANDOM)
    assert list(om.state(layer, om.Buffer)) == ["dropout.rate"]


def test_a_loop_can_follow_a_schedule_and_keeps_the_dtype():
    dropout = nn.Dropout(jnp.array(0.0), key=KEY)

    def step(_, rate):
        dropout.rate = rate
        return None, dropout(jnp.ones(50, jnp.bfloat16)).max()

    _, largest = om.filter_scan(step, None, jnp.array([0.0, 0.5, 1.0]))
    assert largest.tolist() == [1, 2, 0] and largest.dtype == jnp.bfloat16


@pytest.mark.parametrize("bad", [-1.0, np.nan, "0.1", None, np.array([0.5, -1]), np.array(1j)])
def test_a_bad_value_is_refused_when_it_is_assigned(bad):
    norm = nn.BatchNorm(4)
    for layer, name in (nn.Dropout(key=KEY), "rate"), (norm, "momentum"), (norm, "eps"):
        with refused(ValueError, f"{type(layer).__name__} expected {name}", keeps=layer):
            setattr(layer, name, bad)


def test_a_bad_value_that_no_assignment_could_see_gives_nan():
    run = om.filter_jit(lambda rate: nn.Dropout(rate, key=KEY)(jnp.ones(3)))
    assert np.isnan([run(np.float32(-1)), run(np.float32(2))]).all()
    norm = nn.BatchNorm(1, momentum=jnp.array(0.5))
    om.update(norm, {"momentum": 9.0})
    om.filter_jit(norm)(jnp.array([[3.0], [5.0]]))
    assert np.isnan(norm.running_mean).all()


def test_a_stack_of_rates_does_not_broadcast_against_the_input():
    with refused(ValueError, "Dropout", "om.filter_vmap"):
        nn.Dropout(jnp.array([0.1, 0.2]), key=KEY)(jnp.ones(2))
