"""split, merge, state, update and clone."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, Pair, assert_same, f32, key, refused


def test_split_gives_one_plain_dict_for_each_filter_and_the_first_match_wins():
    cell = Cell(key=key())
    _, last, buffers, rest = om.split(cell, "last", om.Buffer, ...)
    assert [type(state) for state in (last, buffers, rest)] == [dict] * 3
    assert [[*last], [*buffers], [*rest]] == [["last"], ["calls"], ["gain.w", "rng.key"]]
    assert last["last"] is cell.last


def test_split_without_filters_takes_everything():
    _, state = om.split(Counter())
    assert state == {"w": 2, "calls": 0}


def test_a_glob_that_matches_nothing_warns():
    counters = Counter([1, 2])
    with pytest.warns(UserWarning, match="'wieght' matches nothing"):
        om.split(counters, "wieght", ...)
    with pytest.warns(UserWarning, match="'cals' matches nothing"):
        om.filter_vmap(lambda counter: counter.w, om.Axes({"cals": None, ...: 0}))(counters)
    om.filter_vmap(lambda *_: None, om.Axes({"calls": None, ...: 0}))(counters, Gain([1, 2]))


def test_split_raises_for_an_unmatched_array():
    with refused(om.ObjmodError, "left.calls", "Buffer", "`...`"):
        om.split(Pair(Counter()), om.Param)


def test_paths_are_dotted_depth_first_and_in_declaration_order():
    gain = Gain()
    pair = Pair({"z": [Box(gain), f32(1)], "a": f32(2)}, (gain, f32(3)))
    assert list(om.state(pair)) == ["left.z.0.value.w", "left.z.1", "left.a", "right.1"]


def test_any_pytree_of_modules_can_be_split():
    gain = Gain()
    obj = {"model": Box(gain), "more": [gain, f32(1), "text"]}
    graph, state = om.split(obj)
    assert list(state) == ["model.value.w", "more.1"]
    assert_same(om.merge(graph, state), obj)


@pytest.mark.parametrize(
    "value", [lambda x: {"a.b": x, "a": {"b": x}}, lambda x: {1: x, "1": x}], ids=["dot", "str"]
)
@pytest.mark.parametrize("use", [om.split, om.state])
def test_two_arrays_with_one_path_raise(value, use):
    with refused(om.ObjmodError, "value.", "Rename"):
        use(Box(value(f32(1))))


def test_merge_runs_no_init_and_takes_states_in_any_order():
    runs = []

    class Noting(Counter):
        def __post_init__(self):
            runs.append(None)

    original = Noting()
    graph, params, rest = om.split(original, om.Param, ...)
    new = om.merge(graph, rest, params)
    assert_same(new, original)
    new(1.0)
    assert (len(runs), original.calls, rest["calls"]) == (1, 0, 0)


def test_a_graph_is_a_snapshot_and_merges_are_independent():
    box = Box([1])
    graph, state = om.split(box)
    box.value.append(2)
    om.merge(graph, state).value.append(3)
    assert om.merge(graph, state).value == [1]


def test_merge_names_missing_and_unknown_paths():
    graph, params, _ = om.split(Counter(), om.Param, ...)
    with refused(om.ObjmodError, "calls", "missing", "bias"):
        om.merge(graph, params, {"bias": f32(1)})


def test_the_functional_recipe_works_under_plain_jax():
    cell = Cell(key=key())
    eager = om.clone(cell)
    graph, params, rest = om.split(cell, om.Param, ...)

    def loss(params, rest, graph):
        model = om.merge(graph, params, rest)
        return model(f32(3)), om.state(model, om.Not(om.Param))

    gradient, rest = jax.jit(jax.grad(loss, has_aux=True))(params, rest, graph)
    om.update(cell, rest)
    eager(f32(3))
    assert gradient == {"gain.w": 3}
    assert_same(cell, eager)


def test_a_graph_is_immutable_hashable_and_leafless():
    graph, _ = om.split(nn.MLP(1, 1, 1, 1, key=key(0)))
    assert isinstance(graph, om.GraphDef)
    assert {graph: 1}[om.split(nn.MLP(1, 1, 1, 1, key=key(1)))[0]] == 1
    assert jax.tree.leaves(graph) == []
    with pytest.raises(AttributeError):
        graph.key = None


def test_graphs_differ_by_class_and_by_sharing():
    gain = Gain()
    objects = [Pair(gain, gain), Pair(gain, Gain()), Pair(gain, Box(gain.w))]
    assert len({om.split(obj)[0] for obj in objects}) == 3


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_graph_can_be_copied_and_pickled(copied):
    gain = om.freeze(Gain())
    pair = Pair([gain, jnp.tanh, 1.5], gain)
    graph, state = om.split(pair)
    assert copied(graph) == graph
    assert_same(om.merge(copied(graph), state), pair)


def test_update_writes_in_place_through_any_path():
    gain = Gain()
    pair = Pair(gain, {"again": gain, "xs": (f32(1), f32(2))})
    om.update(pair, {"right.again.w": f32(5)}, {"right.xs.1": np.float32([7])[0, ...]})
    assert pair.left is pair.right["again"] is gain
    assert (gain.w, pair.right["xs"]) == (5, (1, 7))
    assert isinstance(pair.right["xs"][1], jax.Array)


def test_update_takes_a_numpy_scalar():
    gain = Gain()
    om.update(gain, {"w": np.float32(5)})
    assert isinstance(gain.w, jax.Array)
    assert gain.w == 5


def test_update_does_not_truncate_a_number():
    counter = Counter()
    with refused(om.ObjmodError, "calls", keeps=counter):
        om.update(counter, {"calls": 0.5})


def test_update_lists_every_problem_and_changes_nothing():
    pair = Pair(Counter(), Counter())
    given = {"left.w": f32(9), "left.b": f32(1), "right.w": f32([1, 2]), "right.c": f32(1)}
    with refused(om.ObjmodError, "left.b", "right.w", "right.c", "om.state", keeps=pair):
        om.update(pair, given)


def test_update_refuses_two_values_for_one_shared_array():
    gain = Gain()
    with refused(om.ObjmodError, "left.w", "right.w", keeps=gain):
        om.update(Pair(gain, gain), {"left.w": f32(1), "right.w": f32(5)})


def test_update_refuses_an_array_outside_any_module():
    obj = (Gain(), f32(1))
    with refused(om.ObjmodError, "1", "not inside a module", keeps=obj):
        om.update(obj, {"0.w": f32(5), "1": f32(5)})


def test_update_refuses_what_is_neither_a_state_nor_a_module():
    gain = Gain()
    with refused(TypeError, "om.state", keeps=gain):
        om.update(gain, [f32(5)])


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: (x, Gain()), lambda x: {"actor": x}])
def test_a_module_stands_for_its_state(hold):
    target, online = om.freeze(Counter(1)), Counter(5)
    online(1.0)
    om.update(hold(target), hold(online))
    assert_same(target, om.freeze(om.clone(online)))


def test_a_target_outlives_a_step_that_donates_its_source():
    target, online = Counter(1), Counter(5)
    om.update(target, online)
    om.filter_jit(online, donate=True)(1.0)
    assert (target.calls, online.calls) == (0, 1)


def test_a_module_must_have_every_path():
    target = Counter(1)
    with refused(ValueError, "calls: missing", keeps=target):
        om.update(target, Gain(5))


def test_a_state_is_a_snapshot():
    counter = Counter()
    state = om.state(counter)
    counter(1.0)
    state["w"] = f32(9)
    assert (state["calls"], counter.w) == (0, 2)


def test_a_clone_has_its_own_device_buffers():
    cell = Cell(key=key())
    new = om.clone(cell)
    for array in om.state(cell).values():
        array.delete()
    assert_same(new, Cell(key=key()))


def test_an_integer_that_would_wrap_round_is_not_stored():
    held, large = om.Shared(np.array([1])), np.array([2**32 + 2])
    for store in lambda: setattr(held, "value", large), lambda: om.update(held, {"value": large}):
        with pytest.raises(om.StructureError, match="4294967298"):
            store()
    assert held.value == 1
