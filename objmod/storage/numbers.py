"""The plain numbers and flags of an object: which a checkpoint keeps, and putting them back.

A *place* is a path that leads to no array or module. A list of numbers is stored at one place,
whole, since its length may change. A *record* is an object with attributes that is no pytree.
"""

import argparse
import contextlib
import copy
import dataclasses
import enum
import inspect
import numbers
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from objmod.core.base.errors import CheckpointError
from objmod.core.base.node import MARKS, Node, open_fields
from objmod.core.base.origins import is_installed
from objmod.core.graphs.graph import Flat
from objmod.core.scopes.scope import fields_of, write_all
from objmod.core.scopes.settings import assigned_numbers, is_number, note_assignment
from objmod.core.trees.messages import describe, listing
from objmod.core.trees.tree import (
    copy_containers,
    is_array,
    join,
    keyed_children,
    map_children,
    open_container,
)
from objmod.sharding.placement import is_key
from objmod.storage import generators
from objmod.storage.plain import SEQUENCES, is_plain, is_text
from objmod.training.following import Follower, start_from_file
from objmod.training.optimizer import Optimizer

# The modules that this process has saved or loaded, by id. To load one again is to go back.
_checkpointed: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


class Numbers(NamedTuple):
    """Plain values by path."""

    state: dict[str, Any]  # all outside modules, and what was assigned to a module's fields
    settings: dict[str, Any]  # what constructors left


class Place(NamedTuple):
    value: Any
    module: Any  # that holds it, or `None`
    field: str
    is_writable: bool
    is_assigned: bool


def note_checkpointed(flat: Flat) -> None:
    _checkpointed.update({id(module): module for module in flat.modules})


def numbers_of(obj: Any, flat: Flat) -> Numbers:
    """What to save. Raises if a record holds something that would be left out."""
    found, problems = Numbers({}, {}), []
    modules = {*map(id, flat.modules)}
    for path, place in _walk(obj, flat, into_lists=False):
        value = place.value
        if path in flat.layout.index_of or id(value) in modules:
            continue
        if isinstance(value, np.ndarray | jax.Array) and value.shape == () and not is_key(value):
            value = value.item()
        if isinstance(place.module, Follower) and place.field == "_moves" and value:
            found.state[path] = value  # or else its moments would go to other arrays
        elif _is_whole(value):
            if not is_text(value):  # a copy, since another thread may go on adding to a list
                (found.state if place.is_assigned else found.settings)[path] = copy.copy(value)
        elif place.module is None and (is_array(value) or isinstance(value, Node | numbers.Number)):
            problems.append(f"{path}: {describe(value)}")
    if problems:
        advice = (
            "Hold arrays and modules in modules, lists and dicts, and numbers as int or float. "
            "Nothing was written."
        )
        raise CheckpointError(listing("om.save would leave out:", problems, advice))
    return found


def places_of(obj: Any, flat: Flat) -> dict[str, Place]:
    return {path: x for path, x in _walk(obj, flat, into_lists=True) if is_plain(x.value)}


def by_first_path(path: str, flat: Flat) -> str:
    """A shared module may have been saved under another of its paths."""
    first, every = flat.layout.module_paths, flat.layout.all_module_paths
    owners = [(x, node) for node in every for x in every[node] if path.startswith(f"{x}.")]
    prefix, node = max(owners, key=lambda pair: len(pair[0]), default=("", None))
    return path if node is None else join(first[node], path[len(prefix) + 1 :])


