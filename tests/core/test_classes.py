import abc
import dataclasses
import functools
import inspect
from typing import ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import pytest
from beartype import beartype
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

import objmod as om
from objmod import nn
from tests.models import Box, Counter, Gain, assert_close, f32, key, refused

T = TypeVar("T")


def test_a_subclass_is_a_mutable_dataclass_and_a_pytree():
    class Affine(om.Module):
        w: jax.Array
        name: str = "affine"

    module = Affine(f32(1))
    module.w = f32(2)
    assert [field.name for field in dataclasses.fields(module)] == ["w", "name"]
    assert jax.tree.leaves(module) == [2]
    assert list(inspect.signature(Affine).parameters) == ["w", "name"]


def test_dataclasses_replace_gives_a_new_module():
    box = Box(1)
    assert (dataclasses.replace(box, value=2).value, box.value) == (2, 1)


def test_defaults_and_factories_are_per_instance():
    class Log(om.Module):
        lines: list = om.field(default_factory=list)
        count: jax.Array = om.buffer(default=0)

    first, second = Log(), Log()
    first.lines.append("a")
    first.count += 1
    assert (second.lines, second.count) == ([], 0)


def test_defaults_fill_what_a_handwritten_init_leaves_out():
    class Log(om.Module):
        name: str
        level: int = 3
        lines: list = dataclasses.field(default_factory=list)

        def __init__(self):
            self.name = "log"
            self.lines.append(self.level)

    assert Log().lines == Log().lines == [3]


def test_kw_only_by_class_by_field_and_by_marker():
    class ByClass(om.Module, kw_only=True):
        a: int

    class ByField(om.Module):
        a: int = om.field(kw_only=True)

    class ByMarker(om.Module):
        _: dataclasses.KW_ONLY
        a: int

    for cls in (ByClass, ByField, ByMarker):
        assert cls(a=1).a == 1
        with pytest.raises(TypeError):
            cls(1)


def test_post_init_gets_init_vars_and_sets_fields():
    class Zeros(om.Module):
        size: dataclasses.InitVar[int]
        fill: dataclasses.InitVar[float] = 0.0
        w: jax.Array = om.field(init=False)

        def __post_init__(self, size, fill):
            self.w = jnp.full(size, fill)

    assert Zeros(2).w.tolist() == [0, 0]
    assert Zeros(2, 1.0).w.tolist() == [1, 1]
    assert list(om.state(Zeros(2))) == ["w"]


@pytest.mark.parametrize("calls_super", [False, True])
def test_post_init_runs_once_after_a_handwritten_init(calls_super):
    runs = []

    class Base(om.Module):
        a: int

        def __post_init__(self):
            runs.append(self.a)

    class Child(Base):
        def __init__(self):
            if calls_super:
                super().__init__(1)
            else:
                self.a = 1

    Child()
    assert runs == [1]


def test_a_diamond_runs_each_post_init_once_in_mro_order():
    order = []

    class Top(om.Module):
        def __post_init__(self):
            order.append("top")
            super().__post_init__()

    class Left(Top):
        a: int = 1

        def __post_init__(self):
            order.append("left")
            super().__post_init__()

    class Right(Top):
        b: int = 2

        def __post_init__(self):
            order.append("right")
            super().__post_init__()

    class Bottom(Left, Right):
        def __post_init__(self):
            order.append("bottom")
            super().__post_init__()

    bottom = Bottom()
    assert order == ["bottom", "left", "right", "top"]
    assert (bottom.a, bottom.b) == (1, 2)


def test_a_subclass_with_a_new_default_keeps_the_handwritten_constructor():
    class Scaled(nn.Linear):
        scale: float = 2.0

    class Twice(Scaled):
        more: int = 1

    for cls in (Scaled, Twice):
        layer = cls(2, 3, key=key())
        assert (layer.weight.shape, layer.scale) == ((2, 3), 2.0)


def test_a_subclass_of_a_generated_constructor_gets_its_own():
    class Labelled(Box):
        label: str = "a"

    assert Labelled(1, "b").label == "b"


def test_a_subclass_inherits_kinds_and_can_redeclare_them():
    class Inherits(Counter):
        pass

    class Redeclares(Counter):
        w: jax.Array = om.buffer()

    assert list(om.state(Inherits(), om.Buffer)) == ["calls"]
    assert list(om.state(Redeclares(), om.Buffer)) == ["w", "calls"]
    assert list(om.state(Counter(), om.Buffer)) == ["calls"]


def test_a_plain_mixin_supplies_methods():
    class Doubling:
        def twice(self, x):
            return self(self(x))

    class Both(Doubling, Counter):
        pass

    both = Both()
    assert om.filter_jit(both.twice)(f32(1)) == 4
    assert both.calls == 2


def test_properties_with_setters_work_under_transforms():
    class Positive(om.Module):
        log: jax.Array

        @property
        def value(self):
            return jnp.exp(self.log)

        @value.setter
        def value(self, value):
            self.log = jnp.log(value)

    module = Positive(f32(0))

    @om.filter_jit
    def double():
        module.value *= 2

    double()
    double()
    assert_close(module.value, 4)


def test_a_property_without_a_setter_cannot_be_assigned():
    class Sized(Gain):
        @property
        def size(self):
            return self.w.size

    with pytest.raises(AttributeError):
        Sized().size = 3


