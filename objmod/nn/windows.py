"""What convolutions and pooling share: a window that slides along the spatial axes.

A window's *extent* along an axis is its reach from first to last element, dilation included.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from jax.core import max_dim

from objmod.nn.checks import is_integer, mismatch
from objmod.nn.sizes import is_surely_less

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid", "causal"]
Pairs: TypeAlias = tuple[tuple[int, int], ...]

AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def _repeated(value: Any, count: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * count


def _are_sizes(sizes: tuple[Any, ...], count: int, least: int) -> bool:
    return len(sizes) == count and all(is_integer(size) and size >= least for size in sizes)


def per_axis(layer: Any, name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    """An option that is one integer or one for each spatial axis, as the latter."""
    sizes = _repeated(value, layer.spatial_dims)
    if not _are_sizes(sizes, layer.spatial_dims, least):
        expected = f"{name} to be an integer of at least {least}, or {layer.spatial_dims} of them"
        raise mismatch(layer, expected, repr(value))
    return tuple(map(int, sizes))


def checked_padding(layer: Any, padding: Any) -> Pairs | str:
    """`padding` as a pair (before, after) for each axis, unless it depends on other sizes."""
    if isinstance(padding, str) and padding in ("same", "causal"):
        return padding
    amounts = 0 if isinstance(padding, str) and padding == "valid" else padding
    pairs = [_repeated(amount, 2) for amount in _repeated(amounts, layer.spatial_dims)]
    if len(pairs) != layer.spatial_dims or not all(_are_sizes(pair, 2, 0) for pair in pairs):
        expected = (
            'padding to be "same", "valid", "causal", an integer of at least 0, or '
            f"{layer.spatial_dims} integers or pairs (before, after)"
        )
        raise mismatch(layer, expected, repr(padding))
    return tuple((int(before), int(after)) for before, after in pairs)


def extents_of(kernel_size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple((size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True))


def padding_for(
    padding: Pairs | str, sizes: Sequence[int], extents: Sequence[int], stride: Sequence[int]
) -> Pairs:
    """What to add before and after each axis. Named paddings give `ceil(size / stride)` windows."""
    if not isinstance(padding, str):
        return padding
    totals = [
        max_dim(extent - (size - 1) % step - 1, 0)
        for size, extent, step in zip(sizes, extents, stride, strict=True)
    ]
    pairs = tuple((total // 2, total - total // 2) for total in totals)
    return ((extents[0] - 1, 0), *pairs[1:]) if padding == "causal" else pairs


def check_window_fits(
    layer: Any, sizes: Sequence[int], pairs: Pairs, extents: Sequence[int]
) -> None:
    least = tuple(max_dim(n - sum(pair), 1) for n, pair in zip(extents, pairs, strict=True))
    if any(map(is_surely_less, sizes, least)):
        fix = "Channels come last. Add padding, or use a smaller kernel."
        raise mismatch(layer, f"spatial sizes of at least {least}", tuple(sizes), fix)


def check_not_empty(layer: Any, sizes: Sequence[int]) -> None:
    check_window_fits(layer, sizes, ((0, 0),) * len(sizes), (1,) * len(sizes))
