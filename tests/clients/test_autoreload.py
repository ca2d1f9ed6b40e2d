"""IPython's `%autoreload 2`, on a file of modules that is edited while they have instances."""

import os
import sys
import time

import pytest

import objmod as om
from tests.models import f32

autoreload = pytest.importorskip("IPython.extensions.autoreload")

SOURCE = """
import jax
import objmod as om

class Net(om.Module):
    w: jax.Array
    sizes: list = om.field(default_factory=list)
    shift: float = 0.0
    # more fields

    def __post_init__(self):
        self.sizes.append(1)

    def __call__(self, x):
        return self.w * x + self.shift
"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """The imported file, and a function that edits it and has it reloaded."""
    file = tmp_path / "edited_nets.py"
    file.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    nets, reloader = __import__("edited_nets"), autoreload.ModuleReloader()
    reloader.enabled, reloader.check_all = True, False
    reloader.mark_module_reloadable("edited_nets")
    reloader.check()

    def edit(*pairs):
        for old, new in pairs:
            file.write_text(file.read_text().replace(old, new))
        later = max(time.time(), reloader.modules_mtimes["edited_nets"]) + 1
        os.utime(file, (later, later))
        reloader.check()
        assert reloader.failed == {}

    yield nets, edit
    del sys.modules["edited_nets"]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([("self.w * x", "-self.w * x")], -6),
        ([("self.w * x", "-self.w * x"), ("import jax", "import jax\nprint(end='')")], -6),
    ],
    ids=["a method", "the whole file"],
)
def test_a_model_runs_the_edited_code(notebook, edits, expected):
    nets, edit = notebook
    model = nets.Net(f32(2))
    edit(*edits)
    assert model(3.0) == om.filter_jit(lambda model: model(3.0))(model) == expected


@pytest.mark.parametrize(
    "line", ["gain: float = 5.0", "gain: jax.Array = om.buffer(default=5.0)"], ids=["plain", "kind"]
)
def test_a_new_field_appears_everywhere(notebook, line):
    nets, edit = notebook
    old_class = nets.Net

    class InACell(old_class):
        extra: int = 1

    models = [old_class(f32(2)), InACell(f32(2))]
    edit(("# more fields", line), ("self.w * x", "self.gain * self.w * x"))
    models += [old_class(f32(2)), nets.Net(f32(2), gain=5.0), InACell(f32(2))]
    assert om.split(models[0])[0] == om.split(models[3])[0]
    for model in models:
        assert om.filter_fori_loop(0, 1, lambda _, x, model=model: model(x), f32(3)) == 30
        model.gain = 1.0
        assert model(3.0) == 6


def test_a_field_that_is_removed_goes_and_the_constructor_is_the_new_one(notebook):
    nets, edit = notebook
    old_class, model = nets.Net, nets.Net(f32(2))
    edit(("    w: jax.Array\n", ""), ("self.w * x", "x"), ("append(1)", "append(2)"))
    edit(("shift: float = 0.0", "shift: float = 1.0"))
    assert (om.state(model), model(3.0), model.sizes) == ({}, 3, [1])
    assert (old_class()(3.0), old_class().sizes) == (4, [2])


def test_so_does_a_field_with_a_default(notebook):
    nets, edit = notebook
    model, call = nets.Net(f32(2), shift=1.0), om.filter_jit(lambda model: model(3.0))
    assert call(model) == call(model) == 7
    edit(("    shift: float = 0.0\n", ""), (" + self.shift", ""))
    assert list(vars(model)) == ["w", "sizes"]
    assert call(model) == 6
