"""Recurrent classifiers whose layer sizes are found by a dry run, or on first use.

No input size is written down. The first such layer is reached inside a scan inside a scan, and
the replicas are built under `filter_vmap` over keys. Both ways give the same weights.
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


class FirstUseLinear(om.Module):
    """Makes its weights when it is first called, which may be on the first step of a scan."""

    size: int
    key: PRNGKeyArray
    layer: nn.Linear | None = None

    def __call__(self, x: Float[Array, " _"]) -> Float[Array, " size"]:
        if self.layer is None:
            self.layer = nn.Linear(x.shape[-1], self.size, key=self.key)
        return self.layer(x)


class Cell(om.Module):
    """One recurrent step, with fresh dropout at each call."""

    linear: nn.LazyLinear | FirstUseLinear
    dropout: nn.Dropout

    def __init__(self, size: int, linear: type, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.linear = linear(size, key=rng())
        self.dropout = nn.Dropout(0.1, key=rng())

    def __call__(self, h: Float[Array, " size"], x: Float[Array, " _"]) -> Float[Array, " size"]:
        return jnp.tanh(self.linear(jnp.concatenate([self.dropout(h), x])))


class Reader(om.Module):
    """Reads each row of an image patch by patch, and the image row by row."""

    patch_cell: Cell
    row_cell: Cell
    head: nn.LazyLinear | FirstUseLinear
    size: int

    def __init__(self, size: int, classes: int, linear: type = nn.LazyLinear, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.patch_cell = Cell(size, linear, key=rng())
        self.row_cell = Cell(size, linear, key=rng())
        self.head = linear(classes, key=rng())
        self.size = size

    def __call__(self, image: Float[Array, "rows patches pixels"]) -> Float[Array, " classes"]:
        def read_patch(h, patch):
            return self.patch_cell(h, patch), None

        def read_row(h, row):
            summary, _ = om.filter_scan(read_patch, jnp.zeros(self.size), row)
            return self.row_cell(h, summary), None

        h, _ = om.filter_scan(read_row, jnp.zeros(self.size), image)
        return self.head(h)


def by_dry_run(size, classes, image, key):
    """Only the image's shape is used, and nothing but the lazy layers changes."""
    return om.materialize(Reader(size, classes, nn.LazyLinear, key=key), image)


def on_first_use(size, classes, image, key):
    """This is a real call, so it also draws dropout masks."""
    model = Reader(size, classes, FirstUseLinear, key=key)
    model(image)
    return model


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
    parser.add_argument("--first-use", action="store_true", help="make weights by a real call")
    args = parser.parse_args(argv)
    steps, size = (60, 16) if args.quick else (800, 32)
    make = on_first_use if args.first_use else by_dry_run

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 8, 2, 4) / 16
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)

    rng = om.Rng(jax.random.key(0))
    tx = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @om.filter_jit
    @om.filter_vmap
    def build(key):
        model = make(size, 10, train_images[0], key)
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
