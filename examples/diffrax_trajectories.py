"""Fit a neural ODE to a pendulum's trajectories, with Diffrax as the solver.

`om.pure` turns a module, or one of its methods, into the immutable and differentiable pytree
that Diffrax expects.
"""

import argparse
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import objmod as om
from objmod import nn


def solve(field, y0, ts):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=ts[0],
        t1=ts[-1],
        dt0=0.1,
        y0=y0,
        saveat=diffrax.SaveAt(ts=ts),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        max_steps=256,
    )
    return solution.ys


def pendulum(t, y, args):
    angle, speed = y.T
    return jnp.stack([speed, -jnp.sin(angle) - 0.2 * speed], -1)


class Dynamics(om.Module):
    net: nn.MLP

    def __init__(self, *, key: PRNGKeyArray):
        self.net = nn.MLP(2, 2, 32, 2, jax.nn.silu, key=key)

    def field(self, t, y, args):
        return self.net(y)

    def __call__(
        self, y0: Float[Array, "*batch 2"], ts: Float[Array, " time"]
    ) -> Float[Array, "time *batch 2"]:
        return solve(om.pure(self.field), y0, ts)


def loss_fn(model, ts, ys):
    return jnp.mean((model(ys[0], ts) - ys) ** 2)


@om.filter_jit
def train_step(model, optimizer, ts, ys):
    loss, grads = om.filter_value_and_grad(loss_fn)(model, ts, ys)
    optimizer.update(model, grads)
    return loss


def plot(ts, truth, fitted, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    for index in range(truth.shape[1]):
        left.plot(*truth[:, index].T, ".", *fitted[:, index].T, "-", color=f"C{index}", ms=3)
        right.plot(ts, truth[:, index, 0], ".", ts, fitted[:, index, 0], color=f"C{index}", ms=3)
    left.set(xlabel="angle", ylabel="angular speed")
    right.set(xlabel="time", ylabel="angle")
    figure.suptitle("held-out starts: the pendulum (dots) and the model (lines)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 100 if args.quick else 2000

    rng = om.Rng(jax.random.key(0))
    ts = jnp.linspace(0, 12, 61)
    # No start has the energy to carry the pendulum over the top.
    starts = jax.random.uniform(rng(), (128, 2), minval=-1, maxval=1) * jnp.array([2.0, 1.0])
    ys = solve(pendulum, starts, ts)
    # The model sees the first 2 time units of 64 swings, and predicts all 12 of 64 others.
    train_ts, train_ys, held_out = ts[:11], ys[:11, :64], ys[:, 64:]

    model = Dynamics(key=rng())
    optimizer = om.Optimizer(model, optax.adam(optax.cosine_decay_schedule(2e-2, steps)))
    for _ in (bar := trange(steps, desc="training")):
        loss = train_step(model, optimizer, train_ts, train_ys)
        bar.set_postfix(loss=f"{loss:.1e}", refresh=False)

    fitted = model(held_out[0], ts)
    error = float(jnp.linalg.norm(fitted - held_out) / jnp.linalg.norm(held_out))
    print(f"relative error on held-out trajectories: {error:.1%}")
    plot(ts, held_out[:, :4], fitted[:, :4], args.out / "diffrax_trajectories.png")
    return error


if __name__ == "__main__":
    main()
