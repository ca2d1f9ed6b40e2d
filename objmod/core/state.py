"""Taking arrays out of objects, and putting them back."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from objmod.core import lost_updates
from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.fields import number_as_array
from objmod.core.filters import Filter, abridge, first_matches, select
from objmod.core.graph import Flat, GraphDef, describe, storable, unflatten, write_slots
from objmod.core.paths import Layout, layout_of, survey
from objmod.core.tree import array_types, is_array

T = TypeVar("T")
State: TypeAlias = dict[str, Shaped[Array, "..."]]


def _take(obj: Any) -> tuple[Flat, Layout]:
    flat, layout = survey(obj)
    lost_updates.note_handed_on(flat.modules)
    return flat, layout


def _state_of(indices: Sequence[int], flat: Flat, layout: Layout) -> State:
    return {layout.paths[index]: flat.arrays[index] for index in indices}


def split(obj: Any, *filters: Filter) -> tuple[GraphDef, *tuple[State, ...]]:
    """Separate `obj` into its structure and one state for each filter.

    Each array goes to the first filter that matches it; one that none matches raises. With no
    filter there is one state, which holds everything.
    """
    flat, layout = _take(obj)
    if not filters:
        return flat.graph, _state_of(layout.order, flat, layout)
    chosen = first_matches(filters, layout, flat.arrays)
    states: list[State] = [{} for _ in filters]
    for index in layout.order:
        states[chosen[index]][layout.paths[index]] = flat.arrays[index]
    return flat.graph, *states


def state(obj: Any, filter: Filter = ...) -> State:
    """The arrays of `obj` that match `filter`, by dotted path."""
    flat, layout = _take(obj)
    return _state_of(select(filter, layout, flat.arrays), flat, layout)


def _match(layout: Layout, states: Sequence[Any]) -> tuple[dict[int, Any], list[str]]:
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


def _as_array(value: Any, current: Any = None, path: str = "") -> Any:
    is_number = isinstance(value, int | float | complex)
    return number_as_array(value, current, path) if is_number else storable(value)


def merge(graph: GraphDef, *states: Mapping[str, Any]) -> Any:
    """A new object from what `split` gave. No `__init__` runs."""
    if not isinstance(graph, GraphDef):
        raise BadTypeError(
            f"om.merge takes a GraphDef first, not a {type(graph).__name__}.\n"
            "Write `graph, state = om.split(obj)`, then `om.merge(graph, state)`."
        )
    layout = layout_of(graph)
    found, problems = _match(layout, states)
    if len(found) < len(layout.paths):
        missing = [layout.paths[index] for index in layout.order if index not in found]
        problems.append(f"{abridge(missing, 50)}: missing; pass every state that om.split gave")
    arrays: list[Any] = [*map(found.get, range(len(layout.paths)))]
    any_weak = any(getattr(array, "weak_type", False) for array in arrays)
    if any_weak or not array_types.issuperset(map(type, arrays)):
        arrays = [*map(_as_array, arrays)]
        wrong = [index for index in found if not is_array(arrays[index])]
        problems += [f"{layout.paths[i]}: {describe(arrays[i])} is not an array" for i in wrong]
    if problems:
        raise BadValueError("\n  ".join(["The states do not fit the graph:", *problems]))
    return unflatten(graph, arrays)


def update(obj: Any, *states: Mapping[str, Any]) -> None:
    """Write the arrays of `states` into `obj`, in place.

    An unknown path or a wrong shape raises, listing all of them, and nothing is changed.
    """
    flat, layout = survey(obj)
    found, problems = _match(layout, states)
    slots = flat.slots()
    for index, value in found.items():
        old, path = flat.arrays[index], layout.paths[index]
        new = found[index] = _as_array(value, old, path)
        if slots[index] is None:
            problems.append(f"{path}: not inside a module, so it cannot be written in place")
        elif not is_array(new) or new.shape != old.shape:
            problems.append(f"{path}: has shape {old.shape}, but was given {describe(new)}")
    if problems:
        advice = "Use the paths and shapes of om.state(obj). Nothing was changed."
        raise BadValueError("\n  ".join(["om.update cannot write:", *problems]) + f"\n{advice}")
    write_slots([slot for index in found if (slot := slots[index])], found.values())


def copy_array(array: Any) -> Any:
    # A copy of the buffer too, so that donating the original leaves the clone whole.
    return array if isinstance(array, jax.ShapeDtypeStruct) else jnp.copy(array)


def clone(obj: T) -> T:
    """An independent copy of `obj`, with the same sharing inside it."""
    flat, _ = _take(obj)
    return unflatten(flat.graph, map(copy_array, flat.arrays))
