"""Random graphs of units, built either as modules or as plain Python objects."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.extend.random import define_prng_impl

import objmod as om

UNITS = 3
LANES = 2


def _mix(bits):
    bits = bits * np.uint32(0x9E3779B1) + np.uint32(12345)
    return bits ^ (bits >> 15)


def _count(shape):
    return jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32).reshape(shape)


# Compiling JAX's own generators would take most of the suite's time.
QUICK_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: _mix(seed.astype(jnp.uint32)[None]),
    split=lambda key, shape: _mix(_mix(key) + _count((*shape, 1))),
    fold_in=lambda key, data: _mix(_mix(key) + data),
    random_bits=lambda key, _, shape: _mix(key[0] + _count(shape)),
)


def squash(x):
    return 2 * x / (1 + x * x)


class Affine(eqx.Module):
    slope: jax.Array


class Behaviour:
    """What a unit of either sort does."""

    def itself(self):
        return self

    def links(self):
        return [*self.children, *self.named.values()]

    def below(self, number):
        links = self.links()
        return links[number % len(links)] if links else self

    def apply(self, x):
        return squash(self.weight * x + (0.3 if self.affine is None else self.affine.slope))

    def recall(self, x):
        stored = [self.total, *self.taps, *self.table.values()]
        mixed = sum(value / (2 + position) for position, value in enumerate(stored))
        return squash(self.scale * x + mixed + self.count / 7)

    def tilt(self):
        if self.affine is not None:
            self.affine = Affine(self.affine.slope * 0.8)

    def sprout(self):
        self.children.append(self.new(0.55, self.rng, False))

    def learn_slope(self):
        if self.affine is None:
            self.affine = Affine(self.weight * 0.5)

    def adopt(self):
        if "k" not in self.named:
            self.named["k"] = self.new(0.45, self.rng, False)

    @classmethod
    def new(cls, number, rng, has_affine):
        weight, slope, total, *stored = [cls.hold(number + i / 9) for i in range(7)]
        affine = Affine(slope) if has_affine else None
        table = {"b": stored[2], "a": stored[3]}
        return cls(weight, affine, rng, [], {}, total, cls.hold(0), stored[:2], table)


class Unit(Behaviour, om.Module):
    weight: jax.Array
    affine: Affine | None
    rng: om.Rng
    children: list
    named: dict
    total: jax.Array = om.buffer()
    count: jax.Array = om.buffer()
    taps: list = om.buffer()
    table: dict = om.buffer()
    scale: float = 1.0

    hold = staticmethod(np.array)
    stream = staticmethod(om.Rng)

    def draw(self):
        return jax.random.key_data(self.rng())[0].astype(float) / 2**32

    def freeze(self):
        om.freeze(self, "weight")


@dataclasses.dataclass(frozen=True)
class UnitPlan:
    children: list[int]
    named: list[int]
    stream: int
    has_affine: bool
    is_frozen: bool


_links = st.lists(st.integers(0, UNITS - 1), max_size=2)
_plan = st.builds(UnitPlan, _links, _links, st.integers(0, 1), st.booleans(), st.booleans())
graph_plans = st.lists(_plan, min_size=UNITS, max_size=UNITS)


def build(cls, plans, seed):
    """Links may point anywhere, which makes ties and cycles. Units share two streams."""
    streams = [cls.stream(jax.random.key(2 * seed + i, impl=QUICK_KEYS)) for i in range(2)]
    units = [
        cls.new(0.37 * i - 0.13 * seed - 0.21, streams[plan.stream], plan.has_affine)
        for i, plan in enumerate(plans)
    ]
    for unit, plan in zip(units, plans, strict=True):
        unit.children = [units[i] for i in plan.children]
        unit.named = {name: units[i] for name, i in zip("za", plan.named, strict=False)}
        if plan.is_frozen:
            unit.freeze()
    return units


def walk(roots):
    """Each unit that `roots` reach, once."""
    found = {}
    pending = list(roots)
    for unit in pending:
        if id(unit) not in found:
            found[id(unit)] = unit
            pending += unit.links()
    return list(found.values())


def weigh(gradient):
    """One number that depends on each entry of a gradient, and on where it stands."""
    entries = []
    for unit in walk([gradient]):
        entries += [unit.weight, unit.affine and unit.affine.slope]
    return sum(entry / (3 + i) for i, entry in enumerate(entries) if entry is not None)


def picture(roots, number=float, key=lambda key: key):
    """All there is to know of a graph: its structure, its numbers and its streams' keys."""
    units = walk(roots)
    names = {id(unit): position for position, unit in enumerate(units)}
    structure, numbers, keys = [[names[id(root)] for root in roots]], [], []
    for unit in units:
        links = [names[id(link)] for link in unit.links()]
        stream = names.setdefault(id(unit.rng), len(names))
        slopes = [] if unit.affine is None else [unit.affine.slope]
        sizes = len(unit.taps), len(slopes)
        structure.append((links, [*unit.named], [*unit.table], sizes, unit.scale, stream))
        stored = [unit.weight, *slopes, unit.total, unit.count, *unit.taps, *unit.table.values()]
        numbers += map(number, stored)
        keys.append(key(unit.rng.key))
    return structure, numbers, keys
