"""The solver's benchmark problems, each written once for objmod and for Diffrax.

A problem is a model and a loss `loss(model, solve)`, where `solve(field, y0, ts)` is either's.
"""

import functools
import itertools
from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from objmod.ode.step import ROWS

Solve = Callable[[Any, Any, Any], Any]


def by_objmod(tolerance: float, **options: Any) -> Solve:
    return functools.partial(om.filter_odeint, rtol=tolerance, atol=tolerance, **options)


def by_diffrax(tolerance: float) -> Solve:
    def solve(field: Any, y0: Any, ts: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: field(y, t)),
            diffrax.Tsit5(),
            ts[0],
            ts[-1],
            None,
            y0,
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
        ).ys

    return solve


def by_bare_scan(steps: int) -> Solve:
    """Equal steps of the same method, with no control and no checks: the limit for a solver."""

    def solve(field: Any, y0: Any, ts: Any) -> Any:
        def step(y: Any, t: Any) -> Any:
            def moved(row: Any) -> Any:
                return jax.tree.map(lambda y, *ks: y + h * sum(map(mul, row, ks)), y, *slopes)

            slopes = [field(y, t)]
            for row in ROWS[:-1]:
                slopes.append(field(moved(row), t + sum(row) * h))
            return moved(ROWS[-1]), None

        h = (ts[-1] - ts[0]) / steps
        end, _ = jax.lax.scan(jax.checkpoint(step), y0, ts[0] + h * jnp.arange(steps))
        return jax.tree.map(lambda y: y[None], end)

    return solve


def layers(sizes: list[int], seed: int = 0, gain: float = 1.0) -> list[tuple[Any, Any]]:
    """Weights of variance `gain**2 / inputs`, as NumPy, so that they exist in either precision."""
    random = np.random.default_rng(seed)
    return [
        (random.normal(0, gain / a**0.5, (a, b)), random.normal(0, 0.1, b))
        for a, b in itertools.pairwise(sizes)
    ]


def mlp(weights: Any, x: Any) -> Any:
    for weight, bias in weights[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ weights[-1][0] + weights[-1][1]


class Problem(NamedTuple):
    weights: Any
    data: Any
    loss: Callable[[Any, Any, Solve], Any]

    def arguments(self) -> tuple[Any, Any]:
        return jax.tree.map(jnp.asarray, (self.weights, self.data))

    def gradient(self, solve: Solve) -> Any:
        return jax.jit(jax.value_and_grad(functools.partial(self.loss, solve=solve)))

    def steps(self, tolerance: float) -> np.ndarray:
        """How many objmod takes in each lane, for a gradient."""
        counts = []

        def solve(*problem: Any) -> Any:
            ys, stats = by_objmod(tolerance, stats=True)(*problem)
            jax.debug.callback(counts.append, stats.steps)
            return ys

        jax.block_until_ready(self.gradient(solve)(*self.arguments()))
        jax.effects_barrier()
        return np.array(counts)

    def error_of(self, reference: Any = None) -> Callable[[Any], float]:
        """The relative distance of a gradient, or a solver's, from Diffrax's in float64 at 1e-9."""

        def flat(gradient: Any) -> np.ndarray:
            if callable(gradient):
                _, gradient = self.gradient(gradient)(*self.arguments())
            return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])

        with jax.enable_x64(True):
            exact = flat(reference or by_diffrax(1e-9))
        return lambda found: float(np.linalg.norm(flat(found) - exact) / np.linalg.norm(exact))


def flow(lanes: int = 256, width: int = 64, embeds_time: bool = False, hard: int = 0) -> Problem:
    """A continuous normalizing flow, with one solve and one random probe for each example.

    Its network takes the time itself, or with `embeds_time` its sine and cosine. The first
    `hard` examples also spin fast, and so need about ten times the steps.
    """

    def loss(weights: Any, data: Any, solve: Solve) -> Any:
        def log_density(x: Any, probe: Any, spin: Any) -> Any:
            def field(state: Any, t: Any) -> Any:
                clock = jnp.stack([jnp.sin(t), jnp.cos(t)]) if embeds_time else t
                velocity, pull_back = jax.vjp(
                    lambda z: mlp(weights, jnp.append(z, clock)), state[0]
                )
                if hard:
                    velocity += spin * jnp.stack([-state[0][1], state[0][0]])
                return velocity, pull_back(probe)[0] @ probe

            zs, changes = solve(field, (x, jnp.zeros(())), jnp.array([0.0, 3.0]))
            return changes[-1] - 0.5 * jnp.sum(zs[-1] ** 2)

        return -jax.vmap(log_density)(*data).mean()

    random = np.random.default_rng(1)
    spins = np.where(np.arange(lanes) < hard, 12.0, 0.0)
    data = random.normal(size=(lanes, 2)), random.choice([-1.0, 1.0], (lanes, 2)), spins
    return Problem(layers([3 + embeds_time, width, width, 2]), data, loss)


def _system_loss(weights: Any, batch: Any, solve: Solve) -> Any:
    return jnp.mean(solve(lambda y, t: mlp(weights, y), batch, jnp.array([0.0, 1.0]))[-1] ** 2)


def one_system() -> Problem:
    batch = np.random.default_rng(1).normal(size=(64, 32))
    return Problem(layers([32, 64, 32], gain=2), batch, _system_loss)


def replicas(count: int = 8) -> Problem:
    def loss(weights: Any, batch: Any, solve: Solve) -> Any:
        return jax.vmap(lambda one: _system_loss(one, batch, solve))(weights).sum()

    each = [layers([32, 64, 32], seed, gain=2) for seed in range(count)]
    return Problem(jax.tree.map(lambda *xs: np.stack(xs), *each), one_system().data, loss)
