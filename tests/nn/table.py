"""The table of layers that `test_table.py` crosses with every transform. A layer is one row.

`make test` crosses only a few rows, and calls each of the others once.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import objmod as om
from objmod import nn


@dataclasses.dataclass
class Row:
    name: str
    build: Callable  # takes `key` and `dtype`, as keywords
    example: tuple  # the shape of one input, without batch axes
    output: tuple  # that of its (first) output
    has_modes: bool = False  # it acts otherwise in training, and writes state then
    any_features: bool = False  # it takes any size of the last axis
    takes_ids: bool = False

    def inputs(self, *batch, dtype=jnp.float32):
        random, shape = np.random.default_rng(0), (*batch, *self.example)
        if self.takes_ids:
            return jnp.asarray(random.integers(0, 4, shape))
        return jnp.asarray(random.normal(size=shape).astype(dtype))


def keyed(cls, *args, **options):
    return lambda key, dtype: cls(*args, **options, dtype=dtype, key=key)


def keyless(cls, *args, **options):
    return lambda key, dtype: cls(*args, **options, dtype=dtype)


def plain(cls, *args, **options):
    return lambda key, dtype: cls(*args, **options)


def lazy(cls, example, *args):
    return lambda **o: om.materialize(cls(*args, **o), np.ones(example, np.float32))


def linear(**options):
    return nn.Linear(4, 4, **options)


def noisy_block(key, dtype):
    return nn.Sequential(linear(key=key, dtype=dtype), nn.Dropout(0.25, key=key), jnp.tanh)


def adapted(key, dtype):
    layer = nn.LoRA(linear(key=key, dtype=dtype), 4, dtype=dtype, key=key)
    layer.up = layer.down
    return layer


def spectral(key, dtype):
    layer = nn.SpectralNorm(linear(key=key, dtype=dtype), key=key)
    layer.layer.weight = layer.layer.weight.T  # so that its vectors have some way to go
    return layer


def stack(key, dtype):
    return nn.Stack(lambda key: noisy_block(key, dtype), 2, checkpoint=True, key=key)


def bidirectional(**options):
    return nn.Bidirectional(nn.RNNCell(4, 4, **options), nn.RNNCell(4, 4, **options))


def neural_ode(**options):
    return nn.NeuralODE(linear(**options), autonomous=True)


VECTOR, SEQUENCE, IMAGE, VOLUME = (4,), (4, 4), (4, 4, 4), (2, 2, 2, 4)
FREE = {"any_features": True}
ATTENTION = {"num_kv_heads": 1, "rotary": nn.RotaryEmbedding()}

ROWS = [
    Row("Linear", linear, VECTOR, VECTOR),
    Row("Einsum", keyed(nn.Einsum, "d,hdk->kh", (2, 4, 2)), VECTOR, (2, 2)),
    Row("Embedding", keyed(nn.Embedding, 4, 4, 1), (), VECTOR, takes_ids=True),
    Row("RotaryEmbedding", plain(nn.RotaryEmbedding), IMAGE, IMAGE),
    Row("MLP", keyed(nn.MLP, 4, 4, 4, 1), VECTOR, VECTOR),
    Row("Sequential", noisy_block, VECTOR, VECTOR, has_modes=True),
    Row("Stack", stack, VECTOR, VECTOR, has_modes=True),
    Row("Identity", plain(nn.Identity), VECTOR, VECTOR, **FREE),
    Row("PReLU", keyless(nn.PReLU, 4), VECTOR, VECTOR),
    Row("Dropout", lambda key, dtype: nn.Dropout(key=key), VECTOR, VECTOR, True, **FREE),
    Row("Conv1d", keyed(nn.Conv1d, 4, 4, 1, padding="causal"), SEQUENCE, SEQUENCE),
    Row("Conv2d", keyed(nn.Conv2d, 4, 4, 3, 2, 1, padding_mode="circular"), IMAGE, (2, 2, 4)),
    Row("Conv3d", keyed(nn.Conv3d, 4, 4, 2, groups=2), VOLUME, (1, 1, 1, 4)),
    Row("ConvTranspose1d", keyed(nn.ConvTranspose1d, 4, 4, 1, 2, "same"), SEQUENCE, (8, 4)),
    Row(
        "ConvTranspose2d",
        keyed(nn.ConvTranspose2d, 4, 4, 3, 1, 1, padding_mode="reflect"),
        IMAGE,
        IMAGE,
    ),
    Row("ConvTranspose3d", keyed(nn.ConvTranspose3d, 4, 4, 2, groups=2), VOLUME, (3, 3, 3, 4)),
    Row("LazyLinear", lazy(nn.LazyLinear, VECTOR, 4), VECTOR, VECTOR),
    Row("LazyConv1d", lazy(nn.LazyConv1d, SEQUENCE, 4, 1), SEQUENCE, SEQUENCE),
    Row("LazyConv2d", lazy(nn.LazyConv2d, IMAGE, 4, 3, 2, 1), IMAGE, (2, 2, 4)),
    Row("LazyConv3d", lazy(nn.LazyConv3d, VOLUME, 4, 2, 1, 0, 1, 2), VOLUME, (1, 1, 1, 4)),
    Row("LazyConvTranspose1d", lazy(nn.LazyConvTranspose1d, SEQUENCE, 4, 1), SEQUENCE, SEQUENCE),
    Row("LazyConvTranspose2d", lazy(nn.LazyConvTranspose2d, IMAGE, 4, 3, 1, 1), IMAGE, IMAGE),
    Row(
        "LazyConvTranspose3d",
        lazy(nn.LazyConvTranspose3d, VOLUME, 4, 2, 1, 0, 0, 2),
        VOLUME,
        (3, 3, 3, 4),
    ),
    Row("MaxPool1d", plain(nn.MaxPool1d, 2, 1, dilation=2), SEQUENCE, (2, 4), **FREE),
    Row("MaxPool2d", plain(nn.MaxPool2d, 2), IMAGE, (2, 2, 4), **FREE),
    Row("MaxPool3d", plain(nn.MaxPool3d, 2), VOLUME, (1, 1, 1, 4), **FREE),
    Row("AvgPool1d", plain(nn.AvgPool1d, 3, ceil_mode=True), SEQUENCE, (2, 4), **FREE),
    Row("AvgPool2d", plain(nn.AvgPool2d, 2), IMAGE, (2, 2, 4), **FREE),
    Row("AvgPool3d", plain(nn.AvgPool3d, 2), VOLUME, (1, 1, 1, 4), **FREE),
    Row("AdaptiveMaxPool1d", plain(nn.AdaptiveMaxPool1d, 3), SEQUENCE, (3, 4), **FREE),
    Row("AdaptiveMaxPool2d", plain(nn.AdaptiveMaxPool2d, 2), IMAGE, (2, 2, 4), **FREE),
    Row("AdaptiveMaxPool3d", plain(nn.AdaptiveMaxPool3d, 1), VOLUME, (1, 1, 1, 4), **FREE),
    Row("AdaptiveAvgPool1d", plain(nn.AdaptiveAvgPool1d, 3), SEQUENCE, (3, 4), **FREE),
    Row("AdaptiveAvgPool2d", plain(nn.AdaptiveAvgPool2d, 2), IMAGE, (2, 2, 4), **FREE),
    Row("AdaptiveAvgPool3d", plain(nn.AdaptiveAvgPool3d, 1), VOLUME, (1, 1, 1, 4), **FREE),
    Row("Upsample", plain(nn.Upsample, None, 1.5, "bilinear"), IMAGE, (6, 6, 4), **FREE),
    Row("BatchNorm", keyless(nn.BatchNorm, 4), VECTOR, VECTOR, has_modes=True),
    Row("LayerNorm", keyless(nn.LayerNorm, 4), VECTOR, VECTOR),
    Row("RMSNorm", keyless(nn.RMSNorm, 4), VECTOR, VECTOR),
    Row("GroupNorm", keyless(nn.GroupNorm, 2, 4, spatial_dims=1), SEQUENCE, SEQUENCE),
    Row("InstanceNorm", keyless(nn.InstanceNorm, 4, spatial_dims=1), SEQUENCE, SEQUENCE),
    Row("SpectralNorm", spectral, VECTOR, VECTOR, has_modes=True),
    Row("WeightNorm", lambda **o: nn.WeightNorm(linear(**o)), VECTOR, VECTOR),
    Row(
        "MultiheadAttention",
        keyed(nn.MultiheadAttention, 4, 2, 0.5, **ATTENTION),
        SEQUENCE,
        SEQUENCE,
        True,
    ),
    Row("RNNCell", keyed(nn.RNNCell, 4, 4), VECTOR, VECTOR),
    Row("GRUCell", keyed(nn.GRUCell, 4, 4), VECTOR, VECTOR),
    Row("LSTMCell", keyed(nn.LSTMCell, 4, 1), VECTOR, (1,)),
    Row("RNN", lambda **o: nn.RNN(nn.LSTMCell(4, 1, **o)), SEQUENCE, (4, 1)),
    Row("Bidirectional", bidirectional, SEQUENCE, (4, 8)),
    Row("LoRA", adapted, VECTOR, VECTOR),
    Row("NeuralODE", neural_ode, VECTOR, VECTOR),
]

QUICK = {"Conv2d", "BatchNorm"}
# One layer of each family, for the columns that test the mechanism more than the layer.
FAMILIES = QUICK | {"Linear", "Dropout", "MaxPool2d", "SpectralNorm", "LoRA", "NeuralODE"}
FAMILIES |= {"Embedding", "MultiheadAttention", "RNN", "Stack"}
