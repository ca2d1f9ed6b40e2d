"""A real Ctrl-C, or a NaN under `jax.debug_nans`, leaves every module whole.

Set OBJMOD_INTERRUPTS to send more signals.
"""

import asyncio
import faulthandler
import os
import random
import signal

import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from tests.models import Gain, f32, key

COUNT = int(os.environ.get("OBJMOD_INTERRUPTS", 20))


class Counts(om.Module):
    plain: jax.Array = om.buffer()
    taps: list = om.buffer()
    table: dict = om.buffer()
    child: om.Shared


class Run(om.Module):
    """The same, with a stream and an optimizer. JAX makes each typed key of a result in Python."""

    counts: Counts
    rng: om.Rng
    model: Gain
    optimizer: om.Optimizer


def train(run):
    advance(run.counts)
    grads = om.filter_grad(lambda model: model(jax.random.uniform(run.rng()) // 1 - 1))(run.model)
    run.optimizer.update(run.model, grads)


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
    model, stream, draws = Gain(0), om.Rng(key()), 0
    run = Run(counts, om.Rng(key()), model, om.Optimizer(model, optax.sgd(1.0)))
    step, rng, caught = om.filter_jit(train, donate=donate), random.Random(0), 0

    # A function of its own, since Python 3.13 lets a signal at the end of a loop escape a `try`.
    def step_until(handled):
        while not handled:
            if path == "slow":
                step._function.plans.clear()
            step(run)

    while caught < COUNT:
        step(run), step(run)
        try:
            step_until(interrupt_after(rng.uniform(1e-5, 2e-3)))
        except KeyboardInterrupt:
            caught += 1
        except ValueError as error:  # as jaxlib reports one that comes while it compares cache keys
            assert "KeyboardInterrupt" in str(error)
            caught += 1
        steps = [*om.state(counts).values(), model.w, run.optimizer.step]
        assert len({float(array) for array in steps}) == 1
        while draws < counts.plain.item():
            draws, _ = draws + 1, stream()
        assert run.rng.key == stream.key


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


def donating_step(send=None):
    model = Gain(0)

    @om.filter_jit(donate=True)
    def step():
        model.w += 1
        jax.debug.callback(lambda: send and os.kill(os.getpid(), send))

    return step


def test_a_signal_that_was_held_back_reaches_an_event_loop_once():
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, seen.append, "signal")
        for _ in range(2):
            step()
            jax.effects_barrier()
            await asyncio.sleep(0.05)

    seen, step = [], donating_step(signal.SIGTERM)
    asyncio.run(main())
    assert seen == ["signal"] * 2


def test_a_handler_that_c_code_set_is_kept(tmp_path):
    old = signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "log", "w") as log:
        try:
            faulthandler.register(signal.SIGUSR1, log, all_threads=False)
            step = donating_step()
            step(), step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, old)
    assert "test_a_handler_that_c_code_set_is_kept" in (tmp_path / "log").read_text()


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
