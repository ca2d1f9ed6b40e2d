"""The blocks of a `Stack`, against a list of the same blocks."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, assert_close, assert_same, f32, key, refused


class Logged(Cell):
    """It also edits a dict, and a list in that, in place."""

    log: dict = om.buffer()
    training: bool = True

    def __init__(self, w, *, key):
        super().__init__(w, key=key)
        self.log = {"sum": f32(0), "last": [f32(0)]}

    def __call__(self, x):
        self.log["sum"] += x
        self.log["last"][0] = x
        return super().__call__(x)


def both():
    blocks = [Logged(1 + seed / 4, key=key(seed)) for seed in range(3)]
    return nn.Stack.of(blocks), blocks


def forward(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def breaks(blocks, x):
    for index, block in enumerate(blocks):
        x = block(x)
        if index == 1:
            break
    return x


def zips(blocks, x):
    for _, one, other in zip(range(3), blocks, reversed(blocks), strict=False):
        x = one(x) - other(x)
    return x


def lists(blocks, x):
    listed = list(blocks)
    return forward(listed, forward(blocks, forward(listed[1:], x)))


def indexes(blocks, x):
    blocks[1].last = x
    blocks[0].log["last"][0] += 3
    blocks[-1].log.update(sum=x)
    om.update(blocks[0].gain, blocks[2].gain)
    return blocks[1](x) + blocks[0](x)


def transforms_each(blocks, x):
    for block in blocks:
        x = om.filter_checkpoint(block)(om.filter_jit(block)(x))
        x = om.filter_cond(x > 0, block, jnp.negative, x)
    return x


LOOPS = [forward, breaks, zips, lists, indexes, transforms_each]
TRANSFORMS = {
    "eager": lambda loop: loop,
    "jit": om.filter_jit,
    "donating": lambda loop: om.filter_jit(loop, donate=True),
    "checkpoint": om.filter_checkpoint,
    "jvp": lambda loop: lambda blocks, x: om.filter_jvp(lambda x: loop(blocks, x), (x,), (x,))[1],
    "scan": lambda loop: lambda b, x: om.filter_fori_loop(0, 2, lambda _, x: loop(b, x), x),
    "cond": lambda loop: lambda b, x: om.filter_cond(x > 0, loop, lambda _, x: x, b, x),
    "vmap": lambda loop: lambda b, x: om.filter_vmap(loop, None, None, None, 2, rng="same")(b, x),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("transform", ["eager", "jit"])
@pytest.mark.full_run(but=("eager-zips", "eager-lists", "eager-indexes", "jit-breaks"))
def test_each_way_to_loop_does_what_it_would_on_a_list(loop, transform):
    (stack, blocks), run = both(), TRANSFORMS[transform](loop)
    for x in f32(1), f32(2), f32(3):
        assert_close(run(stack, x), loop(blocks, x))
    assert_same(stack.blocks, om.stack(blocks))


@pytest.mark.parametrize("transform", [*TRANSFORMS][2:])
@pytest.mark.full_run
def test_a_loop_works_under_each_transform(transform):
    (stack, blocks), run = both(), TRANSFORMS[transform](lists)
    for x in f32(1), f32(2):
        assert_close(run(stack, x), run(blocks, x))
    assert_same(stack.blocks, om.stack(blocks))


@pytest.mark.full_run
def test_gradients_and_optimizers_reach_the_stack():
    stack, blocks = both()
    grads = om.filter_grad(breaks)(stack, f32(1))
    assert_same(grads.blocks, om.stack(om.filter_grad(breaks)(blocks, f32(1))))
    for block in stack[1], blocks[1]:
        optimizer = om.Optimizer(block, optax.sgd(0.5))
        optimizer.update(block, om.filter_grad(lambda block: block(f32(2)))(block))
    assert_same(stack.blocks, om.stack(blocks))


@pytest.mark.parametrize("donate", [False, True])
def test_a_kept_block_and_its_stack_see_each_others_writes(donate):
    stack, blocks = both()
    first, run = stack[0], om.filter_jit(lambda module, x: module(x), donate=donate)
    for x in f32(1), f32(2), f32(3):
        assert_close(run(stack, run(first, x)), forward(blocks, blocks[0](x)))
    assert_same(first, blocks[0])


def test_a_traced_index_chooses_the_block():
    stack, blocks = both()
    y = om.filter_fori_loop(0, 2, lambda i, x: stack[-1 - i](x), f32(1))
    assert_close(y, forward(blocks[:0:-1], f32(1)))
    assert_same(stack.blocks, om.stack(blocks))


@pytest.mark.full_run
def test_a_loop_fills_caches_and_moves_statistics_and_masks():
    def build(key):
        attention = nn.MultiheadAttention(2, 1, key=key)
        attention.init_cache(4)
        return nn.Sequential(attention, nn.BatchNorm(2), nn.Dropout(0.5, key=key))

    looped, x = nn.Stack(build, 2, key=key()), f32([[1, 2], [-1, 3]])
    scanned = om.clone(looped)
    for run in forward, om.filter_jit(forward):
        assert_close(run(looped, x), scanned(x), 1e-3)
    assert looped.blocks[0].cache.length.tolist() == [4, 4]
    assert_close(looped.blocks[1].running_mean, scanned.blocks[1].running_mean, 1e-3)


def test_stacks_nest():
    stack = nn.Stack.of(nn.Stack.of([Counter(1), Counter(2)]) for _ in range(2))
    stack[1][0](1.0)
    om.filter_jit(stack[0][1])(1.0)
    assert stack.blocks.blocks.calls.tolist() == [[0, 1], [1, 0]]


def test_a_sequential_of_all_the_blocks_is_independent():
    stack = nn.Stack.of([Counter(2), Counter(3)])
    row = nn.Sequential(jnp.abs, *stack)
    assert row(f32(1)) == 6 and stack.blocks.calls.tolist() == [0, 0]
    stack(f32(1))
    assert row[1].calls == 1
    nn.Sequential(stack[0], jnp.abs)(f32(1))
    assert stack.blocks.calls.tolist() == [2, 1]


@pytest.mark.parametrize(
    "duplicate", [om.clone, copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))]
)
def test_a_copy_of_a_block_is_independent(duplicate):
    stack, blocks = both()
    block = duplicate(stack[1])
    assert jax.tree.structure(stack[1]) == jax.tree.structure(blocks[1])
    assert_close(block.eval()(f32(1)), om.clone(blocks[1])(f32(1)))
    assert_same(stack.blocks, om.stack(blocks))


UNEVEN = {
    "mode": lambda block: block.eval(),
    "freezing": om.freeze,
    "shape": lambda block: setattr(block, "last", jnp.ones(2)),
    "dtype": lambda block: setattr(block, "last", jnp.array(1)),
    "child": lambda block: setattr(block, "gain", Gain()),
    "item": lambda block: block.log["last"].append(f32(1)),
}


@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit])
@pytest.mark.parametrize("change", UNEVEN)
def test_a_change_that_a_stack_cannot_hold_is_refused(change, transform):
    stack, _ = both()
    with refused(om.StructureError, "one block of a Stack", "stack.blocks", keeps=stack):
        transform(UNEVEN[change])(stack[0])


def test_a_block_cannot_be_replaced():
    stack, blocks = both()
    with refused(om.StructureError, "om.put(stack.blocks", keeps=stack):
        stack[0] = blocks[1]


def test_a_write_under_plain_jax_is_refused():
    stack, _ = both()
    with refused(om.MutationError, "plain JAX", keeps=stack):
        jax.jit(lambda x: forward(stack, x))(1.0)


def test_a_block_from_outside_may_not_meet_its_stack_in_a_transform():
    stack, _ = both()
    first = stack[0]
    with refused(om.StructureError, "Index the stack inside", keeps=stack):
        om.filter_jit(lambda x: first(stack(x)))(f32(1))
    with refused(om.StructureError, "Index the stack inside", keeps=stack):
        om.filter_grad(lambda stack: first.gain(1.0))(stack)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Mutable:
    count: jax.Array


class Holder(Box):
    def __call__(self, x):
        self.value.count += 1
        return x


def test_a_container_whose_edits_cannot_be_seen_is_refused():
    stack = nn.Stack.of(Holder(Mutable(f32(0))) for _ in range(2))
    with refused(om.ObjmodError, "Holder.value", "om.take", keeps=stack):
        forward(stack, 1.0)
    assert nn.Sequential(*stack)(1.0) == 1
