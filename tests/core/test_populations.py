import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Pair,
    assert_close,
    assert_same,
    f32,
    key,
    keys,
    refused,
    unchanged,
)


def member(key, rate=0.5):
    """A model with a tie, a frozen part and an annotation, and its optimizer."""
    cell = Cell(jax.random.uniform(key, (2,)), key=key)
    model = om.annotate(Pair(cell, [cell.gain, om.freeze(Gain())]), {"left.gain.w": jax.P("x")})
    return {"model": model, "optimizer": om.Optimizer(model, optax.sgd(rate, momentum=0.5))}


def cells():
    return [Cell(seed, key=key(seed)) for seed in range(3)]


def test_a_stack_is_what_a_map_builds_and_gives_its_members_back():
    members = [*map(member, keys(3))]
    population = om.stack(members)
    assert_same(population, om.filter_vmap(member)(keys(3)))
    assert_same(om.take(population, 1), members[1])
    om.put(population, 0, dict(reversed(members[2].items())))
    assert_same(population, om.stack([members[2], members[1], dict(reversed(members[2].items()))]))


@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit])
@pytest.mark.parametrize("index", [-1, [2, 0, -1], [[1], [0]]], ids=str)
@pytest.mark.full_run(but=("-1", "[2, 0, -1]"))
def test_take_indexes_as_numpy_does(index, transform):
    def chosen(index):
        return om.stack(map(chosen, index)) if isinstance(index, list) else cells()[index]

    assert_same(transform(om.take)(om.stack(cells()), jnp.array(index)), chosen(index))


def test_what_is_taken_is_a_copy():
    population = om.stack(cells())
    with unchanged(population):
        om.filter_jit(om.take(population, 0), donate=True)(f32(1))
    assert_same(om.take(population, slice(1, None)), om.stack(cells()[1:]))


@pytest.mark.parametrize("transform", [lambda fn: fn, om.filter_jit])
def test_put_writes_several_members_and_the_last_of_a_repeated_index(transform):
    (a, b, c), population = cells(), om.stack(cells())
    transform(om.put)(population, jnp.array([0, 2, -3]), om.stack([a, a, b]))
    assert_same(population, om.stack([b, b, a]))
    transform(om.put)(population, jnp.array([0, 1]), c)
    assert_same(population, om.stack([c, c, a]))


def test_put_takes_a_filter_or_a_state():
    expected, population = cells(), om.stack(cells())
    om.put(population, 0, expected[2], filter=om.Param)
    om.put(population, 1, {"calls": 7})
    expected[0].gain.w, expected[1].calls = f32(2), 7
    assert_same(population, om.stack(expected))
    with refused(ValueError, "'gian.*' matches nothing", keeps=population):
        om.put(population, 0, expected[2], filter="gian.*")


@pytest.mark.parametrize("index", [3, -4, [0, 3], jnp.array(3), 2**70], ids=str)
def test_a_concrete_index_out_of_range_raises(index):
    population = om.stack(cells())
    with refused(IndexError, "3 members"):
        om.take(population, index)
    with refused(om.ObjmodError, "3 members", keeps=population):
        om.put(population, index, cells()[0])


@pytest.mark.parametrize("index", [np.int32(3), np.int32(-4), np.uint32(2**32 - 1)], ids=str)
def test_a_traced_index_out_of_range_reaches_no_member(index):
    population = om.stack(cells())
    taken = om.filter_jit(om.take)(population, index)
    assert jnp.isnan(taken.gain.w) and taken.calls != 0
    assert not (taken.rng.key == population.rng.key).any()
    om.filter_jit(om.put)(population, index, taken)
    assert_same(population, om.stack(cells()))


@pytest.mark.parametrize(
    "index", [True, 1.0, np.array([True, False, True]), None, "0", (0, 1)], ids=str
)
def test_an_index_is_made_of_integers(index):
    with refused(TypeError, "an integer"):
        om.take(om.stack(cells()), index)


def test_take_is_differentiable_and_works_on_abstract_models():
    population = om.stack(cells())
    grads = om.filter_grad(lambda all: om.take(all, [1, 1]).gain.w.sum())(population)
    assert_close(grads.gain.w, [0, 2, 0])
    abstract = om.stack([om.filter_eval_shape(cells)[0]] * 2)
    assert (abstract.rng.key.shape, om.take(abstract, 1).rng.key.shape) == ((2,), ())


