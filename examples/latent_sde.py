"""A latent SDE that learns how a particle moves between two wells, from noisy measurements.

The prior is an SDE. The posterior has the same diffusion, and a drift that also reads the later
measurements. By Girsanov's theorem their KL divergence is an integral along the path, so it is
solved for as one more part of the state. Training maximizes the evidence lower bound.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import objmod as om
from objmod import nn

BATCH_SIZE, NOISE, DIFFUSION, STEPS = 64, 0.1, 0.6, 4
TS = np.linspace(0, 4, 21, dtype=np.float32)


def true_drift(z):
    return z - z**3


class LatentSDE(om.Module):
    encoder: nn.RNN
    prior: nn.MLP
    steering: nn.MLP
    log_diffusion: jax.Array
    rng: om.Rng

    def __init__(self, width: int = 24, *, key: PRNGKeyArray):
        self.rng = om.Rng(key)
        self.encoder = nn.RNN(nn.GRUCell(1, 8, key=self.rng()), reverse=True)
        self.prior = nn.MLP(1, 1, width, 1, jnp.tanh, key=self.rng())
        self.steering = nn.MLP(8 + 3, 1, width, 1, jnp.tanh, key=self.rng())
        self.log_diffusion = jnp.zeros(1)

    def posterior(self, series: Float[Array, " time"]) -> tuple[Float[Array, " time"], Array]:
        """One path, and its KL divergence from the prior. Every particle starts at zero."""
        contexts, _ = self.encoder(series[:, None])
        scale = jnp.exp(self.log_diffusion)

        def drift(state, t):
            z, following = state[0], jnp.searchsorted(TS, t)
            gap, wait = series[following] - z, jnp.asarray(TS)[following, None] - t
            push = self.steering(jnp.concatenate([z, 3 * gap, 10 * wait, contexts[following]]))
            return self.prior(z) + 3 * scale * push, 0.5 * jnp.sum((3 * push) ** 2)

        zs, divergences = om.filter_sdeint(
            drift,
            lambda state, t: (scale, 0.0),
            (jnp.zeros(1), jnp.zeros(())),
            TS,
            steps=STEPS,
            key=self.rng,
        )
        return zs[:, 0], divergences[-1]

    def sample(self, count: int) -> Float[Array, "count time"]:
        return simulate(self.prior, jnp.exp(self.log_diffusion), count, self.rng)


def simulate(drift, scale, count, rng):
    def diffusion(z, t):
        return jnp.broadcast_to(scale, z.shape)

    start = jnp.zeros((count, 1))
    return om.filter_sdeint(lambda z, t: drift(z), diffusion, start, TS, steps=STEPS, key=rng)[
        ..., 0
    ].T


def loss_fn(model, series):
    paths, divergences = om.filter_vmap(lambda one: model.posterior(one))(series)
    return jnp.mean(divergences - norm.logpdf(series, paths, NOISE).sum(-1))


@om.filter_jit
def train_step(model, optimizer, series):
    loss, grads = om.filter_value_and_grad(loss_fn)(model, series)
    optimizer.update(model, grads)
    return loss


def plot(model, series, path):
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    left.plot(TS, series[:20].T, color="C1", lw=0.7)
    left.set(xlabel="time", title="measured", ylim=(-2, 2))
    middle.plot(TS, model.sample(20).T, color="C0", lw=0.7)
    middle.set(xlabel="time", title="drawn from the prior", ylim=(-2, 2))
    zs = jnp.linspace(-1.5, 1.5, 61)[:, None]
    right.plot(zs, model.prior(zs), label="learned")
    right.plot(zs, true_drift(zs), "--", label="true")
    right.set(xlabel="position", title="drift")
    right.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 200 if args.quick else 1200

    rng, random = om.Rng(jax.random.key(0)), np.random.default_rng(0)
    paths = np.asarray(simulate(true_drift, DIFFUSION, 1000, rng))
    series = (paths + NOISE * random.normal(size=paths.shape)).astype(np.float32)
    model = LatentSDE(key=rng())
    adam = optax.adam(optax.cosine_decay_schedule(3e-2, steps))
    optimizer = om.Optimizer(model, optax.chain(optax.clip_by_global_norm(10), adam))
    for _ in (bar := trange(steps, desc="training")):
        loss = train_step(model, optimizer, random.choice(series, BATCH_SIZE))
        bar.set_postfix(loss=f"{loss:.1f}", refresh=False)

    visited = jnp.reshape(paths, (-1, 1))
    error = float(jnp.sqrt(jnp.mean((model.prior(visited) - true_drift(visited)) ** 2)))
    size, diffusion = float(np.std(true_drift(visited))), float(jnp.exp(model.log_diffusion[0]))
    print(f"the drift's RMS error: {error:.2f} (its size is {size:.2f})")
    print(f"the diffusion: {diffusion:.2f} (truly {DIFFUSION})")
    plot(model, series, args.out / "latent_sde.png")
    return error, size


if __name__ == "__main__":
    main()
