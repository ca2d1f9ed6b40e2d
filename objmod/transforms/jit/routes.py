"""What a trace depends on outside its arguments, as one list of guards.

A `Guard` reads one link again, from the value of an earlier guard, and compares what it finds. The
slow path runs the list (`hold`), and a plan is written from it, so the two cannot disagree. Guards
start from roots that each call supplies, and so keep no module alive.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from objmod.core.base.node import Node
from objmod.core.base.origins import is_library
from objmod.core.closures.callables import layers_of, part_names
from objmod.core.closures.fingerprints import (
    ATOMS,
    Identity,
    is_users_function,
    mutable_parts,
    parts_within,
    surface,
)
from objmod.core.closures.names import names_in
from objmod.core.closures.walk import (
    CONTAINERS,
    UNBOUND,
    Reach,
    Walk,
    is_function,
    items_of,
    read_cell,
    read_global,
    read_item,
    read_keys,
    read_slot,
)
from objmod.core.graphs.outlines import Outline
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array
from objmod.transforms.jit.unseen import unseen_state

Measure = Callable[[Any], Hashable]
_SWITCHES = bool, np.bool_, str, Enum
_ANY_CHOOSER = *_SWITCHES, int, float, np.number


class Guard(NamedTuple):
    holder: int | None  # an earlier guard, or `None` if `key` is the number of a root
    read: Callable[[Any, Any], Any]
    key: Any
    measure: Measure
    expected: Hashable
    same_as: int | None = None  # an earlier guard that must find the very same object
    path: str = ""  # for messages
    description: str = ""


def hold(guards: Sequence[Guard], roots: Sequence[Any]) -> bool:
    found: list[Any] = []
    for holder, read, key, measure, expected, same_as, _, _ in guards:
        found.append(value := read(roots if holder is None else found[holder], key))
        if measure(value) != expected or (same_as is not None and value is not found[same_as]):
            return False
    return True


def outline_of(*guards: Sequence[Guard]) -> Outline:
    named = [guard for part in guards for guard in part if guard.path]
    return {x.path: (x.expected, x.description) for x in named}


def exact(value: Any) -> Hashable:
    """Equal for the same object or an equal constant. A container's items have their own guards."""
    cls = type(value)
    if cls in ATOMS or issubclass(cls, (float, complex, np.number, *CONTAINERS)):
        return surface(value)
    return Identity(value)


def _as_it_is(keys: Any) -> Hashable:
    return keys


def _kind(value: Any) -> Hashable:
    """Enough to know that its links can be read."""
    return value.__code__ if is_function(value) else type(value)


def _is_vacant(value: Any) -> bool:
    return value is None or value is UNBOUND or (issubclass(type(value), CONTAINERS) and not value)


def mutable_identities(value: Any) -> Hashable:
    return tuple(map(Identity, mutable_parts(value)))


def _guards(walk: Walk, measures: dict[int, Measure]) -> list[Guard]:
    """A guard for each link in `measures`, and for each link on the way to one."""
    numbers: dict[int | None, int] = {}
    guards = []
    for index in sorted(walk.routes_to(measures)):
        holder, read, key, value = walk.links[index]
        measure = _as_it_is if read is read_keys else measures.get(index, _kind)
        same_as = numbers.get(walk.first.get(id(value))) if index in measures else None
        numbers[index] = len(guards)
        guard = Guard(numbers.get(holder), read, key, measure, measure(value), same_as)
        if measure is exact or read is read_keys:
            shown = walk.links[holder or 0].value if read is read_keys else value
            is_plain = type(shown) in ATOMS or type(shown) in (float, list, dict) or is_array(shown)
            words = describe(shown) if is_plain else type(shown).__name__
            guard = guard._replace(path=f"the variable {walk.path(index)}", description=words)
        guards.append(guard)
    return guards


def own_functions(fn: Any) -> list[FunctionType]:
    """The functions that `fn` is, behind partials, methods, decorators and transforms."""
    found: list[Any] = []
    for layer in layers_of(fn):
        found.append(layer)
        if isinstance(layer, Node):
            found += own_functions(getattr(type(layer), "__call__", None))  # noqa: B004
        elif "hook" in part_names(layer):
            found += own_functions(layer.hook)
    return [
        x
        for x in found
        if type(x) is FunctionType and not is_library(x.__globals__.get("__name__"))
    ]


class Variables:
    """The variables that a function itself names, with what their containers hold."""

    def __init__(self, functions: list[FunctionType]):
        self.walk = Walk(functions, Reach.OWN)
        self._edited = {name for f in functions for name in names_in(f.__code__).edited}
        self._variables: list[int] = []  # for each link, the link of its variable
        for index, (holder, *_) in enumerate(self.walk.links):
            is_variable = holder is None or holder < len(functions)
            self._variables.append(index if is_variable else self._variables[holder or 0])

    def written(self, by_callbacks: Walk) -> set[tuple[str, bool]]:
        """The variables changed since this was made, or that a callback may use as its log.

        Each name comes with whether it was rebound, rather than edited.
        """
        links, found = self.walk.links, {(name, False) for name in self._edited}
        for index, (holder, read, key, value) in enumerate(links):
            if holder is not None:
                name, now = links[self._variables[index]].key, read(links[holder].value, key)
                if now != value if read is read_keys else now is not value:
                    found.add((name, self._variables[index] == index))
                is_log = type(value) is not tuple and (type(value) is not dict or not value)
                if is_log and type(value) in CONTAINERS and id(value) in by_callbacks.first:
                    found.add((name, False))
        return found

    def guards(self, written: set[tuple[str, bool]]) -> list[Guard]:
        """What the function writes, such as a count of traces, would make each trace stale."""
        measures: dict[int, Measure] = {}
        for index, link in enumerate(self.walk.links):
            name = self.walk.links[self._variables[index]].key
            if link.holder is None or (name, True) in written:
                continue
            if (name, False) not in written:
                measures[index] = exact
            elif self._variables[index] == index:
                measures[index] = Identity
        return _guards(self.walk, measures)


