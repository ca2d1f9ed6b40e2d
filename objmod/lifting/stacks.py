"""What a scan slices and stacks: its `xs`, and all that its steps give back.

An array of `xs` is *stacked* if each step gets one slice of it. A *layer* is a module of `xs` of
which each step has its own, so that a change to its structure is one for every step to make.

A scan runs as one loop if it can. Otherwise it runs in *parts*, each a step or a loop of steps.
The parts' results, and their writes to layers, are held back and then stacked together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from objmod.core.base.errors import BadValueError, StructureError
from objmod.core.base.node import FieldId, Node, label
from objmod.core.graphs.graph import Flat, flatten, flatten_loose, flatten_unchecked
from objmod.core.graphs.outlines import Difference, first_difference
from objmod.core.scopes.scope import Scope, write_all
from objmod.core.scopes.slots import Slot, SlotId, Write, slot_writes
from objmod.core.trees.messages import describe, only_size
from objmod.core.trees.tree import arrays_of, is_array, join, leaves_of
from objmod.lifting.axes import Axes, Placements
from objmod.lifting.changes import Change, refuse_reshaping, reshapings, where
from objmod.lifting.lift import Outcome
from objmod.lifting.records import Steps
from objmod.lifting.stand_ins import stand_in
from objmod.lifting.values import in_order_of, numbers_to_arrays


class Part(NamedTuple):
    steps: int | slice  # for a slice, every array below has a leading axis
    y: Any
    rewrites: dict[FieldId, Write]  # of layers
    updates: dict[SlotId, Any]  # of stacked arrays
    kept: set[int]  # the ids of the modules that outlive the steps, and so are not stacked


def _axis(given: Any) -> int | None:
    if given is not None and (type(given) is not int or given != 0):
        raise BadValueError(
            f"An axis of filter_scan is 0, None or om.Axes(...), not {given!r}.\n"
            "To scan over another axis, move it to the front first."
        )
    return given


class Stacks:
    """The `xs` of one scan."""

    def __init__(self, xs: Any, axes: Any, length: Any):
        self._axes = axes
        given = None if type(axes) is int and _axis(axes) == 0 else self._place(xs)
        flat = self.flat = flatten(xs, given and (lambda module: id(module) not in given.modules))
        placements = given.of(flat.slots) if given else [0] * len(flat.arrays)
        self._indices = [index for index, axis in enumerate(placements) if axis == 0]
        self.arrays = {flat.slots[index].id: flat.arrays[index] for index in self._indices}
        self.length = self._length(length)
        # Each step that is run or traced sets these two.
        self.reshapes_shared = False
        self._reshaped_layers: set[int] = set()

    def _place(self, xs: Any) -> Placements:
        return Placements([(self._axes, xs, "axes")], convert=_axis)

    def _length(self, length: Any) -> Any:
        if any(isinstance(value, jax.Ref) for value in self.flat.graph.statics):
            raise BadValueError(
                "filter_scan cannot slice a jax.Ref in xs.\n"
                "Scan over jnp.arange(length) and index the Ref, or use a module's field."
            )
        lengths = {} if length is None else {_checked_length(length): "length"}
        for index in self._indices:
            array, path = self.flat.arrays[index], join("xs", self.flat.layout.paths[index])
            if not array.shape:
                raise BadValueError(
                    f"{path} is {describe(array)}, which has no axis to scan over.\n"
                    "Stack it (build layers under om.filter_vmap), reach it by closure, or give it "
                    "None in axes=om.Axes(...)."
                )
            lengths.setdefault(array.shape[0], path)
        fix = "Give the arrays of xs equal leading axes, or pass `length` if there are none."
        return only_size(lengths, "filter_scan needs one length", fix)

    def at(self, steps: int | slice) -> list[Any]:
        return [jnp.asarray(array[steps]) for array in self.arrays.values()]

    # Inside a step

    def enter(self, scope: Scope, slices: Sequence[Any]) -> Any:
        """`xs` as a step sees it."""
        flat, arrays = self.flat, [*self.flat.arrays]
        if len(slices) < len(arrays):  # a stand-in takes what is not stacked from the step before
            copied = flat.layout.above(flat.layout.owners[index].node for index in self._indices)
            for index, slot in enumerate(flat.slots):
                is_copied = not slot.is_loose and flat.layout.owners[index].node in copied
                if is_copied and slot.id not in self.arrays:
                    arrays[index] = arrays_of(scope.read(slot.module)[slot.field])[slot.position]
        replaced = dict(zip(self._indices, slices, strict=True))
        return stand_in(scope, flat.with_arrays(arrays), replaced, "scanned over")

    def leave(self, scope: Scope, x: Any, transform: str, *, may_reshape: bool) -> None:
        """Tell changes to the structure of layers from others, which need `may_reshape`."""
        layers = self._reshaped_layers = set()
        self.reshapes_shared = False
        for change in reshapings(scope):
            overlay, name, _ = change
            if self._is_layer(scope, x, change):
                layers.add(id(overlay.module))
                continue
            self.reshapes_shared = True
            held = flatten_unchecked(overlay.fields.get(name), scope.is_outside).kept
            if any(scope.original(module) is not module for module in held):
                raise StructureError(
                    f"{where(scope, overlay.module, name)} was given one of the layers in the xs "
                    "of filter_scan, which exist only as a stack.\nStore an om.clone(layer)."
                )
        if self.reshapes_shared and not may_reshape:
            refuse_reshaping(scope, transform, is_later=True, but=layers)

    def _is_layer(self, scope: Scope, x: Any, change: Change) -> bool:
        (module, _, before), name, _ = change
        is_in_xs = any(module is each for each in self.flat.modules)
        alias = scope.aliases.get(id(module))
        if not is_in_xs:
            return False
        if type(self._axes) is int:
            if not alias:
                raise _undecided(scope, module, name)
            return True
        placed = self._place(x)
        inside = alias.stand_in if alias else module
        if not alias:
            placements = set(placed.of(flatten_unchecked(inside).slots))
            if placements == {None}:
                return False
            if not placements and self._may_share():
                raise _undecided(scope, module, name)
        own = flatten_unchecked(inside, lambda m: m is not inside and scope.is_outside(m)).slots
        new = [slot for slot in own if slot.module is not inside or slot.field == name]
        old = [Slot(module, name, i) for i in range(len(arrays_of(before.get(name))))]
        if None in placed.of(new) or any(slot.id not in self.arrays for slot in old):
            raise StructureError(
                f"{where(scope, module, name)} belongs to a layer of filter_scan and changed its "
                "structure, but `axes` does not stack it.\nMake it before the scan, or hold what "
                "the layers share in a module of its own."
            )
        return True

    def _may_share(self) -> bool:
        """Whether some filter in `axes` gives `None`."""
        filters = [entry for entry in leaves_of(self._axes) if isinstance(entry, Axes)]
        return any(axis is None for entry in filters for _, axis in entry.rules)

    # After steps

    def commit(
        self, steps: int | slice, outcome: Outcome, arrays: Sequence[Any], loop: Steps | None = None
    ) -> tuple[Any, Part]:
        """Make the writes that later steps must see. Gives the carry, and all that is held back."""
        outcome.refuse_escaped_closures()
        count = len(arrays) - len(outcome.updated)
        (carry, y), rewrites = outcome._replace(updated=[]).effects(arrays[:count])
        updates = [*zip(outcome.updated, arrays[count:], strict=True)]
        held = {(id(w[0]), w[1]): w for w in rewrites if id(w[0]) in self._reshaped_layers}
        shared = [write for write in rewrites if id(write[0]) not in self._reshaped_layers]
        write_all(shared + slot_writes(pair for pair in updates if pair[0].id not in self.arrays))
        outcome.pass_records_on(arrays, loop)
        kept = set(map(id, outcome.kept))
        stored = flatten_unchecked([value for _, _, value in shared], lambda m: id(m) in kept)
        rows = {slot.id: array for slot, array in updates if slot.id in self.arrays}
        return carry, Part(steps, y, held, rows, kept | set(map(id, stored.modules)))

    def stack(self, parts: Sequence[Part]) -> Any:
        """Make the writes that `parts` held back, and give their `ys`. They cover `xs` in order."""
        rewrites = {key: write for part in parts for key, write in part.rewrites.items()}
        slots = [slot for slot in self.flat.slots if any(slot.id in p.updates for p in parts)]
        kept = set.intersection(*[part.kept for part in parts])
        order = flatten_loose(parts[0].y).graph.structure.root

        def flatten_part(part: Part, y: Any) -> Flat:
            values = [part.rewrites[k][2] if k in part.rewrites else "unchanged" for k in rewrites]
            same = {s.id: self.arrays[s.id][part.steps] for s in slots if s.id not in part.updates}
            rows = map((same | part.updates).get, [slot.id for slot in slots])
            return flatten([in_order_of(order, y), *values, *rows], lambda m: id(m) in kept)

        flats = [flatten_part(part, part.y) for part in parts]
        if not all(flat.is_like(flats[0]) for flat in flats):
            flats = [flatten_part(part, numbers_to_arrays(part.y)) for part in parts]
        rest = self.length - 1
        blocks = [
            flat.with_arrays(jnp.asarray(x)[None] for x in flat.arrays)
            if type(part.steps) is int
            # Only a number has no axis yet. It stands for each step but the first.
            else flat.with_arrays(x if x.ndim else jnp.full(rest, x) for x in flat.arrays)
            for part, flat in zip(parts, flats, strict=True)
        ]
        fields = [(module, name) for module, name, _ in rewrites.values()]
        _refuse_unlike(blocks, fields + [(slot.module, slot.field) for slot in slots])
        columns = zip(*[block.arrays for block in blocks], strict=True)
        ys, *values = blocks[0].rebuild(map(jnp.concatenate, columns))
        writes = [(*field, value) for field, value in zip(fields, values, strict=False)]
        write_all(writes + slot_writes(zip(slots, values[len(fields) :], strict=True)))
        return ys


def _undecided(scope: Scope, module: Node, name: str) -> StructureError:
    return StructureError(
        f"{where(scope, module, name)} was written in filter_scan, but its module has no arrays, "
        "which would tell a stack of layers from one module for all steps.\nFor one module, reach "
        "it by closure and not through xs. For layers, pass axes=om.Axes({...: 0})."
    )


def _refuse_unlike(blocks: Sequence[Flat], fields: Sequence[tuple[Node, str]]) -> None:
    """Each of `blocks` is a list: `y`, and then a value for each of `fields`."""
    first, *others = [
        block.with_arrays(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in block.arrays)
        for block in blocks
    ]
    for other in others:
        shapes = [[array.shape for array in flat.arrays] for flat in (first, other)]
        if not other.is_like(first) or shapes[0] != shapes[1]:
            path, was, now = first_difference(first, other) or Difference("0")
            position, _, inner = path.partition(".")
            name = ["y", *[label(*field) for field in fields]][int(position)]
            raise StructureError(
                f"{join(name, inner)} is {was} in one step of filter_scan and {now} in another, "
                "so it cannot be stacked.\nGive it the same structure and shapes in every step."
            )


def _checked_length(length: Any) -> Any:
    if jax.export.is_symbolic_dim(length):
        return length
    is_number = isinstance(length, int | float | np.number) or (
        is_array(length) and not length.shape
    )
    if not is_number or isinstance(length, jax.core.Tracer) or length < 0 or length != int(length):
        raise BadValueError(
            f"The length of filter_scan is a whole number that is not traced, not "
            f"{describe(length)}.\nFor a traced count, use om.filter_fori_loop."
        )
    return int(length)
