"""Fixed steps, an SDE, a CDE and doses: a mapped gradient of 256 lanes beside its baseline."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from benchmarks.ode_problems import Problem, layers, mlp
from benchmarks.timing import ratios, report
from objmod import nn

LANES, SIZE, STEPS, TOLERANCE = 256, 4, 32, 1e-4
RANDOM = np.random.default_rng(1)
Y0S = RANDOM.normal(size=(LANES, SIZE))


def mapped(outputs: int, *data: Any) -> Problem:
    """Its `solve(weights, y0, *data)` gives the states of one lane."""

    def loss(weights: Any, data: Any, solve: Any) -> Any:
        return jnp.mean(jax.vmap(functools.partial(solve, weights))(*data) ** 2)

    return Problem(layers([SIZE, 64, outputs]), (Y0S, *data), loss)


def timed(name: str, problem: Problem, theirs: Any, ours: Any, target: float) -> None:
    baseline, job = (
        functools.partial(problem.gradient(x), *problem.arguments()) for x in (theirs, ours)
    )
    seconds, found = ratios(baseline, {name: job}, rounds=11)
    report(f"{name}, which takes {seconds * 1e3:.0f} ms", found[name], target)


def at_loosest_tolerance(
    name: str, problem: Problem, theirs: Callable[[float], Any], ours: Callable[[float], Any]
) -> None:
    """The jumps set most of the steps, so objmod may match Diffrax at a far looser tolerance."""

    @jax.jit
    def gradient(tolerance: Any, *arguments: Any) -> Any:
        return jax.grad(functools.partial(problem.loss, solve=ours(tolerance)))(*arguments)

    error_of = problem.error_of(theirs(1e-9))
    allowed, tolerance = error_of(theirs(TOLERANCE)), 64 * TOLERANCE
    while (error := error_of(gradient(tolerance, *problem.arguments()))) > 1.1 * allowed:
        tolerance /= 2
    print(f"  {name}: Diffrax errs by {allowed:.1e}, and objmod by {error:.1e} at {tolerance:g}")
    timed(f"{name} / Diffrax with jump_ts", problem, theirs(TOLERANCE), ours(tolerance), 0.6)


def with_jumps(term: Any, y0: Any, tolerance: float, times: Any, ts: Any) -> Any:
    steps = diffrax.ClipStepSizeController(
        diffrax.PIDController(tolerance, tolerance), jump_ts=times
    )
    options: Any = {"stepsize_controller": steps, "saveat": diffrax.SaveAt(ts=ts[1:])}
    return jnp.asarray(
        diffrax.diffeqsolve(term, diffrax.Tsit5(), ts[0], ts[-1], None, y0, **options).ys
    )


def fixed_steps() -> None:
    def by_hand(weights: Any, y0: Any) -> Any:
        def step(y: Any, _: None) -> Any:
            a = field(y)
            b = field(y + h / 2 * a)
            c = field(y + h / 2 * b)
            return y + h / 6 * (a + 2 * b + 2 * c + field(y + h * c)), None

        h, field = 1 / STEPS, functools.partial(mlp, weights)
        return jax.lax.scan(step, y0, length=STEPS)[0]

    def ours(weights: Any, y0: Any) -> Any:
        return om.filter_odeint(
            lambda y, t: mlp(weights, y), y0, [0, 1], method="rk4", steps=STEPS
        )[-1]

    timed("32 steps of rk4 / a scan", mapped(SIZE), by_hand, ours, 1.15)


def stochastic() -> None:
    """Both take the same 100 steps of Euler's method, and so are equally accurate."""

    def theirs(weights: Any, y0: Any, seed: Any) -> Any:
        path = diffrax.VirtualBrownianTree(0, 1, 0.005, (SIZE,), jax.random.key(seed))
        noise = diffrax.ControlTerm(lambda t, y, _: jnp.diag(0.3 * jnp.cos(y)), path)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: mlp(weights, y)), noise)
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 0.01, y0).ys[-1]  # pyright: ignore

    def ours(weights: Any, y0: Any, seed: Any) -> Any:
        drift, diffusion = lambda y, t: mlp(weights, y), lambda y, t: 0.3 * jnp.cos(y)
        return om.filter_sdeint(drift, diffusion, y0, [0, 1], steps=100, key=jax.random.key(seed))[
            -1
        ]

    timed("an SDE / Diffrax with its tree", mapped(SIZE, np.arange(LANES)), theirs, ours, 0.25)


def controlled() -> None:
    """Both give the state at each knot, as the layer does."""
    ts, xs = np.linspace(0, 1, 50), np.cumsum(0.15 * RANDOM.normal(size=(LANES, 50, 3)), 1)

    def theirs(tolerance: float) -> Any:
        def solve(weights: Any, y0: Any, xs: Any) -> Any:
            path = diffrax.LinearInterpolation(jnp.asarray(ts), xs)
            term = diffrax.ControlTerm(lambda t, y, _: mlp(weights, y).reshape(SIZE, 3), path)
            return with_jumps(term.to_ode(), y0, tolerance, jnp.asarray(ts[1:-1]), ts)

        return solve

    def ours(tolerance: float) -> Any:
        def solve(weights: Any, y0: Any, xs: Any) -> Any:
            layer = nn.NeuralCDE(functools.partial(mlp, weights), rtol=tolerance, atol=tolerance)
            return layer(y0, ts, xs)[1:]

        return solve

    at_loosest_tolerance("a CDE on 50 knots", mapped(3 * SIZE, xs), theirs, ours)


def doses() -> None:
    """Diffrax cannot change `y` at a jump, so it solves for `y` less the doses so far."""
    times = np.sort(RANDOM.uniform(0, 10, (LANES, 10)))

    def theirs(tolerance: float) -> Any:
        def solve(weights: Any, y0: Any, times: Any) -> Any:
            def field(t: Any, rest: Any, _: Any) -> Any:
                y = rest + 0.5 * jnp.sum(t >= times)
                return mlp(weights, y) - y

            return with_jumps(diffrax.ODETerm(field), y0, tolerance, times, [0.0, 10.0])[
                -1
            ] + 0.5 * len(times)

        return solve

    def ours(tolerance: float) -> Any:
        def solve(weights: Any, y0: Any, times: Any) -> Any:
            options = {"breaks": times, "at_break": lambda y, i: y + 0.5}
            limits = {"rtol": tolerance, "atol": tolerance}
            return om.filter_odeint(
                lambda y, t: mlp(weights, y) - y, y0, [0, 10], **options, **limits
            )[-1]

        return solve

    at_loosest_tolerance("10 doses", mapped(SIZE, times), theirs, ours)


def main() -> None:
    print(f"More kinds of equation, in {LANES} lanes")
    fixed_steps()
    stochastic()
    controlled()
    doses()
