"""A small transformer trains on 8 devices as it does on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import objmod as om
from objmod import nn
from tests.models import key
from tests.sharding.meshes import assert_placed, both_axis_types, make_mesh

TOKENS = np.random.default_rng(0).integers(16, size=(4, 8, 5), dtype=np.int32)

PLANS = {
    "data parallel": ({"data": 8}, {...: P()}),
    "fully sharded": ({"data": 8}, {om.Param: P("data"), ...: P()}),
    "tensor parallel": (
        {"data": 2, "model": 4},
        {
            ("*.[qkv]_proj.weight", "*.up.weight"): P(None, "model"),
            ("*.[qkv]_proj.bias", "*.up.bias"): P("model"),
            ("*.out_proj.weight", "*.down.weight", nn.Embedding): P("model"),
            ...: P(),
        },
    ),
}


class Transformer(om.Module):
    embedding: nn.Embedding
    norm: nn.LayerNorm
    attention: nn.MultiheadAttention
    up: nn.Linear
    dropout: nn.Dropout
    down: nn.Linear

    def __init__(self, key):
        rng = om.Rng(key)
        self.embedding = nn.Embedding(16, 16, key=rng())
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 4, rotary=nn.RotaryEmbedding(), key=rng())
        self.up = nn.Linear(16, 32, key=rng())
        self.dropout = nn.Dropout(0.1, key=rng())
        self.down = nn.Linear(32, 16, key=rng())

    def __call__(self, tokens):
        x = self.embedding(tokens)
        x += self.attention(self.norm(x), is_causal=True)
        x += self.down(self.dropout(jax.nn.gelu(self.up(x))))
        return self.embedding.attend(x)


def build():
    model = Transformer(key())
    return model, om.Optimizer(model, optax.adam(0.01))


def loss_fn(model, tokens):
    labels = jax.nn.one_hot(tokens[:, 1:], 16)
    return -jnp.mean(jnp.sum(labels * jax.nn.log_softmax(model(tokens[:, :-1])), -1))


@om.filter_jit(donate=True)
def train_step(model, optimizer, tokens):
    loss, grads = om.filter_value_and_grad(loss_fn)(model, tokens)
    optimizer.update(model, grads)
    return loss


@functools.cache
def losses_on_one_device():
    model, optimizer = om.filter_jit(build)()
    return [train_step(model, optimizer, tokens) for tokens in TOKENS]


@both_axis_types
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.full_run
def test_losses_match_one_device_and_every_array_stays_in_its_place(plan, axis_type):
    sizes, rules = PLANS[plan]
    mesh = make_mesh(axis_type, **sizes)
    with jax.set_mesh(mesh):
        run = om.init_sharded(build, mesh, rules)
        specs = {path: array.sharding.spec for path, array in om.state(run).items()}
        losses = [train_step(*run, jax.device_put(tokens, P("data"))) for tokens in TOKENS]
    np.testing.assert_allclose(losses, losses_on_one_device(), rtol=0, atol=1e-5)
    assert specs["1.state.0.mu.up.weight"] == specs["0.up.weight"]
    assert any(specs["0.up.weight"]) == (plan != "data parallel")
    for path, array in om.state(run).items():
        assert_placed(array, mesh, specs[path])


class Block(om.Module):
    norm: nn.LayerNorm
    attention: nn.MultiheadAttention
    up: nn.Linear
    down: nn.Linear

    def __init__(self, key):
        rng = om.Rng(key)
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 4, key=rng())
        self.up = nn.Linear(16, 32, key=rng())
        self.down = nn.Linear(32, 16, key=rng())
        layout = {
            "*.[qkv]_proj.weight": P("embed", "heads"),
            "*.[qkv]_proj.bias": P("heads"),
            "*.out_proj.weight": P("heads", "embed"),
            "up.weight": P("embed", "mlp"),
            "up.bias": P("mlp"),
            "down.weight": P("mlp", "embed"),
            ...: P("embed"),
        }
        om.annotate(self, layout)

    def __call__(self, x):
        x += self.attention(self.norm(x), is_causal=True)
        return x + self.down(jax.nn.gelu(self.up(x)))


class Stacked(om.Module):
    embedding: nn.Embedding
    stack: nn.Stack

    def __init__(self):
        self.embedding = nn.Embedding(16, 16, key=key(0))
        self.stack = nn.Stack(Block, 2, key=key(1))
        om.annotate(self, {"embedding.weight": P("vocabulary", "embed")})

    def __call__(self, tokens):
        return self.embedding.attend(self.stack(self.embedding(tokens)))


def build_stacked():
    model = Stacked()
    return model, om.Optimizer(model, optax.adam(0.01))


@functools.cache
def stacked_losses_on_one_device():
    model, optimizer = om.filter_jit(build_stacked)()
    return [train_step(model, optimizer, tokens) for tokens in TOKENS]


@both_axis_types
@pytest.mark.parametrize(
    ("axes", "up"),
    [
        ({"embed": "data"}, P(None, "data")),
        (dict.fromkeys(["heads", "mlp", "vocabulary"], "model"), P(None, None, "model")),
    ],
    ids=["fully sharded", "tensor parallel"],
)
@pytest.mark.full_run
def test_an_annotated_stack_changes_its_plan_by_axes_alone(axes, up, axis_type):
    mesh = make_mesh(axis_type, data=4, model=2)
    with jax.set_mesh(mesh):
        run = om.init_sharded(build_stacked, mesh, axes=axes)
        specs = {path: array.sharding.spec for path, array in om.state(run).items()}
        losses = [train_step(*run, jax.device_put(tokens, P("data"))) for tokens in TOKENS]
    np.testing.assert_allclose(losses, stacked_losses_on_one_device(), rtol=0, atol=1e-5)
    assert_placed(run[0].stack.blocks.up.weight, mesh, up)
    assert_placed(run[1].state["0.mu.stack.blocks.up.weight"], mesh, up)
    for path, array in om.state(run).items():
        assert_placed(array, mesh, specs[path])