@pytest.mark.parametrize(
    ("one", "other", "phrase"),
    [
        (lambda: Box(Gain()), lambda: Box(Counter()), "value is Gain"),
        (lambda: Box([f32(1), 2]), lambda: Box([f32(1), 3]), "value.1 is 2"),
        (lambda: Box([f32(1)]), lambda: Box((f32(1),)), "value is of one type"),
        (lambda: Box(Gain()), lambda: om.freeze(Box(Gain())), "value.w is not frozen"),
        (lambda: Box(Gain()), lambda: Box(Gain([1, 2])), "value.w"),
        (lambda: Box(f32(1)), lambda: Box(jnp.array(1)), "int32"),
        (lambda: Pair(*[Gain()] * 2), lambda: Pair(Gain(), Gain()), "right is Gain"),
        (lambda: Box(nn.BatchNorm(1)), lambda: Box(nn.BatchNorm(1)).eval(), "value.training"),
        (lambda: member(key()), lambda: member(key(), rate=0.1), "optimizer._groups"),
    ],
)
def test_unlike_models_are_refused_with_the_path(one, other, phrase):
    with refused(om.StructureError, phrase, "model 2"):
        om.stack([one(), one(), other()])
    population = om.stack([one(), one()])
    with refused(om.StructureError, phrase, keeps=population):
        om.put(population, 0, other())


def test_a_tie_between_models_is_refused_unless_it_is_frozen():
    shared = Gain()
    models = [Pair(Gain(), shared), Pair(Gain(), shared)]
    with refused(ValueError, "0 and 1 share right.w"):
        om.stack(models)
    assert om.stack([models[0]] * 2).right.w.shape == (2,)
    om.freeze(shared)
    assert om.stack(models).right.w.shape == (2,)


def test_what_is_not_a_population_is_refused():
    with refused(ValueError, "calls is int32[]"):
        om.take(Box({"calls": jnp.array(1)}), 0)
    with refused(ValueError, "2 (left.w), 3 (right.w)"):
        om.take(Pair(Gain([1, 2]), Gain([1, 2, 3])), 0)
    with refused(ValueError, "1: not inside a module"):
        om.put((Gain([1, 2]), f32([1, 2])), 0, (Gain(), f32(1)))
    with refused(ValueError, "no models"):
        om.stack([])
    with refused(TypeError, "a list of models"):
        om.stack(Gain())


def test_blend_moves_the_floating_arrays_alone():
    target, online = om.freeze(Cell(1, key=key())), Cell(5, key=key(1))
    online.last, online.calls = 8.0, 3
    expected = om.clone(target)
    expected.gain.w, expected.last = f32(2), 2.0
    with unchanged(online):
        om.blend(target, online, 0.25)
    assert_same(target, expected)
    om.blend(target, online, 1, om.Buffer)
    assert (target.gain.w, target.last) == (2, 8)


def test_blend_is_exact_at_its_ends_and_keeps_infinities_and_dtypes():
    target, online = Box(f32([1e8, -np.inf, 0.3])), Box(f32([0.1, -np.inf, 0.3]))
    for rate, expected in (0.0, om.clone(target)), (1.0, online):
        om.blend(target, online, rate)
        assert target.value.tolist() == expected.value.tolist()
    half = Box(jnp.zeros(3, jnp.bfloat16))
    om.blend(half, Box(f32([2, 4, 6])), f32(0.5))
    assert half.value.dtype == jnp.bfloat16 and half.value.tolist() == [1, 2, 3]
    with refused(ValueError, "value, which is bfloat16", keeps=half):
        om.blend(half, online, 0.005)


def test_blend_refuses_what_does_not_fit():
    target = Gain([1, 2])
    with refused(TypeError, "om.filter_vmap", keeps=target):
        om.blend(target, Gain([3, 4]), f32([0.1, 0.2]))
    with refused(ValueError, "om.blend", "w: has shape (2,)", keeps=target):
        om.blend(target, Gain(), 0.5)


def test_target_networks_in_a_scan():
    def step(agent, i, cond):
        agent.left.w += 1
        om.blend(agent.right[0], agent.left, 0.25)
        cond(i % 2 == 1, lambda: om.update(agent.right[1], agent.left), lambda: None)

    eager, scanned = (Pair(Gain(), [Gain(0), Gain(0)]) for _ in range(2))
    for i in range(3):
        step(eager, i, lambda pred, yes, no: yes() if pred else no())
    om.filter_fori_loop(0, 3, lambda i, _: step(scanned, i, om.filter_cond), None)
    assert_same(scanned, eager)
    assert (scanned.right[0].w, scanned.right[1].w) == (2.421875, 4)


@pytest.mark.parametrize(
    "run",
    [
        lambda copy: om.filter_scan(lambda *_: (copy(), None), None, length=3),
        lambda copy: om.filter_while_loop(lambda _: False, lambda _: copy(), None),
        lambda copy: om.filter_cond(True, copy, lambda: None),
    ],
    ids=["scan", "while", "cond"],
)
def test_replacing_a_target_names_update_and_blend(run):
    agent = Pair(Gain(), Gain())
    with refused(om.StructureError, "Pair.right", "om.update(", "om.blend(", keeps=agent):
        run(lambda: setattr(agent, "right", om.clone(agent.left)))


def test_choosing_a_target_in_a_branch_names_update_and_blend():
    online, target = Gain(), Gain()
    with refused(om.StructureError, "om.update(", "om.blend("):
        om.filter_cond(True, lambda: om.clone(online), lambda: target)
