"""The continuous normalizing flow of the examples: vjp and a draw, in a solver, under vmap."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import objmod as om
from examples import flow as example
from objmod import nn
from tests.models import assert_close, key, plain

W = np.array([[0.3, 0.9], [-0.2, -0.8]], np.float32)
POINTS = np.random.default_rng(0).normal(size=(4096, 2)).astype(np.float32)
# Four standard errors of the mean of that many random signs.
MARGIN = 4 / np.sqrt(len(POINTS))


class LinearField(om.Module):
    weight: jax.Array

    def __call__(self, z_and_t):
        return z_and_t[:-1] @ self.weight


def linear_flow():
    return example.Flow(LinearField(W), om.Rng(key()), tolerance=1e-6)


@om.filter_jit
def run(flow):
    """The end points, their changes of log-density, and the gradient of the mean change."""

    def mean_change(flow):
        z, changes = flow(POINTS)
        return changes.mean(), (z, changes)

    grads, (z, changes) = om.filter_grad(mean_change, has_aux=True)(flow)
    return z, changes, grads.net.weight


def probe_products(changes):
    """A probe `v` of signs estimates the trace as `trace(W) + v[0] v[1] (W[0, 1] + W[1, 0])`."""
    return (-np.asarray(changes) - np.trace(W)) / (W[0, 1] + W[1, 0])


@pytest.mark.full_run
def test_a_linear_field_meets_its_closed_forms():
    z, changes, gradient = run(linear_flow())
    assert_close(z, POINTS @ expm(W), 1e-4)
    assert changes.mean() == pytest.approx(-np.trace(W), abs=MARGIN * (W[0, 1] + W[1, 0]))
    np.testing.assert_allclose(gradient, -np.eye(2), atol=MARGIN)


@pytest.mark.full_run
def test_the_closed_forms_are_exact_without_probes():
    z, changes, gradient = run(linear_flow().eval())
    assert_close(z, POINTS @ expm(W), 1e-4)
    assert_close(changes, np.full(len(POINTS), -np.trace(W)), 1e-4)
    assert_close(gradient, -np.eye(2), 1e-4)


@pytest.mark.full_run
def test_a_probe_is_fixed_for_one_solve_and_its_gradient():
    _, changes, gradient = run(linear_flow())
    products = probe_products(changes)
    assert_close(abs(products), np.ones(len(POINTS)), 1e-4)
    assert_close(gradient, -np.array([[1, products.mean()], [products.mean(), 1]]), 1e-4)


def test_probes_are_independent_between_points_and_between_calls():
    flow = linear_flow()
    first, second = (probe_products(run(flow)[1]) for _ in range(2))
    assert abs(np.mean(first[1:] * first[:-1])) < MARGIN
    assert abs(np.mean(first * second)) < MARGIN
    np.testing.assert_array_equal(probe_products(run(linear_flow())[1]), first)


def test_samples_are_noise_carried_backwards():
    flow = linear_flow().eval()
    samples, stats = om.filter_jit(flow.sample)(5)
    assert_close(samples, jax.random.normal(om.Rng(key())(), (5, 2)) @ expm(-W), 1e-4)
    assert stats.ok.tolist() == [True] * 5


def test_a_dry_run_builds_the_lazy_first_layer_and_draws_no_probe():
    first = nn.LazyLinear(2, key=key(1))
    flow = example.Flow(nn.Sequential(first, jnp.tanh), om.Rng(key()))
    with pytest.raises(om.StructureError, match="materialize"):
        flow(POINTS)
    om.materialize(flow, POINTS)
    assert_close(first.layer.weight, nn.Linear(3, 2, key=key(1)).weight)
    np.testing.assert_array_equal(plain(flow.rng()), plain(om.Rng(key())()))


@pytest.mark.full_run
def test_the_lazy_flow_learns_a_density_that_beats_a_gaussian(tmp_path, capsys):
    mass, likelihood, gaussian = example.main(["--quick", "--out", str(tmp_path)])
    assert mass == pytest.approx(1, abs=0.02)
    assert likelihood > gaussian
    assert re.search(r"evaluations per solve: \d+ on average", capsys.readouterr().out)
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")
