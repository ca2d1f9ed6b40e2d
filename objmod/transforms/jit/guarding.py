"""Choosing the guards for the links that a walk watched."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted, is_trusted_name
from objmod.core.closures.callables import part_names
from objmod.core.closures.fingerprints import Comparison, Identity, how_to_compare, surface_by
from objmod.core.closures.links import Link
from objmod.core.closures.paths import Paths
from objmod.core.closures.values import is_constant
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array
from objmod.lifting.reads import Reads
from objmod.transforms.jit.guards import Guard

# These say no more than where to look next, so their values need no check.
_STEPS = *links.NAMESPACES, links.REFERENTS
# These always give the same for one class, function or Python module.
_UNCHANGING = links.CLASS_NAMESPACE, links.NAMESPACE, links.GLOBALS, links.PROXYS_PART, links.BASE


def _is_lasting(value: Any) -> bool:
    """Whether it may be held strongly, which is quicker, since it keeps nothing of the user's."""
    cls = type(value)
    if cls is ModuleType:
        return is_trusted_name(vars(value).get("__name__"))
    return cls is CodeType or _is_librarys_function(value)


def _is_librarys_function(value: Any) -> bool:
    """Whether it is one that a trusted library defines once, and does not make on demand."""
    is_plain = type(value) is FunctionType and not value.__closure__
    return is_plain and is_trusted(value) and "<" not in value.__code__.co_qualname


def _shown(value: Any) -> str:
    if value is links.UNBOUND:
        return "nothing"
    is_plain = is_constant(value) or type(value) in (list, tuple, dict) or is_array(value)
    return describe(value) if is_plain else type(value).__name__


def _compared(guard: Guard, comparison: Comparison, value: Any, is_held: bool = False) -> Guard:
    """`guard`, comparing with `value`. It refers to that weakly or not at all, unless `is_held`."""
    get = None
    if is_held or is_constant(value) or _is_lasting(value):
        get = itertools.repeat(value).__next__
    elif comparison in (Comparison.VALUE, Comparison.IDENTITY):
        get = weak if type(weak := Identity(value).get) is weakref.ref else None
    return guard._replace(comparison=comparison, expected=surface_by(comparison, value), get=get)


class Guarding:
    """The guards on what can be reached from a call's `roots`, and from the walk's fixed ones.

    `exact` has the ids of the objects that callbacks hold, for which no other will do.
    """

    def __init__(self, reads: Reads, roots: Sequence[Any], exact: Collection[int]):
        self.guards: list[Guard] = []
        self.modules: dict[int, Node] = {}  # those to which a guard leads
        self.unseen: str | None = None  # the path of some state that no guard covers
        self._reads, self._exact, self._paths = reads, exact, Paths(reads)
        self._numbers: dict[int, int] = {}  # of the guard that first finds each holder
        self._held: set[int] = set()  # the classes and their like that the guards hold anyway
        self._links: dict[int, list[Link]] = {}
        for link in [*reads.links.values()]:
            if link.is_watched:
                self._links.setdefault(id(link.holder), []).append(link)
        for number, root in enumerate(roots):
            self._add_root(number, root)
        for root in reads.fixed.values():
            if id(root) in self._links and id(root) not in self._numbers:
                self._held |= {id(root)} if isinstance(root, type) else set()
                self._add_with_links(Guard(root, is_fixed=True), root)
            elif id(root) in self._links:
                self.guards.append(Guard(root, is_fixed=True, same_as=self._numbers[id(root)]))

    def _add_root(self, number: int, root: Any) -> None:
        """The cache has compared the root already, but takes a function that is alike for it."""
        is_exact = callable(root) and not is_trusted(root) and self._is_exact(root)
        if id(root) in self._numbers:
            self.guards.append(Guard(number, same_as=self._numbers[id(root)]))
        elif id(root) in self._links or is_exact:
            index, unseen = len(self.guards), self._add_with_links(Guard(number), root)
            if is_exact or (unseen and callable(root)):
                path = f"a function that names {unseen}" if unseen else "a callback's function"
                shown = repr(root) if type(root) is FunctionType else ""
                guard = Guard(number, path=path, description=shown)
                self.guards[index] = _compared(guard, Comparison.IDENTITY, root)

    def _is_exact(self, value: Any) -> bool:
        cells = value.__closure__ or () if type(value) is FunctionType else ()
        return type(value) is not tuple and any(id(x) in self._exact for x in (value, *cells))

    def _add_with_links(self, first: Guard, root: Any) -> str | None:
        """Gives the path of the first state below `root` that no guard covers."""
        self._numbers[id(root)], unseen = len(self.guards), None
        self.guards.append(first)
        for holder in (pending := [root]):
            for link in self._links.get(id(holder), ()):
                value, guard = link.value, self._guard_for(link)
                if id(value) in self._links and id(value) not in self._numbers:
                    self._numbers[id(value)] = len(self.guards)
                    pending.append(value)
                if issubclass(type(value), Node):
                    self.modules[id(value)] = value
                if unseen is None and self._reads.is_unseen(link):
                    unseen = guard.path
                self.guards.append(guard)
        self.unseen = self.unseen or unseen
        return unseen

    def _guard_for(self, link: Link) -> Guard:
        value, holder = link.value, self._numbers[id(link.holder)]
        same_as, is_holder_held = self._numbers.get(id(value)), id(link.holder) in self._held
        if is_holder_held and link.source in _UNCHANGING:
            self._held.add(id(value))
            return Guard(value, is_fixed=True, same_as=same_as)
        # That an argument is another function is told better by the argument's own name.
        is_roots_code = link.source is links.CODE and self.guards[holder].is_root
        path = "" if is_roots_code else self._paths.of(link)
        is_present = link.source is links.ENTRY and value is not links.UNBOUND
        source = links.MEMBER if is_present else link.source  # which is quicker, and may raise
        guard = Guard(link.key, source, holder, path=path, description=_shown(value))
        if same_as is not None or link.source in _STEPS:
            return guard._replace(same_as=same_as)
        is_in_class = is_holder_held and type(link.holder) is MappingProxyType
        if _is_lasting(value) or (is_in_class and part_names(value) == ("_target",)):
            self._held.add(id(value))
            return _compared(guard, Comparison.IDENTITY, value, is_held=True)
        comparison = how_to_compare(value, self._reads)
        if comparison is Comparison.CLASS and self._is_exact(value):
            comparison = Comparison.IDENTITY
        guard = _compared(guard, comparison, value)
        return guard._replace(expected=link.contents) if link.contents else guard
