"""Layers. Channels come last, and inputs may have any number of leading batch axes."""

from objmod.core.base.pickling import publish
from objmod.nn.activations import PReLU
from objmod.nn.attention import MultiheadAttention
from objmod.nn.cache import KeyValueCache
from objmod.nn.cde import NeuralCDE
from objmod.nn.cells import GRUCell, LSTMCell, RNNCell
from objmod.nn.containers import MLP, Identity, Sequential, Stack
from objmod.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from objmod.nn.decoding import decoding
from objmod.nn.dropout import Dropout
from objmod.nn.embedding import Embedding, RotaryEmbedding
from objmod.nn.lazy import Lazy
from objmod.nn.lazy_layers import (
    LazyConv1d,
    LazyConv2d,
    LazyConv3d,
    LazyConvTranspose1d,
    LazyConvTranspose2d,
    LazyConvTranspose3d,
    LazyLinear,
)
from objmod.nn.linear import Einsum, Linear
from objmod.nn.lora import LoRA, LoRAParam, add_lora, merge_lora
from objmod.nn.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from objmod.nn.ode import NeuralODE
from objmod.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from objmod.nn.recurrent import RNN, Bidirectional
from objmod.nn.upsampling import Upsample
from objmod.nn.weight_norms import SpectralNorm, WeightNorm

__all__ = [
    "MLP",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "Bidirectional",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Einsum",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "InstanceNorm",
    "KeyValueCache",
    "LSTMCell",
    "LayerNorm",
    "Lazy",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyLinear",
    "Linear",
    "LoRA",
    "LoRAParam",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MultiheadAttention",
    "NeuralCDE",
    "NeuralODE",
    "PReLU",
    "RMSNorm",
    "RNNCell",
    "RotaryEmbedding",
    "Sequential",
    "SpectralNorm",
    "Stack",
    "Upsample",
    "WeightNorm",
    "add_lora",
    "decoding",
    "merge_lora",
]

publish(__name__)
