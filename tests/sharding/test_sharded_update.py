"""`om.update` keeps a model where it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import objmod as om
from tests.models import Box, Pair, key
from tests.sharding.meshes import assert_all_placed, assert_placed, both_axis_types, make_mesh


def build():
    return Pair(jnp.zeros(64), [jnp.zeros(()), key()])


@both_axis_types
@pytest.mark.parametrize(
    "make", [build, lambda: om.filter_eval_shape(build)], ids=["real", "abstract"]
)
def test_arrays_that_were_never_placed_take_the_sharding(axis_type, make):
    mesh, values = make_mesh(axis_type, x=2), np.arange(64, dtype=np.float32)
    model = om.shard(make(), mesh, {...: P("x")})
    om.update(model, {"left": values, "right.0": 2.0, "right.1": key(1)})
    values[:] = 0
    assert_all_placed(model, mesh, {"left": P("x")})
    assert (model.left.tolist(), model.right[0]) == ([*range(64)], 2)


def test_it_holds_under_jit_on_explicit_axes():
    mesh = make_mesh(AxisType.Explicit, x=2)
    with jax.set_mesh(mesh):
        box = om.shard(Box(jnp.zeros(2)), mesh, {...: P("x")})
        om.filter_jit(lambda: om.update(box, {"value": np.ones(2)}))()
    assert_placed(box.value, mesh, P("x"))
    assert box.value.tolist() == [1, 1]


@both_axis_types
def test_an_array_that_was_placed_stays_where_it_is(axis_type):
    mesh = make_mesh(axis_type, x=2)
    box = om.shard(Box(jnp.zeros(2)), mesh, {...: P("x")})
    whole = jax.device_put(jnp.ones(2), NamedSharding(mesh, P()))
    om.update(box, {"value": whole})
    assert box.value is whole


def test_a_model_on_no_device_in_particular_stays_free():
    box = Box(jnp.zeros(2))
    om.update(box, {"value": np.ones(2)})
    assert (box.value.committed, box.value.dtype) == (False, jnp.float32)
