"""Layers that normalize their input. Statistics are taken in two passes, in at least float32."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

import objmod as om
from objmod.core.base.hints import Assignable, MaybeNone
from objmod.core.base.pickling import pickled_as
from objmod.nn.checks import (
    check_divides,
    check_sizes,
    check_unstacked,
    checked_input,
    checked_number,
    checked_padding_mask,
    mismatch,
)
from objmod.nn.parameters import (
    add_bias,
    cast,
    check_dtype,
    floating,
    held,
    ready_for,
    store,
    widened,
)
from objmod.nn.settings import Setting, Tunable, current, setting
from objmod.nn.sizes import is_surely_less, is_symbolic


@pickled_as("Norm")
class _Norm(Tunable):
    """The learned scale and shift that follow a normalization. Either may be absent."""

    weight: Assignable[Float[Array, "*features"] | MaybeNone, om.Shared]
    bias: Assignable[Float[Array, "*features"] | MaybeNone, om.Shared]
    features: tuple[int, ...]
    eps: float = om.field(metadata=setting())

    def __init__(
        self, features: Any, eps: float, use_weight: bool, use_bias: bool, dtype: DTypeLike
    ):
        is_shape = isinstance(features, Sequence) and len(features) > 0
        shape: tuple[Any, ...] = tuple(features) if is_shape else (features,)
        for size in shape:
            check_sizes(self, features=size)
        check_dtype(self, dtype)
        self.weight = jnp.ones(shape, dtype) if use_weight else None
        self.bias = jnp.zeros(shape, dtype) if use_bias else None
        self.features = shape
        self.eps = checked_number(self, "eps", eps)

    @property
    def _feature_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.features), 0))

    def _checked(self, x: Any, *spatial: str) -> Float[Array, "..."]:
        weight = held(self.weight)
        check_unstacked(self, weight, len(self.features))
        check_unstacked(self, held(self.bias), len(self.features))
        x = floating(checked_input(self, x, *spatial, *self.features), weight)
        if jnp.iscomplexobj(x):
            raise mismatch(self, "a real input", x.dtype)
        return x

    def _scaled(self, y: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
        weight = held(self.weight)
        y = y if weight is None else y * ready_for(y, weight, weight.ndim)
        return cast(add_bias(y, held(self.bias)), dtype)

    def _normalized(self, centered: Array, drift: Any, variance: Array, dtype: DTypeLike) -> Array:
        """Scale and shift `centered - drift`, in one pass where the statistics are small arrays."""
        scale = jax.lax.rsqrt(variance + self.eps)
        weight, bias = held(self.weight), held(self.bias)
        if weight is not None:
            scale = scale * ready_for(centered, weight)
        shift = 0 if bias is None else ready_for(centered, bias)
        return cast(centered * scale + (shift - drift * scale), dtype)


def _unpadded(x: Array, mask: Bool[Array, "..."] | None) -> Array:
    return x if mask is None else jnp.where(mask[..., None], x, 0)


def _moments(
    x: Array, mask: Bool[Array, "..."] | None, total: Callable[[Array], Array], count: Any
) -> tuple[Array, Array, Array, Array]:
    """The mean as a constant, `x` less that constant, the drift, and the variance.

    The *drift* is zero, and has the mean's derivatives. Passing those through this small array,
    and not through the centered input, saves the backward pass two arrays the size of `x`.
    """
    sums = total(x)
    fixed = jax.lax.stop_gradient(sums)
    mean, drift = fixed / count, (sums - fixed) / count
    centered = _unpadded(x - mean, mask)
    return mean, centered, drift, total(jnp.square(centered)) / count - jnp.square(drift)


class LayerNorm(_Norm):
    """Gives the features of each example mean 0 and variance 1, then scales and shifts them.

    Args:
        features: The size of the last axis, or the sizes of the last few.
        eps: Added to the variance.
        use_weight: Learn a scale, which starts at 1.
        use_bias: Learn a shift, which starts at 0.
        dtype: How the parameters are stored.

    Examples:
        >>> nn.LayerNorm(2)(jnp.array([1.0, 5.0])).round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        features: int | Sequence[int],
        eps: float = 1e-5,
        *,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ):
        super().__init__(features, eps, use_weight, use_bias, dtype)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        x = self._checked(x)
        wide, axes = widened(x), self._feature_axes
        centered = wide - wide.mean(axes, keepdims=True)
        variance = jnp.square(centered).mean(axes, keepdims=True)
        return self._scaled(centered * jax.lax.rsqrt(variance + self.eps), x.dtype)


