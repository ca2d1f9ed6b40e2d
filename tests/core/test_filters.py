import jax
import jax.numpy as jnp
import optax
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
    "a list that holds it": ("left", [0, 1, 2]),
    "a module that holds it": ("*.value", [3, 4]),
    "all but a module": (om.Not("left.0"), [2, 3, 4]),
    "a star crosses dots": ("*.w", [0, 3]),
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


def test_a_glob_finds_a_tied_array_by_its_field():
    tie = om.Shared(1.0)
    assert list(om.state([Pair(tie, f32(2)), Pair(tie)], "*.left")) == ["0.left.value"]


USES = {
    "state": om.state,
    "freeze": om.freeze,
    "unfreeze": om.unfreeze,
    "cast": lambda model, filter: om.cast(model, jnp.float16, filter),
    "grad": lambda model, wrt: om.filter_grad(lambda m: m.left.w, wrt=wrt)(model),
    "Optimizer": lambda model, wrt: om.Optimizer(model, optax.sgd(1.0), wrt),
    "add": lambda model, wrt: om.Optimizer(model, optax.sgd(1.0), "right").add(model, wrt),
    "mask": om.mask,
    "MovingAverage": lambda model, wrt: om.MovingAverage(model, wrt=wrt),
    "annotate": lambda model, filter: om.annotate(model, {filter: jax.P()}),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    "filter", [("left", "LEFT"), om.Not("LEFT"), ("left", om.All("LEFT"))], ids=str
)
def test_a_glob_that_matches_nothing_warns_once(use, filter):
    with pytest.warns(UserWarning, match="'LEFT' matches nothing") as caught:
        use(Pair(Gain(), Gain()), filter)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_glob_matches_whole_names():
    with pytest.warns(UserWarning, match="'lef' matches nothing"):
        assert om.state(Pair(Gain()), "lef") == {}


def test_a_glob_need_match_only_one_differentiated_argument():
    loss = om.filter_grad(lambda pair, gain: pair.left.w * gain.w, (0, 1), wrt="left")
    first, second = loss(Pair(Gain(2)), Gain(3))
    assert (first.left.w, second.w) == (3, None)


class Agent(om.Module):
    online: Pair
    target: Gain = om.buffer()


PARAMETER, FROZEN, TARGET = "online.left.w", "online.right.w", "target.w"
WRT = {
    "glob": ("*", [PARAMETER]),
    "class": (Gain, [PARAMETER]),
    "function": (lambda path, array: True, [PARAMETER]),
    "a kind left out": (om.Not(om.Buffer), [PARAMETER]),
    "a kind": (om.Buffer, [TARGET]),
    "every kind": (om.Kind, [PARAMETER, FROZEN, TARGET]),
    "a kind and a glob": (om.All(om.Frozen, "online"), [FROZEN]),
    "a kind in another branch": ((om.All(om.Buffer, "online"), "*.w"), [PARAMETER]),
}


@pytest.mark.parametrize(("wrt", "expected"), WRT.values(), ids=WRT)
def test_wrt_takes_other_kinds_only_where_they_are_named(wrt, expected):
    agent = om.freeze(Agent(Pair(Noisy(1), Counter(2)), Gain(3)), FROZEN)
    assert list(om.state(om.filter_grad(lambda a: a.target.w, wrt=wrt)(agent))) == expected
    assert list(om.mask(agent, ..., wrt=wrt)) == expected
    optimizer = om.Optimizer(agent, optax.trace(0.5), wrt)
    assert list(optimizer.state) == sorted(f"trace.{path}" for path in expected)


def test_an_optimizer_of_everything_trains_no_buffer():
    agent = Agent(Pair(f32(1)), Gain(3))
    gradient = om.filter_grad(lambda a: a.online.left * a.target.w, wrt=...)(agent)
    om.Optimizer(agent, optax.sgd(1.0), ...).update(agent, gradient)
    assert (agent.online.left, agent.target.w, gradient.target.w) == (-2, 3, 1)


def test_a_wrt_that_names_only_buffers_says_how_to_take_them():
    with refused(om.ObjmodError, "matches nothing", "om.All(om.Buffer"):
        om.Optimizer(Agent(Pair(f32(1)), Gain()), optax.sgd(1.0), "target")
