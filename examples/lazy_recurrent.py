"""Recurrent classifiers whose layer sizes are found by a dry run.

No input size is written down. The first lazy layer is reached inside a scan inside a scan, and
the replicas are built under `filter_vmap` over keys.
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

REPLICAS = 4
BATCH_SIZE = 64


class Cell(om.Module):
    """One recurrent step, with fresh dropout at each call."""

    linear: nn.LazyLinear
    dropout: nn.Dropout

    def __init__(self, size: int, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.linear = nn.LazyLinear(size, key=rng())
        self.dropout = nn.Dropout(0.1, key=rng())

    def __call__(self, h: Float[Array, " size"], x: Float[Array, " _"]) -> Float[Array, " size"]:
        return jnp.tanh(self.linear(jnp.concatenate([self.dropout(h), x])))


class Reader(om.Module):
    """Reads each row of an image patch by patch, and the image row by row."""

    patch_cell: Cell
    row_cell: Cell
    head: nn.LazyLinear
    size: int

    def __init__(self, size: int, classes: int, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.patch_cell = Cell(size, key=rng())
        self.row_cell = Cell(size, key=rng())
        self.head = nn.LazyLinear(classes, key=rng())
        self.size = size

    def __call__(self, image: Float[Array, "rows patches pixels"]) -> Float[Array, " classes"]:
        def read_patch(h, patch):
            return self.patch_cell(h, patch), None

        def read_row(h, row):
            summary, _ = om.filter_scan(read_patch, jnp.zeros(self.size), row)
            return self.row_cell(h, summary), None

        h, _ = om.filter_scan(read_row, jnp.zeros(self.size), image)
        return self.head(h)


def loss_fn(model, images, labels):
    logits = om.filter_vmap(model)(images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@om.filter_jit
@om.filter_vmap(in_axes=(0, 0, None, None, None))
def train_step(model, optimizer, rng, images, labels):
    batch = jax.random.randint(rng(), (BATCH_SIZE,), 0, len(labels))
    loss, grads = om.filter_value_and_grad(loss_fn)(model, images[batch], labels[batch])
    optimizer.update(model, grads)
    return loss


@om.filter_jit
@om.filter_vmap(in_axes=(0, None, None))
def accuracy(model, images, labels):
    return (om.filter_vmap(model)(images).argmax(-1) == labels).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    steps, size = (60, 16) if parser.parse_args(argv).quick else (800, 32)

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 8, 2, 4) / 16
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)

    rng = om.Rng(jax.random.key(0))
    tx = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @om.filter_jit
    @om.filter_vmap
    def build(key):
        model = om.materialize(Reader(size, 10, key=key), train_images[0])
        return model, om.Optimizer(model, tx)

    models, optimizers = build(jax.random.split(rng(), REPLICAS))
    for path, weight in om.state(models, "*.weight").items():
        print(f"{path}: {weight.shape}")

    for _ in (bar := trange(steps, desc="training")):
        losses = train_step(models, optimizers, rng, train_images, train_labels)
        bar.set_postfix(loss=f"{losses.mean():.3f}", refresh=False)

    accuracies = accuracy(models.eval(), test_images, test_labels).tolist()
    print("held-out accuracy:", ", ".join(f"{value:.1%}" for value in accuracies))
    return accuracies


if __name__ == "__main__":
    main()
