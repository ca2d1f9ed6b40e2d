"""Loops whose first step makes state, each compared with the same Python loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from objmod.lifting.changes import may_reshape
from tests.counting import compilations, equations
from tests.models import (
    Box,
    Counter,
    Gain,
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    key,
    keys,
    refused,
    unchanged,
)

XS = np.float32([0.5, -1.5, 2.0])


class Grower(om.Module):
    """Makes a random weight, and a scale from its first input."""

    rng: om.Rng
    params: dict
    scale: Any = om.buffer(default=None)
    calls: jax.Array = om.buffer(default=0)

    def __init__(self, key):
        self.rng, self.params = om.Rng(key), {}

    def __call__(self, h, x):
        if "w" not in self.params:
            self.params["w"] = jax.random.uniform(self.rng())
        if self.scale is None:
            self.scale = 1 / x
        self.calls += 1
        h = self.params["w"] * h + self.scale * x
        return h, h


def in_python(fn, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for index in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[index] = fn(carry, jnp.asarray(xs[index]))
    return carry, f32(ys)


def by_fori_loop(fn, carry, xs):
    padded = jnp.asarray(np.float32([9, 9, *xs]))
    return om.filter_fori_loop(2, 2 + len(xs), lambda i, h: fn(h, padded[i])[0], carry)


def stacked(modules):
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *modules)


@pytest.mark.parametrize("length", [0, 1, 3])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.full_run(but="True-3")
def test_a_scan_makes_state_on_its_first_step(length, reverse):
    ours, eager = Grower(key()), Grower(key())
    for _ in range(2):
        found = om.filter_scan(ours, f32(1), XS[:length], reverse=reverse)
        assert_same(found, in_python(eager, f32(1), XS[:length], reverse))
        assert_same(ours, eager)


@pytest.mark.parametrize("length", [0, 1, 3])
@pytest.mark.full_run(but="3")
def test_a_fori_loop_makes_state_on_its_first_step(length):
    ours, eager = Grower(key()), Grower(key())
    assert_close(by_fori_loop(ours, f32(1), XS[:length]), in_python(eager, f32(1), XS[:length])[0])
    assert_same(ours, eager)


def test_a_scan_of_no_steps_gives_empty_ys_of_the_right_types():
    box, rng = Box(f32(1)), om.Rng(key())

    def step(_, x):
        box.value = x[None]
        return None, (rng(), box.value)

    with unchanged([box, rng]):
        _, (drawn, ys) = om.filter_scan(step, None, XS[:0])
    assert (drawn.shape, drawn.dtype, ys.shape) == ((0,), key().dtype, (0, 1))


@pytest.mark.full_run
def test_setdefault_draws_on_each_step_and_keeps_the_first_draw():
    def run(scan):
        rng, store = om.Rng(key()), Box({})

        def step(h, x):
            return h * store.value.setdefault("w", jax.random.uniform(rng())) + x, h

        return scan(step, f32(1), XS), rng, store

    assert_same(run(om.filter_scan), run(in_python))


@pytest.mark.full_run
def test_a_replica_equals_the_model_built_alone_by_nested_python_loops():
    def build(key, scan):
        inner, outer = (Grower(each) for each in jax.random.split(key))

        def read_row(h, row):
            return outer(h, scan(inner, h, row, reverse=True)[0])

        return scan(read_row, f32(1), np.stack([XS, XS + 1])), inner, outer

    found = om.filter_jit(om.filter_vmap(lambda key: build(key, om.filter_scan)))(keys(2))
    assert_same(found, stacked([build(each, in_python) for each in keys(2)]))


def test_the_blocks_of_a_stack_make_their_state_on_first_use():
    class Block(Grower):
        def __call__(self, h):
            return super().__call__(h, h)[0]

    stack, h = nn.Stack(Block, 2, checkpoint=True, key=key()), f32(1)
    singles = [Block(each) for each in keys(2)]
    assert_close(stack(h), singles[1](singles[0](h)))
    assert_same(stack.blocks, stacked(singles))


@pytest.mark.full_run
def test_a_jitted_call_makes_state_once_and_the_gradient_sees_how():
    def loss(xs, model, scan):
        return scan(model, f32(1), xs)[0]

    ours, eager = Grower(key()), Grower(key())
    jitted = om.filter_jit(om.filter_value_and_grad(loss))
    by_hand = om.filter_value_and_grad(loss)

    def looped(fn, h, xs):
        for x in xs:
            h, _ = fn(h, x)
        return h, None

    for _ in range(2):
        assert_same(jitted(f32(XS), ours, om.filter_scan), by_hand(f32(XS), eager, looped))
        assert_same(ours, eager)


@pytest.mark.parametrize("loop", [om.filter_scan, by_fori_loop])
def test_the_body_is_traced_twice_to_make_state_and_is_one_plain_loop_afterwards(loop):
    model, traces = Grower(key()), []

    def run():
        return loop(lambda h, x: traces.append(None) or model(h, x), f32(1), XS)

    run()
    assert len(traces) == 2
    found = equations(om.filter_make_jaxpr(run)().jaxpr)
    assert len(traces) == 3
    assert [eqn.params["length"] for eqn in found if eqn.primitive.name == "scan"] == [3]
    assert "concatenate" not in [eqn.primitive.name for eqn in found]


@pytest.mark.leaks_by_itself  # under the leak checker, JAX 0.10 compiles every eager call anew
def test_a_second_model_makes_its_state_without_compiling():
    om.filter_scan(Grower(key()), f32(1), XS)
    model = Grower(key(1))
    with compilations() as found:
        om.filter_scan(model, f32(1), XS)
    assert found == []


CHANGES = {
    "static value": (1, lambda x: 2),
    "shape": (np.float32([1]), lambda x: x * f32([1, 2])),
    "dtype": (np.int32(1)[None], lambda x: x[None]),
    "length": ([], lambda x: [x]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("loop", [om.filter_scan, by_fori_loop])
@pytest.mark.full_run(but="by_fori_loop-length")
def test_the_first_step_may_change_any_structure(loop, change):
    before, after = CHANGES[change]
    box = Box(before)
    loop(lambda h, x: (setattr(box, "value", after(x)) or h, h), f32(1), XS)
    assert_same(box, Box(after(f32(XS[-1]))))


def test_a_carried_module_may_grow_a_child_that_the_steps_write_to_and_return():
    def step(box, x):
        box.value = box.value or Total()
        return box, (box.value(x), box.value)

    box = Box()
    final, (ys, child) = om.filter_scan(step, box, XS)
    assert final is box and child is box.value
    assert_same((ys, child.total), (f32(XS.cumsum()), f32(XS.sum())))


@pytest.mark.parametrize("loop", [om.filter_scan, by_fori_loop])
@pytest.mark.parametrize("grow", [lambda old: [*old, f32(1)], lambda old: [Gain()]])
def test_a_change_on_a_later_step_raises_and_undoes_the_first(loop, grow):
    pair = Pair(Counter(), [])

    def step(h, x):
        pair.right = grow(pair.right)
        return pair.left(h), h

    with refused(om.StructureError, "Pair.right", "after its first step", keeps=pair):
        loop(step, f32(1), XS)


def test_an_error_in_the_rest_of_the_loop_undoes_the_first_step():
    model = Grower(key())
    with unchanged(model), pytest.raises(ZeroDivisionError):
        om.filter_scan(lambda h, x: 1 / 0 if model.params else model(h, x), f32(1), XS)


UNKNOWN_STEPS = {
    "traced bounds": lambda m: om.filter_jit(om.filter_fori_loop)(
        0, np.int32(2), lambda _, h: m(h, h)[0], 1.0
    ),
    "filter_while_loop": lambda m: om.filter_while_loop(
        lambda h: h < 2, lambda h: m(h, h)[0], 1.0, max_steps=2
    ),
    "filter_cond": lambda m: om.filter_scan(
        lambda h, x: om.filter_cond(x > 0, m, m, h, x), 1.0, XS
    ),
}


@pytest.mark.parametrize("name", UNKNOWN_STEPS)
def test_a_step_that_may_not_run_cannot_make_state(name):
    model = Grower(key())
    with refused(om.StructureError, "Grower.params", name, keeps=model):
        UNKNOWN_STEPS[name](model)


def test_a_plain_transform_around_the_loop_cannot_keep_the_new_state():
    model = Grower(key())
    with refused(om.MutationError, "plain JAX transform", keeps=model):
        jax.jit(lambda: om.filter_scan(model, f32(1), XS))()


@pytest.mark.full_run
def test_the_first_step_must_give_the_same_y_as_the_others():
    model = Grower(key())

    def step(h, x):
        y = {"h": h if model.params else None}
        return model(h, x)[0], y

    with refused(om.StructureError, "y.h is None", "float32[] in another", keeps=model):
        om.filter_scan(step, f32(1), XS)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shared_grows", [False, True])
@pytest.mark.full_run
def test_layers_that_each_grow_alike_get_stacked_arrays(reverse, shared_grows):
    def step(h, layer, shared):
        if layer.right.value is None:  # a child that has no array until now
            layer.right.value = Gain(h)
        h, _ = layer.left(h, h + 1)
        return shared(layer.right.value(h), h) if shared_grows else (h, h)

    def build(key):
        return Pair(Grower(key), Box())

    layers, singles = om.filter_vmap(build)(keys(3)), [build(each) for each in keys(3)]
    ours, eager = Grower(key(5)), Grower(key(5))
    options = {"reverse": reverse, "axes": om.Axes({...: 0})}
    found = om.filter_scan(lambda h, m: step(h, m, ours), f32(1), layers, **options)
    expected = in_python(lambda h, i: step(h, singles[i], eager), f32(1), range(3), reverse)
    assert_same((found, layers, ours), (expected, stacked(singles), eager))


def test_only_the_first_layer_may_be_written_as_the_shared_state_is_made():
    layers, box = Total(f32([1, 2, 3])), Box()

    def step(_, layer):
        if box.value is None:
            box.value = layer(10.0)
        return None, layer.total

    _, ys = om.filter_scan(step, None, layers, reverse=True)
    assert (ys.tolist(), layers.total.tolist(), box.value) == ([1, 2, 13], [1, 2, 13], 13)


def test_layers_that_grow_unlike_raise():
    layers, box = Pair(f32([1, 2]), None), Box()

    def step(_, layer):
        if box.value is None:
            box.value = layer.right = layer.left
        return None, None

    with refused(om.StructureError, "Pair.right", "cannot be stacked", keeps=[layers, box]):
        om.filter_scan(step, None, layers)


@pytest.mark.parametrize("axes", [0, om.Axes({Box: None, ...: 0})], ids=["default", "filters"])
def test_a_module_without_arrays_is_not_taken_for_a_layer(axes):
    def step(_, layer):
        layer.right.value += 1
        return None, None

    count = Box(0)
    layers = om.filter_vmap(lambda w: Pair(w, count))(f32([1, 2]))
    with refused(om.StructureError, "Box.value", "by closure", "axes=", keeps=layers):
        om.filter_scan(step, None, layers, axes=axes)


class Remembers(Pair):
    def __call__(self, x):
        if self.right.value is None:
            self.right.value = x
        return self.left * x + self.right.value


def test_the_blocks_of_a_stack_fill_their_own_empty_modules_and_no_shared_one():
    stack, box = nn.Stack(lambda key: Remembers(f32(2), Box()), 2, key=key()), Box()
    assert stack(f32(1)) == 9 and stack.blocks.right.value.tolist() == [1, 3]
    built = nn.Stack(lambda key: Remembers(f32(2), box), 2, key=key())
    for stack in built, nn.Stack.of([Remembers(f32(2), box), Remembers(f32(2), box)]):
        with refused(om.StructureError, "Box.value", keeps=stack):
            stack(f32(1))


def test_a_layer_can_ask_whether_it_may_make_state():
    box, answers = Box(), []

    def ask(*_):
        answers.append((may_reshape(box), may_reshape(Box())))

    om.filter_fori_loop(0, 2, ask, None)
    assert {*answers} == {(True, True)}
    answers.clear()
    om.filter_while_loop(lambda _: False, lambda _: om.filter_fori_loop(0, 2, ask, None), None)
    om.filter_jit(lambda n: om.filter_fori_loop(0, n, ask, None))(jnp.array(2))
    om.filter_cond(True, ask, ask)
    assert answers == [(False, True)] * 4


def test_one_layer_cannot_be_kept():
    layers, box = Gain([1, 2]), Box()
    with refused(om.StructureError, "Box.value", "om.clone", keeps=[layers, box]):
        om.filter_scan(lambda _, m: (None, setattr(box, "value", box.value or m)), None, layers)


def test_layers_with_no_array_of_their_own_grow_from_one_shared_stream():
    def step(h, layer):
        return layer.right.setdefault("w", jax.random.uniform(layer.left())) * h, h

    layers, rng = Pair(om.Rng(key()), {}), om.Rng(key())
    om.filter_scan(step, f32(1), layers, 3, axes=om.Axes({om.Rng: None, ...: 0}))
    assert_same(layers, Pair(rng, {"w": jnp.stack([jax.random.uniform(rng()) for _ in range(3)])}))


def test_a_module_that_the_layers_share_grows_once():
    layers, eager = Pair(f32(XS), Grower(key())), Grower(key())
    axes = om.Axes({Grower: None, ...: 0})
    found = om.filter_scan(lambda h, layer: layer.right(h, layer.left), f32(1), layers, axes=axes)
    assert_same((found, layers.right), (in_python(eager, f32(1), XS), eager))


def test_a_layer_cannot_grow_an_array_that_is_not_stacked():
    layers, axes = Pair(f32(XS), None), om.Axes({"left": 0, ...: None})
    with refused(om.StructureError, "Pair.right", "module of its own", keeps=layers):
        om.filter_scan(lambda _, m: (None, setattr(m, "right", m.left)), None, layers, axes=axes)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_number_from_the_first_step_or_from_the_rest_is_stacked(reverse):
    class Previous(om.Module):
        value: jax.Array | None = None

    previous = Previous()

    def step(carry, x):
        y = (0.0, x, 1) if previous.value is None else (x - previous.value, 0.5, 2)
        previous.value = x
        return carry, y

    order = slice(None, None, -1 if reverse else 1)
    _, ys = om.filter_scan(step, None, jnp.array([1.0, 3.0, 7.0])[order], reverse=reverse)
    assert [y[order].tolist() for y in ys] == [[0, 2, 4], [1, 0.5, 0.5], [1, 2, 2]]
