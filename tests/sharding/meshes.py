"""What the tests of sharding share."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

import objmod as om

both_axis_types = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(axis_type, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def assert_placed(array, mesh, spec):
    assert array.sharding.mesh == mesh
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim), array.sharding


def assert_all_placed(obj, mesh, specs):
    """The arrays that `specs` does not name by path must be replicated."""
    state = om.state(obj)
    assert set(specs) <= set(state)
    for path, array in state.items():
        assert_placed(array, mesh, specs.get(path, jax.P()))
