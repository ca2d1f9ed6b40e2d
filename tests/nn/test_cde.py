import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import refused
from tests.nn.helpers import KEY
from tests.ode.problems import assert_near

TS = np.float32([0, 0.1, 0.5, 0.6, 1.4, 2])
XS = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def by_diffrax(field, y0, xs):
    coefficients = diffrax.backward_hermite_coefficients(TS, xs)
    path = diffrax.CubicInterpolation(jnp.asarray(TS), coefficients)
    term = diffrax.ControlTerm(lambda t, y, _: field(y).reshape(3, 2), path).to_ode()
    steps = diffrax.ClipStepSizeController(diffrax.PIDController(1e-6, 1e-6), jump_ts=TS[1:-1])
    options = {"stepsize_controller": steps, "saveat": diffrax.SaveAt(ts=TS)}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, None, y0, **options).ys


@pytest.mark.leaks_by_itself
@pytest.mark.full_run
def test_values_and_gradients_match_diffrax_on_the_same_path():
    def results(solve):
        def loss(field, y0, xs):
            ys = solve(field, y0, xs)
            return jnp.sum(ys**2), ys

        field = nn.MLP(3, 6, 8, 1, jnp.tanh, key=KEY)
        return om.filter_jit(om.filter_grad(loss, (0, 1, 2), has_aux=True))(field, jnp.ones(3), XS)

    found = results(
        lambda field, y0, xs: nn.NeuralCDE(field, "cubic", rtol=1e-6, atol=1e-6)(y0, TS, xs)
    )
    expected = results(lambda field, y0, xs: by_diffrax(om.pure(field), y0, xs))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "options",
    [{}, {"interpolation": "cubic", "method": "rk4", "steps": 1}],
    ids=["linear", "cubic"],
)
@pytest.mark.full_run(but="linear")
def test_missing_values_and_padding_in_lanes(options):
    """With the identity for a field, `y` is the path itself."""
    ts, xs = np.stack([TS, np.minimum(TS, 0.6)]), np.stack([XS, XS])
    xs[0, [0, 2, 3], 0], xs[0, 5, 1], xs[1, 1, 0] = np.nan, np.nan, np.nan
    layer = nn.NeuralCDE(lambda y: jnp.eye(2), **options)
    found = om.filter_vmap(layer, (None, 0, 0))(jnp.zeros(2), ts, xs)
    for lane, count in enumerate([6, 4]):
        for channel, samples in enumerate(xs[lane, :count].T):
            is_seen = ~np.isnan(samples)
            path = np.interp(ts[lane], ts[lane, :count][is_seen], samples[is_seen])
            assert_near(found[lane, :, channel], path - path[0], 1e-5)


@pytest.mark.full_run
def test_a_batch_with_missing_values_has_finite_gradients():
    xs = np.stack([XS, -XS])
    xs[0, 2, 1] = np.nan
    layer = nn.NeuralCDE(lambda y: y[..., None] * np.float32([1, 2]), "cubic")
    gradient = jax.jit(jax.grad(lambda xs: jnp.log(layer(jnp.ones((2, 1)), TS, xs)[:, -1]).sum()))(
        xs
    )
    assert_near(gradient, np.broadcast_to(np.outer([-1, 0, 0, 0, 0, 1], [1, 2]), xs.shape), 2e-3)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda layer: layer(jnp.ones(2), TS, XS * [1, np.nan]), "only NaN in channel 1"),
        (lambda layer: layer(jnp.ones(2), TS[1:], XS), "xs of shape (5, 2)"),
        (lambda layer: layer(jnp.ones(3), TS, XS), "field(y) of shape (3, 2)"),
        (lambda layer: layer(jnp.ones(2), TS[[0, 2, 1, 3, 4, 5]], XS), "forwards and backwards"),
        (lambda layer: nn.NeuralCDE(layer.field, "spline"), '"linear" or "cubic"'),
        (lambda layer: nn.NeuralCDE(layer.field, hmax=1), "hmax"),
    ],
    ids=["missing", "times", "field", "order", "interpolation", "option"],
)
def test_bad_input_is_explained(call, phrase):
    with refused(om.ObjmodError, phrase):
        call(nn.NeuralCDE(lambda y: jnp.eye(2)))
