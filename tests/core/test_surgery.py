"""om.modules and om.replace."""

import equinox as eqx
import jax
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Pair, f32, refused, unchanged


def test_modules_gives_each_once_depth_first():
    gain, counter = Gain(), Counter()
    box = Box(gain)
    pair = Pair([box, counter], gain)
    box.value = [gain, pair]
    expected = [("", pair), ("left.0", box), ("left.0.value.0", gain), ("left.1", counter)]
    assert list(om.modules(pair)) == expected
    assert list(om.modules(pair, Gain)) == expected[2:]
    assert list(om.modules({"a": counter})) == [("a", counter)]


def test_replace_swaps_in_place_once_and_keeps_ties():
    gain, seen = Gain(), []
    pair = Pair({"a": (gain,)}, eqx.nn.Lambda(gain))
    om.replace(pair, Gain, lambda old: seen.append(old) or Counter(old.w + 1))
    assert seen == [gain]
    assert pair.left["a"][0] is pair.right.fn
    assert (type(pair.right.fn), pair.right.fn.w) == (Counter, 3)


def test_replace_neither_swaps_the_root_nor_enters_replacements():
    inner = Box(1)
    root = Box(inner)
    om.replace(root, Box, Box)
    assert root.value.value is inner
    assert inner.value == 1


def test_replace_edits_a_list_of_modules():
    models = [Gain(), Box(Gain())]
    om.replace(models, Gain, lambda _: Counter())
    assert [type(models[0]), type(models[1].value)] == [Counter, Counter]


def test_replace_can_put_a_function_in_a_modules_place():
    box = Box([Gain()])
    om.replace(box, Gain, lambda _: abs)
    assert box.value == [abs]


def test_replace_under_jit_comes_back():
    gain = Gain()
    pair = Pair(gain, gain)
    om.filter_jit(lambda: om.replace(pair, Gain, Box))()
    assert pair.left is pair.right
    assert pair.left.value is gain


def test_a_jitted_function_sees_a_replacement():
    box = Box(Gain(2))
    call = om.filter_jit(lambda: box.value(f32(3)))
    assert [call(), call()] == [6, 6]
    om.replace(box, Gain, lambda _: Gain(5))
    assert call() == 15


def test_a_replace_that_matches_nothing_raises():
    box = Box(Gain())
    with refused(om.ObjmodError, "Counter", "matches nothing", "Gain", keeps=box):
        om.replace(box, Counter, Box)


def test_a_replace_that_fails_midway_changes_nothing():
    pair = Pair(Gain(1), Gain(0))
    with unchanged(pair), pytest.raises(ZeroDivisionError):
        om.replace(pair, Gain, lambda gain: Gain(1 / float(gain.w)))


def test_replace_takes_globs_and_their_combinations():
    def build():
        tied = om.Shared(2.0)
        return {"a": om.nn.Sequential(om.nn.Identity()), "b": [om.Shared(1.0), tied], "c": tied}

    for where, swapped in [
        ("a*", ["a"]),
        ("c", ["b.1"]),
        (("*.layers.0", "b.0"), ["a.layers.0", "b.0"]),
        (om.All(om.Shared, om.Not("c")), ["b.0"]),
    ]:
        model = build()
        om.replace(model, where, lambda _: om.nn.Dropout(0.0, key=jax.random.key(0)))
        assert [path for path, _ in om.modules(model, om.nn.Dropout)] == swapped
        assert model["b"][1] is model["c"]
    om.replace(model, where=om.Shared, fn=lambda _: None)
    assert model["c"] is None
    with pytest.raises(ValueError, match=r"'d' matches nothing.\nChoose among: a, a.layers.0"):
        om.replace(build(), "d", lambda module: module)
    with pytest.raises(TypeError, match="and then a function"):
        om.replace(build(), "a", "b")


def test_one_misspelt_glob_among_several_warns():
    pair = Pair(Gain(1), Gain(2))
    with pytest.warns(UserWarning, match="'rght' matches nothing"):
        om.replace(pair, ("left", "rght"), lambda _: Gain(3))
    assert (pair.left.w, pair.right.w) == (3, 2)
