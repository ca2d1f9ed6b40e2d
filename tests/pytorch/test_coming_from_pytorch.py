"""What docs/coming-from.md says of PyTorch. `tests/coming_from.py` explains the scenarios."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import objmod as om
from objmod import nn
from tests.coming_from import check_coverage, check_row, checks
from tests.models import Box
from tests.nn.helpers import KEY, assert_close
from tests.pytorch.compare import normal

PRELUDE = """
import functools, torch
from torch import nn

def linear(scale=1):
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor(scale * W.T), "bias": torch.tensor(scale * B)})
    return layer

model, a, b, x = linear(), linear(2), linear(3), torch.tensor(X)
net = nn.Sequential(a, b)
"""
HOLDER = """
class M(nn.Module):
    def __init__(self, w):
        super().__init__()
        <0>
list(M(x).{}())
"""
OUR_HOLDER = """
class M(om.Module):
    <0>
    def __init__(self, w):
        <1>
om.state(M(x), om.{})
"""

SCENARIOS = {
    "Declare a module": "<0>\n  <1>\n    return 2 * x\nM()(x)",
    "Hold a parameter": (HOLDER.format("parameters"), OUR_HOLDER.format("Param")),
    "Hold a buffer": (HOLDER.format("buffers"), OUR_HOLDER.format("Buffer")),
    "Hold several layers": (
        "holder = nn.Module()\nholder.layers = <0>\n[p.sum() for p in holder.parameters()]",
        "net.layers = <0>\n[p.sum() for p in om.state(net).values()]",
    ),
    "Seed a layer": """
        <0>
        first, second = <1>, <1>
        <0>
        first(x).shape[0], (first(x) == <1>(x)).all(), (first(x) == second(x)).any()
        """,
    "Set an element": "<0>\nmodel(x)",
    "Differentiate": ("<0>\nmodel.weight.grad.T, model.bias.grad", "<0>\ngrads"),
    "Take a training step": (
        """
        optimizer = torch.optim.SGD(model.parameters(), 0.125)
        for _ in range(2):
            loss_fn(model, x).backward()
            <0>
            <1>
        model(x)
        """,
        """
        optimizer = om.Optimizer(model, tx)
        for _ in range(2):
            grads = om.filter_grad(loss_fn)(model, x)
            <0>
        model(x)
        """,
    ),
    "Freeze": (
        "model = a\n<0>\nloss_fn(net, x).backward()\na.bias.grad, b.bias.grad",
        "model = a\n<0>\n[layer.bias for layer in om.filter_grad(loss_fn)(net, x).layers]",
    ),
    "Stop a gradient": (
        "y = x.requires_grad_()\n(y * <0>).sum().backward()\ny.grad",
        "jax.grad(lambda y: (y * <0>).sum())(x)",
    ),
    "Tie two weights": (
        "<0>\nloss_fn(net, x).backward()\na.weight.grad.T",
        "<0>\nom.filter_grad(loss_fn)(net, x).layers[0].weight.value",
    ),
    "Tie a head to an embedding": (
        "embedding = nn.Embedding.from_pretrained(torch.tensor(W))\n<0>",
        "embedding = nn.Embedding(2, 2, key=key)\nembedding.weight = W\n<0>",
    ),
    "Copy weights": "other = a\n<0>\nother(x)",
    "Change the dtype": "<0>\nmodel.bias, model.bias.dtype.itemsize",
    "List the modules": "[(path == '', module is a, module is b) for path, module in <0>]",
    "See a layer's output": (
        "seen = []\nhook = lambda layer, args, y: seen.append(y)\n<0>\nnet(x), seen",
        "<0>\ny, seen",
    ),
    "Change a layer's output": "<0>\nnet(x)",
    "Save and load": "path = 'model'\n<0>\nmodel = a\n<1>\nmodel(x)",
    "Compile": (  # the default backend needs a C++ compiler, and half a minute
        """
        from unittest import mock
        with mock.patch("torch.compile", functools.partial(torch.compile, backend="eager")):
            compiled = <0>
        compiled(model, x)
        """,
        "<0>(model, x)",
    ),
    "Branch on a value": "f, g = a, b\n[<0> for x in (x, -x)]",
}


@pytest.mark.parametrize("task", SCENARIOS)
def test_both_columns_agree(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_row("PyTorch", PRELUDE, task, SCENARIOS[task])


def test_every_row_and_difference_is_checked():
    check_coverage("PyTorch", SCENARIOS, globals())


def arrays(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


@checks("`om.update` accepts a state with paths missing.")
def test_missing_paths(tmp_path):
    with pytest.raises(RuntimeError, match="Missing"):
        torch.nn.Linear(2, 2).load_state_dict({"bias": torch.ones(2)})
    model = nn.Linear(2, 2, key=KEY)
    om.update(model, {"bias": np.ones(2, np.float32)})
    assert model.bias.tolist() == [1, 1]
    om.save(tmp_path / "file", nn.Linear(2, 2, use_bias=False, key=KEY))
    with pytest.raises(om.CheckpointError, match="bias"):
        om.load(tmp_path / "file", model)


@checks("Layers have other layouts.")
@torch.no_grad()
def test_a_copied_matrix_needs_a_transpose():
    theirs, ours, x = torch.nn.Linear(2, 2), nn.Linear(2, 2, key=KEY), normal(2)
    theirs.weight.copy_(torch.tensor(normal(2, 2)))
    om.update(ours, arrays(theirs))
    assert not np.allclose(ours(x), theirs(torch.tensor(x)).numpy())
    ours.weight = ours.weight.T
    assert_close(ours(x), theirs(torch.tensor(x)).numpy())


def positional(cls):
    found = [*inspect.signature(cls.__init__).parameters.values()][1:]
    return [(x.name, x.default) for x in found if x.kind is x.POSITIONAL_OR_KEYWORD]


@checks("Only the leading positional arguments match.")
def test_positional_arguments():
    renamed = {"normalized_shape": "features", "num_features": "features", "p": "rate"}
    pairs = [
        (n, getattr(torch.nn, n, None) or getattr(torch.nn, f"{n}2d", None)) for n in nn.__all__
    ]
    pairs = [(name, theirs) for name, theirs in pairs if theirs and name != "RNN"]
    assert len(pairs) > 40
    for name, cls in pairs:
        ours, theirs = positional(getattr(nn, name)), positional(cls)
        if name == "RMSNorm":  # its default is that of the input's dtype
            theirs[1] = "eps", torch.finfo(torch.float32).eps
        assert ours == [(renamed.get(n, n), default) for n, default in theirs[: len(ours)]], name
        assert not {"bias", "affine", "momentum", "return_indices"} & dict(ours).keys()
    for too_many in (
        lambda: nn.Linear(2, 2, False, key=KEY),
        lambda: nn.BatchNorm(2, 1e-5, 0.1),
        lambda: nn.MaxPool2d(2, 2, 0, 1, True),
    ):
        with pytest.raises(TypeError, match="positional"):
            too_many()


@checks("`momentum` is the share that is kept.")
def test_momentum():
    theirs, ours, x = (
        torch.nn.BatchNorm2d(2, momentum=0.1),
        nn.BatchNorm(2, momentum=0.9),
        normal(2, 2, 2, 2),
    )
    theirs(torch.tensor(x).movedim(-1, 1)), ours(x)
    assert_close(ours.running_mean, arrays(theirs)["running_mean"])
    assert_close(ours.running_var, arrays(theirs)["running_var"])


@checks("`nn.RNN` is another thing.")
@torch.no_grad()
def test_rnn():
    theirs, ours, xs = torch.nn.RNN(3, 4), nn.RNN(nn.RNNCell(3, 4, key=KEY)), normal(2, 2, 3)
    for name, array in arrays(theirs).items():
        field, source, _ = name.split("_")
        setattr(ours.cell.input_proj if source == "ih" else ours.cell.hidden_proj, field, array.T)
    time_first = theirs(torch.tensor(xs).swapaxes(0, 1))[0]
    assert_close(ours(xs)[0], time_first.swapaxes(0, 1).numpy())
    with pytest.raises(TypeError):
        nn.RNN(3, 4)


@checks("Attention takes the batch first, and its mask is true where a query may look.")
@torch.no_grad()
def test_attention():
    theirs = torch.nn.MultiheadAttention(2, 1, bias=False)
    ours = nn.MultiheadAttention(2, 1, use_bias=False, key=KEY)
    inward, outward = arrays(theirs).values()
    for name, weight in zip(("q", "k", "v", "out"), [*np.split(inward, 3), outward], strict=True):
        getattr(ours, f"{name}_proj").weight = weight.T
    x, may_look = normal(2, 3, 2), np.tri(3, dtype=bool)
    y, _ = theirs(*[torch.tensor(x).swapaxes(0, 1)] * 3, attn_mask=torch.tensor(~may_look))
    assert_close(ours(x, mask=may_look), y.swapaxes(0, 1).numpy())


@checks("Layers stay float32 under `jax_enable_x64`.")
def test_double_precision():
    with jax.enable_x64():
        model = nn.Linear(2, 2, key=KEY)
        assert model.weight.dtype == jnp.float32
        om.cast(model, jnp.float64)
        asked = nn.Linear(2, 2, dtype=jnp.float64, key=KEY)
        assert model.weight.dtype == asked.weight.dtype == jnp.float64


@checks("Any floating array in a field is trained.")
def test_a_bare_array():
    theirs = torch.nn.Module()
    theirs.value = torch.ones(2)
    assert (list(theirs.parameters()), list(om.state(Box(normal(2)), om.Param))) == ([], ["value"])