def test_class_vars_are_not_fields():
    class Tagged(om.Module):
        tag: ClassVar[str] = "a"
        other: "ClassVar[int]" = 1
        w: int = 0

    assert [field.name for field in dataclasses.fields(Tagged)] == ["w"]
    assert Tagged().tag == "a"
    with pytest.raises(AttributeError):
        Tagged().tag = "b"


def test_abstract_classes():
    class Abstract(om.Module, abc.ABC):
        @abc.abstractmethod
        def __call__(self): ...

        @property
        @abc.abstractmethod
        def size(self): ...

    class Concrete(Abstract):
        size: int

        def __call__(self):
            return self.size

    with pytest.raises(TypeError, match="abstract"):
        Abstract()
    assert Concrete(3)() == 3


def test_generic_classes():
    class Holder(om.Module, Generic[T]):
        item: T

    class IntHolder(Holder[int]):
        extra: int = 0

    assert om.split(Holder[int](1))[0] == om.split(Holder(1))[0]
    assert IntHolder(1, 2).extra == 2


def test_jaxtyping_checks_constructors_and_methods():
    class Checked(om.Module):
        w: Float[Array, " n"]

        @jaxtyped(typechecker=beartype)
        def __init__(self, w: Float[Array, " n"]):
            self.w = w

        @jaxtyped(typechecker=beartype)
        def __call__(self, x: Float[Array, " n"]) -> Float[Array, ""]:
            return self.w @ x

    assert om.filter_jit(Checked(f32([1, 2])))(f32([1, 1])) == 3
    with pytest.raises(TypeCheckError):
        Checked(f32(1))
    with pytest.raises(TypeCheckError):
        Checked(f32([1, 2]))(f32(1))


def test_jaxtyping_checks_the_fields_of_a_decorated_class():
    @jaxtyped(typechecker=beartype)
    class Checked(om.Module):
        a: Float[Array, " n"]
        b: Float[Array, " n"]

    class Child(Checked):
        c: int = 0

    assert Child(f32([1]), f32([2]), 3).c == 3
    with pytest.raises(TypeCheckError):
        Checked(f32([1]), f32([1, 2]))


def test_cached_property_is_refused_at_class_creation():
    with refused(om.ObjmodError, "Cached.square", "cached_property", "@property"):

        class Cached(om.Module):
            @functools.cached_property
            def square(self): ...


def test_an_undeclared_name_shows_the_line_to_add():
    gain = Gain()
    with refused(AttributeError, "Gain", "bias: jax.Array", keeps=gain):
        gain.bias = f32(1)
    with refused(om.ObjmodError, "'ww'", "'w'", keeps=gain):
        gain.ww = 1
    assert not hasattr(gain, "bias")


def test_an_unset_field_shows_the_line_to_add():
    class Forgetful(om.Module):
        w: jax.Array

        def __init__(self):
            pass

    with refused(om.ObjmodError, "Forgetful.w", "self.w = ..."):
        Forgetful()


def test_a_field_cannot_be_deleted():
    gain = Gain()
    with refused(om.ObjmodError, "Gain.w", "None", keeps=gain):
        del gain.w


def test_the_order_of_assignment_does_not_change_the_structure():
    class Either(om.Module):
        a: jax.Array
        b: jax.Array

        def __init__(self, names):
            for name in names:
                setattr(self, name, f32(1))

    assert om.split(Either("ab"))[0] == om.split(Either("ba"))[0]
    assert jax.tree.structure(Either("ab")) == jax.tree.structure(Either("ba"))
    assert list(om.state(Either("ba"))) == ["a", "b"]


def test_equality_is_identity():
    first, second = Box(1), Box(1)
    assert first == first
    assert first != second
    assert [first, second].index(second) == 1


def test_a_module_is_unhashable_and_names_what_to_use():
    with refused(TypeError, "Gain", "unhashable", "om.filter_jit", "om.filter_scan"):
        hash(Gain())


def test_a_module_that_acts_as_an_empty_container_is_still_a_module():
    class Stack(om.Module):
        items: list
        pops: jax.Array = om.buffer(default=0)

        def __len__(self):
            return len(self.items)

        def __iter__(self):
            return iter(self.items)

        def __call__(self):
            self.pops += 1

    stack = Stack([])
    om.filter_jit(stack)()
    om.filter_scan(lambda carry, _: (carry, carry()), stack, length=2)
    assert om.clone(Box(stack)).value.pops == 3


def test_a_module_may_forward_attributes_to_a_child():
    class Wrapper(om.Module):
        inner: Counter

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __call__(self, x):
            return self.inner(x)

    wrapper = Wrapper(Counter())
    assert om.filter_jit(wrapper)(f32(3)) == 6
    assert om.clone(wrapper).calls == 1


def test_a_module_with_its_own_equality_is_still_shared_by_identity():
    class Alike(Counter):
        def __eq__(self, other):
            return isinstance(other, Alike)

    first, second = Alike(), Alike()
    box = Box([first, f32(0)])
    call = om.filter_jit(lambda: box.value[0](f32(1)))
    call()
    call()
    box.value[0] = second
    call()
    assert (first.calls, second.calls) == (2, 1)
