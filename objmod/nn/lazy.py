"""Layers whose number of input features is found by `om.materialize`."""

import functools
from typing import Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray

from objmod.nn import convolution
from objmod.nn.checks import check_sizes, describe, mismatch
from objmod.nn.linear import Linear
from objmod.nn.windows import Sizes
from objmod.transforms.lazy import Lazy


def _build(cls: type, args: tuple[Any, ...], x: Any, **options: Any) -> Any:
    if not isinstance(x, jax.ShapeDtypeStruct) or not x.shape:
        raise mismatch(f"Lazy{cls.__name__}", "an input of shape (..., features)", describe(x))
    return cls(x.shape[-1], *args, **options)


class LazyLinear(Lazy):
    """A `Linear` without its first argument, which `om.materialize` finds."""

    def __init__(self, out_features: int, *, key: PRNGKeyArray, **options: Any):
        check_sizes(self, out_features=out_features)
        super().__init__(functools.partial(_build, Linear, (out_features,), **options), key=key)


class _LazyConvolution(Lazy):
    builds: ClassVar[type]

    def __init__(
        self, out_channels: int, kernel_size: Sizes, *args: Any, key: PRNGKeyArray, **options: Any
    ):
        check_sizes(self, out_channels=out_channels)
        args = out_channels, kernel_size, *args
        super().__init__(functools.partial(_build, self.builds, args, **options), key=key)


class LazyConv1d(_LazyConvolution):
    """A `Conv1d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.Conv1d


class LazyConv2d(_LazyConvolution):
    """A `Conv2d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.Conv2d


class LazyConv3d(_LazyConvolution):
    """A `Conv3d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.Conv3d


class LazyConvTranspose1d(_LazyConvolution):
    """A `ConvTranspose1d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.ConvTranspose1d


class LazyConvTranspose2d(_LazyConvolution):
    """A `ConvTranspose2d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.ConvTranspose2d


class LazyConvTranspose3d(_LazyConvolution):
    """A `ConvTranspose3d` without its first argument, which `om.materialize` finds."""

    builds: ClassVar[type] = convolution.ConvTranspose3d
