"""Slots: where arrays are held, and how new ones are put there.

A *slot* is the position of one array in one field of one module. An array outside every module,
such as a bare argument, is *loose*: its slot has no module, and cannot be written.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from objmod.core.base.errors import BadValueError
from objmod.core.base.node import FieldId, Node
from objmod.core.scopes.scope import fields_of, write_all
from objmod.core.trees.narrowing import overflows, would_wrap, wrapping_error
from objmod.core.trees.tree import arrays_of, with_arrays

SlotId: TypeAlias = tuple[int, str, int]
Write: TypeAlias = tuple[Node, str, Any]  # a module, the name of a field, and its new value


class Slot(NamedTuple):
    module: Any
    field: str
    position: int  # among the field's arrays, or among the loose ones

    @property
    def id(self) -> SlotId:
        """What to file a slot under, since modules are not hashable."""
        return id(self.module), self.field, self.position

    @property
    def is_loose(self) -> bool:
        return self.module is None


def slot_writes(arrays: Iterable[tuple[Slot, Any]]) -> list[Write]:
    """The writes that put each array in its slot. Containers are replaced, not edited."""
    by_field: dict[FieldId, tuple[Node, dict[int, Any]]] = {}
    for (module, name, position), array in arrays:
        by_field.setdefault((id(module), name), (module, {}))[1][position] = array
    writes = []
    for (_, name), (module, new) in by_field.items():
        value = fields_of(module)[name]
        merged = (new.get(position, old) for position, old in enumerate(arrays_of(value)))
        writes.append((module, name, with_arrays(value, merged)))
    return writes


def write_slots(arrays: Iterable[tuple[Slot, Any]]) -> None:
    write_all(slot_writes(arrays))


def storable(array: Any) -> Any:
    """`array` as a module holds it: a JAX array that is not weakly typed."""
    if isinstance(array, (np.ndarray, np.generic)):
        if would_wrap(array):
            raise wrapping_error(array, f"A module cannot hold {array.dtype}")
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and overflows(array, dtype):
            raise BadValueError(
                f"A module cannot hold {array.dtype} values that overflow {dtype}.\n"
                "Bring them into range, or turn on jax_enable_x64."
            )
        return jnp.array(array)
    if getattr(array, "weak_type", False) and not isinstance(array, jax.ShapeDtypeStruct):
        return jax.lax.convert_element_type(array, array.dtype)
    return array
