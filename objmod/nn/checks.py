"""Checking options and inputs. Every error names the layer, and what it expected and received."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.core.trees.narrowing import would_wrap


@pickled_as("LayerError")
class LayerError(om.StructureError, ValueError):
    """A layer was given an option or an input that it cannot use."""


def mismatch(layer: Any, expected: str, received: Any, fix: str = "") -> LayerError:
    name = layer if isinstance(layer, str) else type(layer).__name__
    return LayerError(f"{name} expected {expected}, but received {received}.\n{fix}".rstrip())


def describe(value: Any) -> str:
    if isinstance(value, jax.Array | np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    return f"a {type(value).__name__}" if isinstance(value, om.Module) else repr(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_sizes(layer: Any, *, least: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not is_integer(size) or size < least:
            raise mismatch(layer, f"{name} to be an integer of at least {least}", describe(size))


def check_divides(layer: Any, name: str, divisor: int, **sizes: int) -> None:
    check_sizes(layer, **{name: divisor})
    for size_name, size in sizes.items():
        if size % divisor:
            raise mismatch(layer, f"{name} to divide {size_name}={size}", divisor)


def checked_number(layer: Any, name: str, value: Any, most: float = np.inf) -> float:
    """`value`, which must lie from 0 to `most`, as a Python float, which promotes no dtype."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
        span = "of at least 0" if most == np.inf else f"from 0 to {most:g}"
        raise mismatch(layer, f"{name} to be a number {span}", describe(value))
    return float(value)


def check_callable(layer: Any, name: str, value: Any, fix: str = "") -> None:
    if not callable(value):
        raise mismatch(layer, f"{name} to be callable", describe(value), fix)


def check_unstacked(layer: Any, weight: Shaped[Array, "..."] | None, ndim: int) -> None:
    """A stack of weights could broadcast against the batch axes and give nonsense."""
    if weight is not None and weight.ndim != ndim:
        fix = "Call stacked layers under om.filter_vmap or om.filter_scan."
        raise mismatch(layer, f"to hold an array of rank {ndim}", describe(weight), fix)


def checked_input(
    layer: Any, x: Any, *trailing: int | str, name: str = "an input"
) -> Shaped[Array, "..."]:
    """`x` as an array whose shape ends in `trailing`, where a string stands for any size."""
    if not isinstance(x, jax.Array):
        if not isinstance(x, np.ndarray | np.generic | numbers.Number):
            raise mismatch(layer, f"{name} that is an array", f"a {type(x).__name__}")
        if would_wrap(np.asarray(x)):
            fix = "JAX would wrap it round. Convert it to floats, or turn on jax_enable_x64."
            received = f"values from {np.asarray(x).min()} to {np.asarray(x).max()}"
            raise mismatch(layer, f"{name} whose integers fit in 32 bits", received, fix)
        x = jnp.asarray(x)
    found = x.shape[x.ndim - len(trailing) :]
    if found != trailing and (
        x.ndim < len(trailing)
        or any(a != b and not isinstance(b, str) for a, b in zip(found, trailing, strict=True))
    ):
        expected = f"{name} of shape ({', '.join(map(str, ('...', *trailing)))})"
        raise mismatch(layer, expected, x.shape, "Batch axes come first, and features last.")
    return x


def checked_mask(layer: Any, mask: Any, name: str) -> Bool[Array, "..."]:
    mask = checked_input(layer, mask, name=name)
    if mask.dtype != bool:
        raise mismatch(layer, f"{name} to be boolean", describe(mask), "True marks what counts.")
    return mask


def checked_padding_mask(
    layer: Any, mask: Any, x: Shaped[Array, "*positions features"]
) -> Bool[Array, "*positions"] | None:
    """A layer's optional `mask`, which is false at the positions of `x` that are padding."""
    if mask is not None:
        mask = checked_mask(layer, mask, "mask")
        check_shape(layer, "a mask", mask, x.shape[:-1])
    return mask


def check_shape(layer: Any, name: str, array: Shaped[Array, "..."], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise mismatch(layer, f"{name} of shape {shape}", array.shape)
