import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def block(key):
    return nn.Sequential(
        nn.Linear(4, 4, key=key), nn.BatchNorm(4), nn.Dropout(0.2, key=key), jnp.sin
    )


def stacked(states):
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)


@pytest.mark.parametrize("checkpoint", [False, True])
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
