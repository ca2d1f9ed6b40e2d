"""Classes from a script or a notebook travel by value, to workers that cannot import them."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import pytest

import objmod as om
from tests.models import f32

SCRIPT = """
import dataclasses
import inspect

import equinox as eqx
import jax
import joblib
from jaxtyping import Array, Float

import objmod as om
from objmod import nn


class Tally(om.Kind): ...


@jax.jit
def double(x):
    return 2 * x


class Twice:
    def twice(self, x):
        return self(self(x))


class Abstract(om.Module):
    w: eqx.AbstractVar[jax.Array]


class Model(Twice, Abstract):
    w: Float[Array, ""] = om.field(converter=jax.numpy.asarray)
    shift: dataclasses.InitVar[float] = 0.0
    calls: jax.Array = om.field(kind=Tally, default=0)
    log: list = om.field(default_factory=list, kw_only=True)
    activation: object = double

    def __post_init__(self, shift):
        self.w += shift

    def __check_init__(self):
        assert self.w > 0

    def __call__(self, x):
        self.calls += 1
        return self.activation(self.w * x)

    @om.filter_jit
    def compiled(self, x):
        return self(x)


class Base(om.Module):
    size: int
    unset: list = om.field(default_factory=list)

    def __init__(self, half):
        self.size = 2 * half

    def derived(self):  # so `Derived` is made while `Base` is still empty
        return Derived(self.size)


class Derived(Base):
    name: str = "derived"


class Scaled(nn.PReLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


@om.filter_jit
def step(model):
    return model.twice(1.0)


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error)


def work(model, base):
    assert (step(model), model.compiled(1.0)) == (36, 6)
    assert om.state(model, Tally) == {"calls": 3}
    assert jax.tree.leaves(model.twice) == jax.tree.leaves(model) == [3, 3]
    assert om.split(Model(1.0, 1.0, activation=model.activation))[0] == om.split(model)[0]
    assert (base.derived().size, base.derived().name, Base(1).unset) == (4, "derived", [])
    assert Scaled()(-4.0) == -2

    class Later(Model):
        more: int = 1

    assert Later(1.0, more=2).more == 2
    assert inspect.isabstract(Abstract)
    assert error_of(Later) is TypeError and error_of(Model, -1.0) is AssertionError
    return model


model = Model(2.0, 1.0)
(returned,) = joblib.Parallel(2)([joblib.delayed(work)(model, Base(1))])
assert type(returned) is Model and (returned.calls, model.calls) == (3, 0)
work(model, Base(1))  # the result's pickle has set every attribute of the class again
"""


@pytest.mark.full_run
def test_a_scripts_classes_go_to_a_joblib_worker_and_come_back():
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=root, timeout=600)


def test_a_local_class_loads_as_itself_and_keeps_working():
    class Local(om.Module):
        w: jax.Array
        calls: jax.Array = om.buffer(default=0)
        other: object = None

        def __call__(self):
            self.calls += 1

    original = Local(f32(2))
    original.other = original
    call = om.filter_jit(lambda module: module())
    call(original)
    copy = cloudpickle.loads(cloudpickle.dumps(original))
    call(original), call(copy), call(copy)
    assert type(copy) is Local and copy.other is copy
    assert (original.calls, copy.calls) == (2, 3)
    assert dataclasses.fields(Local)[0].default is dataclasses.MISSING
