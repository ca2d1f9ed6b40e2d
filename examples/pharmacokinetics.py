"""Fit a drug's kinetics, with a learned term, to irregular doses and samples.

The model knows that the drug passes from the gut into the blood, but not that its elimination
saturates. A small network learns that. Replicas are built and trained at once, by a map over keys.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import objmod as om
from objmod import nn

REPLICAS, HOURS, NOISE = 4, 48.0, 0.05


class Patients(NamedTuple):
    dose_ts: Float[Array, "*patients doses"]  # padded with infinity
    amounts: Float[Array, "*patients doses"]
    ts: Float[Array, "*patients samples"]


def concentrations(absorption, elimination, patient):
    def field(y, t):
        gut, blood = y
        return -absorption * gut, absorption * gut - elimination(blood)

    def take_dose(y, i):
        return y[0] + patient.amounts[i], y[1]

    doses = {"breaks": patient.dose_ts, "at_break": take_dose}
    return om.filter_odeint(field, (0.0, 0.0), patient.ts, rtol=1e-3, atol=1e-3, **doses)[1]


def true_elimination(blood):
    return 0.5 * blood / (1 + blood)


class Kinetics(om.Module):
    log_absorption: jax.Array
    log_rate: jax.Array
    correction: nn.MLP

    def __init__(self, key: PRNGKeyArray):
        self.log_absorption, self.log_rate = jnp.log(0.5), jnp.log(0.2)
        self.correction = nn.MLP(1, 1, 16, 1, jnp.tanh, key=key)

    def elimination(self, blood):
        return blood * jnp.exp(self.log_rate + self.correction(blood[None])[0])

    def __call__(self, patient):
        return concentrations(jnp.exp(self.log_absorption), self.elimination, patient)


def make_patients(random, count):
    """Each takes two to five doses, and is sampled twelve times."""
    dose_ts = np.sort(random.uniform(0, 40, (count, 5)))
    dose_ts[:, 0] = 0
    dose_ts[np.arange(5) >= random.integers(2, 6, (count, 1))] = np.inf
    ts = np.sort(random.uniform(0, HOURS, (count, 13)))
    ts[:, 0] = 0
    return Patients(*map(jnp.asarray, (dose_ts, random.uniform(1, 4, (count, 5)), ts)))


@om.filter_jit
@om.filter_vmap
def truth(patient):
    return concentrations(1.0, true_elimination, patient)


@om.filter_jit
def train_step(models, optimizers, patients, measured):
    def loss_fn(model):
        return jnp.mean((om.filter_vmap(model)(patients) - measured) ** 2)

    def step(model, optimizer):
        loss, grads = om.filter_value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    return om.filter_vmap(step)(models, optimizers)


@om.filter_jit
def predict(models, patients):
    return om.filter_vmap(lambda model: om.filter_vmap(model)(patients))(models)


def plot(models, patients, true, predicted, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.plot(patients.ts[0], predicted[:, 0].T, color="C0", lw=1)
    left.plot(patients.ts[0], true[0], "--", color="C1")
    left.set(xlabel="hours", ylabel="concentration", title="a new patient")
    levels = jnp.linspace(0, 5, 50)
    learned = om.filter_vmap(lambda model: om.filter_vmap(model.elimination)(levels))(models)
    right.plot(levels, learned.T, color="C0", lw=1)[0].set_label("replicas")
    right.plot(levels, true_elimination(levels), "--", color="C1", label="truth")
    right.set(xlabel="concentration", ylabel="elimination per hour", title="the learned term")
    right.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 150 if args.quick else 400

    def build(key):
        model = Kinetics(key)
        return model, om.Optimizer(model, optax.adam(optax.cosine_decay_schedule(5e-2, steps)))

    random = np.random.default_rng(0)
    patients = make_patients(random, 24)
    measured = truth(patients) + NOISE * random.normal(size=patients.ts.shape)
    models, optimizers = om.filter_vmap(build)(jax.random.split(jax.random.key(0), REPLICAS))
    for _ in (bar := trange(steps, desc="training")):
        losses = train_step(models, optimizers, patients, measured)
        bar.set_postfix(loss=f"{losses.mean():.4f}", refresh=False)

    new = make_patients(random, 50)._replace(ts=jnp.tile(jnp.linspace(0, HOURS, 200), (50, 1)))
    true, predicted = truth(new), predict(models, new)
    error = float(jnp.sqrt(jnp.mean((predicted - true) ** 2)))
    print(f"RMS error on 50 new patients: {error:.3f} (level {true.mean():.2f}, noise {NOISE})")
    plot(models, new, true, predicted, args.out / "pharmacokinetics.png")
    return error


if __name__ == "__main__":
    main()
