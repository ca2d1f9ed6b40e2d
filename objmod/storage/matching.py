"""Which entries of a checkpoint go to which array, and what does not fit."""

import difflib
import hashlib
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from objmod.core.graphs.graph import Flat
from objmod.core.trees.messages import abridge
from objmod.sharding.placement import is_key
from objmod.storage.buffers import can_cast
from objmod.storage.refusals import printable
from objmod.storage.sources import Source

_MOST_UNEXPECTED = 1000  # a file may have any number, and each takes a line
_MOST_SUGGESTED = 20  # each is compared with every path that is missing


class Match(NamedTuple):
    sources: dict[int, list[Source]]  # by array index: one source, or one for each block in turn
    absent: list[int]  # the arrays for which the file has nothing
    problems: list[str]


def match(
    sources: Iterable[Source],
    flat: Flat,
    cast: bool,
    optional: Container[int],
    seeded: Container[int],
) -> Match:
    given: dict[int, list[Source]] = {}
    for source in sources:
        given.setdefault(source.way.array, []).append(source)
    found = Match({}, [], [])
    for index in flat.layout.order:
        path, target = flat.layout.paths[index], flat.arrays[index]
        if index in given:
            chosen, problems = _fitted(given[index], path, target, cast)
            found.problems.extend(problems)
            if not problems:
                found.sources[index] = chosen
            continue
        found.absent.append(index)
        missing = f"{path}: missing from the file"
        if index not in optional:
            found.problems.append(f"{missing}; expected {_signature(target.dtype, target.shape)}")
        elif isinstance(target, jax.ShapeDtypeStruct) and index not in seeded:
            found.problems.append(f"{missing}, and abstract, so there is no value to keep")
    return found


def unexpected(names: Sequence[tuple[str, str]], missing: Sequence[str]) -> list[str]:
    """The problems for entries that lead nowhere, each given by its name and its label."""
    problems = []
    for number, (name, label) in enumerate(names[:_MOST_UNEXPECTED]):
        near = number < _MOST_SUGGESTED and difflib.get_close_matches(name[:300], missing, 1, 0.5)
        advice = f". Did you mean {near[0]}?" if near else ""
        problems.append(f"{label}: unexpected; no array has this path{advice}")
    if (more := len(names) - _MOST_UNEXPECTED) > 0:
        problems.append(f"and {more:,} more that are unexpected")
    return problems


def label(name: str, original: str) -> str:
    return printable(name) + ("" if name == original else f" (from {printable(original)})")


def _fitted(
    sources: list[Source], path: str, target: Any, cast: bool
) -> tuple[list[Source], list[str]]:
    """One source for each block of `target`, and what is wrong with them."""
    if problems := [problem for x in sources if (problem := _misfit(x, target, cast))]:
        return [], problems
    by_block: dict[tuple[int, ...], list[Source]] = {}
    for source in sources:
        by_block.setdefault(source.way.block, []).append(source)
    if len(ranks := {*map(len, by_block)}) > 1:
        return [], [f"{path}: the file has it both stacked and block by block"]
    blocks = list(np.ndindex(target.shape[: ranks.pop()]))
    if lacking := [".".join(map(str, block)) for block in blocks if block not in by_block]:
        return [], [f"{path}: missing from the file for block {abridge(lacking)}"]
    for twins in by_block.values():
        if len(twins) > 1 and len({_digest(x.read()) for x in twins}) > 1:
            names = " and ".join(x.name for x in twins)
            problems.append(f"{names}: one array in the model, {path}, but differ in the file")
    return [by_block[block][0] for block in blocks], problems


def _misfit(source: Source, target: Any, cast: bool) -> str | None:
    entry, shape, wanted = source.entry, source.shape(), target.shape[len(source.way.block) :]
    is_dtype_right = str(entry.dtype) == str(target.dtype)
    if shape == wanted and (is_dtype_right or (cast and can_cast(entry.dtype, target.dtype))):
        return None
    has = f"{source.name}: the file has {_signature(entry.dtype, entry.shape)}"
    if shape is None:
        return f"{has}, which is not how PyTorch would hold {_signature(target.dtype, wanted)}"
    arranged = f", which gives {_signature(entry.dtype, shape)}" if shape != entry.shape else ""
    return f"{has}{arranged}, not {_signature(target.dtype, wanted)}"


def _signature(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _digest(value: Any) -> tuple[str, bytes]:
    """Tells arrays apart without holding two of them."""
    data = np.ascontiguousarray(jax.random.key_data(value) if is_key(value) else value)
    return str(value.dtype), hashlib.sha256(data.reshape(-1).view(np.uint8).data).digest()
