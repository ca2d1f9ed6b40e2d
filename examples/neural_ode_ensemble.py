"""Train 8 neural-ODE classifiers at once on scikit-learn's digits.

The model is written for one replica. `filter_vmap` over keys builds the ensemble, and
`filter_vmap` over the result trains it.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import objmod as om
from objmod import nn

REPLICAS = 8
BATCH_SIZE = 64


class Classifier(om.Module):
    """Embeds an image, lets the embedding flow along a learned field, and reads off a class."""

    dropout: nn.Dropout
    encoder: nn.Linear
    field: nn.MLP
    head: nn.Linear

    def __init__(self, features: int = 32, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.dropout = nn.Dropout(0.1, key=rng())
        self.encoder = nn.Linear(64, features, key=rng())
        self.field = nn.MLP(features, features, 64, 1, jnp.tanh, key=rng())
        self.head = nn.Linear(features, 10, key=rng())

    def __call__(self, pixels: Float[Array, "*batch 64"]) -> Float[Array, "*batch 10"]:
        start = self.encoder(self.dropout(pixels))
        path = om.filter_odeint(lambda h, t: self.field(h), start, [0, 1], rtol=1e-3, atol=1e-3)
        return self.head(path[-1])


def loss_fn(model, pixels, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(pixels), labels).mean()


@om.filter_jit
@om.filter_vmap(in_axes=(0, 0, None, None, None))
def train_step(model, optimizer, rng, pixels, labels):
    # `rng` is not mapped, so each replica gets its own keys from it, and so its own batch.
    batch = jax.random.randint(rng(), (BATCH_SIZE,), 0, len(labels))
    loss, grads = om.filter_value_and_grad(loss_fn)(model, pixels[batch], labels[batch])
    optimizer.update(model, grads)
    return loss


@om.filter_jit
@om.filter_vmap(in_axes=(0, None))
def predict(model, pixels):
    return jax.nn.softmax(model(pixels))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    steps = 40 if parser.parse_args(argv).quick else 600

    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, test_size=0.25, stratify=labels, random_state=0)
    train_pixels, test_pixels, train_labels, test_labels = map(jnp.asarray, parts)

    rng = om.Rng(jax.random.key(0))
    tx = optax.adamw(optax.cosine_decay_schedule(1e-2, steps), weight_decay=0.05)

    @om.filter_jit
    @om.filter_vmap
    def build(key):
        model = Classifier(key=key)
        return model, om.Optimizer(model, tx)

    models, optimizers = build(jax.random.split(rng(), REPLICAS))
    for _ in (bar := trange(steps, desc="training")):
        losses = train_step(models, optimizers, rng, train_pixels, train_labels)
        bar.set_postfix(loss=f"{losses.mean():.3f}", refresh=False)

    probabilities = predict(models.eval(), test_pixels)
    replicas = (probabilities.argmax(-1) == test_labels).mean(-1).tolist()
    ensemble = float((probabilities.mean(0).argmax(-1) == test_labels).mean())
    print(f"accuracy on {len(test_labels)} held-out digits")
    for index, accuracy in enumerate(replicas):
        print(f"replica {index}: {accuracy:.1%}")
    print(f"ensemble:  {ensemble:.1%}")
    return replicas, ensemble


if __name__ == "__main__":
    main()
