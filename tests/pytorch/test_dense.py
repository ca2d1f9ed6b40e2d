import jax
import numpy as np
import pytest
import torch

from objmod import nn
from tests.nn.helpers import RANDOM, assert_close, random_init
from tests.pytorch.compare import compare, normal, same_names


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(), (2, 5)])
def test_linear(bias, batch):
    compare(
        nn.Linear(3, 4, use_bias=bias, **RANDOM), torch.nn.Linear(3, 4, bias), normal(*batch, 3)
    )


def test_sequential_and_identity_and_mlp():
    def reference():
        layers = torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Linear(4, 2)
        return torch.nn.Sequential(*layers)

    def last_at(index):
        return lambda arrays: {f"layers.{n.replace('3', index)}": x.T for n, x in arrays.items()}

    layers = nn.Linear(3, 4, **RANDOM), jax.nn.relu, nn.Identity(), nn.Linear(4, 2, **RANDOM)
    compare(nn.Sequential(*layers), reference(), normal(5, 3), convert=last_at("3"))
    compare(nn.MLP(3, 2, 4, 1, **RANDOM), reference(), normal(5, 3), convert=last_at("1"))


@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding_with_a_tied_head(padding_idx):
    ids = np.array([[0, 3, 3], [4, 1, 0]])
    compare(
        nn.Embedding(5, 3, padding_idx, weight_init=random_init, key=RANDOM["key"]),
        torch.nn.Embedding(5, 3, padding_idx),
        normal(2, 3),
        convert=same_names,
        ours=lambda layer, x: (layer(ids), layer.attend(x)),
        theirs=lambda layer, x: (layer(torch.tensor(ids)), x @ layer.weight.T),
    )


@pytest.mark.parametrize("count", [1, 3])
def test_prelu(count):
    x = normal(4, 3)
    x[0] = 0  # where the two slopes meet
    assert_close(nn.PReLU(count).weight, torch.nn.PReLU(count).weight.detach().numpy())
    compare(nn.PReLU(count), torch.nn.PReLU(count), x)


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_dropout_gives_the_same_values_as_often(rate):
    ones = np.ones(10_000, np.float32)
    torch.manual_seed(0)
    ours = np.asarray(nn.Dropout(rate, key=RANDOM["key"])(ones))
    theirs = torch.nn.Dropout(rate)(torch.tensor(ones)).numpy()
    assert_close(np.unique(ours), np.unique(theirs))
    assert np.mean(ours == 0) == pytest.approx(np.mean(theirs == 0), abs=0.02)
