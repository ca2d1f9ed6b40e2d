"""A module's bound method: all that Python's own is, and a pytree of the module."""

import copy
import functools
import inspect
import pickle
import traceback
import warnings
import weakref
from types import MethodType
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from beartype import beartype
from beartype.roar import BeartypeCallHintParamViolation

import objmod as om
from objmod.core.trees.methods import hooked
from tests.models import Box, Counter, Gain, Noisy, Pair, f32, refused


class Mixin:
    def mixed_in(self, x):
        return self.w * x


class Model(Mixin, Gain):
    def scaled(self, x: float, *, shift=0.0) -> float:
        """Scales."""
        return self.w * x + shift

    @om.filter_jit
    def jitted(self, x):
        return self.w * x

    @jax.jit
    def plainly_jitted(self, x):
        return self.w * x

    def of_the_base(self):
        return super().__call__


Model.added_later = lambda self, x: self.w * x
NAMES = ["scaled", "__call__", "mixed_in", "jitted", "plainly_jitted", "added_later"]


@pytest.mark.parametrize("name", [*NAMES, "super"])
def test_a_method_is_a_pytree_so_plain_jax_sees_current_weights(name):
    model = Model(2)
    method = model.of_the_base() if name == "super" else getattr(model, name)
    call = jax.jit(lambda fn, x: fn(x))
    assert call(method, 1.0) == 2
    model.w = f32(5)
    assert jax.tree.leaves(method) == [5]
    assert call(method, 1.0) == 5


def test_it_has_what_a_bound_method_has():
    model = Model()
    method, real = model.scaled, MethodType(Model.scaled, model)
    assert inspect.ismethod(method)
    assert inspect.isfunction(Model.scaled)
    assert (method.__self__, method.__func__) == (model, Model.scaled)
    assert inspect.signature(method) == inspect.signature(real)
    assert list(inspect.signature(model).parameters) == ["x"]
    for name in functools.WRAPPER_ASSIGNMENTS:
        assert getattr(method, name, None) == getattr(real, name, None)
    assert repr(method) == repr(real)
    assert inspect.getsource(method) == inspect.getsource(real)
    assert weakref.WeakMethod(method)()(1.0, shift=1.0) == 3
    assert model.jitted.lower is not None
    with pytest.raises(AttributeError):
        method.note = 1


def test_equality_and_the_hash_follow_the_modules_identity():
    model = Model()
    real = MethodType(Model.scaled, model)
    assert model.scaled == model.scaled == real == model.scaled
    assert {real: 1}[model.scaled] == 1
    assert model.scaled != Model().scaled
    assert model.scaled != model.mixed_in


@pytest.mark.parametrize("name", NAMES[:-1])
def test_pickles_and_copies(name):
    model = Model(3)
    for copied in (lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy):
        method, new = copied((getattr(model, name), model))
        assert method == getattr(new, name) != getattr(model, name)
        assert jax.tree.leaves(copied(Box(method)).value) == [3]
    assert copy.copy(getattr(model, name)) == getattr(model, name)


def test_in_a_field_it_adds_nothing_to_paths_and_writes_in_a_copy_of_its_holder():
    box = Box(Counter().__call__)
    assert list(om.state(box)) == ["value.w", "value.calls"]
    _, after = jax.jit(lambda box: (box.value(1.0), box))(box)
    after.value(1.0)
    assert om.state(after)["value.calls"] == 2


@pytest.mark.parametrize("hide", [jax.vmap, lambda method: lambda x: method(x)])
def test_a_function_that_closes_over_one_is_refused_in_a_field(hide):
    with refused(TypeError, "Box.value", "closes over a module"):
        Box(hide(Model().scaled))


def test_plain_transforms_of_it_and_derivatives_with_respect_to_it():
    model = Model(3)
    assert jax.jit(model.scaled)(2.0) == 6
    assert jax.grad(model.scaled)(2.0) == 3
    assert jax.grad(lambda fn: fn(2.0))(model.scaled).__self__.w == 2
    assert om.filter_grad(lambda fn: fn(2.0))(model.scaled).__self__.w == 2
    assert eqx.combine(*eqx.partition(model.scaled, eqx.is_array))(2.0) == 6


class Writer(Pair):
    def assigns(self):
        self.left(1.0)

    def edits(self):
        self.right[0] += 1

    def appends(self):
        self.right.append("text")


COPIERS = {
    "jit": jax.jit(lambda fn: fn()),
    "equinox": eqx.filter_jit(lambda fn: fn()),
    "tree.map": lambda fn: jax.tree.map(jnp.copy, fn)(),
    "ours inside jit": jax.jit(lambda fn: om.filter_jit(fn)()),
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(
    ("name", "field"),
    [("assigns", "Counter.calls"), ("edits", "Writer.right"), ("appends", "Writer.right.1")],
)
def test_a_write_through_another_librarys_copy_raises(copier, name, field):
    writer = Writer(Counter(), [f32(0)])
    with refused(om.MutationError, field, f"Writer.{name}", "om.pure", keeps=writer):
        COPIERS[copier](getattr(writer, name))


def test_a_refused_call_leaves_the_copy_as_it_was():
    copied = jax.tree.map(lambda x: x, Noisy().__call__)
    with refused(om.MutationError, "Rng.key", keeps=copied.__self__):
        copied(1.0)


def test_a_rebuilt_method_of_the_very_same_module_may_write():
    counter = Counter()
    jax.tree.map(lambda x: x, counter.__call__, is_leaf=lambda x: x is counter)(1.0)
    om.filter_jit(lambda fn: fn(1.0))(counter.__call__)
    assert counter.calls == 2


def test_a_mixins_method_keeps_its_place_in_the_order_of_bases():
    class Override(Mixin):
        def mixed_in(self, x):
            return -super().mixed_in(x)

    class Both(Model, Override):
        pass

    assert Both(2).mixed_in(1.0) == -2
    assert Both.mixed_in is Override.mixed_in


def test_static_and_class_methods_patches_and_class_decorators():
    @beartype
    class Checked(om.Module):
        def method(self, x: int):
            return x

        @staticmethod
        def static(x):
            return x

        @classmethod
        def named(cls):
            return cls.__name__

    module = Checked()
    assert (module.static(1), module.named()) == (1, "Checked")
    with mock.patch.object(Checked, "method", lambda self, x: 7):
        assert module.method(1) == 7
    assert module.method(1) == 1
    with pytest.raises(BeartypeCallHintParamViolation):
        module.method("text")


def test_a_call_adds_no_frame():
    class Loud(om.Module):
        def __call__(self):
            warnings.warn("loud", stacklevel=2)
            raise KeyError

    with pytest.warns(match="loud") as caught, pytest.raises(KeyError) as error:
        Loud()()
    assert caught[0].filename == __file__
    assert len(traceback.extract_tb(error.tb)) == 2


def test_hooks_see_each_call_also_of_a_method_bound_earlier_and_nest():
    model, seen = Model(2), []
    method = model.scaled

    def note(method, call, *args, **kwargs):
        seen.append((method.__self__, method.__name__, result := call(*args, **kwargs)))
        return result

    with hooked(note), hooked(lambda _, call, *args, **kwargs: call(*args, **kwargs) + 1):
        assert [model(1.0), method(1.0, shift=2.0)] == [3, 5]
    assert model(1.0) == 2
    assert seen == [(model, "__call__", 3), (model, "scaled", 5)]
