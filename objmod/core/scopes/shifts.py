"""Marks follow their arrays when a list shifts, and when an array is tied.

An assignment shows the old value beside the new one. An edit in place tells nobody, but it takes a
read first. So a read of a list or dict that has marked arrays is noted as a *loan*, with a copy to
compare it with, and the marks *catch up* when the module's fields are next looked at.
"""

import dataclasses
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax

from objmod.core.base.node import MARKS, NO_MARKS, FieldId, Fields, Marks, Node, values_of
from objmod.core.scopes.scope import local, look_after, marks_written
from objmod.core.scopes.slots import Write
from objmod.core.trees.tree import (
    copy_containers,
    identical,
    is_array,
    leaves_of,
    leaves_with_paths,
)

Moves: TypeAlias = Mapping[str, str | None]  # from a path to the new one, or to none if it is gone


class _Seen(NamedTuple):
    """An array, as it was when a list or dict last held it in just one place."""

    array: Callable[[], Any]  # a weak reference
    path: str
    is_frozen: bool
    annotation: Any


Known: TypeAlias = dict[int, _Seen]  # by the array's id


class Follower(Protocol):
    def note_moves(self, module: Node, moves: Moves) -> None: ...


# Who else wants to know when the arrays in a list or dict move, as an optimizer does.
followers: dict[FieldId, weakref.WeakSet[Follower]] = {}
# Each is told of a field whose array was replaced by an `om.Shared` of another array.
tie_listeners: list[Callable[[Node, str], None]] = []


def follow(module: Node, name: str, follower: Follower) -> None:
    if (id(module), name) not in followers:
        weakref.finalize(module, followers.pop, (id(module), name), None).atexit = False
    followers.setdefault((id(module), name), weakref.WeakSet()).add(follower)


def _is_tie(value: Any) -> bool:
    return isinstance(value, Node) and value._objmod_is_shared_array


def _arrays_by_path(value: Any, name: str) -> dict[str, Any]:
    return {path: x for path, x in leaves_with_paths(value, name) if is_array(x) or _is_tie(x)}


def _moves(before: dict[str, Any], after: dict[str, Any]) -> Moves:
    """An array that is assigned over has not moved: the new one takes its place."""
    olds, news = defaultdict(list), defaultdict(list)
    for arrays, paths in (before, olds), (after, news):
        for path, array in arrays.items():
            paths[id(array)].append(path)
    moves: dict[str, str | None] = {}
    for array, sources in olds.items():
        targets = news[array]
        if len(sources) != len(targets):  # of several places for one array, some came or went
            sources, targets = (
                [path for path in one if path not in other]
                for one, other in ((sources, targets), (targets, sources))
            )
        moves |= {path: None for path in sources if path not in after or id(after[path]) in olds}
        moves |= zip(sources, targets, strict=False)
    return {old: new for old, new in moves.items() if old != new}


def _moved_marks(
    marks: Marks, moves: Moves, before: dict[str, Any], after: dict[str, Any]
) -> Marks:
    specs = {path: rest for path, *rest in marks.specs}
    distinct = {(path in marks.frozen, *specs.get(path, ())) for path in before}
    if len(distinct) == 1 and before.keys() == after.keys():
        return marks  # as for a window that slides, which must keep its structure in a loop
    return dataclasses.replace(
        marks,
        frozen=frozenset(new for path in marks.frozen if (new := moves.get(path, path))),
        specs=frozenset((new, *x) for path, x in specs.items() if (new := moves.get(path, path))),
    )


def _held_once(arrays: dict[str, Any]) -> dict[str, Any]:
    counts = Counter(map(id, arrays.values()))
    return {path: array for path, array in arrays.items() if counts[id(array)] == 1}


def _recalled(marks: Marks, back: dict[str, _Seen]) -> Marks:
    """`marks`, with those that the array at each of these paths had before."""
    frozen = marks.frozen - back.keys() | {path for path, seen in back.items() if seen.is_frozen}
    specs = {entry for entry in marks.specs if entry[0] not in back}
    specs |= {(path, *seen.annotation) for path, seen in back.items() if seen.annotation}
    return dataclasses.replace(marks, frozen=frozenset(frozen), specs=frozenset(specs))


