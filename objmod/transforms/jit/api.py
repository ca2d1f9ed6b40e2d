"""`filter_jit`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from objmod.core.base.errors import BadValueError
from objmod.core.base.pickling import pickled_as
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.scopes.scope import local, read_listeners
from objmod.core.scopes.tokens import watch_notes
from objmod.lifting.debugging import is_checking_numbers, is_jit_disabled
from objmod.lifting.programs import run_afresh
from objmod.lifting.tracebacks import explain
from objmod.lifting.unstaged import run_directly
from objmod.lifting.wrapper import Transformed, wrap
from objmod.transforms.abstract import filter_eval_shape
from objmod.transforms.jit.function import Function, shapes_of
from objmod.transforms.jit.planner import MISS, Sources
from objmod.transforms.jit.stages import Lowered, Traced, trace
from objmod.transforms.options import given, refusing

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


@pickled_as("jit")
def _jit(function: Function, args: Any, kwargs: Any, is_top_level: bool) -> Any:
    """A call that no recent plan serves."""
    if is_jit_disabled():
        return run_directly(function.call, (function.held, args, kwargs), {})
    # No entry serves a call that `om.capture` watches, so spare it a compilation where we can.
    if watch_notes() and all(x is None for n, x in function.options.items() if n != "donate"):
        return run_afresh(function.call, (function.held, args, kwargs), {})
    sources = Sources(function.leaves.arrays, args, kwargs, function.is_edited)
    if (
        is_top_level
        and not read_listeners
        and (result := function.plans.run_filed(sources)) is not MISS
    ):
        return result
    arguments = function.flatten(args, kwargs)
    # Under another transform, the caller may still need the old arrays.
    may_donate = is_top_level and function.options["donate"]
    donate = may_donate and not is_checking_numbers()
    models_are_short_lived = is_top_level and not function.plans.is_worth_making(arguments.modules)
    if models_are_short_lived and (result := function.repeat(arguments, donate)) is not MISS:
        return result
    entry, call = function.prepare(arguments, args, kwargs)
    if models_are_short_lived:
        function.latest = shapes_of(call.arguments), weakref.ref(entry)
    elif is_top_level:
        function.plans.add(entry, call, sources, may_donate)
    return entry.run(call, donate)


@pickled_as("Jitted")
class _Jitted(Transformed):
    @functools.cached_property
    def _function(self) -> Function:
        return Function(self._fn, self._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if is_top_level := local.scope is None and current_trace() is EAGER:
                # A plan's reads would go unheard, and this may be a worker of a trace.
                for plan in () if read_listeners else self._function.plans.recent:
                    if (result := plan(args, kwargs)) is not MISS:
                        return result
            return _jit(self._current(), args, kwargs, is_top_level)
        except Exception as error:
            explain(error, functools.partial(self, *args, **kwargs))
            raise

    def _current(self) -> Function:
        if self._function.is_edited and self._function.is_edited():
            self._function = Function(self._fn, self._options)
        return self._function

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced[..., Any]:
        return trace(self._current(), args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered[..., Any]:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return filter_eval_shape(self, *args, **kwargs)

    def clear_cache(self) -> None:
        self._function.shared.clear()
        self._function = Function(self._fn, self._options)


class Jitted(Protocol[P, R_co]):
    """What `filter_jit` returns."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> Traced[P, R_co]:
        """Trace for these arguments, which may be abstract, and change nothing."""
        ...

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered[P, R_co]:
        """Likewise lower. The result's `.compile()` is called like the function."""
        ...

    def eval_shape(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """`om.filter_eval_shape` of the function."""
        ...

    def clear_cache(self) -> None:
        """Make the next call trace the function again."""
        ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> Callable[Q, R]: ...


@overload
def filter_jit(
    fn: Callable[P, R],
    *,
    donate: bool = False,
    in_shardings: Any = None,
    out_shardings: Any = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Jitted[P, R]: ...
@overload
def filter_jit(
    *,
    donate: bool = False,
    in_shardings: Any = None,
    out_shardings: Any = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
@refusing(
    "static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "device", "backend"
)
def filter_jit(
    fn: Any = None,
    *,
    donate: bool = False,
    in_shardings: Any = None,
    out_shardings: Any = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """`jax.jit` for functions that use modules, whether as arguments or captured.

    Arrays are traced and everything else is static. New weights are seen without a new trace.
    Whatever else the code reads from outside is watched: when any of it changes, `fn` is traced
    again, and is compiled again only if its operations differ. The result has the methods
    `trace`, `lower`, `eval_shape` and `clear_cache`, and `.lower(*args).compile()` is called like
    `fn`.

    Args:
        fn: A function, a callable module or a bound method.
        donate: Reuse the memory of the arrays that the call overwrites. Earlier results of
            `state`, `split` and `pure` that hold them become invalid.
        in_shardings: As for `jax.jit`; a module's entry may be a `{filter: sharding}` dict.
        out_shardings: Likewise, for the result.
        keep_unused: As for `jax.jit`: keep the inputs that the program does not use.
        inline: As for `jax.jit`: merge the call into an enclosing trace.
        compiler_options: As for `jax.jit`: a dict of XLA's options.

    Examples:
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
    others = given(keep_unused=keep_unused, inline=inline, compiler_options=compiler_options)
    return wrap(_jit, fn, _Jitted, donate=donate, **shardings, **others)
