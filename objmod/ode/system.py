"""What the solver is given: a staged equation, its inputs, and the lanes that share it.

A *lane* is one solve among those that `vmap` asked for. Every input has a leading axis for each
`vmap`, except the field's arguments, which have one only where they were mapped. So the gradient
of a weight that the lanes share is one matrix product, not one gradient for each lane.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from objmod.core.jax_internals.array_types import varying_axes
from objmod.core.jax_internals.jaxprs import input_and_output_types, replay
from objmod.core.jax_internals.reading import collective_axes, operation_names
from objmod.ode.equation import Equation, Part
from objmod.ode.inputs import Inputs
from objmod.ode.readings import Reader
from objmod.ode.reverse_only import with_forward_mode
from objmod.ode.step import State, Time
from objmod.ode.switches import Switch, find_switches
from objmod.ode.work import Sizes, sizes_of


class LaneAxis(NamedTuple):
    """One `vmap` around a solve."""

    name: Hashable
    spmd_name: Hashable
    mapped: tuple[bool, ...]  # for each of the field's arguments


class System:
    """An equation in the given lanes, and how it is differentiated.

    Args:
        equation: Its staged parts.
        lanes: The `vmap`s around the solve, outermost first.
        probed: The positions in `args` that are differentiated, or `None` if nothing is.
        moves_times: Whether `ts` is differentiated.
        order: How many derivatives are taken of the code that is about to be traced.
        is_pushed: Whether any of them is taken in forward mode.
        kept_slopes: How many of a step's slopes go on the tape.
        crosses_breaks: Whether steps pass over the field's breaks, as fixed steps do.
    """

    def __init__(
        self,
        equation: Equation,
        lanes: Sequence[LaneAxis] = (),
        probed: Sequence[int] | None = None,
        moves_times: bool = False,
        order: int = 0,
        is_pushed: bool = False,
        *,
        kept_slopes: int = 0,
        crosses_breaks: bool = False,
    ):
        self.equation, self.lanes, self.kept_slopes = equation, lanes, kept_slopes
        self.probed, self.moves_times, self.order = probed, moves_times, order
        types = input_and_output_types(equation.field)[0]
        self.state_types, self.arg_types = types[: equation.size], types[equation.size + 1 :]
        self.time_type = types[equation.size]
        self.operations: set[str] = set().union(*map(operation_names, equation.jaxprs))
        self.has_custom_vjp = "custom_vjp_call" in self.operations
        self._needs_forward_mode, self._is_pulled = is_pushed and self.has_custom_vjp, False
        # A collective ties its lanes or devices into one system, which must share its steps.
        self.coupled = tuple(dict.fromkeys(x for j in equation.jaxprs for x in collective_axes(j)))

        self.switches = find_switches(equation.field, equation.size)
        self.timed = self.reader(lambda switch: switch.makes_breaks and not equation.has_knots)
        self.moving = self.reader(self._is_moving)
        self.crossed = self.reader(
            lambda x: x.makes_crossings or (crosses_breaks and self._is_moving(x))
        )
        self.has_breaks = equation.has_breaks or bool(self.timed)

        def vector_field(*inputs: Any) -> list[Any]:
            return replay(equation.field, *inputs)

        # Under jit it is traced once, not for each stage. But jit would keep what a rule captures.
        self.function = vector_field if self.has_custom_vjp else jax.jit(vector_field)

    @functools.cached_property
    def sizes(self) -> Sizes | None:
        return sizes_of(self.equation)

    def reader(self, is_kept: Callable[[Switch], Any]) -> Reader:
        return Reader(self.equation.field, self.switches.plan, is_kept)

    def _is_moving(self, switch: Switch) -> bool:
        """Whether the derivative depends on where the switch's breaks are."""
        matters = switch.is_differentiable and (self.order > 1 or not switch.is_kink)
        return switch.makes_breaks and matters and not switch.sources.isdisjoint(self.probed or ())

    def pulled(self) -> "System":
        """The same system, for code that runs under `jax.vjp`."""
        other = copy.copy(self)
        other._is_pulled = True
        return other

    def as_seen(self, fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """`fn`, with the modes of derivative that are about to be taken of it."""
        return with_forward_mode(fn)[self._is_pulled] if self._needs_forward_mode else fn

    def _inputs(self, part: Part, y: State | None, x: Any, args: Sequence[Any]) -> list[Any]:
        """The solver works in at least float32, and the user's code in the dtypes of `y0`."""
        pairs = zip(y or (), self.state_types, strict=y is not None)
        narrow = [array.astype(aval.dtype) for array, aval in pairs] or [None] * self.equation.size
        return [*narrow, x, *map(reusable, args[self.equation.place_of(part)])]

    def field_inputs(self, y: State | None, t: Time, args: Sequence[Any]) -> list[Any]:
        return self._inputs("field", y, t, args)

    def call(self, part: Part, y: State, x: Any, args: Sequence[Any]) -> list[Any]:
        fn = functools.partial(replay, getattr(self.equation, part))
        return self.as_seen(self.function if part == "field" else fn)(
            *self._inputs(part, y, x, args)
        )

    def jumped(self, part: Part, y: State, x: Any, args: Sequence[Any]) -> State:
        return like(self.call(part, y, x, args), y)

    def slope(self, y: State, t: Time, args: Sequence[Any]) -> State:
        return like(self.call("field", y, t, args), y)

    def atols(self, inputs: Inputs) -> list[Any]:
        """The absolute tolerance for each array of `y`."""
        if self.equation.has_atols:
            return jax.lax.stop_gradient(inputs.args[-self.equation.size :])
        return [jax.lax.stop_gradient(inputs.limits.atol)] * self.equation.size

    def at_each(self, fn: Callable[[Any], Any], points: Any) -> Any:
        """From inside a lane: `fn`, which runs parts of the equation, at each of a few points."""
        if any("callback" in name or name == "ffi_call" for name in self.operations):
            return jax.lax.map(fn, points)  # since they need not have a rule for `vmap`
        return jax.vmap(fn)(points)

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


def like(arrays: Sequence[Array], y: State) -> State:
    """The first of `arrays`, in the dtypes of `y`."""
    return [array.astype(x.dtype) for array, x in zip(arrays[: len(y)], y, strict=True)]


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


def least_step(ts: Float[Array, " times"]) -> Time:
    """The shortest step near zero, where floats are finer than any solve needs."""
    info = jnp.finfo(ts.dtype)
    scale = jnp.maximum(float(info.eps) * jnp.abs(ts[-1] - ts[0]), float(info.tiny / info.eps))
    return float(info.eps) * jax.lax.stop_gradient(scale)


def has_interior(ts: Float[Array, "*lanes times"]) -> bool:
    """Whether any time lies between the first and the last. The count may be symbolic."""
    return not (isinstance(ts.shape[-1], int) and ts.shape[-1] <= 2)
