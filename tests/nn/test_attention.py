import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import refused, unchanged
from tests.nn.helpers import KEY, RANDOM, assert_close, normal, twin

run = om.filter_jit(lambda layer, *inputs, **options: layer(*inputs, **options))


def once(layer, *inputs, **options):
    """Like `run`, which would warn if it were traced for many more shapes."""
    return om.filter_jit(lambda *inputs: layer(*inputs, **options))(*inputs)


def averaging(dropout=0.0, dtype=jnp.float32):
    """One feature passes straight through, so a query of 0 gives the mean of what it sees."""
    ones = jax.nn.initializers.ones
    return nn.MultiheadAttention(1, 1, dropout, dtype=dtype, weight_init=ones, key=KEY)


def decoder():
    return nn.MultiheadAttention(8, 4, num_kv_heads=2, rotary=nn.RotaryEmbedding(), **RANDOM)


@pytest.mark.full_run(but="mask-0")
@pytest.mark.parametrize("dropout", [0, 1e-9])
@pytest.mark.parametrize(
    "option",
    [{"mask": np.array([[False], [True]])}, {"bias": np.array([[-np.inf], [0]], np.float32)}],
    ids=["mask", "bias"],
)
def test_a_query_with_every_key_masked_gathers_zeros(option, dropout):
    def loss(layer, queries, values):
        y = layer(queries, values, **option)
        return y.sum(), y

    step = om.filter_jit(om.filter_grad(loss, (0, 1, 2), has_aux=True))
    gradients, y = step(averaging(dropout), jnp.zeros((2, 1)), jnp.array([[10.0], [20.0]]))
    assert_close(y, np.array([[0], [15]]))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


def test_dropout_drops_attention_weights():
    layer, inputs = averaging(0.5), (np.zeros((200, 1)), np.array([[10.0], [20.0]]))
    assert set(np.ravel(run(layer, *inputs))) == {0, 10, 20, 30}
    assert set(np.ravel(run(layer.eval(), *inputs))) == {15}


@pytest.mark.full_run
def test_masks_with_two_batch_axes_each_reach_their_own_example():
    layer, x = nn.MultiheadAttention(4, 2, **RANDOM), normal(2, 2, 2, 4)
    options = {"mask": normal(2, 2, 2, 2) > -1, "key_mask": normal(2, 2, 2, seed=1) > -0.5}
    options["bias"] = normal(2, 1, 2, 1, 2)
    together = run(layer, x, **options)
    for i, j in np.ndindex(2, 2):
        own = {name: np.asarray(array)[i, j % array.shape[1]] for name, array in options.items()}
        assert_close(np.asarray(together)[i, j], run(layer, np.asarray(x)[i, j], **own))


def test_float16_works_and_float64_is_kept_throughout():
    values = np.array([[0.0], [1.0], [3.0]])
    expected = (np.exp(values) * values).sum(keepdims=True) / np.exp(values).sum()
    half = run(averaging(), np.ones((1, 1), np.float16), values.astype(np.float16))
    assert half.dtype == jnp.float16
    assert_close(half, expected, 1e-2)
    with jax.enable_x64():
        assert_close(run(averaging(), np.ones((1, 1)), values), expected, 1e-13)


@pytest.mark.full_run
def test_rotary_attention_depends_only_on_differences_of_position():
    layer, x, positions = decoder(), normal(5, 8), np.arange(5)
    expected = run(layer, x)
    assert_close(run(layer, x, positions=positions + 7), expected, 1e-4)
    assert not np.allclose(run(layer, x, positions=positions * 2), expected, atol=1e-2)


@pytest.mark.full_run
def test_decoding_with_a_cache_equals_one_causal_call():
    layer, x = decoder(), normal(2, 6, 8)
    real = np.arange(6) >= np.array([[0], [1]])  # the second sequence is padded on the left
    expected = np.asarray(run(layer, x, is_causal=True, key_mask=real))
    layer.init_cache(6, (2,))

    def step(_, token):
        return None, layer(token[:, None], key_mask=real)[:, 0]

    for _ in range(2):
        assert_close(layer(x[:, :3], is_causal=True, key_mask=real), expected[:, :3])
        assert_close(
            om.filter_scan(step, None, x[:, 3:].swapaxes(0, 1))[1], expected[:, 3:].swapaxes(0, 1)
        )
        assert layer.cache.length == 6
        layer.cache.length = 0
    assert list(om.state(layer, om.Buffer)) == ["cache.keys", "cache.values", "cache.length"]


