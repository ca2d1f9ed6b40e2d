"""Layers exported with symbolic sizes, and compared with the layer itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin
from tests.nn.table import CHOSEN


def exported(fn, *shapes):
    """`fn` for arguments given as `(symbolic shape, dtype)` or as example arrays."""
    scope = jax.export.SymbolicScope()
    arguments = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape[0], scope=scope), shape[1])
        if isinstance(shape, tuple)
        else shape
        for shape in shapes
    ]
    return jax.export.export(jax.jit(fn))(*arguments).call


def assert_exports(layer, shape, *inputs, call=lambda layer, x: layer(x)):
    def run(x):
        copy = twin(layer)
        return call(copy, x), om.state(copy, om.Buffer)

    program = exported(run, (shape, inputs[0].dtype))
    for x in inputs:
        assert_close(program(x), jax.jit(run)(x), 1e-4)


UNSCANNED = [row for row in CHOSEN if row.name not in ("RNN", "Bidirectional")]


@pytest.mark.parametrize("row", UNSCANNED, ids=lambda row: row.name)
def test_every_layer_exports(row):
    """An example's first axis is time, unless it is the only one."""
    layer, example = row.build(key=KEY, dtype=jnp.float32), row.example
    if len(example) > 1:
        assert_exports(layer, f"batch, time, {str(example[1:])[1:-1]}", row.inputs(2))
    else:
        assert_exports(layer, ", ".join(["batch", "time", *map(str, example)]), row.inputs(3, 2))


def masked(layer, x):
    return layer(x, mask=x[..., 0] > 0)


WINDOWS = [
    nn.Conv1d(2, 2, 3, 2, "same", **RANDOM),
    nn.Conv1d(2, 2, 4, 2, "same", padding_mode="reflect", **RANDOM),
    nn.Conv1d(2, 2, 3, 2, "causal", padding_mode="replicate", **RANDOM),
    nn.ConvTranspose1d(2, 2, 3, 2, 2, 1, **RANDOM),
    nn.ConvTranspose1d(2, 2, 3, 2, "same", padding_mode="circular", **RANDOM),
    nn.MaxPool1d(3, 2, "same"),
    nn.MaxPool1d(2, 3, 1, ceil_mode=True),
    nn.MaxPool1d(2, 2, 1, 2, ceil_mode=True),
    nn.AvgPool1d(3, 2, "same", count_include_pad=False),
    nn.AvgPool1d(3, 2, 1, ceil_mode=True),
    nn.AdaptiveAvgPool1d(4),
    nn.Upsample(None, (2,)),
    nn.Upsample(None, (1.5,), "nearest-exact"),
    nn.Upsample((7,)),
    nn.Upsample(7, None, "linear", True),
]


@pytest.mark.parametrize("layer", WINDOWS, ids=lambda layer: type(layer).__name__)
def test_a_window_follows_the_length_that_it_is_given(layer):
    assert_exports(layer, "batch, time, 2", normal(1, 5, 2), normal(2, 6, 2))


@pytest.mark.parametrize(
    "layer, call",
    [
        (nn.BatchNorm(2), masked),
        (nn.GroupNorm(1, 2, spatial_dims=1), masked),
        (
            nn.MultiheadAttention(2, 1, window=1, **RANDOM),
            lambda layer, x: layer(x, key_mask=x[..., 0] > 0, bias=x @ x.mT, is_causal=True),
        ),
    ],
    ids=["BatchNorm", "GroupNorm", "MultiheadAttention"],
)
def test_masks_export(layer, call):
    assert_exports(layer, "batch, time, 2", normal(2, 5, 2), call=call)


def test_an_exported_batch_norm_gives_nan_for_a_batch_of_one():
    assert np.isnan(exported(lambda x: nn.BatchNorm(1)(x), ("batch, 1", "f4"))(normal(1, 1))).all()
