"""What `filter_vmap` and `filter_shard_map` share: one function run in many *lanes* at once.

A *placement* says how an array is divided among the lanes: an axis, or a partition spec. It is
`None` for an unmapped array, which must hold one value in all of them.
"""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from objmod.core.errors import BadValueError, MutationError
from objmod.core.graph import Flat, Slot, flatten
from objmod.core.node import Fields, Node
from objmod.core.paths import layout_of, refuse_escaped
from objmod.core.rng import Rng, fork
from objmod.core.scope import Scope
from objmod.lifting.axes import Assignment, for_each_argument
from objmod.lifting.lift import Finished, finish, is_outside, original, stand_in, where


class LaneScope(Scope, abc.ABC):
    """Gives each lane its own branch of every unmapped stream, and places what comes out."""

    transform: ClassVar[str]
    option: ClassVar[str]  # as in `in_axes` and `out_axes`
    whole: ClassVar[str] = "not mapped"

    def __init__(self, trees: tuple[Any, Any], rng: str):
        super().__init__()
        self.in_tree, self.out_tree = trees
        self.splits = rng == "split"
        self.given = Assignment([])
        self.lane: Any = None
        self.forks: list[tuple[Fields, Any, Any]] = []

    def __exit__(self, *details: object) -> None:
        self.lane, self.forks = None, []
        super().__exit__(*details)

    @abc.abstractmethod
    def placement(self, entry: Any) -> Any:
        """The placement that an entry of the user's options stands for."""

    @abc.abstractmethod
    def overflow(self, arrays: Sequence[Any], placements: Sequence[Any]) -> list[bool]:
        """Whether each array may differ between lanes that its placement does not tell apart."""

    def admit(self, module: Node, fields: Fields) -> None:
        super().admit(module, fields)
        if self.splits and isinstance(module, Rng) and "key" in fields:
            with self.resumed():
                following, fields["key"] = fork(fields["key"], self.lane)
            self.forks.append((fields, fields["key"], following))

    def divide(self, args: Any, kwargs: Any) -> tuple[Flat, dict[int, Any]]:
        """The arguments, and the placement of each mapped array by its index."""
        given = self.given = self._assign(args, kwargs)
        flat = flatten((args, kwargs), keep=lambda module: id(module) not in given.modules)
        refuse_escaped(flat)
        return flat, {i: p for i, p in enumerate(given.for_slots(flat.slots())) if p is not None}

    def _assign(self, args: Any, kwargs: Any, keep: Any = None) -> Assignment:
        in_tree = for_each_argument(self.in_tree, args)
        parts = [(in_tree, args, f"in_{self.option}"), (0, kwargs, "keywords")]
        return Assignment(parts[: 1 + bool(kwargs)], keep, self.placement)

    def call(
        self, fn: Any, flat: Flat, mapped: Mapping[int, Any], lane: Any
    ) -> tuple[Finished, list[Any]]:
        """Run one lane. Gives what it did, and the placement of each of its arrays."""
        self.lane = lane
        args, kwargs = stand_in(self, flat, mapped, "mapped")
        result = fn(*args, **kwargs)
        joined = self._join_streams()
        finished = finish(self, result)
        slots = finished.slots()
        placements = self._place(finished, slots, args, kwargs, result)
        overflows = self.overflow(finished.arrays, placements)
        for slot, array, overflows_here in zip(slots, finished.arrays, overflows, strict=True):
            if overflows_here and id(array) not in joined:
                self.refuse_overflow(slot)
        return finished, placements

    def _place(
        self, finished: Finished, slots: list[Slot | None], args: Any, kwargs: Any, result: Any
    ) -> list[Any]:
        is_old = functools.partial(is_outside, self)
        # Assigned anew, so that arrays which the call added to an argument get its placement.
        given = self._assign(
            args, kwargs, lambda m: is_old(m) and id(original(self, m)) not in self.given.modules
        )
        parts = [(self.out_tree, result, f"out_{self.option}")]
        returned = Assignment(parts, is_old, self.placement)
        loose = iter(returned.loose)
        held = {id(module) for module in flatten(finished.patches, keep=is_old).modules}

        def placement_of(slot: Slot) -> Any:
            alias = self.aliases.get(id(slot.module))
            inner = slot._replace(module=alias.stand_in) if alias else slot
            if slot.key in self.given.by_slot:
                return self.given.by_slot[slot.key]
            if id(inner.module) in given.modules:
                return given.by_slot.get(inner.key)
            is_held = is_old(slot.module) or id(slot.module) in held
            return None if is_held else returned.by_slot.get(slot.key)

        return [placement_of(slot) if slot else next(loose) for slot in slots]

    def _join_streams(self) -> set[int]:
        """A stream that the lanes drew from moves on by one draw. Gives the ids of those keys."""
        for fields, forked, following in self.forks:
            if fields["key"] is not forked and self.overflow([fields["key"]], [None])[0]:
                fields["key"] = following
        return {id(following) for _, _, following in self.forks}

    def refuse_overflow(self, slot: Slot | None) -> None:
        if slot is None or not is_outside(self, slot.module):
            name = "A result" if slot is None else where(self, slot.module, slot.field)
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
    return f"argument {layout_of(flat.graph).paths[index].partition('.')[2]}"


def check_rng_mode(rng: Any) -> None:
    if rng not in ("split", "same"):
        raise BadValueError(f'rng is "split" (keys for each lane) or "same", not {rng!r}.')
