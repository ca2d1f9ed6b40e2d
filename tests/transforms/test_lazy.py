import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Pair,
    assert_same,
    f32,
    key,
    keys,
    refused,
    unchanged,
)
from tests.transforms.once import ONCE, each


def build_gain(x, *, key):
    return Gain(jax.random.uniform(key, x.shape))


def lazy_gain(seed=0):
    return nn.Lazy(build_gain, key=key(seed))


def test_build_gets_shapes_and_the_key_and_is_then_dropped():
    seen = []

    def build(*shapes, key):
        seen.append(shapes)
        return Adder(key)

    class Adder(Box):
        def __call__(self, x, y, *, scale):
            return scale * (x.sum() + y["a"])

    lazy, inputs = nn.Lazy(build, key=key(3)), (jnp.ones(2, jnp.bfloat16), {"a": jnp.int32(1)})
    assert om.materialize(lambda *xs: lazy(*xs, scale=2), *inputs)(*inputs) == 6
    struct = jax.ShapeDtypeStruct
    assert seen[-1] == (struct((2,), jnp.bfloat16), {"a": struct((), jnp.int32)})
    assert lazy.layer.value == key(3)
    assert (lazy.build, list(om.state(lazy))) == (None, ["layer.value"])


def test_lazy_linear_is_the_linear_of_that_size():
    model = nn.Sequential(nn.LazyLinear(3, key=key(0)), jnp.tanh, nn.LazyLinear(1, key=key(1)))
    assert om.materialize(model, jax.ShapeDtypeStruct((5, 2), jnp.float32)) is model
    assert_same(model.layers[0].layer, nn.Linear(2, 3, key=key(0)))
    assert_same(model.layers[2].layer, nn.Linear(3, 1, key=key(1)))


def by_custom_rule(lazy, x):
    custom = om.filter_custom_jvp(lambda lazy, x: lazy(x))
    custom.defjvp(lambda primals, tangents: (custom(*primals), tangents[1]))
    return custom(lazy, x)


ROUTES = ONCE | {
    "jax.jit capture": lambda lazy, x: jax.jit(lambda x: lazy(x))(x),
    "jax.jit argument": jax.jit(lambda lazy, x: lazy(x)),
    "jax.lax.scan": lambda lazy, x: jax.lax.scan(lambda x, _: (lazy(x), None), x, length=2)[0],
    "jax.vmap": lambda lazy, x: jax.vmap(lambda x: lazy(x))(jnp.stack([x, x])),
    "jax.grad": lambda lazy, x: jax.grad(lambda x: lazy(x))(x),
    "filter_jit argument": om.filter_jit(lambda lazy, x: lazy(x)),
    "filter_grad argument": om.filter_grad(lambda lazy, x: lazy(x)),
    "carry": lambda lazy, x: om.filter_scan(lambda m, _: (m, m(x)), lazy, length=2),
    "custom rule": by_custom_rule,
    "pure": lambda lazy, x: om.pure(lazy)(x),
    "clone": lambda lazy, x: om.clone(lazy)(x),
    "eval_shape": lambda lazy, x: om.filter_eval_shape(lazy, x).shape,
    "odeint": lambda lazy, x: om.filter_odeint(lambda y, t: lazy(y), x, [0, 1]),
}


@each(ROUTES)
def test_a_lazy_is_built_through_any_transform(run):
    for seed in (0, 1):  # the second time, a long-lived function has a trace cached
        lazy = lazy_gain(seed)
        om.materialize(lambda x, lazy=lazy: run(lazy, x), f32(1))
        assert_same(lazy.layer, build_gain(f32(1), key=key(seed)))


def test_no_other_state_changes_and_the_new_layer_is_fresh():
    cell, unreached = Cell(key=key()), lazy_gain()
    lazy = nn.Lazy(lambda x, key: Cell(key=key), key=key(1))
    model = Pair(nn.Sequential(cell, lazy, lazy), unreached)
    with unchanged([cell, unreached]):
        om.materialize(model.left, f32(1))
    assert_same(lazy.layer, Cell(key=key(1)))
    with unchanged(model):
        om.materialize(model.left, f32(1))


@pytest.mark.parametrize("run", [lambda fn, x: fn(x), ONCE["jit"], ONCE["scan"]])
def test_calling_an_unbuilt_lazy_raises(run):
    model = nn.Sequential(Counter(), nn.LazyLinear(1, key=key()))
    with refused(om.ObjmodError, "LazyLinear", "om.materialize", keeps=model.layers[1]):
        run(model, f32([1]))


def test_a_jitted_function_that_was_dry_run_then_uses_the_built_layer():
    lazy, other = lazy_gain(), lazy_gain(1)
    call = om.filter_jit(lambda lazy, x: lazy(x))
    om.materialize(call, lazy, f32(1))
    assert call(lazy, f32(1)) == lazy.layer.w
    with refused(om.ObjmodError, "om.materialize", keeps=other):
        call(other, f32(1))


@pytest.mark.parametrize("vmap", [om.filter_vmap, jax.vmap])
def test_materialize_works_under_vmap_over_keys(vmap):
    def build(key):
        return om.materialize(nn.Lazy(build_gain, key=key), jnp.ones(3))

    assert_same(vmap(build)(keys(2)).layer, vmap(lambda k: build_gain(jnp.ones(3), key=k))(keys(2)))


@pytest.mark.parametrize("how", ["vmap", "scan"])
def test_a_stack_of_lazy_layers_is_built_replica_by_replica(how):
    stack = om.filter_vmap(lambda key: nn.Lazy(build_gain, key=key))(keys(2))
    run = {
        "vmap": lambda x: om.filter_vmap(lambda layer: layer(x))(stack),
        "scan": lambda x: om.filter_scan(lambda x, layer: (layer(x), None), x, stack),
    }[how]
    om.materialize(run, jnp.ones(3))
    assert_same(stack.layer, jax.vmap(lambda k: build_gain(jnp.ones(3), key=k))(keys(2)))


def test_materialize_under_jit_comes_back():
    lazy = lazy_gain()
    om.filter_jit(om.materialize)(lazy, f32(1))
    assert_same(lazy.layer, build_gain(f32(1), key=key()))


def test_a_built_layer_may_hold_lazy_layers():
    lazy = nn.Lazy(lambda x, key: nn.Sequential(nn.Lazy(build_gain, key=key)), key=key())
    om.materialize(lazy, f32(1))
    assert_same(lazy.layer.layers[0].layer, build_gain(f32(1), key=key()))


def test_a_layer_built_in_eval_mode_is_in_eval_mode():
    lazy = nn.Lazy(lambda x, key: nn.Dropout(0.5, key=key), key=key()).eval()
    assert om.materialize(lazy, f32(1))(f32(1)) == 1


def test_a_dry_run_that_fails_builds_nothing():
    model = nn.Sequential(lazy_gain(), lambda x: 1 / 0)
    with unchanged(model), pytest.raises(ZeroDivisionError):
        om.materialize(model, f32(1))
    with refused(om.ObjmodError, "om.materialize"):
        model(f32(1))


def test_one_lazy_cannot_take_inputs_of_two_sizes():
    lazy = nn.LazyLinear(1, key=key())
    with unchanged(lazy), pytest.raises((TypeError, ValueError)):
        om.materialize(lambda: lazy(jnp.ones(2)) + lazy(jnp.ones(3)))
