"""One trace of a jitted function, and the calls that it is right for.

A call's modules and arrays are numbered: those of the arguments first, then those of the modules
that the trace captured. An entry refers to them by number, so it keeps none of them alive.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node
from objmod.core.closures.fingerprints import Identity
from objmod.core.graphs.graph import Flat, flatten
from objmod.core.graphs.rechecks import Rechecks
from objmod.core.jax_internals.keys import is_key_type
from objmod.core.scopes.scope import local, replaying
from objmod.core.scopes.slots import Slot
from objmod.core.scopes.threads import donating
from objmod.core.trees.narrowing import refuse_wrapping, would_wrap
from objmod.core.trees.tree import ARRAY
from objmod.lifting.staging import StagedCall
from objmod.transforms.jit.guards import Guards
from objmod.transforms.jit.interrupts import uninterrupted
from objmod.transforms.jit.programs import Program, checked

_NOTHING = flatten([])


class Call(NamedTuple):
    arguments: Flat
    captured: Flat
    own: list[Any]  # the static values that the jitted function holds

    @property
    def roots(self) -> list[Any]:
        """Where an entry's guards start."""
        return [*self.own, *self.arguments.graph.statics, *self.captured.graph.statics]

    @property
    def modules(self) -> list[Node]:
        return self.arguments.modules + self.captured.modules

    @property
    def arrays(self) -> list[Any]:
        return self.arguments.arrays + self.captured.arrays

    @property
    def slots(self) -> list[Slot]:
        return self.arguments.slots + self.captured.slots


def flatten_captured(arguments: Flat, captured: list[Any]) -> Flat:
    if not captured:
        return _NOTHING
    given = set(map(id, arguments.modules))
    return flatten(captured, lambda module: id(module) in given, allow_hidden=True)


def _captured_fingerprint(call: Call) -> Hashable:
    if (flat := call.captured) is _NOTHING:
        return None
    numbers = {id(module): number for number, module in enumerate(call.arguments.modules)}
    links = tuple(numbers[id(module)] for module in flat.kept)
    return flat.graph.structure, links, tuple(map(jax.typeof, flat.arrays))


class Entry:
    """`captured` are the modules that the trace used and was not given. `reachable` are those that
    it could also reach by another route than as an argument."""

    program: Program
    is_reusable: bool
    rechecks: Rechecks
    installed_code: frozenset[CodeType]  # that which ran
    constants: list[Callable[[], Any]]  # each gives one more input of the program

    def __init__(
        self,
        staged: StagedCall,
        call: Call,
        captured: list[Node],
        guards: Guards,
        reachable: dict[int, Node],
    ):
        self.guards = guards
        self._captured = [*map(weakref.ref, captured)]
        self._captured_fingerprint = _captured_fingerprint(call)
        self._reachable = {number: weakref.ref(module) for number, module in reachable.items()}
        self._pins = self._pins_of(call)

        slots = call.slots
        number_of = {slot.id: number for number, slot in enumerate(slots)}
        self._loose = [number for number, slot in enumerate(slots) if slot.is_loose]
        self.inputs = self._loose + [number_of[slot.id] for slot in staged.reads]
        self.updated = [number_of[slot.id] for slot in staged.outcome.updated]
        module_numbers = {id(module): number for number, module in enumerate(call.modules)}
        self.outcome = staged.outcome.map_modules(lambda module: module_numbers[id(module)])
        self.output_count = len(staged.out_types)
        is_array_alone = self.output_count == 1 and self.outcome.result_skeleton is ARRAY
        self._only_gives_an_array = is_array_alone and not self.outcome.patched

        old_types = dict(zip(self.inputs, staged.in_types, strict=False))
        self.overwritten = {  # by an array of the same size, so that its memory can be donated
            number
            for number, (_, new) in zip(self.updated, staged.update_types(), strict=True)
            if (old_types[number].shape, old_types[number].dtype) == (new.shape, new.dtype)
            if not is_key_type(new)
        }

    def _pins_of(self, call: Call) -> list[tuple[int, int]]:
        """Which of the call's modules the function could also reach by another route."""
        known = self._reachable
        pairs = enumerate(call.modules if known else ())
        return [(n, id(m)) for n, m in pairs if id(m) in known and known[id(m)]() is m]

    @property
    def captured(self) -> list[Node | None]:
        return [ref() for ref in self._captured]

    @property
    def needs(self) -> list[Any]:
        """The objects that the entry cannot serve without, and fingerprints that refer to such."""
        modules = self.captured + [self._reachable[n]() for _, n in self._pins]
        return [*map(Identity, modules), *[guard.expected for guard in self.guards.guards]]

    def match(self, own: list[Any], arguments: Flat) -> Call | None:
        """The call, if this entry is right for arguments of the structure that it was made for."""
        captured = self.captured
        if any(module is None for module in captured):
            return None
        try:
            call = Call(arguments, flatten_captured(arguments, captured), own)
        except MutationError:
            # A module of a finished transform may linger, as in a traceback, with its tracers.
            # If the function still reaches it, a new trace will say so.
            return None
        is_alike = _captured_fingerprint(call) == self._captured_fingerprint
        is_right = is_alike and self._pins_of(call) == self._pins and self.guards.hold(call.roots)
        return call if is_right and self.rechecks.hold(call.modules) else None

    def run(self, call: Call, donate: bool, is_checked: bool = True) -> Any:
        """Unless the call's array types and JAX's settings were checked, may raise `Unchecked`."""
        arrays, program = call.arrays, self.program
        self._refuse_wrapping(call.arguments)

        def run_and_commit() -> Any:
            with contextlib.nullcontext() if local.scope is None else replaying():
                outputs = program.with_keys(self.apply(program.jitted(donate), arrays, is_checked))
            if self._only_gives_an_array:
                return outputs[0]
            return self.outcome.map_modules(call.modules.__getitem__).commit(outputs)

        if not (donate and self.overwritten):
            return run_and_commit()
        counts = Counter(map(id, [*arrays, *[get() for get in self.constants]]))
        for number in self.overwritten:
            if counts[id(arrays[number])] > 1:  # the other holder must keep its buffer
                arrays[number] = jnp.copy(arrays[number])
        donated = [arrays[n] for n in self.overwritten if isinstance(arrays[n], jax.Array)]
        with donating():
            return uninterrupted(run_and_commit, lambda: any(x.is_deleted() for x in donated))

    def _refuse_wrapping(self, arguments: Flat) -> None:
        """An integer that the program never reads, such as a batch's row ids, may be too large."""
        for number in self._loose:
            if would_wrap(arguments.arrays[number]) and self.program.is_read[number]:
                part, _, path = arguments.layout.paths[number].partition(".")
                name = "a value that the function holds" if part == "0" else f"argument {path}"
                refuse_wrapping(arguments.arrays[number], name)

    def apply(self, jitted: Any, arrays: Sequence[Any], is_checked: bool = True) -> Any:
        inputs = [arrays[number] for number in self.inputs] + [get() for get in self.constants]
        was, checked.now = checked.now, is_checked
        try:
            return jitted(*inputs)
        finally:
            checked.now = was
