"""Gradients, Jacobians, `filter_vjp` and `filter_jvp`.

Writes leave JAX's transform as auxiliary outputs, so they happen once, in the forward pass.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.core
import numpy as np

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import Param, is_inexact
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.filters import Filter
from objmod.core.scopes.scope import local
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array
from objmod.lifting.derivatives import Differentiable
from objmod.lifting.lift import atomically
from objmod.lifting.tangents import Template
from objmod.lifting.tracebacks import explained
from objmod.lifting.wrapper import wrap
from objmod.transforms.options import given, refusing

P = ParamSpec("P")
R = TypeVar("R")
ArgNums = int | Sequence[int]
Integers = Sequence[tuple[int, tuple[int, ...]]]  # each one's place among the gradients, and shape


def _scoped(run: Callable[P, R]) -> Callable[P, R]:
    """Keep a scope open until the backward pass is over.

    A custom backward rule runs after the function has returned, and may read a module through a
    trace that JAX caches. Outside every scope, no token would keep that trace from going stale.
    """

    @functools.wraps(run)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        call = functools.partial(run, *args, **kwargs)
        return call() if local.scope else atomically(call)

    return scoped


def _is_integer(argument: Any) -> bool:
    return isinstance(argument, int | np.integer | np.bool_) or (
        is_array(argument) and not is_inexact(argument)
    )


def _is_zero(tangent: Any) -> bool:
    return not isinstance(tangent, jax.core.Tracer) and not np.any(tangent)


def _differentiable(
    fn: Any, args: Any, kwargs: Any, argnums: ArgNums, has_aux: bool, allow_int: bool
) -> tuple[Differentiable, Integers]:
    numbers = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(positions)) != len(numbers):
        raise BadValueError(
            f"argnums={argnums} does not name distinct ones among {len(args)} positional "
            "arguments.\nPass what is differentiated by position, not by keyword."
        )
    # An integer reaches the function as it was given, so a Python int stays static.
    integers = {at: np.shape(args[at]) for at in positions if allow_int and _is_integer(args[at])}

    def call(*chosen: Any) -> Any:
        replaced = {at: x for at, x in zip(positions, chosen, strict=True) if at not in integers}
        return fn(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    chosen = [None if at in integers else args[at] for at in positions]
    shapes = tuple((positions.index(at), shape) for at, shape in integers.items())
    return Differentiable(call, chosen, has_aux), shapes


def _gradients(
    inputs: Template,
    indices: Sequence[int],
    integers: Integers,
    arrays: Sequence[Any],
    rows: Any = (),
) -> tuple[Any, ...]:
    """One for each argument. As in JAX, an integer's has the empty dtype `float0`."""
    gradients = list(inputs.filled(dict(zip(indices, arrays, strict=True))))
    for place, shape in integers:
        gradients[place] = np.zeros(rows + shape, jax.float0)
    return tuple(gradients)


def _for_argnums(gradients: tuple[Any, ...], argnums: ArgNums) -> Any:
    return gradients if isinstance(argnums, Iterable) else gradients[0]


def _scalar(output: Any) -> Any:
    if not is_array(output) or output.shape:
        raise BadTypeError(
            f"A gradient needs a scalar, but the function returned {describe(output)}.\n"
            "Reduce it to one number, set has_aux=True for a pair, or use om.filter_jacrev."
        )
    return output


@pickled_as("value_and_grad")
@_scoped
def _value_and_grad(
    fn: Any,
    args: Any,
    kwargs: Any,
    *,
    argnums: ArgNums,
    has_aux: bool,
    wrt: Filter,
    allow_int: bool = False,
    **options: Any,
) -> Any:
    call, integers = _differentiable(fn, args, kwargs, argnums, has_aux, allow_int)
    primals = call.choose(wrt)
    gradients, arrays = jax.grad(lambda xs: call.run(xs, _scalar), has_aux=True, **options)(primals)
    value, aux = call.commit(arrays)
    gradients = _gradients(call.input, call.indices, integers, gradients)
    return (value, aux) if has_aux else value, _for_argnums(gradients, argnums)


