"""Graphs deeper than Python's stack, and very wide ones."""

import copy
import pickle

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


@each_shape
@pytest.mark.parametrize("how", COPIES)
def test_copies(build, end, how):
    original = build()
    new = COPIES[how](original)
    assert end(new)(f32(3)) == 6
    assert (end(new).calls, end(original).calls) == (1, 0)


@each_shape
def test_filter_jit(build, end):
    model = build()
    call = om.filter_jit(lambda model, x: end(model)(x))
    assert [call(model, f32(3)), call(model, f32(4))] == [6, 8]
    assert end(model).calls == 2


def test_a_deep_chain_can_be_searched_frozen_switched_and_deep_copied():
    model = om.freeze(chain(), "*.w").eval()
    assert list(om.state(copy.deepcopy(model), om.Frozen)) == ["right." * DEPTH + "w"]
    assert len(om.modules(model, Pair)) == DEPTH
