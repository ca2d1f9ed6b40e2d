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

from objmod.core.jax_internals.reading import axis_of
from objmod.ode.inputs import Inputs
from objmod.ode.step import unfused
from objmod.ode.system import System, reusable

T = TypeVar("T")
Sums = dict[int, Any]  # a gradient for some of the arguments, by their positions
Round = Callable[[Inputs, Any, T, Sums], tuple[T, Sums]]

_MOST_GROUPS = 8
_LEAST_LANES = 32
# With less work than this in a lane, gathering would cost more than it saves, and in a group, so
# would starting each kernel.
_LEAST_IN_A_LANE, _LEAST_IN_A_GROUP = 128, 2**14
_MOST_COPIED = 16  # values that may be gathered for each value that an evaluation makes
_AS_GIVEN: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _Groups:
    """Takes groups of lanes out along the longest lane axis, and puts them back."""

    def __init__(self, system: System, is_busy: Bool[Array, "*lanes"], work: int):
        self.axis = axis = is_busy.shape.index(max(is_busy.shape))
        by_argument = zip(*[lane.mapped for lane in system.lanes], strict=True)
        self.axes = {i: sum(x[:axis]) for i, x in enumerate(by_argument) if x[axis]}
        self.is_busy = jnp.any(is_busy, [other for other in range(is_busy.ndim) if other != axis])
        self.most = min(max(work // _LEAST_IN_A_GROUP, 1), _MOST_GROUPS)
        self.width = -(-len(self.is_busy) // self.most)
        self.count = (jnp.sum(self.is_busy, dtype=jnp.int32) + self.width - 1) // self.width

    def run(self, fn: Round[T], inputs: Inputs, given: Any, carry: T, sums: Sums) -> tuple[T, Sums]:
        """If every group is needed, the last two may overlap."""
        _, busy_first = jax.lax.top_k(self.is_busy.astype(jnp.float32), len(self.is_busy))

        def in_group(number: Any, was: Any) -> Any:
            chosen = jax.lax.dynamic_slice_in_dim(busy_first, number * self.width, self.width)
            own, its_given, carry = self.taken(chosen, (inputs._replace(args=[]), given, was[0]))
            args = self.taken_args(chosen, dict(enumerate(inputs.args)))
            own = own._replace(args=[*args.values()])
            carry, sums = fn(own, its_given, carry, self.taken_args(chosen, was[1]))
            return self.put(chosen, was[0], carry), self.put_args(chosen, was[1], sums)

        return jax.lax.fori_loop(jnp.int32(0), self.count, in_group, (carry, sums))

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


def _groups_for(system: System, inputs: Inputs, is_busy: Array, others: Any) -> _Groups | None:
    """`None` unless gathering lanes is possible, and pays."""
    # An accelerator runs the lanes side by side, and so has nothing to gain.
    if not system.lanes or jax.default_backend() != "cpu":
        return None
    if any(axis_of(effect) for jaxpr in system.equation.jaxprs for effect in jaxpr.effects):
        return None
    arrays, sizes = jax.tree.leaves((inputs, others)), system.sizes
    if sizes is None or not all(isinstance(x.size, int) for x in arrays):
        return None
    in_a_lane = sizes.work + 8 * sizes.state  # with the sums that a step makes of its slopes
    if in_a_lane < _LEAST_IN_A_LANE or not all(jax.typeof(x).sharding.mesh.empty for x in arrays):
        return None
    groups = _Groups(system, is_busy, work := is_busy.size * in_a_lane)
    mapped = inputs._replace(args=[inputs.args[i] for i in groups.axes]), others
    is_cheap = sum(x.size for x in jax.tree.leaves(mapped)) <= _MOST_COPIED * work
    is_wide = max(is_busy.shape) >= _LEAST_LANES and system.lanes[groups.axis].spmd_name is None
    return groups if is_wide and is_cheap and groups.most > 1 else None


def sum_busy(
    system: System,
    fn: Round[T],
    is_busy: Bool[Array, "*lanes"],
    inputs: Inputs,
    given: Any,
    carry: T,
    sums: Sums,
) -> tuple[T, Sums]:
    """`fn(inputs, given, carry, sums)`, which must leave `carry` and `sums` be in an idle lane.

    All the arrays of `given` and `carry` have the lane axes.
    """
    whole = functools.partial(fn, inputs, given)
    if (groups := _groups_for(system, inputs, is_busy, (given, carry))) is None:
        return whole(carry, sums)
    in_groups = functools.partial(groups.run, fn, inputs, given)
    return jax.lax.cond(groups.count > 2 * groups.most // 3, whole, in_groups, carry, sums)


def map_busy(
    system: System,
    fn: Callable[..., T],
    is_busy: Bool[Array, "*lanes"],
    inputs: Inputs,
    given: tuple[Any, ...],
    idle: T,
    is_rare: bool,
) -> T:
    """`system.map(fn)(inputs, *given)`. A lane that is not busy may get its part of `idle`.

    Work that `is_rare` is always done in groups, which is slower but is compiled only once.
    """

    def in_lanes(inputs: Inputs, given: Any, *_: Any) -> tuple[T, Sums]:
        return system.map(fn)(inputs, *given), {}

    if is_rare and (groups := _groups_for(system, inputs, is_busy, (given, idle))):
        return groups.run(in_lanes, inputs, given, idle, {})[0]
    return sum_busy(system, in_lanes, is_busy, inputs, given, idle, {})[0]
