"""An optimizer's moments stay with their arrays when the model is rearranged."""

import copy
import gc
import pickle
import weakref

import cloudpickle
import optax
import pytest

import objmod as om
from objmod.core.graphs.graph import survey
from objmod.training.following import is_passed_over
from tests.models import Box, Counter, Gain, Pair, f32, refused


def step(model, optimizer, scale):
    """The gradient of each array is `scale` times the array."""
    optimizer.update(model, {p: scale * x for p, x in om.state(model, om.Param).items()})


JITTED = om.filter_jit(step)
CALLS = pytest.mark.parametrize("call", [step, JITTED], ids=["eager", "jit"])
# The arrays go from 1 and 2 to 4 and 8 in two steps, and to 8 and 16 by the momentum of a third.
MOMENTUM = optax.chain(optax.trace(2.0))
EDITS = {
    "insert": (lambda items, new: items.insert(0, new), [5, 8, 16]),
    "append": (lambda items, new: items.append(new), [8, 16, 5]),
    "pop": (lambda items, new: items.pop(0), [16]),
    "reverse": (lambda items, new: items.reverse(), [16, 8]),
    "slide": (lambda items, new: (items.pop(0), items.append(new)), [16, 5]),
}


def trained(item, call, tx=MOMENTUM):
    model = Box([item(1), item(2)])
    optimizer = om.Optimizer(model, tx)
    call(model, optimizer, f32(1))
    call(model, optimizer, f32(0))
    return model, optimizer


def values(model):
    return [array.item() for array in om.state(model).values()]


@CALLS
@pytest.mark.parametrize("item", [Gain, f32], ids=["modules", "arrays"])
@pytest.mark.parametrize(("edit", "expected"), EDITS.values(), ids=EDITS)
def test_a_step_raises_until_add_has_moved_the_moments(edit, expected, item, call):
    model, optimizer = trained(item, call)
    edit(model.value, item(5))
    with refused(om.ObjmodError, "optimizer.add", keeps=[model, optimizer]):
        call(model, optimizer, f32(0))
    optimizer.add(model, om.Param)
    call(model, optimizer, f32(0))
    assert values(model) == expected


def test_a_warm_step_notices_arrays_that_were_reordered():
    model, optimizer = trained(f32, JITTED)
    JITTED(model, optimizer, f32(0))
    model.value.reverse()
    with refused(om.ObjmodError, "changed places"):
        JITTED(model, optimizer, f32(0))


def test_arrays_that_are_swapped_by_two_assignments_never_trade_moments():
    model, optimizer = trained(f32, step)
    model.value[0], model.value[1] = model.value[1], model.value[0]
    optimizer.add(model, om.Param)
    step(model, optimizer, 0)
    first, second = values(model)
    assert first in (8, 16) and second in (4, 8)  # each has its own momentum, or starts afresh


@CALLS
def test_fields_that_are_swapped_and_swapped_back_need_nothing(call):
    model = Pair(Gain(1), Gain(2))
    optimizer = om.Optimizer(model, MOMENTUM)
    call(model, optimizer, f32(1))
    model.left, model.right = model.right, model.left
    with refused(om.ObjmodError, "changed places", "left.w"):
        call(model, optimizer, f32(0))
    model.left, model.right = model.right, model.left
    call(model, optimizer, f32(0))
    assert values(model) == [4, 8]


def test_a_copy_knows_of_a_move():
    model, optimizer = trained(Gain, JITTED)
    model.value.reverse()
    model, optimizer = om.clone((model, optimizer))
    with refused(om.ObjmodError, "changed places"):
        JITTED(model, optimizer, f32(0))
    optimizer.add(model, om.Param)
    JITTED(model, optimizer, f32(0))
    assert values(model) == [16, 8]


def test_a_copy_follows_the_model_that_was_copied_with_it():
    model, optimizer = om.clone(trained(Gain, JITTED))
    model.value.insert(0, Gain(5))
    optimizer.add(model, om.Param)
    JITTED(model, optimizer, f32(0))
    assert values(model) == [5, 8, 16]


def unpickled(obj):
    return pickle.loads(cloudpickle.dumps(obj))


COPIES = {
    "pickled together": unpickled,
    "pickled apart": lambda pair: [*map(unpickled, pair)],
    "deep copy": copy.deepcopy,
    "cloned apart": lambda pair: [*map(om.clone, pair)],
    "only the optimizer": lambda pair: (pair[0], om.clone(pair[1])),
    "only the model": lambda pair: (om.clone(pair[0]), pair[1]),
}


@CALLS
@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_sees_a_move_before_its_first_step(copied, call):
    model, optimizer = copied(trained(Gain, call))
    model.value.reverse()
    with refused(om.ObjmodError, "changed places"):
        call(model, optimizer, f32(0))
    optimizer.add(model, om.Param)
    call(model, optimizer, f32(0))
    assert values(model) == [16, 8]


@pytest.mark.parametrize("call", [JITTED, om.filter_jit(lambda *args: JITTED(*args))])
def test_a_cached_step_notices_a_plain_list_that_was_reordered(call):
    for _ in range(2):  # the second time, nothing is traced before the move
        models = [Gain(1), Gain(2)]
        optimizer = om.Optimizer(models, MOMENTUM)
        JITTED(models, optimizer, f32(1))
        call(models, optimizer, f32(0))
        models.reverse()
        with refused(om.ObjmodError, "changed places", keeps=[models, optimizer]):
            call(models, optimizer, f32(0))
        optimizer.add(models, om.Param)
        call(models, optimizer, f32(0))
        assert values(models) == [16, 8]


