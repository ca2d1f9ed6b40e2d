"""Random programs on random graphs give what eager Python gives, or raise and change nothing.

Set OBJMOD_PROGRAMS to run more of them.
"""

import collections
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.law.eager import Eager, Illegal, PlainUnit, Replicas
from tests.law.graphs import Unit, build, graph_plans
from tests.law.programs import programs
from tests.law.running import (
    Boom,
    assert_close,
    assert_same_state,
    attempt,
    load,
    replicas,
    stacked,
)

BATCH = 100
BATCHES = int(os.environ.get("OBJMOD_PROGRAMS", 200)) // BATCH


def check(plans, program, is_jit_disabled):
    units, plain_units = build(Unit, plans, 0), build(PlainUnit, plans, 0)
    stacks = {depth: stacked(replicas(Unit, plans, depth)) for depth in program.stacks}
    plain_stacks = {depth: Replicas(replicas(PlainUnit, plans, depth)) for depth in program.stacks}
    roots = [*plain_units, *[unit for stack in plain_stacks.values() for unit in stack]]
    eager = Eager(roots, is_jit_disabled)
    calls = load(program, om, units, stacks, lambda x: x * np.array([1, -0.7]) + 0.05)
    plain_calls = load(
        program, eager, plain_units, plain_stacks, lambda x: [x + 0.05, x * -0.7 + 0.05]
    )
    ending = "ran to the end"
    for number, (call, plain_call) in enumerate(zip(calls, plain_calls, strict=True)):
        x, before = 0.83 - 0.31 * number, eager.save()
        with jax.disable_jit(is_jit_disabled):
            found = attempt(*call, jnp.array(np.float64(x)))
        expected = attempt(*plain_call, x)
        if isinstance(found, om.ObjmodError):
            if not isinstance(expected, Illegal) and not any(
                p in str(found) for p in program.may_raise
            ):
                raise found
            eager.restore(before)
            ending = "was refused"
        elif isinstance(found, Boom) or isinstance(expected, Exception):
            assert type(found) is type(expected), f"call {number}: {found!r}, not {expected!r}"
            ending = "raised its own error"
        else:
            assert_close(float(found), expected)
        assert_same_state(units, stacks, plain_units, plain_stacks)
    return ending


def check_many(seed, count, least_share, is_jit_disabled):
    sources, failures, endings = set(), [], collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(graph_plans, programs(is_jit_disabled))
    def run(plans, program):
        # Left alone, Hypothesis spends most examples on one program with other graphs.
        hypothesis.assume(failures or program.source not in sources)
        sources.add(program.source)
        failures.append(program)
        with jax.enable_x64(True):  # tight comparisons, and no predicate flips by rounding
            endings[check(plans, program, is_jit_disabled)] += 1
        failures.pop()

    run()
    jax.clear_caches()
    # A refusal is always allowed, so without this the programs could pass and compare nothing.
    assert endings["ran to the end"] >= least_share * count, endings


def test_a_few_programs_do_what_eager_python_does():
    check_many(0, BATCH // 4, least_share=0.5, is_jit_disabled=False)


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.full_run
def test_programs_do_what_eager_python_does(batch):
    check_many(batch, BATCH, least_share=0.75, is_jit_disabled=False)


@pytest.mark.parametrize("batch", range(BATCHES // 2))
@pytest.mark.full_run
def test_programs_do_what_eager_python_does_with_jit_disabled(batch):
    # So few programs vary more in how many are refused.
    check_many(batch, BATCH // 5, least_share=0.5, is_jit_disabled=True)
