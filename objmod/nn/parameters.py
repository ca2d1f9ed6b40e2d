"""Making and using parameters: stored in the layer's `dtype`, and used in that of its input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Shaped

import objmod as om
from objmod.core.base.node import Node
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import mismatch
from objmod.nn.meshes import gathered, is_explicit, spec_of

LECUN_NORMAL: Initializer = jax.nn.initializers.lecun_normal()
ZEROS: Initializer = jax.nn.initializers.zeros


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
    bias = None if bias_init is None else bias_init(bias_key, shape[-1:], dtype)
    return weight_init(weight_key, shape, dtype), bias
