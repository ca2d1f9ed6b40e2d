"""Making, editing and running jaxprs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.extend.core as jex
import numpy as np
from jax.interpreters import partial_eval
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from objmod.core.jax_internals.traces import current_trace, staging_trace

_placeholder = jex.Primitive("objmod_placeholder")
_placeholder.multiple_results = True
_placeholder.def_abstract_eval(lambda anchor, *, types: types)


def placeholders(anchor: Any, types: Sequence[Any]) -> list[Any]:
    """New tracers of the staging trace of `anchor`, without which JAX might try to compute them."""
    return _placeholder.bind(anchor, types=tuple(types)) if types else []


def placeholders_as_inputs(traced: Any) -> Any:
    """A jaxpr like `traced`, whose inputs are its placeholders and then its constants."""
    inputs = [v for eqn in traced.eqns if eqn.primitive is _placeholder for v in eqn.outvars]
    eqns = [eqn for eqn in traced.eqns if eqn.primitive is not _placeholder]
    (anchor,) = traced.invars
    for index, eqn in enumerate(eqns):
        if anchor in eqn.invars:  # `jax.debug.breakpoint` takes every tracer on Python's stack
            constant = jex.Literal(np.False_, anchor.aval)
            eqns[index] = eqn.replace(invars=[constant if x is anchor else x for x in eqn.invars])
    return _edited(traced, [*inputs, *traced.constvars], eqns)


def constants_as_inputs(traced: Any) -> Any:
    """A jaxpr like `traced`, whose inputs are its constants and then its own."""
    return _edited(traced, [*traced.constvars, *traced.invars], traced.eqns)


def pruned(jaxpr: Any, outputs: int, inputs: int) -> tuple[Any, list[bool]]:
    """What the first `outputs` of a jaxpr need, with its first `inputs`; and the inputs kept."""
    is_wanted = [index < outputs for index in range(len(jaxpr.outvars))]
    return partial_eval.dce_jaxpr(jaxpr, is_wanted, [i < inputs for i in range(len(jaxpr.invars))])


def _edited(jaxpr: Any, inputs: list[Any], eqns: list[Any]) -> Any:
    names = jaxpr.debug_info.with_unknown_names()
    return jex.Jaxpr([], inputs, jaxpr.outvars, eqns, jaxpr.effects, names, jaxpr.is_high)


def is_jaxpr(value: Any) -> bool:
    """Older JAX has two classes: a closed jaxpr has `consts`, and an open one does not."""
    return isinstance(value, jex.Jaxpr | jex.ClosedJaxpr)  # pyright: ignore


def input_and_output_types(jaxpr: Any) -> tuple[list[Any], list[Any]]:
    return [v.aval for v in jaxpr.invars], [v.aval for v in jaxpr.outvars]


def replay(jaxpr: Any, *inputs: Any) -> list[Any]:
    # As in JAX's own replays: operations such as `jnp.var` make NaNs that they then discard.
    # But JAX recurses for ever if a NaN leaves a `shard_map` that it runs an operation at a time.
    is_stepping = type(staging_trace(current_trace())).__name__ == "ShardMapTrace"
    with jax.debug_nans(is_stepping and jax.debug_nans.value):
        return list(jax.core.eval_jaxpr(jaxpr, [], *inputs))


def replay_whole(jaxpr: Any, *inputs: Any) -> list[Any]:
    """`replay` as one call, since binding each operation again adds a quarter to a first call."""

    def staged(x: Any) -> tuple[Any, Any]:
        return ~x, ~x

    # The jit primitive has many parameters, so borrow those of a call with one input and two
    # outputs. A tuple of one has an item for each input, and a tuple of two for each output.
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(staged))(np.False_).eqns
    counts = {1: len(inputs), 2: len(jaxpr.outvars)}
    options = {
        name: option[:1] * counts[len(option)] if type(option) is tuple and option else option
        for name, option in call.params.items()
    }
    closed = jaxpr if hasattr(jaxpr, "consts") else jex.ClosedJaxpr(jaxpr, [])  # pyright: ignore
    try:
        return call.primitive.bind(*inputs, **options | {"jaxpr": closed})
    except Exception as error:
        raise_if_invalid_number(error)
        raise


def raise_if_invalid_number(error: Exception) -> None:
    """Under `debug_nans`, only `jax.jit` itself turns JAX's internal error into the public one."""
    if type(error).__name__ == "InternalFloatingPointError":
        raise FloatingPointError(f"invalid value ({error.args[-1]}) in om.filter_jit") from None


def auto_mesh(mesh: Any) -> Any:
    """`mesh` with Auto axes in place of its Explicit ones."""
    types = [AxisType.Auto if kind is AxisType.Explicit else kind for kind in mesh.axis_types]
    return mesh.update(axis_types=tuple(types)) if mesh.explicit_axes else mesh


def replay_on_auto_axes(jaxpr: Any, *inputs: Any) -> list[Any]:
    """Replay a jaxpr traced on Explicit mesh axes. Call it under an Auto mesh, with inputs on it.

    On Explicit axes every intermediate has a fixed sharding, and an initializer's is "replicated":
    each device would draw a whole weight and then keep a slice. Tracing on Auto axes to begin with
    is no way out, because JAX then refuses any key that was made under the Explicit mesh.
    """
    # An equation's context holds the mesh that it was traced under, so take that of a new one.
    context = jax.make_jaxpr(jax.lax.neg)(0).eqns[0].ctx
    eqns = [eqn.replace(params=_params_on_auto_axes(eqn), ctx=context) for eqn in jaxpr.eqns]
    return replay(_edited(jaxpr, [*jaxpr.constvars, *jaxpr.invars], eqns), *inputs)


def _params_on_auto_axes(eqn: Any) -> dict[str, Any]:
    if eqn.primitive.name == "shard_map":  # its body is on Manual axes either way
        return eqn.params | {"mesh": auto_mesh(eqn.params["mesh"])}
    return {name: _on_auto_axes(param) for name, param in eqn.params.items()}


def _on_auto_axes(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_on_auto_axes, param))
    if isinstance(param, NamedSharding):
        mesh = param.mesh
        return NamedSharding(auto_mesh(mesh), PartitionSpec()) if mesh.explicit_axes else param
    if not is_jaxpr(param):
        return param
    constants = getattr(param, "consts", ())
    types = [x.aval.update(sharding=_on_auto_axes(x.aval.sharding)) for x in param.invars]
    closed = jax.make_jaxpr(lambda *xs: replay_on_auto_axes(param, *constants, *xs))(*types)
    return closed if hasattr(param, "consts") else closed.jaxpr