def planned(
    given: Numbers, places: Mapping[str, Place]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The new value of each place that changes, the paths that have no place, and problems."""
    values = {
        path: value
        for path, value in given.settings.items()
        if (place := places.get(path)) and place.is_assigned and id(place.module) in _checkpointed
    }
    unplaced = []
    for path, value in given.state.items():
        if path in places:
            values[path] = value
        elif not _add_to_a_dict(path, value, places, values) and (value or is_number(value)):
            unplaced.append(path)
    problems = []
    for path, value in list(values.items()):
        if isinstance(old := places[path].value, enum.Enum):
            with contextlib.suppress(ValueError):  # a member that is gone stays a number
                values[path] = type(old)(value)
        if not places[path].is_writable and old != value:
            problems.append(f"{path}: a tuple's item cannot be replaced; hold it in a list or dict")
            del values[path]
    return values, unplaced, problems


def _add_to_a_dict(path: str, value: Any, places: Mapping[str, Place], values: Any) -> bool:
    """A dict of numbers may have gained keys while the run went on."""
    parts = path.split(".", 64)
    prefixes = ((".".join(parts[:count]), parts[count:]) for count in reversed(range(len(parts))))
    prefix, keys = next((pair for pair in prefixes if pair[0] in places), ("", []))
    if not keys or not isinstance(old := places[prefix].value, dict):
        return False
    inner = values.setdefault(prefix, copy.copy(old))
    for key in keys[:-1]:
        inner = inner.setdefault(key, {}) if isinstance(inner, dict) else None
    if isinstance(inner, dict):
        inner[keys[-1]] = value
    return isinstance(inner, dict)


def restore(obj: Any, flat: Flat, places: Mapping[str, Place], values: Mapping[str, Any]) -> None:
    owners = [places[path] for path in values]
    fields = {(id(x.module), x.field) for x in owners if x.module is not None}
    writes = [
        (module, name, _restored(copy_containers(value), join(prefix, name), values))
        for prefix, module in _modules(flat)
        for name, value in fields_of(module).items()
        if (id(module), name) in fields
    ]
    write_all(writes)
    for module, name, value in writes:
        if is_number(value):
            note_assignment(module, name)
    if any(x.module is None for x in owners):
        _restored(obj, "", values)


def restart_followers(flat: Flat, loaded: Collection[int], values: Mapping[str, Any]) -> None:
    for prefix, module in _modules(flat):
        if isinstance(module, Follower) and flat.layout.find(join(prefix, "step")) in loaded:
            start_from_file(module, values.get(join(prefix, "_moves")))


def _modules(flat: Flat) -> Iterator[tuple[str, Any]]:
    return ((path, flat.modules[node]) for node, path in flat.layout.module_paths.items())


def _is_kept(module: Node, name: str) -> bool:
    """Neither a mode nor the structure of an optimizer's groups comes from a file."""
    is_structure = name == MARKS or (isinstance(module, Optimizer) and name == "_groups")
    return name != "training" and not is_structure


def _walk(obj: Any, flat: Flat, into_lists: bool) -> Iterator[tuple[str, Place]]:
    for path, value, is_writable in _below(obj, "", into_lists):
        yield path, Place(value, None, "", is_writable, True)
    for prefix, module in _modules(flat):
        assigned = {
            path.rsplit(".", count)[0]
            for path in assigned_numbers(module)
            for count in range(path.count(".") + 1)
        }
        for name, tree in open_fields(module, fields_of(module)).items():
            if _is_kept(module, name):
                for path, value, _ in _below(tree, name, into_lists):
                    yield join(prefix, path), Place(value, module, name, True, path in assigned)


def _below(
    tree: Any, path: str, into_lists: bool, is_held: bool = False, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Each value short of the modules' fields, and whether it can be changed in place."""
    yield path, tree, is_held or isinstance(tree, list | dict | set | deque)
    if id(tree) not in above and (into_lists or not _is_whole(tree)):
        is_held = is_held or _is_mutable(tree)
        for key, child in _children(tree, with_defaults=into_lists):
            yield from _below(child, join(path, key), into_lists, is_held, (*above, id(tree)))


def _is_whole(value: Any) -> bool:
    """Whether `value` is stored at one place. A dict is, if paths could not give its keys back."""
    if isinstance(value, dict) and all(type(x) is str and x and "." not in x for x in value):
        return False
    return is_plain(value)


def _is_record(value: Any) -> bool:
    if isinstance(value, Node | type | enum.Enum | ModuleType | numbers.Number) or is_array(value):
        return False
    is_bag = dataclasses.is_dataclass(value) or isinstance(
        value, SimpleNamespace | argparse.Namespace
    )
    is_users = not is_installed(type(value).__module__)  # and may be callable, as early stopping is
    return (is_users or (is_bag and not callable(value))) and open_container(value) is None


def _is_mutable(tree: Any) -> bool:
    if params := getattr(type(tree), "__dataclass_params__", None):
        return not params.frozen
    is_container = isinstance(tree, list | dict | deque)
    return is_container or generators.is_generator(tree) or _is_record(tree)


def _children(tree: Any, with_defaults: bool) -> list[tuple[Any, Any]]:
    """`with_defaults` adds a class's own values, over which the saved object may have assigned."""
    if isinstance(tree, eqx.Module) or (callable(tree) and not _is_record(tree)):
        return []  # its numbers are all settings
    if generators.is_generator(tree):
        return list(generators.state_of(tree).items())
    if opened := open_container(tree):
        children = list(keyed_children(*opened))
        return children + _static_fields(tree, {key for key, _ in children})
    if isinstance(tree, dict | list | deque):
        return list(tree.items() if isinstance(tree, dict) else enumerate(tree))
    if not _is_record(tree):
        return []
    if dataclasses.is_dataclass(tree):
        return [(x.name, getattr(tree, x.name, None)) for x in dataclasses.fields(tree)]
    inherited = {
        name: getattr(tree, name) if isinstance(value, MemberDescriptorType) else value
        for cls in reversed(inspect.getmro(type(tree)))
        for name, value in vars(cls).items()
        if not name.startswith("__")
        if (isinstance(value, MemberDescriptorType) and hasattr(tree, name))
        or (with_defaults and (value is None or is_number(value)))
    }
    return list((inherited | getattr(tree, "__dict__", {})).items())


def _static_fields(tree: Any, keys: set[Any]) -> list[tuple[Any, Any]]:
    """The plain fields of a registered dataclass that are not among its children."""
    names = [x.name for x in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else []
    others = [name for name in names if name not in keys] if keys.issubset(names) else []
    return [(name, value) for name in others if is_plain(value := getattr(tree, name, None))]


def _restored(tree: Any, path: str, values: Mapping[str, Any], above: tuple[int, ...] = ()) -> Any:
    """`tree` with `values`: itself if it can be edited in place, and otherwise a copy."""
    if path in values and is_plain(tree):
        tree = _refilled(tree, values[path])
    if generators.is_generator(tree):
        generators.set_state(tree, _restored(generators.state_of(tree), path, values))
        return tree
    if id(tree) in above or isinstance(tree, set | frozenset):
        return tree
    changed = {
        key: new
        for key, child in _children(tree, with_defaults=True)
        if (new := _restored(child, join(path, key), values, (*above, id(tree)))) is not child
    }
    if not changed:
        return tree
    if isinstance(tree, dict):
        keys = {str(key): key for key in tree}  # JAX names an `OrderedDict`'s keys as text
        tree.update({key if key in tree else keys[key]: new for key, new in changed.items()})
    elif isinstance(tree, list | deque):
        for key, new in changed.items():
            tree[key] = new
    elif _is_record(tree) or _has_attributes(tree, changed):
        tree = tree if _is_mutable(tree) else copy.copy(tree)
        for key, new in changed.items():
            object.__setattr__(tree, key, new)
    else:
        return map_children(lambda key, child: changed.get(key, child), tree)
    return tree


def _has_attributes(tree: Any, keys: Collection[Any]) -> bool:
    is_editable = _is_mutable(tree) or dataclasses.is_dataclass(tree)
    return is_editable and all(type(key) is str and hasattr(tree, key) for key in keys)


def _refilled(old: Any, new: Any) -> Any:
    """`new` in the collection `old`, which keeps its type, a deque's limit, and its other users."""
    if isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        old.update(new)
    elif isinstance(old, list | deque | set) and type(new) in SEQUENCES:
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(new)
    else:
        return new
    return old
