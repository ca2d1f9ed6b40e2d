"""A continuous normalizing flow, trained on two moons.

The model maps over its batch and solves an ODE for each point. The vector field draws a random
probe and differentiates a child network. No key or state is passed along by hand.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import multivariate_normal, norm
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from tqdm import trange

import objmod as om
from objmod import nn

BATCH_SIZE = 64
EXTENT = 4.0  # of the grid on which the density is integrated


class Flow(om.Module):
    """Carries data at time 0 to a standard normal at time 1, with velocity `net([*z, t])`."""

    net: Callable[[Array], Array]
    rng: om.Rng
    tolerance: float = 1e-4
    training: bool = True

    def field(self, state, t):
        """The rates of change of a point and of the log-density around it."""
        z, _ = state
        velocity, pullback = om.filter_vjp(lambda z: self.net(jnp.append(z, t)), z)
        if self.training:
            # Hutchinson's estimate. The probe is fixed for a solve, and differs between points.
            probe = jax.random.rademacher(self.rng(), z.shape, z.dtype)
            divergence = pullback(probe)[0] @ probe
        else:
            divergence = sum(pullback(axis)[0] @ axis for axis in jnp.eye(len(z)))
        return velocity, -divergence

    def solve(self, points: Float[Array, "batch dim"], ts: list[int]):
        """Each point's path and its change of log-density, by a solve of its own; and the stats."""

        def one(x):
            tolerances = {"rtol": self.tolerance, "atol": self.tolerance}
            return om.filter_odeint(self.field, (x, 0.0), ts, stats=True, **tolerances)

        return om.filter_vmap(one)(points)

    def __call__(
        self, points: Float[Array, "batch dim"]
    ) -> tuple[Float[Array, "batch dim"], Float[Array, " batch"]]:
        """Where each point ends, and how much its log-density changes on the way."""
        (zs, changes), _ = self.solve(points, [0, 1])
        return zs[:, -1], changes[:, -1]

    def log_density(self, points: Float[Array, "batch dim"]) -> Float[Array, " batch"]:
        z, change = self(points)
        return norm.logpdf(z).sum(-1) - change

    def sample(self, count: int) -> tuple[Float[Array, "count 2"], om.SolveStats]:
        """New points, by solving from normal noise at time 1 back to time 0."""
        (zs, _), stats = self.solve(jax.random.normal(self.rng(), (count, 2)), [1, 0])
        return zs[:, -1], stats


def lazy_flow(dim: int, width: int, *, key: PRNGKeyArray) -> Flow:
    """A flow whose first layer leaves its input size to `om.materialize`."""
    rng = om.Rng(key)
    first = nn.LazyLinear(width, key=rng())
    rest = nn.MLP(width, dim, width, 1, jnp.tanh, key=rng())
    return Flow(nn.Sequential(first, jnp.tanh, rest), om.Rng(rng()))


@om.filter_jit
def train_step(flow, optimizer, rng, points):
    batch = jax.random.choice(rng(), points, (BATCH_SIZE,))
    loss, grads = om.filter_value_and_grad(lambda flow: -flow.log_density(batch).mean())(flow)
    optimizer.update(flow, grads)
    return loss


def plot(points, density, samples, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharex=True, sharey=True)
    left.scatter(*points.T, s=4, color="tab:purple", linewidths=0)
    left.set(title="held-out points", aspect="equal", xlim=(-2.5, 2.5), ylim=(-2.2, 2.2))
    middle.imshow(density, extent=(-EXTENT, EXTENT) * 2, origin="lower", cmap="magma")
    middle.set(title="learned density", xticks=[], yticks=[])
    right.scatter(*samples.T, s=4, color="tab:orange", linewidths=0)
    right.set(title="samples, by solving backwards", aspect="equal")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps, width, cells = (80, 16, 50) if args.quick else (800, 32, 240)

    moons, _ = make_moons(6000, noise=0.08, random_state=0)
    points = jnp.asarray((moons - (0.5, 0.25)) / (0.87, 0.5))
    train, held_out = points[:4000], points[4000:]

    rng = om.Rng(jax.random.key(0))
    flow = om.materialize(lazy_flow(2, width, key=rng()), train)
    optimizer = om.Optimizer(flow, optax.adam(optax.cosine_decay_schedule(2e-2, steps)))
    for _ in (bar := trange(steps, desc="training")):
        loss = train_step(flow, optimizer, rng, train)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    spacing = 2 * EXTENT / cells
    centres = (jnp.arange(cells) + 0.5) * spacing - EXTENT
    grid = jnp.stack(jnp.meshgrid(centres, centres), -1).reshape(-1, 2)
    log_density = om.filter_jit(flow.eval().log_density)(jnp.concatenate([grid, held_out]))
    density = jnp.exp(log_density[: len(grid)]).reshape(cells, cells)

    mass = float(density.sum() * spacing**2)
    likelihood = float(log_density[len(grid) :].mean())
    gaussian = float(multivariate_normal.logpdf(held_out, train.mean(0), jnp.cov(train.T)).mean())
    print(f"the density integrates to {mass:.4f}")
    print(f"held-out log-likelihood: flow {likelihood:.3f}, fitted Gaussian {gaussian:.3f}")
    samples, stats = om.filter_jit(flow.sample)(len(held_out))
    evaluations = stats.evaluations
    print(
        f"evaluations per solve: {evaluations.mean():.0f} on average, {evaluations.max()} at most"
    )
    plot(held_out, density, samples, args.out / "flow.png")
    return mass, likelihood, gaussian


if __name__ == "__main__":
    main()