class Routes:
    """The routes from `roots` to modules, for a trace that had the `used` ones, by id.

    Functions among the roots from `first_static` on may give way to others that are built alike.
    Data sets are searched only if they seem to hold modules, or one of `sought` is not found.
    Other people's packages are searched far only if the user's code names no route to one.
    """

    def __init__(self, roots: list[Any], first_static: int, used: set[int], sought: set[int]):
        self._named = Walk(roots, Reach.READ)
        is_computed = bool(sought - self._named.modules.keys())  # as by `getattr(self, name)`
        reach = Reach.INSTALLED if is_computed else Reach.ANY
        self._any = Walk(roots, reach)
        data = self._any.data
        if data and (sought - self._any.modules.keys() or _may_hold_modules(data)):
            self._any = Walk(roots, reach, with_data=True)
        self.reachable = self._any.modules
        self._unnamed = used - self._named.modules.keys()
        self._first_static = first_static
        self._choosers = _ANY_CHOOSER if is_computed else _choosers(self._named, used)

    def guards(self, vacancies: set[str], kept: Walk) -> list[list[Guard]]:
        """Guards on each route that the code names, and on others to modules that it used.

        A module may yet be put where there is nothing. `vacancies` collects those paths from all
        of a function's traces, so that no two of them can match one call.
        """
        walk = self._named
        named = _on_routes(walk, walk.modules, self._first_static)
        for index, (holder, read, key, value) in enumerate(walk.links):
            is_cell = read is read_cell and is_users_function(walk.links[holder or 0].value)
            is_global = read is read_global and value is not UNBOUND  # or it is a builtin
            is_log = type(value) in (list, dict) and id(value) in kept.first  # as a callback's
            if not is_log and (is_cell or is_global or read is read_slot or key in walk.names):
                vacancies |= {walk.path(index)} if _is_vacant(value) else set()
                if issubclass(type(value), self._choosers):
                    named[index] = exact
                elif walk.path(index) in vacancies:
                    named.setdefault(index, _is_vacant)
        unnamed = _on_routes(self._any, self._unnamed, self._first_static)
        return [_guards(walk, named), _guards(self._any, unnamed)]

    def settings(self) -> list[Guard]:
        return on_all(self._named)

    @property
    def has_unseen_state(self) -> bool:
        return unseen_state(self._named) is not None


def _choosers(walk: Walk, used: set[int]) -> tuple[type, ...]:
    """The classes of the values that may choose a module, as `task` does in `heads[self.task]`.

    Most numbers are counters, and each new value would be compiled anew. So they count only if
    the trace passed over a module, or several stand in one list.
    """
    modules = walk.modules
    lists = [x.holder for x in walk.links if id(x.value) in modules and type(x.key) is int]
    lists = [holder for holder in lists if holder is not None]
    if modules.keys() - used or len(set(lists)) < len(lists):
        return _ANY_CHOOSER
    return _SWITCHES if len(modules) > 1 else ()


def on_all(walk: Walk) -> list[Guard]:
    """Guards on every link. For one function, they check what its fingerprint covers."""
    return _guards(walk, dict.fromkeys(range(len(walk.links)), surface))


def _on_routes(walk: Walk, modules: Iterable[int], first_static: int) -> dict[int, Measure]:
    wanted, links = set(modules), walk.links
    found = walk.routes_to(i for i, link in enumerate(links) if id(link.value) in wanted)
    layered = {i for i in found if links[i].key == "maps"}  # a ChainMap's first maps hide the rest
    found |= {i for i, link in enumerate(links) if link.holder in layered}
    found |= {i for i, link in enumerate(links) if link.read is read_keys and link.holder in found}
    measures: dict[int, Measure] = {}
    for index in sorted(found):
        holder, _, key, value = links[index]
        if holder is None:  # the cache's key has compared the root itself
            measures[index] = surface if key >= first_static and callable(value) else _kind
        else:
            is_rebuilt = measures[holder] is surface or isinstance(value, MethodType)
            measures[index] = surface if is_rebuilt else exact
    return measures


def _may_hold_modules(data: list[Any]) -> bool:
    """Going by one item of each class, which takes no Python for each item."""
    by_class = [dict(zip(map(type, items_of(x)), items_of(x), strict=True)) for x in data]
    samples = [item for found in by_class for item in found.values()]
    return bool(Walk(samples, Reach.NAMED).modules)


def unshared(roots: Sequence[Any], first_static: int) -> list[Guard]:
    """Guards that keep a trace from functions that only look alike, as JAX would."""
    guards = []
    for index, root in enumerate(roots[first_static:], first_static):
        functions = [*filter(is_users_function, parts_within(root))]
        if functions and (name := unseen_state(Walk(functions, Reach.READ))):
            words = f"a function that names {name}", repr(root)
            guards.append(Guard(None, read_item, index, Identity, Identity(root), None, *words))
    return guards


def ties(roots: Sequence[Any], kept: list[Any]) -> list[Guard]:
    """Guards on the static values whose mutable parts the trace keeps for later."""
    held = {id(part) for value in kept for part in mutable_parts(value)}
    return [
        Guard(None, read_item, index, mutable_identities, mutable_identities(root))
        for index, root in enumerate(roots if held else ())
        if held.intersection(map(id, mutable_parts(root)))
    ]
