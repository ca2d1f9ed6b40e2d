"""Timing on a noisy machine: rounds are interleaved, and the result is a median of ratios."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Job = Callable[[], Any]


def seconds_per_call(job: Job, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        job()
    jax.block_until_ready(job())
    return (time.perf_counter() - start) / calls


def ratios(
    baseline: Job,
    jobs: Mapping[str, Job],
    rounds: int = 101,
    seconds: float = 0.01,
    baselines: Mapping[str, Job] = {},
) -> tuple[float, dict[str, float]]:
    """The baseline's time for one call, and each job's as a multiple of it.

    In each round a job runs for about `seconds`, and its baseline just before it. `baselines` has
    those of the jobs that need their own.
    """

    def timer(job: Job) -> Callable[[], float]:
        seconds_per_call(job, 6)  # compiles
        calls = 2 * max(1, round(seconds / seconds_per_call(job, 4) / 2))

        def warm_seconds() -> float:
            # The first calls after another job's find the processor's caches cold.
            seconds_per_call(job, max(2, calls // 4))
            return seconds_per_call(job, calls)

        return warm_seconds

    common = timer(baseline)
    pairs = {
        name: (timer(baselines[name]) if name in baselines else common, timer(job))
        for name, job in jobs.items()
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, (theirs, ours) in pairs.items():
            times[name].append((theirs(), ours()))
    typical = statistics.median(theirs for theirs, _ in next(iter(times.values())))
    return typical, {name: statistics.median(b / a for a, b in times[name]) for name in jobs}


def report(name: str, value: float, target: float, unit: str = "x") -> None:
    verdict = "" if value <= target else "  MISSED"
    print(f"  {name:<58}{value:8.3f} {unit:<3} (target {target}){verdict}", flush=True)
