"""The value at a time that a solve did not reach: NaN, with NaN for each derivative that uses it.

A plain NaN will not do. As a constant its gradient is zero, and as a factor it also spoils the
gradient of a loss that leaves it out. So it is a primitive: an unknown function of `link`, a
weighted sum of the solve's inputs. Its derivatives are that function times tangents and
cotangents, the *factors*. The product is NaN, or zero if a factor is.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from objmod.core.jax_internals import as_array, define_primitive, is_linear, is_zero
from objmod.core.kinds import is_inexact
from objmod.ode.failure import batch_elementwise
from objmod.ode.step import State


def _value(is_unknown: Any, link: Any, *factors: Any) -> list[Any]:
    is_used = functools.reduce(jnp.logical_and, [factor != 0 for factor in factors], is_unknown)
    with jax.debug_nans(False):  # under `disable_jit`, it would stop at a NaN that is not chosen
        return [jnp.where(is_used, jnp.nan, jnp.zeros_like(link))]


def _jvp(primals: Any, tangents: Any) -> Any:
    terms = [
        [*primals, tangent] if place == 1 else [*primals[:place], tangent, *primals[place + 1 :]]
        for place, tangent in enumerate(tangents)
        if not is_zero(tangent)
    ]
    return [_unknown(*primals)], [functools.reduce(jnp.add, [_unknown(*term) for term in terms])]


def _transpose(bars: Any, *operands: Any) -> Any:
    swapped = [as_array(bars[0]) if is_linear(x) else x for x in operands]
    return [_unknown(*swapped) if is_linear(x) else None for x in operands]


_unknown_p = define_primitive(
    "objmod_unknown",
    run=_value,
    types=lambda is_unknown, link, *factors: ([link], set()),
    batch=lambda *given: batch_elementwise(_unknown_p, *given),
    jvp=_jvp,
    transpose=_transpose,
)


def _unknown(*operands: Any) -> Any:
    return _unknown_p.bind(*operands)[0]


def _total(number: int, array: Any) -> Float[Array, ""]:
    """A sum with irrational weights, so that tangents such as (1, -1) do not cancel."""
    weights = jnp.sqrt(jax.lax.iota(jnp.float32, array.size) + math.e * (number + 1))
    real = array.real + math.pi * array.imag if jnp.iscomplexobj(array) else array
    return jnp.sum(real.astype(jnp.float32) * weights.reshape(array.shape))


def mark_unreached(ys: State, is_reached: Bool[Array, " times"], inputs: Sequence[Any]) -> State:
    """`ys`, with NaN at each time that was not reached, as a function of all the `inputs`."""
    link = sum(_total(number, array) for number, array in enumerate(inputs) if is_inexact(array))

    def mark(y: Any) -> Any:
        zeros = jnp.zeros_like(y.real)
        is_known = is_reached.reshape(-1, *[1] * (y.ndim - 1)) | (zeros != 0)

        operands = ~is_known, zeros + jnp.astype(link, zeros.dtype)
        gap = _unknown(*operands)
        if jnp.iscomplexobj(y):
            gap = jax.lax.complex(gap, _unknown(*operands))
        return jnp.where(is_known, y, 0) + gap

    return [*map(mark, ys)]
