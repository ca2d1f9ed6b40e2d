"""Converters, Equinox's declarations, changes to a class, and what annotations decide."""

import abc
import dataclasses
import inspect
import pickle
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, ArrayLike, Float, Scalar

import objmod as om
from tests.models import Box, Gain, f32, key, refused


def with_field(annotation, *default, base=om.Module):
    namespace = {"__annotations__": {"x": annotation}, "__module__": __name__}
    return type("M", (base,), namespace | dict(zip("x", default, strict=False)))


class Doubled(om.Module):
    x: jax.Array = om.field(converter=lambda x: 2 * f32(x), default=1)


@pytest.mark.parametrize("field", [om.field, eqx.field])
def test_a_converted_number_is_trained(field):
    module = with_field(jax.Array, field(converter=jnp.asarray))(3.0)
    assert om.filter_grad(lambda m: m.x**2)(module).x == 6
    module.x = 4.0
    assert om.state(module, om.Param) == {"x": 4}


def test_a_converter_runs_on_each_assignment_and_on_no_copy():
    module = Doubled()
    assert module.x == 2
    module.x = 3
    copies = om.clone(module), pickle.loads(pickle.dumps(module)), jax.tree.map(abs, module)
    assert [copy.x for copy in copies] == [6, 6, 6]
    om.update(module, {"x": 5.0})
    assert om.filter_jit(lambda m: m)(module).x == 5


@pytest.mark.parametrize("field", [om.field, eqx.field])
def test_dataclasses_replace_converts_only_what_it_is_given(field):
    class Scales(om.Module):
        first: jax.Array = field(converter=lambda x: 2 * f32(x))
        second: jax.Array = field(converter=lambda x: 2 * f32(x))

    new = dataclasses.replace(om.freeze(Scales(1, 1), "first"), second=3)
    assert (om.state(new, om.Frozen), om.state(new, om.Param)) == ({"first": 2}, {"second": 6})
    assert Scales(new.first, new.second).first == 4


def test_a_converter_runs_once_under_jit_and_before_a_kind():
    module = with_field(jax.Array, om.buffer(converter=lambda x: x + 1))(0)
    step = om.filter_jit(lambda: setattr(module, "x", module.x * 2))
    step(), step()
    assert om.state(module, om.Buffer) == {"x": 7}


@pytest.mark.parametrize("options", [{}, {"opaque": True}])
def test_a_converter_sees_static_values_and_may_refuse_them(options):
    module = with_field(int, om.field(converter=int, **options))("1")
    module.x = "2"
    with pytest.raises(ValueError, match="three"):
        module.x = "three"
    assert module.x == 2


def test_bad_options_of_a_field_are_refused():
    with refused(TypeError, "converter", "callable"):
        om.field(converter=1)
    with refused(TypeError, "static", "om.buffer()"):
        om.field(static=True)


@pytest.mark.parametrize("base", [eqx.Module, om.Module])
def test_equinoxs_converters_and_checks_run_in_its_order(base):
    seen = []

    class Parent(base):
        sizes: tuple = eqx.field(converter=lambda x: (*x, 0))

        def __post_init__(self):
            self.sizes = {*self.sizes, 2}  # no field could hold this set

        def __check_init__(self):
            seen.append(("parent", self.sizes))

    class Child(Parent):
        def __check_init__(self):
            seen.append(("child", self.sizes))
            if 3 in self.sizes:
                raise ValueError("three")

    jax.tree.map(lambda x: x, Child([1]))
    assert seen == [("child", (1, 2, 0)), ("parent", (1, 2, 0))]
    with pytest.raises(ValueError, match="three"):
        Child([3])


def test_a_static_field_of_equinoxs_is_never_trained():
    cls = with_field(typing.Any, eqx.field(static=True))
    assert (cls(2.0).x, om.state(cls(2.0))) == (2.0, {})
    for value in (f32(2), np.ones(2), [Gain()]):
        assert len(om.state(cls(value), om.Buffer)) == len(om.state(cls(value))) == 1


@pytest.mark.parametrize("base", [eqx.Module, om.Module])
def test_an_abstract_variable_is_no_field_and_must_be_supplied(base):
    class Abstract(base):
        size: eqx.AbstractVar[int]
        order: eqx.AbstractClassVar[int]

    class Partly(Abstract):
        order: ClassVar[int] = 4

    class ByField(Partly):
        name: str
        size: int

    class ByProperty(Partly):
        @property
        def size(self):
            return 3

    for cls in (Abstract, Partly):
        with pytest.raises(TypeError, match="abstract"):
            cls()
    assert (ByField("a", 2).size, ByProperty().size, ByField.order) == (2, 3, 4)


