"""Every layer takes an `om.Rng` for its key, and an `om.Shared` for any of its arrays."""

import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Pair, assert_same
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin
from tests.nn.table import ROWS

KEYED = {
    "Linear": lambda key: nn.Linear(4, 4, key=key),
    "Einsum": lambda key: nn.Einsum("a,ab->b", (4, 4), key=key),
    "Embedding": lambda key: nn.Embedding(4, 4, key=key),
    "MLP": lambda key: nn.MLP(4, 4, 4, 1, key=key),
    "Stack": lambda key: nn.Stack(lambda key: nn.Dropout(key=key), 2, key=key),
    "Dropout": lambda key: nn.Dropout(key=key),
    "Conv": lambda key: nn.Conv1d(4, 4, 1, key=key),
    "ConvTranspose": lambda key: nn.ConvTranspose1d(4, 4, 1, key=key),
    "LazyLinear": lambda key: nn.LazyLinear(4, key=key),
    "LazyConv": lambda key: nn.LazyConv1d(4, 1, key=key),
    "RNNCell": lambda key: nn.RNNCell(4, 4, key=key),
    "MultiheadAttention": lambda key: nn.MultiheadAttention(4, 2, 0.5, key=key),
    "SpectralNorm": lambda key: nn.SpectralNorm(nn.Linear(4, 4, key=KEY), key=key),
    "LoRA": lambda key: nn.LoRA(nn.Linear(4, 4, key=KEY), 4, key=key),
    "add_lora": lambda key: nn.add_lora(nn.MLP(4, 4, 4, 1, key=KEY), 4, key=key),
}


@pytest.mark.parametrize("build", KEYED.values(), ids=KEYED)
def test_a_stream_for_a_key_is_drawn_from_once(build):
    given, drawn_from = om.Rng(KEY), om.Rng(KEY)
    assert_same(build(given), build(drawn_from()))
    assert_same(given, drawn_from)


def share_every_array(layer):
    for _, module in om.modules(layer):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
                shared, is_frozen = om.Shared(value), name in om.state(module, om.Frozen)
                setattr(module, name, om.freeze(shared) if is_frozen else shared)
    return layer


# One row for each piece of code that reads an array.
WITH_ARRAYS = """Linear Einsum Embedding PReLU Conv1d ConvTranspose1d BatchNorm LayerNorm RMSNorm
GroupNorm SpectralNorm WeightNorm MultiheadAttention LoRA""".split()  # noqa: SIM905


@pytest.mark.full_run
@pytest.mark.parametrize("row", [r for r in ROWS if r.name in WITH_ARRAYS], ids=lambda r: r.name)
def test_a_shared_array_acts_as_the_array(row):
    layer, x = row.build(key=KEY, dtype=jnp.float32), row.inputs(2)
    shared = share_every_array(twin(layer))
    paths = list(om.state(shared))
    assert paths != list(om.state(layer))
    assert_close(*om.filter_jit(lambda: (shared(x), layer(x)))())
    assert list(om.state(shared)) == paths
    assert_close(list(om.state(shared).values()), list(om.state(layer).values()))


def tied_pair():
    a, b = (nn.Linear(4, 4, use_bias=False, **RANDOM) for _ in range(2))
    a.weight = b.weight = om.Shared(a.weight)
    return nn.Sequential(a, jnp.tanh, b)


def test_two_layers_train_one_tied_weight():
    model, x = tied_pair(), normal(4)
    weight = model.layers[0].weight.value
    assert list(om.state(model)) == ["layers.0.weight.value"]
    assert model.layers[2].in_features == model.layers[2].out_features == 4

    @om.filter_jit
    def step(model, optimizer):
        optimizer.update(model, om.filter_grad(lambda m: m(x).sum())(model))

    step(model, om.Optimizer(model, optax.sgd(1.0)))
    gradient = jax.jit(jax.grad(lambda w: (jnp.tanh(x @ w) @ w).sum()))(weight)
    assert_close(model.layers[2].weight.value, weight - gradient)


def test_tied_statistics_are_moved_by_both_layers():
    pair, x = Pair(*(nn.BatchNorm(1, momentum=0.5) for _ in range(2))), jnp.full((2, 1), 4.0)
    pair.left.running_mean = pair.right.running_mean = om.Shared(jnp.zeros(1))
    om.filter_jit(lambda: (pair.left(x), pair.right(x)))()
    assert om.state(pair, om.Buffer)["left.running_mean.value"] == 3


def test_tied_layers_each_get_an_adapter_and_merge_apart():
    model, x = nn.add_lora(tied_pair(), 4, key=KEY), normal(4)
    for seed in (0, 2):
        model.layers[seed].up = normal(4, 4, seed=seed)
    expected = model(x)
    assert_close(nn.merge_lora(model)(x), expected)
    assert om.state(model, om.Param) == {}


@pytest.mark.full_run
def test_a_tied_table_attends_and_a_tied_attention_makes_its_cache():
    embedding, attention = nn.Embedding(4, 4, key=KEY), nn.MultiheadAttention(4, 2, key=KEY)
    expected = embedding.attend(normal(4))
    assert_close(share_every_array(embedding).attend(normal(4)), expected)
    share_every_array(attention).init_cache(3)
    assert attention(normal(1, 4), is_causal=True).shape == (1, 4)
