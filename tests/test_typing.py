"""What type checkers make of user code.

They must accept the manual's snippets, and pyright must report just the lines marked as errors.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import PAGES, ROOT, blocks_of

pytestmark = pytest.mark.full_run

PRELUDE = """
from typing import Any, assert_type

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

import objmod as om
from objmod import nn


class Affine(om.Module):
    weight: Float[Array, " size"]
    total: Float[Array, ""] = om.buffer()
    calls: Int[Array, ""] = om.buffer(default=0)
    name: str = om.field(default="affine", kw_only=True)


class Cell(om.Module):
    linear: nn.Linear
    rng: om.Rng

    def __init__(self, size: int, *, key: PRNGKeyArray):
        self.rng = om.Rng(key)
        self.linear = nn.Linear(size, size, key=self.rng())

    def __call__(self, x: Array) -> Array:
        return self.linear(x)

    @om.filter_jit
    def fast(self, x: Array, scale: float = 1.0) -> Array:
        return scale * self(x)

    @om.filter_vmap(in_axes=(None, 0))
    def batched(self, xs: Array) -> Array:
        return self(xs)


def loss(cell: Cell, x: Array, *, power: int = 2) -> Array:
    return jnp.sum(cell(x) ** power)


@om.filter_jit(donate=True)
def step(cell: Cell, x: Array) -> tuple[Array, str]:
    return cell(x), "done"


key, x = jax.random.key(0), jnp.ones(2)
cell, affine = Cell(2, key=key), Affine(x, x)
"""

ACCEPTED = """
assert_type(Affine(x, total=x, calls=x, name="a").weight, Array)
assert_type(cell.linear, nn.Linear)
assert_type(cell.eval().train(), Cell)
assert_type(cell.rng(), Array)
affine.calls += 1

assert_type(step(cell, x), tuple[Array, str])
lowered: jax.stages.Lowered = step.lower(cell, x)
assert_type(step.lower(cell, x).compile()(cell, x), tuple[Array, str])
assert_type(step.eval_shape(cell, x), tuple[Array, str])
assert_type(om.filter_checkify(loss)(cell, x)[1], Array)
assert_type(cell.fast(x, scale=2.0), Array)
assert_type(cell.batched(x), Array)
assert_type(om.filter_jit(cell)(x), Array)
assert_type(om.filter_vmap(loss, (None, 0))(cell, x), Array)
assert_type(om.filter_checkpoint(loss)(cell, x, power=3), Array)
assert_type(om.filter_value_and_grad(loss)(cell, x), tuple[Array, Any])
assert_type(om.filter_jit(om.filter_value_and_grad(loss))(cell, x)[0], Array)
assert_type(om.filter_custom_vjp(loss)(cell, x), Array)
assert_type(om.filter_custom_jvp(loss)(cell, x), Array)
assert_type(om.filter_shard_map(cell, in_specs=jax.P(), out_specs=jax.P())(x), Array)
assert_type(om.filter_scan(lambda h, _: (cell(h), cell(h)), x, length=2), tuple[Array, Array])
assert_type(om.filter_fori_loop(0, 2, lambda _, h: cell(h), x), Array)
assert_type(om.filter_while_loop(lambda h: h.sum() < 1, cell, x), Array)
assert_type(om.filter_cond(True, cell, cell, x), Array)
assert_type(om.filter_odeint(lambda y, t: cell(y), x, [0.0, 1.0]), Array)
assert_type(om.filter_eval_shape(Cell, 2, key=key), Cell)

assert_type(om.clone(cell), Cell)
assert_type(om.freeze(cell, (om.Param, "linear.*", om.Not(nn.Linear), ...)), Cell)
assert_type(om.load("cell.safetensors", cell), Cell)
assert_type(om.materialize(cell, x), Cell)
assert_type(om.pure(cell).unwrap(), Cell)
assert_type(om.modules(cell, nn.Linear), list[tuple[str, nn.Linear]])
assert_type(om.MovingAverage(cell).averaged(cell), Cell)
graph, params, rest = om.split(cell, om.Param, ...)
assert_type(graph, om.GraphDef)
assert_type(params, dict[str, Array])
om.Optimizer(cell, optax.adam(1e-3)).update(cell, om.filter_grad(loss)(cell, x))
om.metrics.Collection(loss=om.metrics.Mean()).update(loss=1.0)