@pytest.mark.full_run
def test_mapped_caches_may_have_different_lengths():
    def build(length):
        layer = averaging()
        layer.init_cache(4)
        layer.cache.length = length
        return layer

    layers = om.filter_vmap(build)(jnp.array([0, 2]))
    ys = om.filter_jit(om.filter_vmap(lambda layer: layer(jnp.ones((1, 1)))))(layers)
    assert_close(np.ravel(ys), np.array([1, np.e / (np.e + 2)]))
    assert layers.cache.length.tolist() == [1, 3]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="2 after 3"):
        jax.block_until_ready(om.filter_vmap(lambda layer: layer(jnp.ones((2, 1))))(layers))


def test_a_cache_may_be_stored_in_another_dtype():
    layer = averaging()
    layer.init_cache(2, dtype=jnp.bfloat16)
    assert run(layer, np.ones((1, 1))).dtype == jnp.float32
    assert layer.cache.keys.dtype == jnp.bfloat16


@pytest.fixture
def nearly_full():
    layer = averaging()
    layer.init_cache(3)
    layer(np.ones((2, 1)))
    return layer


def test_overrunning_the_cache_raises_and_changes_nothing(nearly_full):
    with refused(ValueError, "at most 3 positions", "2 after 2", "init_cache", keeps=nearly_full):
        nearly_full(np.ones((2, 1)))
    with refused(ValueError, "at most 3 positions", "received 4", keeps=nearly_full):
        run(nearly_full, np.ones((4, 1)))
    nearly_full.cache.length = -1
    with refused(ValueError, "1 after -1", keeps=nearly_full):
        nearly_full(np.ones((1, 1)))


@pytest.mark.parametrize(
    "twice",
    [
        lambda layer, x: [run(layer, x) for _ in range(2)],
        lambda layer, x: om.filter_scan(lambda y, _: (layer(y), None), x, length=2),
    ],
    ids=["jit", "scan"],
)
def test_overrunning_the_cache_when_compiled_raises(nearly_full, twice):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="at most 3 positions"):
        jax.block_until_ready(twice(nearly_full, jnp.ones((1, 1))))


def test_a_bad_call_leaves_the_cache_as_it_was(nearly_full):
    x = np.ones((1, 1))
    with refused(ValueError, "batch shape of its cache, ()", "(2,)", keeps=nearly_full):
        nearly_full(np.ones((2, 1, 1)))
    with refused(ValueError, "self-attention", keeps=nearly_full):
        nearly_full(x, x.copy())
    with refused(ValueError, "key_mask of shape (3,)", keeps=nearly_full):
        nearly_full(x, key_mask=np.ones(1, bool))
    with refused(ValueError, "batch_shape", "received 2", keeps=nearly_full):
        nearly_full.init_cache(4, 2)


@pytest.mark.full_run
def test_the_blocks_of_a_stack_each_get_a_cache_even_through_adapters():
    stack = nn.Stack(lambda key: nn.MultiheadAttention(4, 2, key=key), 3, key=KEY)
    model, x = nn.add_lora(twin(stack), 2, key=KEY), normal(3, 4)
    model.blocks.init_cache(3)
    assert model.blocks.cache.keys.shape == (3, 3, 2, 2)
    steps = [run(model, token[None]) for token in x]
    assert_close(np.concatenate(steps), run(stack, x, is_causal=True))


@pytest.mark.full_run
def test_a_cache_works_on_each_device_of_a_mesh():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    layer, x = averaging(), normal(2, 1, 1)
    layer.init_cache(2, (2,))
    with jax.set_mesh(mesh):
        om.shard(layer, mesh, {("cache.keys", "cache.values"): jax.P("data"), ...: jax.P()})
        assert_close(run(layer, jax.device_put(x, jax.P("data"))), x)
        assert layer.cache.keys.sharding.spec[0] == "data"
        specs = om.Axes({("cache.keys", "cache.values"): jax.P("data"), ...: jax.P()})
        mapped = om.filter_shard_map(run, in_specs=(specs, jax.P("data")), out_specs=jax.P("data"))
        assert_close(om.filter_jit(mapped)(layer, jax.device_put(x, jax.P("data"))), x)
        assert layer.cache.length == 2


@pytest.mark.full_run(but="0")
@pytest.mark.parametrize("dropout", [0, 1e-9])
@pytest.mark.parametrize("hidden", [{"is_causal": True}, {"mask": np.tri(4, dtype=bool)}], ids=str)
def test_a_padding_bias_does_not_reveal_masked_keys(hidden, dropout):
    lowest = np.finfo(np.float32).min  # as transformers pads
    bias, values = np.float32([[lowest, lowest, 0, 0]]), np.float32([[2], [4], [8], [16]])
    y = once(averaging(dropout), np.zeros((4, 1)), values, bias=bias, **hidden)
    assert_close(np.ravel(y), np.array([2, 3, 8, 12]))


