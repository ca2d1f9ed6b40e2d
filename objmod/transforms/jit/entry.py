"""One trace of a jitted function, and the calls that it is right for.

A call's modules and arrays are numbered: those of the arguments first, then those of the modules
that the trace captured. An entry refers to them by number, so it keeps none of them alive.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.errors import MutationError
from objmod.core.graph import Flat, flatten
from objmod.core.jax_internals import replay_whole
from objmod.core.node import Node
from objmod.core.scope import replaying
from objmod.core.slots import Slot
from objmod.lifting.staging import StagedCall


class Unchecked(Exception):
    """A plan met array types or JAX settings for which the entry was not checked."""


class _Checked(threading.local):
    now = False


_checked = _Checked()


class Call(NamedTuple):
    arguments: Flat
    captured: Flat

    @property
    def modules(self) -> list[Node]:
        return self.arguments.modules + self.captured.modules

    @property
    def arrays(self) -> list[Any]:
        return self.arguments.arrays + self.captured.arrays

    @property
    def slots(self) -> list[Slot]:
        return self.arguments.slots + self.captured.slots


def _call_with(arguments: Flat, captured: list[Any]) -> tuple[Call, Hashable]:
    """The call, and a fingerprint of its captured modules."""
    numbers = {id(module): number for number, module in enumerate(arguments.modules)}
    flat = flatten(captured, lambda module: id(module) in numbers, allow_hidden=True)
    links = tuple(numbers[id(module)] for module in flat.kept)
    return Call(arguments, flat), (flat.graph.structure, links, tuple(map(jax.typeof, flat.arrays)))


class Entry:
    def __init__(self, name: str, staged: StagedCall, arguments: Flat, reachable: dict[int, Node]):
        given = set(map(id, arguments.modules))
        used = {id(module): module for module in [*staged.touched, *staged.outcome.kept]}
        captured = [module for module in used.values() if id(module) not in given]
        call, self._captured_fingerprint = _call_with(arguments, captured)
        self._captured = [*map(weakref.ref, captured)]
        self._reachable = {id(module): weakref.ref(module) for module in reachable.values()}
        self._pins = self._pins_of(call)

        slots = call.slots
        number_of = {slot.id: number for number, slot in enumerate(slots)}
        self.inputs = [number for number, slot in enumerate(slots) if slot.is_loose]
        self.inputs += [number_of[slot.id] for slot in staged.reads]
        self.updated = [number_of[slot.id] for slot in staged.outcome.updated]
        module_numbers = {id(module): number for number, module in enumerate(call.modules)}
        self.outcome = staged.outcome.map_modules(lambda module: module_numbers[id(module)])
        self.output_count = len(staged.out_types)
        self.is_reusable = not any(isinstance(x, jax.core.Tracer) for x in staged.constants)

        old_types = dict(zip(self.inputs, staged.in_types, strict=False))
        self.overwritten = {  # by an array of the same size, so that its memory can be donated
            number
            for number, (_, new) in zip(self.updated, staged.update_types(), strict=True)
            if (old_types[number].shape, old_types[number].dtype) == (new.shape, new.dtype)
        }
        jaxpr, constants = staged.jaxpr, staged.constants

        def function(*arrays: Any) -> list[Any]:
            # JAX calls this only for types and settings that are new to it. Plans leave those
            # checks to JAX, so if a plan led here, the call must start again on the slow path.
            if not _checked.now:
                raise Unchecked
            return replay_whole(jaxpr, *arrays, *constants)

        function.__name__ = function.__qualname__ = name
        self._function = function
        self.shardings: dict[str, Any] = {}
        self._jitted: dict[bool, Any] = {}

    def _pins_of(self, call: Call) -> list[tuple[int, int]]:
        """Which of the call's modules the function could also reach by another route."""
        pairs = enumerate(call.modules)
        known = self._reachable
        return [(n, id(m)) for n, m in pairs if id(m) in known and known[id(m)]() is m]

    @property
    def is_dead(self) -> bool:
        pinned = [self._reachable[module_id] for _, module_id in self._pins]
        return any(ref() is None for ref in self._captured + pinned)

    def match(self, arguments: Flat) -> Call | None:
        """The call, if this entry is right for arguments of the structure that it was made for."""
        captured = [ref() for ref in self._captured]
        if any(module is None for module in captured):
            return None
        try:
            call, found = _call_with(arguments, captured)
        except MutationError:
            # A module of a finished transform may linger, as in a traceback, with its tracers.
            # If the function still reaches it, a new trace will say so.
            return None
        is_same = found == self._captured_fingerprint and self._pins_of(call) == self._pins
        return call if is_same else None

    def jitted(self, donate: bool) -> Any:
        if donate not in self._jitted:
            positions = [i for i, number in enumerate(self.inputs) if number in self.overwritten]
            self._jitted[donate] = jax.jit(
                self._function, donate_argnums=positions if donate else (), **self.shardings
            )
        return self._jitted[donate]

    def run(self, call: Call, donate: bool) -> Any:
        arrays = call.arrays
        if donate:
            counts = Counter(map(id, arrays))
            for number in self.overwritten:
                if counts[id(arrays[number])] > 1:  # the other holder must keep its buffer
                    arrays[number] = jnp.copy(arrays[number])
        with replaying():
            outputs = self.apply(self.jitted(donate), arrays)
        return self.outcome.map_modules(call.modules.__getitem__).commit(outputs)

    def apply(self, jitted: Any, arrays: Sequence[Any]) -> Any:
        was, _checked.now = _checked.now, True
        try:
            return jitted(*[arrays[number] for number in self.inputs])
        finally:
            _checked.now = was
