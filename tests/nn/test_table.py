"""Every layer under every transform. The reference is always the layer called eagerly."""

import operator
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import plain
from tests.nn.helpers import assert_close, twin
from tests.nn.table import FAMILIES, QUICK, ROWS

KEYS = jax.random.split(jax.random.key(0))


pytestmark = pytest.mark.full_run(but=QUICK)
one_of_each_family = pytest.mark.parametrize(
    "case", [row for row in ROWS if row.name in FAMILIES], ids=lambda row: row.name, indirect=True
)


@pytest.fixture(scope="module", params=ROWS, ids=lambda row: row.name)
def case(request):
    row = request.param
    fresh, x = row.build(key=KEYS[0], dtype=jnp.float32), row.inputs(2)
    called = twin(fresh)
    y = called(x)
    return types.SimpleNamespace(row=row, fresh=fresh, x=x, y=y, state=om.state(called))


@pytest.fixture
def layer(case):
    return twin(case.fresh)


def first(tree):
    return jax.tree.leaves(tree)[0]


def pick(tree, index):
    return jax.tree.map(lambda array: plain(array)[index], tree)


def differ(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return any(not np.allclose(plain(x), plain(y), atol=1e-5) for x, y in pairs)


def test_every_layer_has_a_row():
    not_layers = {"KeyValueCache", "Lazy", "LoRAParam", "add_lora", "merge_lora", "decoding"}
    not_layers.add("NeuralCDE")  # it takes three inputs, and has test_cde.py
    assert {row.name for row in ROWS} == set(nn.__all__) - not_layers >= FAMILIES


@pytest.mark.full_run(but=[row.name for row in ROWS])  # every layer runs once
def test_eager(case):
    assert type(case.fresh) is getattr(nn, case.row.name)
    assert first(case.y).shape == (2, *case.row.output)
    assert first(case.y).dtype == jnp.float32
    assert np.isfinite(first(case.y)).all() and np.any(first(case.y))


@one_of_each_family
def test_filter_jit(case, layer):
    assert_close(om.filter_jit(lambda x: layer(x))(case.x), case.y)
    assert_close(om.state(layer), case.state)


@one_of_each_family
def test_plain_jit(case, layer):
    y, returned = jax.jit(lambda layer, x: (layer(x), layer))(layer, case.x)
    assert_close((y, om.state(returned)), (case.y, case.state))


def test_filter_vmap_over_data(case, layer):
    layer.eval()
    assert_close(om.filter_jit(om.filter_vmap(layer))(case.x), layer(case.x), 1e-4)


def test_filter_vmap_over_keys(case):
    def build(key):
        return case.row.build(key=key, dtype=jnp.float32)

    replicas = om.filter_vmap(build)(KEYS)
    ys = om.filter_jit(om.filter_vmap(lambda replica: replica(case.x), axis_size=2))(replicas)
    for index, alone in enumerate(map(build, KEYS)):
        assert_close(pick(ys, index), alone(case.x))
        assert_close(pick(om.state(replicas), index), om.state(alone))


@one_of_each_family
def test_filter_scan(case, layer):
    looped, xs = twin(layer), case.row.inputs(2, 2)
    _, ys = om.filter_scan(lambda _, x: (None, layer(x)), None, xs)
    for step, x in enumerate(xs):
        assert_close(pick(ys, step), looped(x))
    assert_close(om.state(layer), om.state(looped))


def test_filter_grad(case, layer):
    """The gradient along one direction is the slope between two eager calls."""
    random = np.random.default_rng(1)
    weights = random.normal(size=first(case.y).shape).astype(np.float32)
    point = om.state(layer, om.Param) | ({} if case.row.takes_ids else {"x": case.x})
    direction = {path: random.normal(size=array.shape) for path, array in point.items()}
    if isinstance(layer, nn.SpectralNorm):  # its vectors count as constants
        layer.eval()
    if isinstance(layer, nn.Embedding):
        direction["weight"][layer.padding_idx] = 0
    before = twin(layer)

    def loss(layer, x):
        return jnp.vdot(first(layer(x)), weights)

    def loss_at(step):
        moved = {p: np.float32(np.asarray(point[p]) + step * direction[p]) for p in point}
        x, copy = jnp.asarray(moved.pop("x", case.x)), twin(before)
        om.update(copy, moved)
        return np.vdot(first(copy(x)), weights)

    argnums = (0,) if case.row.takes_ids else (0, 1)
    layer_grads, *x_grads = om.filter_jit(om.filter_grad(loss, argnums))(layer, case.x)
    grads = om.state(layer_grads) | dict(zip("x", x_grads, strict=False))
    assert grads.keys() == point.keys()
    slope = sum(np.vdot(grads[path], direction[path]) for path in point)
    assert slope == pytest.approx((loss_at(1e-3) - loss_at(-1e-3)) / 2e-3, rel=1e-2, abs=1e-2)
    before(case.x)
    assert_close(om.state(layer), om.state(before))


@one_of_each_family
def test_split_and_merge(case, layer):
    graph, params, rest = om.split(layer, om.Param, ...)
    assert_close(om.merge(graph, rest, params)(case.x), case.y, 0)
    assert graph == om.split(case.row.build(key=KEYS[1], dtype=jnp.float32))[0]


def test_pickle(case, layer):
    restored = pickle.loads(pickle.dumps(layer))
    assert_close((restored(case.x), om.state(restored)), (case.y, case.state), 0)


def test_bfloat16(case, layer):
    half = om.filter_eval_shape(lambda: case.row.build(key=KEYS[0], dtype=jnp.bfloat16))
    assert all(array.dtype == jnp.bfloat16 for array in om.state(half, om.Param).values())
    if case.row.takes_ids:
        assert om.filter_eval_shape(lambda m: m(case.x), half).dtype == jnp.bfloat16
        return
    assert first(om.filter_eval_shape(lambda m: m(case.x), half)).dtype == jnp.float32
    y = om.filter_jit(layer)(case.row.inputs(2, dtype=jnp.bfloat16))
    assert {array.dtype for array in jax.tree.leaves(y)} == {jnp.dtype(jnp.bfloat16)}
    assert_close(y, case.y, 0.05)
    assert all(array.dtype == case.state[path].dtype for path, array in om.state(layer).items())


def test_no_batch_axis_and_two(case, layer):
    layer.eval()
    xs = case.row.inputs(3, 2)
    alone, both = om.filter_jit(lambda xs: (layer(xs[2, 1]), layer(xs)))(xs)
    assert first(both).shape == (3, 2, *case.row.output)
    expected = layer(xs[2])
    assert_close((alone, pick(both, 2)), (pick(expected, 1), expected), 1e-4)


def run_sharded(run, layer, x):
    """`run(layer, x)` with the batch divided between two devices, as the output's must be too."""
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P("data"))
        # JAX checks the sharding of a gradient while it traces, so this compiles nothing.
        om.filter_eval_shape(om.filter_grad(lambda layer: first(run(layer, x)).sum()), layer)
        y = om.filter_jit(lambda x: run(layer, x))(x)
    assert first(y).sharding.spec[0] == "data"
    return y


