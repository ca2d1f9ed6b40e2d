"""Every layer loads PyTorch's own `state_dict` by `layout="torch"`, and gives its outputs."""

import jax
import pytest
import safetensors.torch
import torch
from torch import nn as tn
from torch.nn.utils import parametrizations

import objmod as om
from objmod import nn
from tests.models import refused
from tests.nn.helpers import KEY, assert_close
from tests.pytorch.compare import call, channels_first, normal, randomize

K = {"key": KEY}


def first(layer, *inputs):
    return jax.tree.leaves(layer(*inputs))[0]


def attending(layer, x):
    return layer(x, x[..., : layer.kdim], x[..., : layer.kdim])[0]


def in_turn(layers, x):
    for layer in layers:
        x = first(layer, x)
    return x


def load(tmp_path, reference, layer, **options):
    arrays = {name: x.contiguous().clone() for name, x in reference.state_dict().items()}
    safetensors.torch.save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
    return om.load(tmp_path / "model.safetensors", layer, layout="torch", **options)


def check(tmp_path, build, reference, x, theirs=first, ours=first, **options):
    randomize(reference)
    with torch.no_grad():
        theirs(reference, torch.tensor(x))  # moves the statistics and the vectors
        expected = theirs(reference.eval(), torch.tensor(x)).numpy()
    layer = load(tmp_path, reference, om.filter_eval_shape(build), **options)
    for _, module in om.modules(layer):
        module.eval()
    assert_close(om.filter_jit(lambda x: ours(layer, x))(x), expected, 1e-4)


# Sizes are equal wherever they can be, so that a wrong order of axes would still fit.
ALIKE = [
    ("Linear", (4, 4), 0),
    *[(f"Conv{t}{n}d", (4, 4, 4), n) for t in ("", "Transpose") for n in (1, 2, 3)],
    ("Conv2d", (4, 6, (2, 3), 1, 0, 1, 2), 2),
    ("ConvTranspose2d", (4, 6, (2, 3), 2, 0, 0, 2), 2),
    *[(f"{kind}Cell", (4, 4), 0) for kind in ("RNN", "GRU", "LSTM")],
]


@pytest.mark.parametrize(("name", "args", "dims"), ALIKE, ids=str)
def test_layers_with_weights(tmp_path, name, args, dims):
    x, theirs = normal(2, *[5] * dims, 4), channels_first if dims else first
    check(tmp_path, lambda: getattr(nn, name)(*args, **K), getattr(tn, name)(*args), x, theirs)


def recurrent(kind, inputs=4, **options):
    return getattr(nn, f"{kind}Cell")(inputs, 4, **K | options)


def block(key):
    return nn.Sequential(nn.Linear(4, 4, key=key), nn.Dropout(key=key), jax.nn.relu)


def their_block():
    return tn.Sequential(tn.Linear(4, 4), tn.Dropout(), tn.ReLU())


SEQUENCES = {
    "BatchNorm": (lambda: nn.BatchNorm(4), lambda: tn.BatchNorm1d(4), channels_first),
    "LayerNorm": (lambda: nn.LayerNorm((4, 4)), lambda: tn.LayerNorm((4, 4))),
    "RMSNorm": (lambda: nn.RMSNorm(4), lambda: tn.RMSNorm(4)),
    "GroupNorm": (
        lambda: nn.GroupNorm(2, 4, spatial_dims=1),
        lambda: tn.GroupNorm(2, 4),
        channels_first,
    ),
    "InstanceNorm": (
        lambda: nn.InstanceNorm(4, spatial_dims=1, use_weight=True, use_bias=True),
        lambda: tn.InstanceNorm1d(4, affine=True),
        channels_first,
    ),
    "PReLU": (lambda: nn.PReLU(4), lambda: tn.PReLU(4), channels_first),
    "Embedding": (
        lambda: nn.Embedding(4, 4, **K),
        lambda: tn.Embedding(4, 4),
        lambda layer, x: layer(x.argmax(-1)),
        lambda layer, x: layer(x.argmax(-1)),
    ),
    "LazyLinear": (
        lambda: om.materialize(nn.LazyLinear(4, **K), normal(4)),
        lambda: tn.Linear(4, 4),
    ),
    "Sequential": (lambda: block(KEY), their_block),
    "Stack": (
        lambda: nn.Stack(block, 3, **K),
        lambda: tn.Sequential(*[their_block() for _ in range(3)]),
    ),
    "fused attention": (
        lambda: nn.MultiheadAttention(4, 2, 0.5, **K),
        lambda: tn.MultiheadAttention(4, 2, 0.5, batch_first=True),
        attending,
    ),
    "attention with kdim": (
        lambda: nn.MultiheadAttention(4, 2, kdim=3, **K),
        lambda: tn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True),
        attending,
        lambda layer, x: layer(x, x[..., :3]),
    ),
    **{
        kind: (
            lambda kind=kind: nn.RNN(recurrent(kind)),
            lambda kind=kind: getattr(tn, kind)(4, 4, batch_first=True),
        )
        for kind in ("RNN", "GRU", "LSTM")
    },
    "two bidirectional layers": (
        lambda: [nn.Bidirectional(recurrent("LSTM", n), recurrent("LSTM", n)) for n in (4, 8)],
        lambda: tn.LSTM(4, 4, 2, batch_first=True, bidirectional=True),
        first,
        in_turn,
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_other_layers(tmp_path, name):
    build, reference, *calls = SEQUENCES[name]
    check(tmp_path, build, reference(), normal(2, 4, 4), *calls)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("name", ["Linear", "Conv2d", "ConvTranspose1d"])
@pytest.mark.parametrize("utils", [parametrizations, tn.utils], ids=["newer", "older"])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_reparametrized_layers(tmp_path, name, utils, norm):
    def build():
        inner = getattr(nn, name)(*args, **K)
        return nn.WeightNorm(inner) if norm == "weight_norm" else nn.SpectralNorm(inner, **K)

    dims = {"Linear": 0, "Conv2d": 2, "ConvTranspose1d": 1}[name]
    args, x = (4, 4, (2, 3)[:dims])[: 2 + bool(dims)], normal(2, *[5] * dims, 4)
    reference = getattr(utils, norm)(getattr(tn, name)(*args))
    check(tmp_path, build, reference, x, channels_first if dims else call)


def test_what_we_cannot_hold_is_refused(tmp_path):
    for reference, layer, phrase in [
        (tn.GRU(4, 4, 2), nn.RNN(recurrent("GRU")), "weight_ih_l1"),
        (tn.GRU(4, 4, bidirectional=True), nn.RNN(recurrent("GRU")), "weight_ih_l0_reverse"),
        (tn.MultiheadAttention(4, 2, add_bias_kv=True), nn.MultiheadAttention(4, 2, **K), "bias_k"),
        (
            parametrizations.weight_norm(tn.Linear(4, 4), dim=1),
            nn.WeightNorm(nn.Linear(4, 4, **K)),
            "original0",
        ),
    ]:
        with refused(om.CheckpointError, phrase, keeps=layer):
            load(tmp_path, reference, layer)
