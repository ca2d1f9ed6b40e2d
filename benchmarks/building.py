"""The first build of a model in a new process, which is mostly compilation, beside Equinox's."""

import os
import statistics
import subprocess
import sys

from benchmarks.timing import report

PROGRAM = """
import itertools, time, equinox as eqx, jax, objmod as om
sizes = [784, 512, 384, 256, 192, 160, 128, 96, 64, 48, 32, 16, 10]
keys = list(jax.random.split(jax.random.key(0), 12))
start = time.perf_counter()
pairs = zip(itertools.pairwise(sizes), keys)
jax.block_until_ready([{}.nn.Linear(*pair, key=key) for pair, key in pairs])
print(time.perf_counter() - start)
"""


def seconds(library: str) -> float:
    uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-c", PROGRAM.format(library)]
    return float(subprocess.check_output(command, env=uncached))


def main() -> None:
    pairs = [(seconds("eqx"), seconds("om")) for _ in range(3)]
    theirs = statistics.median(theirs for theirs, _ in pairs)
    print(f"A first build of 12 Linear layers of different shapes (Equinox: {theirs:.1f} s)")
    report("against Equinox's", statistics.median(ours / theirs for theirs, ours in pairs), 0.35)
