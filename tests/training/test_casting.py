import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Box, Cell, Gain, Pair, Total, f32, key, refused
from tests.sharding.meshes import assert_placed, both_axis_types, make_mesh


def dtypes(obj):
    return {path: array.dtype.name for path, array in om.state(obj).items()}


def build():
    cell = Cell(1 / 3, key=key())
    return Pair([cell, om.freeze(Gain()), Box(jnp.array(1j))], cell)


@pytest.mark.parametrize("call", [om.cast, om.filter_jit(om.cast)], ids=["eager", "jit"])
def test_it_converts_floating_parameters_in_place(call):
    model = build()
    before, gain = dtypes(model), model.right.gain
    assert call(model, jnp.bfloat16) is model
    assert dtypes(model) == before | {"left.0.gain.w": "bfloat16"}
    assert model.left[0].gain is gain and gain.w == jnp.bfloat16(1 / 3)


def test_a_wide_filter_leaves_integers_keys_and_complex_arrays_and_kinds():
    model = build()
    expected = {p: "float16" if x == "float32" else x for p, x in dtypes(model).items()}
    assert dtypes(om.cast(model, "float16", ...)) == expected
    assert list(om.state(model, om.Frozen)) == ["left.1.w"]


@both_axis_types
def test_sharding_is_kept_even_if_abstract(axis_type):
    mesh = make_mesh(axis_type, x=2)
    for box in Box(jnp.ones(2)), om.filter_eval_shape(lambda: Box(jnp.ones(2))):
        om.cast(om.shard(box, mesh, {...: jax.P("x")}), jnp.bfloat16)
        assert box.value.dtype == jnp.bfloat16
        assert_placed(box.value, mesh, jax.P("x"))


def test_a_gradient_goes_back_through_a_cast_clone_in_float32():
    gradient = om.filter_grad(lambda m: om.cast(om.clone(m), jnp.bfloat16).w ** 2)(Gain(3))
    assert (gradient.w, gradient.w.dtype) == (6, jnp.float32)


def test_bad_arguments_change_nothing():
    model = [Gain(), f32(1)]
    for dtype in jnp.int8, None, "half precision", om.Param:
        with refused(om.ObjmodError, "floating dtype", keeps=model):
            om.cast(model, dtype)
    with refused(om.ObjmodError, "matches nothing", "0.w", keeps=model):
        om.cast(model, jnp.float16, "w")
    with refused(om.ObjmodError, "1 is not inside a module", keeps=model):
        om.cast(model, jnp.float16)


def test_a_value_that_overflows_raises_or_is_nan_under_a_transform():
    pair = Pair(f32([1, jnp.inf]), f32([1, -1e5]))
    with refused(om.ObjmodError, "convert right:", "float16", "65504", keeps=pair):
        om.cast(pair, jnp.float16)
    om.filter_jit(lambda: om.cast(pair, jnp.float16))()
    np.testing.assert_array_equal([pair.left, pair.right], [[1, np.inf], [1, np.nan]])


def test_a_number_that_overflows_its_field_raises():
    total = om.cast(Total(), jnp.float16, om.Buffer)
    for value in 1e5, np.array([1e300]):
        with refused(om.ObjmodError, "cannot hold", keeps=total):
            total.total = value
    total.total = float("inf")
    assert total.total == jnp.inf
