import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Noisy, Pair, f32, refused

EVERYTHING = ["left.0.w", "left.0.calls", "left.1", "right.value.w", "right.value.rng.key"]
CASES = {
    "kind": (om.Param, [0, 2, 3]),
    "class": (Counter, [0, 1]),
    "base class": (Gain, [0, 1, 3, 4]),
    "class of the root": (Pair, [0, 1, 2, 3, 4]),
    "class of a second parent": (Box, [3, 4]),
    "exact path": ("left.1", [2]),
    "a glob matches whole paths": ("left", []),
    "a star crosses dots": ("*.w", [0, 3]),
    "case matters": ("LEFT.*", []),
    "other wildcards": ("left.[01].?", [0]),
    "function": (lambda path, array: path.startswith("left") and array.ndim == 1, [2]),
    "everything": (..., [0, 1, 2, 3, 4]),
    "tuple": ((om.RngState, "*.calls"), [1, 4]),
    "empty tuple": ((), []),
    "All": (om.All(om.Param, "left.*"), [0, 2]),
    "Not": (om.Not(om.Param), [1, 4]),
    "nested": (om.All(om.Not((om.Buffer, om.Rng)), Gain), [0, 3]),
}


@pytest.mark.parametrize("name", CASES)
def test_filters_select(name):
    filter, expected = CASES[name]
    model = Pair([Counter(), f32([1])], Box(Noisy()))
    assert list(om.state(model, filter)) == [EVERYTHING[index] for index in expected]


@pytest.mark.parametrize("filter", ["right.*", Box, lambda path, _: path == "right.value.w"])
def test_a_shared_array_matches_by_any_path_and_stands_under_its_first(filter):
    gain = Gain()
    pair = Pair(gain, Box(gain))
    assert list(om.state(pair, filter)) == ["left.w"]
    assert om.state(pair, om.Not(filter)) == {}


@pytest.mark.parametrize("filter", [None, 3, [om.Param], int, Gain(), om.Not(None)], ids=str)
def test_what_is_not_a_filter_is_refused(filter):
    with refused(TypeError, "not a filter", "a kind", "a glob"):
        om.state(Gain(), filter)