@pytest.mark.parametrize("text", ["AbstractVar[int]", "eqx.AbstractClassVar[int]"])
def test_an_abstract_variable_may_be_text(text):
    assert inspect.isabstract(with_field(text))


@pytest.mark.parametrize("default", [(), (2.0,)])
def test_a_field_cannot_be_set_or_deleted_on_the_class(default):
    parent = with_field(float, *default)
    for cls in (parent, type("M", (parent,), {})):
        with refused(TypeError, "M.x", "instance"):
            cls.x = 3.0
        with refused(TypeError, "M.x"):
            del cls.x
    module = parent(1.0)
    read = om.filter_jit(lambda: f32(1) * module.x)
    assert read() == 1
    module.x = 5.0
    assert read() == 5


def test_other_attributes_of_a_class_can_be_set_and_deleted():
    cls = with_field(ClassVar[int], 1)
    cls.x = 2
    assert cls().x == 2
    del cls.x
    assert not hasattr(cls, "x")


@pytest.mark.parametrize("options", [{}, {"eq": False, "repr": False}])
def test_a_second_dataclass_decorator_is_refused(options):
    with refused(TypeError, "already a dataclass"):
        dataclasses.dataclass(with_field(int), **options)


@pytest.mark.parametrize("is_mixin", [False, True])
def test_an_init_subclass_need_not_call_super(is_mixin):
    registry = []

    class Registered(object if is_mixin else om.Module):
        def __init_subclass__(cls, **options):
            registry.append(cls)

    class Sized(Registered, om.Module):
        size: eqx.AbstractVar[int]

    class Child(Sized, kw_only=True):
        size: int
        calls: jax.Array = om.buffer(default=0)

        def count(self):
            self.calls += self.size

    child = Child(size=2)
    om.filter_jit(child.count)()
    assert registry == [Sized, Child]
    assert jax.tree.leaves(child) == jax.tree.leaves(child.count) == [2]
    assert inspect.isabstract(Sized)
    with pytest.raises(TypeError):
        Child(2)


@runtime_checkable
class Scales(Protocol):
    w: jax.Array

    @abc.abstractmethod
    def __call__(self, x): ...

    def twice(self, x):
        return self(self(x))


@pytest.mark.parametrize("bases", [(om.Module, Scales), (Scales, om.Module)])
def test_a_module_may_implement_a_protocol(bases):
    class Unfinished(*bases):
        w: jax.Array

    class Scale(Unfinished):
        def __call__(self, x):
            return self.w * x

    scale = Scale(f32(3))
    assert isinstance(scale, Scales) and not isinstance(Gain(), Scale)
    assert om.filter_jit(scale.twice)(1.0) == 9
    with pytest.raises(TypeError, match="abstract"):
        Unfinished(f32(3))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier, annotations are evaluated at once")
def test_an_annotation_may_name_what_is_not_yet_defined():
    class Tree(om.Module):
        w: jax.Array
        children: list[Tree]  # noqa: F821
        parent: Tree | None = None  # noqa: F821

    class Leaf(Tree):
        other: OnlyForTypeCheckers = None  # noqa: F821

        def __init__(self, w: OnlyForTypeCheckers):  # noqa: F821
            super().__init__(w, [])

        def __post_init__(self) -> OnlyForTypeCheckers: ...  # noqa: F821

        def grow(self) -> OnlyForTypeCheckers:  # noqa: F821
            self.w += 1

    tree = Tree(f32(1), [Leaf(f32(2))])
    om.filter_jit(tree.children[0].grow)()
    assert om.state(tree) == {"w": 1, "children.0.w": 3}
    assert list(inspect.signature(Leaf).parameters) == ["w"]
    with refused(TypeError, "Tree.w"):
        Tree(1.0, [])


ARRAYS = [
    *(jax.Array, np.ndarray, Float[Array, ""], Scalar, jax.Array | None),
    *(Annotated[jax.Array, "unit"], "jax.Array", "Float[Array, ''] | None"),
]


