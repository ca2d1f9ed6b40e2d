"""A latent ODE that denoises an oscillation and forecasts it.

A recurrent encoder reads the start of a series, and gives a distribution over a hidden state. A
neural ODE carries a draw from it through time. Training maximizes the evidence lower bound.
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

BATCH_SIZE = 64
NOISE = 0.1
POINTS, SEEN, DURATION = 21, 10, 10.0  # the encoder reads only the first SEEN points of a series


class LatentODE(om.Module):
    encoder: nn.RNN
    to_posterior: nn.Linear
    dynamics: nn.NeuralODE
    decoder: nn.Linear
    rng: om.Rng

    def __init__(self, latents: int = 4, width: int = 32, *, key: PRNGKeyArray):
        self.rng = om.Rng(key)
        self.encoder = nn.RNN(nn.GRUCell(1, width, key=self.rng()), reverse=True)
        self.to_posterior = nn.Linear(width, 2 * latents, key=self.rng())
        field = nn.MLP(latents, latents, width, 1, jnp.tanh, key=self.rng())
        self.dynamics = nn.NeuralODE(field, autonomous=True, rtol=1e-3, atol=1e-3)
        self.decoder = nn.Linear(latents, 1, key=self.rng())

    def __call__(
        self, seen: Float[Array, "batch seen"], ts: Float[Array, " time"]
    ) -> tuple[Float[Array, "batch time"], Float[Array, " batch"]]:
        """One draw of each series at `ts`, and its posterior's KL divergence from the prior."""
        _, summary = self.encoder(seen[..., None])
        mean, log_scale = jnp.split(self.to_posterior(summary), 2, axis=-1)
        start = mean + jnp.exp(log_scale) * jax.random.normal(self.rng(), mean.shape)
        divergence = jnp.sum((mean**2 + jnp.exp(2 * log_scale) - 1) / 2 - log_scale, -1)
        return self.decoder(self.dynamics(start, ts))[..., 0].T, divergence


def make_series(rng, count, ts):
    """Damped waves of random size and phase: as they are, and as measured."""
    cosine, sine = jax.random.normal(rng(), (2, count, 1))
    clean = jnp.exp(-0.1 * ts) * (cosine * jnp.cos(ts) + sine * jnp.sin(ts))
    return clean, clean + NOISE * jax.random.normal(rng(), clean.shape)


def loss_fn(model, series, ts):
    drawn, divergence = model(series[:, :SEEN], ts)
    return jnp.mean(divergence - norm.logpdf(series, drawn, NOISE).sum(-1))


@om.filter_jit
def train_step(model, optimizer, rng, ts):
    _, series = make_series(rng, BATCH_SIZE, ts)
    loss, grads = om.filter_value_and_grad(loss_fn)(model, series, ts)
    optimizer.update(model, grads)
    return loss


@om.filter_jit
def sample(model, seen, ts):
    # The model is captured, so each of the 20 lanes gets its own keys from its stream.
    return om.filter_vmap(lambda: model(seen, ts)[0], axis_size=20)()


def plot(ts, clean, seen, draws, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        lines = axes.plot(ts, draws[:, index].T, color="C0", alpha=0.3, lw=1)
        lines[0].set_label("draws from the model")
        axes.plot(ts, clean[index], "--", color="C1", label="truth")
        axes.plot(ts[:SEEN], seen[index], "k.", label="what the model is shown")
        axes.set(xlabel="time")
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 150 if args.quick else 1500

    rng = om.Rng(jax.random.key(0))
    ts = jnp.linspace(0, DURATION, POINTS)
    model = LatentODE(key=rng())
    adam = optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    optimizer = om.Optimizer(model, optax.chain(optax.clip_by_global_norm(10), adam))
    for _ in (bar := trange(steps, desc="training")):
        loss = train_step(model, optimizer, rng, ts)
        bar.set_postfix(loss=f"{loss:.1f}", refresh=False)

    clean, series = make_series(rng, 200, ts)
    draws = sample(model, series[:, :SEEN], ts)
    error = float(jnp.sqrt(jnp.mean((draws.mean(0) - clean)[:, SEEN:] ** 2)))
    size = float(jnp.sqrt(jnp.mean(clean[:, SEEN:] ** 2)))
    print(f"RMS forecast error on 200 new series: {error:.3f} (signal {size:.3f}, noise {NOISE})")
    plot(ts, clean, series[:, :SEEN], draws, args.out / "latent_ode.png")
    return error, size


if __name__ == "__main__":
    main()
