"""Saving and loading a model of 1 GB, against safetensors' own calls for JAX.

The files go to the system's temporary folder; set TMPDIR to measure another disk. Loads read from
the page cache.
"""

import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import threading
from pathlib import Path

import jax
import psutil
import safetensors.flax

import objmod as om
from benchmarks.timing import Job, report, seconds_per_call
from objmod import nn

WIDTH, DEPTH = 2048, 60
ROUNDS = 10


def build() -> nn.Sequential:
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH, key=jax.random.key(i)) for i in range(DEPTH)])


def ratio_of_medians(ours: Job, theirs: Job) -> float:
    """Not a median of ratios: the system stalls so many calls that most pairs would hold one."""
    jax.block_until_ready((ours(), theirs()))
    times: dict[Job, list[float]] = {ours: [], theirs: []}
    for job in [ours, theirs, theirs, ours] * ROUNDS:  # a call reuses the pages that the last freed
        times[job].append(seconds_per_call(job, 1))
    return statistics.median(times[ours]) / statistics.median(times[theirs])


def report_times(path: Path) -> None:
    model, abstract = build(), om.filter_eval_shape(build)

    def their_save() -> None:
        safetensors.flax.save_file(om.state(model), path)
        with path.open("r+b") as file:  # or the next call would pay for this one's writing
            os.fsync(file.fileno())

    ratio = ratio_of_medians(lambda: om.save(path, model), their_save)
    report("om.save, against save_file and fsync", ratio, 1.2)
    ratio = ratio_of_medians(
        lambda: om.load(path, om.clone(abstract)), lambda: safetensors.flax.load_file(path)
    )
    report("om.load, against load_file", ratio, 1.2)


def peak_growth(job: Job) -> int:
    """The most that resident memory rises by while `job` runs, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    jax.block_until_ready(job())
    done.set()
    watcher.join()
    return max(samples) - samples[0]


def measure_memory(path: Path) -> dict[str, float]:
    """The peak memory of each call beyond the model's own, in copies of the model."""
    model, size = om.filter_eval_shape(build), path.stat().st_size
    return {
        "om.load into an abstract model": peak_growth(lambda: om.load(path, model)) / size - 1,
        "om.save": peak_growth(lambda: om.save(path, model)) / size,
        "om.load into a built model": peak_growth(lambda: om.load(path, model)) / size,
    }


def main() -> None:
    print("A checkpoint of 1 GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        report_times(path)
        # A new process, whose allocator has no freed memory in which a copy could hide.
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            copies = pool.submit(measure_memory, path).result()
    for name, extra in copies.items():
        report(f"extra copies in memory: {name}", round(extra, 2), 1, "")
