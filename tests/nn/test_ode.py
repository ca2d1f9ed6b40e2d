import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Gain
from tests.nn.helpers import KEY, assert_close


@pytest.mark.full_run
def test_decay_and_its_derivative():
    layer = nn.NeuralODE(Gain(jnp.array(-1.0)), autonomous=True)
    value, grads = om.filter_jit(om.filter_value_and_grad(lambda layer: layer(1.0)))(layer)
    assert_close((value, grads.field.w), (np.exp(-1), np.exp(-1)), 1e-4)


def test_times_arguments_and_a_state_of_two_arrays():
    layer = nn.NeuralODE(lambda y, t, rate: (rate * t, y[0]))
    ts = np.array([0.0, 1, 2])
    assert_close(layer((0, 0), ts, 6.0), (3 * ts**2, ts**3), 1e-4)


def test_noise_is_fixed_for_a_solve_and_fresh_for_the_next():
    solve = om.filter_jit(nn.NeuralODE(nn.Dropout(key=KEY), autonomous=True))
    first, second = (np.log(solve(np.ones(32))) for _ in range(2))
    assert set(first.round(3)) == {0, 2}
    assert not np.allclose(first, second)


def test_options_reach_the_solver_and_may_be_assigned():
    layer = nn.NeuralODE(Gain(-1), autonomous=True, hmax=0.125)
    solve = om.filter_jit(lambda: layer(1.0, [1, 0], stats=True))
    ys, stats = solve()
    assert_close(ys, np.array([1, np.e]), 1e-4)
    assert stats.steps >= 8
    layer.mxstep = 4
    assert not solve()[1].ok
    with pytest.raises(ValueError, match="writes"):
        layer.writes = "twice"
    assert (layer.mxstep, layer.hmax, layer.writes) == (4, 0.125, "raise")
    assert list(om.state(layer)) == ["field.w"]


def test_a_tolerance_can_be_swept_by_a_map():
    def steps(tol):
        layer = nn.NeuralODE(Gain(-9), autonomous=True, rtol=tol, atol=tol)
        assert list(om.state(layer, om.Param)) == ["field.w"]
        return layer(1.0, stats=True)[1].steps

    loose, tight = om.filter_vmap(steps)(jnp.array([1e-2, 1e-6]))
    assert loose < tight


def test_a_subclass_keeps_its_own_meaning_of_solver():
    class Named(nn.NeuralODE):
        solver: str = "mine"

    assert_close(Named(Gain(-1), autonomous=True)(1.0), np.exp(-1), 1e-4)
