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
import weakref
from collections.abc import Callable
from operator import call as call_object
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import jax

from objmod.core.graph import GraphDef, unflatten
from objmod.core.layout import ROOT
from objmod.core.node import Node
from objmod.core.scope import marks_written
from objmod.core.static import Refused
from objmod.core.tree import ARRAY
from objmod.transforms.jit.entry import Call, Entry, Unchecked
from objmod.transforms.jit.guards import Guards, editable_parts
from objmod.transforms.jit.routes import NamedVariables, holds_modules

Plan: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()
_MISSES = Unchecked, Refused, TypeError, jax.errors.UnexpectedTracerError
# JAX's dispatch imports modules from C, which needs the calling frame's `__builtins__`.
_GLOBALS: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}
_GLOBALS |= {"MISS": MISS, "MISSES": _MISSES}
_TEMPLATE = """
def plan(args, kwargs):
    try:
        {checks}
        outputs = {jitted}({inputs})
    except MISSES:
        return MISS
    [{targets}] = outputs
    {stores}
    return {result}
"""


class Sources(NamedTuple):
    """Where a call got its modules and arrays from."""

    held: list[Any]  # the arrays that are part of the function, as in a partial
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    variables: NamedVariables


def _result(graph: GraphDef, kept: list[Any], outputs: list[Any]) -> Any:
    return unflatten(graph, outputs, [*map(call_object, kept)])[0]


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<objmod plan>", "exec"), namespace)
    return namespace.pop("plan").__code__


def _add_guards(guards: Guards, call: Call, sources: Sources) -> list[str]:
    """Check all that the call depends on. Gives an expression for each of its arrays."""
    loose = [*map(guards.name, sources.held)]
    loose += guards.add_items("args", sources.args)
    loose += guards.add_items("kwargs", sources.kwargs)
    for read, source in sources.variables.readers:
        code, value = f"{guards.name(read)}({guards.name(source)})", read(source)
        (guards.expect_weakly if isinstance(value, Node) else guards.expect)(code, value)
        if holds_modules(value):
            guards.editable += editable_parts(value) or ()
    # Freezing a module for the first time gives it one more field, which no other guard sees.
    guards.expect(f"{guards.name(marks_written)}[0]", marks_written[0])
    for flat in (call.arguments, call.captured):
        for node, field, skeleton in flat.graph.structure.fields():
            if node != ROOT:
                guards.add_field(flat.modules[node], field, skeleton)
    guards.check_editable()
    return loose + [guards.expression_for(slot) for slot in call.slots if not slot.is_loose]


def make_plan(
    entry: Entry, call: Call, sources: Sources, donate: bool, forget: Callable[[Any], None]
) -> Plan:
    """A plan for a call that is about to run. `forget` is called when one of its modules dies."""
    outcome = entry.outcome.map_modules(call.modules.__getitem__)
    written = outcome.updated
    guards = Guards(written, forget)
    name = guards.name
    arrays = _add_guards(guards, call, sources)
    for module in call.modules:
        guards.watch(module)
    if donate and entry.overwritten:  # an array that is held twice must not be donated
        ids = ", ".join(f"id({x})" for x in arrays)
        guards.miss_if(f"len({{{ids}}}) < {len(arrays)}", is_slow=True)
    targets = ["_"] * (entry.output_count - len(written)) + [*map(guards.expression_for, written)]
    result = "outputs[0]"
    if outcome.result_skeleton is not ARRAY:
        kept = [*map(weakref.ref, outcome.kept)]
        result = f"{name(_result)}({name(outcome.graph)}, {name(kept)}, outputs)"
    source = _TEMPLATE.format(
        checks="\n        ".join(guards.checks + guards.walks),
        jitted=name(entry.jitted(donate)),
        inputs=", ".join(arrays[number] for number in entry.inputs),
        targets=", ".join(targets),
        stores="\n    ".join(guards.stores),
        result=result,
    )
    # Python tunes a code object to the globals that it runs with, so plans must not share one.
    return FunctionType(_compiled(source).replace(), _GLOBALS | guards.values)
