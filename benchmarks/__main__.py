"""Run all the benchmarks, or those named."""

import argparse
import importlib
import os
import platform
from importlib.metadata import version

NAMES = (
    *("dispatch", "eager", "state", "startup", "building", "memory"),
    *("checkpoint", "layers", "decoding", "capture", "ode"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMES))
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")

packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "equinox", "flax"))
print(
    f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {packages}"
)
for name in names:
    importlib.import_module(f"benchmarks.{name}").main()
