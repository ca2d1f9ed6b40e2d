"""A real Ctrl-C, or a NaN under `jax.debug_nans`, leaves every module whole.

Set OBJMOD_INTERRUPTS to send more signals.
"""

import os
import random
import signal

import jax
import jax.numpy as jnp
import pytest

import objmod as om
from tests.models import Gain, f32

COUNT = int(os.environ.get("OBJMOD_INTERRUPTS", 20))


class Counts(om.Module):
    plain: jax.Array = om.buffer()
    taps: list = om.buffer()
    table: dict = om.buffer()
    child: om.Shared


def advance(counts):
    counts.plain += 1
    counts.taps[0] += 1
    counts.table["a"] += 1
    counts.child.value += 1


@pytest.fixture
def interrupt_after():
    """Gives a list that is empty until the signal has been handled."""
    handled = []

    def interrupt(*_):
        handled.append(True)
        raise KeyboardInterrupt

    def start(seconds):
        handled.clear()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return handled

    old = signal.signal(signal.SIGALRM, interrupt)
    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, old)


# Python drops an exception that is raised in a finalizer or in one of the collector's callbacks.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("donate", [False, True], ids=["keeping", "donating"])
@pytest.mark.parametrize("path", ["warm", "slow"])
def test_an_interrupt_leaves_the_state_of_before_or_after_a_call(path, donate, interrupt_after):
    counts = Counts(f32(0), [f32(0)], {"a": f32(0)}, om.Shared(f32(0)))
    step, rng, caught = om.filter_jit(advance, donate=donate), random.Random(0), 0

    # A function of its own, since Python 3.13 lets a signal at the end of a loop escape a `try`.
    def step_until(handled):
        while not handled:
            if path == "slow":
                step._function.plans.clear()
            step(counts)

    while caught < COUNT:
        step(counts), step(counts)
        try:
            step_until(interrupt_after(rng.uniform(1e-5, 2e-3)))
        except KeyboardInterrupt:
            caught += 1
        except ValueError as error:  # as jaxlib reports one that comes while it compares cache keys
            assert "KeyboardInterrupt" in str(error)
            caught += 1
        assert len({float(array) for array in om.state(counts).values()}) == 1


@pytest.fixture
def _ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, old)


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_signal_in_the_middle_of_a_donating_program_waits_for_its_writes(calls_before):
    model, armed = Gain(0), []

    @om.filter_jit(donate=True)
    def step():
        model.w += 1
        jax.debug.callback(lambda: armed and os.kill(os.getpid(), signal.SIGINT))

    for _ in range(calls_before):
        step()
    jax.effects_barrier()
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        step()
        jax.effects_barrier()
    assert model.w == calls_before + 1


@pytest.mark.parametrize("is_set_at_first", [False, True])
def test_a_nan_in_a_warm_donating_step_raises_and_keeps_the_weights(is_set_at_first):
    @om.filter_jit(donate=True)
    def step(model, x):
        model.w += jnp.log(x)

    model = Gain(2)
    with jax.debug_nans(is_set_at_first):
        for _ in range(3):
            step(model, f32(1))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        step(model, f32(-1))
    before = model.w
    assert jnp.copy(before) == 2
    step(model, f32(1))
    assert before.is_deleted()
