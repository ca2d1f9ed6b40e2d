"""Pooling: the maximum or the mean of each window, channel by channel."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim
from jaxtyping import Array, Float

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.nn.checks import checked_input, mismatch
from objmod.nn.parameters import cast, floating, widened
from objmod.nn.sizes import is_symbolic, numpy_for
from objmod.nn.windows import (
    AXIS_NAMES,
    Padding,
    Pairs,
    Sizes,
    check_not_empty,
    check_window_fits,
    checked_padding,
    extents_of,
    padding_for,
    per_axis,
)

# Up to this size of window, a maximum is written out as one comparison for each element.
_MOST_UNROLLED = 4


@pickled_as("Pool")
class _Pool(om.Module):
    spatial_dims: ClassVar[int]

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pairs | str
    ceil_mode: bool

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool):
        self.kernel_size = per_axis(self, "kernel_size", kernel_size)
        self.stride = per_axis(self, "stride", kernel_size if stride is None else stride)
        self.padding = checked_padding(self, padding)
        self.ceil_mode = ceil_mode
        if isinstance(self.padding, str):
            if ceil_mode:
                raise mismatch(self, f"ceil_mode=False with padding={padding!r}", ceil_mode)
        elif any(max(pair) >= n for pair, n in zip(self.padding, self._extents, strict=True)):
            fix = "Otherwise a window could hold nothing but padding."
            raise mismatch(self, f"less padding than the window, {self._extents}", padding, fix)

    @property
    def _extents(self) -> tuple[int, ...]:
        return self.kernel_size

    def _prepared(self, x: Any) -> tuple[Float[Array, "..."], Pairs, Pairs]:
        """`x`, its padding, and that padding with what a last, partial window needs."""
        x = floating(checked_input(self, x, *AXIS_NAMES[self.spatial_dims], "channels"))
        sizes = x.shape[-self.spatial_dims - 1 : -1]
        pairs = padding_for(self.padding, sizes, self._extents, self.stride)
        extended = []
        for size, extent, step, pair in zip(sizes, self._extents, self.stride, pairs, strict=True):
            before, after = pair
            if self.ceil_mode:
                fitting = -((extent - size - before - after) // step)
                last = min_dim(fitting, (size + before - 1) // step)  # it starts inside the input
                after = max_dim(last * step + extent - size - before, after)
            extended.append((before, after))
        check_window_fits(self, sizes, tuple(extended), self._extents)
        return x, pairs, tuple(extended)

    def _reduce(
        self, x: Float[Array, "..."], start: float, combine: Callable[..., Any], pairs: Pairs
    ) -> Float[Array, "..."]:
        batch = x.ndim - self.spatial_dims - 1
        window, stride = ((*[1] * batch, *sizes, 1) for sizes in (self.kernel_size, self.stride))
        padding = *[(0, 0)] * batch, *pairs, (0, 0)
        return jax.lax.reduce_window(x, np.array(start, x.dtype), combine, window, stride, padding)


def _first_max(windows: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Like `max`, but of equal elements only the first gets the gradient, as in `reduce_window`."""
    first = jnp.argmax(windows, axis, keepdims=True)
    order = jnp.arange(windows.shape[axis]).reshape(-1, *[1] * (-axis - 1))
    return jnp.where(order == first, windows, 0).sum(axis)


def _max_of_tiles(x: Float[Array, "..."], axis: int, size: int) -> Float[Array, "..."]:
    """The maximum of each `size` elements in turn. Its gradient needs no scatter, which is slow."""

    def larger(first: Array, second: Array) -> Array:
        return jnp.where((second > first) | jnp.isnan(second), second, first)

    count = x.shape[axis] // size
    x = jax.lax.slice_in_dim(x, 0, count * size, axis=axis)
    tiles = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return functools.reduce(larger, jnp.unstack(tiles, axis=axis))


