"""Shared modules in a pytree, which cannot hold one node twice.

Below a root, each repeat is shown as a leafless `Tie`, and linked again when the root is rebuilt.
A module is *closed* if no tie crosses between its inside and the rest. It then counts as a root, so
that it has the same tree structure as alone. Solvers compare the two when they nest modules.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import jax.tree_util as jtu

from objmod.core.base.errors import BadValueError, FieldError
from objmod.core.base.node import MARKS, Fields, Node, blank, set_settings
from objmod.core.base.pickling import pickled_as
from objmod.core.scopes import lost_updates
from objmod.core.scopes.scope import fields_of, here
from objmod.core.trees.tree import array_types, join, leaves_of, leaves_with_paths, map_children

# By a module's id: the module, so that the id stays its own, and the fields in which it has ties.
Cuts: TypeAlias = dict[int, tuple[Node, Fields]]

_relinked: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
# By id, the shared modules in the copy of a tree that `eqx.tree_at` is searching.
searched: dict[int, weakref.ref[Node]] = {}


@pickled_as("Tie")
@jtu.register_static
@dataclasses.dataclass(frozen=True)
class Tie:
    path: str  # from the nearest closed module

    def __getattr__(self, name: str) -> NoReturn:
        raise FieldError(
            f"This stands for the module shared with {self.__dict__.get('path')!r}, while JAX "
            "has the root taken apart.\nUse om.modules or om.replace to work on whole modules."
        )

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        # A tie may stand for a partial's function, which must be callable.
        self.__getattr__("__call__")


def _link_fields(module: Node) -> Fields:
    """The fields that may hold children."""
    fields = fields_of(module)
    places = fields[MARKS].places if MARKS in fields else ()
    return {
        name: value
        for name, value in fields.items()
        if type(value) not in array_types and name not in module._objmod_opaque
        if name not in places
    }


def _children(module: Node, path: str) -> Iterator[tuple[str, Node]]:
    for name, value in _link_fields(module).items():
        pairs = leaves_with_paths(value, join(path, name))
        yield from [(at, leaf) for at, leaf in pairs if isinstance(leaf, Node)]


def _swap_links(module: Node, swap: Callable[[Any], Any]) -> Fields:
    """The fields of `module` in which `swap` changed a child module or a tie."""

    def visit(_: Any, value: Any) -> Any:
        return swap(value) if isinstance(value, Node | Tie) else map_children(visit, value)

    fields = _link_fields(module)
    return {name: new for name, old in fields.items() if (new := visit(name, old)) is not old}


def _without_repeats(root: Node) -> Cuts | None:
    """No cuts for any module below `root`, or `None` if one is met twice."""
    reached, seen, cuts = [root], {id(root)}, {}
    for module in reached:
        if not array_types.issuperset(map(type, fields_of(module).values())):
            cuts[id(module)] = module, {}
            leaves = leaves_of([*_link_fields(module).values()])
            children = [leaf for leaf in leaves if isinstance(leaf, Node)]
            reached += children
            seen.update(map(id, children))
            if len(seen) < len(reached):
                return None
    return cuts


@dataclasses.dataclass(eq=False)
class _Visit:
    """A module where a depth-first walk first meets it. The walk numbers the modules."""

    module: Node
    path: str
    parent: "_Visit | None"
    number: int
    ends: list[int]  # the numbers at the far end of each tie into or out of what is below it
    size: int = 1  # how many modules it stands for, with those below it
    links: list[tuple["_Visit", bool]] = dataclasses.field(default_factory=list)  # and if a repeat
    root: Any = None  # itself if it is closed, or else the nearest closed visit above


def _visits(root: Node) -> list[_Visit]:
    visits = {id(root): _Visit(root, "", None, 0, [0])}
    stack = [(visits[id(root)], _children(root, ""))]
    while stack:
        holder, children = stack[-1]
        for path, child in children:
            if first := visits.get(id(child)):
                holder.links.append((first, True))
                holder.ends.append(first.number)
                (first.parent or first).ends.append(holder.number)
            else:
                visits[id(child)] = first = _Visit(child, path, holder, len(visits), [len(visits)])
                holder.links.append((first, False))
                stack.append((first, _children(child, path)))
                break
        else:
            stack.pop()
    for visit in reversed(visits.values()):
        lowest, highest = min(visit.ends), max(visit.ends)
        if visit.number <= lowest and highest < visit.number + visit.size:
            visit.root = visit
        if visit.parent:
            visit.parent.ends += lowest, highest
            visit.parent.size += visit.size
    for visit in visits.values():
        visit.root = visit.root or visit.parent.root  # pyright: ignore[reportOptionalMemberAccess]
    return [*visits.values()]


def _cut(root: Node) -> Cuts:
    cuts: Cuts = {}
    for visit in reversed(_visits(root)):  # children first, so that a parent finds their copies
        start = len(visit.root.path) + bool(visit.root.path)
        new = iter(
            [Tie(to.path[start:]) if is_repeat else to.module for to, is_repeat in visit.links]
        )
        changed = _swap_links(
            visit.module, lambda old, new=new: old if isinstance(old, Tie) else next(new)
        )
        if changed and visit.root is not visit:
            lost_updates.note_handed_on([visit.module])
            copy = blank(type(visit.module), here())
            copy._objmod_values.update(fields_of(visit.module) | changed)
            set_settings(copy, visit.module._objmod_settings)
            visit.module, changed = copy, {}
        cuts[id(visit.module)] = visit.module, changed
        visit.root, visit.links = None, []  # or the visits would wait for the garbage collector
    return cuts


def tied_fields(module: Node, known: Cuts) -> Fields:
    """The fields that must change for `module` to be a tree. `known` gains those below it too."""
    if id(module) not in known:
        cuts = _without_repeats(module)
        known |= _cut(module) if cuts is None else cuts
    return known[id(module)][1] if id(module) in known else {}


def relink(root: Node) -> None:
    reached, entered = [("", root)], {}
    for path, module in reached:
        # A module that was itself relinked is closed, and so has nothing left to find.
        if id(module) not in entered and id(module) not in _relinked:
            entered[id(module)] = module
            reached += _children(module, path)
    by_path = dict(reached)
    shared: list[Any] = []

    def link(child: Any) -> Any:
        if isinstance(child, Tie):
            shared.append(child := by_path.get(child.path, child))
        return child

    for module in entered.values():
        # Only the copies made by `_cut` hold ties, so no module of the user's is written.
        module._objmod_values.update(_swap_links(module, link))
    _relinked[id(root)] = root
    if any(map(_is_searched, by_path.values())):
        for module in shared:
            if isinstance(module, Node) and module is not root:
                forget = functools.partial(searched.pop, id(module))
                searched[id(module)] = weakref.ref(module, forget)


def _is_searched(module: Node) -> bool:
    """`eqx.tree_at` wraps each leaf, and then looks for the chosen nodes by identity."""
    fields = module._objmod_values
    leaves = leaves_of([*fields.values()]) if MARKS in fields and fields[MARKS].places else ()
    return any(type(leaf).__name__ == "_LeafWrapper" for leaf in leaves)


def refuse_choice(module: Node, known: Cuts) -> None:
    """A walk that begins at a `searched` module means that `eqx.tree_at` is to replace it."""
    if id(module) not in known:
        raise BadValueError(
            f"eqx.tree_at cannot replace a shared {type(module).__name__}, or a list that holds "
            "one, since it would do so in every place.\nAssign to the field of an om.clone(model), "
            "or use om.replace to swap it everywhere."
        )
