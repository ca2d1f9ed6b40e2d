"""An optax transformation and its state, as a module."""

import warnings
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, Shaped

from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.fields import field
from objmod.core.filters import Filter, select
from objmod.core.graph import flatten_unchecked, survey
from objmod.core.kinds import OptState, Param, is_inexact
from objmod.core.layout import Layout
from objmod.core.messages import abridge, describe, listing, nothing_matched
from objmod.core.module import Module
from objmod.core.scope import writable_fields
from objmod.core.state import State


class Optimizer(Module):
    """Trains a model with any optax transformation. It does not hold the model.

    Args:
        model: A module, or a pytree of modules.
        tx: An optax transformation. It, its masks and its labels see `om.state(model, wrt)`.
        wrt: Which arrays to train.

    Attributes:
        step: The number of updates so far.
        state: optax's state as a flat dict by path, such as `"0.mu.layers.0.weight"`.
    """

    step: Int[Array, ""] = field(kind=OptState)
    state: dict[str, Shaped[Array, "..."]] = field(kind=OptState)
    wrt: Any
    _update: Callable[..., Any] = field(repr=False)
    _paths: tuple[str, ...] = field(repr=False)
    _structure: Any = field(repr=False)

    def __init__(self, model: Any, tx: Any, wrt: Filter = Param):
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise BadTypeError(
                f"om.Optimizer takes an optax transformation second, not {describe(tx)}.\n"
                "Write om.Optimizer(model, optax.adam(1e-3))."
            )
        flat = survey(model)
        params = flat.by_path(select(wrt, flat))
        if not params:
            raise nothing_matched("om.Optimizer's wrt", wrt, flat.layout.ordered_paths)
        _warn_of_false_ties(params)
        self.step = jnp.zeros((), jnp.int32)
        self.wrt = wrt
        self._update = tx.update if isinstance(tx.update, FunctionType) else _hidden(tx)
        self._paths = tuple(params)
        self.state, self._structure = _flatten_state(tx.init(params))

    def update(self, model: Any, grads: Any, **extra: Any) -> None:
        """Take one step, writing to `model` in place.

        Args:
            model: The model that this optimizer was made for, or one of the same structure.
                Arrays frozen since then are left unchanged.
            grads: A gradient module, or a dict like `om.state(model, wrt)`.
            **extra: Passed to the transformation's `update`. Gradient modules become dicts.
        """
        flat = survey(model)
        layout = flat.layout
        trained = {layout.paths[index]: index for index in select(self.wrt, flat)}
        known = set(self._paths)
        new = [path for path in trained if path not in known]
        gone = [path for path in self._paths if path not in layout.index_of]
        if new or gone:
            raise BadValueError(
                f"The model has changed since this optimizer was made. New: {abridge(new)}. "
                f"Gone: {abridge(gone)}.\nMake a new om.Optimizer(model, tx)."
            )
        params = {path: flat.arrays[layout.index_of[path]] for path in self._paths}
        active = {path: index for path, index in trained.items() if index not in layout.frozen}
        if loose := [path for path, index in active.items() if flat.slots[index].is_loose]:
            raise BadValueError(
                f"{abridge(loose)} is not inside a module, so it cannot be updated in place.\n"
                "Hold it in an om.Shared."
            )

        def as_state(gradient: Any) -> State:
            return _gradients(gradient, params, active, layout)

        extra = {k: as_state(v) if flatten_unchecked(v).modules else v for k, v in extra.items()}
        before = self._structure.unflatten(
            [self.state[path] for path in _paths_of(self._structure)]
        )
        updates, after = self._update(as_state(grads), before, params, **extra)
        stepped: Any = optax.apply_updates(params, updates)
        state, structure = _flatten_state(after)
        old, new = params | self.state, stepped | state
        if changed := [path for path in old if path in new and old[path].shape != new[path].shape]:
            raise BadValueError(
                f"A shape has changed since this optimizer was made: {abridge(changed)}.\n"
                "Make a new om.Optimizer(model, tx)."
            )
        if idle := known - active.keys():
            state |= {
                path: self.state[path] for path in _paths_for(after, idle) if path in self.state
            }
        writable_fields(self, "step")  # if this raises, the model must not have moved
        flat.write({index: _placed_like(stepped[p], params[p]) for p, index in active.items()})
        self.step, self.state, self._structure = self.step + 1, state, structure


def _placed_like(new: Any, old: Any) -> Any:
    """On explicit mesh axes, an update would hand the state's sharding on to the parameter."""
    sharding = jax.typeof(old).sharding
    return new if jax.typeof(new).sharding == sharding else jax.sharding.reshard(new, sharding)


def _hidden(tx: Any) -> Callable[..., Any]:
    """`tx.update` as a function, since a field refuses the methods of plain objects."""
    return lambda *args, **kwargs: tx.update(*args, **kwargs)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _flatten_state(opt_state: Any) -> tuple[State, Any]:
    """Flat, so that warm calls are fast and checkpoints and sharding rules see plain paths."""
    pairs, structure = jax.tree.flatten_with_path(opt_state)
    return {_name(path): jnp.asarray(leaf) for path, leaf in pairs}, structure


def _paths_of(structure: Any) -> list[str]:
    pairs = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [_name(path) for path, _ in pairs]


def _paths_for(opt_state: Any, params: set[str]) -> list[str]:
    """The entries of the flat state that belong to the given parameters."""
    paths = [path for path, _ in jax.tree.leaves_with_path(opt_state)]
    return [_name(path) for path in paths if any(getattr(k, "key", None) in params for k in path)]


def _gradients(grads: Any, params: State, active: Mapping[str, int], layout: Layout) -> State:
    flat = flatten_unchecked(grads)
    found = flat.by_path(range(len(flat.arrays)))
    problems = [f"{path}: not in the model" for path in found if layout.find(path) is None]
    for path in active:
        if path not in found and is_inexact(params[path]):
            problems.append(f"{path}: no gradient")
        elif path in found and found[path].shape != params[path].shape:
            problems.append(f"{path}: {describe(found[path])} for {describe(params[path])}")
    if problems:
        advice = "Take the gradient of this model, with the optimizer's `wrt`. Nothing was changed."
        raise BadValueError(listing("The gradients do not fit:", problems, advice))
    return {
        path: found[path] if path in active and path in found else jnp.zeros_like(param)
        for path, param in params.items()
    }


def _warn_of_false_ties(params: State) -> None:
    first_paths: dict[int, str] = {}
    for path, array in params.items():
        if first_paths.setdefault(id(array), path) != path:
            warnings.warn(
                f"{first_paths[id(array)]} and {path} hold the same array, which does not tie "
                "them: they will be trained apart.\nTo tie them, hold one om.Shared(array) in "
                "both places; to keep them apart, give one a copy.",
                stacklevel=5,
            )