@pickled_as("MaxPool")
class MaxPool(_Pool):
    """The base of `MaxPool1d`, `MaxPool2d` and `MaxPool3d`."""

    dilation: tuple[int, ...]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ):
        self.dilation = per_axis(self, "dilation", dilation)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    @property
    def _extents(self) -> tuple[int, ...]:
        return extents_of(self.kernel_size, self.dilation)

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        x, _, pairs = self._prepared(x)
        unpadded = ((0, 0),) * self.spatial_dims
        is_tiled = self.stride == self.kernel_size == self._extents and pairs == unpadded
        is_small = max(self.kernel_size) <= _MOST_UNROLLED
        if not is_symbolic(*x.shape[-self.spatial_dims - 1 : -1]) and is_tiled and is_small:
            # The last axis first, so that a tie goes to the first element in reading order.
            for i in range(-1, -self.spatial_dims - 1, -1):
                x = _max_of_tiles(x, i - 1, self.kernel_size[i])
            return x
        if max(self.dilation) == 1:
            return self._reduce(x, -np.inf, jax.lax.max, pairs)
        # JAX cannot differentiate a dilated `reduce_window`.
        batch = [(0, 0)] * (x.ndim - self.spatial_dims - 1)
        x = jnp.pad(x, [*batch, *pairs, (0, 0)], constant_values=-np.inf)
        for i in range(-1, -self.spatial_dims - 1, -1):
            count = max_dim((x.shape[i - 1] - self._extents[i]) // self.stride[i] + 1, 0)
            starts = numpy_for(count).arange(count) * self.stride[i]
            offsets = np.arange(0, self._extents[i], self.dilation[i])
            x = _first_max(jnp.take(x, starts[:, None] + offsets, i - 1), i - 1)
        return x


@pickled_as("AvgPool")
class AvgPool(_Pool):
    """The base of `AvgPool1d`, `AvgPool2d` and `AvgPool3d`."""

    count_include_pad: bool

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ):
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        x, pairs, extended = self._prepared(x)
        sums = self._reduce(widened(x), 0.0, jax.lax.add, extended)
        divisors: Any = np.ones((), np.int32)
        for i, (before, after) in enumerate(pairs, -self.spatial_dims):
            size = x.shape[i - 1]
            xp = numpy_for(size)
            counted = (-before, size + after) if self.count_include_pad else (0, size)
            low, high = map(xp.asarray, counted)
            starts = xp.arange(sums.shape[i - 1]) * self.stride[i] - xp.asarray(before)
            counts = (starts + self.kernel_size[i]).clip(low, high) - starts.clip(low, high)
            divisors = divisors[..., None] * counts
        return cast(sums / divisors[..., None].astype(sums.dtype), x.dtype)


