"""A deep ensemble for regression, with uncertainty bands.

Each replica predicts a mean and a noise level. In a gap in the data, the replicas disagree.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import objmod as om
from objmod import nn

REPLICAS = 10


class Regressor(om.Module):
    net: nn.MLP

    def __init__(self, *, key: PRNGKeyArray):
        self.net = nn.MLP(1, 2, 32, 2, jnp.tanh, key=key)

    def __call__(self, x: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The mean and the standard deviation of y."""
        mean, scale = self.net(x[:, None]).T
        return mean, jax.nn.softplus(scale) + 0.02


def make_data(rng, count):
    """A sine on two intervals, with more noise on the right one."""
    side = jax.random.rademacher(rng(), (count,))
    x = side * jax.random.uniform(rng(), (count,), minval=1, maxval=3)
    return x, jnp.sin(2 * x) + (0.15 + 0.08 * side) * jax.random.normal(rng(), (count,))


@om.filter_jit
@om.filter_vmap(in_axes=(0, 0, None, None))
def train_step(model, optimizer, x, y):
    loss, grads = om.filter_value_and_grad(lambda model: -norm.logpdf(y, *model(x)).mean())(model)
    optimizer.update(model, grads)
    return loss


@om.filter_jit
def predict(models, x):
    """The mixture's mean, its standard deviation, and the part of that due to disagreement."""
    means, scales = om.filter_vmap(lambda model: model(x))(models)
    return means.mean(0), jnp.sqrt(means.var(0) + jnp.mean(scales**2, 0)), means.std(0)


def plot(models, x, y, path):
    grid = jnp.linspace(-4, 4, 200)
    mean, total, disagreement = predict(models, grid)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for spread, label, alpha in (total, "with noise", 0.2), (disagreement, "of the means", 0.45):
        band = mean - 2 * spread, mean + 2 * spread
        axes.fill_between(grid, *band, color="C0", alpha=alpha, lw=0, label=f"2 s.d. {label}")
    axes.plot(grid, mean, label="mean")
    axes.plot(grid, jnp.sin(2 * grid), "--", color="0.4", lw=1, label="truth")
    axes.scatter(x, y, s=4, color="black", label="data")
    axes.set(xlabel="x", ylabel="y", xlim=(-4, 4), ylim=(-3, 3))
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 300 if args.quick else 2000

    rng = om.Rng(jax.random.key(0))
    x, y = make_data(rng, 200)
    tx = optax.adam(optax.cosine_decay_schedule(2e-2, steps))

    @om.filter_jit
    @om.filter_vmap
    def build(key):
        model = Regressor(key=key)
        return model, om.Optimizer(model, tx)

    models, optimizers = build(jax.random.split(rng(), REPLICAS))
    for _ in (bar := trange(steps, desc="training")):
        losses = train_step(models, optimizers, x, y)
        bar.set_postfix(loss=f"{losses.mean():.3f}", refresh=False)

    test_x, test_y = make_data(rng, 200)
    mean, total, disagreement = predict(models, test_x)
    coverage = float(jnp.mean(abs(test_y - mean) < 2 * total))
    near = float(disagreement.mean())
    between = float(predict(models, jnp.linspace(-1, 1, 200))[2].mean())
    print(f"held-out points within 2 standard deviations: {coverage:.1%}")
    print(f"disagreement: {near:.3f} on the data, {between:.3f} between its two intervals")
    plot(models, x, y, args.out / "deep_ensemble.png")
    return coverage, near, between


if __name__ == "__main__":
    main()
