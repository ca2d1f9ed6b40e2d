"""The carry of a loop.

A module in the carry that the body hands back is the caller's own object, like a captured one.
If the body hands back a new module in its place, the module is a value: it is carried as arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, subjaxprs

from objmod.core.errors import StructureError
from objmod.core.graph import Flat, flatten, unflatten, write_slots
from objmod.core.paths import first_difference, outline, refuse_escaped
from objmod.core.scope import Scope
from objmod.lifting.lift import Finished, changed_modules, finish, is_outside, refuse_reshaping
from objmod.lifting.staging import Staged, stage
from objmod.lifting.values import (
    common_dtype,
    conform,
    in_order_of,
    numbers_to_arrays,
    vary,
    varying_axes,
)


class Carry:
    def __init__(self, init: Any, transform: str):
        self.init = numbers_to_arrays(init)
        self.transform = transform
        self._by_value: set[int] = set()
        self._is_settled = True
        self._flatten()

    def _flatten(self) -> None:
        self.flat = flatten(self.init, keep=lambda module: id(module) not in self._by_value)
        self.flat.refuse_hidden()
        refuse_escaped(self.flat)
        self.arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in self.flat.arrays]

    @property
    def types(self) -> list[Any]:
        return [*map(jax.typeof, self.arrays)]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        return unflatten(self.flat.graph, arrays, self.flat.kept)

    def call(self, scope: Scope, fn: Callable[[Any], Any], arrays: Sequence[Any]) -> Any:
        """`fn(carry)`, checking what it does to modules."""
        carry = self.rebuild(arrays)
        values = flatten(carry, keep=lambda module: is_outside(scope, module)).modules
        before = flatten(values, keep=lambda module: is_outside(scope, module))
        result = fn(carry)
        refuse_reshaping(scope, self.transform)
        after = flatten(values, keep=lambda module: is_outside(scope, module))
        written = [m for m in changed_modules(scope) if id(m) in self._by_value]
        if before.graph != after.graph or [*map(id, before.arrays)] != [*map(id, after.arrays)]:
            written = values
        if written:
            raise StructureError(
                f"{self.transform} has a {type(written[0]).__name__} in its carry that is written "
                "to and also replaced by a new module.\nDo one or the other."
            )
        return result

    def stage_body(
        self, body: Callable[[Scope, Any, list[Any]], tuple[Any, Any]], types: Sequence[Any]
    ) -> Staged:
        """Stage `body(scope, carry, others) -> (carry, result)`; the carry's arrays come first.

        As in JAX, the body is traced again if the carry turns out to need another type.
        """

        def traced(scope: Scope, arrays: list[Any]) -> Finished:
            count = len(self.arrays)
            carried, others = arrays[:count], arrays[count:]
            carry, result = self.call(scope, lambda carry: body(scope, carry, others), carried)
            returned = self._accept(scope, carry)
            return finish(scope, (carried if returned is None else returned, result))

        while True:
            self._is_settled = True
            staged = stage(traced, [*self.types, *types])
            if not self._is_settled:
                self._flatten()
            elif not self._widen(staged):
                return staged

    def _accept(self, scope: Scope, carry: Any) -> list[Any] | None:
        """The arrays of the body's carry, or `None` if more modules must be carried as values."""
        carry = numbers_to_arrays(in_order_of(self.flat.graph.key[0], carry))
        flat = flatten(carry, keep=lambda module: is_outside(scope, module))
        if flat.graph == self.flat.graph and [*map(id, flat.kept)] == [*map(id, self.flat.kept)]:
            for index, (old, new) in enumerate(zip(self.types, flat.arrays, strict=True)):
                if old.shape != new.shape or common_dtype(old, jax.typeof(new)) is None:
                    raise self._mismatch(_only(self.flat, index), _only(flat, index))
            return flat.arrays
        old, new = flatten(self.init), flatten(carry)
        if old.graph != new.graph:
            raise self._mismatch(old, new)
        pairs = zip(old.modules, new.modules, strict=True)
        replaced = {id(was) for was, now in pairs if not is_outside(scope, now)}
        if replaced <= self._by_value:
            raise self._mismatch(self.flat, flat)
        self._by_value |= replaced
        self._is_settled = False
        return None

    def _mismatch(self, old: Flat, new: Flat) -> StructureError:
        path, was, now = first_difference(outline(old), outline(new)) or ("", "one type", "another")
        return StructureError(
            f"The carry{f' at {path}' * bool(path)} changed from {was} to {now} in "
            f"{self.transform}.\nReturn the structure, shapes and dtypes of `init`, with each "
            "module in its own place."
        )

    def _widen(self, staged: Staged) -> bool:
        """Give the carry and the written slots the types that come back. True if it matters."""
        out_types = staged.out_types
        before = self.types
        for index, (old, new) in enumerate(zip(before, out_types, strict=False)):
            dtype = common_dtype(old, new)
            if dtype != old.dtype or (
                old.weak_type and not new.weak_type and _narrows(staged.jaxpr)
            ):
                self.arrays[index] = jax.lax.convert_element_type(self.arrays[index], dtype)
            self.arrays[index] = vary(self.arrays[index], varying_axes(new))
        values = {slot.key: value for slot, value in zip(staged.reads, staged.values, strict=True)}
        written = zip(reversed(staged.outcome.updated), reversed(out_types), strict=False)
        varied = [
            (slot, conform(values[slot.key], new))
            for slot, new in written
            if slot.key in values and varying_axes(new) - varying_axes(jax.typeof(values[slot.key]))
        ]
        write_slots([slot for slot, _ in varied], [array for _, array in varied])
        return bool(varied) or self.types != before


def _only(flat: Flat, index: int) -> Flat:
    """`flat` with all its arrays but one made alike, so that only that one can differ."""
    blank = jax.ShapeDtypeStruct((), bool)
    return flat._replace(arrays=[x if i == index else blank for i, x in enumerate(flat.arrays)])


def _narrows(jaxpr: Any) -> bool:
    """Whether a weakly typed value yields to a narrower dtype, as a strong one would not."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "convert_element_type" and not isinstance(eqn.invars[0], Literal):
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval
            if old.weak_type and old.dtype != new.dtype and not _holds(new.dtype, old.dtype):
                return True
    return any(map(_narrows, subjaxprs(jaxpr)))


def _holds(wide: Any, narrow: Any) -> bool:
    with jax.numpy_dtype_promotion("standard"):
        return wide.itemsize >= narrow.itemsize and jnp.promote_types(wide, narrow) == wide
