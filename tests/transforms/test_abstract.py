import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxpr_as_fun

import objmod as om
from objmod import nn
from tests.models import Box, Cell, Counter, Gain, Pair, f32, key, unchanged
from tests.transforms.once import MAIN, each

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def types_of(obj):
    return {path: (array.shape, array.dtype) for path, array in om.state(obj).items()}


@pytest.mark.parametrize(
    "trace", [om.filter_eval_shape, lambda fn, *args: om.filter_make_jaxpr(fn)(*args)]
)
def test_nothing_is_changed(trace):
    given, captured = Cell(key=key()), Pair(Cell(key=key()), [])

    def fn(cell, x):
        captured.right.append(Gain(om.filter_jit(captured.left)(cell(x))))
        return om.freeze(cell)

    with unchanged([given, captured]):
        trace(fn, given, SCALAR)


def test_eval_shape_builds_a_model_without_its_arrays():
    def build(width, *, key):
        layer = nn.Linear(width, width, key=key)
        return Pair([layer, om.freeze(layer, "bias")], Cell(key=key))

    abstract, real = om.filter_eval_shape(build, 2, key=key()), build(2, key=key())
    assert om.split(abstract)[0] == om.split(real)[0]
    assert types_of(abstract) == types_of(real)
    assert {type(leaf) for leaf in jax.tree.leaves(abstract)} == {jax.ShapeDtypeStruct}


def test_eval_shape_allocates_nothing():
    huge = om.filter_eval_shape(nn.Linear, 2**20, 2**20, key=key())
    x = jax.ShapeDtypeStruct((3, 2**20), jnp.float32)
    assert om.filter_eval_shape(huge, x).shape == (3, 2**20)
    gradient = om.filter_eval_shape(om.filter_grad(lambda m, x: m(x).sum()), huge, x)
    assert types_of(gradient) == types_of(huge)


def test_eval_shape_passes_static_values_through():
    result = om.filter_eval_shape(lambda x, fn: {"n": 3, "fn": fn, "y": fn(x)}, f32(1), fn=abs)
    assert (result["n"], result["fn"], result["y"].shape) == (3, abs, ())


def test_eval_shape_shows_a_returned_module_as_the_call_would_leave_it():
    box = Box()

    def fill():
        box.value = jnp.zeros(3)
        return box

    assert om.filter_eval_shape(fill).value.shape == (3,)
    assert box.value is None


@each(MAIN)
def test_eval_shape_changes_nothing_inside_a_transform(run):
    counter = Counter(2)

    def fn(x):
        return counter(x) + jnp.zeros(om.filter_eval_shape(counter, x).shape)

    assert (run(fn, f32(3)), counter.calls) == (6, 1)


def test_a_jaxpr_takes_the_arrays_of_modules_and_gives_their_writes():
    counter = Counter(2)
    jaxpr = om.filter_make_jaxpr(lambda x, name: counter(x))(f32(3), name="static")
    assert jaxpr.consts == []
    assert jaxpr_as_fun(jaxpr)(f32(3), f32(5), jnp.int32(7)) == [15, 8]
