"""Plain values: numbers, flags and `None`, and collections of them, to and from JSON."""

import json
from collections import deque
from typing import Any

import numpy as np

from objmod.core.scopes.settings import is_number

SEQUENCES = list, tuple, set, frozenset, deque
_NUMPY_SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIqQefdFD"}
_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (*SEQUENCES, dict)} | _NUMPY_SCALARS
_TYPES["complex"] = lambda parts: complex(*parts)
_TYPES["int"] = lambda digits: int(digits, 16)


def is_plain(value: Any) -> bool:
    """Text counts too, since a list of records may have some among its numbers."""
    if type(value) in SEQUENCES:
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    return value is None or is_number(value) or type(value) is str


def is_text(value: Any) -> bool:
    """Whether a plain value holds something, and nothing but text."""
    if type(value) in SEQUENCES or isinstance(value, dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(is_text, items))
    return type(value) is str


def to_json(values: dict[str, Any]) -> str:
    return json.dumps({path: _encoded(value) for path, value in values.items()})


def from_json(text: str) -> dict[str, Any]:
    """Raises `ValueError` or `TypeError` unless `to_json` could have written `text`."""
    table = json.loads(text) if text.lstrip().startswith("{") else None
    if not isinstance(table, dict):
        raise ValueError("its numbers are not a JSON object")
    return {path: _decoded(value) for path, value in table.items()}


def _encoded(value: Any) -> Any:
    """What JSON lacks is an object with one item: the name of its type, and its contents."""
    if type(value) in SEQUENCES:
        items = [*map(_encoded, value)]
        return items if type(value) is list else {type(value).__name__: items}
    if isinstance(value, np.generic):
        is_known = value.dtype.name in _NUMPY_SCALARS
        return {value.dtype.name: _encoded(value.item())} if is_known else float(value)
    if isinstance(value, int) and value.bit_length() > 1024:  # Python limits decimal digits
        return {"int": hex(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, dict):
        return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    if not isinstance(value, dict):
        return value
    ((name, contents),) = value.items()
    if name not in _TYPES or not is_plain(decoded := _TYPES[name](_decoded(contents))):
        raise ValueError(f"it has a number of the unknown type {name}")
    return decoded
