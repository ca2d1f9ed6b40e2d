"""A neural CDE that classifies handwritten digits, with 30% of the samples missing.

An image is read as a series of 8 rows, each with 8 channels and the time. A missing pixel is NaN.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import objmod as om
from objmod import nn

BATCH_SIZE, MISSING, CHANNELS = 64, 0.3, 9
TS = np.linspace(0, 1, 9, dtype=np.float32)


class Classifier(om.Module):
    start: jax.Array
    cde: nn.NeuralCDE
    head: nn.Linear

    def __init__(self, hidden: int = 24, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.start = jax.random.normal(rng(), (hidden,))
        net = nn.MLP(hidden, hidden * CHANNELS, 48, 1, jnp.tanh, key=rng())
        self.cde = nn.NeuralCDE(nn.Sequential(net, jnp.tanh), rtol=1e-2, atol=1e-2)
        self.head = nn.Linear(hidden, 10, key=rng())

    def __call__(self, xs: Float[Array, "batch time channels"]) -> Float[Array, "batch time 10"]:
        """The logits after each row."""
        return self.head(self.cde(jnp.tile(self.start, (len(xs), 1)), TS, xs))


def as_series(images, random):
    """A blank row comes first, so that every channel has a sample and the path starts at zero."""
    rows = np.where(random.uniform(size=images.shape) < MISSING, np.nan, images)
    rows = np.pad(rows, ((0, 0), (1, 0), (0, 0)))
    return np.concatenate([np.broadcast_to(TS[:, None], (len(rows), 9, 1)), rows], -1, dtype="f4")


@om.filter_jit
def train_step(model, optimizer, xs, labels):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(xs)[:, -1], labels).mean()

    loss, grads = om.filter_value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def plot(xs, logits, labels, path):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for index, (top, bottom) in enumerate(figure.subplots(2, 5, sharey="row").T):
        top.imshow(xs[index, 1:, 1:], cmap="gray_r")
        top.set(facecolor="C1", xticks=[], yticks=[], title=f"read as {logits[index, -1].argmax()}")
        chances = jax.nn.softmax(logits[index])
        bottom.plot(chances, color="0.8", lw=1)
        bottom.plot(chances[:, labels[index]], color="C0")
        bottom.set(xlabel="rows read", ylabel="probability" if index == 0 else "")
    figure.suptitle("held-out digits: missing pixels are orange, and the true class is blue")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)
    steps = 100 if args.quick else 800

    random, (pixels, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    images, labels = np.reshape(pixels, (-1, 8, 8)) / 16, np.asarray(labels)
    indices = np.arange(len(images))
    train, held_out = train_test_split(indices, test_size=0.25, stratify=labels, random_state=0)
    model = Classifier(key=jax.random.key(0))
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    optimizer = om.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), adam))
    for _ in (bar := trange(steps, desc="training")):
        batch = random.choice(train, BATCH_SIZE)
        loss = train_step(model, optimizer, as_series(images[batch], random), labels[batch])
        bar.set_postfix(loss=f"{loss:.2f}", refresh=False)

    xs = jnp.asarray(as_series(images[held_out], random))
    logits = om.filter_jit(model)(xs)
    accuracy = float(jnp.mean(logits[:, -1].argmax(-1) == labels[held_out]))
    print(f"accuracy on {len(xs)} held-out digits, with {MISSING:.0%} missing: {accuracy:.1%}")
    plot(xs, logits, labels[held_out], args.out / "digits_cde.png")
    return accuracy


if __name__ == "__main__":
    main()
