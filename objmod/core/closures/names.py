"""What a function's code names."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"
_STORES = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions written inside it."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: frozenset[str]  # strings count too, for `getattr`
    optional: frozenset[str]  # its strings, if it uses `hasattr` or `getattr`
    rebound: frozenset[str]
    edited: frozenset[str]  # as by `log.append(x)` or `counts["calls"] += 1`
    keys: dict[str, frozenset[str]]  # for each name that is only ever used as in `run["model"]`


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _is_edit(first: dis.Instruction, second: dis.Instruction) -> bool:
    """Whether the two steps after a value is loaded edit it."""
    if first.opname in _ATTRIBUTE_LOADS:
        return first.argval in ("append", "extend")
    is_item = second.opname == "STORE_SUBSCR" or (second.opname, second.arg) == ("COPY", 2)
    return is_item and first.opname.startswith("LOAD_")


def _constant_key(first: dis.Instruction, second: dis.Instruction, third: dis.Instruction) -> Any:
    """The text by which the three steps after a value is loaded look up an item, or `None`."""
    key = None
    if second.opname == "BINARY_SUBSCR" or second.argrepr == "[]":
        key = first
    elif first.opname in _ATTRIBUTE_LOADS and first.argval == "get":
        key = second if third.opname in ("PRECALL", "CALL") else None
    return key.argval if key and key.opname == "LOAD_CONST" and type(key.argval) is str else None


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [step for inner in _codes_in(code) for step in dis.get_instructions(inner)]
    edited, keys = set(), {}
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTE_LOADS):
            following = (steps[index + 1 : index + 4] + [step] * 3)[:3]
            edited |= {step.argval} if _is_edit(*following[:2]) else set()
            keys.setdefault(step.argval, set()).add(_constant_key(*following))

    def used_by(*operations: str) -> tuple[str, ...]:
        found = [step.argval for step in steps if step.opname in operations]
        return tuple({name: None for name in found if type(name) is str})

    asks = not {"hasattr", "getattr"}.isdisjoint(used_by("LOAD_GLOBAL"))
    return Names(
        used_by("LOAD_GLOBAL"),
        used_by("IMPORT_NAME"),
        frozenset(used_by(*_ATTRIBUTE_LOADS, "LOAD_CONST")),
        frozenset(filter(str.isidentifier, used_by("LOAD_CONST") if asks else ())),
        frozenset(used_by(*_STORES)),
        frozenset(edited),
        {name: frozenset(found) for name, found in keys.items() if None not in found},
    )