def test_a_cached_step_notices_models_under_swapped_keys():
    first, second = Gain(1), Gain(2)
    optimizer = om.Optimizer({"a": first, "b": second}, MOMENTUM)
    JITTED({"a": first, "b": second}, optimizer, f32(1))
    JITTED({"b": second, "a": first}, optimizer, f32(1))
    with refused(om.ObjmodError, "changed places"):
        JITTED({"a": second, "b": first}, optimizer, f32(1))


def test_a_cached_step_notices_what_a_population_sat_out():
    call = om.filter_jit(om.filter_vmap(step, (0, 0, None)))
    for _ in range(2):
        models = om.stack([Pair(Gain(1), Gain(2))] * 2)
        optimizers = om.filter_vmap(lambda model: om.Optimizer(model, optax.adam(0.1)))(models)
        call(models, optimizers, f32(1))
        call(om.freeze(models, "left"), optimizers, f32(1))
        with refused(om.ObjmodError, "counted steps"):
            call(om.unfreeze(models), optimizers, f32(1))


def test_a_clone_of_a_layer_is_not_taken_for_a_move():
    model, _ = trained(Gain, step)
    model.value[1] = om.clone(model.value[0])
    model, optimizer = unpickled((model, om.Optimizer(model, MOMENTUM)))
    model.value[0] = Gain(1)
    step(model, optimizer, 1)
    assert values(model) == [2, 8]


def test_a_checkpoint_keeps_a_move_that_add_has_yet_to_follow(tmp_path):
    model, optimizer = trained(Gain, step)
    model.value.reverse()
    om.save(tmp_path / "run", (model, optimizer))
    model, optimizer = om.load(tmp_path / "run", trained(Gain, step))
    with refused(om.ObjmodError, "changed places"):
        step(model, optimizer, 0)
    optimizer.add(model, om.Param)
    step(model, optimizer, 0)
    assert values(model) == [16, 8]


def test_going_back_to_a_checkpoint_takes_back_a_move(tmp_path):
    model, optimizer = trained(Gain, step)
    om.save(tmp_path / "run", (model, optimizer))
    model.value.reverse()
    om.load(tmp_path / "run", (model, optimizer))
    step(model, optimizer, 0)
    assert values(model) == [8, 16]


@pytest.mark.parametrize(("source", "expected"), [(0, 8), (1, 16)])
def test_moments_follow_an_array_into_a_tie(source, expected):
    model, optimizer = trained(Gain, JITTED)
    first, second = model.value
    first.w = second.w = om.Shared(model.value[source].w)
    optimizer.add(model, om.Param)
    step(model, optimizer, 0)
    assert om.state(model) == {"value.0.w.value": expected}


def test_a_layer_of_another_shape_starts_afresh():
    model = Pair(Gain([1]), Gain([2, 2]))
    optimizer = om.Optimizer(model, MOMENTUM)
    step(model, optimizer, 1)
    model.right = Gain([3, 3, 3])
    with refused(om.ObjmodError, "right.w", "optimizer.add", keeps=[model, optimizer]):
        step(model, optimizer, 0)
    optimizer.add(model, optimizer.wrt)
    step(model, optimizer, 0)
    assert (model.left.w, model.right.w.tolist()) == (4, [3, 3, 3])


def test_an_optimizer_without_moments_takes_any_order():
    model, optimizer = trained(Gain, JITTED, optax.scale(1.0))
    model.value.reverse()
    JITTED(model, optimizer, f32(1))
    assert values(model) == [8, 4]


def test_a_mask_cannot_follow():
    tx = optax.masked(MOMENTUM, {"value.0.w": True, "value.1.w": False})
    model, optimizer = trained(Gain, step, tx)
    model.value.reverse()
    with refused(om.ObjmodError, "masks", "new om.Optimizer", keeps=optimizer):
        optimizer.add(model, om.Param)


@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit], ids=["eager", "jit"])
def test_an_average_raises_for_layers_that_have_moved(transform):
    model = Box([Gain(1), Gain(2)])
    average = om.MovingAverage(model)
    update = transform(average.update)
    update(model), update(model)
    model.value.reverse()
    with refused(om.ObjmodError, "moved", "value.0.w", keeps=average):
        update(model)


def test_an_optimizer_keeps_no_model_alive():
    model, optimizer = trained(f32, step)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), optimizer.step) == (None, 2)


def test_only_entries_that_an_earlier_release_kept_are_passed_over():
    class Agent(om.Module):
        net: Counter
        target: Gain = om.buffer()
        discount: float = 0.9

    agent = Agent(Counter(), Gain(), f32(0.5))
    run = {
        "default": om.Optimizer(agent, MOMENTUM),
        "glob": om.Optimizer(agent, MOMENTUM, "*.*"),
        "not": om.Optimizer(Pair(Gain(), Gain()), MOMENTUM, om.Not("left")),
        "average": om.MovingAverage(agent),
    }
    for entries, expected in [
        ("default.state.0.trace", ["discount"]),
        ("glob.state.0.trace", ["net.calls", "target.w"]),
        ("not.state.0.trace", ["left.w"]),
        ("average.average", ["discount"]),
    ]:
        paths = [*om.state(agent), "left.w", "typo"]
        assert [p for p in paths if is_passed_over(f"{entries}.{p}", survey(run))] == expected
