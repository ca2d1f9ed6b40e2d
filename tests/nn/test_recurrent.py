import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin


@pytest.mark.parametrize(
    "reverse, expected, final",
    [
        (False, [[1, 3, 6], [4, 9, 0], [0, 0, 0]], [6, 9, 0]),
        (True, [[6, 5, 3], [9, 5, 0], [0, 0, 0]], [6, 9, 0]),
    ],
)
def test_lengths_and_reverse_on_a_running_sum(reverse, expected, final):
    xs = np.arange(1.0, 10).reshape(3, 3, 1)
    outputs, state = nn.RNN(jnp.add, reverse=reverse)(
        xs, np.zeros((3, 1)), lengths=np.array([3, 2, 0])
    )
    assert_close((outputs[..., 0], state[:, 0]), (np.array(expected), np.array(final)))


def test_a_mask_skips_steps_anywhere_and_combines_with_lengths():
    xs, start = np.array([[np.nan], [1], [np.nan], [2], [4]]), np.zeros(1)
    layer = nn.Bidirectional(jnp.add, jnp.add)
    outputs, state = layer(xs, (start, start), mask=~np.isnan(xs[:, 0]), lengths=4)
    assert outputs.T.tolist() == [[0, 1, 0, 3, 0], [0, 3, 0, 2, 0]]
    assert np.ravel(state).tolist() == [3, 3]


@pytest.mark.full_run
def test_nan_in_padding_reaches_neither_outputs_nor_gradients():
    layer = nn.Bidirectional(nn.GRUCell(2, 2, **RANDOM), nn.RNNCell(2, 2, **RANDOM))

    @om.filter_jit
    @om.filter_value_and_grad
    def loss(layer, xs):
        return sum(x.sum() for x in jax.tree.leaves(layer(xs, lengths=np.array(2))))

    xs = normal(3, 2)
    assert_close(loss(layer, xs.at[2].set(np.nan)), loss(layer, xs), 0)


def test_a_sequence_in_pieces_equals_the_whole():
    layer, xs = nn.RNN(nn.LSTMCell(2, 3, **RANDOM)), normal(4, 2)
    early, state = layer(xs[:2])
    late, state = layer(xs[2:], state)
    assert_close((np.concatenate([early, late]), state), layer(xs))


def test_an_empty_sequence_gives_the_initial_state():
    outputs, state = nn.RNN(nn.RNNCell(2, 3, **RANDOM))(np.zeros((4, 0, 2)))
    assert_close((outputs, state), (np.zeros((4, 0, 3)), np.zeros((4, 3))))


class Reader(om.Module):
    """A cell with ids for input, a lazy layer, noise, and a state of two arrays."""

    embedding: nn.Embedding
    mix: nn.LazyLinear
    dropout: nn.Dropout

    def initial_state(self, ids):
        return jnp.zeros(4), jnp.zeros((), int)

    def __call__(self, ids, state):
        h, count = state
        return self.dropout(self.mix(self.embedding(ids[0]))) + h, count + 1


def test_a_users_cell_runs_as_in_a_python_loop():
    cell = Reader(nn.Embedding(4, 4, key=KEY), nn.LazyLinear(4, key=KEY), nn.Dropout(key=KEY))
    ids = jnp.array([[3], [0], [1]])
    layer = om.materialize(nn.RNN(cell), ids)
    looped, expected = twin(cell), []
    state = looped.initial_state(ids[0])
    for step in ids:
        state = looped(step, state)
        expected.append(state[0])
    assert_close(layer(ids), (np.stack(expected), state))
    assert_close(om.state(cell), om.state(looped))
