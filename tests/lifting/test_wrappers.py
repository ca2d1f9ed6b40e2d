"""Transforms that return a function."""

import inspect
import pickle

import pytest

import objmod as om
from tests.models import Box, Counter, Gain, assert_same, f32, refused

OPTIONS = {
    om.filter_jit: {"donate": False},
    om.filter_grad: {"wrt": om.Param},
    om.filter_value_and_grad: {"has_aux": False},
    om.filter_jacfwd: {"argnums": 0},
    om.filter_jacrev: {"argnums": 0},
    om.filter_hessian: {"argnums": 0},
    om.filter_checkpoint: {"prevent_cse": True},
    om.filter_vmap: {"in_axes": 0},
}


def square(gain: Gain, scale: float = 1.0):
    """The docstring."""
    return scale * (gain.w**2).sum()


@om.filter_jit
def decorated_at_top_level(x):
    return x + 1


@pytest.mark.parametrize("transform", OPTIONS)
def test_a_decorator_works_with_and_without_options_and_self_is_argument_zero(transform):
    class Decorated(Gain):
        bare = transform(square)
        with_options = transform(**OPTIONS[transform])(square)

    module = Decorated([3])
    expected = transform(square)(module)
    assert_same(module.bare(), expected)
    assert_same(module.with_options(), expected)
    assert_same(Decorated.bare(module), expected)


@pytest.mark.parametrize(
    "transform", [*OPTIONS, om.filter_make_jaxpr, om.filter_custom_vjp, om.filter_custom_jvp]
)
def test_the_name_docstring_and_signature_are_kept(transform):
    wrapped = transform(square)
    assert (wrapped.__name__, wrapped.__doc__) == ("square", "The docstring.")
    assert inspect.signature(wrapped) == inspect.signature(square)


def test_a_decorated_method_is_differentiated_and_mapped_over_self():
    class Decorated(Counter):
        @om.filter_grad
        def gradient(self, x):
            return self(x)

        @om.filter_vmap(in_axes=(0, None))
        def each(self, x):
            return self(x)

    assert Decorated(2).gradient(3.0).w == 3
    stacked = Decorated([1, 2])
    assert stacked.each(f32(3)).tolist() == [3, 6]
    assert stacked.calls.tolist() == [1, 1]


def test_a_bound_method_is_captured():
    counter = Counter(2)
    assert om.filter_vmap(counter.__call__)(f32([1, 2])).tolist() == [2, 4]
    assert om.filter_grad(counter.__call__)(3.0) == 2
    assert counter.calls == 2


def test_a_jitted_method_may_be_overridden_and_call_super():
    class Base(Counter):
        @om.filter_jit
        def __call__(self, x):
            return super().__call__(x)

    class Child(Base):
        @om.filter_jit
        def __call__(self, x):
            return super().__call__(x) + 1

    modules = Base(2), Child(2), Child(5)
    assert [module(f32(3)) for module in modules] == [6, 7, 16]
    assert [om.filter_jit(module)(f32(3)) for module in modules] == [6, 7, 16]
    assert [module.calls for module in modules] == [2, 2, 2]


def test_jit_combines_with_staticmethod_classmethod_and_property():
    class Various(Gain):
        twice = staticmethod(om.filter_jit(lambda x: 2 * x))
        make = classmethod(om.filter_jit(lambda cls, w: cls(w)))
        square = property(om.filter_jit(lambda self: self.w**2))

    assert Various.make(Various().twice(f32(2))).square == 16


def test_a_jitted_constructor_builds_the_module():
    class Jitted(om.Module):
        child: Gain
        name: str

        @om.filter_jit
        def __init__(self, w):
            self.name = "jitted"
            self.child = Gain(w)

    assert [Jitted(f32(w)).child.w for w in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("transform", OPTIONS)
def test_an_option_given_in_the_functions_place_is_refused(transform):
    with refused(TypeError, transform.__name__, "by keyword"):
        transform(0)


def test_a_module_that_stores_transformed_functions_pickles():
    box = Box([om.filter_vmap(Gain(2)), decorated_at_top_level])
    mapped, jitted = pickle.loads(pickle.dumps(box)).value
    assert jitted(mapped(f32([1, 2]))).tolist() == [3, 5]
