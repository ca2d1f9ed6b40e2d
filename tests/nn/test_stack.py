import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import assert_same, refused
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def block(key):
    return nn.Sequential(
        nn.Linear(4, 4, key=key), nn.BatchNorm(4), nn.Dropout(0.2, key=key), jnp.sin
    )


def stacked(states):
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.full_run(but="True")
def test_a_stack_equals_its_blocks_in_a_row(checkpoint):
    stack = nn.Stack(block, 2, checkpoint=checkpoint, key=KEY)
    row, x = nn.Sequential(*map(block, jax.random.split(KEY))), normal(5, 4)
    step = om.filter_jit(om.filter_value_and_grad(lambda model: jnp.square(model(x)).sum()))
    (loss, grads), (expected, row_grads) = step(stack), step(row)
    assert_close(loss, expected)
    assert_close(om.state(grads.blocks), stacked(map(om.state, row_grads)), 1e-4)
    assert_close(om.state(stack.blocks), stacked(map(om.state, row)))


def gradient_program(depth, checkpoint=False):
    stack = om.filter_eval_shape(nn.Stack, block, depth, checkpoint=checkpoint, key=KEY)
    gradient = om.filter_jit(om.filter_grad(lambda stack, x: stack(x).sum()))
    return gradient.lower(stack, np.ones((256, 4), np.float32))


def test_the_program_does_not_grow_with_depth():
    shallow, deep = (len(gradient_program(depth).as_text().splitlines()) for depth in (2, 200))
    assert shallow == deep


@pytest.mark.full_run
def test_checkpointing_saves_memory():
    plain, checkpointed = (
        gradient_program(32, checkpoint).compile().memory_analysis().temp_size_in_bytes
        for checkpoint in (False, True)
    )
    assert checkpointed < plain / 2


def test_arguments_and_shared_modules_reach_every_block():
    def apply(x, shared, *, times):
        return times * shared(x)

    shared, x = nn.Linear(4, 4, **RANDOM), normal(4)
    stack = nn.Stack(lambda key: apply, 2, key=KEY)
    assert_close(stack(x, shared, times=3), 3 * shared(3 * shared(x)))


def test_lazy_blocks_are_built_each_from_its_own_key():
    x = normal(4)
    lazy = om.materialize(nn.Stack(lambda key: nn.LazyLinear(4, key=key), 2, key=KEY), x)
    assert_close(lazy(x), nn.Stack(lambda key: nn.Linear(4, 4, key=key), 2, key=KEY)(x))


@pytest.mark.full_run
def test_a_policy_chooses_what_is_saved():
    def recomputed_products(checkpoint):
        return gradient_program(2, checkpoint).as_text().count("dot_general")

    policy = jax.checkpoint_policies.dots_saveable
    assert recomputed_products(False) == recomputed_products(policy) < recomputed_products(True)


def test_indexing_gives_each_block():
    stack = om.freeze(nn.Stack(block, 2, key=KEY), "*bias")
    blocks = [om.freeze(block(key), "*bias") for key in jax.random.split(KEY)]
    assert_same([*stack], blocks)
    assert stack[-2] is stack[0] and stack[::-1] == [stack[1], stack[0]]
    assert len(stack) == 2
    assert om.filter_eval_shape(lambda: stack)[1][0].weight.shape == (4, 4)
    with refused(IndexError, "no block 2"):
        stack[2]
    with refused(ValueError, "an integer index"):
        stack[0.5]


def test_a_stack_of_given_blocks_equals_one_that_built_them():
    blocks = [*map(block, jax.random.split(KEY))]
    expected = nn.Stack(block, 2, checkpoint=True, key=KEY)
    assert_same(nn.Stack.of(iter(blocks), checkpoint=True), expected)
    with refused(ValueError, "0 and 1 share layers.0.weight"):
        nn.Stack.of([blocks[0], blocks[0]])
    with refused(ValueError, "block 1 to be callable"):
        nn.Stack.of([jnp.sin, 1])


def test_a_stack_of_given_blocks_keeps_its_settings_out_of_a_checkpoint(tmp_path):
    saved, target = (nn.Stack.of([nn.LayerNorm(1)], checkpoint=x) for x in (False, True))
    om.save(tmp_path / "stack.safetensors", saved)
    assert om.load(tmp_path / "stack.safetensors", target).checkpoint is True


def test_a_layer_of_a_sequential_can_be_assigned():
    model = nn.Sequential(jnp.sin, jnp.cos, jnp.tanh)
    run = om.filter_jit(model)
    run(1.0)
    model[-1] = jnp.negative
    del model[0]
    assert_close(run(1.0), -np.cos(1.0))
    with refused(ValueError, "layer 0 to be callable", keeps=model):
        model[0] = 3


def decoder(depth, length, checkpoint=False):
    stack = nn.Stack(
        lambda key: nn.MultiheadAttention(4, 2, key=key), depth, checkpoint=checkpoint, key=KEY
    )
    stack.blocks.init_cache(length)
    return stack


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.full_run(but="True")
def test_decoding_needs_no_second_copy_of_the_cache(checkpoint):
    def decode(stack, x):
        return om.filter_scan(lambda x, _: (stack(x), None), x, length=3)[0]

    stack = om.filter_eval_shape(decoder, 32, 256, checkpoint)
    compiled = (
        om.filter_jit(decode, donate=True).lower(stack, np.ones((1, 4), np.float32)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 256 * 4 * 4 / 2


@pytest.mark.full_run
def test_one_length_goes_to_every_block():
    stack, x = decoder(3, 4), normal(1, 4)
    run = om.filter_jit(stack)
    expected = run(x)
    for length in 0, jnp.array(0):
        run(-x)
        stack.blocks.cache.length = length
        assert stack.blocks.cache.length.tolist() == [0, 0, 0]
        assert_close(run(x), expected, 0)


def rewinds(attention, x):
    attention(x)
    attention.cache.length -= 1
    return attention(2 * x)


def edits(attention, x):
    y = attention(x)
    attention.cache.keys = attention.cache.keys[::-1]
    return y


def compiles(attention, x):
    return om.filter_jit(attention)(x)


class Uses(om.Module):
    attention: nn.MultiheadAttention
    use: object

    def __call__(self, x):
        return self.use(self.attention, x)


@pytest.mark.parametrize("use", [rewinds, edits, compiles])
@pytest.mark.full_run
def test_blocks_may_use_their_caches_in_any_way(use):
    stack, x = decoder(2, 4), normal(2, 4)
    stack.blocks.cache.length = jnp.array([0, 1])
    stack.blocks = Uses(stack.blocks, use)
    row = nn.Sequential(*stack)

    def loss(model):
        y, caches = model(x), om.state(model, "*cache.values").values()
        return y.sum() + sum(jnp.sin(cache).sum() for cache in caches)

    step = om.filter_jit(om.filter_value_and_grad(loss))
    (value, grads), (expected, row_grads) = step(stack), step(row)
    assert_close((value, om.state(grads.blocks)), (expected, stacked(map(om.state, row_grads))))
    assert_close(om.state(stack.blocks), stacked(map(om.state, row)))
