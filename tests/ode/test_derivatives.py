"""The derivatives of solves, in both modes and to higher orders."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.scipy.linalg import expm

import objmod as om
from objmod import nn
from objmod.ode.tape import Record, Tape
from tests.models import Gain, key
from tests.ode.problems import (
    STANDARD,
    assert_near,
    by_fixed_steps,
    decay,
    jacobian_by_scipy,
    solve,
    van_der_pol,
)


@pytest.mark.parametrize("name", ["Lorenz", "discontinuous"])
@pytest.mark.full_run
def test_both_modes_match_scipy_and_each_other(name, x64):
    fn, y0, parameter, ts = STANDARD[name]

    def path(point):
        return solve(fn, point[:-1], ts, point[-1], tol=1e-10)

    point, exact = np.array([*y0, parameter]), jacobian_by_scipy(fn, y0, parameter, ts)
    forward, reverse = (jax.jit(mode(path))(point) for mode in (jax.jacfwd, jax.jacrev))
    assert_near(forward, exact, 1e-6)
    assert_near(reverse, forward, 1e-9)


def growth(point):
    """y' = a t y from y0, at three times. All five are in `point`."""
    return solve(lambda y, t, a: a * t * y, point[0], point[2:], point[1], tol=1e-11)


def exact_growth(point):
    return point[0] * jnp.exp(point[1] * (point[2:] ** 2 - point[2] ** 2) / 2)


@pytest.mark.parametrize(("outer", "inner"), [(jax.jacrev, jax.jacfwd), (jax.jacfwd, jax.jacrev)])
@pytest.mark.full_run
def test_second_derivatives_in_y0_an_argument_and_the_times(outer, inner, x64):
    def second(fn):
        return jax.jit(outer(inner(lambda point: jnp.sin(fn(point)).sum())))

    point = np.array([0.7, -0.8, 0.2, 0.9, 1.5])
    assert_near(second(growth)(point), second(exact_growth)(point), 1e-5)


@pytest.mark.full_run
def test_a_third_derivative(x64):
    def end(rate):
        return solve(decay, 1.0, [0, 2], rate, tol=1e-9)[-1]

    assert_near(jax.jit(jax.grad(jax.grad(jax.grad(end))))(0.5), -8 / np.e, 1e-7)


@pytest.mark.full_run
def test_padded_and_reversed_lanes_have_the_right_gradients(x64):
    times = [[0, 0.5, 1], [0, 0.5, 0.5], [1, 1, 2], [1, 1, 1], [1.5, 1, 0.2]]
    points = np.array([[0.7, -0.8, *ts] for ts in times])

    def gradients(fn):
        return jax.jit(jax.grad(lambda x: jnp.sum(jax.vmap(fn)(x) * np.array([1, 2, 4]))))(points)

    assert_near(gradients(growth), gradients(exact_growth), 1e-7)


@pytest.mark.full_run
def test_thousands_of_steps_with_few_checkpoints(x64):
    def end(point, checkpoints):
        ys, stats = solve(
            van_der_pol,
            point[:2],
            [0, 9, 20],
            point[2],
            hmax=0.008,
            checkpoints=checkpoints,
            stats=True,
        )
        return ys.sum(), stats.steps

    exact = jacobian_by_scipy(van_der_pol, [2.0, 0], 1.0, [0, 9, 20]).sum((0, 1))
    point = np.array([2.0, 0, 1])
    few, steps = jax.jit(jax.grad(functools.partial(end, checkpoints=4), has_aux=True))(point)
    assert steps >= 2500
    assert_near(few, exact, 1e-8)


@pytest.mark.full_run
def test_the_checkpoints_do_not_change_a_gradient_of_uneven_lanes(x64):
    def loss(damping, y0s, checkpoints):
        def lane(y0):
            return solve(van_der_pol, y0, [0, 1, 5], damping, tol=1e-3, checkpoints=checkpoints)

        return jnp.sum(jax.vmap(lane)(y0s) ** 2)

    y0s = np.array([[2.0, 0], [0.01, 0], [-4, 3]])
    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    one, all_of_them = (gradient(3.0, y0s, count) for count in (1, 200))
    assert_near(one, all_of_them, 1e-10)


