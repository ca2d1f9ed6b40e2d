"""Refusing a staged function that rebinds a link to a module, which would happen only once."""

import contextlib
from collections.abc import Iterator
from typing import Any

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node
from objmod.core.closures import walk as routes
from objmod.core.closures.walk import Link, Reach, Walk
from objmod.lifting.staging import StagedCall


@contextlib.contextmanager
def refusing_rebinds(roots: Any, transform: str) -> Iterator[list[StagedCall]]:
    """Around the staging of the functions in `roots`. Add each `StagedCall` to the list given."""
    before, stages = Walk([roots], Reach.NAMED), []
    yield stages
    links, now = before.links, [roots]
    for holder, read, key, _ in links[1:]:
        assert holder is not None
        is_alike = type(now[holder]) is type(links[holder].value)
        is_fixed = routes.is_function(now[holder]) and now[holder] is not links[holder].value
        now.append(read(now[holder], key) if is_alike and not is_fixed else routes.UNBOUND)
    moved = [i for i, x in enumerate(links) if _is_own(x.value) and now[i] is not x.value]
    # A plain attribute may serve to hand a module on, if what it held before is not used.
    used = {id(module) for staged in stages for module in staged.touched}
    displaced = {id(links[index].value) for index in moved}
    for index in moved:
        is_new = _is_own(now[index]) and any(staged.scope.made(now[index]) for staged in stages)
        if is_new or id(links[index].value) in used or id(now[index]) in displaced:
            _restore(before, before.routes_to(moved))
            raise MutationError(
                f"{before.path(index)} held a {type(links[index].value).__name__} and was rebound "
                f"inside {transform}, which would happen only once, while tracing.\nCopy the "
                "arrays with om.update(target, om.state(source)), or make the holder an om.Module."
            )


def _is_own(value: Any) -> bool:
    """Whether it is a module, and not another's stand-in."""
    return issubclass(type(value), Node) and value._objmod_home.original is None


def _restore(before: Walk, indices: set[int]) -> None:
    for index in indices:
        link = before.links[index]
        if link.holder is not None:
            siblings = [x for x in before.links if x.holder == link.holder and x.read is link.read]
            _put_back(before.links[link.holder].value, link, siblings)


def _put_back(holder: Any, link: Link, siblings: list[Link]) -> None:
    _, read, key, value = link
    if read(holder, key) is value:
        return
    if read is routes.read_cell:
        routes.cell_of(holder, key).cell_contents = value
    elif read is routes.read_global:
        holder.__globals__[key] = value
    elif read is routes.read_slot:
        key.__set__(holder, value)
    elif read is routes.read_attribute:
        setattr(holder, key, value)
    elif read is routes.read_item and isinstance(holder, dict):
        holder[key] = value
    elif read is routes.read_item:
        holder.clear()
        holder.extend(sibling.value for sibling in siblings)
