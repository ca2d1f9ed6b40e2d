"""The one way in which every transform is lifted from pytrees to modules.

A `LiftedCall` runs the user's function in a `Scope`, inside JAX's own transform. It then reduces
all that happened to a static `Outcome` and a flat list of arrays. The arrays leave JAX's transform
as ordinary outputs, and `commit` makes the writes and the result.

An *update* puts a new array in an existing slot. Any other change to a field is a *rewrite*,
and travels in a *patch*: a blank module of the same class that holds just those fields.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from objmod.core.base.errors import StructureError
from objmod.core.base.node import NO_MARKS, Node, blank
from objmod.core.closures.fingerprints import parts_within
from objmod.core.graphs.graph import GraphDef, flatten, flatten_loose, unflatten
from objmod.core.graphs.layout import ROOT
from objmod.core.jax_internals.traces import any_escaped
from objmod.core.scopes.scope import Scope, here, refuse_escaped_fields, write_all
from objmod.core.scopes.slots import Slot, Write, slot_writes, storable
from objmod.core.trees.tree import Skeleton, Static, skeleton_leaves
from objmod.lifting.changes import changes
from objmod.lifting.records import Record, Steps, arrays_in, log, refilled, repeated
from objmod.lifting.stand_ins import refuse_edits_through_aliases


class Outcome(NamedTuple):
    """What a function did. Its arrays are those of `graph`, of `records`, then of `updated`."""

    graph: GraphDef  # of the pair (result, patches)
    kept: list[Any]  # the modules from outside that `graph` refers to
    patched: list[Any]  # the module that each patch is for
    updated: list[Slot]
    records: list[Record]  # with `None` for each array

    @property
    def result_skeleton(self) -> Skeleton:
        result, _ = self.graph.structure.root.children
        return result

    def commit(self, arrays: Sequence[Any], steps: Steps | None = None) -> Any:
        self.refuse_escaped_closures()
        result, writes = self.effects(arrays)
        write_all(writes)
        self.pass_records_on(arrays, steps)
        return result

    def pass_records_on(self, arrays: Sequence[Any], steps: Steps | None = None) -> None:
        if self.records:
            start = len(arrays) - len(self.updated) - len(arrays_in(self.records))
            records = refilled(self.records, arrays[start:])
            log(records if steps is None else repeated(records, steps))

    def effects(self, arrays: Sequence[Any]) -> tuple[Any, list[Write]]:
        """The result, and the writes to make. Raises if one would store an escaped tracer."""
        count = len(arrays) - len(self.updated)
        result, patches = unflatten(self.graph, arrays[:count], self.kept)
        writes = slot_writes(zip(self.updated, arrays[count:], strict=True))
        for module, patch in zip(self.patched, patches, strict=True):
            writes += [(module, name, value) for name, value in patch._objmod_values.items()]
        if any_escaped(arrays):
            for module, name, value in writes:
                refuse_escaped_fields(module, {name: value})
        return result, writes

    def refuse_escaped_closures(self) -> None:
        """Raise if a module holds a function that closes over a tracer of a finished transform."""
        escaped = [callable(x) and any_escaped(parts_within(x)) for x in self.graph.statics]
        statics = (
            (node, path)
            for node, name, skeleton in self.graph.structure.fields()
            for path, leaf in skeleton_leaves(skeleton, name)
            if type(leaf) is Static
        )
        for node, path in itertools.compress(statics, escaped) if any(escaped) else ():
            if node != ROOT:
                raise StructureError(
                    f"{self.graph.layout.classes[node].__name__}.{path} is a function that closes "
                    "over a traced value, so it cannot leave the transform.\nHold the value in an "
                    "array field; for an optimizer's settings, use optax.inject_hyperparams."
                )

    def map_modules(self, fn: Callable[[Any], Any]) -> "Outcome":
        updated = [Slot(fn(module), name, position) for module, name, position in self.updated]
        kept, patched = [*map(fn, self.kept)], [*map(fn, self.patched)]
        return Outcome(self.graph, kept, patched, updated, self.records)


class Outputs(NamedTuple):
    """The arrays that leave a call. This holds tracers, so it must stay inside the transform."""

    arrays: list[Any]
    slots: list[Slot]  # each in a module from outside, in a new module, or loose
    patches: list[Node]


class LiftedCall:
    """One call of a user's function through a JAX transform.

        call = LiftedCall.of(fn, args, kwargs)          # outside JAX's transform
        arrays = jax_transform(call.run)(call.inputs)
        return call.commit(arrays)

    A transform that needs more gives its own `body(call, *inputs)`, which ends in `call.finish`.
    """

    outcome: Outcome  # set by `finish`
    placements: list[Any]  # likewise: the axis or sharding of each output, if it was asked for

    def __init__(self, body: Callable[..., Any], inputs: Any = (), scope: Scope | None = None):
        self.body = body
        self.inputs = inputs
        self.scope = scope or Scope()
        self.log: list[Record] = []
        self.scope.log = self.log

    @classmethod
    def of(cls, fn: Any, args: Any, kwargs: Any, conclude: Any = None) -> Self:
        """`fn(*args, **kwargs)`, as a function of the loose arrays among the arguments.

        If `conclude(call, result)` is given, it runs in place of `call.finish(result)`.
        """
        flat = flatten_loose((args, kwargs))

        def body(call: LiftedCall, arrays: Sequence[Any]) -> list[Any]:
            args, kwargs = flat.rebuild(arrays)
            return (conclude or LiftedCall.finish)(call, fn(*args, **kwargs))

        return cls(body, flat.arrays)

    def run(self, *inputs: Any) -> Any:
        """Call this inside JAX's transform."""
        return self.scope.run(self.body, self, *inputs)

    def finish(
        self, result: Any, place: Callable[[Outputs], list[Any]] | None = None, lanes: Any = None
    ) -> list[Any]:
        """Note what the function did, and give the arrays that must leave JAX's transform.

        `place` gives the placement of each, but for the records' arrays, which all get `lanes`.
        """
        scope = self.scope
        refuse_edits_through_aliases(scope)
        updated, updates, patched, patches = [], [], [], {}
        for overlay, name, arrays in changes(scope):
            module = overlay.module
            if arrays is not None:
                updated += [Slot(module, name, position) for position in arrays]
                updates += map(storable, arrays.values())
                continue
            if id(overlay) not in patches:
                patches[id(overlay)] = blank(type(module), here())
                patched.append(module)
            patches[id(overlay)]._objmod_values[name] = overlay.fields.get(name, NO_MARKS)
        patches = [*patches.values()]
        flat = flatten((result, patches), scope.is_outside, allow_hidden=True)
        kept, recorded = [*map(scope.original, flat.kept)], arrays_in(self.log)
        records = refilled(self.log, itertools.repeat(None))
        self.outcome = Outcome(flat.graph, kept, patched, updated, records)
        if place is not None:
            targets = dict(zip(map(id, patches), patched, strict=True))
            slots = [s._replace(module=targets.get(id(s.module), s.module)) for s in flat.slots]
            self.placements = place(Outputs(flat.arrays + updates, slots + updated, patches))
            self.placements[len(flat.arrays) : len(flat.arrays)] = [lanes] * len(recorded)
        return flat.arrays + recorded + updates

    def commit(self, arrays: Sequence[Any], steps: Steps | None = None) -> Any:
        """Make the writes, all or none, and give the result. Call this outside JAX's transform."""
        return self.outcome.commit(arrays, steps)


def atomically(fn: Callable[[], Any]) -> Any:
    """Run `fn` under no JAX transform; its writes are made together, or not at all."""
    call = LiftedCall(lambda call: call.finish(fn()))
    return call.commit(call.run())
