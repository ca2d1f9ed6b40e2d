"""A registered pytree in a field that updates itself when it is called, as Flax's layers do."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp

import objmod as om
from tests.models import Box, Gain, f32, refused
from tests.transforms.once import MAIN, each


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sum:
    total: jax.Array

    def __call__(self, x):
        self.total = self.total + x
        return self.total


@jax.tree_util.register_pytree_node_class
class Layer:
    """Its state is in a child that is callable too, and it has a static count."""

    def __init__(self, child, calls=0):
        self.child, self.calls = child, calls

    def __call__(self, x):
        return self.child(x)

    def tree_flatten(self):
        return [self.child], self.calls

    @classmethod
    def tree_unflatten(cls, calls, children):
        return cls(*children, calls)


HOLDERS = {
    "dataclass": lambda inner: inner,
    "class": Layer,
    "partial": functools.partial,
    "equinox": eqx.nn.Lambda,
}


@each(HOLDERS, "hold")
@each(MAIN)
def test_its_writes_come_back(run, hold):
    box = Box(hold(Sum(f32(0))))
    assert [run(lambda x: box.value(x), f32(1)), box.value(f32(1))] == [1, 2]
    assert [*om.state(box).values()] == [2]


@each(HOLDERS, "hold")
def test_a_warm_function_sees_its_eager_writes(hold):
    box, step = Box(hold(Sum(f32(0)))), om.filter_jit(lambda box: box.value(1.0))
    totals = [call(box) for call in [step, step, step, lambda box: box.value(1.0), step]]
    assert totals == [1, 2, 3, 4, 5]


def test_a_change_to_its_static_part_is_seen_and_comes_back():
    @om.filter_jit
    def count(box):
        box.value.calls += 1

    box, read = Box(Layer(jnp.sin)), om.filter_jit(lambda box: box.value.calls)
    assert [read(box), read(box), count(box), count(box), read(box)] == [0, 0, None, None, 2]


def test_a_call_that_fails_or_is_pure_leaves_it_as_it_was():
    box = Box(Layer(Sum(f32(0))))
    with refused(ZeroDivisionError, keeps=box):
        om.filter_jit(lambda: box.value(1.0) + 1 / 0)()
    with refused(om.MutationError, "Box.value", keeps=box):
        om.pure(functools.partial(lambda box: box.value(1.0), box))()


def test_what_cannot_change_is_not_copied():
    gain = Gain()
    for value in (gain.__call__, om.filter_jit(gain), functools.partial(gain), eqx.nn.Lambda(gain)):
        assert Box(value).value is value
