"""`filter_jit`."""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.core.errors import BadTypeError
from objmod.core.graph import Flat, flatten, flatten_unchecked
from objmod.core.jax_internals import EAGER, current_trace
from objmod.core.messages import describe
from objmod.core.node import Node
from objmod.core.outlines import outline
from objmod.core.scope import local
from objmod.core.static import SHALLOW, Identity, fingerprint
from objmod.core.tokens import context_fingerprint
from objmod.core.tree import Branch, Leaves, Skeleton, build, is_array, leaves_with_paths
from objmod.lifting.axes import Placements, for_each_argument
from objmod.lifting.lift import LiftedCall, atomically
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explain
from objmod.lifting.wrapper import Transformed, wrap
from objmod.transforms.jit.cache import Cache, cache_for
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.planner import MISS, Sources
from objmod.transforms.jit.plans import Plans
from objmod.transforms.jit.routes import NamedVariables, reachable_modules, variable_fingerprint

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

# The path of `fn`'s first module in `(held, args, kwargs)`, where `held` is `(arrays, modules)`.
_CALLED_MODULE = "0.1.0"


class _Function:
    """A jitted callable, taken apart: its arrays and modules count as one more argument."""

    def __init__(self, fn: Any, options: dict[str, Any]):
        self.options = options
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.variables = NamedVariables(fn)
        self.leaves = Leaves()
        # What the function itself closes over is checked through `variables`.
        self.skeleton = self.leaves.add(fn, SHALLOW)
        self.held = self.leaves.arrays, self.leaves.modules
        functions = [x for x in self.leaves.statics if isinstance(x, FunctionType)]
        owner = functions[0] if functions else type(fn)
        self.cache: Cache = cache_for(owner, (self.skeleton, fingerprint(options)))
        self.plans = Plans()

    def call(self, held: Any, args: Any, kwargs: Any) -> Any:
        arrays, modules = held
        fn = build(self.skeleton, iter(arrays), iter(modules), iter(self.leaves.statics))
        return fn(*args, **kwargs)

    def prepare(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        arguments = flatten((self.held, args, kwargs), allow_hidden=True)
        return self.cache.find(self._fingerprint(arguments), arguments) or self._trace(args, kwargs)

    def _fingerprint(self, arguments: Flat) -> Hashable:
        pairs = zip(self.variables.names, self.variables.values(), strict=True)
        named = [variable_fingerprint(x) for name, x in pairs if name not in self.cache.rebound]
        types = tuple(map(jax.typeof, arguments.arrays))
        return arguments.graph.structure, types, tuple(named), context_fingerprint()

    def _trace(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        _refuse_unhashable(args, kwargs)
        out_shardings = self.options["out_shardings"]

        def conclude(call: LiftedCall, result: Any) -> list[Any]:
            placed = Placements([(out_shardings, result, "out_shardings")])
            if out_shardings is not None:
                _write_again(result, placed)
            return call.finish(result, lambda outputs: placed.of(outputs.slots))

        before = self.variables.values()
        staged = StagedCall.of(self.call, (self.held, args, kwargs), {}, conclude).stage()
        triples = zip(self.variables.names, before, self.variables.values(), strict=True)
        self.cache.rebound |= {name for name, old, new in triples if old is not new}

        # Flattened anew, since the body may have edited what a static function closes over.
        arguments = flatten_unchecked((self.held, args, kwargs))
        classes = [type(module) for module in arguments.modules]
        roots = [*self.leaves.statics, *_methods(self.skeleton), *classes, *arguments.graph.statics]
        reachable = reachable_modules(roots) if arguments.modules or staged.touched else {}
        entry = Entry(self.name, staged, arguments, reachable)
        call = entry.match(arguments)
        assert call is not None
        self._shard(entry, call, args, staged.placements)
        if entry.is_reusable:
            self.cache.add(self._fingerprint(arguments), entry)
        if local.scope is None and entry.is_reusable:
            subject = tuple(map(Identity, self.leaves.modules))
            self.cache.note_trace(self.name, subject, self._outline(call))
        return entry, call

    def _shard(self, entry: Entry, call: Call, args: Any, outputs: list[Any]) -> None:
        """Give the entry its shardings. A slot that has one keeps it when it is written."""
        parts = [
            (None, self.leaves.arrays, ""),
            (for_each_argument(self.options["in_shardings"], args), args, "in_shardings"),
        ]
        given = Placements(parts).of(call.slots)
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
            below = path.removeprefix(_CALLED_MODULE) if path.startswith(_CALLED_MODULE) else ""
            seen[f"{self.name}{below}" if part == "0" else f"argument {rest}"] = found
        roots = [type(module).__name__ for module in call.captured.modules]
        for path, found in outline(call.captured).items():
            root, _, rest = path.partition(".")
            seen[f"the captured {roots[int(root)]}{'.' * bool(rest)}{rest}"] = found
        for name, value in zip(self.variables.names, self.variables.values(), strict=True):
            if name not in self.cache.rebound:
                seen[f"the variable {name}"] = variable_fingerprint(value), describe(value)
        return seen


def _write_again(result: Any, placed: Placements) -> None:
    """A module that is passed through has to be written for `out_shardings` to move it."""
    flat = flatten_unchecked(result, keep=lambda module: id(module) not in placed.modules)
    pairs = enumerate(zip(flat.slots, placed.of(flat.slots), strict=True))
    moved = [index for index, (slot, to) in pairs if not slot.is_loose and to is not None]
    flat.write({index: jnp.copy(flat.arrays[index]) for index in moved})


def _methods(skeleton: Skeleton) -> list[Any]:
    """What a skeleton's forms hold, which includes the function of each bound method."""
    if type(skeleton) is not Branch:
        return []
    return [*skeleton.form, *[found for child in skeleton.children for found in _methods(child)]]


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
        return atomically(lambda: function.call(function.held, args, kwargs))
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
            if is_top_level := local.scope is None and current_trace() is EAGER:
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

    Example:
        >>> count = om.Shared(0)
        >>> @om.filter_jit
        ... def add(amount):
        ...     count.value += amount
        >>> add(jnp.array(2))
        >>> add(jnp.array(3))
        >>> print(count.value)
        5
    """
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    return wrap(_jit, fn, _Jitted, donate=donate, **shardings)
