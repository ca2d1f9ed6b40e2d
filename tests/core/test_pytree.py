"""Modules as plain JAX sees them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, Pair, assert_same, f32, key


def mixed():
    gain = Gain(3)
    return Pair({"z": f32(1), "name": "text", "a": [f32(2), jnp.tanh, None]}, (gain, 4, gain))


def test_the_leaves_are_the_arrays_each_once():
    assert jax.tree.leaves(mixed()) == [1, 2, 3]


def test_key_paths_are_the_paths_of_the_state():
    pairs = jax.tree.leaves_with_path(mixed())
    found = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
    assert found == list(om.state(mixed()))


def test_children_are_nodes_that_is_leaf_can_stop_at():
    first, second = Gain(1), Gain(2)
    pair = Pair([first], Box(second))

    def is_gain(node):
        return isinstance(node, Gain)

    assert jax.tree.leaves(pair, is_leaf=is_gain) == [first, second]
    swapped = jax.tree.map(lambda gain: Counter(gain.w), pair, is_leaf=is_gain)
    assert list(om.state(swapped, om.Buffer)) == ["left.0.calls", "right.value.calls"]


def test_is_leaf_on_a_shared_child_keeps_the_tie():
    gain = Gain()
    new = jax.tree.map(om.clone, Pair(gain, gain), is_leaf=lambda node: isinstance(node, Gain))
    assert new.left is new.right is not gain


@pytest.mark.parametrize("filler", ["label", 0, True, jax.P("x"), object(), jnp.tanh], ids=type)
def test_whatever_is_put_in_a_leafs_place_stays_a_leaf(filler):
    model = mixed()
    filled = jax.tree.map(lambda _: filler, model)
    assert jax.tree.leaves(filled) == [filler] * 3
    assert jax.tree.structure(filled) == jax.tree.structure(model)
    assert_same(jax.tree.map(lambda _, array: array, filled, model), model)
    assert jax.tree.leaves(om.clone(filled)) == [filler] * 3


@pytest.mark.parametrize("filler", [None, optax.MaskedNode(), (1, 2), [], {"a": 1}], ids=repr)
def test_a_subtree_in_a_leafs_place_is_still_matched_with_it(filler):
    model = mixed()
    filled = jax.tree.map(lambda _: filler, model)
    assert jax.tree.structure(model).flatten_up_to(filled) == [filler] * 3


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_module_in_each_leafs_place_composes_as_in_a_jacobian(is_tied):
    gain = Gain()
    model = Pair([gain, f32(1)], gain if is_tied else Gain())
    structure = jax.tree.structure(model)
    nested = jax.tree.map(lambda _: om.clone(model), model)
    assert jax.tree.structure(nested) == structure.compose(structure)


@pytest.mark.parametrize("hessian", [jax.hessian, om.filter_hessian])
def test_the_hessian_of_a_tied_module_is_tied_at_both_levels(hessian):
    gain = Gain(3)
    found = hessian(lambda pair: pair.left(pair.right(1.0)))(Pair(gain, gain))
    assert found.left is found.right
    assert found.left.w.left is found.left.w.right
    assert found.right.w.right.w == 2


def test_a_number_in_a_buffers_place_stays_as_it_is():
    assert type(jax.tree.map(lambda _: 0, Counter()).calls) is int


def test_a_module_of_axes_drives_plain_vmap():
    pair = Pair(Gain([1, 2]), Gain(3))
    axes = jax.tree.map(lambda array: 0 if array.ndim else None, pair)
    assert jax.vmap(lambda p: p.left(p.right(1.0)), (axes,))(pair).tolist() == [3, 6]


def test_plain_jit_sees_new_weights_and_new_statics_of_an_argument():
    pair = Pair(Gain(2), 1)
    call = jax.jit(lambda pair: pair.left(pair.right))
    assert call(pair) == 2
    pair.left.w = f32(5)
    assert call(pair) == 5
    pair.right = 3
    assert call(pair) == 15


def test_plain_jax_ignores_kinds():
    assert jax.grad(lambda gain: gain(3.0))(om.freeze(Gain())).w == 3


def test_plain_vmap_builds_and_eval_shape_describes_a_module():
    assert jax.vmap(Counter)(f32([1, 2])).calls.shape == (2,)
    abstract = jax.eval_shape(lambda: nn.Linear(2, 3, key=key()))
    assert om.state(abstract, om.Param)["weight"].shape == (2, 3)


@pytest.mark.parametrize("loop", ["scan", "fori_loop", "cond"])
def test_a_module_can_be_threaded_through_plain_control_flow(loop):
    def step(cell):
        cell(f32(1))
        return cell

    cell = Cell(key=key())
    threaded = {
        "scan": lambda: jax.lax.scan(lambda c, _: (step(c), None), cell, length=2)[0],
        "fori_loop": lambda: jax.lax.fori_loop(0, 2, lambda _, c: step(c), cell),
        "cond": lambda: jax.lax.cond(True, lambda c: step(step(c)), step, cell),
    }[loop]()
    assert cell.calls == 0
    assert_same(threaded, step(step(cell)))


def test_a_module_that_went_through_numpy_holds_state_as_before():
    cell = Pair(Counter(), [f32(1)])
    host = jax.device_get(cell)
    assert om.filter_jit(lambda p: p.left(p.right[0]))(host) == 2
    cell.left(1.0)
    assert_same(host, cell)


def test_a_gradient_can_be_applied_with_tree_utilities():
    pair = Pair(Counter(2), [f32(1), "text"])
    gradient = om.filter_grad(lambda p: p.left(p.right[0]))(pair)
    stepped = eqx.apply_updates(pair, gradient)
    assert (stepped.left.w, stepped.left.calls, stepped.right) == (3, 1, [3, "text"])
    assert optax.tree.norm(gradient) == pytest.approx(5**0.5)


def test_a_filled_module_can_be_given_real_values_again():
    filled = jax.tree.map(lambda _: "label", Gain())
    filled.w = f32(2)
    assert_same(filled, Gain(2))
