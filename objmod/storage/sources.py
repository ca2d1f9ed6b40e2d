"""Following the name of an entry through a model, to the arrays that it fills.

A *source* is an entry on its way to one array, or to one block of a stacked array.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from objmod import nn
from objmod.core.graphs.graph import Flat
from objmod.core.graphs.layout import ROOT, Member
from objmod.core.trees.tree import join
from objmod.storage import torch_layout
from objmod.storage.format import StoredArray
from objmod.storage.torch_layout import Step


class Way(NamedTuple):
    """Where a name leads, and how."""

    array: int = -1
    block: tuple[int, ...] = ()  # its number in each `Stack` on the way
    steps: tuple[Step, ...] = ()
    is_stacked: bool = False  # it passed a `Stack` with no number, so the entry has that axis


@dataclasses.dataclass(frozen=True, slots=True)
class Source:
    name: str  # for messages
    entry: Any
    way: Way

    def shape(self) -> tuple[int, ...] | None:
        """That of what `read` gives, or `None` if the steps do not suit the entry."""
        if not self.way.steps:
            return self.entry.shape
        try:
            return self._arranged(np.broadcast_to(False, self.entry.shape)).shape
        except (ValueError, IndexError):
            return None

    def read(self) -> Any:
        value = self.entry.read() if isinstance(self.entry, StoredArray) else self.entry
        return self._arranged(np.asarray(value)) if self.way.steps else value

    def _arranged(self, value: np.ndarray) -> np.ndarray:
        for step in self.way.steps:
            value = step(value)
        return value


class Finder:
    """Finds the ways of names into one model. With `is_torch`, they may be PyTorch's names."""

    def __init__(self, flat: Flat, is_torch: bool):
        self.flat, self.is_torch = flat, is_torch
        self._members: dict[int, tuple[dict[str, Member], int]] = {}

    def ways(self, name: str) -> list[Way] | None:
        """`None` if `name` leads nowhere, and no way at all if it is to be passed over."""
        if not self.is_torch and (index := self.flat.layout.index_of.get(name)) is not None:
            return [Way(index)]
        ways = self._from(ROOT, name, Way(), frozenset())
        owner, _, last = name.rpartition(".")
        found = torch_layout.RECURRENT.fullmatch(last)
        if ways is None and self.is_torch and found and found[3]:
            # PyTorch's recurrent modules have several layers, where we have a list or a stack.
            ways = self._from(ROOT, join(join(owner, found[3]), last), Way(), frozenset())
        return ways

    def _from(self, node: int, name: str, way: Way, above: frozenset[int]) -> list[Way] | None:
        module = None if node == ROOT else self.flat.modules[node]
        if not name and getattr(module, "_objmod_is_shared_array", False):
            name = "value"
        if isinstance(module, nn.Stack):
            number, _, rest = name.removeprefix("blocks.").partition(".")
            if number.isdecimal() and len(number) < 10 and not way.is_stacked:
                numbered = way._replace(block=(*way.block, int(number)))
                ways = self._among_members(node, join("blocks", rest), numbered, above)
                if ways is not None:
                    return ways if int(number) < module.depth else None
            way = way._replace(is_stacked=True)
        ways = self._among_members(node, name, way, above)
        if ways is not None:
            return ways
        if self.is_torch:
            aliases = torch_layout.aliases(module, name)
        else:
            aliases = torch_layout.fused_parts(module, name, -1)
        if aliases is None:
            return None
        ways = []
        for alias, steps in aliases:
            found = self._among_members(node, alias, way._replace(steps=way.steps + steps), above)
            if found is None:
                return None
            ways += found
        return ways

    def _among_members(
        self, node: int, name: str, way: Way, above: frozenset[int]
    ) -> list[Way] | None:
        if self.is_torch and node != ROOT:
            steps = torch_layout.own_steps(self.flat.modules[node], name)
            way = way._replace(steps=way.steps + steps)
        for member, rest in self._leading(node, name):
            if member.is_array:
                if not rest:
                    return [way._replace(array=member.target)]
            elif member.target not in above:
                ways = self._from(member.target, rest, way, above | {member.target})
                if ways is not None:
                    return ways
        return None

    def _leading(self, node: int, name: str) -> Iterator[tuple[Member, str]]:
        """Each member of `node` whose path `name` starts with, and the rest of the name."""
        if node not in self._members:
            members = {member.path: member for member in self.flat.layout.members[node]}
            self._members[node] = members, max((x.count(".") + 1 for x in members), default=0)
        members, most = self._members[node]
        parts = name.split(".", most)
        for count in reversed(range(len(parts) + 1)):
            if (member := members.get(".".join(parts[:count]))) is not None:
                yield member, ".".join(parts[count:])
