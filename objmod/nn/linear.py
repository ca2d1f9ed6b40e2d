"""Dense layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

import objmod as om
from objmod.transforms.lazy import Lazy


class Linear(om.Module):
    """`x @ weight + bias`, over the last axis."""

    weight: Float[Array, "in_features out_features"]
    bias: Float[Array, " out_features"] | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = jax.nn.initializers.lecun_normal(),
        bias_init: Initializer = jax.nn.initializers.zeros,
        key: PRNGKeyArray,
    ):
        weight_key, bias_key = jax.random.split(key)
        self.weight = weight_init(weight_key, (in_features, out_features), dtype)
        self.bias = bias_init(bias_key, (out_features,), dtype) if use_bias else None

    def __call__(
        self, x: Float[Array, "*batch in_features"]
    ) -> Float[Array, "*batch out_features"]:
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


def _linear_for(x: jax.ShapeDtypeStruct, **options: Any) -> Linear:
    return Linear(x.shape[-1], **options)


class LazyLinear(Lazy):
    """A `Linear` whose `in_features` is found by `om.materialize`."""

    def __init__(self, out_features: int, *, key: PRNGKeyArray, **options: Any):
        super().__init__(
            functools.partial(_linear_for, out_features=out_features, **options), key=key
        )
