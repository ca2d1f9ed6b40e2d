"""The script that each history runs in a namespace of its own, and then edits as a user would."""

import dataclasses
import types

import jax
import numpy as np

import objmod as om

SCALAR = jax.ShapeDtypeStruct((), np.float32)
NUMBERS = [jax.numpy.float32(n) for n in range(10)]
ZERO = jax.numpy.int32(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tally:
    count: jax.Array

    def __call__(self):
        self.count = self.count + 1


class Unit(om.Module):
    """What it shows is compared item by item, so that few programs differ in their arithmetic."""

    w: jax.Array
    act: object
    tally: Tally = om.buffer()
    calls: jax.Array = om.buffer()
    scale: int = 1
    child: object = None

    extra = 0

    def bonus(self):
        return self.extra

    def show(self):
        below = self.child.show() if self.child else []
        return [self.w, self.scale, self.act(), len(om.state(self, om.Frozen)), *below]


class Sealed(om.Module):
    inside: object = om.field(opaque=True)


class Slotted:
    __slots__ = ("model",)


def python_loop(lower, upper, body, carry):
    for index in range(lower, upper):
        carry = body(index, carry)
    return carry


def reversal(unit):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (unit.w * g,))
    return identity


def called(unit):
    unit.calls += 1
    return unit.show()


def tallied(unit):
    unit.tally()
    return unit.show()


def on_host(unit):
    return [jax.pure_callback(lambda: np.asarray(unit.w), SCALAR)]


def snapshot(unit):
    return om.pure(unit.show)()


SCRIPT = """
factor = offset = 1
config = types.SimpleNamespace(rate=1)

def new_unit(n):
    return Unit(NUMBERS[n], lambda: factor, Tally(ZERO), ZERO)

options, weights, rates = {}, [1], {"a": 1, "b": 2}
schedule = lambda: 1

def through(read):
    return read()

inner = jit(lambda read: read())

class Relay(om.Module):
    read: object = om.field(opaque=True)

    def __call__(self):
        return self.read()

def ticked():
    trainer.ticks += 1
    return trainer.ticks % 2

class Trainer:
    limit = 1

    def scaled(self):
        return 2 * self.rate

    def __init__(self, model):
        self.rate, self.is_on, self.task, self.ticks = 1, True, "a", 0
        self.mean, self.taps = NUMBERS[1], np.ones(2)
        self.model, self.spare = model, None
        self.parts = types.SimpleNamespace(stages=[{"net": model}])
        self.heads = [model]

    @property
    def current(self):
        return self.model

def variable(module):
    def rebind(new):
        nonlocal module
        module = new
    return (lambda: module), rebind

def helper():
    return hidden

def helpers_layers():
    return more_layers

def looped(unit):
    loop(0, 2, lambda _, carry: called(unit) and carry, None)
    return unit.show()

def slope(unit):
    # JAX cannot lower a loop whose backward rule closes over a tracer.
    repeat = python_loop if isinstance(unit.w, jax.core.Tracer) else loop
    through = lambda x: repeat(0, 1, lambda _, x: reversal(unit)(x), x)
    return [om.filter_grad(through)(NUMBERS[1])]

units = [new_unit(n) for n in range(4)]
model = hidden = given = Trainer.default = units[0]
trainer, holder = Trainer(units[1]), Trainer(units[0])
getter, setter = variable(units[2])
run, bound = {"model": units[0], "epoch": 0}, {"model": units[1]}
layers, more_layers = [], [units[2]]
slotted, script = Slotted(), types.ModuleType("script")
slotted.model = script.model = units[3]
sealed = Sealed(Trainer(units[3]))
"""
NAMES = {name: value for name, value in globals().items() if not name.startswith("__")}
NAMES["types"] = types