@pytest.mark.parametrize("annotation", ARRAYS, ids=str)
def test_a_number_in_a_field_for_an_array_becomes_one_or_raises(annotation):
    cls, cures = with_field(annotation, 1.0), ("jnp.asarray", "om.buffer()", "as float")
    with refused(TypeError, "M.x", "never be trained", *cures):
        cls()
    module = cls(jnp.ones((), jnp.bfloat16))
    module.x = 2
    assert (om.state(module, om.Param), module.x.dtype) == ({"x": 2}, jnp.bfloat16)
    om.filter_jit(lambda: setattr(module, "x", 3.0))()
    assert om.state(module, om.Param) == {"x": 3}
    module.x = None
    with refused(TypeError, "M.x", keeps=module):
        module.x = 0


def test_so_does_one_in_a_container_for_arrays():
    cls = with_field(dict[str, list[jax.Array]])
    with refused(TypeError, "M.x.a.1", "never be trained"):
        cls({"a": [f32(1), 2.0]})
    module = cls({"a": [f32(1)]})
    module.x = {"a": [2.0]}
    assert om.state(module, om.Param) == {"x.a.0": 2}


class Rates(typing.NamedTuple):
    rate: float
    name: str = "rates"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float


FLOATS = [
    *[(x, lambda x: x) for x in (float, float | None, int | float, "float", typing.Final[float])],
    (float, om.Shared),
    (tuple[float, ...], lambda x: (0.5, x)),
    (dict[str, float | str], lambda x: {"rate": x, "name": "a"}),
    ("typing.Sequence[tuple[int, float]] | None", lambda x: [(1, x)]),
    (Rates, Rates),
    (Config, Config),
]


@pytest.mark.parametrize(("annotation", "hold"), FLOATS, ids=[str(x) for x, _ in FLOATS])
def test_an_array_in_a_field_for_floats_is_a_buffer(annotation, hold):
    cls = with_field(annotation)
    swept = om.filter_vmap(lambda rate: cls(hold(rate)))(f32([1, 2]))
    assert [x.tolist() for x in om.state(swept, om.Buffer).values()] == [[1, 2]]
    assert "Buffer(float32[2])" in repr(swept)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(float, Gain()), (list, [f32(1)]), (dict[float, typing.Any], {0.5: f32(1)})],
    ids=["a module", "a bare list", "floats as keys"],
)
def test_other_arrays_stay_parameters(annotation, value):
    assert len(om.state(with_field(annotation)(value), om.Param)) == 1


def test_no_error_where_the_class_says_what_it_means():
    for annotation in (ArrayLike, Float[ArrayLike, ""], jax.Array | float, typing.Any, "Unknown"):
        with_field(annotation)(1.0).x = f32(1)
        with_field(annotation)(f32(1)).x = 1.0
    for field in (om.buffer, lambda: om.field(kind=om.Param), lambda: om.field(opaque=True)):
        with_field(jax.Array, field())(1.0).x = 2.0
        with_field(float, field())(f32(1))
    with_field(float)(jnp.int32(1))
    om.Shared(1.0, kind=om.Buffer).value = 2.0

    class ConvertsLater(om.Module):
        x: jax.Array

        def __post_init__(self):
            self.x = jnp.asarray(self.x)

    assert om.state(ConvertsLater(1.0), om.Param) == {"x": 1}


def test_text_is_read_where_the_field_was_declared(monkeypatch):
    elsewhere = types.ModuleType("elsewhere")
    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere)
    source = "import objmod, jax as j\nclass Base(objmod.Module):\n  x: 'j.Array'"
    exec(source, vars(elsewhere))

    class Child(elsewhere.Base): ...

    with refused(TypeError, "Child.x"):
        Child(1.0)


HIDING = {
    "vmap": jax.vmap,
    "jit of vmap": lambda layer: jax.jit(jax.vmap(layer)),
    "checkpoint": jax.checkpoint,
    "a method": lambda layer: jax.vmap(layer.__call__),
    "a closure": lambda layer: lambda x: layer(x),
    "in a list": lambda layer: [jax.grad(layer)],
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_function_that_hides_an_equinox_layer_is_refused(hide):
    function = hide(eqx.nn.Linear(1, 1, key=key()))
    with refused(TypeError, "M.x", "function that hides", "opaque=True"):
        with_field(Callable)(function)
    assert with_field(Callable, om.field(opaque=True))(function).x is function


def test_a_function_that_hides_no_parameters_is_held():
    layer, constant = eqx.nn.Linear(1, 1, key=key()), f32(2)
    for visible in (om.filter_vmap(layer), eqx.filter_vmap(layer)):
        assert len(om.state(Box(visible), om.Param)) == 2
    assert om.state(Box([jax.vmap(eqx.nn.Identity()), lambda x: constant * x, jax.nn.relu])) == {}
