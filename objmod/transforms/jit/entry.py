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
from objmod.core.graph import Flat, Slot, flatten
from objmod.core.node import Node
from objmod.core.paths import refuse_escaped
from objmod.core.scope import replaying
from objmod.lifting.staging import Staged, replay_whole


class Unchecked(Exception):
    """The fast path met array types or JAX settings for which the entry was not checked."""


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

    def slots(self) -> list[Slot | None]:
        return self.arguments.slots() + self.captured.slots()


def _call_with(arguments: Flat, captured: list[Any]) -> tuple[Call, Hashable]:
    numbers = {id(module): number for number, module in enumerate(arguments.modules)}
    flat = flatten(captured, keep=lambda module: id(module) in numbers)
    refuse_escaped(flat)
    links = tuple(numbers[id(module)] for module in flat.kept)
    return Call(arguments, flat), (flat.graph.key, links, tuple(map(jax.typeof, flat.arrays)))


class Entry:
    def __init__(self, name: str, staged: Staged, arguments: Flat, reachable: dict[int, Node]):
        given = set(map(id, arguments.modules))
        used = {id(module): module for module in [*staged.touched, *staged.outcome.kept]}
        captured = [module for key, module in used.items() if key not in given]
        call, self._captured_key = _call_with(arguments, captured)
        self._captured = [*map(weakref.ref, captured)]
        self._reachable = {key: weakref.ref(module) for key, module in reachable.items()}
        self._pins = self._pins_of(call)

        slots = call.slots()
        number_of = {slot.key: number for number, slot in enumerate(slots) if slot}
        self.inputs = [number for number, slot in enumerate(slots) if slot is None]
        self.inputs += [number_of[slot.key] for slot in staged.reads]
        self.updated = [number_of[slot.key] for slot in staged.outcome.updated]
        module_numbers = {id(module): number for number, module in enumerate(call.modules)}
        self.outcome = staged.outcome.map_modules(lambda module: module_numbers[id(module)])
        self.output_count = len(staged.out_types)
        self.is_reusable = not any(isinstance(x, jax.core.Tracer) for x in staged.constants)

        types = dict(zip(self.inputs, [v.aval for v in staged.jaxpr.invars], strict=False))
        written = zip(reversed(self.updated), reversed(staged.out_types), strict=False)
        self.overwritten = {
            number
            for number, new in written
            if (types[number].shape, types[number].dtype) == (new.shape, new.dtype)
        }
        jaxpr, constants = staged.jaxpr, staged.constants

        def function(*arrays: Any) -> list[Any]:
            # JAX calls this only when it has not seen these types and settings before.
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
        pinned = [self._reachable[key] for _, key in self._pins]
        return any(ref() is None for ref in self._captured + pinned)

    def match(self, arguments: Flat) -> Call | None:
        """The call, if this entry is right for arguments of the structure that it was made for."""
        captured = [ref() for ref in self._captured]
        if any(module is None for module in captured):
            return None
        try:
            call, key = _call_with(arguments, captured)
        except MutationError:
            # A module of a finished transform may linger, as in a traceback, with its tracers.
            # If the function still reaches it, a new trace will say so.
            return None
        return call if key == self._captured_key and self._pins_of(call) == self._pins else None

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