class RMSNorm(_Norm):
    """Divides the features of each example by their root mean square, then scales them.

    Args:
        features: The size of the last axis, or the sizes of the last few.
        eps: Added to the mean square; by default float32's machine epsilon.
        use_weight: Learn a scale, which starts at 1.
        use_bias: Learn a shift, which starts at 0.
        dtype: How the parameters are stored.

    Examples:
        >>> nn.RMSNorm(2)(jnp.array([-3.0, 3.0])).round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        features: int | Sequence[int],
        eps: float = 2.0**-23,
        *,
        use_weight: bool = True,
        use_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
    ):
        super().__init__(features, eps, use_weight, use_bias, dtype)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        x = self._checked(x)
        wide = widened(x)
        mean_square = jnp.square(wide).mean(self._feature_axes, keepdims=True)
        return self._scaled(wide * jax.lax.rsqrt(mean_square + self.eps), x.dtype)


class GroupNorm(_Norm):
    """Normalizes each group of channels of each example, over the group and the spatial axes.

    Args:
        num_groups: The number of groups of consecutive channels.
        num_channels: The size of the last axis.
        eps: Added to the variance.
        spatial_dims: How many axes before the channels are spatial; the rest are batch axes. No
            shape can tell the two apart, so without it the input must be one batch of images,
            `(batch, height, width, channels)`.
        use_weight: Learn a scale, which starts at 1.
        use_bias: Learn a shift, which starts at 0.
        dtype: How the parameters are stored.

    Examples:
        >>> norm = nn.GroupNorm(2, 4, spatial_dims=0)
        >>> norm(jnp.array([1.0, 5.0, 30.0, 10.0])).round(3).tolist()
        [-1.0, 1.0, 1.0, -1.0]
    """

    num_groups: int
    spatial_dims: int | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        *,
        spatial_dims: int | None = None,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ):
        check_sizes(self, num_channels=num_channels)
        check_divides(self, "num_groups", num_groups, num_channels=num_channels)
        if spatial_dims is not None:
            # One channel at one place would always be normalized to 0.
            check_sizes(self, spatial_dims=spatial_dims, least=int(num_groups == num_channels))
        super().__init__(num_channels, eps, use_weight, use_bias, dtype)
        self.num_groups = num_groups
        self.spatial_dims = spatial_dims

    def __call__(
        self,
        x: Float[Array, "*positions channels"],
        *,
        mask: Bool[Array, "*positions"] | None = None,
    ) -> Float[Array, "*positions channels"]:
        """Normalize `x`. Where `mask` is false, `x` is padding: it is ignored, and gives zeros."""
        x = self._checked(x, *["size"] * (self.spatial_dims or 0))
        if self.spatial_dims is None and x.ndim != 4:
            expected = f"an input of shape (batch, height, width, {self.features[0]})"
            fix = "For any other, build it with spatial_dims: 1 for sequences, 2 for images, ..."
            raise mismatch(self, expected, x.shape, fix)
        mask = checked_padding_mask(self, mask, x)
        axes = tuple(range(-1 - (2 if self.spatial_dims is None else self.spatial_dims), -1))
        wide, group_size = _unpadded(widened(x), mask), x.shape[-1] // self.num_groups

        def total(values: Array) -> Array:
            """For each channel, the sum over its group and the spatial axes."""
            sums = values.sum(axes, keepdims=True)
            groups = sums.reshape(*sums.shape[:-1], self.num_groups, group_size)
            totals = jnp.broadcast_to(groups.sum(-1, keepdims=True), groups.shape)
            return totals.reshape(sums.shape)

        if mask is None:
            places = jnp.asarray(math.prod(x.shape[axis] for axis in axes), wide.dtype)
        else:
            places = mask[..., None].sum(axes, wide.dtype, keepdims=True)
        _, *moments = _moments(wide, mask, total, jnp.maximum(places, 1) * group_size)
        return _unpadded(self._normalized(*moments, dtype=x.dtype), mask)


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each example over the spatial axes.

    It is a `GroupNorm` with one group for each channel, and by default without parameters.

    Args:
        features: The size of the last axis.
        eps: Added to the variance.
        spatial_dims: How many axes before the channels are spatial, as for `GroupNorm`.
        use_weight: Learn a scale, which starts at 1.
        use_bias: Learn a shift, which starts at 0.
        dtype: How the parameters are stored.

    Examples:
        >>> norm = nn.InstanceNorm(2, spatial_dims=1)
        >>> norm(jnp.array([[1.0, 30.0], [5.0, 10.0]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """

    def __init__(
        self,
        features: int,
        eps: float = 1e-5,
        *,
        spatial_dims: int | None = None,
        use_weight: bool = False,
        use_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
    ):
        check_sizes(self, features=features)
        options: dict[str, Any] = {"use_weight": use_weight, "use_bias": use_bias, "dtype": dtype}
        super().__init__(features, features, eps, spatial_dims=spatial_dims, **options)


