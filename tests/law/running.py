"""Loading a generated program, running it, and comparing the state that it leaves."""

from types import MethodType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from tests.law import graphs
from tests.law.eager import Illegal, key_number
from tests.law.graphs import LANES, build, picture


class Boom(Exception):
    pass


def replicas(cls, plans, depth):
    return [build(cls, plans, 1 + depth * LANES + lane)[0] for lane in range(LANES)]


def stacked(units):
    graph_defs, states = zip(*map(om.split, units), strict=True)
    return om.merge(graph_defs[0], jax.tree.map(lambda *arrays: jnp.stack(arrays), *states))


class Matrix(om.Module):
    """A CDE's field for one channel. It is opaque, as `field` closes over modules."""

    field: Any = om.field(opaque=True)

    def __call__(self, y):
        return jnp.stack(self.field(tuple(y), 0.5))[:, None]


def along_a_path(transforms, field, y0, ts, writes):
    """A CDE whose path rises by 1. That gives what the ODE with that field does."""
    if transforms is not om:
        return transforms.filter_odeint(field, y0, ts, writes)
    layer = om.nn.NeuralCDE(Matrix(field), writes=writes)
    return layer(jnp.stack(y0), [0, 0.5, 1], np.array([[0], [np.nan], [1.0]])).T


def load(program, transforms, units, stacks, spread):
    namespace = {"om": transforms, "stacks": stacks, "spread": spread, "Boom": Boom}
    namespace |= {"MethodType": MethodType, "squash": graphs.squash, "weigh": graphs.weigh}
    namespace |= {"KEY": np.zeros(2, np.uint32), "along_a_path": along_a_path}
    namespace["holder"] = SimpleNamespace(**{f"unit{i}": unit for i, unit in enumerate(units)})
    for i, unit in enumerate(units):
        namespace |= {f"global{i}": unit, f"method{i}": unit.itself}
    exec(program.source, namespace)
    return namespace["make"](*units)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


def assert_same_state(units, stacks, plain_units, plain_stacks):
    pairs = [(picture(units, key=key_number), plain_units)]
    for depth, stack in stacks.items():
        structure, numbers, keys = picture([stack], np.asarray, jax.random.key_data)
        assert {np.shape(number) for number in numbers} == {(LANES,)}
        numbers, keys = np.array(numbers), np.array(keys)
        for lane, replica in enumerate(plain_stacks[depth]):
            pairs.append(((structure, numbers[:, lane], keys[:, lane, 0].tolist()), [replica]))
    for (structure, numbers, keys), plain in pairs:
        expected = picture(plain, key=key_number)
        assert (structure, keys) == (expected[0], expected[2])
        assert_close(numbers, expected[1])


def attempt(step, unit, x):
    try:
        return step(unit, x)
    except (Boom, Illegal, om.ObjmodError) as error:
        return error