@pytest.mark.parametrize(("steps", "most"), [(8, 0), (30, 1), (110, 2), (320, 3)])
def test_each_step_is_recomputed_only_a_few_times(steps, most):
    # With 8 records, r recomputations of each step serve comb(8 + r, r + 1) steps.
    def advance(tape, first, end):
        def step(number, tape):
            return tape.with_top(Record([], number, number, number > 0, [])).pushed(
                number < end - 1
            )

        return jax.lax.fori_loop(first, end, step, tape)

    zero, counts = jnp.int32(0), np.zeros(steps, int)
    advance, top = jax.jit(advance), jax.jit(lambda tape: tape.top().t)
    tape = advance(Tape.blank([], zero, 8, 0), 0, steps)
    for end in range(steps, 0, -1):
        first = int(top(tape))
        counts[first + 1 : end] += 1
        tape = advance(tape, first, end)
        assert top(tape) == end - 1
        tape = tape._replace(depth=tape.depth - 1)
    assert (counts.max(), tape.depth) == (most, 0)


@pytest.mark.full_run
def test_strong_damping_leaves_the_gradient_right():
    mlp = nn.MLP(2, 2, 8, 1, jnp.tanh, key=key())

    def gradient(solver, rate):
        def loss(mlp, y0):
            return solver(lambda y, t: mlp(y) - jnp.stack([rate, 1]) * y, y0).sum()

        found = om.filter_grad(loss, (0, 1))(mlp, jnp.ones(2))
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(found)])

    ours = functools.partial(gradient, lambda fn, y0: solve(fn, y0, [0, 1], tol=1e-5)[-1])
    fixed = functools.partial(gradient, lambda fn, y0: by_fixed_steps(fn, y0, 1.0, 4000))
    rates = jnp.array([20.0, 1000.0])
    found, expected = (om.filter_jit(om.filter_vmap(fn))(rates) for fn in (ours, fixed))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.all(errors < 1e-3), errors


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.full_run
def test_the_derivative_is_right_in_directions_that_y_does_not_take(mode):
    def jacobian(matrix, y0):
        return mode(lambda y0: solve(lambda y, t: matrix @ y, y0, [0, 2], tol=1e-5)[-1])(y0)

    cases = [
        ([[-20, 0], [0, 1]], [0, 0]),  # at rest
        ([[0, 9], [-9, 0]], [0, 0]),
        ([[-0.1, 0], [0, -30]], [1, 0]),  # one component at rest
        ([[-15.5, 15], [15, -15.5]], [1, 1]),  # on an axis of symmetry
    ]
    matrices, y0s = (np.array(part, np.float32) for part in zip(*cases, strict=True))
    assert_near(jax.jit(jax.vmap(jacobian))(matrices, y0s), expm(2 * matrices), 5e-4)


@pytest.mark.full_run
def test_the_gradient_is_right_for_a_large_state_at_rest():
    def loss(y0):
        return solve(lambda y, t: -20 * y, y0, [0, 0.25], tol=1e-5)[-1].sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros(20_000)), np.exp(-5), rtol=1e-3)


@pytest.mark.full_run
def test_a_gradient_through_relu_takes_the_steps_of_the_plain_solve():
    def loss(mlp):
        y0 = jax.random.normal(key(), (8, 4))
        ys, stats = solve(lambda y, t: 4 * mlp(y), y0, [0, 1], tol=1e-5, stats=True)
        return ys.sum(), stats.steps

    mlp = nn.MLP(4, 4, 16, 1, jax.nn.relu, key=key())
    _, _, steps = om.filter_vjp(loss, mlp, has_aux=True)
    assert 10 < steps <= 1.2 * loss(mlp)[1]


