"""Solves under maps, meshes, export and JAX's tools."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify
from jax.sharding import AxisType

import objmod as om
from objmod import nn
from objmod.ode import backward
from tests.models import Gain, Noisy, key
from tests.ode.problems import assert_near, decay, solve, van_der_pol
from tests.sharding.meshes import make_mesh

X = np.arange(1, 9, dtype=np.float32)


@pytest.mark.full_run
def test_each_lane_has_the_steps_and_the_result_that_it_has_alone(x64):
    def lane(y0, damping, tol):
        ys, stats = solve(van_der_pol, y0, [0, 1, 4], damping, tol=tol, stats=True)
        return ys, stats[:4]

    y0s, dampings, tols = np.array([[2.0, 0], [0.1, 0]]), np.array([0.5, 4, 9]), [1e-3, 1e-6]
    mapped = jax.vmap(jax.vmap(lane, (0, None, 0)), (None, 0, None))(y0s, dampings, np.array(tols))
    alone = [
        lane(y0, damping, tol) for damping in dampings for y0, tol in zip(y0s, tols, strict=True)
    ]
    assert_near(mapped, jax.tree.map(lambda *x: np.reshape(x, (3, 2, *x[0].shape)), *alone), 1e-11)
    assert len(set(mapped[1][1].ravel().tolist())) > 4


@pytest.mark.full_run
def test_gradients_through_nested_maps_of_shared_and_mapped_arguments():
    def gradients(end):
        def loss(shared, by_row, by_column):
            rows = jax.vmap(jax.vmap(end, (None, None, 0)), (None, 0, None))
            return jnp.sum(rows(shared, by_row, by_column) ** 2)

        each = jax.vmap(jax.grad(loss, (0, 1, 2)), (None, None, 1))
        return jax.jit(each)(0.5, X[:2] / 4, X[:6].reshape(3, 2) / 8)

    found = gradients(lambda a, b, c: solve(decay, c, [0, 1], a * b + c)[-1])
    assert_near(found, gradients(lambda a, b, c: c * jnp.exp(-a * b - c)), 1e-5)


@pytest.mark.full_run
def test_pullbacks_may_be_mapped_apart_from_their_solves():
    def pullback(rate):
        return jax.vjp(lambda rate: solve(decay, 1.0, [0, 1], rate)[-1], rate)[1]

    found = jax.jit(lambda: jax.vmap(lambda fn: fn(1.0))(jax.vmap(pullback)(X[:2])))()
    assert_near(found, -np.exp(-X[:2]), 1e-5)


def test_no_lane_holds_a_gradient_of_a_shared_weight():
    def loss(weight, y0s):
        def lane(y0):
            return solve(lambda y, t: jnp.tanh(y @ weight), y0, [0, 1], checkpoints=3)[-1]

        return om.filter_vmap(om.filter_jit(lane))(y0s).sum()

    text = jax.jit(jax.grad(loss)).lower(jnp.ones((9, 9)), jnp.ones((5, 9))).as_text()
    assert "3x9xf32" in text  # the checkpoints
    assert not any(shape in text for shape in ("5x9x9x", "9x5x9x", "9x9x5x"))


@pytest.mark.full_run
def test_a_collective_makes_the_lanes_one_system():
    def mapped(rates):
        def lane(y0, rate):
            return solve(lambda y, t: rate * (jax.lax.pmean(y, "i") - y), y0, [0, 1])[-1]

        return jnp.sum(jax.vmap(lane, axis_name="i")(X[:3], rates) ** 2)

    def whole(rates):
        return jnp.sum(jax.scipy.linalg.expm(rates[:, None] * (1 / 3 - np.eye(3))).dot(X[:3]) ** 2)

    rates = np.float32([0.1, 1, 30])
    assert_near(jax.jit(jax.value_and_grad(mapped))(rates), jax.value_and_grad(whole)(rates), 1e-4)


def test_a_field_may_ask_for_its_lane():
    def lane():
        return solve(lambda y, t: -y * jax.lax.axis_index("i"), 1.0, [0, 1])[-1]

    assert_near(jax.vmap(lane, axis_name="i", axis_size=3)(), np.exp(-np.arange(3)), 1e-5)


def end(gain, x):
    """With a rate that differs between lanes and devices, so that their steps do too."""
    return solve(lambda y, t: gain(x) * y, jnp.ones_like(x), [0, 0.5, 1], throw=True)[-1]


def assert_right(run, x):
    value, gradient = om.filter_jit(om.filter_value_and_grad(lambda g: run(g, x).sum()))(Gain(-0.5))
    assert_near((value, gradient.w), (np.exp(-X / 2).sum(), (X * np.exp(-X / 2)).sum()), 1e-5)


@pytest.mark.parametrize("run", [end, om.filter_vmap(end, (None, 0))], ids=["system", "lanes"])
@pytest.mark.full_run
def test_a_state_on_explicit_axes(run):
    with jax.set_mesh(make_mesh(AxisType.Explicit, x=2)):
        assert_right(run, jax.device_put(X, P("x")))


@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.full_run
def test_each_device_takes_its_own_steps(check_vma):
    def on_device(gain, x):
        return solve(lambda y, t: gain(x) * y, jnp.ones(4), [0, 0.5, 1], throw=True)[-1]

    run = om.filter_shard_map(
        on_device, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=check_vma
    )
    with jax.set_mesh(make_mesh(AxisType.Explicit, x=2)):
        assert_right(run, jax.device_put(X, P("x")))


@pytest.mark.leaks_by_itself
@pytest.mark.full_run
def test_devices_that_exchange_values_share_their_steps():
    def loss(rate):
        def on_device(x):
            return solve(lambda y, t: rate * (jax.lax.pmean(y, "x") - y), x, [0, 1])[-1]

        return jax.shard_map(on_device, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(y0)[0]

    mesh, y0 = make_mesh(AxisType.Auto, x=2), np.float32([0, 200])
    assert_near(jax.jit(jax.value_and_grad(loss))(1.0), (100 - 100 / np.e, 100 / np.e), 1e-5)


@pytest.mark.full_run
def test_a_solve_and_its_gradient_export_with_symbolic_lanes_and_times():
    def loss(rate, y0s, ts):
        return jax.vmap(lambda y0: solve(decay, y0, ts, rate))(y0s).sum()

    lanes, times = jax.export.symbolic_shape("lanes, times")
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(), (lanes,), (times,)]]
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss)))(*shapes)
    assert "custom_call @xla_ffi_python" not in exported.mlir_module()
    for ts in (X[:4] - 1, X[:1] - 1):
        exact = 6 * np.exp(-ts).sum(), -6 * (ts * np.exp(-ts)).sum()
        assert_near(exported.call(1.0, X[:3], ts), exact, 1e-5)


@pytest.mark.full_run
def test_a_solve_in_a_checkpointed_scan():
    def loss(gain):
        step = om.filter_checkpoint(
            lambda y, _: (solve(lambda y, t: gain(y), y, [0, 0.5])[-1], None)
        )
        return om.filter_scan(step, 1.0, length=4)[0]

    assert_near(om.filter_jit(om.filter_grad(loss))(Gain(-0.5)).w, 2 / np.e, 1e-5)


@pytest.mark.full_run
def test_jaxs_debugging_modes_find_nothing_wrong():
    noisy = Noisy(-1)
    with (
        jax.debug_nans(True),
        jax.debug_key_reuse(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        gradient = om.filter_grad(lambda y0: solve(lambda y, t: noisy(y), y0, [0, 0.5, 1]).sum())
        assert_near(gradient(1.0), 1 + np.exp(-0.5) + np.exp(-1), 1e-5)
    with jax.disable_jit():
        assert_near(solve(decay, 1.0, [0, 0.1], tol=1e-3)[-1], np.exp(-0.1), 1e-5)


@pytest.mark.leaks_by_itself
def test_checkify_sees_the_checks_in_a_field():
    def field(y, t):
        checkify.check(y > 0, "y is {}", y)
        return -1.0

    checked = jax.jit(checkify.checkify(lambda y0: solve(field, y0, [0, 1])[-1]))
    error, y = checked(3.0)
    assert_near(y, 2, 1e-5)
    assert error.get() is None
    assert checked(0.5)[0].get().startswith("y is -")


@pytest.mark.leaks_by_itself
@pytest.mark.full_run
def test_checkifys_automatic_checks_see_inside_a_field():
    def field(y, t):
        return jnp.arange(3.0)[t.astype(int)] + jnp.log(y) * 0 - 1

    def run(y0, end):
        return solve(field, y0, jnp.stack([0, end]))[-1]

    checked = jax.jit(checkify.checkify(run, checkify.automatic_checks))
    assert checked(3.0, 2.5)[0].get() is None
    assert "out-of-bounds" in checked(3.0, 3.5)[0].get()
    assert "primitive: log" in checked(0.5, 2.5)[0].get()


@pytest.mark.parametrize("flag", ["jax_custom_vjp3", "jax_remat3"])
@pytest.mark.leaks_by_itself
@pytest.mark.full_run
def test_a_gradient_under_the_defaults_that_jax_has_announced(flag):
    def end(rate):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, bar: (bar,))
        field = jax.checkpoint(lambda y, t: -same(rate * y) * (t < 1))
        return solve(field, 1.0, [0, 2])[-1]

    old = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert_near(jax.grad(end)(1.0), -1 / np.e, 1e-5)
    finally:
        jax.config.update(flag, old)


def dose_and_event(gain, x):
    event = om.Event(lambda y, t: t - 0.25, lambda y, t: 2 * y, max_events=2)
    options = {"breaks": [0.5], "at_break": lambda y, i: y / 2, "event": event}
    return solve(lambda y, t: gain(x) * y * (t < 1), jnp.ones_like(x), [0, 2], **options)[-1]


def fixed_steps(gain, x):
    field = lambda y, t: gain(x) * y  # noqa: E731
    return om.filter_odeint(field, jnp.ones_like(x), [0, 1], method="rk4", steps=64)[-1]


def no_noise(gain, x):
    options = {"steps": 1024, "key": key(), "method": "heun"}
    drift, diffusion = lambda y, t: gain(x) * y, lambda y, t: 0 * y
    return om.filter_sdeint(drift, diffusion, jnp.ones_like(x), [0, 1], **options)[-1]


@pytest.mark.parametrize("run", [dose_and_event, fixed_steps, no_noise])
@pytest.mark.leaks_by_itself
@pytest.mark.full_run
def test_each_kind_of_equation_exports_with_its_gradient_on_each_device(run):
    def loss(rate, x):
        mapped = om.filter_shard_map(run, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
        return mapped(Gain(rate), x).sum()

    mesh = make_mesh(AxisType.Auto, x=2)
    x = jax.device_put(X, jax.NamedSharding(mesh, P("x")))
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss)))(-0.5, x)
    assert_near(exported.call(-0.5, x), (np.exp(-X / 2).sum(), (X * np.exp(-X / 2)).sum()), 1e-5)


@pytest.mark.full_run
def test_a_cde_exports_with_a_symbolic_length():
    def end(ts, xs):
        return nn.NeuralCDE(lambda y: y[:, None], "cubic")(jnp.ones(1), ts, xs[:, None])[-1, 0]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n", constraints=["n >= 3"]), np.float32)
    assert_near(jax.export.export(jax.jit(end))(shape, shape).call(X, X / 7), np.e, 1e-4)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 1e-5)])
@pytest.mark.full_run
def test_x64_may_be_on_for_just_one_block_of_a_jitted_function(dtype, tol):
    def end(rate):
        return solve(decay, dtype(1), dtype([0, 0.5, 1]), rate, tol=tol, throw=True)[-1]

    @jax.jit
    def errors(rates):
        with jax.enable_x64(True):
            ends, slopes = jax.vmap(jax.value_and_grad(end))(rates.astype(dtype))
            exact = jnp.exp(-rates.astype(dtype))
            return jnp.stack([ends - exact, slopes + exact]).astype(np.float32)

    assert_near(errors(X[:2]), np.zeros((2, 2)), 10 * tol)


@pytest.mark.full_run
def test_a_mapped_gradient_traces_its_backward_pass_once(monkeypatch):
    gradient, traces = backward.gradient, []
    monkeypatch.setattr(backward, "gradient", lambda *given: traces.append(1) or gradient(*given))
    jax.jit(jax.vmap(jax.grad(lambda rate: solve(decay, 1.0, [0, 1], rate)[-1]))).lower(X)
    assert len(traces) == 1


@pytest.mark.full_run
def test_a_float32_layer_has_float32_gradients_under_x64(x64):
    layer = nn.NeuralODE(nn.Linear(2, 2, key=key()), autonomous=True)
    grads = om.filter_grad(lambda layer: layer(jnp.ones(2, jnp.float32)).sum())(layer)
    assert {array.dtype for array in om.state(grads).values()} == {np.dtype("float32")}
