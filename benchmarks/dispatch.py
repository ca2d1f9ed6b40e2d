"""Warm time for one call, as a multiple of a hand-written `jax.jit`'s.

The model is so small that the time is all dispatch. Where objmod alternates between two models or
modes, so does the hand-written code, since that alone costs time in the processor's caches.
"""

import dataclasses
import functools
import itertools
import logging
import statistics
import types
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from tqdm import tqdm

import objmod as om
from benchmarks import peers
from benchmarks.models import (
    ADAM,
    WIDTH,
    Net,
    forward_by_hand,
    params_of,
    step,
    training_by_hand,
)
from benchmarks.timing import Job, ratios, report, seconds_per_call

TARGETS = {
    ("train step", 64): 1.15,
    ("train step", 2): 1.3,
    ("forward", 64): 1.2,
    ("forward", 2): 1.6,
}
TWO_MODELS, TWO_MODES = "two models in turn", "train and eval in turn"
CHART = Path("outputs/dispatch.png")
_REPLAY_BUFFER = [types.SimpleNamespace(reward=0.0) for _ in range(200_000)]


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    is_noisy: bool = False
    epochs: int = 3


class Trainer:
    """A plain object with all that a trainer usually has. Its step reads some of it."""

    def __init__(self, function: Any, model: Net, optimizer: om.Optimizer | None = None):
        self.function, self.model, self.optimizer = function, model, optimizer
        self.config, self.logger, self.bar = Config(), logging.getLogger("run"), tqdm(disable=True)
        self.loader, self.steps, self.loss = iter(range(10)), 0, None
        self.buffer = _REPLAY_BUFFER

    @om.filter_jit
    def step(self, x: jax.Array) -> Any:
        self.logger.debug("tracing the step")
        x = self.config.scale * x if self.config.is_noisy else x
        if self.optimizer is None:
            return self.function(self.model, x)
        return self.function(self.model, self.optimizer, x)


def objmod_jobs(function: Any, make: Any, x: jax.Array) -> dict[str, Job]:
    """Each way of calling `function(*make(), x)`."""
    jitted = om.filter_jit(function)
    given, held, switched = make(), make(), make()
    capturing = om.filter_jit(lambda x: function(*held, x))
    trainer = Trainer(function, *make())
    models = itertools.cycle([make(), make()])
    modes = itertools.cycle([True, False])

    def switch_mode() -> Any:
        switched[0].training = next(modes)
        return jitted(*switched, x)

    return {
        "arguments": lambda: jitted(*given, x),
        "captured": lambda: capturing(x),
        "through a plain trainer": lambda: trainer.step(x),
        TWO_MODELS: lambda: jitted(*next(models), x),
        TWO_MODES: switch_mode,
    }


def forward_jobs(depth: int, x: jax.Array) -> tuple[Job, dict[str, Job], dict[str, Job]]:
    by_hand = jax.jit(lambda params, x, training=True: forward_by_hand(params, x), static_argnums=2)
    params, models = params_of(Net(depth)), itertools.cycle([params_of(Net(depth)) for _ in "ab"])
    modes = itertools.cycle([True, False])
    alternating = {
        TWO_MODELS: lambda: by_hand(next(models), x),
        TWO_MODES: lambda: by_hand(params, x, next(modes)),
    }
    ours = objmod_jobs(lambda model, x: model(x), lambda: (Net(depth),), x)
    return lambda: by_hand(params, x), alternating, ours


def train_jobs(depth: int, x: jax.Array) -> tuple[Job, dict[str, Job], dict[str, Job]]:
    training = functools.partial(training_by_hand, depth, x)

    def make() -> tuple[Net, om.Optimizer]:
        model = Net(depth)
        return model, om.Optimizer(model, ADAM)

    runs, switched = itertools.cycle([training(), training()]), training()
    modes = itertools.cycle([True, False])
    alternating = {TWO_MODELS: lambda: next(runs)(), TWO_MODES: lambda: switched(next(modes))}
    donated, donating = make(), om.filter_jit(step, donate=True)
    ours = objmod_jobs(step, make, x) | {"donate=True": lambda: donating(*donated, x)}
    return training(), alternating, ours


def report_new_models(x: jax.Array) -> None:
    """Models are built beforehand around the same arrays, and each is passed once."""
    ours, theirs = om.filter_jit(lambda model, x: model(x)), eqx.filter_jit(lambda m, x: m(x))
    print("a new model object on each call, against eqx.filter_jit")
    for depth in (2, 8, 64):
        model, found = Net(depth), []
        for _ in range(31):
            clones = [om.merge(*om.split(model)) for _ in range(20)]
            others = [peers.EquinoxNet(model) for _ in clones]
            times = [
                seconds_per_call(lambda f=f, models=models: f(models.pop(), x), len(models))
                for f, models in ((ours, clones), (theirs, others))
            ]
            found.append(times[0] / times[1])
        report(f"forward, {depth} layers", statistics.median(found), 1.0)


def report_assigned_rate(x: jax.Array) -> None:
    model, jitted = Net(2), om.filter_jit(step)
    optimizer = om.Optimizer(model, optax.inject_hyperparams(optax.adam)(1e-3))

    def assigning(rate: Any) -> Job:
        def job() -> Any:
            optimizer.state["hyperparams.learning_rate"] = rate
            return jitted(model, optimizer, x)

        return job

    print("a train step of 2 layers after assigning its rate, against assigning an array")
    _, found = ratios(assigning(jnp.float32(1e-3)), {"a float": assigning(1e-3)})
    report("a float", found["a float"], 2.0)


def draw(results: dict[str, dict[str, float]]) -> None:
    figure, rows = plt.subplots(len(results), sharex=True, figsize=(7, 5), layout="constrained")
    for axes, (title, found) in zip(rows, results.items(), strict=True):
        bars = axes.barh(list(found), list(found.values()), color=["#1f6fb2"] + ["#b0b0b0"] * 3)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.8, 150))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    figure.supxlabel("time for one call, as a multiple of hand-written jax.jit", fontsize="medium")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=110)


def main() -> None:
    x = jnp.ones((4, WIDTH))
    results = {}
    for (task, depth), target in TARGETS.items():
        is_training = task == "train step"
        baseline, alternating, ours = (train_jobs if is_training else forward_jobs)(depth, x)
        theirs = (peers.train_jobs if is_training else peers.forward_jobs)(depth, x)
        seconds, found = ratios(baseline, ours | theirs, baselines=alternating)
        title = f"{task}, {depth} layers"
        print(f"{title} (hand-written: {seconds * 1e6:.0f} us)")
        for name in ours:
            report(name, found[name], 1.0 if name == "donate=True" else target)
        print("  " + ", ".join(f"{name} {found[name]:.1f} x" for name in theirs))
        results[title] = {"objmod": found["arguments"]} | {name: found[name] for name in theirs}
    report_new_models(x)
    report_assigned_rate(x)
    draw(results)
    print(f"The chart is in {CHART}.")
