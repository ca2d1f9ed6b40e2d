"""`nn.decoding`. The reference is always the model called once, with no cache and no padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Pair, refused, unchanged
from tests.nn.helpers import KEY, RANDOM, assert_close, normal

WIDTH, MEMORY_WIDTH = 4, 7


def attention(**options):
    return nn.MultiheadAttention(WIDTH, 2, rotary=nn.RotaryEmbedding(), **RANDOM | options)


class Block(om.Module):
    own: nn.MultiheadAttention
    cross: nn.MultiheadAttention

    def __init__(self, key):
        self.own = nn.MultiheadAttention(WIDTH, 2, rotary=nn.RotaryEmbedding(), key=key)
        self.cross = nn.MultiheadAttention(WIDTH, 2, kdim=MEMORY_WIDTH, key=key)

    def __call__(self, x, memory, real=None, real_memory=None):
        x = x + self.own(x, key_mask=real, is_causal=True)
        return x + self.cross(x, memory, key_mask=real_memory)


class Row(om.Module):
    blocks: list[Block]

    def __call__(self, x, *args):
        for block in self.blocks:
            x = block(x, *args)
        return x


BUILDERS = {
    "stack": lambda: nn.Stack(Block, 3, key=KEY),
    "checkpointed": lambda: nn.Stack(Block, 3, checkpoint=True, key=KEY),
    "list": lambda: Row([Block(key) for key in jax.random.split(KEY, 3)]),
}


def token_by_token(model, x, *args, **options):
    def step(_, token):
        return None, model(token[..., None, :], *args, **options)[..., 0, :]

    return jnp.moveaxis(om.filter_scan(step, None, jnp.moveaxis(x, -2, 0))[1], 0, -2)


def once(fn, *args, **options):
    return np.asarray(om.filter_jit(lambda *args: fn(*args, **options))(*args))


@pytest.mark.full_run(but="(2, 0)")
@pytest.mark.parametrize("window", [None, (2, 0)], ids=str)
def test_padding_anywhere_in_a_prompt_changes_nothing(window):
    layer, x = attention(window=window), np.asarray(normal(3, 6, WIDTH))
    real = np.array([[1, 1, 1], [0, 0, 1], [1, 0, 0]], bool)

    def decode(x):
        with nn.decoding(layer, 7, (3,)):
            prompt = layer(x[:, :3], key_mask=real, is_causal=True)
            return jnp.concatenate([prompt, token_by_token(layer, x[:, 3:])], 1)

    with unchanged(layer):
        ys = once(decode, x)
    for row, is_real in enumerate(np.pad(real, [(0, 0), (0, 3)], constant_values=True)):
        assert_close(ys[row, is_real], once(layer, x[row, is_real], is_causal=True))


@pytest.mark.full_run(but="list")
@pytest.mark.parametrize("name", BUILDERS)
def test_a_decoder_whose_first_call_is_inside_the_loop(name):
    model, x, memory = BUILDERS[name](), normal(2, 3, WIDTH), normal(2, 5, MEMORY_WIDTH)
    real = np.arange(5) < np.array([[5], [2]])

    def decode(x, memory):
        with nn.decoding(model, 3, (2,)):
            return token_by_token(model, x, memory, None, real)

    with unchanged(model):
        assert_close(once(decode, x, memory), once(model, x, memory, None, real))


@pytest.mark.full_run
def test_compiled_steps_in_a_python_loop_and_going_back():
    model, x, memory = BUILDERS["stack"](), normal(4, WIDTH), normal(5, MEMORY_WIDTH)
    step, expected = om.filter_jit(model), once(model, x, memory)
    with nn.decoding(model, 4):
        for _ in range(2):
            assert_close(np.concatenate([step(token[None], memory) for token in x]), expected)
            model.blocks.own.cache.length = 0
            step(x[:1], memory, np.array([False]))
            model.blocks.own.cache.length = 0


@pytest.mark.full_run
def test_cross_attention_counts_its_queries_and_remembers_its_padding():
    layer, x, memory = attention(), normal(3, WIDTH), normal(4, WIDTH, seed=1)
    real = np.array([True, False, True, True])
    expected = once(layer, x, memory, key_mask=real, is_causal=True)
    with nn.decoding(layer, 3):
        first = layer(x[:1], memory, key_mask=real, is_causal=True)
        rest = token_by_token(layer, x[1:], memory, is_causal=True)
    assert_close(np.concatenate([first, rest]), expected)


@pytest.mark.full_run
def test_mapped_prompts_and_gradients():
    model, x, memory = Block(KEY), normal(2, 3, WIDTH), normal(2, 5, MEMORY_WIDTH)

    def decode(model, x, memory):
        with nn.decoding(model, 3):
            return token_by_token(model, x, memory)

    def gradient(run):
        def loss(model, memory):
            return jnp.sin(om.filter_vmap(lambda *a: run(model, *a))(x, memory)).sum()

        grads, of_memory = om.filter_jit(om.filter_grad(loss, (0, 1)))(model, memory)
        return om.state(grads), of_memory

    assert_close(gradient(decode), gradient(Block.__call__), 1e-4)


def in_a_while_loop(model, x, memory):
    def step(carry):
        place, ys = carry
        return place + 1, ys.at[place].set(model(x[place][None], memory)[0])

    return om.filter_while_loop(lambda carry: carry[0] < len(x), step, (0, jnp.zeros_like(x)))[1]


def block_by_block(model, x, memory):
    return token_by_token(lambda x: functools.reduce(lambda x, b: b(x, memory), model, x), x)


@pytest.mark.full_run
@pytest.mark.parametrize("loop", [in_a_while_loop, block_by_block])
def test_cross_attention_works_where_it_can_make_no_cache(loop):
    model, x, memory = BUILDERS["stack"](), normal(3, WIDTH), normal(5, MEMORY_WIDTH)
    with nn.decoding(model, 3):
        ys = once(lambda *inputs: loop(model, *inputs), x, memory)
    assert_close(ys, once(model, x, memory))


def equations(jaxpr, loops=0):
    """Each equation, and the number of loops over tokens or blocks that it is in."""
    for equation in jaxpr.eqns:
        yield equation, loops
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner, loops + (equation.primitive.name == "scan"))


@pytest.mark.parametrize("name", ["stack", "list"])
def test_a_token_costs_one_check_and_no_projection_of_the_memory(name):
    def decode(x, memory):
        with nn.decoding(model := BUILDERS[name](), 9):
            return token_by_token(model, x, memory)

    jaxpr = jax.make_jaxpr(decode)(normal(9, WIDTH), normal(5, MEMORY_WIDTH)).jaxpr
    # The first token is apart from the loop, since it makes the memory's cache.
    (loop,) = [e for e in jaxpr.eqns if e.primitive.name == "scan" and e.params["length"] == 8]
    body = [*equations(loop.params["jaxpr"].jaxpr)]
    assert [loops for e, loops in body if e.primitive.name == "objmod_check"] == [0]
    inputs = [e.invars[0].aval.shape for e, _ in body if e.primitive.name == "dot_general"]
    assert inputs and (5, MEMORY_WIDTH) not in inputs


@pytest.mark.full_run
@pytest.mark.parametrize("name", BUILDERS)
def test_an_overrun_raises(name):
    model, memory = BUILDERS[name](), normal(5, MEMORY_WIDTH)

    def decode(x):
        with nn.decoding(model, 3):
            return token_by_token(model, x, memory)

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="1 after 3"):
        once(decode, normal(4, WIDTH))


def test_a_cache_out_of_step_with_the_checked_one_gives_nan():
    both, x = Pair(attention(), attention()), normal(1, WIDTH)
    with nn.decoding(both, 2):
        both.right.cache.length = 2
        left, right = once(lambda x: jnp.stack([both.left(x), both.right(x)]), x)
    assert np.isfinite(left).all() and np.isnan(right).all()


def test_another_memory_is_never_taken_for_the_cached_one():
    layer, x, memory = nn.MultiheadAttention(WIDTH, 2, **RANDOM), normal(1, WIDTH), normal(3, WIDTH)
    step = om.filter_jit(layer)
    with nn.decoding(layer, 9):
        expected = step(x, memory)
        assert_close(step(x, memory * (1 + 1e-6)), expected)
        assert np.isnan(step(x, memory.at[1, 2].add(0.1))).all()
        for others in [memory[::-1]], [memory[:2]], [memory, -memory]:
            with refused(ValueError, "the same memory", "another nn.decoding", keeps=layer):
                layer(x, *others)
        with refused(ValueError, "a layer of its own", keeps=layer):
            layer(x)
    with nn.decoding(layer, 9):
        layer.cache.length = 1  # as after self-attention
        with refused(ValueError, "the same memory", keeps=layer):
            layer(x, memory)


def test_bad_uses_change_nothing():
    layer, x = attention(), normal(2, 1, WIDTH)
    for model, sizes, phrase in [
        (Pair(shared := Pair(layer), shared), [4], "both left.left and right.left"),
        (nn.Identity(), [4], "a model with a MultiheadAttention"),
        (layer, [0], "max_length"),
        (layer, [4, 2], "batch_shape"),
    ]:
        with refused(ValueError, phrase, keeps=model), nn.decoding(model, *sizes):
            pass
    with refused(KeyError, keeps=layer), nn.decoding(layer, 4, (2,)):
        with refused(ValueError, "key_mask of shape (2, 1)", keeps=layer):
            layer(x, key_mask=np.ones((2, 4), bool))
        with refused(ValueError, "all 4 positions", keeps=layer):
            layer(x, bias=np.ones((1, 2, 1, 1)))
        with refused(ValueError, "at most 4 positions", keeps=layer):
            layer(normal(2, 5, WIDTH))
        layer.cache.length = jnp.array([2, 1])
        with refused(ValueError, "one length", "key_mask", keeps=layer):
            layer(x)
        raise KeyError


@pytest.mark.full_run
def test_a_sharded_batch_and_an_export():
    model, x, memory = BUILDERS["stack"](), normal(2, 3, WIDTH), normal(2, 5, MEMORY_WIDTH)
    real = np.array([[True, True], [False, True]])

    def decode(x, memory, real):
        with nn.decoding(copy := om.clone(model), 3, x.shape[:1]):
            copy(x[:, :2], memory, real)
            return copy(x[:, 2:], memory)

    expected = once(model, x, memory, np.pad(real, [(0, 0), (0, 1)], constant_values=True))[:, 2:]
    shapes = jax.export.symbolic_args_specs((x, memory, real), ("b, ...", "b, keys, _", "b, _"))
    assert_close(jax.export.export(jax.jit(decode))(*shapes).call(x, memory, real), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])):
        assert_close(once(decode, *jax.device_put((x, memory, real), jax.P("data"))), expected)
