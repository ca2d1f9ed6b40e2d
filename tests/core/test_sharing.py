"""Identity is sharing."""

import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, Pair, assert_same, f32, key, keys, refused

COPIES = {
    "merge": lambda obj: om.merge(*om.split(obj)),
    "clone": om.clone,
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "deepcopy": copy.deepcopy,
    "pure": lambda obj: om.pure(obj).unwrap(),
    "tree.map": lambda obj: jax.tree.map(lambda x: x, obj),
    "tree.map of two": lambda obj: jax.tree.map(lambda x, _: x, obj, om.clone(obj)),
    "partition": lambda obj: eqx.combine(*eqx.partition(obj, eqx.is_inexact_array)),
    "jax.jit": jax.jit(lambda obj: obj),
    "optax": lambda obj: optax.apply_updates(obj, jax.tree.map(jnp.zeros_like, obj)),
}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


@each_copy
def test_a_copy_keeps_a_tie_and_leaves_the_original_alone(copied):
    counter = Counter()
    original = Pair(Box({"a": [counter]}), Box(counter))
    new = copied(original)
    assert_same(new, original)
    assert new.left.value["a"][0] is new.right.value
    assert new.right.value(f32(3)) == 6
    assert counter.calls == 0
    assert original.right.value is original.left.value["a"][0] is counter


@each_copy
def test_a_copy_keeps_cycles(copied):
    root = Pair(f32(1))
    root.right = [Pair(root, f32(2)), root]
    new = copied(root)
    assert new is not root
    assert new.right[0].left is new.right[1] is new
    assert_same(new, root)


@each_copy
def test_a_copy_keeps_ties_inside_ties(copied):
    gain = Gain()
    inner = Pair(gain, gain)
    new = copied(Box([Box(inner), gain, inner]))
    assert new.value[0].value is new.value[2]
    assert new.value[2].left is new.value[2].right is new.value[1]


@each_copy
def test_a_copy_keeps_ties_through_methods_partials_and_equinox_modules(copied):
    gain = Gain()
    new = copied(Box([gain.__call__, functools.partial(gain), eqx.nn.Lambda(gain), gain])).value
    assert new[0].__self__ is new[1].func is new[2].fn is new[3] is not gain


@pytest.mark.parametrize("how", ["merge", "clone", "pickle", "deepcopy"])
def test_a_tie_between_two_roots_is_kept(how):
    gain = Gain()
    first, second, third = COPIES[how]((Box(gain), {"a": Box(gain)}, gain))
    assert first.value is second["a"].value is third is not gain


@pytest.mark.parametrize("how", ["pickle", "deepcopy"])
def test_a_copied_model_draws_what_the_original_would(how):
    cell = Cell(key=key())
    model = nn.Sequential(cell, cell)
    model(f32(1))
    new = COPIES[how](model)
    assert new(f32(1)) == model(f32(1))
    assert_same(new, model)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh])
def test_a_model_with_jaxs_activations_pickles(activation):
    model = nn.Sequential(Gain(), activation)
    assert_same(COPIES["pickle"](model), model)


def test_a_shallow_copy_shares_children_but_not_fields():
    gain = Gain()
    pair = Pair(gain, [f32(1)])
    new = copy.copy(pair)
    new.right.append(2)
    assert new.left is gain
    assert len(pair.right) == 1


def test_three_blocks_that_share_a_child_have_fifty_parameters():
    def build(_):
        child = Gain(jnp.ones(20))
        return Box([Pair(jnp.ones(10), child) for _ in range(3)])

    model = build(None)
    assert sum(x.size for x in om.state(model, om.Param).values()) == 50
    assert sum(x.size for x in jax.tree.leaves(model)) == 50
    for stacked in (
        om.filter_vmap(build)(keys(2)),
        jax.tree.map(lambda *xs: jnp.stack(xs), model, build(None)),
    ):
        first, _, last = stacked.value
        assert first.right is last.right
        assert first.right.w.shape == (2, 20)


@pytest.mark.parametrize("grad", [om.filter_grad, jax.grad, eqx.filter_grad])
def test_the_gradient_of_a_shared_module_sums_its_uses(grad):
    gain = Gain(3)
    gradient = grad(lambda pair: pair.left(pair.right(1.0)))(Pair(gain, gain))
    assert gradient.left is gradient.right
    assert gradient.left.w == 6


def test_one_array_in_two_fields_is_not_a_tie():
    array = f32(3)
    pair = Pair(array, array)
    gradient = om.filter_grad(lambda pair: pair.left + 2 * pair.right)(pair)
    assert (gradient.left, gradient.right) == (1, 2)
    om.update(pair, {"left": f32(0)})
    assert pair.right == 3


def test_shared_ties_one_array():
    table = om.Shared(f32(3))
    pair = Pair(Box(table), table)
    assert list(om.state(pair, om.Param)) == ["left.value.value"]
    assert om.filter_grad(lambda p: p.left.value.value * p.right.value)(pair).right.value == 6


@each_copy
def test_shared_keeps_its_kind(copied):
    new = copied(Box(om.Shared(f32(3), kind=om.Buffer)))
    new.value.value = 0
    assert om.state(new, om.Buffer)["value.value"].dtype == jnp.float32


def test_shared_refuses_a_module():
    with refused(TypeError, "om.Shared", "one array", "both places"):
        om.Shared(Gain())


def test_a_child_in_a_cycle_reads_and_writes_its_parent_under_grad():
    parent = Pair(Counter(3))
    parent.right = Box(parent)
    gradient = om.filter_grad(lambda p: p.right.value.left(2.0))(parent)
    assert (gradient.left.w, parent.left.calls) == (2, 1)
    assert gradient.right.value is gradient
    assert parent.right.value is parent


def test_a_ladder_of_ties_does_not_take_exponential_time():
    node = Gain()
    for _ in range(40):
        node = Pair(node, node)
    assert len(om.state(node, om.Param)) == len(jax.tree.leaves(node)) == 1
    assert len(om.modules(om.clone(node))) == 41
