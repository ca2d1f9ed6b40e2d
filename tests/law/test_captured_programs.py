"""Under `om.capture`, random programs show what a Python loop collects by hand.

Set OBJMOD_PROGRAMS to run more of them.
"""

import collections
import os
import re
from collections.abc import Callable
from types import SimpleNamespace

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import objmod as om
from tests.law.eager import Eager, Illegal, PlainUnit, Replicas
from tests.law.graphs import UNITS, Unit, build, graph_plans
from tests.law.programs import DEPTH, programs
from tests.law.running import (
    Boom,
    assert_close,
    assert_same_state,
    attempt,
    load,
    replicas,
    stacked,
)

BATCH = 30
BATCHES = int(os.environ.get("OBJMOD_PROGRAMS", 200)) // 200
OWNERS = [*[f"units.{i}" for i in range(UNITS)], *[f"stacks.{i}" for i in range(DEPTH + 1)]]
PATHS = [*OWNERS, *[f"{owner}.applied" for owner in OWNERS]]


class SeenUnit(Unit):
    __call__ = Unit.recall

    def recall(self, x):
        return self(x)

    def apply(self, x):
        om.record(self, "applied", y := super().apply(x))
        return y


class CollectingUnit(PlainUnit):
    collect = staticmethod(lambda suffix, value: value)  # a unit that a program made has no path

    def recall(self, x):
        return self.collect("", super().recall(x))

    def apply(self, x):
        return self.collect(".applied", super().apply(x))


class Model(om.Module):
    units: list
    stacks: dict
    step: Callable | None = om.field(opaque=True, default=None)

    def __call__(self, unit, x):
        return self.step(unit, x)


def entries(calls):
    """What `om.capture` promises for these pairs of a path and an output."""
    outputs = collections.defaultdict(list)
    for path, output in calls:
        outputs[path].append(output)
    return {path: found[0] if len(found) == 1 else stack(found) for path, found in outputs.items()}


def stack(outputs):
    forms = [jax.tree.map(np.shape, output) for output in outputs]
    is_alike = all(form == forms[0] for form in forms)
    return jax.tree.map(lambda *parts: np.stack(parts), *outputs) if is_alike else outputs


class Collecting(Eager):
    """Keeps a list of calls, which is rolled back like any other state."""

    def __init__(self, roots):
        super().__init__(roots)
        self.where, self.seen = (), SimpleNamespace(calls=[])

    def name(self, unit, path):
        def collect(suffix, value):
            if path + suffix in self.where:
                self.seen.calls.append((path + suffix, float(value)))
            return value

        unit.collect = collect

    def save(self, roots=None):
        return [*super().save(roots), (self.seen, {"calls": [*self.seen.calls]})]

    def uncounted(self, fn):
        def checked(*args):
            count, result = len(self.seen.calls), fn(*args)
            if len(self.seen.calls) > count:
                raise Illegal("the number of calls is not known")
            return result

        return checked

    def stage(self, fn, *args):
        super().stage(self.uncounted(fn), *args)

    def filter_odeint(self, fn, *args, **options):
        return super().filter_odeint(self.uncounted(fn), *args, **options)

    def in_lanes(self, fn, *args):
        lanes, start = [], len(self.seen.calls)

        def lane(*args):
            result = fn(*args)
            lanes.append(entries(self.seen.calls[start:]))
            return result

        results = super().in_lanes(lane, *args)
        self.seen.calls[start:] = stack(lanes).items()
        return results


def check(plans, program, left_out):
    where = tuple(path for path in PATHS if path not in left_out)
    units, plain_units = build(SeenUnit, plans, 0), build(CollectingUnit, plans, 0)
    stacks = {d: stacked(replicas(SeenUnit, plans, d)) for d in program.stacks}
    plain_stacks = {d: Replicas(replicas(CollectingUnit, plans, d)) for d in program.stacks}
    named = [(unit, f"units.{i}") for i, unit in enumerate(plain_units)]
    named += [(unit, f"stacks.{d}") for d, layers in plain_stacks.items() for unit in layers]
    model, eager = Model(units, stacks), Collecting([unit for unit, _ in named])
    for unit, path in named:
        eager.name(unit, path)
    calls = load(program, om, units, stacks, lambda x: x * np.array([1, -0.7]) + 0.05)
    plain_calls = load(
        program, eager, plain_units, plain_stacks, lambda x: [x + 0.05, x * -0.7 + 0.05]
    )
    compared, pending = 0, [*enumerate(zip(calls, plain_calls, strict=True))]
    while pending:
        number, (call, (plain_step, plain_unit)) = current = pending.pop(0)
        model.step, unit = call
        eager.seen.calls = []
        x, before = 0.83 - 0.31 * number, eager.save()
        # Plain calls come in between, and must not share a trace with the captured ones.
        is_plain = number % 3 == 1
        eager.where = () if is_plain else where
        run = model.step if is_plain else om.capture(model, ("", *where))
        found = attempt(run, unit, jnp.array(np.float64(x)))
        expected = attempt(eager.filter_jit(plain_step), plain_unit, x)
        if isinstance(found, om.ObjmodError):
            phrases = [*program.may_raise, "that was made during the call"]
            if not isinstance(expected, Illegal) and not any(p in str(found) for p in phrases):
                raise found
            eager.restore(before)
            if named := re.search(r"cannot record '(.+?)'", str(found)):  # do as the message says
                where = tuple(path for path in where if path != named[1])
                pending.insert(0, current)
        elif isinstance(found, Boom) or isinstance(expected, Exception):
            if isinstance(expected, Illegal) and "except Boom" in program.source:
                return compared  # objmod traces all branches before it counts their calls
            assert isinstance(found, Boom) and isinstance(expected, Boom | Illegal)
        elif is_plain:
            assert_close(float(found), expected)
        else:
            seen, wanted = found[1], entries([*eager.seen.calls, ("", float(expected))])
            assert jax.tree.map(np.shape, seen) == jax.tree.map(np.shape, wanted)
            jax.tree.map(assert_close, seen, wanted)
            compared += len(seen) - 1
        assert_same_state(units, stacks, plain_units, plain_stacks)
    return compared


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.filterwarnings("ignore:om.capture.*matches nothing")  # a program need not use a path
@pytest.mark.full_run
def test_capture_sees_what_python_collects(batch):
    sources, failures, compared = set(), [], []

    @hypothesis.seed(batch)
    @hypothesis.settings(
        max_examples=BATCH,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(graph_plans, programs(), st.sets(st.sampled_from(PATHS), max_size=3))
    def run(plans, program, left_out):
        is_of_use = ".recall(" in program.source or ".apply(" in program.source
        hypothesis.assume(is_of_use and (failures or program.source not in sources))
        sources.add(program.source)
        failures.append(program)
        with jax.enable_x64(True):
            compared.append(check(plans, program, left_out))
        failures.pop()

    run()
    jax.clear_caches()
    # A refusal is often allowed, so without this the programs could pass and compare nothing.
    assert np.count_nonzero(compared) >= BATCH / 3, compared