stack = nn.Stack(lambda key: Cell(2, key=key), 3, key=om.Rng(0))
assert_type(stack[0], Cell)
assert_type(list(nn.Stack.of([cell])), list[Cell])
assert_type(om.take(om.stack([cell, cell]), jnp.array(0)), Cell)
"""

REJECTED = """
_ = cell.linaer  # error: reportAttributeAccessIssue
_ = cell.linear.wieght  # error: reportAttributeAccessIssue
cell.linaer = cell.linear  # error: reportAttributeAccessIssue
cell.linear = "linear"  # error: reportAttributeAccessIssue
_ = om.clone(cell).linaer  # error: reportAttributeAccessIssue

Affine(x)  # error: reportCallIssue
Affine(x, x, x, "name")  # error: reportCallIssue
Affine(x, x, nmae="a")  # error: reportCallIssue
Affine("weight", x)  # error: reportArgumentType
Cell(2)  # error: reportCallIssue
nn.Linear(2, 2.0, key=key)  # error: reportArgumentType

step(cell)  # error: reportCallIssue
step(affine, x)  # error: reportArgumentType
step.lower(cell)  # error: reportCallIssue
step.lower(cell, x).compile()(x)  # error: reportCallIssue
cell.fast(x, scael=2.0)  # error: reportCallIssue
cell.batched()  # error: reportCallIssue
om.filter_grad(loss)(cell, x, power="2")  # error: reportArgumentType
om.filter_hessian(loss)(cell)  # error: reportCallIssue
om.filter_checkpoint(loss)(x, x)  # error: reportArgumentType
om.filter_custom_vjp(loss)(cell)  # error: reportCallIssue
om.filter_vmap(loss, rng="fork")  # error: reportArgumentType
om.state(cell, 3)  # error: reportArgumentType
_ = nn.Stack.of([cell])[0].linaer  # error: reportAttributeAccessIssue
nn.Conv2d(1, 1, 3)  # error: reportCallIssue
cell.linear.weight = 1.0  # error: reportAttributeAccessIssue
"""


def code_of(page):
    """The snippets of a page as one file, each on its own lines."""
    lines = []
    for block in blocks_of(page):
        if block.info.split()[:1] == ["python"]:
            lines += [""] * (block.line - len(lines)) + block.text.splitlines()
    return "\n".join(lines)


MANUAL = {f"page_{page.stem.replace('-', '_')}": code for page in PAGES if (code := code_of(page))}
SOURCES = {"accepted": PRELUDE + ACCEPTED, "rejected": PRELUDE + REJECTED, **MANUAL}
# Reading other libraries' code would double mypy's time, and pyright covers their use.
MYPY_SETTINGS = """
[mypy]
follow_imports = silent
ignore_missing_imports = True
allow_redefinition = True

[mypy-{}]
follow_imports = skip
follow_imports_for_stubs = True
""".format(
    ",".join(
        f"{name}.*"
        for name in [
            "blackjax",
            "diffrax",
            "optimistix",
            "optax",
            "orbax",
            "rich",
            "scipy",
            "treescope",
            "jax.experimental",
        ]
    )
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = tmp_path_factory.mktemp("typing")
    for name, source in SOURCES.items():
        (project / f"{name}.py").write_text(source, encoding="utf-8")
    return project


@pytest.fixture(scope="module")
def diagnostics(project):
    (project / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["summary"]["filesAnalyzed"] == len(SOURCES)
    return report["generalDiagnostics"]


def reported(diagnostics, name):
    lines = SOURCES[name].splitlines()
    found = [entry for entry in diagnostics if Path(entry["file"]).stem == name]
    return [(lines[entry["range"]["start"]["line"]], entry) for entry in found]


@pytest.mark.parametrize("name", ["accepted", *MANUAL])
def test_right_code_is_accepted_with_its_types_known(diagnostics, name):
    assert [(line, entry["message"]) for line, entry in reported(diagnostics, name)] == []


def test_each_mistake_is_rejected_for_its_own_reason(diagnostics):
    expected = set(re.findall(r"^(.*# error: (\w+))$", REJECTED, re.MULTILINE))
    assert {(line, entry["rule"]) for line, entry in reported(diagnostics, "rejected")} == expected


def test_mypy_accepts_the_manual_and_sees_a_mistake(project):
    (project / "mypy.ini").write_text(MYPY_SETTINGS)
    (project / "mistake.py").write_text(f"{PRELUDE}\nnn.Stack.of([cell])[0].linaer")
    command = [sys.executable, "-m", "mypy", "mistake.py", *[f"{name}.py" for name in MANUAL]]
    environment = os.environ | {"MYPYPATH": str(ROOT), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert [line for line in errors if not line.startswith("mistake.py")] == []
    assert ['"Cell" has no attribute "linaer"' in line for line in errors] == [True], done.stderr
