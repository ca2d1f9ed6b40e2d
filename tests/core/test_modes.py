"""`train` and `eval` remember a model's modules, and must still see every change."""

import gc
import weakref

import pytest

import objmod as om
from tests.models import Box, Pair


class Moded(Box):
    training: bool = True


CHANGES = {
    "assign": lambda model, new: setattr(model.right, "value", new),
    "append": lambda model, new: model.left.append(new),
    "set an item": lambda model, new: model.left.__setitem__(0, new),
    "in a transform": lambda model, new: om.filter_jit(lambda: model.left.append(new))(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_child_is_switched(change):
    model, new = Pair([Moded()], Moded()).eval().train(), Moded()
    assert model.left[0].training
    CHANGES[change](model, new)
    model.eval()
    assert not new.training


def test_a_child_in_a_nested_container_is_switched_and_a_removed_one_is_not():
    removed, new = Moded(), Moded()
    flat, nested = Box(removed).eval().train(), Box([{}]).eval().train()
    flat.value = None
    nested.value[0]["new"] = new
    flat.eval(), nested.eval()
    assert (removed.training, new.training) == (True, False)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_switched_model_is_not_kept_alive(has_cycle):
    model = Moded([Moded()])
    model.value[0].value = model if has_cycle else None
    child = weakref.ref(model.eval().value[0])
    del model
    gc.collect()
    assert child() is None
