"""Making a round in only the *busy* lanes, so that a few hard ones do not hold up the rest.

While most lanes are busy, a round takes them all. After that it gathers the busy ones into narrow
*groups*. Lanes know nothing of each other, so the results are the same but for rounding.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from objmod.core.jax_internals.reading import axis_of, result_sizes
from objmod.ode.inputs import Inputs
from objmod.ode.step import unfused
from objmod.ode.system import System, reusable

T = TypeVar("T")
Sums = dict[int, Any]  # a gradient for some of the arguments, by their positions

_GROUPS = 8  # would hold all the lanes
_LEAST_LANES = 32
_LEAST_WORK = 2**15  # in values that one evaluation makes in all lanes; less is all fixed costs
_MOST_COPIED = 16  # values that may be gathered for each value that an evaluation makes
_AS_GIVEN: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _Lanes:
    """Takes lanes out along one of the lane axes, and puts them back."""

    def __init__(self, system: System, axis: int):
        self.axis = axis
        by_argument = zip(*[lane.mapped for lane in system.lanes], strict=True)
        self.axes = {i: sum(x[:axis]) for i, x in enumerate(by_argument) if x[axis]}

    def taken(self, chosen: Any, tree: T, axis: int | None = None) -> T:
        index = (slice(None),) * (self.axis if axis is None else axis) + (chosen,)
        return unfused(jax.tree.map(lambda x: reusable(x).at[index].get(**_AS_GIVEN), tree))

    def put(self, chosen: Any, tree: T, part: T, axis: int | None = None) -> T:
        index = (slice(None),) * (self.axis if axis is None else axis) + (chosen,)
        return jax.tree.map(lambda x, new: x.at[index].set(new, **_AS_GIVEN), tree, unfused(part))

    def taken_args(self, chosen: Any, args: Sums) -> Sums:
        return args | {i: self.taken(chosen, args[i], self.axes[i]) for i in args if i in self.axes}

    def put_args(self, chosen: Any, args: Sums, part: Sums) -> Sums:
        mapped = [i for i in args if i in self.axes]
        return part | {i: self.put(chosen, args[i], part[i], self.axes[i]) for i in mapped}


def _lanes_to_narrow(system: System, inputs: Inputs, is_busy: Array, others: Any) -> _Lanes | None:
    """Along the longest lane axis, if gathering there is possible and pays."""
    arrays = jax.tree.leaves((inputs, others))
    sizes = [*result_sizes(system.equation.field), *[8 * x.size for x in system.state_types]]
    is_known = all(isinstance(size, int) for size in (*sizes, *[x.size for x in arrays]))
    # An accelerator runs the lanes side by side, and so has nothing to gain.
    if not (system.lanes and is_known and jax.default_backend() == "cpu"):
        return None
    if any(axis_of(effect) for jaxpr in system.equation.jaxprs for effect in jaxpr.effects):
        return None
    if not all(jax.typeof(x).sharding.mesh.empty for x in arrays):
        return None
    lanes = _Lanes(system, is_busy.shape.index(max(is_busy.shape)))
    mapped = inputs._replace(args=[inputs.args[i] for i in lanes.axes]), others
    work, copied = is_busy.size * sum(sizes), sum(x.size for x in jax.tree.leaves(mapped))
    is_wide = max(is_busy.shape) >= _LEAST_LANES and system.lanes[lanes.axis].spmd_name is None
    return lanes if is_wide and max(_LEAST_WORK, copied / _MOST_COPIED) <= work else None


def in_busy_lanes(
    system: System,
    fn: Callable[[Inputs, Any, T, Sums], tuple[T, Sums]],
    is_busy: Bool[Array, "*lanes"],
    inputs: Inputs,
    given: Any,
    carry: T,
    sums: Sums,
    is_rare: bool = False,
) -> tuple[T, Sums]:
    """`fn(inputs, given, carry, sums)`, which must leave `carry` and `sums` be in an idle lane.

    All the arrays of `given` and `carry` have the lane axes. A round that `is_rare` is always made
    in groups. That is a little slower while most lanes are busy, but is compiled only once. Its
    last two groups may overlap, so `fn` must then not read `carry` or `sums`.
    """
    whole = functools.partial(fn, inputs, given)
    if (lanes := _lanes_to_narrow(system, inputs, is_busy, (given, carry))) is None:
        return whole(carry, sums)
    is_busy = jnp.any(is_busy, [axis for axis in range(is_busy.ndim) if axis != lanes.axis])
    width, count = -(-len(is_busy) // _GROUPS), jnp.sum(is_busy, dtype=jnp.int32)
    most = len(is_busy) if is_rare else width * (_GROUPS // 2 + 1)

    def in_group(number: Any, was: Any) -> Any:
        order = jax.lax.top_k(is_busy.astype(jnp.float32), most)[1]  # the busy lanes come first
        chosen = jax.lax.dynamic_slice_in_dim(order, number * width, width)
        own, *others = lanes.taken(chosen, (inputs._replace(args=[]), given, was[0]))
        args = lanes.taken_args(chosen, dict(enumerate(inputs.args)))
        own = own._replace(args=[*args.values()])
        carry, sums = fn(own, *others, lanes.taken_args(chosen, was[1]))
        return lanes.put(chosen, was[0], carry), lanes.put_args(chosen, was[1], sums)

    def in_groups(*start: Any) -> Any:
        return jax.lax.fori_loop(jnp.int32(0), (count + width - 1) // width, in_group, start)

    if is_rare:
        return in_groups(carry, sums)
    return jax.lax.cond(count > most, whole, in_groups, carry, sums)


def map_busy(
    system: System,
    fn: Callable[..., T],
    is_busy: Bool[Array, "*lanes"],
    inputs: Inputs,
    given: tuple[Any, ...],
    idle: T,
    is_rare: bool = False,
) -> T:
    """`system.map(fn)(inputs, *given)`. A lane that is not busy may get its part of `idle`."""
    mapped = system.map(fn)

    def in_lanes(inputs: Inputs, given: Any, *_: Any) -> tuple[T, Sums]:
        return mapped(inputs, *given), {}

    return in_busy_lanes(system, in_lanes, is_busy, inputs, given, idle, {}, is_rare)[0]