@pickled_as("grad")
def _grad(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    value, gradient = _value_and_grad(fn, args, kwargs, **options)
    return (gradient, value[1]) if options["has_aux"] else gradient


@_scoped
def _jacobian(
    mode: Any,
    fn: Any,
    args: Any,
    kwargs: Any,
    *,
    argnums: ArgNums,
    has_aux: bool,
    wrt: Filter,
    allow_int: bool = False,
    **options: Any,
) -> Any:
    call, integers = _differentiable(fn, args, kwargs, argnums, has_aux, allow_int)
    primals = call.choose(wrt)
    if not primals:
        raise BadValueError("A Jacobian needs an array to differentiate, and every one is frozen.")
    rows, arrays = mode(call.run, has_aux=True, **options)(primals)
    _, aux = call.commit(arrays)
    for index, row in rows.items():
        shape = call.output.types[call.output.graph.layout.paths[index]].shape
        rows[index] = _for_argnums(
            _gradients(call.input, call.indices, integers, row, shape), argnums
        )
    jacobian = call.output.filled(rows)
    return (jacobian, aux) if has_aux else jacobian


@pickled_as("jacfwd")
def _jacfwd(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return _jacobian(jax.jacfwd, fn, args, kwargs, **options)


@pickled_as("jacrev")
def _jacrev(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return _jacobian(jax.jacrev, fn, args, kwargs, **options)


@pickled_as("hessian")
def _hessian(fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return _jacfwd(wrap(_jacrev, fn, **options), args, kwargs, **options)


@overload
def filter_grad(
    fn: Callable[P, Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Callable[P, Any]: ...
@overload
def filter_grad(
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    wrt: Filter = Param,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
@refusing("reduce_axes", "with_logs")
def filter_grad(
    fn: Any = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Any:
    """`jax.grad` for functions that use modules.

    A module's gradient is a module of its class, with `None` outside `wrt`. Captured modules
    are constants. Writes happen once, in the forward pass.

    Args:
        fn: A function that returns a scalar.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        holomorphic: As in JAX: promise that `fn` is holomorphic, from complex to complex.
        allow_int: Give an integer argument a gradient of dtype `jax.float0`, and not an error.
        wrt: Which parameters of those arguments to differentiate. Buffers and frozen arrays are
            taken only where their kind is named, or by `...`. An argument that is itself an array
            or a float is always differentiated.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> print(om.filter_grad(cube)(om.Shared(2.0)).value)
        12.0
    """
    options = given(holomorphic=holomorphic, allow_int=allow_int)
    return wrap(_grad, fn, argnums=argnums, has_aux=has_aux, wrt=wrt, **options)


@overload
def filter_value_and_grad(
    fn: Callable[P, R],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Callable[P, tuple[R, Any]]: ...
@overload
def filter_value_and_grad(
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    wrt: Filter = Param,
) -> Callable[[Callable[P, R]], Callable[P, tuple[R, Any]]]: ...
@refusing("reduce_axes", "with_logs")
def filter_value_and_grad(
    fn: Any = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Any:
    """`jax.value_and_grad` for functions that use modules. See `filter_grad`.

    Args:
        fn: A function that returns a scalar.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        holomorphic: As in JAX: promise that `fn` is holomorphic, from complex to complex.
        allow_int: Give an integer argument a gradient of dtype `jax.float0`, and not an error.
        wrt: Which arrays of those arguments to differentiate, as for `om.filter_grad`.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> value, gradient = om.filter_value_and_grad(cube)(om.Shared(2.0))
        >>> print(value, gradient.value)
        8.0 12.0
    """
    options = given(holomorphic=holomorphic, allow_int=allow_int)
    return wrap(_value_and_grad, fn, argnums=argnums, has_aux=has_aux, wrt=wrt, **options)


@overload
def filter_jacfwd(
    fn: Callable[P, Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Filter = Param,
) -> Callable[P, Any]: ...
@overload
def filter_jacfwd(
    *, argnums: ArgNums = 0, has_aux: bool = False, holomorphic: bool = False, wrt: Filter = Param
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
def filter_jacfwd(
    fn: Any = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Filter = Param,
) -> Any:
    """`jax.jacfwd` for functions that use modules: a gradient in the place of each output.

    Args:
        fn: A function that returns arrays.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        holomorphic: As in JAX: promise that `fn` is holomorphic, from complex to complex.
        wrt: Which arrays of those arguments to differentiate, as for `om.filter_grad`.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> print(om.filter_jacfwd(cube)(om.Shared(jnp.ones(2))).value)
        [[3. 0.]
         [0. 3.]]
    """
    options = given(holomorphic=holomorphic)
    return wrap(_jacfwd, fn, argnums=argnums, has_aux=has_aux, wrt=wrt, **options)


@overload
def filter_jacrev(
    fn: Callable[P, Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Callable[P, Any]: ...
@overload
def filter_jacrev(
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    wrt: Filter = Param,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
def filter_jacrev(
    fn: Any = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Filter = Param,
) -> Any:
    """`jax.jacrev` for functions that use modules: a gradient in the place of each output.

    Args:
        fn: A function that returns arrays.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        holomorphic: As in JAX: promise that `fn` is holomorphic, from complex to complex.
        allow_int: Give an integer argument a gradient of dtype `jax.float0`, and not an error.
        wrt: Which arrays of those arguments to differentiate, as for `om.filter_grad`.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> print(om.filter_jacrev(cube)(om.Shared(jnp.ones(2))).value)
        [[3. 0.]
         [0. 3.]]
    """
    options = given(holomorphic=holomorphic, allow_int=allow_int)
    return wrap(_jacrev, fn, argnums=argnums, has_aux=has_aux, wrt=wrt, **options)


@overload
def filter_hessian(
    fn: Callable[P, Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Filter = Param,
) -> Callable[P, Any]: ...
@overload
def filter_hessian(
    *, argnums: ArgNums = 0, has_aux: bool = False, holomorphic: bool = False, wrt: Filter = Param
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
def filter_hessian(
    fn: Any = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    wrt: Filter = Param,
) -> Any:
    """`jax.hessian` for functions that use modules: `hessian.weight.bias` is one block.

    Args:
        fn: The function to differentiate twice.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        holomorphic: As in JAX: promise that `fn` is holomorphic, from complex to complex.
        wrt: Which arrays of those arguments to differentiate, as for `om.filter_grad`.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> print(om.filter_hessian(cube)(om.Shared(3.0)).value.value)
        18.0
    """
    options = given(holomorphic=holomorphic)
    return wrap(_hessian, fn, argnums=argnums, has_aux=has_aux, wrt=wrt, **options)


@pickled_as("pull_back")
@_scoped
def _pull_back(
    inputs: Template,
    output: Template,
    indices: Sequence[int],
    pullback: Any,
    cotangent: Any,
    integers: Integers = (),
) -> tuple[Any, ...]:
    (gradients,) = pullback(output.with_zeros(output.read(cotangent, "cotangent")))
    return _gradients(inputs, indices, integers, gradients)


@explained
@refusing("reduce_axes", "saveable_args", "in_nzs")
def filter_vjp(
    fn: Callable[..., Any], *primals: Any, has_aux: bool = False, wrt: Filter = Param
) -> tuple[Any, ...]:
    """`jax.vjp` for functions that use modules: `(output, pullback)`, then `aux` if there is one.

    Writes happen now, and not when the pullback is called. `None` in a cotangent is zero.

    Args:
        fn: The function to differentiate.
        *primals: Its arguments. The pullback gives a gradient for each, which for
            an integer has the dtype `jax.float0`.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.
        wrt: Which arrays of the arguments to differentiate, as for `om.filter_grad`.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> output, pullback = om.filter_vjp(cube, om.Shared(2.0))
        >>> (gradient,) = pullback(1.0)
        >>> print(output, gradient.value)
        8.0 12.0
    """
    call, integers = _differentiable(fn, primals, {}, range(len(primals)), has_aux, allow_int=True)
    _, pullback, arrays = jax.vjp(call.run, call.choose(wrt), has_aux=True)
    output, aux = call.commit(arrays)
    pull_back = functools.partial(
        _pull_back, call.input, call.output, tuple(call.indices), integers=integers
    )
    pullback = jax.tree_util.Partial(pull_back, pullback)
    return (output, pullback, aux) if has_aux else (output, pullback)


@explained
def filter_jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`jax.jvp` for functions that use modules: `(output, tangent)`, then `aux` if there is one.

    A module's tangent is a module of its class. `None` stands for what is not differentiated.

    Args:
        fn: The function to differentiate.
        primals: A tuple of its arguments.
        tangents: A tuple with a tangent for each.
        has_aux: Whether `fn` returns a pair, whose second part is passed through.

    Examples:
        >>> def cube(gain):
        ...     return gain.value**3
        >>> print(*om.filter_jvp(cube, (om.Shared(2.0),), (om.Shared(1.0),)))
        8.0 12.0
    """
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)) or (
        len(primals) != len(tangents)
    ):
        raise BadTypeError("filter_jvp takes its primals and tangents as tuples of one length.")
    for position, (primal, tangent) in enumerate(zip(primals, tangents, strict=True)):
        is_float = isinstance(tangent, float) or (is_array(tangent) and is_inexact(tangent))
        if is_float and _is_integer(primal) and not _is_zero(tangent):
            raise BadTypeError(
                f"Primal {position} is {describe(primal)}, so its tangent would be ignored.\n"
                "Pass a float, or None as the tangent."
            )
    call = Differentiable(fn, primals, has_aux)
    found = call.input.read(tuple(tangents), "tangents")
    call.indices = list(found)
    chosen = [call.flat.arrays[index] for index in found]
    _, pushed, arrays = jax.jvp(call.run, (chosen,), ([*found.values()],), has_aux=True)
    output, aux = call.commit(arrays)
    tangent = call.output.filled(pushed)
    return (output, tangent, aux) if has_aux else (output, tangent)
