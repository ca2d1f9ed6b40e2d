"""What pyright makes of user code: it must report just the lines marked `# error: rule`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import objmod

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
"""

SOURCES = {"accepted": PRELUDE + ACCEPTED, "rejected": PRELUDE + REJECTED}


@pytest.fixture(scope="module")
def diagnostics(tmp_path_factory):
    project = tmp_path_factory.mktemp("typing")
    for name, source in SOURCES.items():
        (project / f"{name}.py").write_text(source)
    settings = {"extraPaths": [str(Path(objmod.__file__).parent.parent)]}
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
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


@pytest.mark.full_run
def test_right_code_is_accepted_with_its_types_known(diagnostics):
    assert [(line, entry["message"]) for line, entry in reported(diagnostics, "accepted")] == []


@pytest.mark.full_run
def test_each_mistake_is_rejected_for_its_own_reason(diagnostics):
    expected = set(re.findall(r"^(.*# error: (\w+))$", REJECTED, re.MULTILINE))
    assert {(line, entry["rule"]) for line, entry in reported(diagnostics, "rejected")} == expected
