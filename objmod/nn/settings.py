"""Settings: fields, such as a rate, that hold a number from 0 to some limit.

A setting is checked whenever it is assigned. A Python number stays static, and so is no part of
the state. An array is a buffer, which a map can sweep and a compiled step can change.
"""

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.core.scopes.scope import write_all
from objmod.core.scopes.settings import note_assignment
from objmod.nn.checks import check_unstacked, checked_number, describe, mismatch
from objmod.nn.parameters import floating, held

Setting: TypeAlias = float | Float[Array, "*replicas"]

_MOST = "objmod.most"


def setting(most: float = math.inf) -> dict[str, float]:
    """Declares a setting of a `Tunable`: `rate: Setting = om.buffer(metadata=setting(most=1))`."""
    return {_MOST: most}


@pickled_as("Tunable")
class Tunable(om.Module):
    """The base of the modules that have settings."""

    if not TYPE_CHECKING:  # with this in sight, type checkers would accept a misspelt field

        def __setattr__(self, name: str, value: Any) -> None:
            most = _limit(self, name)
            if most is None:
                super().__setattr__(name, value)
            elif isinstance(value := checked_setting(self, name, value, most), float):
                write_all([(self, name, value)])  # assignment would make a buffer of the number
                note_assignment(self, name)
            else:
                super().__setattr__(name, value)


def is_setting(module: Any, name: str) -> bool:
    return isinstance(module, Tunable) and _limit(module, name) is not None


def _limit(layer: Any, name: str) -> float | None:
    declared = layer.__dataclass_fields__.get(name)
    return None if declared is None else declared.metadata.get(_MOST)


def checked_setting(layer: Any, name: str, value: Any, most: float) -> Any:
    """`value` as a Python float or a floating array. A traced one is checked by `current`."""
    if isinstance(value, om.Shared) and name != "eps":  # eps is no buffer, and is read directly
        checked_setting(layer, name, value.value, most)
        return value
    if not isinstance(value, jax.Array | np.ndarray):
        return checked_number(layer, name, value, most)
    if not any(jnp.issubdtype(value.dtype, real) for real in (jnp.floating, jnp.integer)):
        raise mismatch(layer, f"{name} to be real", describe(value))
    if not isinstance(value, jax.core.Tracer):
        for number in np.asarray(value, float).ravel().tolist():
            checked_number(layer, name, number, most)
    return floating(jnp.asarray(value))


def current(layer: Tunable, name: str) -> Any:
    """A setting to compute with. An array that a trace or `om.update` put out of range is NaN."""
    value, most = held(getattr(layer, name)), _limit(layer, name)
    if not isinstance(value, jax.Array) or most is None:
        return value
    check_unstacked(layer, value, 0)
    with jax.debug_nans(False):  # which would stop at the NaN even where it is not chosen
        return jnp.where((value >= 0) & (value <= most), value, jnp.nan)
