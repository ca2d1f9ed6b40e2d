"""`StaleWarning`. Any other warning fails a test, so the quiet cases need no check for it."""

import gc
import inspect
import warnings
import weakref

import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from objmod.core.scopes import stale
from tests.models import Box, Counter, Gain, Pair, f32, key

ONE = f32(1)


def warnings_of(*writes):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for write in writes:
            write()
    assert {warning.category for warning in caught} <= {om.StaleWarning}
    return [str(warning.message) for warning in caught]


def bump(gain):
    gain.w += 1


PLAIN = {
    "jit": lambda step: jax.jit(step)(ONE, None),
    "scan": lambda step: jax.lax.scan(step, ONE, length=1),
    "checkpoint": lambda step: jax.checkpoint(step)(ONE, None),
    "cond": lambda step: jax.lax.cond(True, step, step, ONE, None),
}


class Stepper(Gain):
    def step(self, x, _):
        return self.w * x, None


@pytest.mark.parametrize("plain", PLAIN)
def test_it_warns_once_with_the_class_and_the_line_that_read(plain):
    model = Stepper(2)
    step = model.step
    assert PLAIN[plain](step)[0] == 2
    (message,) = warnings_of(lambda: bump(model), lambda: PLAIN[plain](step), lambda: bump(model))
    assert "Stepper.w" in message
    assert f"{__file__}:{inspect.getsourcelines(Stepper.step)[1] + 1}" in message
    assert model.w == 4


@pytest.mark.parametrize("plain", PLAIN)
def test_a_trace_that_jax_has_dropped_is_no_cause(plain):
    model = Stepper(2)
    for w in (2, 3):
        assert PLAIN[plain](lambda x, _: model.step(x, _))[0] == w
        bump(model)


WRITES = {
    "update": lambda model: om.update(model, {"left.w": ONE}),
    "jit": om.filter_jit(lambda model: bump(model.left)),
    "loop": lambda model: om.filter_fori_loop(0, 1, lambda *_: bump(model.left), None),
    "a new child": lambda model: setattr(model, "left", Gain()),
    "a static value": lambda model: setattr(model, "right", model.right + 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_each_way_to_write_warns(write):
    model = Pair(Gain(), 1)
    call = jax.jit(lambda: model.left(model.right))
    call()
    assert len(warnings_of(*[lambda: WRITES[write](model)] * 2)) == 1


READS = {
    "list": (lambda: [f32(2)], lambda box: box.value[0] + 1),
    "dict": (lambda: {"w": f32(2)}, lambda box: box.value["w"] + 1),
    "tuple": (lambda: (f32(2),), lambda box: box.value[0] + 1),
    "key": (key, lambda box: jax.random.key_data(box.value)),
    "pytree": (lambda: f32(2), lambda box: jax.tree.leaves(box)[0] + 1),
    "state": (lambda: [f32(2)], lambda box: om.state(box)["value.0"] + 1),
    "our jit": (lambda: f32(2), om.filter_jit(lambda box: box.value + 1)),
    "our checkpoint": (lambda: [f32(2)], om.filter_checkpoint(lambda box: box.value[0] + 1)),
    "grad": (lambda: f32(2), lambda box: jax.grad(lambda x: x * box.value)(ONE)),
}


@pytest.mark.parametrize("case", READS)
def test_each_way_to_read_is_watched_for_as_long_as_the_trace_lives(case):
    make, look = READS[case]
    box = Box(make())
    assert (jax.jit(lambda: look(box))() == look(box)).all()
    box.value = make()
    call = jax.jit(lambda: look(box))
    call()
    assert len(warnings_of(lambda: setattr(box, "value", make()))) == 1


def test_the_line_is_the_users_and_all_the_layers_make_one_warning():
    model = nn.MLP(1, 1, 1, 1, key=key())
    call, line = jax.jit(lambda x: model(x)), inspect.currentframe().f_lineno
    call.trace(jnp.ones(1))
    (message,) = warnings_of(lambda: om.update(model, om.state(om.clone(model))))
    assert f"{__file__}:{line}" in message


def test_what_the_trace_does_not_hold_may_be_written():
    model = Pair(Counter(), Gain())
    by_closure = jax.jit(lambda x: model.left.w * x + model.right.w.size)
    by_argument = jax.jit(lambda model: model.right(1.0))
    by_closure(ONE), by_argument(model), jax.grad(model.right.__call__)(ONE)
    model.left(ONE)
    model.left.w = model.left.w
    bump(model.right)
    assert by_argument(model) == 3


def test_nor_is_a_trace_that_was_refused():
    counter = Counter()
    with pytest.raises(om.MutationError) as kept:
        jax.jit(counter.__call__)(ONE)
    counter(ONE)
    assert (counter.calls, kept.type) == (1, om.MutationError)


def test_a_program_holds_each_array_once_and_a_list_is_still_the_modules_own():
    model = Pair(jnp.ones(2), [ONE])
    traced = jax.make_jaxpr(lambda: model.left * model.left)()
    assert (len(traced.consts), len(traced.eqns)) == (1, 1)
    jax.eval_shape(lambda: model.right.append("text"))
    assert model.right == [1, "text"]


def test_watching_keeps_nothing_alive():
    holder = [Gain()]
    call = jax.jit(lambda: holder[0](1.0))
    call()
    field, module = (id(holder[0]), "w"), weakref.ref(holder[0])
    assert field in stale.watched
    holder.clear()
    gc.collect()
    assert module() is None
    assert field not in stale.watched


@pytest.mark.parametrize("donate", [False, True])
def test_a_warm_step_warns_after_its_writes_are_made(donate):
    gain, step = Gain(0), om.filter_jit(bump, donate=donate)
    step(gain), step(gain), step(gain)
    call = jax.jit(lambda x: gain(x))
    call(ONE)
    with pytest.raises(om.StaleWarning):  # since warnings are errors here
        step(gain)
    step(gain)
    assert gain.w == 5
