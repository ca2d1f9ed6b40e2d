"""Whether long runs, and many rebuilt models, leave memory flat."""

import functools
import gc
import tracemalloc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
import psutil

import objmod as om
from benchmarks.models import WIDTH, Net, step
from benchmarks.timing import report
from objmod import nn


def report_growth(name: str, job: Callable[[], object], count: int) -> None:
    def usage_after(calls: int) -> tuple[int, int, int]:
        for _ in range(calls):
            jax.block_until_ready(job())
        gc.collect()
        resident = psutil.Process().memory_info().rss - tracemalloc.get_tracemalloc_memory()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0], resident

    usage_after(2)
    tracemalloc.start()
    before, after = usage_after(count // 10), usage_after(count)
    tracemalloc.stop()
    print(name)
    report("more live arrays", after[0] - before[0], 0, "")
    report("growth of Python's heap", (after[1] - before[1]) / 1e6, 0.5, "MB")
    report("resident memory, against that before", after[2] / before[2], 1.01)


def main() -> None:
    jitted, x = om.filter_jit(step), jnp.ones((4, WIDTH))
    model = Net(2)
    optimizer = om.Optimizer(model, optax.adam(1e-3))
    report_growth("100,000 steps", lambda: jitted(model, optimizer, x), 100_000)

    def rebuild_and_step() -> jax.Array:
        model = Net(8, 256)  # 6 MB with its optimizer
        return jitted(model, om.Optimizer(model, optax.adam(1e-3)), jnp.ones((4, 256)))

    report_growth("200 rebuilt models", rebuild_and_step, 200)

    class Trainer:
        def __init__(self) -> None:
            self.model, self.data = Net(2), jnp.ones((32_768, WIDTH))  # 1 MB
            self.step = om.filter_jit(self.loss)

        def loss(self) -> jax.Array:
            return self.model(self.data).sum()

    def drop_trainer_and_partial() -> jax.Array:
        trainer = Trainer()
        return trainer.step() + om.filter_jit(functools.partial(Trainer.loss, trainer))()

    report_growth("50 dropped trainers and partials", drop_trainer_and_partial, 50)

    def eager_gradient() -> object:
        stack = nn.Stack(lambda key: nn.MLP(WIDTH, WIDTH, WIDTH, 1, key=key), 2, key=key)
        return om.filter_grad(lambda stack: stack(x).sum())(stack)

    key = jax.random.key(0)
    report_growth("100 eager gradients of new stacks", eager_gradient, 100)
