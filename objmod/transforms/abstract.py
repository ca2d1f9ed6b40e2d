"""`filter_eval_shape` and `filter_make_jaxpr`, which trace a function and change nothing."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax

from objmod.core.graph import flatten, unflatten
from objmod.core.jax_internals import replay
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.lifting.wrapper import wrap

P = ParamSpec("P")
R = TypeVar("R")


@explained
def filter_eval_shape(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """What `fn` would return, with a `jax.ShapeDtypeStruct` for each array. Nothing is changed.

    Every module in the result is such an abstract copy, even one that already existed.

    Args:
        fn: The function to trace.
        *args: Its arguments, in which a `jax.ShapeDtypeStruct` may stand for an array.
        **kwargs: Its keyword arguments.

    Example:
        >>> model = om.filter_eval_shape(nn.Linear, 1000, 1000, key=jax.random.key(0))
        >>> model.weight
        ShapeDtypeStruct(shape=(1000, 1000), dtype=float32)
    """

    def copy_result(call: LiftedCall, result: Any) -> list[Any]:
        flat = flatten(result)
        return call.finish(flat.rebuild(flat.arrays))

    staged = StagedCall.of(fn, args, kwargs, copy_result).stage()
    result, _ = unflatten(staged.outcome.graph, staged.shapes, staged.outcome.kept)
    return result


def _make_jaxpr(fn: Any, args: Any, kwargs: Any) -> Any:
    staged = StagedCall.of(fn, args, kwargs).stage()
    traced = jax.make_jaxpr(lambda *inputs: replay(staged.jaxpr, *inputs, *staged.constants))
    return traced(*staged.inputs, *staged.values)


@overload
def filter_make_jaxpr(fn: Callable[P, Any]) -> Callable[P, Any]: ...
@overload
def filter_make_jaxpr() -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
def filter_make_jaxpr(fn: Any = None) -> Any:
    """`jax.make_jaxpr` for functions that use modules. Nothing is changed.

    The inputs are the bare array arguments, then the arrays of each module touched. The outputs
    are the result's arrays, then those written.

    Args:
        fn: The function to trace.

    Example:
        >>> gain = om.Shared(2.0)
        >>> om.filter_make_jaxpr(lambda x: gain.value * x)(jnp.ones(3))
        { lambda ; a:f32[3] b:f32[]. let c:f32[3] = mul b a in (c,) }
    """
    return wrap(_make_jaxpr, fn)
