"""Edits to the settings that `optax.inject_hyperparams` keeps in an optimizer's state.

Users edit them in plain dicts, which tell nobody. So the optimizer *settles* its state whenever it
is next read: each entry that is not an array becomes one. A warm jitted call reads the dict
directly, but JAX does not take such an entry for the array that it expects, so the call goes the
slow way and is settled too.
"""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from objmod.core.scopes.slots import storable
from objmod.core.trees.tree import array_types, is_array
from objmod.training.optax_states import name_of, nodes_of


@dataclasses.dataclass(frozen=True)
class Lent:
    """Stands for a setting whose dict `optax_state` has just handed to the user."""

    settings: dict[str, Any]
    name: str


def is_setting(path: str) -> bool:
    return path.split(".")[-2:-1] == ["hyperparams"]


def settings_in(opt_state: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict of settings, after its path."""
    for keys, node in nodes_of(opt_state, optax.InjectStatefulHyperparamsState):
        path = prefix + "".join(f"{name_of((key,))}." for key in keys)
        yield f"{path}hyperparams", node.hyperparams
        yield from settings_in(node.inner_state, f"{path}inner_state.")


def settle(state: dict[str, Any], step: Any) -> None:
    """Turn what a user put in `state` into arrays, in place."""
    if array_types.issuperset(map(type, state.values())):
        return
    for path, value in state.items():
        if isinstance(value, Lent):
            value = state[path] = value.settings[value.name]
        if isinstance(value, numbers.Number | np.ndarray):
            with jax.ensure_compile_time_eval():  # or a trace that reads it would leave a tracer
                state[path] = storable(_as_array(value, path, state, step))


def _as_array(value: Any, path: str, state: dict[str, Any], step: Any) -> Any:
    if not is_setting(path) or isinstance(value, np.ndarray):
        return jnp.array(value)
    # The array that was replaced is gone, but optax gives all floating settings one dtype.
    others = [x.dtype for p, x in state.items() if is_setting(p) and is_array(x)]
    dtype = next((x for x in others if jnp.issubdtype(x, jnp.floating)), float)
    return jnp.full(getattr(step, "shape", ()), value, dtype)
