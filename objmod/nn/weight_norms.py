"""Wrappers that run a layer with a normalized weight. The layer itself keeps the raw weight."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Float

import objmod as om
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.running import stand_for
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import (
    check_sizes,
    check_unstacked,
    checked_number,
    describe,
    is_integer,
    mismatch,
)
from objmod.nn.convolution import ConvTranspose
from objmod.nn.parameters import cast, held, store, widened
from objmod.nn.settings import Tunable, setting


@pickled_as("Reparametrized")
class Reparametrized(om.Module):
    """The base of `WeightNorm` and `SpectralNorm`."""

    layer: Any
    name: str
    axis: int

    def __init__(self, layer: om.Module, name: str, axis: int):
        if not isinstance(layer, om.Module) or not callable(layer):
            raise mismatch(self, "a callable module", describe(layer))
        self.layer = layer
        self.name = name
        weight = self._raw_weight()
        if not is_integer(axis) or not -weight.ndim <= axis < weight.ndim:
            raise mismatch(self, f"an axis of {name}, whose shape is {weight.shape}", repr(axis))
        self.axis = axis % weight.ndim - weight.ndim

    def _path_in(self, arrays: dict[str, Array]) -> str:
        """The weight's path in the layer, which is longer if an `om.Shared` holds it."""
        return self.name if self.name in arrays else f"{self.name}.value"

    def _raw_weight(self) -> Float[Array, "..."]:
        arrays = om.state(self.layer, lambda _, x: jnp.issubdtype(x.dtype, jnp.floating))
        if (path := self._path_in(arrays)) not in arrays:
            expected = f"the name of a floating array of its layer, one of {list(arrays)}"
            raise mismatch(self, expected, repr(self.name))
        return arrays[path]

    def _rows(self, weight: Float[Array, "..."]) -> Float[Array, "rows columns"]:
        return jnp.moveaxis(widened(weight), self.axis, 0).reshape(weight.shape[self.axis], -1)

    def _run_with(self, weight: Float[Array, "..."], args: Any, kwargs: Any) -> Any:
        """Call a copy of the layer that holds `weight`, and keep what else the call writes."""
        graph, before = om.split(self.layer)
        before[self._path_in(before)] = weight
        copy = om.merge(graph, before)
        stand_for(copy, self.layer)  # so that `om.capture` sees the layer
        result = copy(*args, **kwargs)
        graph_after, after = om.split(copy)
        if graph_after != graph:
            received = f"a {type(copy).__name__} that changes its structure"
            raise mismatch(self, "a layer whose call writes only to arrays", received)
        if written := {path: array for path, array in after.items() if array is not before[path]}:
            om.update(self.layer, written)
        return result


class WeightNorm(Reparametrized):
    """Runs `layer` with the length of each output's weights learned apart from their direction.

    The lengths, `scale`, start as the layer's own, so wrapping leaves its outputs unchanged.

    Args:
        layer: The module to wrap.
        name: The path of the weight within it.
        axis: The axis of the weight that has one length for each index.

    Examples:
        >>> layer = nn.WeightNorm(nn.Linear(3, 4, key=jax.random.key(0)))
        >>> layer(jnp.ones(3)).shape
        (4,)
        >>> list(om.state(layer))
        ['layer.weight', 'layer.bias', 'scale']
    """

    scale: Float[Array, " outputs"]

    def __init__(self, layer: om.Module, name: str = "weight", axis: int = -1):
        super().__init__(layer, name, axis)
        weight = self._raw_weight()
        self.scale = cast(jnp.linalg.norm(self._rows(weight), axis=1), weight.dtype)
        if not isinstance(self.scale, jax.core.Tracer) and not self.scale.all():
            fix = "A zero vector has no direction. Use another weight_init."
            raise mismatch(self, f"{name} to be nonzero along axis {axis}", "zeros", fix)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scale = held(self.scale)
        check_unstacked(self, scale, 1)
        weight = self._raw_weight()
        factors = scale / jnp.linalg.norm(self._rows(weight), axis=1)
        factors = factors.reshape(-1, *[1] * (-self.axis - 1))
        return self._run_with(cast(weight * factors, weight.dtype), args, kwargs)


class SpectralNorm(Reparametrized, Tunable):
    """Runs `layer` with its weight divided by the weight's largest singular value.

    Power iteration estimates that value. Its vectors, `u` and `v`, advance only while training.

    Args:
        layer: The module to wrap.
        name: The path of the weight within it.
        n_power_iterations: The number of iterations in each training call.
        eps: Nothing is divided by a length below this, so a zero weight stays zero.
        axis: The axis of the weight that indexes the matrix's rows; by default that of the output
            channels. The other axes are flattened into its columns.
        key: The key for the first vectors.

    Examples:
        >>> linear = nn.Linear(2, 2, key=jax.random.key(0))
        >>> linear.weight = jnp.array([[4.0, 0.0], [0.0, 1.0]])
        >>> nn.SpectralNorm(linear, key=jax.random.key(1))(jnp.ones(2)).round(3).tolist()
        [1.0, 0.25]
    """

    u: Float[Array, " rows"] = om.buffer()
    v: Float[Array, " columns"] = om.buffer()
    n_power_iterations: int
    eps: float = om.field(metadata=setting())
    training: bool = True

    def __init__(
        self,
        layer: om.Module,
        name: str = "weight",
        n_power_iterations: int = 1,
        eps: float = 1e-12,
        axis: int | None = None,
        *,
        key: KeySource,
    ):
        output_axis = -2 if isinstance(layer, ConvTranspose) else -1
        super().__init__(layer, name, output_axis if axis is None else axis)
        check_sizes(self, n_power_iterations=n_power_iterations)
        self.n_power_iterations = n_power_iterations
        self.eps = checked_number(self, "eps", eps)
        matrix = self._rows(self._raw_weight())
        shapes = zip(jax.random.split(drawn(key)), matrix.shape, strict=True)
        u, v = (jax.random.normal(key, (size,), matrix.dtype) for key, size in shapes)
        self.u, self.v = self._iterated(matrix, u, v, 15)  # a fair estimate for the first call

    def _iterated(
        self, matrix: Float[Array, "rows columns"], u: Array, v: Array, count: int
    ) -> tuple[Float[Array, " rows"], Float[Array, " columns"]]:
        def direction(vector: Array, old: Array) -> Array:
            # A zero weight must not zero the vectors, or they would never recover.
            length = jnp.linalg.norm(vector)
            return jnp.where(length > self.eps, vector / jnp.maximum(length, self.eps), old)

        matrix, u, v = jax.lax.stop_gradient((cast(matrix, u.dtype), u, v))
        for _ in range(count):
            u = direction(matrix @ v, u)
            v = direction(u @ matrix, v)
        return u, v

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        u, v = held(self.u), held(self.v)
        check_unstacked(self, u, 1)
        weight = self._raw_weight()
        matrix = self._rows(weight)
        u, v = self._iterated(matrix, u, v, self.n_power_iterations * self.training)
        largest = jnp.abs(u @ matrix @ v)
        divisor = jnp.where(largest > self.eps, largest, 1)
        result = self._run_with(cast(weight / divisor, weight.dtype), args, kwargs)
        if self.training:
            store(self, "u", u)
            store(self, "v", v)
        return result
