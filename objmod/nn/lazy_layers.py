"""The usual layers in a lazy form, whose number of input features `om.materialize` finds."""

import functools
from typing import Any, ClassVar

import jax

from objmod.core.base.pickling import pickled_as
from objmod.core.modules.rng import KeySource
from objmod.nn import convolution
from objmod.nn.checks import check_sizes, describe, mismatch
from objmod.nn.lazy import Lazy
from objmod.nn.linear import Linear
from objmod.nn.windows import Sizes


@pickled_as("build_lazy_layer")
def _build(cls: type, args: tuple[Any, ...], x: Any, **options: Any) -> Any:
    if not isinstance(x, jax.ShapeDtypeStruct) or not x.shape:
        raise mismatch(f"Lazy{cls.__name__}", "an input of shape (..., features)", describe(x))
    return cls(x.shape[-1], *args, **options)


class LazyLinear(Lazy):
    """A `Linear` without its first argument, which `om.materialize` finds.

    Args:
        out_features: The size of the output's last axis.
        key: The key for the initializers.
        **options: The other keywords of `Linear`.

    Examples:
        >>> lazy = om.materialize(nn.LazyLinear(4, key=jax.random.key(0)), jnp.ones(3))
        >>> lazy.layer.weight.shape
        (3, 4)
    """

    def __init__(self, out_features: int, *, key: KeySource, **options: Any):
        check_sizes(self, out_features=out_features)
        super().__init__(functools.partial(_build, Linear, (out_features,), **options), key=key)


@pickled_as("LazyConvolution")
class _LazyConvolution(Lazy):
    builds: ClassVar[type]

    def __init__(
        self, out_channels: int, kernel_size: Sizes, *args: Any, key: KeySource, **options: Any
    ):
        check_sizes(self, out_channels=out_channels)
        args = out_channels, kernel_size, *args
        super().__init__(functools.partial(_build, self.builds, args, **options), key=key)


class LazyConv1d(_LazyConvolution, init=False):
    """A `Conv1d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.Conv1d


class LazyConv2d(_LazyConvolution, init=False):
    """A `Conv2d` without its first argument, which `om.materialize` finds.

    Args:
        out_channels: The size of the output's last axis.
        kernel_size: The size of the window: one integer, or one for each spatial axis.
        *args: The further arguments of `Conv2d`, from `stride` on.
        key: The key for the initializers.
        **options: The other keywords of `Conv2d`.

    Examples:
        >>> lazy = nn.LazyConv2d(4, kernel_size=3, key=jax.random.key(0))
        >>> om.materialize(lazy, jnp.ones((8, 8, 2))).layer.weight.shape
        (3, 3, 2, 4)
    """

    builds: ClassVar[type] = convolution.Conv2d


class LazyConv3d(_LazyConvolution, init=False):
    """A `Conv3d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.Conv3d


class LazyConvTranspose1d(_LazyConvolution, init=False):
    """A `ConvTranspose1d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.ConvTranspose1d


class LazyConvTranspose2d(_LazyConvolution, init=False):
    """A `ConvTranspose2d` without its first argument, which `om.materialize` finds.

    Args:
        out_channels: The size of the output's last axis.
        kernel_size: The size of the window: one integer, or one for each spatial axis.
        *args: The further arguments of `ConvTranspose2d`, from `stride` on.
        key: The key for the initializers.
        **options: The other keywords of `ConvTranspose2d`.

    Examples:
        >>> lazy = nn.LazyConvTranspose2d(4, kernel_size=3, key=jax.random.key(0))
        >>> om.materialize(lazy, jnp.ones((8, 8, 2))).layer.weight.shape
        (3, 3, 4, 2)
    """

    builds: ClassVar[type] = convolution.ConvTranspose2d


class LazyConvTranspose3d(_LazyConvolution, init=False):
    """A `ConvTranspose3d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.ConvTranspose3d
