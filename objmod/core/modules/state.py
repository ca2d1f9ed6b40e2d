"""Taking arrays out of objects, and putting them back."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.node import Node
from objmod.core.graphs.filters import Filter, first_matches, select, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, GraphDef, survey, unflatten
from objmod.core.graphs.layout import Layout
from objmod.core.modules.fields import number_as_array
from objmod.core.scopes import lost_updates
from objmod.core.scopes.slots import storable
from objmod.core.scopes.threads import undonated
from objmod.core.trees.messages import abridge, describe, listing
from objmod.core.trees.tree import array_types, is_array, leaves_of

T = TypeVar("T")
State: TypeAlias = dict[str, Shaped[Array, "..."]]


def survey_to_copy(obj: Any) -> Flat:
    flat = survey(obj)
    lost_updates.note_handed_on(flat.modules)
    return flat


# mypy can unpack only a tuple whose length it knows.
@overload
def split(obj: Any, filter: Filter = ..., /) -> tuple[GraphDef, State]: ...
@overload
def split(obj: Any, first: Filter, second: Filter, /) -> tuple[GraphDef, State, State]: ...
@overload
def split(obj: Any, *filters: Filter) -> tuple[Any, ...]: ...
def split(obj: Any, *filters: Filter) -> tuple[Any, ...]:
    """Separate `obj` into its structure and one state for each filter.

    Each array goes to the first filter that matches it; one that none matches raises. With no
    filter there is one state, which holds everything.

    Args:
        obj: A module, or a pytree of modules and arrays.
        *filters: Which arrays go to each state; see `om.state`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> graph, weights, rest = om.split(model, "weight", ...)
        >>> list(weights), list(rest)
        (['weight'], ['bias'])
    """
    flat = survey_to_copy(obj)
    order = flat.layout.order
    if not filters:
        return flat.graph, flat.by_path(order)
    chosen = first_matches(filters, flat)
    warn_of_unused_globs(filters, flat)
    groups = [[index for index in order if chosen[index] == n] for n in range(len(filters))]
    return flat.graph, *map(flat.by_path, groups)


def state(obj: Any, filter: Filter = ...) -> State:
    """The arrays of `obj` that match `filter`, by dotted path.

    Args:
        obj: A module, or a pytree of modules and arrays.
        filter: Which arrays to take. A filter is a kind (`om.Param`), a module class (every array
            in or below such a module), a glob over the path of an array or of anything that holds
            it (`"encoder"`, `"*.bias"`), a function `(path, array) -> bool`, `...` for everything,
            a tuple of filters for any of them, `om.All` or `om.Not`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.state(model, "bias")
        {'bias': Array([0., 0., 0.], dtype=float32)}
    """
    flat = survey_to_copy(obj)
    return flat.by_path(select(filter, flat))


def match_states(layout: Layout, states: Sequence[Any]) -> tuple[dict[int, Any], list[str]]:
    """The given arrays by index, and what is wrong with them."""
    found: dict[int, Any] = {}
    problems: list[str] = []
    index_of = layout.index_of
    for given in states:
        if not isinstance(given, Mapping):
            raise BadTypeError(
                f"A state is a dict from path to array, not a {type(given).__name__}.\n"
                "Get one with om.state(obj) or om.split(obj)."
            )
        for path, array in given.items():
            index = index_of[path] if path in index_of else layout.find(path)
            if index is None:
                problems.append(f"{path}: no array has this path")
            elif found.setdefault(index, array) is not array:
                problems.append(f"{path}: given twice, also as {layout.paths[index]}")
    return found, problems


def as_array(value: Any, current: Any = None, path: str = "") -> Any:
    is_number = isinstance(value, int | float | complex)
    return number_as_array(value, current, path) if is_number else storable(value)


def placed_like(new: Any, old: Any) -> Any:
    """`new` where `old` is, unless it was put on devices of its own."""
    if isinstance(new, jax.core.Tracer | jax.ShapeDtypeStruct) or getattr(new, "committed", False):
        return storable(new)
    if isinstance(old, jax.core.Tracer):  # only Explicit mesh axes are known while tracing
        sharding = jax.typeof(old).sharding
        return storable(jax.sharding.reshard(new, sharding) if any(sharding.spec) else new)
    if not getattr(old, "committed", getattr(old, "sharding", None)):
        return storable(new)
    # Copied, since a CPU device may share NumPy's memory, which its owner can still change.
    new = np.array(new) if isinstance(new, np.ndarray) else new
    return storable(jax.device_put(new, old.sharding))


def merge(graph: GraphDef, *states: Mapping[str, Any]) -> Any:
    """A new object from what `split` gave. No `__init__` runs.

    Args:
        graph: The structure that `om.split` gave.
        *states: Dicts from path to array, which together hold each array of `graph` once.

    Examples:
        >>> graph, _ = om.split(om.Shared(1.0))
        >>> print(om.merge(graph, {"value": jnp.array(5.0)}).value)
        5.0
    """
    if not isinstance(graph, GraphDef):
        raise BadTypeError(
            f"om.merge takes a GraphDef first, not a {type(graph).__name__}.\n"
            "Write `graph, state = om.split(obj)`, then `om.merge(graph, state)`."
        )
    layout = graph.layout
    found, problems = match_states(layout, states)
    if len(found) < len(layout.paths):
        missing = [layout.paths[index] for index in layout.order if index not in found]
        problems.append(f"{abridge(missing, 50)}: missing; pass every state that om.split gave")
    arrays: list[Any] = [*map(found.get, range(len(layout.paths)))]
    any_weak = any(getattr(array, "weak_type", False) for array in arrays)
    if any_weak or not array_types.issuperset(map(type, arrays)):
        arrays = [*map(as_array, arrays)]
        wrong = [index for index in found if not is_array(arrays[index])]
        problems += [f"{layout.paths[i]}: {describe(arrays[i])} is not an array" for i in wrong]
    if problems:
        raise BadValueError(listing("The states do not fit the graph:", problems))
    return unflatten(graph, arrays)


def is_state(given: Any) -> bool:
    """Whether `given` is a dict by path, and not modules that stand for one."""
    return isinstance(given, Mapping) and not _has_modules(given)


def _has_modules(tree: Any) -> bool:
    return any(issubclass(cls, Node) for cls in set(map(type, leaves_of(tree))))


def arrays_to_write(flat: Flat, sources: Sequence[Any], taker: str) -> dict[int, Any]:
    """The arrays that states or modules give for `flat`, by index. Raises unless they fit."""
    are_modules = [*map(_has_modules, sources)]
    states = [state(x) if is_whole else x for x, is_whole in zip(sources, are_modules, strict=True)]
    layout = flat.layout
    found, problems = match_states(layout, states)
    if any(are_modules) and (missing := [layout.paths[i] for i in layout.order if i not in found]):
        problems.append(f"{abridge(missing)}: missing; to write a part, pass om.state(module)")
    for index, value in found.items():
        old, path = flat.arrays[index], layout.paths[index]
        is_host_array = isinstance(value, np.ndarray)  # it goes straight to the devices of `old`
        new = found[index] = value if is_host_array else as_array(value, old, path)
        if flat.slots[index].is_loose:
            problems.append(
                f"{path}: not inside a module, so it cannot be written. {flat.how_to_hold(path)}"
            )
        elif not is_array(new) or new.shape != old.shape:
            problems.append(f"{path}: has shape {old.shape}, but was given {describe(new)}")
    if problems:
        advice = "Use the paths and shapes of om.state(obj). Nothing was changed."
        raise BadValueError(listing(f"{taker} cannot write:", problems, advice))
    return found


def update(obj: Any, *states: Any) -> None:
    """Write the arrays of `states` into `obj`, in place.

    An unknown path or a wrong shape raises, listing all of them, and nothing is changed. An array
    from NumPy, or one that was never put on a device, takes the sharding of the one it replaces.

    Args:
        obj: A module, or a pytree of modules and arrays.
        *states: Dicts from path to array. Arrays that they do not name stay as they are. A module,
            or a pytree of modules, stands for a copy of its state, and must have all the paths of
            `obj`, which keeps its own mode, settings and frozen parts.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.update(model, {"bias": jnp.ones(3)})
        >>> target = nn.Linear(2, 3, key=jax.random.key(1))
        >>> om.update(target, model)
        >>> print(target.bias)
        [1. 1. 1.]
    """
    flat = survey(obj)
    found = arrays_to_write(flat, states, "om.update")
    found = {index: placed_like(new, flat.arrays[index]) for index, new in found.items()}
    if any(map(_has_modules, states)):
        found = {index: copy_array(new) for index, new in found.items()}
    flat.write(found)


def copy_array(array: Any) -> Any:
    # A copy of the buffer too, so that donating the original leaves the clone whole.
    return array if isinstance(array, jax.ShapeDtypeStruct) else jnp.copy(array)


@undonated()
def clone(obj: T) -> T:
    """An independent copy of `obj`, with the same sharing inside it.

    Args:
        obj: A module, or a pytree of modules and arrays.

    Examples:
        >>> gain = om.Shared(2.0)
        >>> copy = om.clone(gain)
        >>> copy.value += 1
        >>> print(gain.value, copy.value)
        2.0 3.0
    """
    flat = survey_to_copy(obj)
    return flat.rebuild(map(copy_array, flat.arrays))
