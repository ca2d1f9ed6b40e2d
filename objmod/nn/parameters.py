"""Making and using parameters: stored in the layer's `dtype`, and used in that of its input."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Shaped

import objmod as om
from objmod.core.base.node import Node
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import mismatch
from objmod.nn.meshes import gathered, is_explicit, spec_of

LECUN_NORMAL: Initializer = jax.nn.initializers.lecun_normal()
LECUN_NORMAL_ROWS: Initializer = jax.nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)
ZEROS: Initializer = jax.nn.initializers.zeros

_FLAT_SIZES = 2**14, 2**17, 2**20


def held(value: Any) -> Any:
    """What a layer's field stands for: the array of an `om.Shared`, or else the value itself."""
    # The first test is there for speed, since that against an abstract class is slow.
    return value.value if isinstance(value, Node) and isinstance(value, om.Shared) else value


def store(layer: om.Module, name: str, array: Shaped[Array, "..."]) -> None:
    """Assign to a layer's field, or to the `om.Shared` in it, so that a tie holds."""
    if isinstance(shared := getattr(layer, name), om.Shared):
        shared.value = array
    else:
        setattr(layer, name, array)


def check_dtype(layer: Any, dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise mismatch(layer, "a floating or complex dtype", jnp.dtype(dtype))


def cast(x: Shaped[Array, "*shape"], dtype: DTypeLike) -> Shaped[Array, "*shape"]:
    return x if x.dtype == dtype else x.astype(dtype)  # even an idle `astype` slows tracing


def floating(
    x: Shaped[Array, "*shape"], weight: Shaped[Array, "..."] | None = None
) -> Inexact[Array, "*shape"]:
    """`x` in the dtype to compute in: its own, unless it is integer or `weight` is complex."""
    dtype = jnp.dtype(jnp.float32) if weight is None else weight.dtype
    if x.dtype == dtype:
        return x
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return x.astype(jnp.promote_types(x.dtype, dtype))
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(dtype)


def widened(x: Shaped[Array, "*shape"]) -> Inexact[Array, "*shape"]:
    """`x` in at least float32, for statistics."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else floating(x)


def ready_for(
    x: Shaped[Array, "..."], parameter: Shaped[Array, "*shape"], features: int = 1
) -> Shaped[Array, "*shape"]:
    """`parameter` in the dtype of `x`, and whole on the devices that divide the batch of `x`.

    `features` is the number of axes of `x` that are not batch axes.
    """
    return gathered(cast(parameter, x.dtype), x, features)


def project(
    x: Inexact[Array, "*batch inputs"], weight: Inexact[Array, "inputs outputs"]
) -> Inexact[Array, "*batch outputs"]:
    weight = ready_for(x, weight)
    if not is_explicit():
        return x @ weight
    return jnp.matmul(x, weight, out_sharding=jax.P(*spec_of(x)[:-1], spec_of(weight)[-1]))


def add_bias(
    y: Inexact[Array, "*shape"], bias: Shaped[Array, "..."] | None
) -> Inexact[Array, "*shape"]:
    return y if bias is None else y + ready_for(y, bias, bias.ndim)


def weight_and_bias(
    layer: Any,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    weight_init: Initializer,
    bias_init: Initializer | None,
    key: KeySource,
) -> tuple[Inexact[Array, "*inputs outputs"], Inexact[Array, " outputs"] | None]:
    check_dtype(layer, dtype)
    weight_key, bias_key = jax.random.split(drawn(key))
    bias = None if bias_init is None else initialized(bias_init, bias_key, shape[-1:], dtype)
    return initialized(weight_init, weight_key, shape, dtype), bias


def initialized(
    init: Initializer, key: Any, shape: tuple[int, ...], dtype: DTypeLike
) -> Inexact[Array, "..."]:
    """`init(key, shape, dtype)`, for the defaults without compiling a program for each shape.

    With JAX's default keys, element `i` of a draw does not depend on its shape. So a flat draw of
    one of a few sizes, cut on the host, gives the very same weights.
    """
    is_default = any(init is default for default in (LECUN_NORMAL, LECUN_NORMAL_ROWS, ZEROS))
    size = math.prod(shape)
    if not is_default or size > _FLAT_SIZES[-1] or not _is_ordinary(key, dtype):
        return init(key, shape, dtype)
    if init is ZEROS:
        return jax.device_put(np.zeros(shape, dtype))
    fan_in = size // shape[-1] if init is LECUN_NORMAL else shape[-1]
    row = 1, next(flat for flat in _FLAT_SIZES if size <= flat)
    of_a_row = jax.nn.initializers.variance_scaling(1 / fan_in, "fan_in", "truncated_normal")
    return jax.device_put(jax.device_get(of_a_row(key, row, dtype))[0, :size].reshape(shape).copy())


def _is_ordinary(key: Any, dtype: DTypeLike) -> bool:
    """Whether the draw is eager, real, by the default generator, and on no given device."""
    if current_trace() is not EAGER or not jax.sharding.get_abstract_mesh().empty:
        return False
    if not isinstance(key, jax.Array) or key.committed:
        return False
    return (
        jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]
        and jax.random.key_impl(key) == "threefry2x32"
        and jnp.issubdtype(dtype, jnp.floating)
        and jax.dtypes.canonicalize_dtype(dtype) == jnp.dtype(dtype)
    )
