"""Making an entry: tracing a jitted function, and finding which later calls that serves."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from objmod.core.base.errors import MutationError
from objmod.core.base.node import Node, open_fields
from objmod.core.closures import links
from objmod.core.closures.callbacks import reachable_from_callbacks
from objmod.core.closures.paths import Paths
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.graphs.rechecks import Rechecks, collecting_rechecks
from objmod.core.jax_internals.callbacks import Kept, kept_by
from objmod.core.scopes.scope import Scope, fields_of, read_listeners
from objmod.core.trees.tree import identical, is_array, leaves_of
from objmod.lifting.axes import Placements, for_each_argument
from objmod.lifting.lift import LiftedCall
from objmod.lifting.reads import Reads
from objmod.lifting.rebinding import refusing_leaks
from objmod.lifting.staging import StagedCall
from objmod.transforms.jit.callee import Callee
from objmod.transforms.jit.entry import Call, Entry, flatten_captured
from objmod.transforms.jit.guarding import Guarding
from objmod.transforms.jit.guards import Guards
from objmod.transforms.jit.programs import Program, is_input, shared_program

_PASSED_ON = "keep_unused", "inline", "compiler_options"  # to `jax.jit`


class Obstacle(NamedTuple):
    """Why a trace serves only the call that made it."""

    cause: str
    cure: str = ""  # if it has one, every call will meet it again


class Trace(NamedTuple):
    entry: Entry
    call: Call
    obstacle: Obstacle | None
    reads_unseen_state: bool  # such as an iterator, which no guard covers


def trace(callee: Callee, args: Any, kwargs: Any) -> Trace:
    with Reads() as reads, collecting_rechecks() as rechecks:
        reads.add_call(callee.fn, args, kwargs)
        with _reads_by_workers(reads) as by_workers, refusing_leaks(reads, "filter_jit") as stages:
            staged, seen = _stage(callee, args, kwargs)
            stages.append(staged)
        changed = [x for x in [*reads.links.values()] if x.is_watched and x.has_changed()]
        # Flattened anew, since the body may have edited what a static function closes over.
        arguments = callee.flatten(args, kwargs)
        given = set(map(id, arguments.modules))
        used = {id(module): module for module in [*staged.touched, *staged.outcome.kept]}
        captured = [x for x in used.values() if id(x) not in given and not _is_own(staged, x)]
        call = Call(arguments, flatten_captured(arguments, captured), callee.leaves.statics)
        edited = _edited_meanwhile(seen, staged, call)
        kept = kept_by(staged.jaxpr)
        reads.finish(call.modules, reachable_from_callbacks(kept.rules).values())

        for_later = [*kept.callbacks, *kept.rules, *staged.outcome.graph.statics]
        held = reachable_from_callbacks(for_later)
        guarding = Guarding(reads, call.roots, held.keys())
        others = [*held.values(), *call.roots, *(call.modules if reads.uses_ids else ())]
        reachable = guarding.modules | {id(x): x for x in others if isinstance(x, Node)}
        entry = Entry(staged, call, captured, Guards(guarding.guards), reachable)
        entry.rechecks = Rechecks(rechecks, call.modules)
        entry.installed_code = frozenset(reads.started or ())
        _add_program(entry, callee, staged, call, args, kept, reads)

        link = Paths(reads).of(changed[0]) if changed else None
        obstacle = _unrouted(call, captured, guarding.modules) or _by_worker(by_workers)
        obstacle = obstacle or _passing_obstacle(link, edited, staged)
        entry.is_reusable = obstacle is None
        return Trace(entry, call, obstacle, guarding.unseen is not None)


def _is_own(staged: StagedCall, module: Node) -> bool:
    """Whether an inner transform made it, and it outlived that only as a library's skeleton."""
    return staged.scope.made_at_any_depth(module) and not flatten_unchecked(module).slots


def _passing_obstacle(link: str | None, module: str | None, staged: StagedCall) -> Obstacle | None:
    """One that the next call may not meet."""
    if link:
        return Obstacle(f"{link} changed while it was traced")
    if module:
        return Obstacle(f"another thread changed a {module} while it was traced")
    holds_tracer = any(isinstance(constant, jax.core.Tracer) for constant in staged.constants)
    return Obstacle("it closed over a traced value") if holds_tracer else None


def _stage(
    callee: Callee, args: Any, kwargs: Any
) -> tuple[StagedCall, list[tuple[Node, list[Any]]]]:
    """Also gives each module that the function touched, with what it then held but for arrays."""
    out_shardings, seen = callee.options["out_shardings"], []

    def conclude(call: LiftedCall, result: Any) -> list[Any]:
        placed = Placements([(out_shardings, result, "out_shardings")])
        if out_shardings is not None:
            _write_again(result, placed)
        outputs = call.finish(result, lambda outputs: placed.of(outputs.slots))
        seen.extend(_first_sights(call.scope))
        return outputs

    return StagedCall.of(callee.call, (callee.held, args, kwargs), {}, conclude).stage(), seen


def _write_again(result: Any, placed: Placements) -> None:
    """A module that is passed through has to be written for `out_shardings` to move it."""
    flat = flatten_unchecked(result, keep=lambda module: id(module) not in placed.modules)
    pairs = enumerate(zip(flat.slots, placed.of(flat.slots), strict=True))
    moved = [index for index, (slot, to) in pairs if not slot.is_loose and to is not None]
    flat.write({index: jnp.copy(flat.arrays[index]) for index in moved})


