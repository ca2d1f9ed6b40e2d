import gc
import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Counter, Gain, Noisy, Pair, assert_close, f32, key, refused

pytestmark = pytest.mark.leaks_by_itself


class Field(Box):
    def __call__(self, t, y, args):
        return self.value(y)


def solve(field, y0=1.0, args=None, *, solver=None, steps=8, **options):
    term = field if isinstance(field, diffrax.AbstractTerm) else diffrax.ODETerm(field)
    solver = solver or diffrax.Euler()
    options |= {"max_steps": steps, "throw": False}
    return diffrax.diffeqsolve(term, solver, 0, 1, 1 / steps, f32(y0), args, **options).ys[-1]


def from_args(t, y, field):
    return field(t, y, None)


WAYS = {
    "snapshot as the term": lambda field, **options: solve(om.pure(field), **options),
    "module as the term": solve,
    "method as the term": lambda field, **options: solve(field.__call__, **options),
    "snapshot in args": lambda field, **options: solve(from_args, args=om.pure(field), **options),
    "module in args": lambda field, **options: solve(from_args, args=field, **options),
}


@pytest.mark.parametrize(
    ("way", "adjoint"),
    [
        ("snapshot as the term", diffrax.RecursiveCheckpointAdjoint),
        ("module in args", diffrax.RecursiveCheckpointAdjoint),
        ("module as the term", diffrax.BacksolveAdjoint),
        ("snapshot in args", diffrax.BacksolveAdjoint),
        ("method as the term", diffrax.BacksolveAdjoint),
    ],
)
@pytest.mark.full_run
def test_exponential_decay_and_its_derivative_in_a_childs_weight(way, adjoint):
    @om.filter_jit
    @om.filter_value_and_grad
    def at_one(field):
        return WAYS[way](field, solver=diffrax.Heun(), steps=512, adjoint=adjoint())

    field = Field(Gain(-1))
    value, gradient = at_one(field)
    assert_close([value, gradient.value.w], [0.36788, 0.36788])
    field.value.w = f32(1)
    assert_close(at_one(field)[0], math.e)


def test_a_method_as_the_term_sees_weights_that_were_trained_after_the_first_solve():
    class Model(Gain):
        def field(self, t, y, args):
            return self.w

        def __call__(self):
            return solve(self.field)

    def train(model):
        model.w += 3

    model = Model(2)
    term = diffrax.ODETerm(model.field)
    assert model() == 3
    om.filter_jit(train)(model)
    assert [model(), solve(term)] == [6, 6]


def test_a_long_lived_field_that_captures_a_module_is_not_stale_inside_ours():
    gain = Gain(2)

    def field(t, y, args):
        return gain.w

    def at_one(w):
        gain.w = w
        return solve(field)

    assert [om.filter_jit(lambda w: at_one(w))(f32(w)) for w in (2, 5)] == [3, 6]


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint])
@pytest.mark.full_run
def test_noise_is_fixed_for_a_solve_and_its_gradient_fresh_for_the_next_and_apart_in_lanes(adjoint):
    class Drift(Noisy):
        def __call__(self, t, y, args):
            return self.w * jax.random.uniform(self.rng())

    def loss(drift):
        ys = om.filter_vmap(lambda: solve(om.pure(drift), 0, adjoint=adjoint()), axis_size=2)()
        return ys.sum(), ys

    drift, call = Drift(1), om.filter_jit(om.filter_grad(loss, has_aux=True))
    (gradient, first), (_, second) = call(drift), call(drift)
    assert_close(gradient.w, first.sum())
    assert np.diff(np.sort([*first, *second])).min() > 1e-3


@pytest.mark.full_run
def test_an_sde_takes_its_terms_and_its_brownian_key_from_one_module():
    class Brownian(Pair):
        def drift(self, t, y, args):
            return self.left.w

        def diffusion(self, t, y, args):
            return self.right.w

        def sample(self):
            path = diffrax.VirtualBrownianTree(0, 1, 0.1, (), self.right.rng())
            drift = diffrax.ODETerm(om.pure(self.drift))
            noise = diffrax.ControlTerm(om.pure(self.diffusion), path)
            return solve(diffrax.MultiTerm(drift, noise), 0), path.evaluate(0.0, 1.0)

    model = Brownian(Gain(2), Noisy(3))
    call = om.filter_jit(om.filter_value_and_grad(Brownian.sample, has_aux=True))
    ((y, noise), gradient), ((_, other), _) = call(model), call(model)
    assert_close([y, gradient.left.w, gradient.right.w], [2 + 3 * noise, 1, noise])
    assert noise != other


def test_a_field_that_counts_its_calls_raises():
    field = Field(Counter())
    with refused(om.MutationError, "value.calls", "om.pure", keeps=field):
        solve(om.pure(field))
    with refused(om.MutationError, "Counter.calls", "om.pure", keeps=field):
        solve(lambda t, y, args: field(t, y, args))
    with refused(om.MutationError, "Counter.calls", "om.pure", keeps=field):
        solve(field.__call__)


@pytest.mark.parametrize("way", ["module as the term", "module in args"])
def test_a_counting_module_given_to_the_solver_itself_raises(way):
    field = Field(Counter())
    # Diffrax first tries the field on a copy, which it drops.
    with pytest.warns(om.LostUpdateWarning, match=r"Counter\.calls"):
        with refused(om.MutationError, "Counter.calls", "om.pure", keeps=field):
            WAYS[way](field)
        gc.collect()


@pytest.mark.parametrize("way", ["snapshot as the term", "method as the term", "module in args"])
def test_a_lazy_layer_is_built_through_a_solve(way):
    field = Field(nn.Lazy(lambda y, key: Gain(jnp.ones(y.shape)), key=key()))
    om.materialize(lambda: WAYS[way](field, y0=[1, 2]))
    assert field.value.layer.w.shape == (2,)
