"""`filter_custom_vjp` and `filter_custom_jvp`.

JAX may run a rule late, many times or never, so a rule can neither write to a module nor see
one that it was not given.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar

import jax
import numpy as np

from objmod.core.base.errors import BadTypeError, StructureError
from objmod.core.base.kinds import is_inexact
from objmod.core.base.node import Fields, Node
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import Flat, GraphDef, flatten, flatten_unchecked, unflatten
from objmod.core.scopes.scope import Scope
from objmod.core.trees.messages import as_tuple
from objmod.core.trees.narrowing import refuse_wrapping
from objmod.lifting.changes import refuse_writes
from objmod.lifting.tangents import Template
from objmod.lifting.values import numbers_to_arrays
from objmod.lifting.wrapper import Transformed, wrap
from objmod.transforms.options import refusing

P = ParamSpec("P")
R = TypeVar("R")


class _Packed(NamedTuple):
    """Any object as a pytree of arrays."""

    graph: GraphDef
    arrays: list[Any]


def _pack(obj: Any) -> _Packed:
    flat = flatten(obj)
    return _Packed(flat.graph, flat.arrays)


class _RuleScope(Scope):
    def __init__(self, given: Iterable[Node]):
        super().__init__()
        self.given = set(map(id, given))

    def admit(self, module: Node, fields: Fields) -> None:
        if id(module) not in self.given:
            raise StructureError(
                f"A function or rule with a custom derivative reached a {type(module).__name__} "
                "by closure, where the rule cannot give it a gradient.\nPass it as an argument."
            )


def _run_rule(rule: Any, arguments: Any, take: Callable[[Any, set[int]], Any]) -> Any:
    """`take(rule(*arguments), ids of the modules given)`, with writes and closures refused."""
    scope = _RuleScope(flatten_unchecked(arguments).modules)

    def checked() -> Any:
        taken = take(rule(*arguments), scope.given)
        fix = "Write to it outside, before or after the call."
        refuse_writes(scope, "in a function or rule with a custom derivative", fix, lambda _: False)
        return taken

    return scope.run(checked)


def _output(output: Any, given: set[int]) -> _Packed:
    for module in flatten_unchecked(output).modules:
        if id(module) in given:
            raise StructureError(
                f"A function with a custom derivative returned the {type(module).__name__} that "
                "it was given, whose arrays would bypass the rule.\nReturn om.clone(module)."
            )
    return _pack(numbers_to_arrays(output, (float, complex)))


def _arguments(fn: Any, args: Any, kwargs: Any, rules: Any, define: str) -> Flat:
    if rules is None:
        raise BadTypeError(f"This function has no rule yet. Call its .{define} first.")
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise BadTypeError(
            f"A rule takes positional arguments, so {', '.join(bound.kwargs)} cannot be "
            "keyword-only.\nMake it positional, or bind it with functools.partial."
        )
    for position, argument in enumerate(bound.args):
        refuse_wrapping(argument, f"argument {position}")
    return flatten(numbers_to_arrays(bound.args, (float, complex)))


@pickled_as("custom_vjp")
def _custom_vjp(fn: Any, args: Any, kwargs: Any, *, rules: Any) -> Any:
    flat = _arguments(fn, args, kwargs, rules, "defvjp(fwd, bwd)")
    graph, count = flat.graph, len(flat.arrays)
    parts = _parts(flat)

    @jax.custom_vjp
    def primal(arrays: list[Any]) -> _Packed:
        return _run_rule(fn, unflatten(graph, arrays), _output)

    forward_rule, backward_rule = rules

    def forward(arrays: list[Any]) -> Any:
        def take(result: Any, given: set[int]) -> Any:
            output, residuals = as_tuple(result, 2, "A custom rule", "Return (output, residuals).")
            return _output(output, given), _pack(residuals)

        # The arguments' gradients are summed. If two shared a module, a gradient that the rules
        # took of both would hold that module's total twice.
        apart = [unflatten(part.graph, [arrays[i] for i in indices]) for part, indices in parts]
        return _run_rule(forward_rule, tuple(apart), take)

    def backward(residuals: _Packed, cotangent: _Packed) -> Any:
        def take(gradients: Any, _: Any) -> list[Any]:
            fix = f"Return a tuple of {len(parts)}: a gradient, or None, for each argument."
            gradients = as_tuple(gradients, len(parts), "The backward rule", fix)
            totals: list[Any] = [None] * count
            for position, (template, indices) in enumerate(parts):
                found = template.read(gradients[position], f"gradient {position}")
                for index, array in found.items():
                    total = totals[indices[index]]
                    totals[indices[index]] = array if total is None else total + array
            return totals

        return (_run_rule(backward_rule, (unflatten(*residuals), _tangent(cotangent)), take),)

    primal.defvjp(forward, backward)
    return unflatten(*primal(flat.arrays))


def _parts(flat: Flat) -> list[tuple[Template, list[int]]]:
    """For each argument, its template and where its arrays are among those of all arguments."""
    arguments = flat.rebuild(flat.arrays)
    parts = [*map(flatten_unchecked, arguments)]
    templates = [Template(part.graph, part.arrays) for part in parts]
    return list(zip(templates, flatten_unchecked(arguments).indices_of(parts), strict=True))


def _tangent(packed: _Packed) -> Any:
    arrays = {i: x for i, x in enumerate(packed.arrays) if is_inexact(x)}
    return Template(*packed).filled(arrays)


@pickled_as("custom_jvp")
def _custom_jvp(fn: Any, args: Any, kwargs: Any, *, rules: Any) -> Any:
    flat = _arguments(fn, args, kwargs, rules, "defjvp(rule)")
    graph = flat.graph

    @jax.custom_jvp
    def primal(arrays: list[Any]) -> _Packed:
        return _run_rule(fn, unflatten(graph, arrays), _output)

    def take(result: Any, given: set[int]) -> Any:
        output, tangent = as_tuple(result, 2, "A custom rule", "Return (output, tangent).")
        packed = _output(output, given)
        template = Template(*packed)
        found = template.with_zeros(template.read(tangent, "tangent"))
        tangents = [
            found[index] if index in found else np.zeros(array.shape, jax.float0)
            for index, array in enumerate(packed.arrays)
        ]
        return packed, _Packed(packed.graph, tangents)

    @primal.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        arguments = unflatten(graph, primals[0]), _tangent(_Packed(graph, tangents[0]))
        return _run_rule(rules, arguments, take)

    return unflatten(*primal(flat.arrays))


@pickled_as("CustomVJP")
class CustomVJP(Transformed, Generic[P, R]):
    __call__: Callable[P, R]  # pyright: ignore[reportIncompatibleMethodOverride]

    @refusing("symbolic_zeros", "optimize_remat", "generic_batching")
    def defvjp(self, fwd: Callable[..., tuple[R, Any]], bwd: Callable[[Any, Any], Any]) -> None:
        """Set the rules: `fwd(*args) -> (output, residuals)`, `bwd(residuals, cotangent)`."""
        self._options = {"rules": (fwd, bwd)}


@pickled_as("CustomJVP")
class CustomJVP(Transformed, Generic[P, R]):
    __call__: Callable[P, R]  # pyright: ignore[reportIncompatibleMethodOverride]

    @refusing("symbolic_zeros")
    def defjvp(self, jvp: Callable[[Any, Any], tuple[R, Any]]) -> Callable[..., tuple[R, Any]]:
        """Set the rule, `jvp(primals, tangents) -> (output, tangent)`. It can be a decorator."""
        self._options = {"rules": jvp}
        return jvp

    def defjvps(self, *jvps: Any) -> NoReturn:
        """Not supported: it raises."""
        raise BadTypeError("om.filter_custom_jvp has no defjvps. Give defjvp one rule for all.")


@refusing("nondiff_argnums", "nondiff_argnames")
def filter_custom_vjp(fn: Callable[P, R]) -> CustomVJP[P, R]:
    """`jax.custom_vjp` for functions that take modules. Set the rules with `.defvjp(fwd, bwd)`.

    `bwd` returns a gradient for each argument: a module of the same class for a module, with
    `None` for whatever is zero. Writing to a module, or reaching one by closure, raises.
    A module that two arguments share reaches `fwd` as a copy in each, and their gradients add up.

    Args:
        fn: A function whose arguments can all be given by position.

    Examples:
        >>> read = om.filter_custom_vjp(lambda gain: gain.value)
        >>> read.defvjp(lambda gain: (gain.value, None), lambda _, g: (om.Shared(-g),))
        >>> print(om.filter_grad(read)(om.Shared(2.0)).value)
        -1.0
    """
    return wrap(_custom_vjp, fn, CustomVJP, rules=None)


@refusing("nondiff_argnums", "nondiff_argnames")
def filter_custom_jvp(fn: Callable[P, R]) -> CustomJVP[P, R]:
    """`jax.custom_jvp` for functions that take modules. Set the rule with `.defjvp(rule)`.

    A module's tangent is a module of its class. Writing to a module, or reaching one by closure,
    raises.

    Args:
        fn: A function whose arguments can all be given by position.

    Examples:
        >>> rounded = om.filter_custom_jvp(lambda gain: jnp.round(gain.value))
        >>> @rounded.defjvp
        ... def straight_through(primals, tangents):
        ...     return rounded(*primals), tangents[0].value
        >>> print(om.filter_grad(rounded)(om.Shared(2.3)).value)
        1.0
    """
    return wrap(_custom_jvp, fn, CustomJVP, rules=None)
