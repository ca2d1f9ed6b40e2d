"""`filter_jit`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.graph import Flat, flatten, flatten_unchecked
from objmod.core.jax_internals import EAGER, current_trace, kept_by
from objmod.core.node import Node
from objmod.core.outlines import outline
from objmod.core.routes import Reach, Walk, is_data
from objmod.core.scope import local
from objmod.core.static import SHALLOW, Identity, fingerprint
from objmod.core.tokens import context_fingerprint
from objmod.core.tree import Branch, Leaves, Skeleton, build, identical, is_array, leaves_with_paths
from objmod.lifting.axes import Placements, for_each_argument
from objmod.lifting.lift import LiftedCall, atomically
from objmod.lifting.rebinding import refusing_rebinds
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explain
from objmod.lifting.wrapper import Transformed, wrap
from objmod.transforms.jit.cache import Cache, shared_by
from objmod.transforms.jit.entry import Call, Entry, Unchecked, code_in
from objmod.transforms.jit.planner import MISS, Sources, is_checking_numbers
from objmod.transforms.jit.plans import Plans
from objmod.transforms.jit.routes import Variables, hold, outline_of, own_functions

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
        self.functions = own_functions(fn)
        self.leaves = Leaves()
        # What the function itself closes over is checked by the guards of its entries.
        self.skeleton = self.leaves.add(fn, SHALLOW)
        self.held = self.leaves.arrays, self.leaves.modules
        self.roots = [*self.functions, *self.leaves.statics, *code_in([self.skeleton])]
        self.wrapping = self.skeleton, fingerprint(options)
        self.shared = shared_by(self.functions[0] if self.functions else type(fn))
        self.cache = Cache()
        self.plans = Plans()
        self.latest: tuple[Any, Callable[[], Entry | None]] = None, lambda: None
        can_change = _has_containers(self.skeleton)
        self.is_edited = (
            functools.partial(_is_edited, fn, self.skeleton, self.leaves) if can_change else None
        )

    def call(self, held: Any, args: Any, kwargs: Any) -> Any:
        arrays, modules = held
        fn = build(self.skeleton, iter(arrays), iter(modules), iter(self.leaves.statics))
        return fn(*args, **kwargs)

    def flatten(self, args: Any, kwargs: Any) -> Flat:
        return flatten((self.held, args, kwargs), allow_hidden=True)

    def repeat(self, arguments: Flat, donate: bool) -> Any:
        """The result of the latest entry, or `MISS`. As in a plan, JAX checks the arrays' types."""
        shapes, entry = self.latest[0], self.latest[1]()
        if entry and shapes == _shapes(arguments) and (call := entry.match(self.roots, arguments)):
            with contextlib.suppress(Unchecked):
                return entry.run(call, donate, is_checked=False)
        return MISS

    def prepare(self, arguments: Flat, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        found = _fingerprint(arguments)
        for entry in self.cache.get(found):
            if call := entry.match(self.roots, arguments):
                return entry, call
        # JAX would trace a new wrapper afresh, so nothing that the code names may have changed.
        for entry in self.shared.get((self.wrapping, found)):
            if (call := entry.match(self.roots, arguments)) and hold(entry.settings, call.roots):
                self.cache.add(found, entry)
                return entry, call
        return self._trace(args, kwargs)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        _refuse_unhashable(args, kwargs)
        out_shardings = self.options["out_shardings"]

        def conclude(call: LiftedCall, result: Any) -> list[Any]:
            placed = Placements([(out_shardings, result, "out_shardings")])
            if out_shardings is not None:
                _write_again(result, placed)
            return call.finish(result, lambda outputs: placed.of(outputs.slots))

        before, shared = Variables(self.functions), self.shared
        with refusing_rebinds([self.roots, self.held, args, kwargs], "filter_jit") as stages:
            staged = StagedCall.of(self.call, (self.held, args, kwargs), {}, conclude).stage()
            stages.append(staged)
        kept = kept_by(staged.jaxpr)
        shared.written |= before.written(Walk(kept.callbacks, Reach.NAMED))
        variables = Variables(self.functions)

        # Flattened anew, since the body may have edited what a static function closes over.
        arguments = flatten_unchecked((self.held, args, kwargs))
        own_guards = variables.guards(shared.written)
        entry = Entry(self.name, staged, arguments, self.roots, own_guards, kept, shared.vacancies)
        call = entry.call_with(self.roots, arguments)
        assert call is not None
        self._shard(entry, call, args, staged.placements)
        if entry.is_reusable:
            self.cache.add(found := _fingerprint(arguments), entry)
            shared.add((self.wrapping, found), entry)
        if local.scope is None and entry.is_reusable:
            subject = hash(self.wrapping), *map(Identity, self.leaves.modules)
            shared.note_trace(
                self.name, subject, self._outline(call) | outline_of(entry.variables, *entry.guards)
            )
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
        return seen


def _write_again(result: Any, placed: Placements) -> None:
    """A module that is passed through has to be written for `out_shardings` to move it."""
    flat = flatten_unchecked(result, keep=lambda module: id(module) not in placed.modules)
    pairs = enumerate(zip(flat.slots, placed.of(flat.slots), strict=True))
    moved = [index for index, (slot, to) in pairs if not slot.is_loose and to is not None]
    flat.write({index: jnp.copy(flat.arrays[index]) for index in moved})


def _fingerprint(arguments: Flat) -> Hashable:
    types = tuple(map(jax.typeof, arguments.arrays))
    return arguments.graph.structure, types, context_fingerprint()


def _shapes(arguments: Flat) -> Any:
    """Far quicker to make and compare than a fingerprint."""
    return arguments.graph.structure, [array.shape for array in arguments.arrays]


def _has_containers(skeleton: Skeleton) -> bool:
    """Whether a callable holds a list or a dict, as a partial may, that is not a data set."""
    if type(skeleton) is not Branch or is_data(skeleton.children):
        return False
    form, children, _ = skeleton
    return form.tag is list or form.is_dict or any(map(_has_containers, children))


def _is_edited(fn: Any, skeleton: Skeleton, leaves: Leaves) -> bool:
    now = Leaves()
    is_alike = now.add(fn, SHALLOW) == skeleton
    return not (is_alike and identical(now.arrays + now.modules, leaves.arrays + leaves.modules))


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
    sources = Sources(function.leaves.arrays, args, kwargs, function.is_edited)
    if is_top_level and (result := function.plans.run_filed(sources)) is not MISS:
        return result
    arguments = function.flatten(args, kwargs)
    # Under another transform, the caller may still need the old arrays.
    may_donate = is_top_level and function.options["donate"]
    donate = may_donate and not is_checking_numbers()
    is_passing = is_top_level and not function.plans.is_worth_making(arguments.modules)
    if is_passing and (result := function.repeat(arguments, donate)) is not MISS:
        return result
    entry, call = function.prepare(arguments, args, kwargs)
    if is_passing:
        function.latest = _shapes(call.arguments), weakref.ref(entry)
    elif is_top_level:
        function.plans.add(entry, call, sources, may_donate)
    return entry.run(call, donate)


class _Jitted(Transformed):
    @functools.cached_property
    def _function(self) -> _Function:
        return _Function(self._fn, self._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if is_top_level := local.scope is None and current_trace() is EAGER:
                for plan in self._function.plans.recent:
                    if (result := plan(args, kwargs)) is not MISS:
                        return result
            return _jit(self._current(), args, kwargs, is_top_level)
        except Exception as error:
            explain(error)
            raise

    def _current(self) -> _Function:
        if self._function.is_edited and self._function.is_edited():
            self._function = _Function(self._fn, self._options)
        return self._function

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        function = self._current()
        entry, call = function.prepare(function.flatten(args, kwargs), args, kwargs)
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
    new static value or structure traces again, as does rebinding a variable that `fn` names, or
    a link by which it reaches a module. The result has a `.lower(*args)` method.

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
    if donate not in (True, False):
        raise BadValueError(
            f"om.filter_jit takes donate=True or donate=False, not {donate!r}.\n"
            "With True, the arrays that the call overwrites are donated, and no others."
        )
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    return wrap(_jit, fn, _Jitted, donate=donate, **shardings)
