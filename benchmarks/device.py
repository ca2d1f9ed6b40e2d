"""The tests whose results could differ on a GPU, and the headline benchmarks, in one table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp

import objmod as om
from benchmarks import ode, ode_problems
from benchmarks.models import ADAM, WIDTH, Net, step, training_by_hand
from benchmarks.timing import ratios

_SOLVER = (
    "accuracy",
    "derivatives",
    "kept_slopes",
    "busy_lanes",
    "breaks",
    "doses",
    "events",
    "fixed",
)
TESTS = {
    "The solver's steps and gradients": [f"ode/test_{name}" for name in _SOLVER] + ["nn/test_cde"],
    "Attention, and cuDNN's masks": ["nn/test_attention", "nn/test_cudnn", "nn/test_decoding"],
    "Donation and interrupts": ["transforms/test_jit_interrupts", "core/test_interrupts"],
    "Checkpoints": ["storage/test_checkpoints", "stored/test_stored_files"],
}
_MOST_WORKERS = 14  # they share the GPU's memory


def run_tests() -> tuple[int, list[tuple[str, str]]]:
    """pytest's exit status, and a row for each group of tests."""
    files = [f"tests/{name}.py" for names in TESTS.values() for name in names]
    workers = f"--numprocesses={min(os.cpu_count() or 1, _MOST_WORKERS)}"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = "-q", "--part=quick", workers, "--dist=worksteal", f"--junitxml={report}"
        status = subprocess.run([sys.executable, "-m", "pytest", *options, *files]).returncode
        cases = [*ElementTree.parse(report).iter("testcase")]
    rows = []
    for title, names in TESTS.items():
        modules = {f"tests.{name.replace('/', '.')}" for name in names}
        tags = [{x.tag for x in case} for case in cases if case.get("classname") in modules]
        failed = sum(bool(found & {"failure", "error"}) for found in tags)
        skipped = sum("skipped" in found for found in tags)
        passed = len(tags) - failed - skipped
        rows.append((title, f"{passed} passed, {failed} failed, {skipped} skipped"))
    return status, rows


def solver_rows() -> Iterator[tuple[str, str]]:
    problems = {"A flow": ode_problems.flow(), "A flow with hard lanes": ode_problems.flow(hard=4)}
    for title, problem in problems.items():
        baseline, job = ode.at_equal_accuracy(problem).jobs
        seconds, found = ratios(baseline, {title: job}, rounds=11)
        yield title, f"{found[title]:.2f} x Diffrax's {seconds * 1e3:.1f} ms"


def dispatch_row() -> tuple[str, str]:
    model, x = Net(64), jnp.ones((4, WIDTH))
    optimizer, jitted = om.Optimizer(model, ADAM), om.filter_jit(step)
    baseline = training_by_hand(64, x)
    seconds, found = ratios(baseline, {"step": lambda: jitted(model, optimizer, x)})
    return "A train step of 64 layers", f"{found['step']:.2f} x jax.jit's {seconds * 1e3:.1f} ms"


def main() -> None:
    start = time.perf_counter()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    status, rows = run_tests()
    rows += [*solver_rows(), dispatch_row()]
    minutes = (time.perf_counter() - start) / 60
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}, {minutes:.1f} minutes")
    for title, result in rows:
        print(f"  {title:<36}{result}")
    sys.exit(status)


if __name__ == "__main__":
    main()
