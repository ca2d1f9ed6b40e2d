"""Which plain numbers were assigned after the constructor, as a checkpoint needs to know."""

import copy
import dataclasses
import pickle

import equinox as eqx
import jax
import pytest

import objmod as om
from objmod.core.scopes.settings import assigned_numbers
from tests.models import Pair, f32


class Run(om.Module):
    w: jax.Array
    epoch: int = 0
    beta: float = 1.0
    best: float | None = None
    warm: bool = False
    training: bool = True
    log: dict = om.field(default_factory=lambda: {"width": 3, "loss": 9.0})


def advanced():
    run = Run(f32(1))
    run.epoch += 7
    run.beta = 1.0  # the constructor's value too
    run.log["loss"] = 0.5
    return run.eval()


ASSIGNED = {"epoch": 7, "beta": 1.0, "log.loss": 0.5}
COPIES = {
    "itself": lambda run: run,
    "clone": om.clone,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "replace": dataclasses.replace,
    "pickle": lambda run: pickle.loads(pickle.dumps(run)),
    "merge": lambda run: om.merge(*om.split(run)),
    "pickled graph": lambda run: om.merge(*pickle.loads(pickle.dumps(om.split(run)))),
    "tree.map": lambda run: jax.tree.map(lambda x: x, run),
    "tree.map of a tie": lambda run: jax.tree.map(lambda x: x, Pair(run, run)).right,
    "jitted clone": lambda run: om.filter_jit(om.clone)(run),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_know_what_was_assigned(how):
    assert assigned_numbers(COPIES[how](Run(f32(1), epoch=7))) == {}
    assert assigned_numbers(COPIES[how](advanced())) == ASSIGNED


def test_an_assignment_to_a_copy_leaves_the_original_alone():
    run = Run(f32(1))
    other = om.clone(run)
    other.warm, other.best = False, 0.25
    assert (assigned_numbers(run), assigned_numbers(other)) == ({}, {"best": 0.25, "warm": False})


@pytest.mark.parametrize("transform", [om.filter_jit, om.filter_grad])
def test_a_transform_writes_back(transform):
    def step(run):
        run.warm = True
        return run.w

    transform(step)(run := Run(f32(1)))
    assert assigned_numbers(run) == {"warm": True}


def test_a_transform_that_fails_assigns_nothing():
    def step(run):
        run.warm = True
        raise KeyError

    with pytest.raises(KeyError):
        om.filter_jit(step)(run := Run(f32(1)))
    assert assigned_numbers(run) == {}


def test_what_a_parents_constructor_assigns_is_a_setting():
    class Parent(om.Module):
        run: Run
        dropout: eqx.nn.Dropout

        def __init__(self):
            self.run, self.dropout = Run(f32(1)), eqx.nn.Dropout()
            self.run.beta, self.run.epoch = 0.5, 2

    parent = Parent().eval()
    assert assigned_numbers(parent) == assigned_numbers(parent.run) == {}


@dataclasses.dataclass(frozen=True)
class Progress:
    epoch: int = 0


def test_a_checkpoint_restores_none_and_the_fields_of_a_frozen_dataclass(tmp_path):
    saved, target = Pair(1.0, Progress()), Pair(2.0, Progress())
    assert assigned_numbers(saved) == {}
    saved.left = 0.5
    saved.left, saved.right = None, Progress(3)
    om.save(tmp_path / "file", [saved, om.Shared(1.0)])
    om.load(tmp_path / "file", [target, om.Shared(1.0)])
    assert (target.left, target.right) == (None, Progress(3))


def test_an_assignment_changes_neither_the_structure_nor_the_trace():
    assigned, made = Run(f32(1)), Run(f32(1), epoch=7)
    assigned.epoch = 7
    assert jax.tree.structure(assigned) == jax.tree.structure(made)
    assert om.split(assigned)[0] == om.split(made)[0]
    traces = []
    scale = om.filter_jit(lambda run: traces.append(1) or run.w * run.epoch)
    assert scale(assigned) == scale(made) == 7
    assert len(traces) == 1
