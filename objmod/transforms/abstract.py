"""`filter_eval_shape` and `filter_make_jaxpr`, which trace a function and change nothing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import flatten, unflatten
from objmod.core.jax_internals.jaxprs import replay
from objmod.core.jax_internals.traces import current_trace, under_trace
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.lifting.wrapper import wrap
from objmod.transforms.options import given, refusing

P = ParamSpec("P")
R = TypeVar("R")


def _copy_result(call: LiftedCall, result: Any) -> list[Any]:
    flat = flatten(result)
    return call.finish(flat.rebuild(flat.arrays))


def _shapes(staged: StagedCall) -> Any:
    result, _ = unflatten(staged.outcome.graph, staged.shapes, staged.outcome.kept)
    return result


@explained
def filter_eval_shape(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """What `fn` would return, with a `jax.ShapeDtypeStruct` for each array. Nothing is changed.

    Every module in the result is such an abstract copy, even one that already existed.

    Args:
        fn: The function to trace.
        *args: Its arguments, in which a `jax.ShapeDtypeStruct` may stand for an array.
        **kwargs: Its keyword arguments.

    Examples:
        >>> model = om.filter_eval_shape(nn.Linear, 1000, 1000, key=jax.random.key(0))
        >>> model.weight
        ShapeDtypeStruct(shape=(1000, 1000), dtype=float32)
    """
    return _shapes(StagedCall.of(fn, args, kwargs, _copy_result).stage())


@pickled_as("make_jaxpr")
def _make_jaxpr(
    fn: Any, args: Any, kwargs: Any, *, axis_env: Any = None, return_shape: bool = False
) -> Any:
    staged = StagedCall.of(fn, args, kwargs, _copy_result if return_shape else None)

    def run(*inputs: Any) -> list[Any]:
        return replay(staged.jaxpr, *inputs, *staged.constants)

    trace = current_trace()

    def stage() -> None:
        with under_trace(trace):  # so that what it reads outside is not a tracer of this trace
            staged.stage()

    jax.make_jaxpr(stage, axis_env=axis_env)()  # the one public way to name axes
    jaxpr = jax.make_jaxpr(run, axis_env=axis_env)(*staged.inputs, *staged.values)
    return (jaxpr, _shapes(staged)) if return_shape else jaxpr


AxisEnv = Sequence[tuple[Hashable, int]] | None


@overload
def filter_make_jaxpr(
    fn: Callable[P, Any], *, axis_env: AxisEnv = None, return_shape: bool = False
) -> Callable[P, Any]: ...
@overload
def filter_make_jaxpr(
    *, axis_env: AxisEnv = None, return_shape: bool = False
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
@refusing("static_argnums")
def filter_make_jaxpr(
    fn: Any = None, *, axis_env: AxisEnv = None, return_shape: bool = False
) -> Any:
    """`jax.make_jaxpr` for functions that use modules. Nothing is changed.

    The inputs are the bare array arguments, then the arrays of each module touched. The outputs
    are the result's arrays, then those written.

    Args:
        fn: The function to trace.
        axis_env: Pairs of a name and a size, for the axes that collectives use.
        return_shape: Give a pair, whose second part is what `filter_eval_shape` would give.

    Examples:
        >>> gain = om.Shared(2.0)
        >>> om.filter_make_jaxpr(lambda x: gain.value * x)(jnp.ones(3))
        { lambda ; a:f32[3] b:f32[]. let c:f32[3] = mul b a in (c,) }
    """
    return wrap(_make_jaxpr, fn, **given(axis_env=axis_env, return_shape=return_shape))
