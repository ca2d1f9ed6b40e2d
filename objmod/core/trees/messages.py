"""The phrases and small checks that error messages share."""

from collections.abc import Sequence
from typing import Any

import jax.core
import numpy as np

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.node import Node
from objmod.core.trees.tree import is_array


def describe(value: Any) -> str:
    """A few words on a leaf."""
    if is_array(value) or isinstance(value, jax.core.ShapedArray | np.number | np.bool_):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, Node | type):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def abridge(items: Sequence[str], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "none") + more


def listing(heading: str, problems: Sequence[str], advice: str = "") -> str:
    return "\n  ".join([heading, *problems]) + (advice and f"\n{advice}")


def nothing_matched(what: str, filter: Any, candidates: Sequence[str]) -> BadValueError:
    shown = filter.__name__ if isinstance(filter, type) else repr(filter)
    return BadValueError(
        f"{what}: {shown} matches nothing.\nChoose among: {abridge(candidates)}. "
        "A glob starts at the root, as in 'encoder.layers.0' or '*.bias'."
    )


def no_parameters(what: str, wrt: Any, candidates: Sequence[str]) -> BadValueError:
    return BadValueError(
        f"{nothing_matched(what, wrt, candidates)}\nA buffer or a frozen array is taken only if "
        "its kind is named, as in om.All(om.Buffer, 'encoder')."
    )


def as_tuple(result: Any, length: int, source: str, fix: str) -> tuple[Any, ...]:
    """The `result` of a user's function, which must be a tuple or list of that length."""
    if not isinstance(result, tuple | list) or len(result) != length:
        raise BadTypeError(f"{source} returned {describe(result)}.\n{fix}")
    return tuple(result)


def only_size(sources: dict[int, str], need: str, fix: str) -> int:
    """The one size in `sources`, which names where each size was found."""
    if len(sources) != 1:
        found = ", ".join(f"{size} ({source})" for size, source in sources.items())
        raise BadValueError(f"{need}, and found {found or 'none'}.\n{fix}")
    return next(iter(sources))
