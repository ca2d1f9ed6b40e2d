"""A pickle and a checkpoint that an earlier release wrote must load, whole, and work."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Noisy, Pair, assert_close, f32, key, plain
from tests.stored.objects import (
    FOLDER,
    grouped_run,
    new_containers,
    new_layers,
    new_model,
    new_run,
    step,
    unpickled,
)

RELEASES = "3fd6204", "d40b801"
on_their_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="cloudpickle stores bytecode, which only 3.11 reads"
)


@pytest.fixture(params=RELEASES)
def stored(request):
    return unpickled(f"{request.param}.pickle")


@pytest.fixture
def second():
    return unpickled("d40b801.pickle")


def assert_alike(actual, expected):
    """Keys are compared by their bits: one from another JAX's pickle has a dtype of its own."""
    (graph, state), (wanted_graph, wanted) = om.split(actual), om.split(expected)
    assert graph == wanted_graph
    for path, array in wanted.items():
        tolerance = 1e-5 if plain(array).dtype.kind == "f" else 0
        np.testing.assert_allclose(plain(state[path]), plain(array), tolerance, strict=True)


@pytest.mark.parametrize(
    "file",
    [file for name in RELEASES for file in sorted(FOLDER.glob(f"{name}.*"))],
    ids=lambda x: x.name,
)
def test_the_files_name_no_file_of_the_machine_that_wrote_them(file):
    assert re.findall(rb"(?:/[\w.-]{3,}){2}|\w\.py\b", file.read_bytes()) == []


def test_a_pickled_run_and_a_checkpoint_go_on_as_a_run_that_never_stopped():
    expected = step(step(new_run()))
    for name in RELEASES:
        assert_alike(step(unpickled(f"{name}.pickle")["run"]), expected)
    assert_alike(step(om.load(FOLDER / "3fd6204.safetensors", new_run(seed=5))), expected)


def test_so_do_those_of_a_run_with_two_groups_and_annotations(second):
    expected = step(step(grouped_run()))
    assert_alike(step(second["grouped"]), expected)
    assert_alike(step(om.load(FOLDER / "d40b801.safetensors", grouped_run(seed=5))), expected)


def test_ties_cycles_and_kinds_are_kept(stored):
    model = stored["run"]["model"]
    assert model.right["tied"] is model.right["again"]
    assert model.right["cycle"].value is model
    assert list(om.state(model, om.Frozen)) == ["right.noisy.w"]
    assert list(om.state(model, om.Buffer)) == ["right.counts.value"]


def test_a_graph_merges_with_its_state(stored):
    assert_alike(om.merge(*stored["split"]), new_model())


def test_unbuilt_layers_are_built_with_the_weights_of_their_keys(stored):
    linear, convolution = stored["unbuilt"].left, stored["unbuilt"].right
    om.materialize(lambda x: (linear(x), convolution(x)), jnp.ones((1, 2)))
    expected = Pair(om.nn.Linear(2, 3, key=key()), om.nn.Conv1d(2, 2, 1, key=key()))
    assert_alike(Pair(linear.layer, convolution.layer), expected)


def test_a_module_of_axes_and_a_tree_structure(stored):
    assert om.filter_vmap(lambda gain: gain.w, (stored["axes"],))(Gain([1, 2])).tolist() == [1, 2]
    assert stored["structure"] == jax.tree.structure(Gain())
    assert stored["structure"].unflatten([f32(4)])(2) == 8


def test_a_tree_structure_rebuilds_the_containers_in_a_module(stored):
    for structure, value in zip(stored["structures"], new_containers(), strict=True):
        assert_alike(structure.unflatten(jax.tree.leaves(Box(value))), Box(value))


