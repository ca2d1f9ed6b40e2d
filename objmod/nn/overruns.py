"""Raising when a cache is overrun, in compiled code too.

There a check is a conditional, for which an accelerator waits on the host. The layers of a model
fill their caches in step, so one check stands for them all. A cache that is out of step with the
checked one still gives NaN when it is overrun.
"""

import functools
import weakref
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from objmod.core.jax_internals.exporting import unless_exported
from objmod.core.jax_internals.traces import current_trace
from objmod.nn.checks import LayerError, mismatch

# For each running trace, by `(new, max_length)`: the ids of the caches since the latest check.
_covered: weakref.WeakKeyDictionary[Any, dict[Any, set[int]]] = weakref.WeakKeyDictionary()


def overrun(max_length: Any, received: Any) -> LayerError:
    fix = "Pass a larger max_length to nn.decoding or init_cache, or set `cache.length = 0`."
    return mismatch("KeyValueCache", f"at most {max_length} positions", received, fix)


def checked_start(cache: Any, start: Int[Array, "*blocks"], new: int) -> Int[Array, "*blocks"]:
    """`start`, if `new` positions fit after it. XLA drops the check unless the result is used."""
    if not isinstance(start, jax.core.Tracer):
        _refuse_overrun(np.asarray(start), new, cache.max_length)
        return start
    rounds, sizes = _covered.setdefault(current_trace(), {}), (new, cache.max_length)
    if sizes in rounds and id(cache) not in rounds[sizes]:
        rounds[sizes].add(id(cache))
        return start
    rounds[sizes] = {id(cache)}
    return _checked_at_run_time(start, *sizes)


def _overruns(start: Any, new: int, max_length: int) -> Any:
    return (start < 0) | (start > max_length - new)


def _refuse_overrun(start: np.ndarray, new: int, max_length: int) -> np.ndarray:
    if (wrong := start[_overruns(start, new, max_length)]).size:
        raise overrun(max_length, f"{new} after {wrong[0]}")
    return start


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checked_at_run_time(start: Array, new: int, max_length: int) -> Array:
    return unless_exported(functools.partial(_checked_on_host, new, max_length), start)


def _checked_on_host(new: int, max_length: int, start: Array) -> Array:
    """`start`, by way of the host only if it overruns. `eqx.error_if` would leak a tracer."""

    def on_host() -> Array:
        result = jax.pure_callback(
            lambda start: _refuse_overrun(np.asarray(start), new, max_length),
            jax.ShapeDtypeStruct(start.shape, start.dtype),
            start,
            vmap_method="sequential",
        )
        return jnp.minimum(start, result)  # both branches must vary over the same mesh axes

    return jax.lax.cond(_overruns(start, new, max_length).any(), on_host, lambda: start)
