"""From a filter to the mask that optax takes."""

from types import FunctionType
from typing import Any

import optax

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import Param, is_inexact
from objmod.core.closures.fingerprints import parts_within
from objmod.core.closures.links import cell_value
from objmod.core.graphs.filters import All, Filter, Not, matcher, parameters, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, survey
from objmod.core.trees.messages import describe


def mask(model: Any, filter: Filter, *, wrt: Filter = Param) -> dict[str, bool]:
    """Whether `filter` matches each trained array, by path: the mask that optax takes.

    Args:
        model: A module, or a pytree of modules.
        filter: Which arrays are `True`; see `om.state`.
        wrt: The optimizer's `wrt`, since optax needs an entry for exactly the arrays it trains.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> decayed = om.mask(model, om.Not("*bias"))
        >>> decayed
        {'weight': True, 'bias': False}
        >>> optimizer = om.Optimizer(model, optax.adamw(1e-3, mask=decayed))
    """
    flat = survey(model)
    matches = matcher(filter, flat)
    chosen = {flat.layout.paths[index]: matches(index) for index in trainable(wrt, flat)}
    warn_of_unused_globs((filter, wrt), flat)
    return chosen


def trainable(wrt: Filter, flat: Flat) -> list[int]:
    """The indices of the arrays that an optimizer keeps state for."""
    arrays = flat.arrays
    return [
        i for i in parameters(wrt, flat) if is_inexact(arrays[i]) or issubclass(flat.kind(i), Param)
    ]


def refuse_bare_filters(tx: Any) -> None:
    """Raise if `tx` was given a filter as a mask, which optax would read as true of every array."""
    # A glob is only a string and cannot object, so it is sought in the closures that optax made.
    for part in parts_within(tx.inner_opt if isinstance(tx, optax.MultiSteps) else tx.init):
        if isinstance(part, optax.MultiSteps):
            refuse_bare_filters(part)
        variables = part if isinstance(part, dict) else {}
        if isinstance(part, FunctionType) and str(part.__module__).startswith("optax."):
            values = map(cell_value, part.__closure__ or ())
            variables = dict(zip(part.__code__.co_freevars, values, strict=True))
        for name, value in variables.items():
            if isinstance(name, str) and name.endswith("mask") and _is_filter(value):
                raise BadTypeError(
                    f"optax was given the filter {describe(value)} as `{name}`, and cannot read "
                    f"filters.\nWrite {name}=om.mask(model, filter)."
                )


def _is_filter(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_filter, value))
    return isinstance(value, str | type | All | Not) or value is ...
