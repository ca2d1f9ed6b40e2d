"""JAX's tools for debugging, through our transforms."""

import io
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.ode import odeint

import objmod as om
from objmod import nn

X = jnp.array([1.0, 2.0])
MESH = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))


class Log(om.Module):
    calls: jax.Array = om.buffer(default=0)

    def __call__(self, x):
        self.calls += 1
        return jnp.log(x)


def on_mesh(fn):
    return om.filter_shard_map(fn, mesh=MESH, in_specs=jax.P("x"), out_specs=jax.P("x"))


def first_of(transform):
    return lambda fn: lambda x: transform(fn, x)[0]


# Each gives what the function would.
TRANSFORMS = {
    "jit": om.filter_jit,
    "donating jit": om.filter_jit(donate=True),
    "nested jit": lambda fn: om.filter_jit(om.filter_jit(fn)),
    "vmap": om.filter_vmap,
    "vmap of jit": lambda fn: om.filter_vmap(om.filter_jit(fn)),
    "checkpoint": om.filter_checkpoint,
    "jit of checkpoint": lambda fn: om.filter_jit(om.filter_checkpoint(fn)),
    "shard_map": on_mesh,
    "compiled": lambda fn: lambda x: om.filter_jit(fn).lower(x).compile()(x),
    "vjp of jit": first_of(lambda fn, x: om.filter_vjp(om.filter_jit(fn), x)),
    "jvp": first_of(lambda fn, x: om.filter_jvp(fn, (x,), (x,))),
    "checkify": lambda fn: lambda x: om.filter_checkify(fn)(x)[1],
    "scan": lambda fn: lambda x: om.filter_scan(lambda c, x: (c, fn(x)), None, x[None])[1][0],
    "jit of cond": lambda fn: om.filter_jit(lambda x: om.filter_cond(x[0] != 0, fn, jnp.sin, x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_disable_jit_changes_no_result(name):
    model = Log()
    fn = TRANSFORMS[name](model)
    fn(X), fn(X)
    with jax.disable_jit():
        np.testing.assert_allclose(fn(X), np.log(X), 1e-6)
    assert model.calls == 3


@pytest.mark.parametrize("name", ["jit", "nested jit", "checkpoint", "jit of checkpoint"])
def test_disable_jit_gives_concrete_jax_arrays_even_after_a_warm_call(name):
    seen = []

    def double(x):
        seen.append(x.at[0].get().item() if jax.config.jax_disable_jit else None)
        return 2 * x

    fn = TRANSFORMS[name](double)
    fn(np.ones(2)), fn(np.ones(2))
    with jax.disable_jit():
        fn(np.ones(2))
    assert seen[-1] == 1


def test_derivatives_and_their_rules_work_under_disable_jit():
    flipped, doubled = om.filter_custom_vjp(lambda x: x), om.filter_custom_jvp(lambda x: x)
    flipped.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    doubled.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
    model = Log()
    with jax.disable_jit():
        assert om.filter_grad(om.filter_jit(lambda x: flipped(doubled(model(x)))))(2.0) == -1
        assert om.filter_hessian(om.filter_checkpoint(model))(2.0) == -0.25
        assert om.filter_eval_shape(om.filter_jit(model), X).shape == (2,)
    assert model.calls == 2


@pytest.mark.full_run(but=["jit", "scan"])
@pytest.mark.parametrize("mode", ["first", "warm", "disable_jit"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_debug_nans_gives_the_line_and_the_path_and_changes_nothing(name, mode):
    log = Log()
    model = nn.Sequential(nn.Identity(), log)
    fn, calls = TRANSFORMS[name](lambda x: model(x)), 2 * (mode == "warm")
    with jax.debug_nans(True), jax.disable_jit(mode == "disable_jit"):
        for _ in range(calls):
            fn(X)
        with pytest.raises(FloatingPointError, match="nan") as caught:
            fn(-X)
    assert log.calls == calls
    assert "return jnp.log(x)" in "".join(traceback.format_exception(caught.value))
    if name != "checkify":  # which runs only a jaxpr
        assert any(".layers.1 (Log)" in note for note in caught.value.__notes__)


def test_a_nan_in_the_backward_pass_has_the_line_that_it_differentiates():
    def norm(x):
        return jnp.sqrt((x**2).sum())

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        om.filter_jit(om.filter_grad(norm))(0 * X)
    assert "return jnp.sqrt" in "".join(traceback.format_exception(caught.value))


def test_debug_infs():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="inf") as caught:
        om.filter_jit(Log())(0 * X)
    assert "return jnp.log(x)" in "".join(traceback.format_tb(caught.tb))


def in_while(fn):
    return lambda x: om.filter_while_loop(lambda x: x[0] > 0, fn, x)


@pytest.mark.leaks_by_itself  # the debugger keeps the frames
@pytest.mark.parametrize(
    "transform",
    [TRANSFORMS[x] for x in ("jit", "nested jit", "scan", "jit of cond", "shard_map")] + [in_while],
)
def test_a_breakpoint_stops_shows_values_and_goes_on(transform):
    model, typed, shown = Log(), io.StringIO("p y.tolist(), int(model.calls)\nc\n"), io.StringIO()

    def stop(x):
        y = model(x)
        jax.debug.breakpoint(backend="cli", stdin=typed, stdout=shown)
        return y

    assert transform(stop)(jnp.ones(2)).tolist() == [0, 0]
    jax.effects_barrier()
    assert "([0.0, 0.0], 1)" in shown.getvalue()
    assert model.calls == 1


@pytest.mark.parametrize(
    "checked",
    [
        om.filter_checkify,
        lambda fn, errors: om.filter_jit(om.filter_checkify(fn, errors)),
        lambda fn, errors: om.filter_checkify(errors=errors)(om.filter_jit(fn)),
        lambda fn, errors: om.filter_jit(om.filter_checkify(TRANSFORMS["scan"](fn), errors)),
        lambda fn, errors: om.filter_vmap(om.filter_checkify(fn, errors)),
    ],
)
def test_checkify_gives_the_error_and_makes_the_writes(checked):
    model = Log()

    def small_log(x):
        checkify.check(jnp.all(x < 5), "too large")
        return model(x)

    fn = checked(small_log, checkify.user_checks | checkify.nan_checks)
    for x, message in (X, "None"), (-X, "nan generated by primitive: log"), (9 * X, "too large"):
        error, y = fn(x)
        assert message in str(error.get())
        np.testing.assert_allclose(y, jnp.log(x), 1e-6)
    assert model.calls == 3


@pytest.mark.leaks_by_itself
def test_an_escaped_tracer_gets_one_note():
    kept = []
    jax.jit(lambda x: kept.append(x))(X)
    with pytest.raises(jax.errors.UnexpectedTracerError) as caught:
        om.filter_jit(om.filter_vmap(lambda x: x * kept[0]))(X)
    (note,) = [note for note in caught.value.__notes__ if "Likely cause" in note]
    assert "om.filter_scan" in note and "docs/debugging.md" in note


@pytest.mark.leaks_by_itself
def test_an_error_in_plain_odeint_names_ours():
    def loss(gain):
        return odeint(lambda y, t, gain, f: f(gain.value * y), X, X, gain, jnp.tanh).sum()

    with pytest.raises(TypeError) as caught:
        om.filter_grad(loss)(om.Shared(1.0))
    assert any("Use om.filter_odeint" in note for note in caught.value.__notes__)
