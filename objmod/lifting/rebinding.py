"""Refusing a staged function that leaves something of its trace outside the modules.

Such a write happens only once, while tracing. A tracer or a new module would then be of no use,
and a link that was moved between modules would not move again.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import jax.core

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.callables import part_names
from objmod.core.closures.links import CONTAINERS, UNBOUND, Link, cell_value, is_data, items_of
from objmod.core.closures.paths import Paths
from objmod.core.closures.values import is_leaf
from objmod.core.jax_internals.traces import EAGER, any_escaped
from objmod.core.scopes.scope import local
from objmod.lifting.reads import Reads
from objmod.lifting.staging import StagedCall

_MOST_INSPECTED = 2000
_LENGTHS = links.LENGTH, links.RAW_LENGTH
_KEEP_IN_A_MODULE = "Return it, keep it in a module's field, or make the holder an om.Module."
_COPY_THE_ARRAYS = (
    "Copy the arrays with om.update(target, source) or om.blend, or make the holder an om.Module."
)


@contextlib.contextmanager
def refusing_rebinds(roots: Any, transform: str) -> Iterator[list[StagedCall]]:
    """Around the staging of the functions in `roots`. Add each `StagedCall` to the list given."""
    with Reads() as reads:
        reads.add_tree(roots)
        reads.settle()
        with refusing_leaks(reads, transform) as stages:
            yield stages


@contextlib.contextmanager
def refusing_leaks(reads: Reads, transform: str) -> Iterator[list[StagedCall]]:
    """Likewise, for a caller that has walked the functions itself."""
    stages: list[StagedCall] = []
    try:
        with reads.while_running():
            yield stages
    except Exception:
        _undo(reads, [link for link in _changed(reads) if _left_by_trace(link, reads) is not None])
        raise
    changed = _changed(reads)
    left = {link: found for link in changed if (found := _left_by_trace(link, reads)) is not None}
    moved = _moved_modules(reads, changed, stages)
    if not left and not moved:
        return
    paths = Paths(reads)
    link = min([*left, *moved], key=lambda link: (link.source.is_view, link.source in _LENGTHS))
    if issubclass(type(link.value), Node):
        what, fix = f"held a {type(link.value).__name__} and was rebound", _COPY_THE_ARRAYS
    elif isinstance(left[link], Node):
        what, fix = f"was given a new {type(left[link]).__name__}", _KEEP_IN_A_MODULE
    else:
        what, fix = "was given a traced value", _KEEP_IN_A_MODULE
    message = (
        f"{paths.of(link)} {what} inside {transform}, which would happen only once, while "
        f"tracing.\n{fix}"
    )
    _undo(reads, [*left, *moved])
    raise MutationError(message)


def _changed(reads: Reads) -> list[Link]:
    logs = reads.logs.values()  # a deque that is full keeps its length
    return [link for link in [*reads.links.values()] if link.has_changed() or link in logs]


def _new_values(link: Link, reads: Reads) -> list[Any]:
    if link.source in _LENGTHS:
        if id(link.holder) not in reads.logs or not isinstance(link.holder, list | deque):
            return []
        ends = reversed(link.holder), iter(link.holder if isinstance(link.holder, deque) else ())
        count = max(1, link.read() - link.value)
        return [item for end in ends for item in itertools.islice(end, count)]
    if not link.source.is_view:
        return [link.read()]
    old, new = set(map(id, link.value)), link.read()
    if link.source in (links.ITERATED, links.RAW_KEYS) and isinstance(link.holder, dict):
        return [dict.get(link.holder, key) for key in new if id(key) not in old]
    return [item for item in new if id(item) not in old]


def _left_by_trace(link: Link, reads: Reads) -> Any:
    """A tracer or a module of the finished trace in the link's new value, or `None`."""
    return _left_in(_new_values(link, reads))


def _left_in(pending: list[Any]) -> Any:
    seen = set(map(id, pending))
    for value in itertools.islice(pending, _MOST_INSPECTED):
        if issubclass(type(value), jax.core.Tracer) and any_escaped([value]):
            return value
        if issubclass(type(value), Node) and _is_from_finished_trace(value):
            return value
        pending += (new := [part for part in _parts_of(value) if id(part) not in seen])
        seen.update(map(id, new))
    return None


