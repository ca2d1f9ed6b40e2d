"""A reader sees the arrays of one step, although another thread is training."""

import contextlib
import copy
import pickle
import sys
import threading

import numpy as np
import optax
import pytest

import objmod as om
from objmod.core.scopes.threads import donating, undonated
from tests.models import Box, Gain, Pair

READERS = {
    "state": om.state,
    "clone": lambda run: om.state(om.clone(run)),
    "deepcopy": lambda run: om.state(copy.deepcopy(run)),
    "pickle": lambda run: om.state(pickle.loads(pickle.dumps(run))),
}


def no_state(params):
    return ()


def as_given(updates, state, params):
    return updates, state


@contextlib.contextmanager
def running(step):
    """Repeat `step` in another thread, which takes the turn as often as it can."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            step()

    step()
    thread = threading.Thread(target=repeat)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


STEPS = {"eager": lambda fn: fn, "jit": om.filter_jit, "donating": om.filter_jit(donate=True)}
CASES = [(read, step) for read in READERS for step in STEPS if step != "donating"]


@pytest.mark.parametrize(
    ("read", "step"), [*CASES, ("clone", "donating"), ("deepcopy", "donating")]
)
def test_a_reader_sees_one_step(read, step):
    model = Box([Gain(0) for _ in range(8)])
    run = Pair(model, om.Optimizer(model, optax.GradientTransformation(no_state, as_given)))
    ones = {path: 1 + array for path, array in om.state(model).items()}
    steps = set()
    with running(STEPS[step](lambda: run.right.update(model, ones))):
        while len(steps) < 15:
            (count,) = {np.asarray(array).item() for array in READERS[read](run).values()}
            steps.add(count)


def test_a_donor_and_a_reader_take_turns():
    inside, overlaps = [], []

    def visit(turn):
        with turn():
            inside.append(turn)
            threading.Event().wait(1e-4)
            overlaps.append(len(inside) > 1)
            inside.remove(turn)

    with running(lambda: visit(donating)):
        for _ in range(50):
            visit(undonated)
            threading.Event().wait(2e-4)
    assert len(overlaps) > 50 and not any(overlaps)
