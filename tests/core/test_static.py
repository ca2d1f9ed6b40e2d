"""Which static values a module may hold, and when two are the same."""

import argparse
import collections
import dataclasses
import decimal
import enum
import fractions
import functools
import logging
import math
import pathlib
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Gain, f32, key, refused


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: object = 2


@dataclasses.dataclass
class LooseSettings:
    scale: int = 2


class Config:
    def __init__(self):
        self.scale = 2


class ClassLevelConfig:
    scale = 2


class SlottedConfig:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2


class CallableConfig(Config):
    def __call__(self, x):
        return self.scale * x


class AttributeDict(dict):
    pass


class Opaque(om.Module):
    value: object = om.field(opaque=True)


class EquinoxStatic(eqx.Module):
    scale: object = eqx.field(static=True)


def times(scale):
    return lambda x: scale * x


ORDINARY = {
    "numbers": lambda: (1, 2.5, 1j, True, math.nan, fractions.Fraction(1, 3), decimal.Decimal(1)),
    "numpy scalar": lambda: np.sqrt(2),
    "strings": lambda: ("a", b"b"),
    "enum": lambda: (Mode.FAST, jax.lax.Precision.HIGHEST),
    "classes": lambda: (int, Gain, Config),
    "dtypes": lambda: (jnp.float32, jnp.dtype("bfloat16"), np.int8),
    "library functions": lambda: (jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add, np.sin, math.sin),
    "lambda": lambda: lambda x: x,
    "closure": lambda: times(2),
    "partial": lambda: functools.partial(jax.nn.gelu, approximate=False),
    "initializer": lambda: jax.nn.initializers.normal(0.1),
    "optax": lambda: (optax.adam(0.1), optax.cosine_decay_schedule(0.1, 10)),
    "frozen dataclass": lambda: Settings(Settings((1, "a"))),
    "mesh": lambda: jax.make_mesh((2,), ("x",)),
    "sharding": lambda: jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")),
    "partition spec": lambda: jax.P("x", None),
    "device": lambda: jax.devices()[0],
    "logger": lambda: logging.getLogger("tests"),
    "sentinels": lambda: (None, ..., NotImplemented, dataclasses.MISSING),
    "python module": lambda: jnp,
    "frozenset": lambda: frozenset({1, 2}),
    "range": lambda: range(3),
    "slice": lambda: slice(1, None, 2),
    "path": lambda: pathlib.Path("a"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_values_are_accepted_and_equal_when_built_alike(name):
    first, second = Box(ORDINARY[name]()), Box(ORDINARY[name]())
    graph, state = om.split(first)
    assert state == {}
    assert jax.tree.leaves(first) == []
    assert graph == om.split(second)[0]
    assert hash(graph) == hash(om.split(second)[0])
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_a_bare_object_is_a_sentinel():
    sentinel = object()
    assert om.clone(Box(sentinel)).value is sentinel
    assert om.split(Box(sentinel))[0] != om.split(Box(object()))[0]


DIFFERENT = {
    "int and float": (1, 1.0),
    "int and bool": (1, True),
    "signed zeros": (0.0, -0.0),
    "colliding hashes": (-1, -2),
    "in a tuple": ((1, 2), (1.0, 2)),
    "in a frozenset": (frozenset({1}), frozenset({True})),
    "in a frozen dataclass": (Settings(1), Settings(1.0)),
    "dict keys": ({1: None}, {True: None}),
    "dict order": ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
    "list and tuple": ([1], (1,)),
    "enums": (Mode.FAST, Mode.SLOW),
    "partial arguments": (functools.partial(max, 1), functools.partial(max, 1.0)),
    "partial keywords": (functools.partial(max, key=abs), functools.partial(max, key=int)),
    "code": (lambda x: x + 1, lambda x: x + 2),
    "defaults": tuple(lambda x, n=n: x + n for n in (1, 2)),
    "keyword defaults": tuple(lambda x, *, n=n: x + n for n in (1, 2)),
    "closures": (times(1), times(1.0)),
    "closed-over arrays": (times(np.ones(2)), times(np.zeros(2))),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_static_values_differ_by_type_and_value(name):
    first, second = map(Box, DIFFERENT[name])
    assert om.split(first)[0] != om.split(second)[0]
    assert jax.tree.structure(first) != jax.tree.structure(second)


def test_an_equinox_static_field_differs_by_type_too():
    assert om.split(Box(EquinoxStatic(1)))[0] != om.split(Box(EquinoxStatic(1.0)))[0]


def test_layers_with_different_initializers_or_their_own_lambdas_share_one_trace():
    traces = []

    @om.filter_jit
    def call(model):
        traces.append(None)
        return model(f32([1]))

    for value, init in enumerate([jax.nn.initializers.zeros, jax.nn.initializers.ones]):
        model = nn.Sequential(nn.Linear(1, 1, weight_init=init, key=key()), lambda x: x + 1)
        assert call(model) == value + 1
    assert len(traces) == 1


BAGS = {
    "plain instance": Config,
    "class-level settings": ClassLevelConfig,
    "slots": SlottedConfig,
    "callable instance": CallableConfig,
    "bound method": lambda: CallableConfig().__call__,
    "dataclass": LooseSettings,
    "SimpleNamespace": lambda: types.SimpleNamespace(scale=2),
    "argparse": lambda: argparse.Namespace(scale=2),
    "dict subclass": lambda: AttributeDict(scale=2),
    "set": lambda: {1},
    "deque": lambda: collections.deque([1]),
    "numpy generator": lambda: np.random.default_rng(0),
    "in a list": lambda: [Config()],
    "in a frozen dataclass": lambda: Settings(Config()),
    "in a partial": lambda: functools.partial(max, Config()),
    "in an equinox static field": lambda: EquinoxStatic(Config()),
}


@pytest.mark.parametrize("name", BAGS)
def test_a_bag_of_settings_is_refused_at_assignment(name):
    box, bag = Box(), BAGS[name]()
    with refused(om.ObjmodError, "Box.value", "frozen dataclass", "opaque=True", keeps=box):
        box.value = bag


@pytest.mark.parametrize("inner", [Gain, lambda: f32(1)])
def test_a_frozen_dataclass_cannot_hide_state(inner):
    with refused(om.ObjmodError, "Box.value", "field of its own"):
        Box(Settings(inner()))


@pytest.mark.parametrize("make", [Config, Gain, lambda: [f32(1)], lambda: np.ones(2), set])
def test_an_opaque_field_holds_anything_by_identity(make):
    value = make()
    module = Opaque(value)
    assert om.state(module) == {}
    assert jax.tree.leaves(module) == []
    assert om.modules(module) == [("", module)]
    for copy in (module, om.clone(module), jax.tree.map(lambda x: x, module)):
        assert copy.value is value
    assert om.filter_jit(lambda m: m.value is value)(module)
    assert om.split(module)[0] == om.split(Opaque(value))[0]
    assert om.split(module)[0] != om.split(Opaque(make()))[0]


def test_a_new_opaque_value_retraces():
    module, other = Opaque(Config()), Config()
    other.scale = 5
    call = om.filter_jit(lambda x: module.value.scale * x)
    assert [call(f32(3)), call(f32(3))] == [6, 6]
    module.value = other
    assert call(f32(3)) == 15


def test_a_module_behind_an_opaque_field_is_captured_like_any_other():
    module = Opaque(Gain(2))
    call = om.filter_jit(lambda module: module.value(f32(3)))
    assert [call(module), call(module)] == [6, 6]
    module.value.w = f32(5)
    assert call(module) == 15
