"""A moving average of a model's parameters."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import Param, is_inexact
from objmod.core.base.node import Fields
from objmod.core.graphs.filters import Filter, matching, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, survey
from objmod.core.modules.fields import buffer
from objmod.core.modules.state import State, clone, update
from objmod.core.scopes.scope import write_all
from objmod.core.trees.messages import abridge, describe, nothing_matched
from objmod.training.following import Follower, follow, moves_of
from objmod.training.older_files import note_left_out

T = TypeVar("T")


class MovingAverage(Follower):
    """An exponential moving average of a model's arrays. It does not hold the model.

    The average is corrected for its start, as Adam's moments are: after one update it equals the
    model, and the initial weights leave no trace. It is kept in at least float32.

    Args:
        model: A module, or a pytree of modules.
        decay: The weight of each update relative to the next, from 0 up to but not including 1.
            An array is a buffer, so a map can sweep it and a compiled step can change it.
        wrt: Which arrays to average. Only floating and complex ones can be.

    Attributes:
        average: The averages, by the model's paths.
        step: The number of updates so far.

    Examples:
        >>> model = om.Shared(0.0)
        >>> average = om.MovingAverage(model, decay=0.5)
        >>> for model.value in jnp.array([3.0, 6.0]):
        ...     average.update(model)
        >>> print(f"{average.averaged(model).value:.2f}")
        5.00
    """

    average: dict[str, Inexact[Array, "..."]] = buffer()
    step: Int[Array, ""] = buffer()
    decay: float | Float[Array, "*replicas"] = buffer()
    wrt: Any

    @staticmethod
    def _objmod_paths(fields: Fields) -> Collection[str]:
        return fields["average"].keys()

    def __init__(self, model: Any, decay: float | Float[Array, ""] = 0.999, wrt: Filter = Param):
        if np.ndim(decay):
            raise BadValueError(
                f"MovingAverage takes one decay, not {describe(decay)}.\n"
                "To try several, make and update the average under om.filter_vmap."
            )
        self.decay = decay
        flat = survey(model)
        chosen = _inexact(flat, wrt)
        if not chosen:
            raise nothing_matched("om.MovingAverage's wrt", wrt, list(_inexact(flat, ...)))
        warn_of_unused_globs(wrt, flat)
        # Copies, so that donating the model's arrays leaves these whole.
        self.average = {path: jnp.array(x, _at_least_float32(x)) for path, x in chosen.items()}
        self.step = jnp.zeros((), jnp.int32)
        self.wrt = wrt
        note_left_out(self, flat, wrt, chosen)
        follow(self, flat, chosen)

    if not TYPE_CHECKING:  # with this in sight, type checkers would accept a misspelt field

        def __setattr__(self, name: str, value: Any) -> None:
            if name != "decay":
                return super().__setattr__(name, value)
            if not isinstance(value, jax.core.Tracer) and not np.all((value >= 0) & (value < 1)):
                raise BadValueError(
                    f"MovingAverage needs 0 <= decay < 1, such as 0.999, not {value}."
                )
            if isinstance(value, jax.Array | np.ndarray):
                value = jnp.asarray(value)
                return super().__setattr__(name, value.astype(_at_least_float32(value)))
            write_all([(self, name, float(value))])  # assignment would make a buffer of the number

    def update(self, model: Any) -> None:
        """Move the average towards the present arrays of `model`.

        Args:
            model: The model that this average was made for, or one of the same structure.

        Examples:
            >>> average = om.MovingAverage(om.Shared(0.0))
            >>> average.update(om.Shared(2.0))
            >>> print(average.average["value"])
            2.0
        """
        if self.step.ndim:
            raise BadValueError(
                f"This is a stack of moving averages, of shape {self.step.shape}.\n"
                "Update it as a mapped argument of om.filter_vmap."
            )
        arrays = jax.lax.stop_gradient(self._arrays_of(model))
        step = self.step + 1
        share = _share(self.decay, step)
        average = {
            path: old + share.astype(old.dtype) * (arrays[path].astype(old.dtype) - old)
            for path, old in self.average.items()
        }
        write_all([(self, "average", average), (self, "step", step)])

    def averaged(self, model: T) -> T:
        """A clone of `model` that holds the averages, in the model's dtypes.

        Args:
            model: As for `update`. It is not changed.

        Examples:
            >>> average = om.MovingAverage(om.Shared(1.0))
            >>> print(average.averaged(om.Shared(5.0)).value)
            1.0
        """
        arrays = self._arrays_of(model)
        copy = clone(model)
        update(copy, {path: jnp.array(x, arrays[path].dtype) for path, x in self.average.items()})
        return copy

    def _arrays_of(self, model: Any) -> State:
        """The model's array for each average. One frozen since then is still followed."""
        flat, average = survey(model), self.average
        arrays = flat.by_path(flat.layout.order)
        new = [path for path in _inexact(flat, self.wrt) if path not in average]
        gone = [p for p, x in average.items() if p not in arrays or arrays[p].shape != x.shape]
        gone += [path for path in moves_of(self, flat) if path not in gone]
        if new or gone:
            raise BadValueError(
                f"The model has changed since this average was made. New: {abridge(new)}. "
                f"Gone, moved or reshaped: {abridge(gone)}.\nMake a new om.MovingAverage(model)."
            )
        follow(self, flat, average)
        return {path: arrays[path] for path in average}


def _share(decay: Any, step: Int[Array, ""]) -> Float[Array, ""]:
    """(1 - decay) / (1 - decay**step), in a form that keeps its digits for a decay near 1."""
    if isinstance(decay, float):
        log_decay = math.log(decay) if decay else -math.inf
        return jnp.where(step == 1, 1, math.expm1(log_decay) / jnp.expm1(step * log_decay))
    is_valid, is_mixed = (decay >= 0) & (decay < 1), (decay != 0) & (step > 1)
    log_decay = jnp.log(jnp.where(is_mixed, decay, 0.5))  # log(0) would make a gradient NaN
    share = jnp.where(is_mixed, jnp.expm1(log_decay) / jnp.expm1(step * log_decay), 1)
    return jnp.where(is_valid, share, jnp.nan)  # a traced decay could not be checked before


def _inexact(flat: Flat, wrt: Filter) -> State:
    return flat.by_path(i for i in matching(wrt, flat) if is_inexact(flat.arrays[i]))


def _at_least_float32(array: Any) -> Any:
    return array.dtype if is_inexact(array) and array.dtype.itemsize >= 4 else jnp.float32
