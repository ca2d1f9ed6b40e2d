import jax
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from objmod import nn
from tests.nn.helpers import RANDOM
from tests.pytorch.compare import compare, normal

each_kind = pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])


def renamed(forward="", backward=""):
    def path(name):
        field, source = name.split("_")[:2]
        prefix = backward if name.endswith("reverse") else forward
        return f"{prefix}{'input' if source == 'ih' else 'hidden'}_proj.{field}"

    return lambda arrays: {path(name): x.T for name, x in arrays.items()}


def states(kind, *shape):
    return [normal(*shape, seed=seed) for seed in range(1, 3 if kind == "LSTM" else 2)]


def as_state(parts):
    return None if not parts else parts[0] if len(parts) == 1 else tuple(parts)


@each_kind
@pytest.mark.parametrize(
    "batch, bias, given", [((), True, True), ((2,), False, True), ((2,), True, False)]
)
def test_cell(kind, batch, bias, given):
    def step(cell, x, *parts):
        return cell(x, as_state(parts))

    compare(
        getattr(nn, f"{kind}Cell")(3, 4, use_bias=bias, **RANDOM),
        getattr(torch.nn, f"{kind}Cell")(3, 4, bias),
        *(normal(*batch, 3), *(states(kind, *batch, 4) if given else [])),
        convert=renamed(),
        ours=step,
        theirs=step,
    )


def test_relu_cell():
    layer = nn.RNNCell(3, 4, activation=jax.nn.relu, **RANDOM)
    reference = torch.nn.RNNCell(3, 4, nonlinearity="relu")
    compare(layer, reference, normal(2, 3), normal(2, 4), convert=renamed())


@each_kind
def test_rnn(kind):
    def theirs(layer, xs):
        outputs, state = layer(xs)
        return outputs, jax.tree.map(lambda part: part[0], state)

    layer = nn.RNN(getattr(nn, f"{kind}Cell")(3, 4, **RANDOM))
    reference = getattr(torch.nn, kind)(3, 4, batch_first=True)
    compare(layer, reference, normal(2, 5, 3), convert=renamed("cell."), theirs=theirs)


@each_kind
@pytest.mark.parametrize("lengths", [None, [2, 5, 1]])
def test_bidirectional_from_a_given_state(kind, lengths):
    def ours(layer, xs, *parts):
        state = [as_state([part[direction] for part in parts]) for direction in (0, 1)]
        return layer(xs, state, lengths=lengths and np.array(lengths))

    def theirs(layer, xs, *parts):
        packed = pack_padded_sequence(xs, lengths or [5] * 3, True, enforce_sorted=False)
        outputs, state = layer(packed, as_state(parts))
        finals = [[part[direction] for part in jax.tree.leaves(state)] for direction in (0, 1)]
        return pad_packed_sequence(outputs, True)[0], finals

    cell = getattr(nn, f"{kind}Cell")
    compare(
        nn.Bidirectional(cell(3, 4, **RANDOM), cell(3, 4, **RANDOM)),
        getattr(torch.nn, kind)(3, 4, batch_first=True, bidirectional=True),
        *(normal(3, 5, 3), *states(kind, 2, 3, 4)),
        convert=renamed("forward.cell.", "backward.cell."),
        ours=ours,
        theirs=theirs,
    )
