"""Graphs deeper than Python's stack, and very wide ones."""

import copy
import functools
import io
import itertools
import pickle
import sys

import jax
import pytest

import objmod as om
from tests.models import Box, Counter, Pair, f32

DEPTH, WIDTH = 2_000, 20_000


def chain():
    node, weight = Counter(), f32(1)
    for _ in range(DEPTH):
        node = Pair(weight, node)
    return node


def end_of_chain(node):
    for _ in range(DEPTH):
        node = node.right
    return node


def row():
    weight = f32(1)
    return Box([*[Box(weight) for _ in range(WIDTH - 1)], Counter()])


def end_of_row(box):
    return box.value[WIDTH - 1]


each_shape = pytest.mark.parametrize(
    ("build", "end"), [(chain, end_of_chain), (row, end_of_row)], ids=["chain", "row"]
)
COPIES = {
    "merge": lambda obj: om.merge(*om.split(obj)),
    "clone": om.clone,
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
}


@pytest.mark.full_run(but=["merge-chain", "pickle-chain", "clone-chain"])
@each_shape
@pytest.mark.parametrize("how", COPIES)
def test_copies(build, end, how):
    original = build()
    new = COPIES[how](original)
    assert end(new)(f32(3)) == 6
    assert (end(new).calls, end(original).calls) == (1, 0)


@pytest.mark.full_run(but="chain")
@each_shape
def test_filter_jit(build, end):
    model = build()
    call = om.filter_jit(lambda model, x: end(model)(x))
    assert [call(model, f32(3)), call(model, f32(4))] == [6, 8]
    assert end(model).calls == 2


@pytest.mark.full_run
def test_a_deep_chain_can_be_searched_frozen_switched_and_deep_copied():
    model = om.freeze(chain(), "*.w").eval()
    assert list(om.state(copy.deepcopy(model), om.Frozen)) == ["right." * DEPTH + "w"]
    assert len(om.modules(model, Pair)) == DEPTH


def sharing(count):
    shared = Box(ONE)
    return Box([Pair(ONE, shared) for _ in range(count)])


def pointing_back(count):
    parent = Box()
    parent.value = [Pair(ONE, parent) for _ in range(count)]
    return parent


def nested(wrap):
    return lambda count: Box(functools.reduce(lambda x, _: wrap(x), range(count), Box(ONE)))


def pointing_up(below):
    parent = Pair(below)
    parent.right = Box(parent)
    return parent


ONE = f32(1)
SHAPES = {
    "ties": sharing,
    "back-references": pointing_back,
    "depth": nested(lambda below: Pair(ONE, [below])),
    "a tie at each level": nested(lambda below: Pair(below, below)),
    "a back-reference at each level": nested(pointing_up),
}
WALKS = {
    "tree.map": lambda model: jax.tree.map(lambda a, _: a, model, model),
    "paths": jax.tree.leaves_with_path,
    "pickle": pickle.dumps,
    "pickle of each module": lambda model: pickle.dumps([m for _, m in om.modules(model)]),
}


def calls_in(fn, *args):
    calls, previous = itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(calls))
    try:
        fn(*args)
    finally:
        sys.setprofile(previous)
    return next(calls)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("walk", WALKS)
def test_the_work_grows_linearly(shape, walk):
    small, large = (calls_in(WALKS[walk], SHAPES[shape](count)) for count in (8, 80))
    assert large < 11 * small


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_survives_tree_map(shape):
    model = SHAPES[shape](4)
    assert om.split(jax.tree.map(lambda x: x, model))[0] == om.split(model)[0]


def test_a_tie_made_after_one_walk_is_seen_by_the_next():
    inner = Box([Box(ONE)])
    jax.tree.leaves(Box(inner), is_leaf=lambda node: node is inner)
    inner.value.append(inner.value[0])
    assert len(jax.tree.leaves(inner)) == 1


def test_picklers_that_take_turns_each_write_all_that_they_need():
    children, files = pointing_back(3).value, [io.BytesIO(), io.BytesIO()]
    first, second = map(pickle.Pickler, files)
    for pickler, root in [(first, Box(1)), (second, children[0]), (first, children[1])] * 2:
        pickler.dump(root)
    load = pickle.Unpickler(io.BytesIO(files[0].getvalue())).load
    _, child = load(), load()
    assert [sibling.left for sibling in child.right.value] == [1, 1, 1]
    assert pickle.loads(files[1].getvalue()).right.value[2].left == 1
    assert pickle.loads(pickle.dumps(children[2])).right.value[0].left == 1


class Keeper(Box):
    extra: object = om.field(opaque=True, default=None)


class Reader:
    """Needs its module whole while it is loaded."""

    def __init__(self, module):
        self.module, self.seen = module, module.value

    def __reduce__(self):
        return Reader, (self.module,)


def test_an_opaque_object_finds_a_module_of_the_same_pickle_whole():
    child = Box(3)
    new = pickle.loads(pickle.dumps(Keeper(child, Reader(child))))
    assert (new.extra.seen, new.extra.module) == (3, new.value)