@pickled_as("AdaptivePool")
class _AdaptivePool(om.Module):
    spatial_dims: ClassVar[int]

    output_size: tuple[int, ...]

    def __init__(self, output_size: Sizes):
        self.output_size = per_axis(self, "output_size", output_size)

    def _pool(self, x: Any, reduce: Callable[[Array, int, Any], Array]) -> Float[Array, "..."]:
        """Reduce one axis at a time. A window shorter than the rest repeats its last element."""
        x = floating(checked_input(self, x, *AXIS_NAMES[self.spatial_dims], "channels"))
        check_not_empty(self, x.shape[-self.spatial_dims - 1 : -1])
        y = widened(x)
        for axis, count in zip(range(-2, -5, -1), reversed(self.output_size), strict=False):
            size = y.shape[axis]
            xp = numpy_for(size)
            edges = xp.arange(count + 1) * xp.asarray(size)
            starts, stops = edges[:-1] // count, -(-edges[1:] // count)
            if size % count != 0:
                longest = size // count + 2 if is_symbolic(size) else max(stops - starts)
                indices = starts[:, None] + xp.arange(longest)
                windows = jnp.take(y, xp.minimum(indices, stops[:, None] - 1), axis)
            else:
                windows = y.reshape(*y.shape[:axis], count, size // count, *y.shape[axis + 1 :])
            y = reduce(windows, axis, stops - starts)
        return cast(y, x.dtype)


@pickled_as("AdaptiveMaxPool")
class AdaptiveMaxPool(_AdaptivePool, init=False):
    """The base of `AdaptiveMaxPool1d`, `AdaptiveMaxPool2d` and `AdaptiveMaxPool3d`."""

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        return self._pool(x, lambda windows, axis, _: _first_max(windows, axis))


@pickled_as("AdaptiveAvgPool")
class AdaptiveAvgPool(_AdaptivePool, init=False):
    """The base of `AdaptiveAvgPool1d`, `AdaptiveAvgPool2d` and `AdaptiveAvgPool3d`."""

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        def mean(windows: Array, axis: int, lengths: Any) -> Array:
            later_axes = [1] * (-axis - 1)
            longest = windows.shape[axis]
            counted = numpy_for(longest).arange(longest) < lengths[:, None]
            sums = jnp.where(counted.reshape(*counted.shape, *later_axes), windows, 0).sum(axis)
            return sums / lengths.reshape(-1, *later_axes).astype(sums.dtype)

        return self._pool(x, mean)


class MaxPool1d(MaxPool, init=False):
    """`MaxPool2d` for `(..., length, channels)`."""

    spatial_dims: ClassVar[int] = 1


class MaxPool2d(MaxPool, init=False):
    """The maximum of each window of `(..., height, width, channels)`.

    Args:
        kernel_size: The size of the window: one integer, or one for each spatial axis.
        stride: The step between windows; by default `kernel_size`.
        padding: As for `Conv2d`. The padding is never the maximum.
        dilation: The step between a window's elements.
        ceil_mode: Keep a last, partial window, if it starts inside the input.

    Examples:
        >>> image = jnp.arange(8.0).reshape(2, 4, 1)  # rows 0 1 2 3 and 4 5 6 7
        >>> nn.MaxPool2d(2)(image).ravel().tolist()
        [5.0, 7.0]
    """

    spatial_dims: ClassVar[int] = 2


class MaxPool3d(MaxPool, init=False):
    """`MaxPool2d` for `(..., depth, height, width, channels)`."""

    spatial_dims: ClassVar[int] = 3


class AvgPool1d(AvgPool, init=False):
    """`AvgPool2d` for `(..., length, channels)`."""

    spatial_dims: ClassVar[int] = 1


class AvgPool2d(AvgPool, init=False):
    """The mean of each window of `(..., height, width, channels)`.

    Args:
        kernel_size: The size of the window: one integer, or one for each spatial axis.
        stride: The step between windows; by default `kernel_size`.
        padding: As for `Conv2d`, with zeros.
        ceil_mode: Keep a last, partial window, if it starts inside the input.
        count_include_pad: Whether the padding's zeros count towards the mean.

    Examples:
        >>> image = jnp.arange(8.0).reshape(2, 4, 1)  # rows 0 1 2 3 and 4 5 6 7
        >>> nn.AvgPool2d(2)(image).ravel().tolist()
        [2.5, 4.5]
    """

    spatial_dims: ClassVar[int] = 2


class AvgPool3d(AvgPool, init=False):
    """`AvgPool2d` for `(..., depth, height, width, channels)`."""

    spatial_dims: ClassVar[int] = 3


class AdaptiveMaxPool1d(AdaptiveMaxPool, init=False):
    """`AdaptiveMaxPool2d` for `(..., length, channels)`."""

    spatial_dims: ClassVar[int] = 1


class AdaptiveMaxPool2d(AdaptiveMaxPool, init=False):
    """The maxima of `output_size` windows of `(..., height, width, channels)`.

    Along an axis, window `i` is from `floor(i * size / output_size)` up to
    `ceil((i + 1) * size / output_size)`.

    Args:
        output_size: The number of windows: one integer, or one for each spatial axis.

    Examples:
        >>> image = jnp.arange(8.0).reshape(2, 4, 1)  # rows 0 1 2 3 and 4 5 6 7
        >>> nn.AdaptiveMaxPool2d((1, 2))(image).ravel().tolist()
        [5.0, 7.0]
    """

    spatial_dims: ClassVar[int] = 2


class AdaptiveMaxPool3d(AdaptiveMaxPool, init=False):
    """`AdaptiveMaxPool2d` for `(..., depth, height, width, channels)`."""

    spatial_dims: ClassVar[int] = 3


class AdaptiveAvgPool1d(AdaptiveAvgPool, init=False):
    """`AdaptiveAvgPool2d` for `(..., length, channels)`."""

    spatial_dims: ClassVar[int] = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool, init=False):
    """The means of `output_size` windows of `(..., height, width, channels)`.

    The windows are those of `AdaptiveMaxPool2d`. An `output_size` of 1 is global pooling.

    Args:
        output_size: The number of windows: one integer, or one for each spatial axis.

    Examples:
        >>> image = jnp.arange(8.0).reshape(2, 4, 1)  # rows 0 1 2 3 and 4 5 6 7
        >>> nn.AdaptiveAvgPool2d(1)(image).ravel().tolist()
        [3.5]
    """

    spatial_dims: ClassVar[int] = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool, init=False):
    """`AdaptiveAvgPool2d` for `(..., depth, height, width, channels)`."""

    spatial_dims: ClassVar[int] = 3