def _without_arrays(module: Node, fields: dict[str, Any]) -> list[Any]:
    leaves = leaves_of([*open_fields(module, fields).values()])
    opaque = [fields.get(name) for name in module._objmod_opaque]
    return [None if is_array(leaf) else leaf for leaf in leaves] + opaque


def _first_sights(scope: Scope) -> list[tuple[Node, list[Any]]]:
    """Under another transform no other thread can write to what the function sees."""
    overlays = scope.overlays.values() if scope.parent is None else ()
    return [(x.module, _without_arrays(x.module, x.before)) for x in overlays]


def _edited_meanwhile(
    seen: list[tuple[Node, list[Any]]], staged: StagedCall, call: Call
) -> str | None:
    """The class of a module that another thread has changed since the trace first touched it."""
    now = {slot.id: array for slot, array in zip(call.slots, call.arrays, strict=True)}
    for slot, old in zip(staged.reads, staged.values, strict=True):
        new = now.get(slot.id)
        if new is not old and (new is None or jax.typeof(new) != jax.typeof(old)):
            raise MutationError(
                f"{type(slot.module).__name__}.{slot.field} was given another type by another "
                "thread while om.filter_jit traced it.\nCall again, or hold a lock around both."
            )
    changed = (x for x, old in seen if not identical(old, _without_arrays(x, fields_of(x))))
    return next((type(module).__name__ for module in changed), None)


@contextlib.contextmanager
def _reads_by_workers(reads: Reads) -> Iterator[list[str]]:
    """Collects the classes of the modules that other threads read, if the code uses workers."""
    found: list[str] = []
    tracing_thread = threading.current_thread()

    def listen(module: Node) -> None:
        if reads.uses_workers and threading.current_thread() is not tracing_thread:
            found.append(type(module).__name__)

    listeners = [listen] if reads.uses_workers or reads.waiting else []
    try:
        read_listeners.extend(listeners)
        yield found
    finally:
        for listener in listeners:
            read_listeners.remove(listener)


def _by_worker(classes: list[str]) -> Obstacle | None:
    if not classes:
        return None
    return Obstacle(
        f"a worker thread reads a {classes[0]}, whose arrays become constants",
        "Read the module in the jitted function itself, and hand the thread plain values.",
    )


def _unrouted(call: Call, captured: list[Node], linked: dict[int, Node]) -> Obstacle | None:
    """A stand-in needs no route, since it lasts only as long as the transform that made it."""
    known = {*linked, *map(id, call.roots)}
    sought = [x for x in captured if id(x) not in known and not x._objmod_home.original]
    if not sought:
        return None
    routed = [x for x in call.captured.modules if id(x) in known or x._objmod_home.original]
    below = set(map(id, flatten_unchecked(routed).modules))
    if (lost := next((x for x in sought if id(x) not in below), None)) is None:
        return None
    return Obstacle(
        f"it uses a {type(lost).__name__} to which objmod finds no route",
        "Pass the module as an argument, or reach it through a variable, attribute or item.",
    )


def _add_program(
    entry: Entry,
    callee: Callee,
    staged: StagedCall,
    call: Call,
    args: Any,
    kept: Kept,
    reads: Reads,
) -> None:
    passed = [is_input(constant, call.arrays) for constant in staged.constants]
    pairs = [*zip(staged.constants, passed, strict=True)]
    # An array that a guard finds is held weakly, so that the entry goes when the array does.
    watched = {id(guard.get()) for guard in entry.guards.guards if guard.get}
    entry.constants = [
        weakref.ref(x) if id(x) in watched else _holding(x) for x, is_passed in pairs if is_passed
    ]
    options = {name: callee.options[name] for name in _PASSED_ON if name in callee.options}
    options |= _shardings(entry, callee, call, args, staged.placements)
    donated = [index for index, number in enumerate(entry.inputs) if number in entry.overwritten]
    embedded = [None if is_passed else x for x, is_passed in pairs]
    new = Program(
        callee.name, staged.jaxpr, embedded, options, tuple(donated) * callee.options["donate"]
    )
    functions = [x.holder for x in reads.links.values() if x.source is links.CODE]
    cells = {id(x) for f in functions for x in f.__closure__ or ()}
    entry.program = shared_program(new, kept, cells)


def _holding(value: Any) -> Callable[[], Any]:
    return lambda: value


def _shardings(
    entry: Entry, callee: Callee, call: Call, args: Any, outputs: list[Any]
) -> dict[str, Any]:
    """`jax.jit`'s two options. A slot that has a sharding keeps it when it is written."""
    parts = [
        (None, callee.leaves.arrays, ""),
        (for_each_argument(callee.options["in_shardings"], args), args, "in_shardings"),
    ]
    given = Placements(parts).of(call.slots)
    for index, number in enumerate(entry.updated, len(outputs) - len(entry.updated)):
        outputs[index] = given[number] if outputs[index] is None else outputs[index]
    inputs = (*[given[number] for number in entry.inputs], *[None] * len(entry.constants))
    both = {"in_shardings": inputs, "out_shardings": outputs}
    return {name: values for name, values in both.items() if any(x is not None for x in values)}
