import jax.numpy as jnp
import numpy as np

import objmod as om
from objmod import nn
from tests.models import Gain
from tests.nn.helpers import KEY, assert_close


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
