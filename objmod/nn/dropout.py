"""Dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import objmod as om
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import checked_input, is_integer, mismatch
from objmod.nn.meshes import out_sharding, spec_of
from objmod.nn.parameters import cast, floating, widened
from objmod.nn.settings import Setting, Tunable, current, setting


class Dropout(Tunable):
    """Zeroes each element with probability `rate` while training, and rescales the rest.

    Args:
        rate: The probability of dropping, from 0 to 1. An array is held as a buffer.
        shared_axes: Axes, counted from the end, along which one mask is repeated. For images,
            `(-3, -2)` drops whole channels.
        key: Seeds the layer's own stream, which each training call advances.

    Examples:
        >>> dropout = nn.Dropout(0.5, key=jax.random.key(0))
        >>> sorted(set(dropout(jnp.ones(100)).tolist()))
        [0.0, 2.0]
        >>> set(dropout.eval()(jnp.ones(100)).tolist())
        {1.0}
    """

    rate: Setting = om.buffer(metadata=setting(most=1.0))
    rng: om.Rng
    shared_axes: tuple[int, ...] = ()
    training: bool = True

    def __init__(self, rate: Setting = 0.5, *, shared_axes: Sequence[int] = (), key: KeySource):
        if not isinstance(shared_axes, Sequence) or not all(
            is_integer(axis) and axis < 0 for axis in shared_axes
        ):
            fix = "Count from the end, since there may be any number of batch axes."
            raise mismatch(self, "shared_axes to be negative integers", shared_axes, fix)
        self.rate = rate
        self.rng = om.Rng(drawn(key))
        self.shared_axes = tuple(shared_axes)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        x = floating(checked_input(self, x, *["size"] * -min(self.shared_axes, default=0)))
        if not self.training:
            return x
        rate = current(self, "rate")
        if not isinstance(rate, jax.Array) and rate in (0, 1):
            return jnp.zeros_like(x) if rate else x
        shape = [1 if axis in self.shared_axes else x.shape[axis] for axis in range(-x.ndim, 0)]
        axes = [None if size == 1 else entry for size, entry in zip(shape, spec_of(x), strict=True)]
        kept = 1 - (widened(rate) if isinstance(rate, jax.Array) else rate)
        keep = jax.random.bernoulli(self.rng(), kept, shape, out_sharding=out_sharding(*axes))
        if not isinstance(kept, jax.Array):
            return jnp.where(keep, x / kept, 0)
        # Dividing by 0 would put NaN in the gradient. A rate of NaN must reach every element.
        return jnp.where(keep, x, 0) / cast(jnp.where(kept == 0, 1, kept), x.dtype)
