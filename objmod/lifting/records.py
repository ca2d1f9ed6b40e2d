"""Carrying what `om.capture` has seen out of transforms.

A *record* is a value that a capture wants. It waits in the log of the scope that it was made in.
A lifted call gives its scope's records to JAX as further outputs, and on commit they join the log
of the scope around it, until they reach their capture.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from objmod.core.base.errors import StructureError
from objmod.core.graphs.graph import GraphDef, flatten, unflatten
from objmod.core.jax_internals.traces import current_trace
from objmod.core.scopes.scope import local
from objmod.lifting.values import numbers_to_arrays


class Record(NamedTuple):
    capture: object  # tells nested captures apart
    path: str
    graph: GraphDef
    arrays: Sequence[Any]
    calls: int | None = None  # if it stands for several, along the arrays' first axis

    @classmethod
    def of(cls, capture: object, path: str, value: Any) -> "Record":
        flat = flatten(numbers_to_arrays(value))
        return cls(capture, path, flat.graph, flat.arrays)

    @property
    def value(self) -> Any:
        return unflatten(self.graph, self.arrays)

    def map(self, fn: Callable[[Any], Any], calls: int | None = None) -> "Record":
        return self._replace(arrays=[*map(fn, self.arrays)], calls=calls)


class Steps(NamedTuple):
    """How a loop ran. It has stacked each record's arrays in the order of its `xs`."""

    length: int
    reverse: bool = False


def log(records: Iterable[Record]) -> None:
    scope = local.scope
    for record in records:
        if scope is None or scope.log is None or current_trace() is not scope.trace:
            raise StructureError(
                f"om.capture cannot take {record.path!r} out of a plain JAX transform or a custom "
                "derivative.\nUse the matching objmod transform (om.filter_scan, om.filter_vmap, "
                "om.filter_jit, ...), or leave it out of `where`."
            )
        scope.log.append(record)


def refuse_uncounted(records: Sequence[Record]) -> None:
    if records:
        raise StructureError(
            f"om.capture cannot record {records[0].path!r} in a branch, a while loop or a "
            "solver's vector field, where the number of calls is not known.\n"
            "Leave it out of `where`, or use om.intercept, which works there."
        )


def arrays_in(records: Iterable[Record]) -> list[Any]:
    return [array for record in records for array in record.arrays]


def refilled(records: Iterable[Record], arrays: Iterable[Any]) -> list[Record]:
    remaining = iter(arrays)
    return [record.map(lambda _: next(remaining), record.calls) for record in records]


def merged(records: Iterable[Record]) -> list[Record]:
    """One record for each path: its only call, its calls stacked, or a list of unlike ones."""
    return [_merge(group) for group in _by_path(records)]


def repeated(records: Iterable[Record], steps: Steps) -> list[Record]:
    """A loop's stacked records, as the Python loop would have made them."""
    found = []
    for group in _by_path(records) if steps.length else ():
        if steps.reverse:
            group = [record.map(lambda x: x[::-1], record.calls) for record in group]
        if _are_alike(group, 1):
            found.append(_joined(group, steps.length))
        else:
            found += [_step(r, step, r.calls) for step in range(steps.length) for r in group]
    return found


def _by_path(records: Iterable[Record]) -> Iterable[list[Record]]:
    groups: dict[tuple[object, str], list[Record]] = {}
    for record in records:
        groups.setdefault((record.capture, record.path), []).append(record)
    return groups.values()


def _merge(group: list[Record]) -> Record:
    if not _are_alike(group, 0):
        calls = [[r] if r.calls is None else [_step(r, i) for i in range(r.calls)] for r in group]
        return Record.of(*group[0][:2], [call.value for call in itertools.chain(*calls)])
    whole = _joined(group, None)
    return _step(whole, 0) if whole.calls == 1 else whole._replace(calls=None)


def _are_alike(group: list[Record], skipped: int) -> bool:
    def one_call(record: Record) -> Any:
        start = skipped + (record.calls is not None)
        return record.graph, [(x.shape[start:], x.dtype) for x in record.arrays]

    return all(one_call(record) == one_call(group[0]) for record in group[1:])


def _joined(group: list[Record], length: int | None) -> Record:
    """The calls along one axis. With `length`, each array begins with an axis of so many steps."""
    first, axis = group[0], int(length is not None)
    if len(group) == 1 and first.calls is None:
        return first._replace(calls=length)
    parts = [r if r.calls else r.map(lambda x: jnp.expand_dims(x, axis), 1) for r in group]
    calls = sum(record.calls or 1 for record in group) * (length or 1)
    columns = zip(*[part.arrays for part in parts], strict=True)
    arrays = [jnp.concatenate(column, axis) for column in columns]
    return first._replace(
        arrays=[x.reshape(calls, *x.shape[axis + 1 :]) for x in arrays], calls=calls
    )


def _step(record: Record, index: int, calls: int | None = None) -> Record:
    return record.map(lambda array: array[index], calls)
