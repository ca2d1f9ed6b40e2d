"""`filter_jit`."""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import jax.numpy as jnp
from jax.extend.core import find_top_trace

from objmod.core.errors import BadTypeError
from objmod.core.graph import Flat, describe, flatten, write_slots
from objmod.core.node import Node
from objmod.core.paths import outline, refuse_escaped
from objmod.core.scope import Scope, local
from objmod.core.static import Identity, argument_key
from objmod.core.traces import EAGER, context_key
from objmod.core.tree import Leaves, build, is_array, leaves_with_paths
from objmod.lifting.axes import Assignment, for_each_argument
from objmod.lifting.lift import Finished, call_in, finish
from objmod.lifting.staging import stage_call
from objmod.lifting.tracebacks import explain
from objmod.lifting.wrapper import Transformed, wrap
from objmod.transforms.jit.cache import Cache, cache_for
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.planner import MISS, Sources
from objmod.transforms.jit.plans import Plans
from objmod.transforms.jit.routes import NamedVariables, reachable_modules, variable_key

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class _Function:
    """A jitted callable, taken apart: its arrays and modules count as one more argument."""

    def __init__(self, fn: Any, options: dict[str, Any]):
        self.options = options
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.variables = NamedVariables(fn)
        self.leaves = Leaves()
        self.spec = self.leaves.add(fn, _part_key)
        self.held = self.leaves.arrays, self.leaves.modules
        functions = [x for x in self.leaves.statics if isinstance(x, FunctionType)]
        owner = functions[0] if functions else type(fn)
        self.cache: Cache = cache_for(owner, (self.spec, argument_key(options)))
        self.plans = Plans()

    def call(self, held: Any, args: Any, kwargs: Any) -> Any:
        fn = build(self.spec, iter(held[0]), iter(held[1]), iter(self.leaves.statics))
        return fn(*args, **kwargs)

    def prepare(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        arguments = flatten((self.held, args, kwargs))
        refuse_escaped(arguments)
        return self.cache.find(self._key(arguments), arguments) or self._trace(args, kwargs)

    def _key(self, arguments: Flat) -> Hashable:
        pairs = zip(self.variables.names, self.variables.values(), strict=True)
        named = tuple(variable_key(x) for name, x in pairs if name not in self.cache.rebound)
        return arguments.graph.key, tuple(map(jax.typeof, arguments.arrays)), named, context_key()

    def _trace(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        _refuse_unhashable(args, kwargs)
        out_shardings: list[Any] = []

        def conclude(scope: Scope, result: Any) -> Finished:
            placed = Assignment([(self.options["out_shardings"], result, "out_shardings")])
            if self.options["out_shardings"] is not None:
                _write_again(result, placed)
            finished = finish(scope, result)
            out_shardings.extend(placed.for_slots(finished.slots()))
            return finished

        before = self.variables.values()
        staged, _ = stage_call(self.call, (self.held, args, kwargs), {}, conclude)
        triples = zip(self.variables.names, before, self.variables.values(), strict=True)
        self.cache.rebound |= {name for name, old, new in triples if old is not new}

        # Flattened anew, since the body may have edited what a static function closes over.
        arguments = flatten((self.held, args, kwargs))
        classes = [cls for cls, _, _ in arguments.graph.key[1]]
        roots = [*self.leaves.statics, *_methods(self.spec), *classes, *arguments.graph.statics]
        reachable = reachable_modules(roots) if arguments.modules or staged.touched else {}
        entry = Entry(self.name, staged, arguments, reachable)
        call = entry.match(arguments)
        assert call is not None
        self._place(entry, call, args, out_shardings)
        if entry.is_reusable:
            self.cache.add(self._key(arguments), entry)
        if local.scope is None and entry.is_reusable:
            subject = tuple(map(Identity, self.leaves.modules))
            self.cache.note_trace(self.name, subject, self._outline(call))
        return entry, call

    def _place(self, entry: Entry, call: Call, args: Any, outputs: list[Any]) -> None:
        """Give the entry its shardings. A slot that has one keeps it when it is written."""
        parts = [
            (None, self.leaves.arrays, ""),
            (for_each_argument(self.options["in_shardings"], args), args, "in_shardings"),
        ]
        given = Assignment(parts).for_slots(call.slots())
        for index, number in enumerate(entry.updated, len(outputs) - len(entry.updated)):
            outputs[index] = given[number] if outputs[index] is None else outputs[index]
        inputs = tuple(given[number] for number in entry.inputs)
        for name, values in (("in_shardings", inputs), ("out_shardings", outputs)):
            if any(value is not None for value in values):
                entry.shardings[name] = values

    def _outline(self, call: Call) -> dict[str, tuple[Any, Any]]:
        """All that a trace depends on, by the name that a user would give it."""
        seen = {}
        for path, found in outline(call.arguments).items():
            part, _, rest = path.partition(".")
            own = f"{self.name}{rest[3:]}" if rest.startswith("1.0") else self.name
            seen[own if part == "0" else f"argument {rest}"] = found
        roots = [type(module).__name__ for module in call.captured.modules]
        for path, found in outline(call.captured).items():
            root, _, rest = path.partition(".")
            seen[f"the captured {roots[int(root)]}{'.' * bool(rest)}{rest}"] = found
        for name, value in zip(self.variables.names, self.variables.values(), strict=True):
            if name not in self.cache.rebound:
                seen[f"the variable {name}"] = variable_key(value), describe(value)
        return seen


def _write_again(result: Any, placed: Assignment) -> None:
    """A module that is passed through has to be written for `out_shardings` to move it."""
    flat = flatten(result, keep=lambda module: id(module) not in placed.modules)
    pairs = zip(flat.slots(), flat.arrays, strict=True)
    moved = [(slot, x) for slot, x in pairs if slot and placed.by_slot[slot.key] is not None]
    write_slots([slot for slot, _ in moved], [jnp.copy(array) for _, array in moved])


def _part_key(value: Any) -> Hashable:
    # What the function itself closes over is the business of `NamedVariables`.
    return Identity(value) if callable(value) else argument_key(value)


def _methods(spec: Any) -> list[Any]:
    """The functions of the bound methods in a spec, which are part of their forms."""
    if not isinstance(spec, tuple) or spec[0] is None:
        return []
    return [*spec[0][1:2], *[found for child in spec[1] for found in _methods(child)]]


def _refuse_unhashable(args: Any, kwargs: Any) -> None:
    for path, leaf in leaves_with_paths(dict(enumerate(args)) | kwargs):
        if not isinstance(leaf, Node) and not is_array(leaf) and type(leaf).__hash__ is None:
            raise BadTypeError(
                f"Argument {path} is a {type(leaf).__name__}, which is neither an array nor "
                "hashable.\nUse a frozen dataclass, a tuple or a frozenset, or an om.Module."
            )


def _jit(function: _Function, args: Any, kwargs: Any, is_top_level: bool) -> Any:
    """A call that no recent plan serves."""
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return call_in(Scope(), lambda: function.call(function.held, args, kwargs))
    sources = Sources(function.leaves.arrays, args, kwargs, function.variables)
    if is_top_level and (result := function.plans.run_filed(sources)) is not MISS:
        return result
    entry, call = function.prepare(args, kwargs)
    # Under another transform, the caller may still need the old arrays.
    donate = is_top_level and function.options["donate"]
    if is_top_level:
        function.plans.add(entry, call, sources, donate)
    return entry.run(call, donate)


class _Jitted(Transformed):
    @functools.cached_property
    def _function(self) -> _Function:
        return _Function(self._fn, self._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        try:
            if is_top_level := local.scope is None and find_top_trace(()) is EAGER:
                for plan in function.plans.recent:
                    if (result := plan(args, kwargs)) is not MISS:
                        return result
            return _jit(function, args, kwargs, is_top_level)
        except Exception as error:
            explain(error)
            raise

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        entry, call = self._function.prepare(args, kwargs)
        return entry.apply(entry.jitted(self._options["donate"]).lower, call.arrays)


class Jitted(Protocol[P, R_co]):
    """What `filter_jit` returns."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """Lower for these arguments, which may be abstract, and change nothing."""
        ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> Callable[Q, R]: ...


@overload
def filter_jit(
    fn: Callable[P, R], *, donate: bool = False, in_shardings: Any = None, out_shardings: Any = None
) -> Jitted[P, R]: ...
@overload
def filter_jit(
    *, donate: bool = False, in_shardings: Any = None, out_shardings: Any = None
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def filter_jit(
    fn: Any = None, *, donate: bool = False, in_shardings: Any = None, out_shardings: Any = None
) -> Any:
    """`jax.jit` for functions that use modules, whether as arguments or captured.

    Arrays are traced and everything else is static. New weights are seen without a new trace. A
    new static value or structure traces again, as does rebinding a variable that `fn` names.
    The result has a `.lower(*args)` method.

    Args:
        fn: A function, a callable module or a bound method.
        donate: Reuse the memory of the arrays that the call overwrites. Earlier results of
            `state`, `split` and `pure` that hold them become invalid.
        in_shardings: As for `jax.jit`; a module's entry may be a `{filter: sharding}` dict.
        out_shardings: Likewise, for the result.
    """
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    return wrap(_jit, fn, _Jitted, donate=donate, **shardings)
