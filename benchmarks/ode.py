"""The default solver beside Diffrax's Tsit5 with its default adjoint, at equal accuracy."""

import functools
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import objmod as om
from benchmarks import ode_kinds, ode_problems
from benchmarks.ode_problems import Problem, by_bare_scan, by_diffrax, by_objmod, layers, mlp
from benchmarks.timing import Job, ratios, report

TOLERANCE = 1e-4
PICTURE = Path("outputs/gradient_error.png")


def job_for(problem: Problem, solve: Any) -> Job:
    return functools.partial(problem.gradient(solve), *problem.arguments())


def first_call(problem: Problem, solve: Any) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(job_for(problem, solve)())
    return time.perf_counter() - start


class Match(NamedTuple):
    """Diffrax's gradient and objmod's, at the `tolerance` that makes them about as accurate."""

    tolerance: float
    jobs: tuple[Job, Job]
    errors: tuple[float, float]


def at_equal_accuracy(problem: Problem) -> Match:
    error_of, baseline = problem.error_of(), job_for(problem, by_diffrax(TOLERANCE))
    theirs, tolerance = error_of(baseline()[1]), TOLERANCE
    while (ours := error_of((job := job_for(problem, by_objmod(tolerance)))()[1])) > 2 * theirs:
        tolerance /= 2
    return Match(tolerance, (baseline, job), (theirs, ours))


def compare(name: str, problem: Problem, target: float, shows_limit: bool = False) -> None:
    tolerance, (baseline, job), (theirs, ours) = at_equal_accuracy(problem)
    solves = by_diffrax(TOLERANCE), by_objmod(tolerance)
    limits = {}
    if shows_limit:
        steps = problem.steps(tolerance)
        for which, count in {"slowest": steps.max(), "average": round(steps.mean())}.items():
            label = f"a bare scan of the {which} lane's {count} steps"
            limits[label] = job_for(problem, by_bare_scan(int(count)))
    seconds, found = ratios(baseline, {name: job} | limits, rounds=11)
    print(
        f"{name}: Diffrax takes {seconds * 1e3:.1f} ms and errs by {theirs:.1e}; "
        f"objmod errs by {ours:.1e} at a tolerance of {tolerance:g}"
    )
    report("train step / Diffrax's", found[name], target)
    for label in limits:
        print(f"  {label:<58}{found[label]:8.3f} x")
    pairs = [[first_call(problem, solve) for solve in solves] for _ in range(3)]
    report("first call / Diffrax's", statistics.median(b / a for a, b in pairs), 1.0)


def memory() -> None:
    problem = ode_problems.flow(lanes=512, width=256)
    compiled = problem.gradient(by_objmod(TOLERANCE)).lower(*problem.arguments()).compile()
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
    report("temporary memory, 512 lanes of width 256", megabytes, 40, "MB")


def growth() -> None:
    """Every lane takes the steps that `hmax` sets, so that only the one size differs."""

    def job(lanes: int = 32, steps: int = 100, times: int = 20) -> Job:
        def loss(weights: Any, y0s: Any) -> Any:
            def lane(y0: Any) -> Any:
                limits = {"rtol": 1e-3, "atol": 1e-3, "hmax": 1 / steps}
                return om.filter_odeint(lambda y, t: mlp(weights, y), y0, ts, **limits)

            return jnp.mean(jax.vmap(lane)(y0s) ** 2)

        ts, y0s = np.linspace(0, 1, times), np.random.default_rng(0).normal(size=(lanes, 4))
        arguments = jax.tree.map(jnp.asarray, (layers([4, 32, 4]), y0s))
        return functools.partial(jax.jit(jax.grad(loss)), *arguments)

    jobs = {"lanes": job(lanes=320), "steps": job(steps=1000), "output times": job(times=2000)}
    _, found = ratios(job(), jobs, rounds=11, baselines={"output times": job(times=200)})
    for name, ratio in found.items():
        report(f"a gradient with ten times the {name}", ratio, 14)


def picture() -> None:
    problem = ode_problems.flow()
    error_of, tolerances = problem.error_of(), (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
    solves = {
        (name, tolerance): solver(tolerance)
        for name, solver in {"objmod": by_objmod, "Diffrax, Tsit5": by_diffrax}.items()
        for tolerance in tolerances
    }
    jobs = {str(point): job_for(problem, solve) for point, solve in solves.items()}
    seconds, found = ratios(jobs[str(("objmod", TOLERANCE))], jobs, rounds=5)
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for name, _ in solves):
        times = [1e3 * seconds * found[str((name, tolerance))] for tolerance in tolerances]
        errors = [error_of(jobs[str((name, tolerance))]()[1]) for tolerance in tolerances]
        axes.semilogy(times, errors, "o-", label=name)
        for tolerance, *point in zip(tolerances, times, errors, strict=True):
            axes.annotate(f"{tolerance:.0e}", point, (6, 3), textcoords="offset points", size=8)
    axes.set(xlabel="time for one train step (ms)", ylabel="relative error of the gradient")
    axes.set(title="A flow of 256 examples, at five tolerances", xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.legend()
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=110)
    print(f"  saved {PICTURE}")


def main() -> None:
    compare("A flow of 256 lanes", ode_problems.flow(), 0.4, shows_limit=True)
    compare("A flow with 4 hard lanes", ode_problems.flow(hard=4), 0.45)
    compare("A flow that embeds the time", ode_problems.flow(embeds_time=True), 0.6)
    compare("A batch as one system", ode_problems.one_system(), 0.55, shows_limit=True)
    compare("8 mapped replicas", ode_problems.replicas(), 1.0)
    print("The solver's growth")
    memory()
    growth()
    picture()
    ode_kinds.main()
