"""Freezing and annotations stay with their arrays when a list shifts or an array is tied."""

import gc
import weakref

import jax
import pytest

import objmod as om
from objmod.core.graphs.graph import survey
from objmod.sharding.annotations import annotations_of
from tests.models import Box, Pair, f32


def assign(make):
    return lambda box: setattr(box, "value", make(box.value))


def swap(box, first, second):
    box.value[first], box.value[second] = box.value[second], box.value[first]


def move_to_the_end(box):
    array = box.value.pop(1)
    box.value.append(array)


# Each edit to [1, 2, 3], of which 2 is marked, and the marked arrays afterwards.
EDITS = {
    "insert": (lambda box: box.value.insert(0, f32([9])), [2]),
    "append": (lambda box: box.value.append(f32([9])), [2]),
    "pop another": (lambda box: box.value.pop(0), [2]),
    "pop it": (lambda box: box.value.pop(1), []),
    "rotate": (lambda box: box.value.append(box.value.pop(0)), [2]),
    "swap": (lambda box: swap(box, 0, 1), [2]),
    "swap the other way": (lambda box: swap(box, 1, 0), [2]),
    "take it out and put it back": (move_to_the_end, [2]),
    "assign over it": (lambda box: box.value.__setitem__(1, f32([9])), [9]),
    "assign a longer list": (assign(lambda xs: [f32([9]), *xs]), [2]),
    "assign new arrays": (assign(lambda xs: [10 * x for x in xs]), [20]),
    "assign a dict": (assign(lambda xs: dict(zip("abc", xs, strict=True))), [2]),
}


def marked():
    box = om.freeze(Box([f32([1]), f32([2]), f32([3])]), "value.1")
    return om.annotate(box, {"value.1": jax.P("data")})


def frozen(obj):
    return [array.item() for array in om.state(obj, om.Frozen).values()]


@pytest.mark.parametrize("run", [lambda edit: edit, om.filter_jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("edit", "expected"), EDITS.values(), ids=EDITS)
def test_marks_follow_an_array_in_a_list(edit, expected, run):
    box = om.clone(marked())
    run(edit)(box)
    assert frozen(box) == frozen(jax.tree.map(abs, box)) == expected
    flat = survey(box)
    assert [flat.arrays[index].item() for index in annotations_of(flat)] == expected


def test_a_list_that_is_kept_aside_can_be_edited_again():
    box = marked()
    taps = box.value
    for count in 1, 2:
        taps.insert(0, f32([9]))
        assert list(om.state(box, om.Frozen)) == [f"value.{1 + count}"]


def test_a_warm_step_notices_a_list_that_was_reordered():
    box = marked()

    @om.filter_jit
    def double():
        om.update(box, {path: 2 * x for path, x in om.state(box, om.Param).items()})

    double(), double()
    box.value.append(box.value.pop(0))
    double()
    assert [array.item() for array in box.value] == [2, 24, 8]


def test_a_window_that_is_marked_throughout_slides_in_a_loop():
    box = om.freeze(Box([f32(1), f32(2)]))

    def slide(*_):
        box.value = [box.value[1], box.value[1] + 1]

    om.filter_fori_loop(0, 3, slide, None)
    assert frozen(box) == [4, 5]


def test_a_loan_keeps_no_module_alive():
    box = marked()
    box.value.append(Box(box))
    om.state(box)
    alive = weakref.ref(box)
    del box
    gc.collect()
    assert alive() is None


def test_a_frozen_array_stays_frozen_when_it_is_tied_and_untied():
    first, second = om.freeze(Box(f32(1))), Box(f32(2))
    second.value = first.value = om.Shared(first.value)
    assert frozen(first) == frozen(second) == [1]
    first.value = first.value.value
    assert frozen(first) == [1]
    first.value = second.value
    assert frozen(om.unfreeze(Pair(first, second))) == []
    first.value = f32(3)
    assert frozen(first) == []


def test_an_array_in_a_list_keeps_its_marks_when_it_is_tied():
    box = marked()
    box.value[1] = om.Shared(box.value[1])
    assert list(om.state(box, om.Frozen)) == ["value.1.value"]
    assert list(survey(box).by_path(annotations_of(survey(box)))) == ["value.1.value"]