def shift(
    module: Node,
    name: str,
    old: Any,
    new: Any,
    read: Callable[[Node], Fields],
    known: Known | None = None,
) -> tuple[list[Write], Moves]:
    """The writes to marks that go with a field's change from `old` to `new`, and what moved."""
    before, after = _arrays_by_path(old, name), _arrays_by_path(new, name)
    moves = {path: to for path, to in _moves(before, after).items() if to or path != name}
    was = read(module).get(MARKS, NO_MARKS)
    marks, writes = _moved_marks(was, moves, before, after), []
    back = {
        path: seen
        for path, array in _held_once(after).items()
        if known and (seen := known.get(id(array))) and seen.array() is array
    }
    marks = _recalled(marks, back)
    for path, seen in back.items():
        if seen.path != path and before.get(seen.path) is after[path]:
            moves[seen.path] = path
    frozen = set(marks.frozen)
    for path, array in before.items():
        is_replaced = path in after and path not in moves and after[path] is not array
        if is_replaced and _is_tie(array) and read(array).get(MARKS, NO_MARKS).frozen:
            frozen.add(path)
    for path, tie in after.items():
        if path in frozen and _is_tie(tie):
            frozen.remove(path)
            if (own := read(tie).get(MARKS, NO_MARKS)).kind is None and not own.frozen:
                writes.append((tie, MARKS, dataclasses.replace(own, frozen=frozenset(["value"]))))
    marks = dataclasses.replace(marks, frozen=frozenset(frozen))
    return writes + [(module, MARKS, marks)] * (marks != was), moves


def may_shift(module: Node, fields: Fields, name: str) -> bool:
    """Whether anything is attached to the places of the arrays in a field."""
    marks = fields.get(MARKS, NO_MARKS)
    paths = *marks.frozen, *[path for path, _, _ in marks.specs]
    is_marked = any(path.partition(".")[0] == name for path in paths)
    is_attached = is_marked or (id(module), name) in followers or _is_tie(fields.get(name))
    return is_attached and name not in module._objmod_opaque


def may_fall_behind(module: Node) -> bool:
    """Whether code that reads the module's own dict must first call `catch_up`."""
    fields = module._objmod_values
    containers = [name for name, value in fields.items() if type(value) in (list, dict)]
    return any(may_shift(module, fields, name) for name in containers)


def tell_followers(module: Node, name: str, moves: Moves) -> None:
    for follower in [*followers.get((id(module), name), ())] if moves else ():
        follower.note_moves(module, moves)


def note_tie(module: Node, name: str, old: Any, new: Node) -> None:
    if local.scope is None and _is_tie(new) and new._objmod_values.get("value") is not old:
        for listener in tie_listeners:
            listener(module, name)


class _Loan(NamedTuple):
    container: Any
    copy: Any
    # A swap takes two edits, and in between one array is out of the list and one is in it twice.
    known: Known


def lend(module: Node, fields: Fields, name: str) -> None:
    """The list or dict in a field is about to be handed out."""
    if type(fields) is not dict or not may_shift(module, fields, name):
        return
    if (scope := local.scope) is not None:
        if id(module) not in scope.behind:
            scope.behind[id(module)] = functools.partial(_catch_up, module, {}, scope.read)
        loans = scope.behind[id(module)].args[1]
    else:
        if (loans := _loans_of(module)) is None:  # it holds them, as they may lead back to it
            object.__setattr__(module, "_objmod_loans", loans := {})
            look_after(module, _catch_up_outside)
        _catch_up_outside(module)
    if name not in loans:  # one that has just caught up is still good
        loans[name] = _Loan(fields[name], copy_containers(fields[name]), {})


def _loans_of(module: Node) -> Any:
    try:
        return object.__getattribute__(module, "_objmod_loans")
    except AttributeError:
        return None


def _catch_up_outside(module: Node) -> None:
    for name, moves in _catch_up(module, module._objmod_loans, values_of):
        tell_followers(module, name, moves)


def _catch_up(
    module: Node, loans: dict[str, _Loan], read: Callable[[Node], Fields]
) -> list[tuple[str, Moves]]:
    found, due = [], [*loans.items()]
    loans.clear()  # since reading the module's fields leads here again
    kept = {}
    for name, (container, copy, known) in due:
        if not _is_unedited(container, copy):
            known |= _marks_by_array(read(module).get(MARKS, NO_MARKS), copy, name)
            writes, moves = shift(module, name, copy, container, read, known)
            for target, _, marks in writes:
                read(target)[MARKS] = marks
                if marks == NO_MARKS:
                    del read(target)[MARKS]
                marks_written[0] += 1
            found.append((name, moves))
            copy = copy_containers(container)
        if read(module)[name] is container:  # or else an edit no longer reaches the module
            kept[name] = _Loan(container, copy, known)
    loans |= kept
    return found


def _marks_by_array(marks: Marks, value: Any, name: str) -> Known:
    specs = {path: rest for path, *rest in marks.specs}
    return {
        id(array): _Seen(weakref.ref(array), path, path in marks.frozen, specs.get(path))
        for path, array in _held_once(_arrays_by_path(value, name)).items()
        if not isinstance(array, jax.ShapeDtypeStruct)  # which takes no weak reference
    }


def _is_unedited(container: Any, copy: Any) -> bool:
    has_same_keys = type(container) is not dict or [*container] == [*copy]
    return has_same_keys and identical(leaves_of(container), leaves_of(copy))
