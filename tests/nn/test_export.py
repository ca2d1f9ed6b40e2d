"""Layers exported with symbolic sizes, and compared with the layer itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin
from tests.nn.table import QUICK, ROWS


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


@pytest.mark.full_run(but=QUICK)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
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


@pytest.mark.full_run(but="AdaptiveAvgPool1d")
@pytest.mark.parametrize("layer", WINDOWS, ids=lambda layer: type(layer).__name__)
def test_a_window_follows_the_length_that_it_is_given(layer):
    assert_exports(layer, "batch, time, 2", normal(1, 5, 2), normal(2, 6, 2))


@pytest.mark.full_run(but="MultiheadAttention")
@pytest.mark.parametrize(
    "layer, call",
    [
        (nn.BatchNorm(2), masked),
        (nn.RNN(nn.GRUCell(2, 2, **RANDOM), reverse=True), masked),
        (nn.GroupNorm(1, 2, spatial_dims=1), masked),
        (
            nn.MultiheadAttention(2, 1, window=1, **RANDOM),
            lambda layer, x: layer(x, key_mask=x[..., 0] > 0, bias=x @ x.mT, is_causal=True),
        ),
    ],
    ids=["BatchNorm", "RNN", "GroupNorm", "MultiheadAttention"],
)
def test_masks_export(layer, call):
    assert_exports(layer, "batch, time, 2", normal(2, 5, 2), call=call)


def test_an_exported_batch_norm_gives_nan_for_a_batch_of_one():
    assert np.isnan(exported(lambda x: nn.BatchNorm(1)(x), ("batch, 1", "f4"))(normal(1, 1))).all()


def decoder():
    stack = nn.Stack(lambda key: nn.MultiheadAttention(4, 2, window=1, key=key), 2, key=KEY)
    stack.blocks.rotary = nn.RotaryEmbedding()
    return stack


@pytest.mark.full_run
@pytest.mark.parametrize("time, pieces", [("1", [1, 1, 1]), ("time", [2, 1])], ids=str)
def test_decoding_exports_and_an_overrun_gives_nan(time, pieces):
    model, x = decoder(), normal(2, 3, 4)
    expected = om.filter_jit(model)(x, is_causal=True)
    model.blocks.init_cache(3, (2,))

    def step(x, keys, values, length):
        copy = twin(model)
        cache = copy.blocks.cache = nn.KeyValueCache(keys, values, length)
        return copy(x, is_causal=True), cache.keys, cache.values, cache.length

    state, cached = [*om.state(model.blocks.cache).values()], ("2, batch, 3, 2, 2", "f4")
    program, ys = exported(step, (f"batch, {time}, 4", "f4"), cached, cached, state[2]), []
    for piece in np.split(x, np.cumsum(pieces)[:-1], 1):
        y, *state = program(piece, *state)
        ys.append(y)
    assert_close(np.concatenate(ys, 1), expected)
    for length in 3, 9, -1:  # at 9, the window holds no key at all
        y, *after = program(x[:, :1], *state[:2], jnp.full(2, length))
        assert np.isnan(y).all()
        assert np.isnan(program(x[:, :1], *after)[0]).all()


@pytest.mark.full_run
def test_a_cache_may_be_made_inside_an_exported_program():
    def generate(prompt):
        model = twin(fresh)
        model.blocks.init_cache(prompt.shape[1] + 2, prompt.shape[:1])
        last = model(prompt, is_causal=True)[:, -1:]
        return om.filter_scan(lambda x, _: (model(x), x), last, length=2)

    fresh, prompt = decoder(), normal(2, 3, 4)
    program = exported(generate, ("batch, time, 4", "f4"))
    assert_close(program(prompt), jax.jit(generate)(prompt))
