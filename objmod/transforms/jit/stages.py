"""What `trace`, `lower` and `compile` give: JAX's own stages, the last of which is called like `f`.

JAX's stages are those of an entry's flat function, from arrays to arrays.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.graphs.outlines import first_difference
from objmod.core.jax_internals.jaxprs import raise_if_invalid_number
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.scopes.scope import local
from objmod.core.scopes.tokens import watch_notes
from objmod.lifting.debugging import is_checking_numbers, is_jit_disabled
from objmod.lifting.tracebacks import explain
from objmod.lifting.unstaged import run_directly
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.function import Function, structure_and_types
from objmod.transforms.jit.planner import MISS, Sources
from objmod.transforms.jit.plans import Plans

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class _Made:
    """One entry, and what it was made for."""

    def __init__(self, function: Function, entry: Entry, call: Call):
        self.function, self.entry = function, entry
        self.signature = structure_and_types(call.arguments)
        self.outline = function.outline(call)
        self._captured_statics = call.captured.graph.statics

    def match(self, args: Any, kwargs: Any) -> Call:
        function, entry = self.function, self.entry
        arguments = function.flatten(args, kwargs)
        arguments.refuse_escaped()
        is_alike = structure_and_types(arguments) == self.signature
        is_edited = function.is_edited and function.is_edited()
        if not entry.is_reusable:
            raise BadTypeError(
                f"{function.name} cannot be compiled ahead of time, as its trace serves only one "
                "call.\nCall the jitted function itself. With jax.explain_cache_misses it says why."
            )
        if is_alike and not is_edited and (call := entry.match(function.leaves.statics, arguments)):
            return call
        change = self._change(arguments)
        raise BadTypeError(
            f"{function.name} was compiled ahead of time, and since then {change}.\n"
            "Lower and compile it again, or call the jitted function itself, which does that."
        )

    def _change(self, arguments: Flat) -> str:
        function, entry, given = self.function, self.entry, set(map(id, arguments.modules))
        alive = [module for module in entry.captured if module is not None]
        captured = flatten_unchecked(alive, lambda module: id(module) in given)
        call = Call(arguments, captured, function.leaves.statics)
        found = first_difference(self.outline, function.outline(call))
        if found and len(alive) == len(entry.captured):
            return f"{found.path} has changed from {found.was} to {found.now}"
        roots = [*call.own, *arguments.graph.statics, *self._captured_statics]
        is_alike = structure_and_types(arguments) == self.signature
        if is_alike and (path := entry.guards.failed_path(roots)):
            return f"{path} has changed"
        return "something that it names or holds has changed"


class _Stage:
    """Has the attributes of JAX's stage, so the methods of JAX's class work on it too."""

    def __init__(self, stage: Any, made: _Made):
        self._stage, self._made = stage, made

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)


class Compiled(_Stage, jax.stages.Compiled, Generic[P, R_co]):
    def __init__(self, stage: Any, made: _Made):
        super().__init__(stage, made)
        donated = set(stage.donate_argnums)

        def keeping(*arrays: Any) -> Any:
            return stage(*[jnp.copy(x) if i in donated else x for i, x in enumerate(arrays)])

        self._entry = copy.copy(made.entry)
        self._entry.program = made.entry.program.with_executables(
            stage, keeping if donated else stage
        )
        self._plans = Plans()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        try:
            return self._serve(args, kwargs)
        except Exception as error:
            explain(error, functools.partial(self._serve, args, kwargs))
            raise

    def _serve(self, args: Any, kwargs: Any) -> Any:
        function = self._made.function
        try:
            if is_top_level := local.scope is None and current_trace() is EAGER:
                for plan in self._plans.recent:
                    if (result := plan(args, kwargs)) is not MISS:
                        return result
            call = self._made.match(args, kwargs)
            if is_jit_disabled():
                return run_directly(function.call, (function.held, args, kwargs), {})
            if watch_notes():  # `om.capture` sees calls only while their Python runs
                entry, call = function.prepare(call.arguments, args, kwargs)
                return entry.run(call, False)
            donate = is_top_level and function.options["donate"]
            if is_top_level and self._plans.is_worth_making(call.arguments.modules):
                sources = Sources(function.leaves.arrays, args, kwargs, function.is_edited)
                self._plans.add(self._entry, call, sources, donate)
            return self._entry.run(call, donate and not is_checking_numbers())
        except Exception as error:
            raise_if_invalid_number(error)
            raise


class Lowered(_Stage, jax.stages.Lowered, Generic[P, R_co]):
    def compile(self, *args: Any, **options: Any) -> Compiled[P, R_co]:
        """The program, which is called like the function and makes its writes."""
        return Compiled(self._stage.compile(*args, **options), self._made)


class Traced(_Stage, jax.stages.Traced, Generic[P, R_co]):
    def lower(
        self, *, lowering_platforms: Sequence[str] | None = None, **private: Any
    ) -> Lowered[P, R_co]:
        """Lower for this machine, or for other platforms."""
        if private:  # only `jax.export` gives any, and it would export the flat function
            raise BadTypeError(
                "jax.export takes a pure function, and an om.filter_jit may read and write modules."
                "\nExport a jax.jit that takes and returns their state. See docs/exporting.md."
            )
        return Lowered(self._stage.lower(lowering_platforms=lowering_platforms), self._made)

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise BadTypeError("A trace cannot be called. Call its .lower().compile().")


def trace(function: Function, args: Any, kwargs: Any) -> Traced[..., Any]:
    entry, call = function.prepare(function.flatten(args, kwargs), args, kwargs)
    if not entry.is_reusable:  # the first run of some code fills a cache, or makes an import
        entry, call = function.prepare(function.flatten(args, kwargs), args, kwargs)
    traced = entry.apply(entry.program.jitted(function.options["donate"]).trace, call.arrays)
    return Traced(traced, _Made(function, entry, call))