@pytest.mark.full_run
def test_the_gradient_is_right_where_a_resting_part_has_a_weight_or_a_jacobian_that_swings():
    def end(gain, start):
        def field(y, t):
            return -y[0], gain(jnp.cos(40 * t)), jnp.cos(30 * t) * y[2]

        return sum(y[-1] for y in solve(field, (1.0, 0.0, start), [0, 3]))

    by_gain, by_start = om.filter_grad(end, (0, 1))(Gain(0), 0.0)
    assert_near((by_gain.w, by_start), (np.sin(120) / 40, np.exp(np.sin(90) / 30)), 5e-5)


@pytest.mark.full_run
def test_forward_transforms_of_a_module():
    def end(gain):
        return solve(lambda y, t: gain(y), 1.0, [0, 2])[-1]

    _, tangent = om.filter_jvp(end, (Gain(-0.5),), (Gain(1),))
    assert_near((tangent, om.filter_hessian(end)(Gain(-0.5)).w.w), (2 / np.e, 4 / np.e), 2e-5)


@pytest.mark.full_run
def test_a_complex_state_has_the_gradient_of_the_closed_form():
    def gradient(path):
        return jax.grad(lambda *x: jnp.abs(path(*x) - 1j).sum(), (0, 1, 2))(1 + 2j, 0.5 - 1j, ts)

    ts = jnp.array([0, 0.4, 1])
    found = gradient(lambda y0, rate, ts: solve(decay, y0, ts, rate))
    assert_near(found, gradient(lambda y0, rate, ts: y0 * jnp.exp(rate * (ts[0] - ts))), 1e-4)


@pytest.mark.full_run
def test_a_sparse_matrix_is_an_argument():
    dense = jnp.array([[-1.0, 0], [2, 0]])
    matrix = sparse.BCOO.fromdense(dense)

    def end(data):
        given = sparse.BCOO((data, matrix.indices), shape=(2, 2))
        return solve(lambda y, t, m: m @ y, jnp.ones(2), [0, 1], given)[-1].sum()

    assert_near(jax.grad(end)(matrix.data), jax.grad(lambda m: expm(m).sum())(dense)[:, 0], 1e-5)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (doubled_gradient(x), None), lambda _, bar: (2 * bar,))


@pytest.mark.full_run
def test_a_custom_vjp_in_the_field_is_followed_to_second_order():
    def end(rate, y0=1.0):
        return solve(lambda y, t, n: -n * doubled_gradient(rate) * y, y0, [0, 1], jnp.int32(1))[-1]

    assert_near(jax.jit(jax.value_and_grad(jax.grad(end)))(1.0), (-2 / np.e, 4 / np.e), 1e-5)
    assert_near(jax.jit(jax.grad(end, 1))(30.0, 0.0), 0, 1e-6)


@pytest.mark.full_run
def test_a_backward_rule_may_call_back_to_python():
    scaled = jax.custom_vjp(lambda x: x)

    def backward(_, bar):
        return (jax.pure_callback(lambda x: 3 * x, jax.typeof(bar), bar),)

    scaled.defvjp(lambda x: (x, None), backward)
    found = jax.grad(lambda rate: solve(lambda y, t: -scaled(rate) * y, 1.0, [0, 1])[-1])(1.0)
    assert_near(found, -3 / np.e, 1e-5)


@pytest.mark.full_run
def test_a_backward_rule_that_reads_a_module_sees_its_edits():
    gain, scaled = Gain(2), jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, bar: (gain(bar),))
    gradient = om.filter_jit(
        om.filter_grad(lambda a: solve(lambda y, t: scaled(a), 0.0, [0, 1])[-1])
    )
    first = gradient(1.0)
    gain.w = jnp.float32(5)
    assert_near((first, gradient(1.0)), (2, 5), 1e-5)


@pytest.mark.full_run
def test_a_solve_inside_a_field():
    def end(rate):
        def field(y, t):
            return solve(decay, 1.0, jnp.stack([0, t]), rate, tol=1e-5)[-1]

        return solve(field, 0.0, [0, 1], tol=1e-4)[-1]

    exact = jax.value_and_grad(lambda rate: (1 - jnp.exp(-rate)) / rate)(2.0)
    assert_near(jax.jit(jax.value_and_grad(end))(2.0), exact, 2e-4)
