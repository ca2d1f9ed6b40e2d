"""A small CNN with BatchNorm and dropout on scikit-learn's digits, with checkpoint and resume.

Stop it at any moment and start it again: it carries on from the last finished epoch, and ends
exactly as it would have. Delete the checkpoint to start afresh.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import objmod as om
from objmod import nn

BATCH_SIZE = 64


def make_cnn(key: PRNGKeyArray) -> nn.Sequential:
    rng = om.Rng(key)

    def block(in_channels, out_channels):
        conv = nn.Conv2d(in_channels, out_channels, 3, padding="same", use_bias=False, key=rng())
        return nn.Sequential(conv, nn.BatchNorm(out_channels), jax.nn.relu, nn.MaxPool2d(2))

    return nn.Sequential(
        block(1, 16),
        block(16, 32),
        lambda x: jax.lax.collapse(x, -3),
        nn.Dropout(0.2, key=rng()),
        nn.Linear(2 * 2 * 32, 10, key=rng()),
    )


def loss_fn(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


class Trainer(om.Module):
    """Holds everything that training changes, so that one `om.save` keeps the whole run."""

    model: nn.Sequential
    optimizer: om.Optimizer
    rng: om.Rng
    epoch: Int[Array, ""] = om.buffer(default=0)

    @om.filter_jit
    def train_epoch(self, images, labels):
        def step(_, batch):
            loss, grads = om.filter_value_and_grad(loss_fn)(
                self.model, images[batch], labels[batch]
            )
            self.optimizer.update(self.model, grads)
            return None, loss

        shape = len(labels) // BATCH_SIZE, BATCH_SIZE
        batches = jax.random.choice(self.rng(), len(labels), shape, replace=False)
        _, losses = om.filter_scan(step, None, batches)
        self.epoch += 1
        return losses.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the checkpoint's folder")
    args = parser.parse_args(argv)
    epochs = 3 if args.quick else 30
    checkpoint = args.out / f"cnn_{epochs}_epochs.safetensors"

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 8, 8, 1) / 16
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)

    rng = om.Rng(jax.random.key(0))
    model = make_cnn(rng())
    schedule = optax.cosine_decay_schedule(1e-2, epochs * (len(train_labels) // BATCH_SIZE))
    trainer = Trainer(model, om.Optimizer(model, optax.adam(schedule)), rng)
    if checkpoint.exists():
        om.load(checkpoint, trainer)
        print(f"resuming after epoch {trainer.epoch} of {epochs}")

    done = int(trainer.epoch)
    for _ in (bar := trange(done, epochs, initial=done, total=epochs, desc="training")):
        loss = trainer.train_epoch(train_images, train_labels)
        om.save(checkpoint, trainer)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    logits = om.filter_jit(model.eval())(test_images)
    accuracy = float((logits.argmax(-1) == test_labels).mean())
    print(f"held-out accuracy: {accuracy:.1%}")
    print(f"the checkpoint is {checkpoint}")
    return accuracy


if __name__ == "__main__":
    main()
