"""What `om.save` and `om.load` keep, and how they match arrays to paths."""

import copy
import os
import pickle
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import P
from jax.sharding import AxisType

import objmod as om
from objmod import nn
from tests.models import Box, Gain, Pair, f32, key, refused, unchanged
from tests.sharding.meshes import assert_all_placed, assert_placed, both_axis_types, make_mesh
from tests.storage.checkpointed import Classifier, contents, new_run, start_python, train

X = np.ones((4, 8), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def abstract(obj):
    return om.filter_eval_shape(lambda: obj)


def test_dropout_goes_on_with_the_originals_third_draw(path):
    original = Classifier()
    original(X), original(X)
    om.save(path, original)
    other = Classifier(seed=1)
    assert om.load(str(path), other) is other
    np.testing.assert_array_equal(other(X), original(X))
    assert other.calls == 3


@pytest.mark.full_run
def test_a_run_resumed_in_a_new_process_is_bit_identical(path):
    om.save(path, train(new_run(), 3))
    code = """
import sys
import objmod as om
import tests.conftest
from tests.storage.checkpointed import new_run, train
run = om.load(sys.argv[1], om.filter_eval_shape(new_run, seed=1))
om.save(sys.argv[1], train(run, 3))
"""
    with start_python(code, path) as child:
        assert child.wait() == 0
    resumed = om.load(path, new_run(seed=2))
    assert resumed["optimizer"].step == 6
    assert contents(resumed) == contents(train(new_run(), 6))


def test_two_fields_that_swap_their_order_keep_their_own_values(path):
    class Swapped(om.Module):
        right: jax.Array
        left: jax.Array

    om.save(path, Pair(f32(1), f32(2)))
    loaded = om.load(path, Swapped(f32(0), f32(0)))
    assert (loaded.left, loaded.right) == (1, 2)


def test_a_tied_array_is_stored_once_and_stays_tied(path):
    shared, blank = Gain(3), Gain(0)
    om.save(path, Pair(shared, shared))
    assert list(safetensors.numpy.load_file(path)) == ["left.w"]
    loaded = om.load(path, Pair(blank, blank))
    assert loaded.left is loaded.right is blank
    assert blank.w == 3


def test_a_tied_array_loads_by_any_path_but_from_one_value(path):
    shared = Gain(0)
    tied = Pair(shared, shared)
    om.save(path, Pair(None, Gain(1)))
    assert om.load(path, tied).left.w == 1
    om.save(path, Pair(Gain(2), Gain(2)))
    assert om.load(path, tied).left.w == 2
    om.save(path, Pair(Gain(3), Gain(4)))
    with refused(om.CheckpointError, "left.w and right.w", "differ", keeps=tied):
        om.load(path, tied)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickle_and_deepcopy_keep_a_shared_child(copier):
    shared = Gain(3)
    original = nn.Sequential(shared, shared)
    with unchanged(original):
        copied = copier(original)
        assert copied(1.0) == 9
        copied.layers[0].w = f32(2)
        assert copied(1.0) == 4


def test_cycles_containers_and_equinox_children(path):
    def build(seed):
        child = Pair({"b": [f32(seed), (f32([seed, 1]),)], "é/a": f32(-seed)})
        child.right = Pair(child, eqx.nn.Linear(2, 2, key=key(seed)))
        return [child]

    om.save(path, build(1))
    assert contents(om.load(path, build(2))) == contents(build(1))


def test_static_values_and_freezing_come_from_the_target(path):
    om.save(path, Classifier())
    target = Classifier(seed=1).eval()
    om.freeze(target, "body.*")
    om.load(path, target)
    assert not target.dropout.training
    assert list(om.state(target, om.Frozen)) == ["body.weight", "body.bias"]
    assert contents(target) == contents(Classifier())


def test_a_jitted_function_sees_loaded_weights_without_a_retrace(path):
    model, traces = Gain(2), []
    run = om.filter_jit(lambda x: traces.append(1) or model(x))
    assert run(f32(3)) == run(f32(3)) == 6
    om.save(path, Gain(5))
    om.load(path, model)
    assert (run(f32(3)), traces) == (15, [1])


def test_arrays_beside_the_modules_are_loaded_in_place(path):
    def build(n):
        return {"model": Gain(n), "epoch": jnp.asarray(n), "host": (np.full(2, n), np.float64(n))}

    om.save(path, build(7))
    target = build(0)
    om.load(path, target)
    assert contents(target) == contents(build(7))
    assert [type(x) for x in target["host"]] == [np.ndarray, np.float64]


def test_an_array_that_cannot_be_replaced_in_place_is_refused(path):
    om.save(path, (Gain(1), f32(1)))
    target = Gain(0), f32(0)
    with refused(ValueError, "in place", "at 1", keeps=target):
        om.load(path, target)


def test_loading_into_an_abstract_model_allocates_each_array_once(path):
    size = 2**20
    om.save(path, Box([np.full(size // 4, i, np.float32) for i in range(4)]))
    model = Box([jax.ShapeDtypeStruct((size // 4,), jnp.float32)] * 4)
    tracemalloc.start()
    om.load(path, model)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # Had JAX copied what NumPy read, NumPy's memory would have been freed.
    assert 4 * size <= held <= peak < 4.5 * size
    assert [x[0] for x in model.value] == [0, 1, 2, 3]


def test_a_later_change_to_the_file_does_not_reach_the_model(path):
    om.save(path, Box(np.ones(4096, np.float32)))
    model = om.load(path, Box(np.zeros(4096, np.float32)))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert np.all(model.value == 1)


def test_strict_lists_every_mismatch_and_changes_nothing(path):
    saved = Classifier(classes=10, seed=1)
    saved.body.weight = saved.body.weight.astype(jnp.bfloat16)
    saved.body.bias = None
    om.save(path, {"model": saved, "extra": f32(0)})
    target = {"model": Classifier()}
    with unchanged(target), pytest.raises(om.CheckpointError) as caught:
        om.load(path, target)
    assert str(caught.value).splitlines()[:-1] == [
        f"{path} does not fit:",
        "  model.body.weight: the file has bfloat16[8, 8], not float32[8, 8]",
        "  model.body.bias: missing from the file; expected float32[8]",
        "  model.head.weight: the file has float32[8, 10], not float32[8, 3]",
        "  model.head.bias: the file has float32[10], not float32[3]",
        "  extra: unexpected; no array has this path",
    ]


def test_not_strict_loads_the_body_and_warns_of_the_rest(path):
    saved, target = Classifier(classes=10, seed=1), Classifier()
    om.save(path, saved)
    with unchanged(target.head), pytest.warns(UserWarning, match="(?s)head.weight.*head.bias") as w:
        om.load(path, target, strict=False)
    assert [warning.filename for warning in w] == [__file__]
    assert contents(target.body) == contents(saved.body)


def test_not_strict_refuses_to_leave_an_array_abstract(path):
    om.save(path, Classifier(classes=10))
    target = om.filter_eval_shape(Classifier)
    with refused(om.CheckpointError, "head.weight", "head.bias", "abstract", keeps=target):
        om.load(path, target, strict=False)


def test_keys_of_another_implementation_do_not_fit(path):
    om.save(path, Box(jax.random.key(0, impl="rbg")))
    with refused(om.CheckpointError, "key<rbg>", "key<urbg>"):
        om.load(path, Box(jax.random.key(0, impl="unsafe_rbg")))


def test_64_bits_are_never_cut_silently(path):
    with jax.enable_x64():
        om.save(path, Box(np.array([0.1])))
        target = Box(np.zeros(1))
    with refused(om.CheckpointError, "value is float64", "jax_enable_x64", keeps=target):
        om.load(path, target)


def test_unbuilt_lazy_layers_must_be_materialized_first(path):
    def build(seed):
        return nn.Sequential(nn.LazyLinear(2, key=key(seed)))

    built, lazy = om.materialize(build(0), X), build(1)
    om.save(path, built)
    for call in (om.save, om.load):
        with refused(om.CheckpointError, "layers.0", "om.materialize", keeps=lazy):
            call(path, lazy)
    target = om.filter_eval_shape(lambda: om.materialize(build(1), X))
    assert contents(om.load(path, target)) == contents(built)


@pytest.mark.parametrize("call", [om.save, om.load])
def test_bad_arguments(path, call):
    model = Gain()
    with refused(TypeError, "path first", keeps=model):
        call(model, path)
    with refused(TypeError, "no module or array"):
        call(path, Gain)
    with refused(om.CheckpointError, "inside a transform", keeps=model):
        om.filter_jit(lambda: call(path, model))()
    assert os.listdir(path.parent) == []


def test_arrays_without_values_are_not_saved(path):
    with refused(om.CheckpointError, "w: it is abstract"):
        om.save(path, abstract(Gain()))
    run = new_run()
    earlier = om.state(run, "model.head.bias")
    train(run, 1)
    with refused(om.CheckpointError, "model.head.bias: it was donated"):
        om.save(path, earlier)
    assert not path.exists()


def test_a_missing_file_can_be_told_from_a_bad_one(path):
    with pytest.raises(FileNotFoundError, match=path.name) as caught:
        om.load(path, Gain())
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), om.CheckpointError)
    with pytest.raises(om.CheckpointError) as caught:
        om.load(path.parent, Gain())
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_file_from_elsewhere_loads_by_path(path):
    safetensors.numpy.save_file({"left.w": np.array(4, np.float32)}, path, {"format": "pt"})
    assert om.load(path, Pair(Gain())).left.w == 4


def test_convert_renames_transposes_casts_adds_and_drops(path):
    weight = np.arange(6, dtype=np.float16).reshape(3, 2)
    safetensors.numpy.save_file({"fc.weight": weight, "mask": np.ones(2)}, path)

    def convert(entries):
        transposed = entries["fc.weight"].T.astype(np.float32)
        return {"left.weight": transposed, "left.bias": jnp.ones(3), "right.key": key(5)}

    model = om.filter_eval_shape(lambda: Pair(nn.Linear(2, 3, key=key()), om.Rng(key())))
    om.load(path, model, convert=convert)
    np.testing.assert_array_equal(model.left(f32([1, 0])), [1, 3, 5])
    assert model.right.key == key(5)


@pytest.mark.parametrize("make", [np.zeros, jnp.zeros])
def test_what_convert_gives_is_copied(path, make):
    om.save(path, Gain())
    given = make(4096, np.float32)
    model = om.load(path, Pair(given, given), convert=lambda _: {"left": given, "right": given})
    addresses = [np.asarray(x).ctypes.data for x in (given, model.left, model.right)]
    assert len(set(addresses)) == 3


@pytest.mark.parametrize(
    ("convert", "error", "phrase"),
    [
        (lambda entries: None, TypeError, "returned None"),
        (lambda entries: {"w": [1.0]}, TypeError, "gave w a list"),
        (lambda entries: {"v": entries["w"]}, om.CheckpointError, "v: unexpected"),
        (lambda entries: entries["absent"], KeyError, "absent"),
        ({"w": "v"}, TypeError, "must be a function"),
    ],
)
def test_a_bad_convert_changes_nothing(path, convert, error, phrase):
    om.save(path, Gain(1))
    model = Gain()
    with refused(error, phrase, keeps=model):
        om.load(path, model, convert=convert)


RULES = {"*.weight": P("x"), ...: P()}
SPECS = {"body.weight": P("x"), "head.weight": P("x")}


@both_axis_types
@pytest.mark.parametrize("prepare", [lambda model: model, abstract], ids=["built", "abstract"])
def test_load_keeps_the_targets_sharding(path, axis_type, prepare):
    om.save(path, om.shard(Classifier(), make_mesh(axis_type, y=2), {"body.*": P("y"), ...: P()}))
    mesh = make_mesh(axis_type, x=8)
    target = om.load(path, om.shard(prepare(Classifier(seed=1)), mesh, RULES))
    assert_all_placed(target, mesh, SPECS)
    assert contents(target) == contents(Classifier())


def test_an_abstract_copy_of_an_explicitly_sharded_model(path):
    om.save(path, Classifier())
    mesh = make_mesh(AxisType.Explicit, x=8)
    target = abstract(om.shard(Classifier(seed=1), mesh, RULES))
    with refused(om.CheckpointError, "body.weight", "jax.set_mesh", keeps=target):
        om.load(path, target)
    with jax.set_mesh(mesh):
        assert_all_placed(om.load(path, target), mesh, SPECS)


def test_load_keeps_the_targets_device_or_its_freedom(path):
    om.save(path, Pair(f32(1), f32(2)))
    device = jax.devices()[3]
    target = om.load(path, Pair(jax.device_put(f32(0), device), f32(0)))
    assert target.left.devices() == {device}
    assert not target.right.committed


@pytest.mark.parametrize("convert", [None, lambda entries: jax.device_put(dict(entries))])
def test_an_uncommitted_array_stays_on_its_device(path, convert):
    om.save(path, Pair(f32(1), key(1)))
    with jax.default_device(device := jax.devices()[1]):
        target = Pair(f32(0), key(0))
    om.load(path, target, convert=convert)
    assert contents(target) == contents(Pair(f32(1), key(1)))
    for array in (target.left, target.right):
        assert (array.devices(), array.committed) == ({device}, False)


def test_loaded_replicas_can_be_donated(path):
    om.save(path, Box(np.zeros(4096, np.float32)))
    mesh = make_mesh(AxisType.Auto, x=8)
    model = om.load(path, om.shard(Box(np.ones(4096, np.float32)), mesh, {...: P()}))

    @om.filter_jit(donate=True)
    def bump(model):
        model.value += 1

    bump(model)
    assert_placed(model.value, mesh, P())
    assert all(np.all(shard.data == 1) for shard in model.value.addressable_shards)