def test_a_batch_on_an_explicit_mesh_stays_sharded(case, layer):
    y = run_sharded(operator.call, layer, case.x)
    assert_close((y, om.state(layer)), (case.y, case.state))


def test_filter_shard_map(case, layer):
    """Each device gives what the layer gives on that device's half of the batch."""
    halves = np.asarray(case.row.inputs(2, 2))
    x, alone = np.concatenate(halves), [twin(layer), twin(layer)]
    if isinstance(layer, nn.BatchNorm):  # its statistics span the devices
        layer.axis_name, expected = "data", alone[0](x)
    else:
        outputs = [copy(half) for copy, half in zip(alone, halves, strict=True)]
        expected = jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)
    options = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "rng": "same"}
    y = run_sharded(lambda layer, x: om.filter_shard_map(layer, **options)(x), layer, x)
    assert_close((y, om.state(layer)), (expected, om.state(alone[0])))


def test_train_and_eval(case, layer):
    before = om.state(layer)
    evaluated = layer.eval()(case.x)
    assert_close(om.state(layer), before, 0)
    assert differ(evaluated, case.y) == differ(before, case.state) == case.row.has_modes
    assert_close(layer.train()(case.x), case.y, 0)


def test_a_wrong_shape_names_a_layer(case, layer):
    row, before = case.row, om.state(layer)
    if row.takes_ids or (row.any_features and len(row.example) == 1):
        assert first(layer(np.zeros((2, 5), case.x.dtype))).shape[:2] == (2, 5)
        return
    shape = row.example[1:] if row.any_features else (2, *row.example[:-1], 5)
    names = "|".join(type(module).__name__ for _, module in om.modules(layer))
    with pytest.raises(ValueError, match=rf"^({names}) expected .*, but received .*[45]"):
        layer(np.zeros(shape, np.float32))
    assert_close(om.state(layer), before, 0)


@pytest.mark.full_run
def test_runtime_type_checks():
    """In a new process, since jaxtyping's hook acts on import."""
    program = """
import jax, jax.numpy as jnp, jaxtyping, pytest
with jaxtyping.install_import_hook("objmod.nn", "beartype.beartype"):
    import objmod as om
from tests.nn.table import ROWS

for row in ROWS:
    def run(key):
        layer = row.build(key=key, dtype=jnp.float32)
        return layer(row.inputs(3, 2)), layer.eval()(row.inputs())
    jax.eval_shape(run, jax.random.key(0))

def with_options(key):
    x, real, nn = jnp.ones((2, 3, 4)), jnp.ones((2, 3), bool), om.nn
    attention = nn.MultiheadAttention(4, 2, rotary=nn.RotaryEmbedding(), key=key)
    attention(x, x, x, mask=real[:, None], key_mask=real, bias=x[0, :, :3], positions=x[..., 0])
    nn.merge_lora(nn.add_lora(attention, 2, key=key)).init_cache(5, (2,))
    attention(x, key_mask=jnp.ones((2, 5), bool), is_causal=True)
    nn.BatchNorm(4)(x, mask=real), nn.Embedding(5, 4, key=key).attend(x)
    nn.RNN(nn.GRUCell(4, 5, key=key))(x, jnp.ones((2, 5)), lengths=real.sum(1), mask=real)
    nn.GroupNorm(2, 4, spatial_dims=1)(x, mask=real), nn.Dropout(x[0, 0, 0], key=key)(x)
jax.eval_shape(with_options, jax.random.key(0))
with pytest.raises(jaxtyping.TypeCheckError):
    om.nn.LayerNorm(2)(jnp.arange(2))
"""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
