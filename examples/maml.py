"""Model-agnostic meta-learning (MAML): learn weights that fit a new sine wave in 3 steps.

The inner loop trains a clone in place, with an ordinary optimizer. The outer gradient goes
through those writes, second derivatives included.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float
from matplotlib.figure import Figure
from tqdm import trange

import objmod as om
from objmod import nn

TASKS = 16
SHOTS = 10
INNER_STEPS = 3
INNER_RATE = 0.01


class Task(om.Module):
    """A sine wave of random amplitude and phase, which hands out fresh samples of itself."""

    amplitude: Float[Array, ""]
    phase: Float[Array, ""]
    rng: om.Rng

    def __init__(self, rng: om.Rng):
        self.amplitude = jax.random.uniform(rng(), minval=0.1, maxval=5)
        self.phase = jax.random.uniform(rng(), maxval=jnp.pi)
        self.rng = om.Rng(rng())

    def __call__(self, x: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
        return self.amplitude * jnp.sin(x + self.phase)

    def sample(self) -> tuple[Float[Array, "shots 1"], Float[Array, "shots 1"]]:
        x = jax.random.uniform(self.rng(), (SHOTS, 1), minval=-5, maxval=5)
        return x, self(x)


def loss_fn(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def adapt(model, x, y):
    """A clone of `model`, trained on one task's samples."""
    learner = om.clone(model)
    optimizer = om.Optimizer(learner, optax.sgd(INNER_RATE))

    def step(_, __):
        optimizer.update(learner, om.filter_grad(loss_fn)(learner, x, y))

    om.filter_fori_loop(0, INNER_STEPS, step, None)
    return learner


def meta_loss(model, rng, tasks):
    """The mean error over new tasks after adapting, with the error before as a second result."""

    def errors():
        task = Task(rng)  # each lane gets its own keys from the captured stream
        learner = adapt(model, *task.sample())
        unseen = task.sample()
        return loss_fn(learner, *unseen), loss_fn(model, *unseen)

    after, before = om.filter_vmap(errors, axis_size=tasks)()
    return after.mean(), before.mean()


@om.filter_jit
def train_step(model, optimizer, rng):
    (loss, _), grads = om.filter_value_and_grad(meta_loss, has_aux=True)(model, rng, TASKS)
    optimizer.update(model, grads)
    return loss


def plot(model, rng, path):
    grid = jnp.linspace(-5, 5, 200)[:, None]

    @om.filter_jit
    def curves():
        task = Task(rng)
        x, y = task.sample()
        return x, y, task(grid), model(grid), adapt(model, x, y)(grid)

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes in figure.subplots(1, 3, sharey=True):
        x, y, truth, before, after = curves()
        axes.plot(grid, truth, color="0.7", label="new task")
        axes.plot(x, y, "k.", label="samples")
        axes.plot(grid, before, "--", label="before")
        axes.plot(grid, after, label=f"after {INNER_STEPS} steps")
    figure.legend(handles=list(axes.lines), loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 400 if args.quick else 8000

    rng = om.Rng(jax.random.key(0))
    model = nn.MLP(1, 1, 40, 2, jnp.tanh, key=rng())
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    optimizer = om.Optimizer(model, optax.chain(optax.clip_by_global_norm(10), adam))
    for _ in (bar := trange(steps, desc="training")):
        loss = train_step(model, optimizer, rng)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    after, before = map(float, om.filter_jit(meta_loss)(model, rng, 500))
    print(f"squared error on 500 new tasks: {before:.3f} before adapting, {after:.3f} after")
    plot(model, rng, args.out / "maml.png")
    return before, after


if __name__ == "__main__":
    main()