@pytest.mark.full_run(but="0")
@pytest.mark.parametrize(
    "options, queries, expected",
    [
        ({"window": 1}, 4, [3, 14 / 3, 28 / 3, 12]),
        ({"window": (0, 1), "implementation": "xla"}, 4, [3, 6, 12, 16]),
        ({"window": 1, "is_causal": True}, 4, [2, 3, 6, 12]),
        ({"window": (1, 0), "key_mask": np.array([0, 1, 1, 0], bool)}, 4, [0, 4, 6, 8]),
        ({"window": (1, 0)}, 6, [2, 3, 6, 12, 16, 0]),
    ],
)
@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_a_window_hides_distant_keys(options, queries, expected, dropout):
    layer, values = averaging(dropout), np.float32([[2], [4], [8], [16]])
    y = once(layer, np.zeros((queries, 1)), values, **options)
    assert_close(np.ravel(y), np.array(expected))


@pytest.mark.full_run
def test_a_window_moves_along_the_cache():
    layer, x = nn.MultiheadAttention(4, 2, window=(1, 0), **RANDOM), normal(4, 4)
    expected = once(layer, x)
    assert not np.allclose(expected, once(layer, x, window=(4, 0)))
    layer.init_cache(4)
    assert_close(np.concatenate([once(layer, x[:2]), once(layer, x[2:])]), expected)


def test_cudnn_is_never_passed_over_in_silence(nearly_full):
    with refused(ValueError, "no dropout", "cudnn"):
        averaging(0.5)(np.ones((1, 1)), implementation="cudnn")
    nearly_full.implementation = "cudnn"
    with unchanged(nearly_full), pytest.raises(Exception, match=r"(?i)cudnn|fp16|bf16"):
        nearly_full(np.ones((1, 1)))  # it takes no float32, on any machine


@pytest.mark.full_run
def test_a_cache_that_is_not_sharded_takes_sharded_keys():
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    stack = nn.Stack(lambda key: nn.MultiheadAttention(4, 2, **RANDOM), 2, key=KEY)
    x = normal(2, 2, 4)
    expected = np.asarray(once(stack, x, is_causal=True))
    with jax.set_mesh(mesh):
        om.shard(stack, mesh, {"*[qkv]_proj.weight": jax.P(None, None, "model"), ...: jax.P()})
        stack.blocks.init_cache(2, (2,))
        decode = om.filter_jit(stack)
        ys = [decode(jax.device_put(x[:, i : i + 1], jax.P("data"))) for i in range(2)]
    assert_close(np.concatenate(ys, 1), expected)


class Matrix(om.Module):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight


@pytest.mark.parametrize(
    "projection",
    [
        lambda: lambda x: x[..., :2],
        lambda: Matrix(normal(4, 2)),
        lambda: nn.Sequential(nn.Linear(4, 6, **RANDOM), nn.Linear(6, 2, **RANDOM)),
    ],
    ids=["function", "module", "two layers"],
)
def test_a_cache_fits_a_custom_projection(projection):
    def block(key):
        layer = nn.MultiheadAttention(4, 2, num_kv_heads=1, **RANDOM)
        layer.k_proj = projection()
        return layer

    for layer, stacked in (block(KEY), ()), (nn.Stack(block, 3, key=KEY).blocks, (3,)):
        layer.init_cache(5, (2,))
        assert layer.cache.keys.shape == (*stacked, 2, 5, 1, 2)


def test_a_cache_whose_sizes_cannot_be_found_says_what_to_pass():
    layer = averaging()
    layer.q_proj = layer.k_proj = layer.v_proj = layer.out_proj = Matrix(normal(3, 1, 1))
    with refused(ValueError, "k_proj", "nn.KeyValueCache(", keeps=layer):
        layer.init_cache(2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16], ids=["by JAX", "by hand"])
def test_scale_multiplies_the_logits(dtype):
    layer, values = averaging(), np.array([[0], [1], [3]], dtype)
    layer.scale = 0.5
    expected = (np.exp(values / 2) * values).sum(keepdims=True) / np.exp(values / 2).sum()
    assert_close(once(layer, np.ones((1, 1), dtype), values), expected, 1e-2)


def test_a_bias_of_each_head_is_never_taken_for_one_of_each_example():
    layer = nn.MultiheadAttention(4, 2, **RANDOM)
    for batch in 2, 3:
        with refused(ValueError, "bias[None]", "bias[:, None]"):
            layer(np.ones((batch, 5, 4)), bias=np.ones((2, 5, 5)))
