"""The running trace, and the tracers and arrays that belong to one.

A *trace* is JAX's object for one running transform. A *staging* trace records a jaxpr (jit, scan,
cond, checkpoint), which JAX then caches by the identity of the traced function.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.extend.core as jex
import jax.numpy as jnp
from jax.interpreters import batching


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
