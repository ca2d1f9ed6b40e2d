"""All that leans on JAX's internals, so that a new JAX breaks objmod in one place.

Nothing here imports a private module, but JAX promises none of this behaviour. Each assumption has
a test in `tests/core/test_jax_internals.py` that names it.

A *trace* is JAX's object for one running transform. A *staging* trace records a jaxpr (jit, scan,
cond, checkpoint), which JAX then caches by the identity of the traced function.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.core
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.extend.linear_util import WrappedFun
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from objmod.core.routes import cell_value
from objmod.core.static import Identity, fingerprint

# Traces


def _take_trace(_: object) -> Any:
    with jex.take_current_trace() as trace:
        return trace


# JAX means to remove `find_top_trace`. Its successor is five times as slow, which adds a seventh to
# `jax.tree.map` over a model, so it takes over only then. `vars` hides a name that is deprecated.
_find_trace = vars(jex).get("find_top_trace", _take_trace)
under_trace = jex.set_current_trace

with jax.core.eval_context():
    EAGER = _take_trace(())  # the trace outside every transform


def current_trace() -> Any:
    return _find_trace(()) or EAGER  # there is none inside a primitive's own rules


@functools.cache
def _staging_type() -> type:
    found: list[type] = []
    jax.make_jaxpr(lambda: found.append(type(current_trace())))()
    return found[0]


def staging_trace(trace: Any, stop: Any = None) -> Any:
    """The nearest staging trace from `trace` outwards, short of `stop`, or `None`."""
    while trace is not stop and trace is not EAGER:
        parent = getattr(trace, "parent_trace", None)
        if parent is None or isinstance(trace, _staging_type()):
            return trace  # if what is around a trace is unknown, assume that JAX caches it
        trace = parent
    return None


@jax.tree_util.register_static
class _Serial(int):
    pass


_serials = itertools.count()


@jax.jit
def _new_serial() -> _Serial:
    return _Serial(next(_serials))


def settings_fingerprint() -> Hashable:
    """Equal wherever JAX traces under the same settings, such as x64, precision and axis names."""
    return _new_serial.eval_shape()  # JAX runs the body once for each set of settings


class _LivenessCheck(jex.Primitive):
    """Computes nothing; binding any primitive makes JAX check its operands for dead tracers."""

    skip_canonicalization = True

    def bind_with_trace(self, *_: Any) -> None:
        return None


_liveness_check = _LivenessCheck("liveness_check")


def any_escaped(arrays: Sequence[Any]) -> bool:
    """Whether one of `arrays` is a tracer whose transform has ended.

    Under another transform this misses those that JAX itself only reports later.
    """
    if not any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, arrays))):
        return False
    if current_trace() is EAGER:
        return True
    try:
        _liveness_check.bind(*[array for array in arrays if isinstance(array, jax.core.Tracer)])
    except jax.errors.UnexpectedTracerError:
        return True
    return False


def _report_batched(_: Any, arrays: Any, dims: Any, *, report: Callable[[Any], None]) -> Any:
    report([dim is not None for dim in dims])
    return [], []


_probe = jex.Primitive("objmod_probe")
_probe.multiple_results = True
batching.fancy_primitive_batchers[_probe] = _report_batched


def are_batched(arrays: Sequence[Any]) -> list[bool]:
    """Whether each array has an axis of the `jax.vmap` that this is called directly under."""
    batched: list[bool] = []
    _probe.bind(*arrays, report=batched.extend)
    return batched


def twin_of(array: Any) -> Any:
    """Another object for the same memory. If a trace uses it, it lives while JAX keeps that."""
    with jax.core.eval_context():
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = jax.random.key_data(array)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        # The public `make_array_from_single_device_arrays` would commit it to its devices.
        shards = [shard.data for shard in array.addressable_shards]
        return type(array)(array.aval, array.sharding, shards, array.committed)


# Walking pytrees


def notes_of_walk(caller: FrameType | None) -> dict[Any, Any]:
    """A dict that lasts for one `jax.tree` call, given the caller of a node's flatten function.

    JAX walks a tree in C++, so each node has the same caller, and the dict dies with that frame.
    Any other frame, such as the caller of a jitted function, may go on to edit the tree.
    """
    if caller is None or caller.f_code.co_filename != jax.tree_util.tree_map.__code__.co_filename:
        return {}
    return caller.f_locals.setdefault("objmod notes", {})


# The types of arrays, as `jax.typeof` gives them

TYPE_ATTRIBUTE = "aval"  # of a `jax.Array`: its `jax.typeof`, far quicker


def varying_axes(aval: Any) -> frozenset[Any]:
    """The mesh axes over which a value of this type differs, under `shard_map`."""
    return aval.manual_axis_type.varying


def retyped(aval: Any, dtype: Any, weak_type: bool, varying: frozenset[Any]) -> Any:
    axes = aval.manual_axis_type.update(varying=varying)
    return aval.update(dtype=dtype, weak_type=weak_type, manual_axis_type=axes)


def slice_type(array: Any) -> Any:
    return jex.mapped_aval(array.shape[0], 0, jax.typeof(array))


def stacked_type(aval: Any, count: Any, axis: int) -> Any:
    return jex.unmapped_aval(count, axis, aval)


def cotangent_type(aval: Any) -> Any:
    return aval.to_ct_aval()


zeros_of_type = ad.zeros_like_aval


def type_on_mesh(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
    return jax.typeof(array).update(sharding=NamedSharding(mesh, spec), weak_type=False)


# Making and running jaxprs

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


def _is_jaxpr(value: Any) -> bool:
    """Older JAX has two classes: a closed jaxpr has `consts`, and an open one does not."""
    return isinstance(value, jex.Jaxpr) or isinstance(getattr(value, "jaxpr", None), jex.Jaxpr)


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
    if not _is_jaxpr(param):
        return param
    constants = getattr(param, "consts", ())
    types = [x.aval.update(sharding=_on_auto_axes(x.aval.sharding)) for x in param.invars]
    closed = jax.make_jaxpr(lambda *xs: replay_on_auto_axes(param, *constants, *xs))(*types)
    return closed if hasattr(param, "consts") else closed.jaxpr


# Exporting


def _lower_check(context: Any, x: Any, *, check: Callable[[Any], Any]) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return [x]
    return mlir.lower_fun(check, multiple_results=False)(context, x)


def _batch_check(_: Any, arrays: Any, dims: Any, *, check: functools.partial[Any]) -> Any:
    (x,), (dim,) = arrays, dims
    mapped = check if dim is None else functools.partial(jax.vmap(check, dim, dim))
    return unless_exported(mapped, x), dim


_check = jex.Primitive("objmod_check")
_check.def_impl(lambda x, *, check: check(x))
_check.def_abstract_eval(lambda x, *, check: x)
mlir.register_lowering(_check, _lower_check)
batching.fancy_primitive_batchers[_check] = _batch_check


def unless_exported(check: functools.partial[Any], x: Any) -> Any:
    """`check(x)`, which gives the integer array `x` back or raises from a callback.

    A program made by `jax.export` can hold no callback, so there this is just `x`. JAX shares
    traces between `jit` and `export`, so only lowering can tell the two apart.
    """
    return _check.bind(x, check=check)


# Reading jaxprs


def weak_conversions(jaxpr: Any) -> list[tuple[Any, Any]]:
    """The old and the new dtype wherever a weakly typed variable is converted to another."""
    found = [pair for inner in jex.subjaxprs(jaxpr) for pair in weak_conversions(inner)]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "convert_element_type" and isinstance(eqn.invars[0], jex.Var):
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval
            if old.weak_type and old.dtype != new.dtype:
                found.append((old.dtype, new.dtype))
    return found


def _equations(jaxpr: Any) -> list[Any]:
    inner = [eqn for called in jex.subjaxprs(jaxpr) for eqn in _equations(called)]
    return [*jaxpr.eqns, *inner]


class Nested(NamedTuple):
    """The jaxprs that one operation holds: a body, or else branches."""

    jaxprs: list[Any]
    runs: int | None  # how often it runs one, if that is known
    copies: int  # how often the lowered program spells one out


def nested_in(jaxpr: Any) -> list[Nested]:
    found = []
    for eqn in jaxpr.eqns:
        name, jaxprs = eqn.primitive.name, [*jex.jaxprs_in_params(eqn.params)]
        if name == "scan":
            length = eqn.params["length"]
            unroll = min(eqn.params["unroll"] or length, length)
            found.append(Nested(jaxprs, length, length and unroll + length % unroll))
        elif name == "while" or name.startswith("objmod_solve"):
            found.append(Nested(jaxprs, None, 1))
        elif jaxprs:
            found.append(Nested(jaxprs, 1, 1))
    return found


def holds_custom_vjp(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "custom_vjp_call" for eqn in _equations(jaxpr))


def holds_checks(jaxpr: Any) -> bool:
    """Whether it calls `checkify.check`."""
    return any(type(effect).__name__ == "ErrorEffect" for effect in jaxpr.effects)


def outward_effects(jaxpr: Any) -> set[Any]:
    """Its effects, but for that of making a `jax.Ref`, which lowering a primitive sees to."""
    return {x for x in jaxpr.effects if type(x).__name__ != "InternalMutableArrayEffect"}


def axis_of(effect: Any) -> Hashable | None:
    """The name of the map or mesh axis, if the effect says that an operation uses one."""
    return effect.name if type(effect).__name__ == "NamedAxisEffect" else None


def collective_axes(jaxpr: Any) -> tuple[Hashable, ...]:
    """The names of the axes outside a jaxpr along which it exchanges values."""
    effects = {
        effect
        for eqn in _equations(jaxpr)
        if eqn.primitive.name != "axis_index" and not any(jex.jaxprs_in_params(eqn.params))
        for effect in eqn.effects & jaxpr.effects
    }
    return tuple(sorted({*map(axis_of, effects)} - {None}, key=repr))


def jaxpr_fingerprint(jaxpr: Any) -> tuple[Hashable, set[str]]:
    """Equal for jaxprs of equal operations; and the primitives whose functions it leaves out."""
    left_out: set[str] = set()
    return _operations(jaxpr, left_out, {}), left_out


def _operations(jaxpr: Any, left_out: set[str], known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def use(atom: Any) -> Hashable:
        if isinstance(atom, jex.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    def define(variables: Sequence[Any]) -> Hashable:
        numbers.update({variable: len(numbers) + i for i, variable in enumerate(variables)})
        return tuple(variable.aval for variable in variables)

    def parameter(primitive: str, value: Any) -> Hashable:
        if _is_jaxpr(value):
            if id(value) not in known:
                constants = tuple(map(Identity, getattr(value, "consts", ())))
                known[id(value)] = _operations(value, left_out, known), constants
            return known[id(value)]
        if isinstance(value, tuple | list):
            return tuple(parameter(primitive, item) for item in value)
        if isinstance(value, WrappedFun | FunctionType):
            return left_out.add(primitive)
        return fingerprint(value)

    parts = [define([*jaxpr.constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        options = tuple((n, parameter(eqn.primitive.name, v)) for n, v in eqn.params.items())
        operands = tuple(map(use, eqn.invars))
        parts.append((eqn.primitive, options, eqn.ctx, operands, define(eqn.outvars)))
    return *parts, tuple(map(use, jaxpr.outvars))


# Primitives, and what their rules are given


def define_primitive(
    name: str,
    *,
    run: Any,
    types: Any,
    batch: Any,
    jvp: Any = None,
    transpose: Any = None,
    x64: Any = None,
) -> Any:
    """A primitive with a list of results. Each rule also takes the primitive's parameters.

    Args:
        run: `run(*operands)` computes it with JAX's operations, eagerly and when it is compiled.
        types: `types(*operand_types)` gives the results' types, and its effects.
        batch: `batch(axis, operands, dims)` gives results and their mapped dimensions. `axis` has
            the `name` and `spmd_name` of the `vmap`. It is called even if no operand is mapped.
        jvp: `jvp(primals, tangents)` gives results and their tangents. See `is_zero`.
        transpose: `transpose(cotangents, *operands)` gives theirs. See `is_linear`.
        x64: `x64()` says whether `run` needs 64-bit types. By default, if an operand has one.
    """

    def lower(context: Any, *operands: Any, **options: Any) -> Any:
        # A user's `jax.enable_x64` block may have ended before JAX lowers what was made in it.
        is_wide = any(x.dtype in (np.float64, np.complex128) for x in context.avals_in)
        with jax.enable_x64(is_wide if x64 is None else x64(**options)):
            return mlir.lower_fun(run)(context, *operands, **options)

    primitive = jex.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(types)
    mlir.register_lowering(primitive, lower)
    batching.fancy_primitive_batchers[primitive] = batch
    if jvp is not None:
        ad.primitive_jvps[primitive] = jvp
    if transpose is not None:
        ad.primitive_transposes[primitive] = transpose
    return primitive


def lanes_first(axis: Any, array: Any, dim: int | None) -> Any:
    """For a batching rule: `array` with the mapped axis in front, even if it was not mapped."""
    mesh_axis = axis.explicit_mesh_axis
    array = batching.bdim_at_front(array, dim, axis.size, mesh_axis)
    if mesh_axis and jax.typeof(array).sharding.mesh.empty:  # JAX leaves such a constant whole
        return jax.sharding.reshard(array, PartitionSpec(mesh_axis))
    return array


def is_zero(tangent: Any) -> bool:
    """Whether JAX knows a tangent or a cotangent to be zero, and so has made no array of it."""
    return type(tangent) is ad.Zero


def zero_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


as_array = ad.instantiate_zeros
is_linear = ad.is_undefined_primal  # an operand that a transpose must give a cotangent for


# What a jaxpr keeps for later

# What JAX's wrappers hold for their own use: their trace, their results so far, and names.
_BOOKKEEPING = "DynamicJaxprTrace", "Store", "EqualStore", "DebugInfo", "object"
_MEMO = "cells"


class Kept(NamedTuple):
    """Functions, with the static arguments that JAX will give them."""

    callbacks: list[Any]
    rules: list[Any]


def kept_by(jaxpr: Any) -> Kept:
    """The callbacks that a jaxpr runs, and its derivative rules, out of JAX's wrappers.

    A wrapper that is not known here is listed itself, and so compared by identity: a new JAX can
    cost a compilation, but not give a wrong result.
    """
    kept, jaxprs, seen = Kept([], []), {id(jaxpr): jaxpr}, {}
    for inner in (pending := [jaxpr]):
        for eqn in inner.eqns:
            is_rule = eqn.primitive.name.startswith("custom_")
            for value in filter(_is_code, eqn.params.values()):
                _unwrap(value, kept.rules if is_rule else kept.callbacks, seen)
        new = {id(x): x for x in jex.subjaxprs(inner) if id(x) not in jaxprs}
        jaxprs |= new
        pending += new.values()
    return kept


def _is_code(parameter: Any) -> bool:
    return isinstance(parameter, WrappedFun) or callable(parameter)


def _unwrap(value: Any, found: list[Any], seen: dict[int, Any]) -> None:
    if type(value).__name__ in _BOOKKEEPING:
        return
    if (parts := _wrapped(value)) is None:
        found.append(value)
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in parts:
            _unwrap(part, found, seen)


def _wrapped(value: Any) -> list[Any] | None:
    cls = type(value)
    if cls is WrappedFun:
        return [value.f, *[arguments for _, arguments in value.transforms], value.params]
    if cls in (tuple, list, dict):
        return [len(value), *(value.items() if cls is dict else value)]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls is FunctionType and str(value.__globals__.get("__name__")).startswith("jax."):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [
            value.__code__,
            value.__defaults__,
            *[cell_value(x) for n, x in cells if n != _MEMO],
        ]
    if cls.__name__ in ("Unhashable", "WrapHashably", "_HashableByObjectId"):
        return [value.val]
    if cls.__name__ == "_FlatCallback":
        return [getattr(value, name) for name in value.__dataclass_fields__]
    return None
