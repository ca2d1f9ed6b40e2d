"""What the solver is given: a staged vector field, its inputs, and the lanes that share it.

A *lane* is one solve among those that `vmap` asked for. Every input has a leading axis for each
`vmap`, except the field's arguments, which have one only where they were mapped. So the gradient
of a weight that the lanes share is one matrix product, not one gradient for each lane.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from objmod.core.jax_internals.array_types import varying_axes
from objmod.core.jax_internals.jaxprs import input_and_output_types, replay
from objmod.core.jax_internals.reading import collective_axes, holds_custom_vjp
from objmod.ode.step import State, Time

NO_LIMIT = 2**31 - 1  # for `mxstep`


class Limits(NamedTuple):
    rtol: Float[Array, "*lanes"]
    atol: Float[Array, "*lanes"]
    hmax: Float[Array, "*lanes"]
    mxstep: Int[Array, "*lanes"]


class Inputs(NamedTuple):
    y0: State
    ts: Float[Array, "*lanes times"]
    limits: Limits
    args: list[Any]  # every array that the field uses: given, captured or constant

    def with_args(self, chosen: dict[int, Any]) -> "Inputs":
        return self._replace(args=[chosen.get(position, x) for position, x in enumerate(self.args)])


class LaneAxis(NamedTuple):
    """One `vmap` around a solve."""

    name: Hashable
    spmd_name: Hashable
    mapped: tuple[bool, ...]  # for each of the field's arguments


class System:
    """A field whose jaxpr maps `(*y, t, *args)` to the slopes, in the given lanes.

    Args:
        field: That jaxpr.
        lanes: The `vmap`s around the solve, outermost first.
        probed: The positions in `args` that are differentiated, or `None` if nothing is.
    """

    def __init__(self, field: Any, lanes: Sequence[LaneAxis], probed: Sequence[int] | None):
        self.lanes = lanes
        self.probed = probed
        types, self.state_types = input_and_output_types(field)
        self.arg_types = types[len(self.state_types) + 1 :]
        self.has_custom_vjp = holds_custom_vjp(field)
        # A collective ties its lanes or devices into one system, which must share its steps.
        self.coupled = collective_axes(field)

        def vector_field(*inputs: Any) -> list[Any]:
            return replay(field, *inputs)

        # Under jit it is traced once, not for each stage. But jit would keep what a rule captures.
        self.function = vector_field if self.has_custom_vjp else jax.jit(vector_field)
        self.pushed = self.pulled = self.function  # as forward and reverse mode are to see it

    def slope(self, y: State, t: Time, args: Sequence[Any], function: Any = None) -> State:
        """The solver works in at least float32, and the field in the dtypes of `y0`."""
        narrow = [x.astype(aval.dtype) for x, aval in zip(y, self.state_types, strict=True)]
        slopes = (function or self.pushed)(*narrow, t, *map(reusable, args))
        return [k.astype(x.dtype) for k, x in zip(slopes, y, strict=True)]

    def map(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(inputs, *others)` in every lane. All the arrays of `others` have the lane axes."""

        def in_lane(inputs: Inputs, others: Any) -> Any:
            return fn(inputs, *others)

        mapped = in_lane
        for axis in reversed(self.lanes):
            args = [0 if is_mapped else None for is_mapped in axis.mapped]
            in_axes = Inputs(0, 0, 0, args), 0  # pyright: ignore[reportArgumentType]
            mapped = jax.vmap(mapped, in_axes, axis_name=axis.name, spmd_axis_name=axis.spmd_name)
        return lambda inputs, *others: mapped(inputs, others)

    def any(self, flags: Bool[Array, "*lanes more"]) -> Bool[Array, " more"]:
        """Whether any lane is flagged, on any device: all must meet at a gradient's sums."""
        flags = jnp.any(flags, range(len(self.lanes)))
        devices = tuple(sorted(varying_axes(jax.typeof(flags))))
        return jax.lax.pmax(flags.astype(jnp.int32), devices) > 0 if devices else flags

    def largest(self, value: Real[Array, "..."]) -> Real[Array, "..."]:
        """From inside a lane: the largest `value` among the lanes that are tied to it."""
        if not self.coupled:
            return value
        value = jax.lax.stop_gradient(value)
        return jnp.maximum(value, jax.lax.pmax(value, self.coupled))


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """A user's stricter rules have been applied to the field, and are not meant for the solver."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def reusable(array: Any) -> Any:
    """Every evaluation uses the same random keys on purpose, as JAX's check must be told."""
    return jax.random.clone(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def choose(flag: Bool[Array, ""], new: Any, old: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, flag), new, old)


def copies(array: Array, count: int, axis: int = 0) -> Array:
    """`count` copies of `array`, along a new axis."""
    kept = [dimension + (dimension >= axis) for dimension in range(array.ndim)]
    return jax.lax.broadcast_in_dim(array, (*array.shape[:axis], count, *array.shape[axis:]), kept)


def read_row(rows: Array, row: Any, axis: int = 0) -> Array:
    return jax.lax.dynamic_index_in_dim(rows, row, axis, False, allow_negative_indices=False)


def with_row(rows: Array, value: Array, row: Any, axis: int = 0) -> Array:
    return jax.lax.dynamic_update_index_in_dim(rows, value, row, axis, allow_negative_indices=False)


def direction(ts: Float[Array, " times"]) -> Time:
    return jnp.where(ts[-1] < ts[0], -1, 1).astype(ts.dtype)


def has_interior(ts: Float[Array, "*lanes times"]) -> bool:
    """Whether any time lies between the first and the last. The count may be symbolic."""
    return not (isinstance(ts.shape[-1], int) and ts.shape[-1] <= 2)
