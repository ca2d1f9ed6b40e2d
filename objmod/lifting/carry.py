"""The carry of a loop.

A module in the carry that the body hands back is the caller's own object, like a captured one.
If the body hands back a new module in its place, the module is a value: it is carried as arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.base.errors import StructureError
from objmod.core.graphs.graph import Flat, flatten, flatten_unchecked
from objmod.core.graphs.outlines import Difference, first_difference
from objmod.core.jax_internals.array_types import varying_axes
from objmod.core.jax_internals.reading import weak_conversions
from objmod.core.scopes.scope import Scope
from objmod.core.scopes.slots import write_slots
from objmod.core.trees.tree import identical
from objmod.lifting.changes import COPY_IN_PLACE, changes
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall
from objmod.lifting.values import common_dtype, in_order_of, numbers_to_arrays, vary


class Carry:
    def __init__(self, init: Any, transform: str):
        self.init = numbers_to_arrays(init)
        self.transform = transform
        self._by_value: set[int] = set()
        self._is_settled = True
        self._flatten()

    def _flatten(self) -> None:
        self.flat = flatten(self.init, keep=lambda module: id(module) not in self._by_value)
        self.arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in self.flat.arrays]

    @property
    def types(self) -> list[Any]:
        return [*map(jax.typeof, self.arrays)]

    def call(self, scope: Scope, fn: Callable[[Any], Any], arrays: Sequence[Any]) -> Any:
        """`fn(carry)`, checking that it writes to no module that is carried as a value."""
        carry = self.flat.rebuild(arrays)
        values = flatten_unchecked(carry, scope.is_outside).modules
        before = flatten_unchecked(values, scope.is_outside)
        result = fn(carry)
        after = flatten_unchecked(values, scope.is_outside)
        changed = [change.overlay.module for change in changes(scope)]
        written = [module for module in changed if id(module) in self._by_value]
        if before.graph != after.graph or not identical(before.arrays, after.arrays):
            written = values
        if written:
            raise StructureError(
                f"{self.transform} has a {type(written[0]).__name__} in its carry that is written "
                f"to and also replaced by a new module.\nDo one or the other. {COPY_IN_PLACE}"
            )
        return result

    def stage_body(
        self, body: Callable[[Scope, Any, list[Any]], tuple[Any, Any]], types: Sequence[Any]
    ) -> StagedCall:
        """Stage `body(scope, carry, others) -> (carry, result)`; the carry's arrays come first.

        As in JAX, the body is traced again if the carry turns out to need another type.
        """

        def traced(call: LiftedCall, arrays: list[Any]) -> list[Any]:
            scope, count = call.scope, len(self.arrays)
            carried, others = arrays[:count], arrays[count:]
            carry, result = self.call(scope, lambda carry: body(scope, carry, others), carried)
            returned = self._accept(scope, carry)
            return call.finish((carried if returned is None else returned, result))

        while True:
            self._is_settled = True
            staged = StagedCall(traced).stage([*self.types, *types])
            if not self._is_settled:
                self._flatten()
            elif not self._widen(staged):
                return staged

    def _accept(self, scope: Scope, carry: Any) -> list[Any] | None:
        """The arrays of the body's carry, or `None` if more modules must be carried as values."""
        carry = numbers_to_arrays(in_order_of(self.flat.graph.structure.root, carry))
        flat = flatten_unchecked(carry, scope.is_outside)
        if flat.is_like(self.flat):
            for index, (old, new) in enumerate(zip(self.types, flat.arrays, strict=True)):
                if old.shape != new.shape or common_dtype(old, jax.typeof(new)) is None:
                    raise self._mismatch(_only(self.flat, index), _only(flat, index))
            return flat.arrays
        old, new = flatten_unchecked(self.init), flatten_unchecked(carry)
        if old.graph != new.graph:
            raise self._mismatch(old, new)
        pairs = zip(old.modules, new.modules, strict=True)
        replaced = {id(was) for was, now in pairs if not scope.is_outside(now)}
        if replaced <= self._by_value:
            raise self._mismatch(self.flat, flat)
        self._by_value |= replaced
        self._is_settled = False
        return None

    def _mismatch(self, old: Flat, new: Flat) -> StructureError:
        path, was, now = first_difference(old, new) or Difference()
        return StructureError(
            f"The carry{f' at {path}' * bool(path)} changed from {was} to {now} in "
            f"{self.transform}.\nReturn the structure, shapes and dtypes of `init`, with each "
            "module in its own place." + f"\n{COPY_IN_PLACE}" * (not identical(old.kept, new.kept))
        )

    def _widen(self, staged: StagedCall) -> bool:
        """Give the carry and the written slots the types that come back. True if any changed."""
        before = self.types
        for index, (old, new) in enumerate(zip(before, staged.out_types, strict=False)):
            dtype, turns_strong = common_dtype(old, new), old.weak_type and not new.weak_type
            if dtype != old.dtype or (turns_strong and _narrows(staged.jaxpr)):
                self.arrays[index] = jax.lax.convert_element_type(self.arrays[index], dtype)
            self.arrays[index] = vary(self.arrays[index], varying_axes(new))
        values = {slot.id: value for slot, value in zip(staged.reads, staged.values, strict=True)}
        varied = [
            (slot, vary(values[slot.id], varying_axes(new)))
            for slot, new in staged.update_types()
            if slot.id in values and varying_axes(new) - varying_axes(jax.typeof(values[slot.id]))
        ]
        write_slots(varied)
        return bool(varied) or self.types != before


def _only(flat: Flat, index: int) -> Flat:
    """`flat` with all its arrays but one made alike, so that only that one can differ."""
    blank = jax.ShapeDtypeStruct((), bool)
    return flat.with_arrays(x if i == index else blank for i, x in enumerate(flat.arrays))


def _narrows(jaxpr: Any) -> bool:
    """Whether a weakly typed value yields to a narrower dtype, as a strong one would not."""
    with jax.numpy_dtype_promotion("standard"):
        pairs = weak_conversions(jaxpr)
        return any(b.itemsize < a.itemsize or jnp.promote_types(a, b) != b for a, b in pairs)
