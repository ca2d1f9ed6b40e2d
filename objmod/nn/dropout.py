"""Dropout."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import objmod as om


class Dropout(om.Module):
    """Zeroes each element with probability `rate` while training, and rescales the rest."""

    rate: float
    rng: om.Rng
    training: bool = True

    def __init__(self, rate: float = 0.5, *, key: PRNGKeyArray):
        self.rate = rate
        self.rng = om.Rng(key)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not self.training or self.rate == 0:
            return x
        keep = jax.random.bernoulli(self.rng(), 1 - self.rate, x.shape)
        return jnp.where(keep, x / (1 - self.rate), 0)
