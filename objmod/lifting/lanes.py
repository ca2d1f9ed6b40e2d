"""What `filter_vmap` and `filter_shard_map` share: one function run in many *lanes* at once.

A *placement* says how an array is divided among the lanes: an axis, or a partition spec. It is
`None` for an unmapped array, which must hold one value in all of them.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from objmod.core.base.errors import BadValueError, MutationError
from objmod.core.base.node import Fields, Node
from objmod.core.graphs.graph import Flat, flatten, flatten_unchecked
from objmod.core.modules.rng import Rng, fork
from objmod.core.scopes.scope import Scope
from objmod.core.scopes.slots import Slot
from objmod.core.trees.tree import copy_containers
from objmod.lifting.axes import Placements, for_each_argument
from objmod.lifting.changes import where
from objmod.lifting.lift import LiftedCall, Outputs
from objmod.lifting.records import merged
from objmod.lifting.stand_ins import stand_in


class LaneScope(Scope, abc.ABC):
    """Gives each lane its own branch of every unmapped stream, and places what comes out."""

    transform: ClassVar[str]
    option: ClassVar[str]  # as in `in_axes` and `out_axes`
    whole: ClassVar[str] = "not mapped"

    def __init__(self, prefixes: tuple[Any, Any], rng: str):
        super().__init__()
        self.in_prefix, self.out_prefix = prefixes
        self.splits = rng == "split"
        self.given = Placements([])
        self.lane: Any = None
        # For each split stream: its fields, the key that the lane began with, and its next key.
        self.forks: list[tuple[Fields, Any, Any]] = []

    def __exit__(self, *details: object) -> None:
        self.lane, self.forks = None, []
        super().__exit__(*details)

    @abc.abstractmethod
    def placement(self, given: Any) -> Any:
        """The placement that a leaf of the user's prefix stands for."""

    @abc.abstractmethod
    def overflow(self, arrays: Sequence[Any], placements: Sequence[Any]) -> list[bool]:
        """Whether each array may differ between lanes that its placement does not tell apart."""

    def lane_axis(self) -> tuple[Any, Callable[[Any], Any]]:
        """The placement that gives an array a leading axis of lanes, and how to prepare one."""
        return 0, lambda array: array

    def admit(self, module: Node, fields: Fields) -> None:
        super().admit(module, fields)
        self._split_stream(module, fields)

    def _split_stream(self, module: Node, fields: Fields) -> None:
        if self.splits and isinstance(module, Rng) and "key" in fields:
            with self.resumed():
                following, fields["key"] = fork(fields["key"], self.lane)
            self.forks.append((fields, fields["key"], following))

    def divide(self, args: Any, kwargs: Any) -> tuple[Flat, dict[int, Any]]:
        """The arguments, and the placement of each mapped array by its index."""
        given = self.given = self._assign(args, kwargs)
        flat = flatten((args, kwargs), lambda m: id(m) not in given.modules, allow_hidden=True)
        return flat, {i: p for i, p in enumerate(given.of(flat.slots)) if p is not None}

    def _assign(self, args: Any, kwargs: Any, keep: Any = None) -> Placements:
        in_prefix = for_each_argument(self.in_prefix, args)
        parts = [(in_prefix, args, f"in_{self.option}"), (0, kwargs, "keywords")]
        return Placements(parts[: 1 + bool(kwargs)], keep, self.placement)

    def run_lane(
        self, call: LiftedCall, fn: Any, flat: Flat, mapped: Mapping[int, Any], lane: Any
    ) -> list[Any]:
        """The body of `call`, for one lane. It also sets `call.placements`."""
        self.lane = lane
        args, kwargs = stand_in(self, flat, mapped, "mapped")
        for module, fields, before in [*self.overlays.values()]:
            # A stream has a stand-in if its subclass holds a mapped array, but its key may not be.
            alias = self.aliases.get(id(module))
            if alias and alias.stand_in._objmod_values is fields and "key" not in alias.hidden:
                self._split_stream(module, fields)
                before.update({"key": fields["key"]} if isinstance(module, Rng) else {})
        # The function gets its own containers, since a call uses up an `eqx.nn.State`.
        result = fn(*copy_containers(args), **copy_containers(kwargs))
        joined = self._join_streams()

        def place(outputs: Outputs) -> list[Any]:
            placements = self._placements(outputs, args, kwargs, result)
            overflows = self.overflow(outputs.arrays, placements)
            for slot, array, differs in zip(outputs.slots, outputs.arrays, overflows, strict=True):
                if differs and id(array) not in joined:
                    self.refuse_overflow(slot)
            return placements

        placement, prepare = self.lane_axis()
        call.log[:] = [record.map(prepare) for record in merged(call.log)]
        return call.finish(result, place, placement)

    def _placements(self, outputs: Outputs, args: Any, kwargs: Any, result: Any) -> list[Any]:
        is_old, entered = self.is_outside, self.given.modules
        # Assigned anew, so that arrays which the call added to an argument get its placement.
        given = self._assign(
            args, kwargs, lambda m: is_old(m) and id(self.original(m)) not in entered
        )
        parts = [(self.out_prefix, result, f"out_{self.option}")]
        returned = Placements(parts, is_old, self.placement)
        stored = set(map(id, flatten_unchecked(outputs.patches, is_old).modules))

        def placement_of(slot: Slot) -> Any:
            if slot.is_loose:
                return returned.by_slot.get(slot.id)
            if slot.id in self.given.by_slot:
                return self.given.by_slot[slot.id]
            alias = self.aliases.get(id(slot.module))
            inner = slot._replace(module=alias.stand_in) if alias else slot
            if id(inner.module) in given.modules:
                return given.by_slot.get(inner.id)
            # What is left is unmapped state, or a new module that is only returned.
            is_state = is_old(slot.module) or id(slot.module) in stored
            return None if is_state else returned.by_slot.get(slot.id)

        return [*map(placement_of, outputs.slots)]

    def _join_streams(self) -> set[int]:
        """A stream that the lanes drew from moves on by one draw. Gives the ids of those keys."""
        for fields, forked, following in self.forks:
            if fields["key"] is not forked and self.overflow([fields["key"]], [None])[0]:
                fields["key"] = following
        return {id(following) for _, _, following in self.forks}

    def refuse_overflow(self, slot: Slot) -> None:
        if slot.is_loose or not self.is_outside(slot.module):
            name = "A result" if slot.is_loose else where(self, slot.module, slot.field)
            raise BadValueError(
                f"{name} differs between the lanes of {self.transform}, but has no axis for "
                f"them.\nGive it one in out_{self.option}."
            )
        raise MutationError(
            f"{where(self, slot.module, slot.field)} is {self.whole}, but was written with a value "
            f"that differs between the lanes of {self.transform}.\nReduce it over the lanes "
            "(axis_name and jax.lax.pmean), map the module too, or return the value."
        )


def argument_name(flat: Flat, index: int) -> str:
    """An array of `(args, kwargs)`, as a user would name it."""
    return f"argument {flat.layout.paths[index].partition('.')[2]}"


def check_rng_mode(rng: Any) -> None:
    if rng not in ("split", "same"):
        raise BadValueError(f'rng is "split" (keys for each lane) or "same", not {rng!r}.')
