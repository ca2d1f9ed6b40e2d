"""`rename` and `layout`. tests/pytorch has every layer against PyTorch's own `state_dict`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import objmod as om
from objmod import nn
from tests.models import Box, Gain, Pair, bits, key, plain, refused
from tests.nn.helpers import RANDOM
from tests.storage.checkpointed import contents

SQUARE = np.arange(4, dtype=np.float32).reshape(2, 2)


@pytest.fixture
def published(tmp_path):
    def write(arrays):
        arrays = {name: np.ascontiguousarray(x, np.float32) for name, x in arrays.items()}
        safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
        return tmp_path / "model.safetensors"

    return write


def linear(size=2, **options):
    return nn.Linear(size, size, use_bias=False, **RANDOM | options)


def abstract(build):
    return om.filter_eval_shape(build)


def test_convert_runs_first_then_each_rule_in_order_then_the_layout(published):
    path = published({"fc1.W": SQUARE, "pooler.W": SQUARE})
    rename = {r"^pooler": None, r"fc(\d)": r"dense\1", "dense1": "value", r"\.w$": ".weight"}

    def convert(entries):
        return {name.lower(): 2 * x for name, x in entries.items()}

    model = om.load(path, Box(linear()), layout="torch", rename=rename, convert=convert)
    np.testing.assert_array_equal(model.value.weight, 2 * SQUARE.T)


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"rename": {"a": "b"}}])
def test_a_file_of_pytorchs_needs_a_layout(published, options):
    path, layer = published({"weight": SQUARE}), linear()
    with refused(om.CheckpointError, 'layout="torch"', 'layout="objmod"', keeps=layer):
        om.load(path, layer, **options)
    for said in {"layout": "objmod"}, {"convert": dict}:
        np.testing.assert_array_equal(om.load(path, linear(), **said).weight, SQUARE)
    np.testing.assert_array_equal(om.load(path, nn.Embedding(2, 2, key=key())).weight, SQUARE)


def test_an_unequal_fused_projection_a_tie_and_an_adapter(published):
    fused = np.arange(32.0).reshape(8, 4)
    path = published({"in_proj.weight": fused, "out_proj.weight": fused[:4]})
    layer = nn.MultiheadAttention(4, 2, num_kv_heads=1, use_bias=False, **RANDOM)
    layer.k_proj.weight = om.Shared(layer.k_proj.weight)
    layer.v_proj = nn.LoRA(layer.v_proj, 1, key=key())
    om.load(path, layer, layout="torch", keep=nn.LoRAParam)
    parts = layer.q_proj.weight, layer.k_proj.weight.value, layer.v_proj.base.weight
    np.testing.assert_array_equal(np.concatenate(parts, 1), fused.T)


def test_two_names_for_one_array_must_agree(published):
    rename, table = {"head": "weight"}, nn.Embedding(2, 2, key=key())
    om.load(published({"weight": SQUARE, "head": SQUARE}), table, rename=rename)
    np.testing.assert_array_equal(table.weight, SQUARE)
    with refused(om.CheckpointError, "weight (from head)", "differ", keeps=table):
        om.load(published({"weight": SQUARE, "head": -SQUARE}), table, rename=rename)


def noisy_stack(depth=11):
    def block(key):
        return nn.Sequential(nn.Dropout(key=key), linear(dtype=jnp.bfloat16))

    return Pair(nn.Stack(block, depth, key=key()), nn.Dropout(key=key()))


@pytest.mark.parametrize("name", ["left.{}.1.weight", "left.blocks.{}.layers.1.weight"])
def test_numbered_blocks_fill_a_stack_and_its_streams_are_seeded_apart(published, name):
    path = published({name.format(i): SQUARE + i for i in range(11)})
    model = om.load(path, abstract(noisy_stack), layout="torch", cast=True)
    dropout, layer = model.left.blocks
    np.testing.assert_array_equal(layer.weight, [SQUARE.T + i for i in range(11)])
    assert layer.weight.dtype == jnp.bfloat16
    assert len({*map(tuple, plain(dropout.rng.key).tolist()), bits(model.right.rng.key)}) == 12
    model.right(jnp.ones(1))
    streams = contents(om.state(model, om.RngState))
    om.load(path, model, layout="torch", cast=True)
    assert contents(om.state(model, om.RngState)) == streams


def test_a_stack_of_stacks_and_one_that_is_stacked_in_the_file(published):
    def build():
        return nn.Stack(lambda key: nn.Stack(lambda key: linear(), 2, key=key), 3, key=key)

    key, weights = jax.random.key(0), np.arange(24.0).reshape(3, 2, 2, 2)
    for arrays in (
        {f"{i}.{j}.weight": weights[i, j] for i, j in np.ndindex(3, 2)},
        {f"{i}.blocks.weight": weights[i] for i in range(3)},
        {"blocks.blocks.weight": weights},
    ):
        model = om.load(published(arrays), abstract(build), layout="torch")
        np.testing.assert_array_equal(model.blocks.blocks.weight, weights.mT)


def test_a_list_of_ours_loads_into_a_stack(tmp_path):
    om.save(tmp_path / "list", blocks := [nn.Dropout(key=key(seed)) for seed in (1, 2)])
    stack = om.load(tmp_path / "list", nn.Stack(nn.Dropout, 2, key=key()))
    assert [*map(bits, stack.blocks.rng.key)] == [bits(block.rng.key) for block in blocks]


@pytest.mark.parametrize(
    ("arrays", "phrases"),
    [
        ({"0.weight": SQUARE}, ["blocks.weight: missing from the file for block 1"]),
        ({f"{i}.weight": SQUARE for i in range(3)}, ["2.weight: unexpected"]),
        ({"0.weight": SQUARE, "1.weight": SQUARE[:1]}, ["[1, 2], which gives float32[2, 1], not"]),
        ({"0.weight": SQUARE, "1.weight": SQUARE[0]}, ["1.weight", "not how PyTorch would"]),
        ({"0.weight": SQUARE, "blocks.weight": [SQUARE] * 2}, ["both stacked and block by"]),
        ({"0.wieght": SQUARE}, ["0.wieght: unexpected", "Did you mean blocks.weight?"]),
    ],
)
def test_a_misfit_is_explained(published, arrays, phrases):
    stack = abstract(lambda: nn.Stack(lambda key: linear(), 2, key=key()))
    with refused(om.CheckpointError, *phrases, keeps=stack):
        om.load(published(arrays), stack, layout="torch")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"layout": "flax"}, "no layout 'flax'"),
        ({"rename": str.lower}, "must be a dict"),
        ({"rename": {"*.w": "w"}}, "not globs"),
        ({"rename": {"w": r"\1"}}, "invalid group"),
        ({"rename": {"w": 1}}, "cannot use 'w': 1"),
    ],
)
def test_bad_options(published, options, phrase):
    with refused(om.ObjmodError, phrase):
        om.load(published({"w": 1}), Gain(), **options)


def test_a_layout_holds_the_model_and_one_entry(published):
    size, weight = 2**22, np.ones((1024, 1024))  # large beside what tracing takes
    names = [f"{side}.{i}.weight" for side in ("left", "right") for i in range(4)]
    path = published(dict.fromkeys(names, weight))
    layer = lambda key: nn.Linear(1024, 1024, use_bias=False, key=key)  # noqa: E731
    model = abstract(lambda: Pair(nn.Stack(layer, 4, key=key()), [layer(key()) for _ in range(4)]))
    tracemalloc.start()
    om.load(path, model, layout="torch")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 * size <= peak < 9.5 * size
