import collections
import io

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Pair,
    assert_close,
    assert_same,
    f32,
    key,
    refused,
)


class Outer(eqx.Module):
    inner: Counter
    shift: jax.Array

    def __call__(self, x):
        return self.inner(x) + self.shift


def test_filter_jit_sees_new_weights_and_hands_a_written_copy_back():
    traces = []

    @eqx.filter_jit
    def call(pair, x):
        traces.append(None)
        return pair.right(pair.left(x)), pair

    pair = Pair(Counter(2), jnp.square)
    assert call(pair, f32(3))[0] == 36
    pair.left.w = f32(1)
    y, copy = call(pair, f32(3))
    assert (y, copy.left.calls, pair.left.calls, len(traces)) == (9, 1, 0, 1)


def test_filter_vmap_builds_and_runs_replicas():
    replicas = eqx.filter_vmap(lambda w: Pair(Gain(w), jnp.square))(f32([1, 2]))
    assert eqx.filter_vmap(lambda p: p.right(p.left(3.0)))(replicas).tolist() == [9, 36]


def test_a_gradient_from_equinox_drives_our_optimizer():
    counter = Counter(2)
    gradient = eqx.filter_grad(lambda m: 3 * m.w)(counter)
    om.Optimizer(counter, optax.sgd(0.5)).update(counter, gradient)
    assert counter.w == 0.5


def test_tree_at_replaces_arrays_children_and_none_in_a_copy():
    model = Pair({"b": Gain(1), "a": [Gain(2), "text"]}, None)
    new = eqx.tree_at(lambda m: m.left["a"][0].w, model, f32(5))
    assert_same(new, Pair({"b": Gain(1), "a": [Gain(5), "text"]}, None))
    new = eqx.tree_at(lambda m: m.left["b"], model, Counter(7))
    assert_same(new, Pair({"b": Counter(7), "a": [Gain(2), "text"]}, None))
    new = eqx.tree_at(lambda m: m.right, model, f32(3), is_leaf=lambda x: x is None)
    assert om.state(new) == {"left.b.w": 1, "left.a.0.w": 2, "right": 3}
    assert om.state(model) == {"left.b.w": 1, "left.a.0.w": 2}


def test_tree_at_keeps_a_tie():
    gain = Gain(1)
    for where in (lambda m: m.left.w, lambda m: m.right.w):
        new = eqx.tree_at(where, Pair(gain, gain), f32(5))
        assert new.left is new.right
        assert (new.left.w, gain.w) == (5, 1)


def test_tree_at_builds_a_filter_for_partition():
    model = nn.MLP(1, 1, 1, 1, key=key())
    nothing = jax.tree.map(lambda _: False, model)
    chosen, rest = eqx.partition(model, eqx.tree_at(lambda m: m.layers[1].bias, nothing, True))
    assert list(om.state(chosen)) == ["layers.1.bias"]
    assert_same(eqx.combine(chosen, rest), model)


def test_leaves_are_serialised_and_compared():
    file, model = io.BytesIO(), Pair(Counter(2), [f32(3), "text"])
    eqx.tree_serialise_leaves(file, model)
    file.seek(0)
    like = Pair(Counter(0), [f32(0), "text"])
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(file, like), model)
    assert not eqx.tree_equal(like, model)


def test_an_equinox_layer_as_a_child_trains_as_it_does_alone():
    def loss(layer):
        return layer(f32([1]))[0] ** 2

    @om.filter_jit
    def step(box, optimizer):
        optimizer.update(box, om.filter_grad(lambda box: loss(box.value))(box))

    layer = eqx.nn.MLP(1, 1, 2, 1, jnp.tanh, key=key())
    box, gradient = Box(layer), eqx.filter_jit(eqx.filter_grad(loss))
    optimizer = om.Optimizer(box, optax.sgd(0.1))
    for _ in range(3):
        step(box, optimizer)
        layer = eqx.apply_updates(layer, jax.tree.map(lambda g: -0.1 * g, gradient(layer)))
    assert_same(box.value, layer)