class BatchNorm(_Norm):
    """Normalizes each feature over all the other axes, then scales and shifts it.

    While training it uses the batch's statistics, and moves `running_mean` and `running_var`
    (which is unbiased) towards them. In evaluation it uses those and changes nothing.

    Args:
        features: The size of the last axis.
        eps: Added to the variance.
        momentum: The share of the running statistics that each step keeps. An array is held as a
            buffer.
        axis_name: The name of a mapped axis, or a tuple of names, that the batch also spans: the
            `axis_name` of an `om.filter_vmap`, or a mesh axis in `om.filter_shard_map`.
        use_weight: Learn a scale, which starts at 1.
        use_bias: Learn a shift, which starts at 0.
        dtype: How the parameters are stored.

    Examples:
        >>> norm = nn.BatchNorm(1, momentum=0.5)
        >>> norm(jnp.array([[1.0], [5.0]])).round(3).tolist()
        [[-1.0], [1.0]]
        >>> norm.running_mean.tolist()  # halfway from 0 to the batch's mean
        [1.5]
    """

    running_mean: Float[Array, " features"] = om.buffer()
    running_var: Float[Array, " features"] = om.buffer()
    momentum: Setting = om.buffer(metadata=setting(most=1.0))
    axis_name: Hashable | None
    training: bool = True

    def __init__(
        self,
        features: int,
        eps: float = 1e-5,
        *,
        momentum: Setting = 0.9,
        axis_name: Hashable | None = None,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ):
        check_sizes(self, features=features)
        super().__init__(features, eps, use_weight, use_bias, dtype)
        self.running_mean = widened(jnp.zeros(features, dtype))
        self.running_var = widened(jnp.ones(features, dtype))
        self.momentum = momentum
        self.axis_name = axis_name

    def __call__(
        self, x: Float[Array, "*batch features"], *, mask: Bool[Array, "*batch"] | None = None
    ) -> Float[Array, "*batch features"]:
        """Normalize `x`. Where `mask` is false, `x` is padding: it is ignored, and gives zeros."""
        check_unstacked(self, held(self.running_mean), 1)
        x = self._checked(x)
        mask = checked_padding_mask(self, mask, x)
        wide = _unpadded(widened(x), mask)
        if self.training:
            count = self._count(wide, mask)
            divisor = count if mask is None else jnp.maximum(count, 1)
            mean, centered, drift, variance = _moments(wide, mask, self._total, divisor)
            self._track(mean, jax.lax.stop_gradient(variance), count)
        else:
            centered, drift = wide - cast(held(self.running_mean), wide.dtype), 0
            variance = cast(held(self.running_var), wide.dtype)
        return _unpadded(self._normalized(centered, drift, variance, x.dtype), mask)

    def _across_lanes(self, total: Any) -> Any:
        if self.axis_name is None:
            return total
        try:
            return jax.lax.psum(total, self.axis_name)
        except NameError:
            expected = f"to be trained under a mapped axis named {self.axis_name!r}"
            fix = f"Call it under om.filter_vmap(..., axis_name={self.axis_name!r}), or in eval()."
            raise mismatch(self, expected, "a call outside it", fix) from None

    def _total(self, x: Float[Array, "*batch features"]) -> Float[Array, " features"]:
        return self._across_lanes(x.sum(tuple(range(x.ndim - 1))))

    def _count(self, x: Float[Array, "*batch features"], mask: Bool[Array, "*batch"] | None) -> Any:
        """The number of values of each feature, as a Python number if it is known."""
        places = math.prod(x.shape[:-1]) * self._across_lanes(1)
        if is_surely_less(places, 2):
            expected = "more than one value of each feature, for running_mean and running_var"
            fix = "Pass a batch, give it the axis_name of an enclosing map, or call eval()."
            raise mismatch(self, expected, f"the shape {x.shape}", fix)
        if mask is not None:
            return self._across_lanes(mask.sum()).astype(x.dtype)
        if is_symbolic(places):  # an exported program cannot raise
            count = jnp.asarray(places, x.dtype)
            return jnp.where(count < 2, jnp.nan, count)
        return float(places)

    def _track(self, mean: Array, variance: Array, count: Any) -> None:
        momentum = current(self, "momentum")

        def move(name: str, value: Array, needed: int) -> None:
            running = held(getattr(self, name))
            new = momentum * running + (1 - momentum) * cast(value, running.dtype)
            # A mask may leave too few values.
            store(self, name, jnp.where(count >= needed, cast(new, running.dtype), running))

        move("running_mean", mean, 1)
        move("running_var", variance * count / jnp.maximum(count - 1, 1), 2)
