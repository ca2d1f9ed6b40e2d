"""Resizing the spatial axes, one at a time."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import objmod as om
from objmod.nn.checks import checked_input, is_integer, mismatch
from objmod.nn.meshes import out_sharding, spec_of
from objmod.nn.parameters import cast, floating, widened
from objmod.nn.sizes import is_symbolic, numpy_for
from objmod.nn.windows import AXIS_NAMES, Sizes, check_not_empty, per_axis

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"]
_NEAREST = "nearest", "nearest-exact"
_SPATIAL_DIMS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}


class Upsample(om.Module):
    """Resizes the spatial axes of `(..., *spatial, channels)`, as `torch.nn.Upsample` does.

    Args:
        size: The output's size: one integer, or one for each spatial axis.
        scale_factor: In place of `size`, what to multiply the input's sizes by, rounding down.
        mode: `"nearest"` copies the input at or before each output's start, and
            `"nearest-exact"` the one under its centre. `"linear"`, `"bilinear"` and `"trilinear"`
            interpolate along one, two and three axes, and `"bicubic"` along two.
        align_corners: When interpolating, line up the centres of the first and last elements of
            the input and the output, and not their outer edges.
        spatial_dims: How many axes before the channels are spatial. If neither it, the mode nor a
            tuple of sizes tells, the input must be `(batch, height, width, channels)`.

    Examples:
        >>> sequence = jnp.array([[0.0], [4.0]])
        >>> nn.Upsample(scale_factor=2, mode="linear")(sequence).ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """

    size: tuple[int, ...] | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool
    spatial_dims: int
    takes_any_batch: bool

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: Mode = "nearest",
        align_corners: bool | None = None,
        *,
        spatial_dims: int | None = None,
    ):
        if (size is None) == (scale_factor is None):
            raise mismatch(self, "either size or scale_factor", f"{size} and {scale_factor}")
        if mode not in (modes := (*_NEAREST, *_SPATIAL_DIMS)):
            raise mismatch(self, f"mode to be one of {modes}", repr(mode))
        if align_corners and mode in _NEAREST:
            raise mismatch(self, "a mode that interpolates, for align_corners", repr(mode))
        given: Any = scale_factor if size is None else size
        count = len(given) if isinstance(given, Sequence) else None
        told = {spatial_dims, count, _SPATIAL_DIMS.get(mode)} - {None}
        if len(told) > 1 or not all(is_integer(n) and n in AXIS_NAMES for n in told):
            received = f"mode={mode!r}, {given} and spatial_dims={spatial_dims}"
            raise mismatch(self, "options that agree on 1, 2 or 3 spatial axes", received)
        self.takes_any_batch = bool(told)
        self.spatial_dims = next(iter(told), None) or 2
        self.size = None if size is None else per_axis(self, "size", size)
        self.scale_factor = self._checked_factors(given) if size is None else None
        self.mode = mode
        self.align_corners = bool(align_corners)

    def _checked_factors(self, given: Any) -> tuple[float, ...]:
        factors: Any = given if isinstance(given, Sequence) else [given] * self.spatial_dims
        if not all(isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in factors):
            raise mismatch(self, "scale_factor to be a number above 0, or one for each axis", given)
        return tuple(map(float, factors))

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        x = floating(checked_input(self, x, *AXIS_NAMES[self.spatial_dims], "channels"))
        if not self.takes_any_batch and x.ndim != 4:
            fix = "For any other, build it with spatial_dims: 1 for sequences, 2 for images, ..."
            raise mismatch(self, "an input of shape (batch, height, width, channels)", x.shape, fix)
        sizes = x.shape[-self.spatial_dims - 1 : -1]
        check_not_empty(self, sizes)
        factors = self.scale_factor or (None,) * self.spatial_dims
        counts = self.size or tuple(map(self._scaled, sizes, factors))
        if 0 in counts:
            raise mismatch(self, f"sizes that scale_factor={factors} leaves above 0", sizes)
        y = x if self.mode in _NEAREST else widened(x)
        for axis, (count, factor) in enumerate(zip(counts, factors, strict=True), -len(sizes) - 1):
            resize = self._copied if self.mode in _NEAREST else self._interpolated
            y = resize(y, axis, count, factor)
        return cast(y, x.dtype)

    def _scaled(self, size: Any, factor: Any) -> Any:
        if not is_symbolic(size):
            return math.floor(size * factor)
        numerator, denominator = factor.as_integer_ratio()
        if denominator > 64:
            expected = "a scale_factor that is a multiple of 1/64, for a symbolic size"
            raise mismatch(self, expected, factor, "Pass size, or export this axis at one size.")
        return size * numerator // denominator

    def _copied(self, x: Array, axis: int, count: Any, factor: float | None) -> Array:
        size = x.shape[axis]
        if factor is not None and factor.is_integer():
            return jnp.repeat(x, int(factor), axis)
        xp = numpy_for(size, count)
        # In float32, so that an output on the edge between two inputs falls as in PyTorch.
        step = xp.float32(size) / xp.float32(count) if factor is None else np.float32(1 / factor)
        places = xp.arange(count, dtype=np.float32) + (0.5 if self.mode == "nearest-exact" else 0)
        return _taken(x, xp.floor(places * step), axis)

    def _interpolated(self, x: Array, axis: int, count: Any, factor: float | None) -> Array:
        size = x.shape[axis]
        xp = numpy_for(size, count)
        places, inputs, outputs = xp.arange(count), xp.asarray(size), xp.asarray(count)
        if self.align_corners:
            places = places * ((inputs - 1) / xp.maximum(outputs - 1, 1))
        else:
            places = (places + 0.5) * (inputs / outputs if factor is None else 1 / factor) - 0.5
        offsets, kernel = ((-1, 0, 1, 2), _cubic) if self.mode == "bicubic" else ((0, 1), _linear)
        total = 0
        for offset in offsets:
            neighbours = xp.floor(places) + offset
            weights = kernel(abs(places - neighbours)).astype(x.dtype)
            total += weights.reshape(count, *[1] * (-axis - 1)) * _taken(x, neighbours, axis)
        return jnp.asarray(total)


def _taken(x: Array, places: Any, axis: int) -> Array:
    """The elements at `places` along `axis`. Beyond either end, the last one is repeated."""
    index = ..., places.astype(np.int32).clip(0), *[slice(None)] * (-axis - 1)
    return x.at[index].get(mode="clip", out_sharding=out_sharding(*spec_of(x)))


def _linear(distance: Any) -> Any:
    return 1 - distance


def _cubic(distance: Any) -> Any:
    """Keys's cubic convolution kernel, with PyTorch's parameter of -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    return near * (distance <= 1) + far * (distance > 1)