def test_a_stateful_equinox_layer_keeps_its_state_in_a_buffer():
    class Normalised(om.Module):
        norm: eqx.nn.BatchNorm
        state: eqx.nn.State = om.buffer()

        def __call__(self, x):
            y, self.state = self.norm(x, self.state)
            return y

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="ema")
    module, xs = Normalised(norm, state), f32([[1], [3]])
    expected, state = jax.vmap(norm, (0, None), (0, None), "batch")(xs, state)
    assert_close(om.filter_vmap(module, axis_name="batch")(xs), expected)
    assert_same(jax.tree.leaves(module.state), jax.tree.leaves(state))


def test_our_module_as_an_equinox_child_is_written_under_our_transforms():
    outer = Outer(Counter(2), f32(1))
    assert om.filter_jit(outer)(f32(3)) == om.filter_jit(lambda m: m(3.0))(outer) == 7
    gradient = om.filter_grad(lambda m: m(3.0))(outer)
    assert (gradient.inner.w, gradient.shift, outer.inner.calls) == (3, 1, 3)


def test_our_module_as_an_equinox_child_works_under_equinoxs_transforms():
    outer = Outer(Gain(2), f32(1))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: m(3.0)))(outer)
    assert (gradient.inner.w, gradient.shift) == (3, 1)
    assert eqx.filter_jit(outer)(f32(3)) == 7
    outer.inner.w = f32(5)
    assert eqx.filter_jit(outer)(f32(3)) == 16


def test_a_method_of_an_equinox_parent_reaches_our_module():
    class Stepper(eqx.Module):
        cell: Cell

        def step(self, x):
            return self.cell(x)

    stepper = Stepper(Cell(key=key()))
    for _ in range(3):
        om.filter_jit(stepper.step)(f32(1))
    assert stepper.cell.calls == 3


CONTAINERS = {
    "arrays": lambda: [f32([1, 2]), f32([3, 4])],
    "a tuple": lambda: (f32([1, 2]), f32([3, 4])),
    "nested": lambda: [[f32(1), f32(2)], [f32(3)]],
    "mixed": lambda: [Gain(1), f32([2, 3]), None],
    "Equinox layers": lambda: [Outer(Counter(1), f32(2)), Outer(Counter(3), f32(4))],
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_tree_at_replaces_a_container_and_not_its_items(make):
    box = Box(make())
    for edit in (lambda xs: xs[::-1], lambda xs: xs[:1], lambda xs: xs + make()):
        assert_same(eqx.tree_at(lambda m: m.value, box, replace_fn=edit), Box(edit(make())))
    assert_same(eqx.tree_at(lambda m: m.value, box, [f32(1)]), Box([f32(1)]))
    assert_same(box, Box(make()))


@pytest.mark.parametrize("empty", [[], (), {}, collections.defaultdict(list)], ids=str)
def test_tree_at_fills_an_empty_container(empty):
    new = eqx.tree_at(lambda m: m.value, Box(empty), replace_fn=lambda _: [f32(1)])
    assert om.state(new) == {"value.0": 1}


@pytest.mark.parametrize("value", [[1, 2], [f32(1), jnp.tanh], {"b": f32(1), "a": f32(2)}])
def test_tree_at_raises_for_a_container_that_it_cannot_find(value):
    with pytest.raises((TypeError, ValueError), match=r"not a leaf|does not specify an element"):
        eqx.tree_at(lambda m: m.value, Box(value), replace_fn=lambda xs: xs)


@pytest.mark.parametrize("make", [Gain, nn.Identity])
@pytest.mark.parametrize(
    "where", [lambda m: m.left, lambda m: m.left[0], lambda m: m.left[2]], ids=["list", "0", "2"]
)
def test_tree_at_does_not_replace_a_shared_module_in_every_place(make, where):
    shared = make()
    model = Pair([shared, Gain(3), shared], shared)
    with refused(om.ObjmodError, "eqx.tree_at", "om.clone", keeps=model):
        eqx.tree_at(where, model, replace_fn=lambda node: node)
    new = eqx.tree_at(lambda m: m.left[1], model, Gain(5))
    assert (new.left[1].w, new.left[0], new.left[2]) == (5, new.right, new.right)