def _parts_of(value: Any) -> list[Any]:
    cls = type(value)
    if is_leaf(value) or issubclass(cls, (Node, type, ModuleType)):
        return []
    if issubclass(cls, CONTAINERS):
        return [*itertools.islice(items_of(value), 1 if is_data(value) else None)]
    if cls is FunctionType:
        return [*map(cell_value, value.__closure__ or ())]
    if names := part_names(value):
        return [getattr(value, name) for name in names]
    source = links.namespace_source(value)
    return [*source.read(value, None).values()] if source else []


def _is_from_finished_trace(module: Node) -> bool:
    """A stand-in does not count: a plain attribute may serve to hand one on to a helper."""
    home, scope = module._objmod_home, local.scope
    while scope is not None and scope.id_object is not home.scope:
        scope = scope.parent
    is_finished = home.scope is not None and scope is None and home.trace() is not EAGER
    return is_finished and home.original is None


def _is_own(value: Any) -> bool:
    """Whether it is a module, and not another's stand-in."""
    return issubclass(type(value), Node) and value._objmod_home.original is None


def _moves(link: Link, reads: Reads) -> Iterator[tuple[Link, Any, Any]]:
    """What a changed link held and holds, item by item, if the code may have written it."""
    is_edited = id(link.holder) in reads.edited
    if not link.source.is_view and (link.is_written or is_edited):
        yield link, link.value, link.read()
    elif link.source.is_view and (is_edited or reads.edits_unknown):
        now = itertools.chain(link.read(), itertools.repeat(None))
        for index, (old, new) in enumerate(zip(link.value, now, strict=False)):
            yield reads.link(link.value, links.MEMBER, index), old, new


def _moved_modules(reads: Reads, changed: list[Link], stages: list[StagedCall]) -> list[Link]:
    """The links from which the code took a module that matters.

    It was another thread's doing if the code could not have reached the new one.
    """
    moved = {
        link: (old, new)
        for changed_link in ([] if reads.uses_workers else changed)
        for link, old, new in _moves(changed_link, reads)
        if _is_own(old) and old is not new and (not _is_own(new) or id(new) in reads.met)
    }
    # A plain attribute may serve to hand a module on, if what it held before is not used.
    used = {id(module) for staged in stages for module in staged.touched}
    displaced = {id(old) for old, _ in moved.values()}
    return [link for link, (old, new) in moved.items() if id(old) in used or id(new) in displaced]


def _undo(reads: Reads, wrong: list[Link]) -> None:
    """Logs go last, as putting back a container's items may have shortened it already."""
    views = {id(link.value): link for link in reads.links.values() if link.source.is_view}
    for link in sorted(wrong, key=lambda link: link.source in _LENGTHS):
        view = views.get(id(link.holder))
        if view is None:
            _put_back(link, reads)
        elif view.source is links.CLASS_NAMESPACE:
            _set_attribute(view.holder, link.key, link.value)
        else:
            _put_back(view, reads)


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    if value is UNBOUND:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _put_back(link: Link, reads: Reads) -> None:
    holder, source, key, value = link.holder, link.source, link.key, link.value
    if source is links.CELL:
        _set_attribute(holder.__closure__[key], "cell_contents", value)
    elif source is links.SLOT:
        _set_attribute(holder, key.__name__, value)
    elif source in (links.ENTRY, links.RAW_ENTRY, links.ELEMENT) and value is not UNBOUND:
        holder[key] = value
    elif source in (links.ENTRY, links.RAW_ENTRY):
        holder.pop(key, None)
    elif source in _LENGTHS:
        while len(holder) > value or _left_by_trace(link, reads) is not None:
            is_at_start = isinstance(holder, deque) and _left_in([holder[0]]) is not None
            del holder[0 if is_at_start else -1]
    elif isinstance(holder, dict):
        keys = reads.keys(holder).value
        for added in holder.keys() - set(keys):
            del holder[added]
        if source in (links.VALUES, links.RAW_ITEMS):
            holder.update(zip(keys, value, strict=True))
    elif isinstance(holder, list | deque) and source.is_view:
        holder.clear()
        holder.extend(value)
