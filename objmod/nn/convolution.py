"""Convolutions and their adjoints."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Shaped

import objmod as om
from objmod.core.base.hints import Assignable, MaybeNone
from objmod.core.base.pickling import pickled_as
from objmod.core.modules.rng import KeySource
from objmod.nn.checks import check_divides, check_sizes, check_unstacked, checked_input, mismatch
from objmod.nn.meshes import out_sharding, spec_of
from objmod.nn.parameters import (
    LECUN_NORMAL,
    ZEROS,
    add_bias,
    floating,
    held,
    ready_for,
    weight_and_bias,
)
from objmod.nn.sizes import is_surely_less, is_symbolic, numpy_for
from objmod.nn.windows import (
    AXIS_NAMES,
    Padding,
    Pairs,
    Sizes,
    check_window_fits,
    checked_padding,
    extents_of,
    padding_for,
    per_axis,
)

PaddingMode: TypeAlias = Literal["zeros", "circular", "reflect", "replicate"]
_NUMPY_MODES: dict[str, Any] = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


@pickled_as("Convolution")
class _Convolution(om.Module):
    spatial_dims: ClassVar[int]

    weight: Assignable[Inexact[Array, "*kernel_size grouped_channels channels"], om.Shared]
    bias: Assignable[Inexact[Array, " out_channels"] | MaybeNone, om.Shared]
    stride: tuple[int, ...]
    padding: Pairs | str
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: PaddingMode = "zeros",
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        check_sizes(self, in_channels=in_channels, out_channels=out_channels)
        check_divides(self, "groups", groups, in_channels=in_channels, out_channels=out_channels)
        self.stride = per_axis(self, "stride", stride)
        self.padding = checked_padding(self, padding)
        self.dilation = per_axis(self, "dilation", dilation)
        self.groups = groups
        # The other two would copy later steps in front of earlier ones.
        modes = ("zeros", "replicate") if self.padding == "causal" else ("zeros", *_NUMPY_MODES)
        if padding_mode not in modes:
            expected = f"padding_mode to be one of {modes} with padding={padding!r}"
            raise mismatch(self, expected, repr(padding_mode))
        self.padding_mode = padding_mode
        shape = *per_axis(self, "kernel_size", kernel_size), in_channels // groups, out_channels
        self.weight, self.bias = weight_and_bias(
            self, shape, dtype, weight_init, bias_init if use_bias else None, key
        )

    @property
    def _extents(self) -> tuple[int, ...]:
        return extents_of(held(self.weight).shape[:-2], self.dilation)

    def _checked(self, x: Any, channels: int) -> Inexact[Array, "..."]:
        weight = held(self.weight)
        check_unstacked(self, weight, self.spatial_dims + 2)
        x = checked_input(self, x, *AXIS_NAMES[self.spatial_dims], channels)
        return floating(x, weight)

    def _slide(
        self,
        x: Inexact[Array, "..."],
        kernel: Inexact[Array, "..."],
        stride: Sequence[int],
        zeros: Sequence[tuple[int, int]],
        spacing: Sequence[int] | None = None,
    ) -> Inexact[Array, "..."]:
        """Correlate `kernel` with `x`, once that is spread out by `spacing` and padded."""
        batch, example = x.shape[: -self.spatial_dims - 1], x.shape[-self.spatial_dims - 1 :]
        axes = "DHW"[-self.spatial_dims :]
        x = x.reshape(math.prod(batch), *example)
        kernel = ready_for(x, kernel)
        y = jax.lax.conv_general_dilated(
            x,
            kernel,
            stride,
            zeros,
            lhs_dilation=spacing,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=self.groups,
            out_sharding=out_sharding(*spec_of(x)[:-1], spec_of(kernel)[-1]),
        )
        return y.reshape(*batch, *y.shape[1:])


@pickled_as("Conv")
class Conv(_Convolution, init=False):
    """The base of `Conv1d`, `Conv2d` and `Conv3d`."""

    def __call__(self, x: Shaped[Array, "... in_channels"]) -> Inexact[Array, "... out_channels"]:
        weight = held(self.weight)
        x = self._checked(x, weight.shape[-2] * self.groups)
        sizes = x.shape[-self.spatial_dims - 1 : -1]
        pairs = padding_for(self.padding, sizes, self._extents, self.stride)
        check_window_fits(self, sizes, pairs, self._extents)
        # JAX's convolution pads only with zeros, and only by amounts that are not symbolic.
        if self.padding_mode != "zeros" or is_symbolic(*map(sum, pairs)):
            x = _padded(x, pairs, self.padding_mode)
            pairs = ((0, 0),) * self.spatial_dims
        return add_bias(self._slide(x, weight, self.stride, pairs), held(self.bias))


@pickled_as("ConvTranspose")
class ConvTranspose(_Convolution):
    """The base of `ConvTranspose1d`, `ConvTranspose2d` and `ConvTranspose3d`."""

    output_padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        *,
        dilation: Sizes = 1,
        padding_mode: PaddingMode = "zeros",
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, groups),
            padding_mode=padding_mode,
            use_bias=use_bias,
            dtype=dtype,
            weight_init=weight_init,
            bias_init=bias_init,
            key=key,
        )
        # Initialized as a map from inputs to outputs, so that the initializer sees the true fans.
        self.weight = _swap_channels(self.weight, groups)
        self.output_padding = per_axis(self, "output_padding", output_padding, least=0)
        if isinstance(self.padding, str) and any(self.output_padding):
            raise mismatch(self, f"no output_padding with padding={padding!r}", output_padding)
        limits = tuple(map(max, self.stride, self.dilation))
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            expected = f"output_padding to be less than the stride or dilation, {limits}"
            raise mismatch(self, expected, output_padding)

    def __call__(self, x: Shaped[Array, "... in_channels"]) -> Inexact[Array, "... out_channels"]:
        weight = held(self.weight)
        x = self._checked(x, weight.shape[-1])
        steps, extents = x.shape[-self.spatial_dims - 1 : -1], self._extents
        axes = range(self.spatial_dims)
        spread = [(steps[i] - 1) * self.stride[i] + 1 for i in axes]
        if isinstance(padding := self.padding, str):
            sizes = [steps[i] * self.stride[i] for i in axes]
        else:
            extra = self.output_padding
            sizes = [spread[i] + extents[i] - 1 + extra[i] - sum(padding[i]) for i in axes]
        if any(is_surely_less(size, 1) for size in (*sizes, *steps)):
            expected = f"spatial sizes that leave an output after padding={self.padding}"
            raise mismatch(self, expected, steps)
        pairs = padding_for(self.padding, sizes, self._extents, self.stride)
        if self.padding == "causal":  # an adjoint runs time backwards, so mirror the padding
            pairs = ((0, self._extents[0] - 1), *pairs[1:])

        # The adjoint of padding with zeros is to crop; that of padding with copies is to add up.
        is_cropped = self.padding_mode == "zeros"
        zeros = []
        for i, (before, after) in enumerate(pairs):
            start, stop = (
                (before, sizes[i] + before) if is_cropped else (0, sizes[i] + before + after)
            )
            zeros.append((extents[i] - 1 - start, stop - spread[i]))
        kernel = jnp.flip(_swap_channels(weight, self.groups), range(self.spatial_dims))
        y = self._slide(x, kernel, (1,) * self.spatial_dims, zeros, self.stride)
        if not is_cropped:
            for axis, pair in enumerate(pairs, y.ndim - self.spatial_dims - 1):
                y = _fold_padding(y, axis, pair, self.padding_mode)
        return add_bias(y, held(self.bias))


def _swap_channels(kernel: Inexact[Array, "*size a b"], groups: int) -> Inexact[Array, "*size c d"]:
    """Exchange the inputs and outputs of each group."""
    size = kernel.shape[:-2]
    grouped = kernel.reshape(*size, kernel.shape[-2], groups, -1).swapaxes(-1, -3)
    return grouped.reshape(*size, grouped.shape[-3], -1)


def _originals(size: Any, pair: tuple[int, int], mode: str) -> Any:
    """For each element of a padded axis, the index of the one that it is a copy of."""
    xp = numpy_for(size, *pair)
    places, last = xp.arange(size + sum(pair)) - xp.asarray(pair[0]), xp.asarray(size) - 1
    if mode == "reflect":
        return last - abs(places % xp.maximum(2 * last, 1) - last)
    return places % (last + 1) if mode == "circular" else places.clip(0, last)


def _padded(x: Inexact[Array, "..."], pairs: Pairs, mode: str) -> Inexact[Array, "..."]:
    first = x.ndim - len(pairs) - 1
    if mode == "zeros":
        amounts = [*[(0, 0)] * first, *pairs, (0, 0)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), [(*pair, 0) for pair in amounts])
    if not is_symbolic(*x.shape[first:-1]):
        return jnp.pad(x, [*[(0, 0)] * first, *pairs, (0, 0)], _NUMPY_MODES[mode])
    for axis, pair in enumerate(pairs, first):  # `jnp.pad` would have to compare the sizes
        x = jnp.take(x, _originals(x.shape[axis], pair, mode), axis)
    return x


def _fold_padding(
    y: Inexact[Array, "..."], axis: int, pair: tuple[int, int], mode: str
) -> Inexact[Array, "..."]:
    """Add each element of the padding to the one that it would be a copy of."""
    size = y.shape[axis] - sum(pair)
    originals = _originals(size, pair, mode)
    zeros = jnp.zeros_like(jax.lax.slice_in_dim(y, 0, size, axis=axis))
    return zeros.at[(slice(None),) * axis + (originals,)].add(y)


class Conv1d(Conv, init=False):
    """A convolution of `(..., length, channels)`. See `Conv2d`."""

    spatial_dims: ClassVar[int] = 1


class Conv2d(Conv, init=False):
    """A convolution of `(..., height, width, channels)`.

    `weight` is `(*kernel_size, in_channels // groups, out_channels)`. A size is one integer, or
    one for each spatial axis.

    Args:
        in_channels: The size of the input's last axis.
        out_channels: The size of the output's last axis.
        kernel_size: The size of the window.
        stride: The step between windows.
        padding: A size, a pair `(before, after)` for each axis, or a name. `"valid"` is 0.
            `"same"` gives `ceil(size / stride)` outputs. So does `"causal"`, under which no output
            sees a later input along the first spatial axis.
        dilation: The step between a window's elements.
        groups: The number of groups of channels that are convolved apart.
        padding_mode: `"zeros"`, `"circular"`, `"reflect"` or `"replicate"`.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> conv = nn.Conv2d(3, 4, kernel_size=3, stride=2, padding="same", key=jax.random.key(0))
        >>> conv(jnp.ones((8, 8, 3))).shape
        (4, 4, 4)
    """

    spatial_dims: ClassVar[int] = 2


class Conv3d(Conv, init=False):
    """A convolution of `(..., depth, height, width, channels)`. See `Conv2d`."""

    spatial_dims: ClassVar[int] = 3


class ConvTranspose1d(ConvTranspose, init=False):
    """The adjoint of `Conv1d`. See `ConvTranspose2d`."""

    spatial_dims: ClassVar[int] = 1


class ConvTranspose2d(ConvTranspose, init=False):
    """The adjoint of the `Conv2d` with the same `weight` and options, plus a bias.

    So `weight` is `(*kernel_size, out_channels // groups, in_channels)`. A stride maps several
    sizes to one, and `output_padding` says how much to add to the smallest of them. `"same"` and
    `"causal"` give `size * stride` outputs. Under `"causal"` no output sees a later input, which
    makes it the adjoint of the convolution that is padded after the sequence, not before it.

    Args:
        in_channels: The size of the input's last axis.
        out_channels: The size of the output's last axis.
        kernel_size: The size of the window: one integer, or one for each spatial axis.
        stride: The step in the output from one input's window to the next.
        padding: As for `Conv2d`. It is taken off the output.
        output_padding: Added to the end of each spatial axis of the output.
        groups: The number of groups of channels that are convolved apart.
        dilation: The step between a window's elements.
        padding_mode: As for `Conv2d`.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> conv = nn.ConvTranspose2d(4, 3, 3, stride=2, padding="same", key=jax.random.key(0))
        >>> conv(jnp.ones((4, 4, 4))).shape
        (8, 8, 3)
    """

    spatial_dims: ClassVar[int] = 2


class ConvTranspose3d(ConvTranspose, init=False):
    """The adjoint of `Conv3d`. See `ConvTranspose2d`."""

    spatial_dims: ClassVar[int] = 3
