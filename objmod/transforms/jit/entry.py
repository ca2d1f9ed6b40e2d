"""One trace of a jitted function, and the calls that it is right for.

A call's modules and arrays are numbered: those of the arguments first, then those of the modules
that the trace captured. An entry refers to them by number, so it keeps none of them alive.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node
from objmod.core.closures.walk import Reach, Walk
from objmod.core.graphs.graph import Flat, flatten
from objmod.core.jax_internals.callbacks import Kept
from objmod.core.jax_internals.jaxprs import pruned, replay_whole
from objmod.core.scopes.scope import local, replaying
from objmod.core.scopes.slots import Slot
from objmod.core.trees.narrowing import refuse_wrapping, would_wrap
from objmod.core.trees.tree import ARRAY, Branch, Skeleton
from objmod.lifting.staging import StagedCall
from objmod.transforms.jit.interrupts import uninterrupted
from objmod.transforms.jit.routes import Guard, Routes, hold, ties, unshared


class Unchecked(Exception):
    """A plan met array types or JAX settings for which the entry was not checked."""


class _Checked(threading.local):
    now = False


_checked = _Checked()
_NOTHING = flatten([])


class Call(NamedTuple):
    arguments: Flat
    captured: Flat
    roots: list[Any]  # where the entry's guards start

    @property
    def modules(self) -> list[Node]:
        return self.arguments.modules + self.captured.modules

    @property
    def arrays(self) -> list[Any]:
        return self.arguments.arrays + self.captured.arrays

    @property
    def slots(self) -> list[Slot]:
        return self.arguments.slots + self.captured.slots


def _flatten_captured(arguments: Flat, captured: list[Any]) -> tuple[Flat, Hashable]:
    """The captured modules taken apart, and their fingerprint."""
    if not captured:
        return _NOTHING, None
    numbers = {id(module): number for number, module in enumerate(arguments.modules)}
    flat = flatten(captured, lambda module: id(module) in numbers, allow_hidden=True)
    links = tuple(numbers[id(module)] for module in flat.kept)
    return flat, (flat.graph.structure, links, tuple(map(jax.typeof, flat.arrays)))


def code_in(skeletons: list[Skeleton]) -> list[Any]:
    """The code that is part of a structure: bound methods' functions, and pytrees' metadata."""
    found = []
    for form, children, _ in (pending := [x for x in skeletons if type(x) is Branch]):
        pending += [child for child in children if type(child) is Branch]
        if form.tag is jax.tree_util.PyTreeDef:
            found += form.detail.node_data()
        elif callable(form.detail):
            found.append(form.detail)
    return found


def _children(flat: Flat) -> set[int]:
    structure = flat.graph.structure
    below_root = structure.links[len(getattr(structure.root, "children", ())) :]
    return {id(flat.modules[link]) for link in below_root if link >= 0}


class Entry:
    """`own` are the roots that the jitted function supplies, and `variables` guard its own."""

    def __init__(
        self,
        name: str,
        staged: StagedCall,
        arguments: Flat,
        own: list[Any],
        variables: list[Guard],
        kept: Kept,
        vacancies: set[str],
    ):
        given = set(map(id, arguments.modules))
        used = {id(module): module for module in [*staged.touched, *staged.outcome.kept]}
        captured = [module for module in used.values() if id(module) not in given]
        flat, self._captured_fingerprint = _flatten_captured(arguments, captured)
        self._captured = [*map(weakref.ref, captured)]
        skeletons = [x for part in (arguments, flat) for *_, x in part.graph.structure.fields()]
        code = [*map(type, arguments.modules + flat.modules), *code_in(skeletons)]
        self._code = [*{id(x): x for x in code}.values()]
        call = self.call_of(own, arguments, flat)

        # A child needs no route of its own, so no data set need be searched for one.
        sought = set(map(id, captured)) - _children(flat)
        first_static = len(own) + len(self._code)
        routes = Routes(call.roots, first_static, given | used.keys(), sought)
        for_later = [*kept.callbacks, *kept.rules, *staged.outcome.graph.statics]
        held = Walk(for_later, Reach.NAMED)
        self.variables = variables
        on_statics = ties(call.roots, for_later) + unshared(call.roots, first_static)
        self.guards = [x for x in (*routes.guards(vacancies, held), on_statics) if x]
        self.settings = routes.settings()
        self.has_unseen_state = routes.has_unseen_state
        self._reachable = {n: weakref.ref(m) for n, m in (routes.reachable | held.modules).items()}
        self._pins = self._pins_of(call)
        self.has_effects = bool(staged.jaxpr.effects)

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
        self.is_reusable = not any(isinstance(x, jax.core.Tracer) for x in staged.constants)

        old_types = dict(zip(self.inputs, staged.in_types, strict=False))
        self.overwritten = {  # by an array of the same size, so that its memory can be donated
            number
            for number, (_, new) in zip(self.updated, staged.update_types(), strict=True)
            if (old_types[number].shape, old_types[number].dtype) == (new.shape, new.dtype)
        }
        jaxpr, constants = staged.jaxpr, staged.constants
        self._jaxpr = jaxpr

        def function(*arrays: Any) -> list[Any]:
            # JAX calls this only for types and settings that are new to it. Plans leave those
            # checks to JAX, so if a plan led here, the call must start again on the slow path.
            if not _checked.now:
                raise Unchecked
            return replay_whole(jaxpr, *arrays, *constants)

        function.__name__ = function.__qualname__ = name
        self._function = function
        self.options: dict[str, Any] = {}  # for `jax.jit`
        self.programs: dict[bool, Any] = {}  # by whether they donate

    def call_of(self, own: list[Any], arguments: Flat, captured: Flat) -> Call:
        statics = *arguments.graph.statics, *captured.graph.statics
        return Call(arguments, captured, [*own, *self._code, *statics])

    def _pins_of(self, call: Call) -> list[tuple[int, int]]:
        """Which of the call's modules the function could also reach by another route."""
        known = self._reachable
        pairs = enumerate(call.modules if known else ())
        return [(n, id(m)) for n, m in pairs if id(m) in known and known[id(m)]() is m]

    @property
    def captured(self) -> list[Node | None]:
        return [ref() for ref in self._captured]

    @property
    def modules(self) -> list[Node | None]:
        """The modules that the entry cannot serve without, or `None` for one that has died."""
        return self.captured + [self._reachable[n]() for _, n in self._pins]

    def call_with(self, own: list[Any], arguments: Flat) -> Call | None:
        """The call, if the captured modules are as they were."""
        captured = self.captured
        if any(module is None for module in captured):
            return None
        try:
            flat, found = _flatten_captured(arguments, captured)
        except MutationError:
            # A module of a finished transform may linger, as in a traceback, with its tracers.
            # If the function still reaches it, a new trace will say so.
            return None
        return self.call_of(own, arguments, flat) if found == self._captured_fingerprint else None

    def match(self, own: list[Any], arguments: Flat) -> Call | None:
        """The call, if this entry is right for arguments of the structure that it was made for."""
        call = self.call_with(own, arguments) if hold(self.variables, own) else None
        if call is None or self._pins_of(call) != self._pins:
            return None
        return call if all(hold(guards, call.roots) for guards in self.guards) else None

    def jitted(self, donate: bool) -> Any:
        if donate not in self.programs:
            positions = [i for i, number in enumerate(self.inputs) if number in self.overwritten]
            self.programs[donate] = jax.jit(
                self._function, donate_argnums=positions if donate else (), **self.options
            )
        return self.programs[donate]

    def run(self, call: Call, donate: bool, is_checked: bool = True) -> Any:
        """Unless the call's array types and JAX's settings were checked, may raise `Unchecked`."""
        arrays = call.arrays
        self._refuse_wrapping(call.arguments)

        def run_and_commit() -> Any:
            with contextlib.nullcontext() if local.scope is None else replaying():
                outputs = self.apply(self.jitted(donate), arrays, is_checked)
            if self._only_gives_an_array:
                return outputs[0]
            return self.outcome.map_modules(call.modules.__getitem__).commit(outputs)

        if not (donate and self.overwritten):
            return run_and_commit()
        counts = Counter(map(id, arrays))
        for number in self.overwritten:
            if counts[id(arrays[number])] > 1:  # the other holder must keep its buffer
                arrays[number] = jnp.copy(arrays[number])
        donated = [arrays[n] for n in self.overwritten if isinstance(arrays[n], jax.Array)]
        return uninterrupted(run_and_commit, lambda: any(x.is_deleted() for x in donated))

    @functools.cached_property
    def is_read(self) -> list[bool]:
        """For each input, whether the results or the effects depend on it."""
        return pruned(self._jaxpr, self.output_count, 0)[1]

    def _refuse_wrapping(self, arguments: Flat) -> None:
        """An integer that the program never reads, such as a batch's row ids, may be too large."""
        for number in self._loose:
            if would_wrap(arguments.arrays[number]) and self.is_read[number]:
                part, _, path = arguments.layout.paths[number].partition(".")
                name = "a value that the function holds" if part == "0" else f"argument {path}"
                refuse_wrapping(arguments.arrays[number], name)

    def apply(self, jitted: Any, arrays: Sequence[Any], is_checked: bool = True) -> Any:
        was, _checked.now = _checked.now, is_checked
        try:
            return jitted(*[arrays[number] for number in self.inputs])
        finally:
            _checked.now = was
