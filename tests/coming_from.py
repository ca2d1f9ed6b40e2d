"""Runs the tables of docs/coming-from.md, with the code that the page shows.

A row's *scenario* is a short program for each column, in which `<0>`, `<1>`, ... stand for the
cell's pieces of code. The two programs must end in expressions of equal value.
"""

import ast
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import numpy as np

PAGE = Path(__file__).parent.parent / "docs" / "coming-from.md"

# Each library's prelude makes the same `model`, and the same `net` of two layers.
NUMBERS = """
import numpy as np
W, B = np.float32([[1, 2], [3, 4]]) / 4, np.float32([0.5, -1])
X, XS = np.float32([1, 2]), np.float32([[1, 2], [5, -3]])

def loss_fn(model, x):
    return (model(x) ** 2).sum()
"""
WITH_JAX = """
import jax, jax.numpy as jnp, optax
from jax import Array
from jax.experimental import checkify
key, tx, x, xs = jax.random.key(0), optax.sgd(0.125), jnp.array(X), jnp.array(XS)

def step(x, layer):
    return layer(x), x

def stacked(layer):
    return jax.tree.map(lambda x: jnp.stack([x, 2 * x]), layer)
"""
OURS = f"""{WITH_JAX}
import objmod as om
from objmod import nn

def linear(scale=1):
    layer = nn.Linear(2, 2, key=key)
    layer.weight, layer.bias = scale * W, scale * B
    return layer

model, a, b = linear(), linear(2), linear(3)
net = nn.Sequential(a, b)
"""


def section(library):
    return PAGE.read_text(encoding="utf-8").split(f"\n## {library}\n")[1].split("\n## ")[0]


def rows(library):
    """By each row's first cell, the code in the other two."""
    lines = [line for line in section(library).splitlines() if line.startswith("|")][2:]
    cells = [line.strip("| ").split(" | ") for line in lines]
    return {task: [re.findall("`(.+?)`", cell) for cell in pair] for task, *pair in cells}


def differences(library):
    """The bold start of each item above the table."""
    found = re.findall(r"^- \*\*(.+?)\*\*", section(library), re.MULTILINE | re.DOTALL)
    return [" ".join(text.split()) for text in found]


def run(prelude, program, code=()):
    assert {*re.findall(r"<(\d)>", program)} == {*map(str, range(len(code)))}, "code is not run"
    source = re.sub(r"<(\d)>", lambda match: code[int(match[1])], textwrap.dedent(program))
    *statements, last = ast.parse(NUMBERS + prelude + source).body
    module = sys.modules["scenario"] = types.ModuleType("scenario")  # dataclasses look it up
    try:
        exec(compile(ast.Module(statements, []), "scenario", "exec"), vars(module))
        return eval(ast.unparse(last), vars(module))
    finally:
        del sys.modules["scenario"]


def check_row(library, prelude, task, scenario):
    programs = [scenario] * 2 if isinstance(scenario, str) else scenario
    results = map(run, (prelude, OURS), programs, rows(library)[task])
    theirs, ours = (
        [x.tolist() if hasattr(x, "tolist") else x for x in jax.tree.leaves(result)]
        for result in results
    )
    assert theirs
    for expected, actual in zip(theirs, ours, strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, equal_nan=False)


def checks(heading):
    """Marks the test of one difference."""

    def mark(test):
        test.heading = heading
        return test

    return mark


def check_coverage(library, scenarios, tests):
    assert list(rows(library)) == list(scenarios)
    checked = [x.heading for x in tests.values() if callable(x) and "heading" in dir(x)]
    assert differences(library) == checked
