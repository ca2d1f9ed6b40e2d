"""Kinds, freezing and train/eval modes."""

import copy
import dataclasses
import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, Pair, f32, key, refused

BUILT_IN = [om.Param, om.Frozen, om.Buffer, om.RngState, om.OptState]


class Adapter(om.Param):
    pass


class Statistic(om.Kind):
    pass


class Adapted(om.Module):
    base: jax.Array
    delta: jax.Array = om.field(kind=Adapter)
    mean: jax.Array = om.field(kind=Statistic, default=0.0)


class WithTarget(om.Module):
    online: object
    target: object = om.buffer()


def paths(obj, filter):
    return list(om.state(obj, filter))


def test_the_built_in_kinds_are_siblings():
    assert all(issubclass(kind, om.Kind) for kind in BUILT_IN)
    assert not any(issubclass(a, b) for a, b in itertools.permutations(BUILT_IN, 2))


def test_unmarked_arrays_take_their_kind_from_their_dtype():
    dtypes = ["float32", "bfloat16", "complex64", "int32", "bool"]
    box = Box({dtype: jnp.zeros((), dtype) for dtype in dtypes} | {"key": key()})
    assert paths(box, om.Param) == ["value.float32", "value.bfloat16", "value.complex64"]
    assert paths(box, om.Buffer) == ["value.int32", "value.bool", "value.key"]


def test_a_users_kind_matches_itself_and_its_bases():
    module = Adapted(f32(1), f32(2))
    assert paths(module, Adapter) == ["delta"]
    assert paths(module, om.Param) == ["base", "delta"]
    assert paths(module, Statistic) == ["mean"]
    assert paths(module, om.Kind) == ["base", "delta", "mean"]


def test_field_takes_the_options_of_dataclasses():
    class Options(om.Module):
        a: list = om.buffer(default_factory=lambda: [f32(1)], init=False, metadata={"unit": "m"})

    assert dataclasses.fields(Options)[0].metadata["unit"] == "m"
    assert paths(Options(), om.Buffer) == ["a.0"]


def test_field_refuses_what_is_not_a_kind():
    with refused(TypeError, "om.Kind"):
        om.field(kind="buffer")


def test_a_fields_kind_covers_what_declares_none_below_it():
    module = WithTarget(Gain(), [Cell(key=key()), Adapted(f32(1), f32(2))])
    assert paths(module, om.Param) == ["online.w", "target.1.delta"]
    assert paths(module, om.RngState) == ["target.0.rng.key"]
    assert paths(module.target[0], om.Param) == ["gain.w"]


def test_a_target_network_gets_no_gradient():
    module = WithTarget(Gain(2), Gain(3))
    gradient = om.filter_grad(lambda m: m.online(m.target(1.0)))(module)
    assert (gradient.online.w, gradient.target.w) == (3, None)


@pytest.mark.parametrize("use", [om.state, om.split, om.filter_grad(lambda m: m.online.w)])
def test_a_shared_module_with_two_kinds_raises_with_both_paths(use):
    gain = Gain()
    with refused(om.StructureError, "online.w", "target.w", "Param", "Buffer", "om.clone"):
        use(WithTarget(gain, gain))


def test_an_rng_may_be_shared_between_fields_of_different_kinds():
    rng = om.Rng(key())
    assert paths(WithTarget(rng, rng), om.RngState) == ["online.key"]


def test_freeze_makes_only_matching_parameters_frozen():
    pair = Pair(Counter(), Counter())
    om.freeze(pair, "left.*")
    assert paths(pair, om.Frozen) == ["left.w"]
    assert paths(pair, om.Param) == ["right.w"]
    assert paths(pair, om.Buffer) == ["left.calls", "right.calls"]
    assert paths(pair.left, om.Frozen) == ["w"]
    gradient = om.filter_grad(lambda p: p.left(p.right(1.0)))(pair)
    assert (gradient.left.w, gradient.right.w) == (None, 2)


def test_freezing_one_instance_leaves_its_class_alone():
    om.freeze(Gain())
    assert paths(Gain(), om.Param) == ["w"]


