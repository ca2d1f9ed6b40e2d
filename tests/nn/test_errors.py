"""A bad option or input raises with the layer's name, what it expected and what it received."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import refused
from tests.nn.helpers import KEY, RANDOM

LINEAR, CELL = nn.Linear(4, 4, **RANDOM), nn.GRUCell(4, 3, **RANDOM)
ATTENTION = nn.MultiheadAttention(4, 2, **RANDOM)
K = {"key": KEY}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_explains(error, name, expected, received):
    pattern = f"{name} expected .*{re.escape(expected)}.*, but received .*{re.escape(received)}"
    assert re.match(pattern, str(error)), str(error)


OPTIONS = [
    (nn.Linear, (0, 3), K, "in_features", "0"),
    (nn.Linear, (2, 3.0), K, "out_features to be an integer", "3.0"),
    (nn.Linear, (2, 3), K | {"dtype": jnp.int32}, "floating", "int32"),
    (nn.Einsum, ("d,dh", (2, 3)), K, "an equation", "'d,dh'"),
    (nn.Einsum, ("d,dh->k", (2, 3)), K, "an equation", "'d,dh->k'"),
    (nn.Einsum, ("d,dd->d", (2, 2)), K, "an equation", "'d,dd->d'"),
    (nn.Einsum, ("d,dh->h", (2,)), K, "one size each for dh", "(2,)"),
    (nn.Embedding, (3, 2, 3), K, "one of its 3 ids", "3"),
    (nn.RotaryEmbedding, (), {"base": 0}, "above 0", "0"),
    (nn.MLP, (2, 2, 4, -1), K, "depth", "-1"),
    (nn.MLP, (2, 2, 4, 1, "relu"), K, "activation to be callable", "'relu'"),
    (nn.Sequential, ([jnp.tanh],), {}, "layer 0 to be callable", "["),
    (nn.Stack, (LINEAR, 2), K, "a function that builds", "a Linear"),
    (nn.Stack, (lambda key: LINEAR, 0), K, "depth", "0"),
    (nn.Stack, (lambda key: None, 2), K, "block to be callable", "None"),
    (nn.Stack, (lambda key: nn.Sequential(LINEAR), 4), K, "own its arrays", "layers.0.weight"),
    (nn.Stack, (lambda key: jnp.sin, 2), K | {"checkpoint": "dots"}, "a policy", "'dots'"),
    (nn.PReLU, (0,), {}, "num_parameters", "0"),
    (nn.Dropout, (1.5,), K, "from 0 to 1", "1.5"),
    (nn.Dropout, (float("nan"),), K, "from 0 to 1", "nan"),
    (nn.Dropout, (), K | {"shared_axes": (1,)}, "negative", "(1,)"),
    (nn.Conv2d, (4, 4, (3, 3, 3)), K, "kernel_size", "(3, 3, 3)"),
    (nn.Conv2d, (4, 4, 3, 0), K, "stride", "0"),
    (nn.Conv2d, (4, 4, 3, 1, "SAME"), K, '"same"', "'SAME'"),
    (nn.Conv2d, (4, 4, 3, 1, -1), K, "padding", "-1"),
    (nn.Conv1d, (4, 4, 3, 1, (1, 2)), K, "1 integers or pairs", "(1, 2)"),
    (nn.Conv2d, (4, 6, 3), K | {"groups": 4}, "groups to divide out_channels=6", "4"),
    (nn.Conv2d, (4, 4, 3), K | {"padding_mode": "wrap"}, "'circular'", "'wrap'"),
    (nn.Conv1d, (4, 4, 3, 1, "causal"), K | {"padding_mode": "circular"}, "'causal'", "'circular'"),
    (nn.ConvTranspose1d, (4, 4, 3, 2, 0, 2), K, "less than the stride", "2"),
    (nn.ConvTranspose1d, (4, 4, 3, 2, "same", 1), K, "no output_padding", "1"),
    (nn.LazyConv2d, (0, 3), K, "out_channels", "0"),
    (nn.LazyLinear, (None,), K, "out_features", "None"),
    (nn.MaxPool2d, (2, 2, 2), {}, "less padding than the window", "2"),
    (nn.AvgPool1d, (2, 2, "same", True), {}, "ceil_mode=False", "True"),
    (nn.AdaptiveAvgPool2d, (0,), {}, "output_size", "0"),
    (nn.Upsample, (4, 2), {}, "either size or scale_factor", "4 and 2"),
    (nn.Upsample, (None, 0), {}, "scale_factor to be a number above 0", "0"),
    (nn.Upsample, (4, None, "cubic"), {}, "'bicubic'", "'cubic'"),
    (nn.Upsample, (4, None, "nearest", True), {}, "for align_corners", "'nearest'"),
    (nn.Upsample, ((4, 4), None, "linear"), {}, "agree on", "(4, 4)"),
    (nn.BatchNorm, (4,), {"momentum": 9}, "momentum", "9"),
    (nn.LayerNorm, ((),), {}, "features", "()"),
    (nn.RMSNorm, (4, -1.0), {}, "eps", "-1.0"),
    (nn.GroupNorm, (3, 4), {}, "num_groups to divide num_channels=4", "3"),
    (nn.InstanceNorm, (4,), {"spatial_dims": 0}, "spatial_dims", "0"),
    (nn.WeightNorm, (jnp.tanh,), {}, "a callable module", "tanh"),
    (nn.WeightNorm, (LINEAR, "kernel"), {}, "['weight', 'bias']", "'kernel'"),
    (nn.WeightNorm, (nn.LayerNorm(4), "bias"), {}, "nonzero", "zeros"),
    (nn.SpectralNorm, (LINEAR,), K | {"axis": 2}, "(4, 4)", "2"),
    (nn.SpectralNorm, (LINEAR, "weight", 0), K, "n_power_iterations", "0"),
    (nn.MultiheadAttention, (6, 4), K, "num_heads to divide embed_dim=6", "4"),
    (nn.MultiheadAttention, (8, 4), K | {"num_kv_heads": 3}, "divide num_heads=4", "3"),
    (nn.MultiheadAttention, (8, 4, 2), K, "dropout", "2"),
    (nn.MultiheadAttention, (8, 4), K | {"rotary": True}, "rotary to be callable", "True"),
    (nn.MultiheadAttention, (8, 4), K | {"window": (2, -1)}, "window", "(2, -1)"),
    (nn.MultiheadAttention, (8, 4), K | {"implementation": "flash"}, '"cudnn"', "'flash'"),
    (nn.RNNCell, (2, 2), K | {"activation": "relu"}, "callable", "'relu'"),
    (nn.LSTMCell, (2, 0), K, "hidden_size", "0"),
    (nn.RNN, (nn.RNN(CELL),), {}, "a cell", "a RNN"),
    (nn.LoRA, (CELL, 2), K, "a Linear", "a GRUCell"),
    (nn.LoRA, (LINEAR, 0), K, "rank", "0"),
    (nn.NeuralODE, (LINEAR,), {}, "field(y, t)", "a Linear that takes no t"),
    (nn.NeuralODE, (jnp.add,), {"rtol": 0, "atol": 0}, "above 0", "0"),
]


@pytest.mark.parametrize(
    "cls, args, options, expected, received",
    OPTIONS,
    ids=[f"{o[0].__name__}: {o[3]}" for o in OPTIONS],
)
def test_a_bad_option(cls, args, options, expected, received):
    with pytest.raises(ValueError) as caught:
        cls(*args, **options)
    assert_explains(caught.value, cls.__name__, expected, received)


X = ones(2, 3, 4)
INPUTS = [
    (LINEAR, [ones(2, 5)], {}, "(..., 4)", "(2, 5)"),
    (LINEAR, [1.0], {}, "(..., 4)", "()"),
    (LINEAR, [(X, X)], {}, "an array", "a tuple"),
    (LINEAR, [np.full(4, 2**32 + 1)], {}, "fit in 32 bits", "4294967297"),
    (nn.MLP(4, 4, 4, 1, **RANDOM), [ones(5)], {}, "(..., 4)", "(5,)"),
    (nn.Embedding(3, 2, **K), [X], {}, "integer ids", "float32"),
    (nn.RotaryEmbedding(), [ones(2, 2, 3)], {}, "even", "3"),
    (nn.RotaryEmbedding(), [X, ones(3)], {}, "positions of shape (2,)", "(3,)"),
    (nn.PReLU(3), [ones(2, 1)], {}, "(..., 3)", "(2, 1)"),
    (nn.Dropout(shared_axes=(-3,), **K), [ones(2, 2)], {}, "size, size, size", "(2, 2)"),
    (
        nn.Conv2d(3, 2, 3, **RANDOM),
        [ones(1, 3, 8, 8)],
        {},
        "(..., height, width, 3)",
        "(1, 3, 8, 8)",
    ),
    (nn.Conv2d(4, 2, 3, **RANDOM), [X], {}, "at least (3, 3)", "(2, 3)"),
    (nn.ConvTranspose1d(4, 2, 1, 1, 2, **RANDOM), [X], {}, "leave an output", "(3,)"),
    (nn.MaxPool1d(4), [X], {}, "at least (4,)", "(3,)"),
    (nn.AdaptiveAvgPool1d(1), [ones(0, 4)], {}, "at least (1,)", "(0,)"),
    (nn.LayerNorm(4), [ones(4, dtype=np.complex64)], {}, "real", "complex64"),
    (nn.LayerNorm(4, use_weight=False, use_bias=False), [ones(1)], {}, "(..., 4)", "(1,)"),
    (nn.GroupNorm(2, 4), [X], {}, "(batch, height, width, 4)", "(2, 3, 4)"),
    (nn.GroupNorm(2, 4), [X[None]], {"mask": X[..., 0] > 0}, "mask of shape (1, 2, 3)", "(2, 3)"),
    (nn.Upsample(4), [X], {}, "(batch, height, width, channels)", "(2, 3, 4)"),
    (nn.Upsample(None, (0.25,)), [X], {}, "above 0", "(3,)"),
    (nn.BatchNorm(4), [ones(1, 4)], {}, "more than one value", "(1, 4)"),
    (nn.BatchNorm(4), [X], {"mask": ones(3, dtype=bool)}, "mask of shape (2, 3)", "(3,)"),
    (nn.BatchNorm(4), [X], {"mask": ones(2, 3)}, "boolean", "float32"),
    (nn.BatchNorm(4, axis_name="b"), [X], {}, "axis named 'b'", "outside"),
    (ATTENTION, [X, ones(1, 3, 4)], {}, "a key of shape (2, 3, 4)", "(1, 3, 4)"),
    (ATTENTION, [X, X, ones(2, 5, 4)], {}, "a value of shape (2, 3, 4)", "(2, 5, 4)"),
    (ATTENTION, [X], {"mask": ones(3, 3)}, "boolean", "float32"),
    (ATTENTION, [X], {"mask": ones(2, 3, dtype=bool)}, "(3, 3), (2, 3, 3) or", "(2, 3)"),
    (ATTENTION, [X], {"key_mask": ones(3, dtype=bool)}, "key_mask of shape (2, 3)", "(3,)"),
    (ATTENTION, [X], {"bias": ones(3, 3, dtype=bool)}, "floating bias", "bool"),
    (ATTENTION, [X], {"positions": ones(3)}, "no rotary", "(3,)"),
    (CELL, [ones(2, 4), ones(3)], {}, "a state of shape (2, 3)", "(3,)"),
    (nn.LSTMCell(4, 3, **RANDOM), [ones(2, 4), ones(2, 3)], {}, "pair (h, c)", "(2, 3)"),
    (nn.RNN(CELL), [ones(4)], {}, "(..., time, 4)", "(4,)"),
    (nn.RNN(CELL), [X], {"lengths": ones(3, dtype=int)}, "lengths of shape (2,)", "(3,)"),
    (nn.RNN(CELL), [X], {"lengths": ones(2)}, "integer lengths", "float32"),
    (nn.RNN(CELL), [X], {"lengths": np.full(2, 2**32)}, "fit in 32 bits", "4294967296"),
    (nn.RNN(CELL), [X], {"mask": ones(3, dtype=bool)}, "mask of shape (2, 3)", "(3,)"),
    (nn.RNN(jnp.add), [X], {}, "no initial_state", "None"),
    (nn.Bidirectional(CELL, CELL), [X, ones(2, 3)], {}, "pair (forward, backward)", "(2, 3)"),
    (nn.Stack(lambda key: jnp.sum, 2, **K), [X], {}, "keep the shape (2, 3, 4)", "()"),
]


@pytest.mark.parametrize(
    "layer, args, options, expected, received",
    INPUTS,
    ids=[f"{type(i[0]).__name__}: {i[3]}" for i in INPUTS],
)
def test_a_bad_input(layer, args, options, expected, received):
    with refused(ValueError, keeps=layer):
        try:
            layer(*args, **options)
        except ValueError as error:
            assert_explains(error, type(layer).__name__, expected, received)
            raise


@pytest.mark.parametrize(
    "layer",
    [LINEAR, nn.LayerNorm(4), nn.BatchNorm(4), nn.PReLU(4), nn.Conv1d(4, 4, 1, **RANDOM)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_stack_of_layers_does_not_broadcast_against_the_batch(layer):
    stacked = jax.tree.map(lambda array: np.stack([array] * 4), layer)
    with refused(ValueError, type(layer).__name__, "om.filter_vmap"):
        stacked(ones(4, 4, 4))


def test_the_error_is_objmods_and_pickles():
    with pytest.raises(om.StructureError) as caught:
        LINEAR(ones(5))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
