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

import itertools
import weakref
from collections.abc import Callable
from operator import call as call_object
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

import jax

from objmod.core.closures.constants import Refused
from objmod.core.graphs.graph import GraphDef, unflatten
from objmod.core.graphs.layout import ROOT
from objmod.core.scopes.scope import catch_up
from objmod.core.scopes.shifts import may_fall_behind
from objmod.core.scopes.stale import watched
from objmod.core.scopes.threads import donors, readers
from objmod.core.trees.narrowing import is_narrowed, would_wrap
from objmod.core.trees.tree import ARRAY
from objmod.lifting.debugging import is_checking_numbers
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.guards import generated
from objmod.transforms.jit.interrupts import uninterrupted
from objmod.transforms.jit.plan_checks import Checks
from objmod.transforms.jit.programs import Unchecked

Plan: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()
_MISSES = Unchecked, Refused, KeyError, TypeError, jax.errors.UnexpectedTracerError
_GLOBALS: dict[str, Any] = {"MISS": MISS, "MISSES": _MISSES, "starmap": itertools.starmap}
# Python handles a signal just after a call, which would lose what replaces the donated arrays. It
# does not while it unpacks an iterator.
_DONATING_CALL = "[outputs] = starmap({jitted}, [inputs := ({inputs})])"
# `inputs` keeps the old arrays until the end. Freeing one lets other threads run, and they must not
# see some fields new and others old.
_WRITING_CALL = "outputs = {jitted}(*(inputs := ({inputs})))"
_CALL = "arrays = {jitted}({inputs})"
_TEMPLATE = """
def plan(args, kwargs):
    try:
        {checks}
        {call}
    except MISSES:
        return MISS
    {stores}
    {unused}[0] = 0
    return {result}
"""
_STORES = """try:
        {0}
    except BaseException:  # Ctrl-C must not leave some fields new and others old
        {0}
        raise"""


class Sources(NamedTuple):
    """Where a call got its modules and arrays from."""

    held: list[Any]  # the arrays that are part of the function, as in a partial
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_edited: Callable[[], bool] | None  # whether a container in the function has changed


def _result(graph: GraphDef, kept: list[Any], outputs: list[Any]) -> Any:
    return unflatten(graph, outputs, [*map(call_object, kept)])[0]


def _add_checks(checks: Checks, entry: Entry, call: Call, sources: Sources) -> list[str]:
    """Check all that the call depends on. Gives an expression for each of its arrays."""
    for module in filter(may_fall_behind, call.modules):  # one of its lists may have shifted
        checks.quick.append(
            f"(alive := {checks.watch(module)}()) is None or {checks.name(catch_up)}(alive)"
        )
    checks.add_guards(entry.guards, call.roots, len(call.own))
    loose = [*map(checks.name, sources.held)]
    loose += checks.add_items("args", sources.args)
    loose += checks.add_items("kwargs", sources.kwargs)
    for number, (code, array) in enumerate(zip(loose, call.arguments.arrays, strict=False)):
        # Finding what a program reads takes time, so it waits until an integer is too large.
        if is_narrowed(array) and (not would_wrap(array) or entry.program.is_read[number]):
            checks.miss_if(f"{checks.name(would_wrap)}({code})", is_slow=True)
    if sources.is_edited:
        checks.miss_if(f"{checks.name(sources.is_edited)}()", is_slow=True)
    checks.check_marks(call.modules)
    for flat in (call.arguments, call.captured):
        for node, field, skeleton in flat.graph.structure.fields():
            if node != ROOT:
                checks.add_field(flat.modules[node], field, skeleton)
    checks.check_editable()
    return loose + [checks.expression_for(slot) for slot in call.slots if not slot.is_loose]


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
    checks = Checks(written, forget)
    name = checks.name
    arrays = _add_checks(checks, entry, call, sources)
    constants = [f"{name(get)}()" for get in entry.constants]
    for module in call.modules:
        checks.watch(module)
    if fields := frozenset((id(slot.module), slot.field) for slot in written):
        # Only the slow path warns that a plain JAX transform holds what is written.
        checks.miss_if(f"{name(watched)} and not {name(watched.keys())}.isdisjoint({name(fields)})")
    if donate and entry.overwritten:
        checks.expect(f"{name(is_checking_numbers)}()", is_checking_numbers())
    donate = donate and bool(entry.overwritten) and not is_checking_numbers()
    if donate:  # an array that is held twice must not be donated
        ids = ", ".join(f"id({x})" for x in arrays + constants)
        checks.miss_if(f"len({{{ids}}}) < {len(arrays + constants)}", is_slow=True)
    results = entry.output_count - len(written)
    # An array in a container goes into a private copy of it, which is then stored whole.
    targets = ["_"] * results + [*map(checks.expression_for, written)]
    outputs = f"{name(entry.program.with_keys)}(outputs)" if entry.program.key_makers else "outputs"
    stores = [f"arrays = {outputs}"]
    if checks.rebuilds:
        in_copies = ["_" if x.startswith("v") else x for x in targets]
        stores += [f"[{', '.join(in_copies)}] = arrays", *checks.rebuilds]
    stores += [f"[{', '.join(targets)}] = arrays", *checks.stores]
    result = "arrays[0]"
    if outcome.result_skeleton is not ARRAY:
        kept = [*map(weakref.ref, outcome.kept)]
        result = f"{name(_result)}({name(outcome.graph)}, {name(kept)}, arrays)"
    inputs = "".join(f"{x}, " for x in [arrays[number] for number in entry.inputs] + constants)
    form = _DONATING_CALL if donate else _WRITING_CALL if written else _CALL
    source = _TEMPLATE.format(
        checks="\n        ".join(checks.quick + checks.guard_lines + checks.walks),
        call=form.format(jitted=name(entry.program.jitted(donate)), inputs=inputs),
        stores=_STORES.format("\n        ".join(stores)) if written else "",
        unused=name(unused),
        result=result,
    )
    plan = generated(source, _GLOBALS | checks.values)
    if not donate:
        return plan
    if entry.program.has_effects:  # JAX then runs Python of its own after the program
        return _as_donor(lambda *call: uninterrupted(lambda: plan(*call), lambda: True))
    return _as_donor(plan)


def _as_donor(plan: Plan) -> Plan:
    """While another thread reads arrays, the call goes to the slow path, which waits for it."""

    def donating_plan(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = get_ident()
        try:
            donors.add(thread)
            return MISS if readers else plan(args, kwargs)
        finally:
            donors.discard(thread)

    return donating_plan
