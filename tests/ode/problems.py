"""Standard problems, written for both NumPy and JAX, and references that are not objmod's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import objmod as om


def solve(fn, y0, ts, *args, tol=1e-6, **options):
    return om.filter_odeint(fn, y0, ts, *args, rtol=tol, atol=tol, **options)


def decay(y, t, rate=1.0):
    return -rate * y


def orbit(y, t, mass, xp=jnp):
    return xp.concatenate([y[2:], -mass * y[:2] / (y[0] ** 2 + y[1] ** 2) ** 1.5])


def van_der_pol(y, t, damping, xp=jnp):
    return xp.stack([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])


def lorenz(y, t, rho, xp=jnp):
    return xp.stack([10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


def switched(y, t, force, xp=jnp):
    return xp.where(t < 1.3, force, -2 * force) - y


# Each has its field, y0, the field's parameter, and its times.
STANDARD = {
    "orbit": (orbit, [0.5, 0, 0, 3**0.5], 1.0, [0, 1, 2.5, 7]),
    "van der Pol": (van_der_pol, [2.0, 0], 2.0, [0, 0.3, 4, 8]),
    "Lorenz": (lorenz, [1.0, 2, 20], 28.0, [0, 0.5, 0.6, 1.5]),
    "discontinuous": (switched, [1.0, -1], 0.7, [0, 1, 2, 3]),
}


def by_scipy(fn, y0, parameter, ts, method="DOP853", tol=1e-13):
    def field(t, y):
        return fn(y, t, parameter, np)

    found = solve_ivp(field, (ts[0], ts[-1]), y0, method, ts, rtol=tol, atol=tol)
    assert found.success
    return found.y.T


def jacobian_by_scipy(fn, y0, parameter, ts):
    """With respect to `[*y0, parameter]`, by complex steps, which lose no digits."""
    point = np.array([*y0, parameter], complex)
    moved = [point + 1e-6j * axis for axis in np.eye(len(point))]
    return np.stack([by_scipy(fn, x[:-1], x[-1], ts).imag * 1e6 for x in moved], -1)


def by_fixed_steps(fn, y0, end, steps):
    """The classical Runge-Kutta method, in plain JAX."""
    h = end / steps

    def step(y, t):
        a = fn(y, t)
        b = fn(y + h / 2 * a, t + h / 2)
        c = fn(y + h / 2 * b, t + h / 2)
        return y + h / 6 * (a + 2 * b + 2 * c + fn(y + h * c, t + h)), None

    return jax.lax.scan(step, y0, h * jnp.arange(steps))[0]


def assert_near(found, expected, tolerance):
    """Equal within `tolerance`, absolutely or relatively, with NaN in the same places."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def both_modes(fn, point):
    """The value of `fn`, and its Jacobians in forward and in reverse mode, from one program."""
    return jax.jit(lambda x: (fn(x), jax.jacfwd(fn)(x), jax.jacrev(fn)(x)))(point)


def assert_like(fn, exact, point, tolerance):
    """`fn` has the value and, in both modes, the derivatives of the plain JAX function `exact`."""
    value, jacobian = jax.jit(lambda x: (exact(x), jax.jacfwd(exact)(x)))(point)
    assert_near(both_modes(fn, point), (value, jacobian, jacobian), tolerance)