USES = {
    "jit": (lambda fn: fn(f32(2)), 6),
    "method": (lambda fn: fn(f32(2)), 6),
    "partial": (lambda fn: fn(f32(2)), 6),
    "checkpoint": (lambda fn: fn(f32(2)), 6),
    "vmap": (lambda fn: fn(Gain([1, 2]), 2.0), [2, 4]),
    "shard_map": (lambda fn: on_mesh(fn), [3, 6]),
    "grad": (lambda fn: fn(2.0), 12),
    "value_and_grad": (lambda fn: fn(Counter(3.0), 2.0)[1].w, 2),
    "jacfwd": (lambda fn: fn(2.0), 12),
    "jacrev": (lambda fn: fn(2.0), 12),
    "hessian": (lambda fn: fn(3.0), 18),
    "make_jaxpr": (lambda fn: len(fn(f32(2)).eqns), 1),
    "custom_vjp": (lambda fn: jax.grad(fn)(2.0), 7),
    "custom_jvp": (lambda fn: jax.grad(fn)(2.0), 5),
    "nested": (lambda fn: fn(f32([1, 2])), [3, 12]),
}


def on_mesh(fn):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        return fn(f32([1, 2]))


@pytest.mark.parametrize("name", USES)
def test_a_stored_transform_runs(stored, name):
    assert stored["transforms"].value.keys() == USES.keys()
    use, expected = USES[name]
    assert_close(use(stored["transforms"].value[name]), expected)


def test_a_stored_transform_writes_to_the_module_that_it_holds(stored):
    stored["transforms"].value["jit"](f32(2))
    assert om.state(stored["transforms"])["value.jit.calls"] == 1


def test_a_snapshot_draws_the_same_noise(stored):
    assert stored["snapshot"](2.0) == om.pure(Noisy(3.0))(2.0)


def test_a_neural_ode_solves(stored):
    assert_close(stored["ode"](f32([1])), [np.exp(-1)], 1e-4)


def test_a_summary_is_its_text(stored):
    assert "Gain" in stored["summary"]


def test_public_functions_and_classes_load_as_todays(stored):
    for name, value in stored["public"].items():
        package, _, name = name.rpartition(".")
        assert value is getattr(getattr(om, package) if package else om, name)
    assert stored["held_functions"].value == [om.filter_odeint, om.filter_scan, om.save, om.summary]


def test_bound_methods_stay_bound_to_their_module(second):
    methods = second["methods"]
    assert methods["bound"](2.0) == om.filter_jit(methods["held"].value)(2.0) == 6
    assert methods["module"].calls == 2


def test_the_later_transforms_run(second):
    stored = second["more_transforms"]
    assert "not positive" in stored["checkify"](f32(-1))[0].get()
    assert (stored["jit"](f32(2)), stored["grad"](2.0), stored["intercept"](1.0)) == (8, 12, 3)
    assert stored["capture"](1.0) == (6, {"layers.0": 2})


def test_layers_keep_their_options(second):
    x = jnp.arange(12.0).reshape(3, 4) / 12
    for name, layer in new_layers().items():
        assert_close(second["layers"][name](x), layer(x), 1e-4)
    assert second["layers"]["window"].window == (1, 1)
    assert (second["layers"]["ode"].mxstep, second["layers"]["ode"].writes) == (500, "discard")


def test_errors_and_a_solves_counts(second):
    classes = TypeError, ValueError, AttributeError, ValueError, FileNotFoundError
    for error, cls in zip(second["errors"], classes, strict=True):
        assert isinstance(error, cls) and isinstance(error, om.ObjmodError)
    assert type(second["stats"]) is om.SolveStats and second["stats"].ok


@on_their_python
def test_a_scripts_classes_and_functions_work():
    stored = unpickled("d40b801.cloudpickle")
    model = stored["model"]
    assert (stored["step"](model), stored["method"](1.0), model.compiled(1.0)) == (9, 9, 3)
    assert om.state(model, stored["kind"]) == {"calls": 5}
    assert type(model)(1.0, 4.0)(2.0) == 10
    assert stored["scaled"](-4.0) == -2 and stored["mapped"](jnp.ones(1)) == 2
    assert stored["kept"].note == "kept" and stored["kept"].eval()(f32(3)) == 3
