"""Each transform takes what JAX's own takes, or refuses it by name."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.ode import odeint
from jax.sharding import AxisType

import objmod as om

NAMESAKES = {
    name: getattr(jax, name, None) or getattr(jax.lax, name, None)
    for name in [x.removeprefix("filter_") for x in om.__all__ if x.startswith("filter_")]
    if name != "sdeint"  # which has none
} | {"checkify": checkify.checkify, "odeint": odeint}
PAIRS = {name: (getattr(om, f"filter_{name}"), theirs) for name, theirs in NAMESAKES.items()} | {
    "defvjp": (om.filter_custom_vjp(abs).defvjp, jax.custom_vjp(abs).defvjp),
    "defjvp": (om.filter_custom_jvp(abs).defjvp, jax.custom_jvp(abs).defjvp),
}


def is_positional(parameter):
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


@pytest.mark.parametrize("name", PAIRS)
def test_every_option_is_taken_or_refused_by_name(name):
    ours, theirs = (inspect.signature(x).parameters for x in PAIRS[name])
    for option in theirs.values():
        if option.default is option.empty or option.name in ("f", "fun"):  # given by position
            continue
        if option.name not in ours:
            with pytest.raises(om.ObjmodError, match=rf"option {option.name}\.\n\w"):
                PAIRS[name][0](**{option.name: option.default})
        elif is_positional(ours[option.name]):
            assert [*ours].index(option.name) == [*theirs].index(option.name)


def test_a_jitted_function_has_the_methods_of_jax():
    ours, theirs = om.filter_jit(abs), jax.jit(abs)
    for following in (lambda f: f, lambda f: f.trace(jnp.ones(1)), lambda f: f.lower()):
        ours, theirs = following(ours), following(theirs)
        assert [x for x in dir(theirs) if x[0] != "_" and not hasattr(ours, x)] == []


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert a.dtype == jax.float0 or np.allclose(a, b)


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacfwd", "jacrev", "hessian"])
def test_holomorphic(name):
    ours, theirs = PAIRS[name]
    z = jnp.array(1 + 2j)
    found = ours(lambda gain: gain.value**3, holomorphic=True)(om.Shared(z))
    expected = theirs(lambda z: z**3, holomorphic=True)(z)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(expected))
    with pytest.raises(TypeError, match="holomorphic"):
        ours(lambda z: z**3)(z)


X, LABELS = jnp.arange(3.0), jnp.array([2, 0])


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacrev"])
def test_allow_int(name):
    def picked(x, labels):
        return x[labels] if name == "jacrev" else x[labels].sum()

    ours, theirs = (transform(picked, (1, 0), False, False, True) for transform in PAIRS[name])
    (*found, of_x), (*expected, wanted) = (jax.tree.leaves(f(X, LABELS)) for f in (ours, theirs))
    assert_same([*found[:-1], of_x], [*expected[:-1], wanted])
    assert (found[-1].shape, found[-1].dtype) == (expected[-1].shape, jax.float0)
    with pytest.raises(TypeError, match="int32"):
        PAIRS[name][0](picked, 1)(X, LABELS)


@pytest.mark.parametrize("labels", [LABELS, np.array([2, 0]), 1, np.int64(1), X > 0], ids=repr)
def test_vjp_takes_integers(labels):
    value, pullback = om.filter_vjp(lambda m, i: m.value[i].sum(), om.Shared(X), labels)
    expected, theirs = jax.vjp(lambda x, i: x[i].sum(), X, labels)
    gradient, of_labels = pullback(1.0)
    assert_same((value, gradient.value, of_labels), (expected, *theirs(1.0)))


def test_jvp_takes_float0_for_an_integer_and_refuses_a_float():
    tangents = X, np.zeros(2, jax.float0)
    assert_same(*[jvp(jnp.take, (X, LABELS), tangents, False) for jvp in PAIRS["jvp"]])
    with pytest.raises(om.StructureError, match="Primal 0"):
        om.filter_jvp(jnp.sin, (2,), (1.0,))
    assert om.filter_jvp(jnp.power, (3.0, 2), (1.0, 0.0)) == (9, 6)  # nothing is ignored


def test_jit_hands_on_its_options():
    def first(x, y):
        return x

    assert om.filter_jit(first, keep_unused=True).lower(X, X).compile().input_shardings[0][1]
    assert om.filter_jit(first).lower(X, X).compile().input_shardings[0][1] is None
    options = {"xla_embed_ir_in_executable": True}
    assert_same(om.filter_jit(first, inline=True, compiler_options=options)(X, X), X)
    with pytest.raises(Exception, match="no_such_option"):
        om.filter_jit(first, compiler_options={"no_such_option": 1})(X, X)


def test_eval_shape_trace_and_clear_cache():
    count, traces = om.Shared(0), []

    @om.filter_jit
    def step(x):
        traces.append(1)
        count.value += 1
        return {"x": x}

    assert step.eval_shape(jax.ShapeDtypeStruct((3,), X.dtype))["x"].shape == (3,)
    assert "add" in str(step.trace(X).jaxpr)
    assert count.value == 0
    step(X), step(X)
    before = len(traces)
    step.clear_cache()
    step(X), step(X)
    assert (len(traces), count.value) == (before + 1, 4)


def test_a_rebuilt_partial_of_a_filter_shares_its_trace():
    traces, parts = [], {"x": om.Shared(1.0), "y": om.Shared(2.0)}

    def total(filter, parts):
        traces.append(1)
        return sum(om.state(parts, filter).values())

    for name, expected in [("x*", 2), ("x*", 2), ("y*", 1), ("x*", 2)]:
        assert om.filter_jit(functools.partial(total, om.All(om.Not(name))))(parts) == expected
    assert len(traces) == 2


def test_make_jaxpr_takes_axes_and_returns_shapes():
    gain = om.Shared(2.0)

    def total(x):
        return {"sum": jax.lax.psum(gain.value * x, "i"), "gain": gain}

    jaxpr, shapes = om.filter_make_jaxpr(total, axis_env=[("i", 4)], return_shape=True)(X)
    assert "psum" in str(jaxpr)
    assert (shapes["sum"].shape, shapes["gain"].value.shape) == ((3,), ())


def test_checkpoint_takes_a_prevent_cse_for_each_argument():
    product = om.filter_checkpoint(jnp.multiply, prevent_cse=(True, False))
    assert jax.grad(product)(2.0, 3.0) == 3


@pytest.mark.parametrize("around", [lambda f: f, om.filter_jit, om.filter_checkpoint])
def test_an_equinox_state_is_an_argument_like_any_other(around):
    def run(vmap):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
        return jax.tree.leaves(vmap(norm, (0, None), (0, None), "batch")(X[:, None], state))

    assert_same(run(lambda *options: around(om.filter_vmap(*options))), run(jax.vmap))


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def test_spmd_axis_name():
    count, rows = om.Shared(0), jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("model"))

    def lane(x):
        count.value += 1
        return jax.lax.with_sharding_constraint(x, rows)

    result = om.filter_jit(om.filter_vmap(lane, spmd_axis_name="data"))(jnp.ones((2, 2)))
    assert (result.sharding.spec, count.value) == (jax.P("data", "model"), 1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_over_some_axes_and_nested(kind):
    with jax.set_mesh(mesh_of(kind)):
        x = jax.device_put(np.arange(8.0).reshape(4, 2), jax.P("data", "model"))
        gain = om.Shared(jax.device_put(np.array([1.0, 10.0]), jax.P("model")))
        total = om.Shared(0.0)

        @om.filter_shard_map(in_specs=jax.P("data"), out_specs=jax.P("data"), axis_names={"data"})
        def outer(x):
            assert x.shape == (2, 2)
            rows, columns = om.Shared(gain.value * x), jax.P(None, "model")

            @om.filter_shard_map(in_specs=columns, out_specs=jax.P(), axis_names={"model"})
            def inner(x):
                assert x.shape == (2, 1)
                return jax.lax.psum(x, "model") + rows.value

            total.value += jax.lax.psum(rows.value.sum(), "data")
            return inner(x)

        result = om.filter_jit(outer)(x)
    scaled = np.asarray(x) * [1, 10]
    np.testing.assert_allclose(result, np.asarray(x).sum(1, keepdims=True) + scaled)
    assert total.value == scaled.sum()


def test_shard_map_infers_specs_on_explicit_axes():
    def shapes(gain, x):
        return jnp.array([*gain.value.shape, *x.shape])

    mapped = om.filter_shard_map(shapes, out_specs=jax.P())
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        gain = om.Shared(jax.device_put(np.ones(6), jax.P("model")))
        assert mapped(gain, jax.device_put(np.ones((4, 2)), jax.P("data"))).tolist() == [3, 2, 2]
    with jax.set_mesh(mesh_of(AxisType.Auto)), pytest.raises(om.StructureError, match="in_specs"):
        mapped(om.Shared(X), X)