def test_freeze_picks_single_items_of_containers_and_of_equinox_layers():
    pair = Pair([f32(1), f32(2)], eqx.nn.Linear(1, 1, key=key()))
    om.freeze(pair, ("left.1", "*.bias"))
    assert paths(pair, om.Frozen) == ["left.1", "right.bias"]


def assign(gain):
    gain.w = f32(7)
    return gain


KEEPS_FROZEN = {
    "assignment": assign,
    "assignment under jit": om.filter_jit(assign),
    "update": lambda gain: om.update(gain, {"w": f32(7)}) or gain,
    "clone": om.clone,
    "merge": lambda gain: om.merge(*om.split(gain)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda gain: pickle.loads(pickle.dumps(gain)),
    "tree.map": lambda gain: jax.tree.map(jnp.negative, gain),
    "jax.jit": jax.jit(lambda gain: gain),
    "pure": lambda gain: om.pure(gain).unwrap(),
}


@pytest.mark.parametrize("how", KEEPS_FROZEN)
def test_freezing_sticks_to_the_slot(how):
    gain = Gain()
    om.freeze(gain)
    assert paths(KEEPS_FROZEN[how](gain), om.Frozen) == ["w"]


def test_unfreeze_restores_the_former_kind_and_structure():
    module = Adapted(f32(1), f32(2))
    graph, _ = om.split(module)
    om.freeze(module)
    assert paths(module, om.Param) == []
    assert om.split(module)[0] != graph
    om.unfreeze(module, "delta")
    assert (paths(module, Adapter), paths(module, om.Frozen)) == (["delta"], ["base"])
    om.unfreeze(module)
    assert om.split(module)[0] == graph


def test_freezing_a_clone_leaves_the_original_alone():
    gain = Gain()
    om.freeze(om.clone(gain))
    assert paths(gain, om.Frozen) == []


def test_freezing_by_one_path_freezes_a_shared_module():
    gain = Gain()
    pair = Pair(gain, gain)
    om.freeze(pair, "right.w")
    assert paths(pair, om.Param) == []


def test_a_jitted_gradient_follows_freezing():
    pair = Pair(Gain(2), Gain(3))
    gradient = om.filter_jit(om.filter_grad(lambda p: p.left(p.right(1.0))))
    assert gradient(pair).left.w == gradient(pair).left.w == 3
    om.freeze(pair.left)
    assert gradient(pair).left.w is None
    om.unfreeze(pair)
    assert gradient(pair).left.w == 3


def test_freezing_under_jit_comes_back():
    gain = Gain()
    om.filter_jit(lambda: om.freeze(gain))()
    assert paths(gain, om.Frozen) == ["w"]
    om.filter_jit(lambda: om.unfreeze(gain))()
    assert om.split(gain)[0] == om.split(Gain())[0]


@pytest.mark.parametrize("filter", ["lft.*", "left.calls", om.Buffer])
def test_a_freeze_that_matches_nothing_raises(filter):
    pair = Pair(Counter())
    with refused(om.ObjmodError, "freeze", "matches nothing", "left.w", keeps=pair):
        om.freeze(pair, filter)


def test_train_and_eval_reach_every_module_and_return_the_root():
    first, second = nn.Dropout(0.5, key=key()), nn.Dropout(0.5, key=key())
    root = Pair({"a": [Box(first)]}, second.__call__)
    root.left["cycle"] = root
    assert root.eval() is root
    assert (first.training, second.training) == (False, False)
    assert not hasattr(root, "training")
    assert root.train() is root
    assert (first.training, second.training) == (True, True)


def test_eval_reaches_modules_and_layers_inside_equinox_modules():
    ours = nn.Dropout(0.5, key=key())
    box = Box(eqx.nn.Sequential([eqx.nn.Dropout(), ours])).eval()
    assert box.value.layers[0].inference
    assert box.value.layers[1] is ours
    assert not ours.training


def test_eval_then_train_restores_the_structure():
    box = Box([nn.Dropout(0.5, key=key()), eqx.nn.Dropout()])
    graph, _ = om.split(box)
    assert om.split(box.eval())[0] != graph
    assert om.split(box.train())[0] == graph
