"""Writing a *plan*: the code that one would write by hand to repeat a call on the same modules.

For a model with a mode and a counter, where `v0` is the dict of its fields, it is roughly this:

    def plan(args, kwargs):
        try:
            if len(args) != 2 or kwargs: return MISS
            [model, x] = args
            if model is not v1() or x.aval != v2: return MISS
            if v0['training'] is not v3: return MISS
            outputs = v4(x, v0['weight'], v0['calls'])
        except MISSES:
            return MISS
        [_, v0['calls']] = outputs
        return outputs[0]

The code is generated because, on a small model, loops over the fields add a fifth to the time of a
call.
"""

import builtins
import functools
import itertools
import weakref
from collections.abc import Callable
from operator import call as call_object
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import jax

from objmod.core.closures.constants import Refused
from objmod.core.graphs.graph import GraphDef, unflatten
from objmod.core.graphs.layout import ROOT
from objmod.core.scopes.stale import watched
from objmod.core.trees.narrowing import is_narrowed, would_wrap
from objmod.core.trees.tree import ARRAY
from objmod.lifting.debugging import is_checking_numbers
from objmod.transforms.jit.entry import Call, Entry, Unchecked
from objmod.transforms.jit.guards import Guards
from objmod.transforms.jit.interrupts import uninterrupted

Plan: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()
_MISSES = Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError
# JAX's dispatch imports modules from C, which needs the calling frame's `__builtins__`.
_GLOBALS: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}
_GLOBALS |= {"MISS": MISS, "MISSES": _MISSES, "starmap": itertools.starmap}
# Python handles a signal just after a call, which would lose what replaces the donated arrays. It
# does not while it unpacks an iterator.
_DONATING_CALL = "[outputs] = starmap({jitted}, [({inputs},)])"
_CALL = "outputs = {jitted}({inputs})"
_TEMPLATE = """
def plan(args, kwargs):
    try:
        {checks}
        {call}
    except MISSES:
        return MISS
    try:
        {stores}
    except BaseException:  # Ctrl-C must not leave some fields new and others old
        {stores}
        raise
    {unused}[0] = 0
    return {result}
"""


class Sources(NamedTuple):
    """Where a call got its modules and arrays from."""

    held: list[Any]  # the arrays that are part of the function, as in a partial
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_edited: Callable[[], bool] | None  # whether a container in the function has changed


def _result(graph: GraphDef, kept: list[Any], outputs: list[Any]) -> Any:
    return unflatten(graph, outputs, [*map(call_object, kept)])[0]


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<objmod plan>", "exec"), namespace)
    return namespace.pop("plan").__code__


def _add_guards(guards: Guards, entry: Entry, call: Call, sources: Sources) -> list[str]:
    """Check all that the call depends on. Gives an expression for each of its arrays."""
    guards.anchor(call.roots, entry.guards)
    loose = [*map(guards.name, sources.held)]
    loose += guards.add_items("args", sources.args)
    loose += guards.add_items("kwargs", sources.kwargs)
    for number, (code, array) in enumerate(zip(loose, call.arguments.arrays, strict=False)):
        # Finding what a program reads takes time, so it waits until an integer is too large.
        if is_narrowed(array) and (not would_wrap(array) or entry.is_read[number]):
            guards.miss_if(f"{guards.name(would_wrap)}({code})", is_slow=True)
    for part in (entry.variables, *entry.guards):
        guards.add_routes(part, call.roots)
    if sources.is_edited:
        guards.miss_if(f"{guards.name(sources.is_edited)}()", is_slow=True)
    guards.check_marks(call.modules)
    for flat in (call.arguments, call.captured):
        for node, field, skeleton in flat.graph.structure.fields():
            if node != ROOT:
                guards.add_field(flat.modules[node], field, skeleton)
    guards.check_editable()
    return loose + [guards.expression_for(slot) for slot in call.slots if not slot.is_loose]


def make_plan(
    entry: Entry,
    call: Call,
    sources: Sources,
    donate: bool,
    forget: Callable[[Any], None],
    unused: list[int],
) -> Plan:
    """A plan for a call that is about to run. `forget` is called when one of its modules dies.

    The plan sets `unused[0]` to zero whenever it serves a call.
    """
    outcome = entry.outcome.map_modules(call.modules.__getitem__)
    written = outcome.updated
    guards = Guards(written, forget)
    name = guards.name
    arrays = _add_guards(guards, entry, call, sources)
    for module in call.modules:
        guards.watch(module)
    if fields := frozenset((id(slot.module), slot.field) for slot in written):
        # Only the slow path warns that a plain JAX transform holds what is written.
        guards.miss_if(f"{name(watched)} and not {name(watched.keys())}.isdisjoint({name(fields)})")
    if donate and entry.overwritten:
        guards.expect(f"{name(is_checking_numbers)}()", is_checking_numbers())
    donate = donate and bool(entry.overwritten) and not is_checking_numbers()
    if donate:  # an array that is held twice must not be donated
        ids = ", ".join(f"id({x})" for x in arrays)
        guards.miss_if(f"len({{{ids}}}) < {len(arrays)}", is_slow=True)
    targets = ["_"] * (entry.output_count - len(written)) + [*map(guards.expression_for, written)]
    result = "outputs[0]"
    if outcome.result_skeleton is not ARRAY:
        kept = [*map(weakref.ref, outcome.kept)]
        result = f"{name(_result)}({name(outcome.graph)}, {name(kept)}, outputs)"
    inputs = ", ".join(arrays[number] for number in entry.inputs)
    source = _TEMPLATE.format(
        checks="\n        ".join(guards.checks + guards.walks),
        call=(_DONATING_CALL if donate else _CALL).format(
            jitted=name(entry.jitted(donate)), inputs=inputs
        ),
        stores="\n        ".join([f"[{', '.join(targets)}] = outputs", *guards.stores]),
        unused=name(unused),
        result=result,
    )
    # Python tunes a code object to the globals that it runs with, so plans must not share one.
    plan = FunctionType(_compiled(source).replace(), _GLOBALS | guards.values)
    if donate and entry.has_effects:  # JAX then runs Python of its own after the program
        return lambda args, kwargs: uninterrupted(lambda: plan(args, kwargs), lambda: True)
    return plan
