"""Edits to the settings that `optax.inject_hyperparams` keeps in an optimizer's state.

Users edit them in plain dicts, which tell nobody. So the optimizer *settles* its state whenever it
is next read: each entry that is not an array becomes one. A warm jitted call reads the dict
directly, so it looks at the settings and settles them first.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from objmod.core.base.kinds import is_inexact
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.scopes.slots import storable
from objmod.core.trees.tree import array_types
from objmod.training.optax_states import name_of, nodes_of

_HOST_VALUES = float, np.ndarray, numbers.Number  # the last is slow to check


@dataclasses.dataclass(frozen=True)
class Lent:
    """Stands for a setting whose dict `optax_state` has just handed to the user."""

    settings: dict[str, Any]
    name: str


def is_setting(path: str) -> bool:
    return "hyperparams." in path and path.split(".")[-2:-1] == ["hyperparams"]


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
    for path in [path for path, value in state.items() if type(value) not in array_types]:
        if isinstance(value := state[path], Lent):
            value = state[path] = value.settings[value.name]
        if isinstance(value, _HOST_VALUES):
            if current_trace() is EAGER:
                state[path] = _as_array(value, path, state, step)
            else:
                with jax.ensure_compile_time_eval():  # or the state would be left with a tracer
                    state[path] = _as_array(value, path, state, step)


@functools.cache
def _filler(shape: tuple[int, ...], dtype: Any) -> Callable[[float], Any]:
    """A warm jitted call takes a quarter of the time of `jnp.full` or `jax.device_put`."""
    return jax.jit(lambda number: jnp.full(shape, number, dtype))


def _as_array(value: Any, path: str, state: dict[str, Any], step: Any) -> Any:
    if not is_setting(path) or isinstance(value, np.ndarray):
        return storable(jnp.array(value))
    # The array that was replaced is gone, but optax gives all floating settings one dtype.
    others = (x for p, x in state.items() if is_setting(p) and type(x) in array_types)
    dtype = next((x.dtype for x in others if is_inexact(x)), float)
    number = value if type(value) is float else np.asarray(value + 0.0).item()
    return _filler(getattr(step, "shape", ()), dtype)(number)
