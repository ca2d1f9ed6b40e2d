"""`filter_vmap`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import Flat
from objmod.core.jax_internals.traces import are_batched
from objmod.core.trees.messages import describe, only_size
from objmod.core.trees.narrowing import refuse_wrapping
from objmod.lifting.lanes import LaneScope, argument_name, check_rng_mode
from objmod.lifting.lift import LiftedCall
from objmod.lifting.wrapper import wrap
from objmod.transforms.options import given, refusing

P = ParamSpec("P")
R = TypeVar("R")


class _VmapScope(LaneScope):
    transform = "filter_vmap"
    option = "axes"

    def placement(self, given: Any) -> Any:
        if given is not None and type(given) is not int:
            raise BadTypeError(f"An axis is an int, None or om.Axes(...), not {given!r}.")
        return given

    def overflow(self, arrays: Sequence[Any], placements: Sequence[Any]) -> list[bool]:
        pairs = zip(are_batched(arrays), placements, strict=True)
        return [is_batched and axis is None for is_batched, axis in pairs]


def _lanes(flat: Flat, axes: dict[int, Any], axis_size: int | None) -> Any:
    """Each lane's number. `axis_index` will not do: nested maps may share a name."""
    sizes = {} if axis_size is None else {axis_size: "axis_size"}
    mesh_axis = None
    for index, axis in axes.items():
        array, name = flat.arrays[index], argument_name(flat, index)
        refuse_wrapping(array, name)
        _check_axis(axis, array.ndim, f"{name}, which is {describe(array)}")
        sizes.setdefault(array.shape[axis], name)
        sharding = jax.typeof(array).sharding
        if sharding.spec[axis] is not None:
            mesh_axis = sharding.update(spec=jax.P(sharding.spec[axis]))
    fix = "Give None in in_axes to what is not mapped, or axis_size if nothing is."
    size = only_size(sizes, "filter_vmap needs one size for the mapped axis", fix)
    return jax.lax.broadcasted_iota(jnp.uint32, (size,), 0, out_sharding=mesh_axis)


def _check_axis(axis: int, ndim: int, what: str) -> None:
    if not -ndim <= axis < ndim:
        raise BadValueError(
            f"filter_vmap cannot use axis {axis} for {what}.\n"
            "Give it None, or choose by filter with om.Axes({om.Param: 0, ...: None})."
        )


@pickled_as("vmap")
def _vmap(
    fn: Any, args: Any, kwargs: Any, *, axes: Any, axis_size: int | None, rng: str, **names: Any
) -> Any:
    scope = _VmapScope(axes, rng)
    flat, in_axes = scope.divide(args, kwargs)
    lanes = _lanes(flat, in_axes, axis_size)

    def body(call: LiftedCall, lane: Any, mapped: dict[int, Any]) -> Any:
        arrays = scope.run_lane(call, fn, flat, mapped, lane)
        batched, others = {}, {}
        for index, (array, axis) in enumerate(zip(arrays, call.placements, strict=True)):
            (others if axis is None else batched)[index] = array
            if axis:
                _check_axis(axis, array.ndim + 1, f"a result that is {describe(array)} in a lane")
        return batched, others

    call = LiftedCall(body, (lanes, {index: flat.arrays[index] for index in in_axes}), scope)
    batched, arrays = jax.vmap(call.run, (0, in_axes), (0, None), **names)(*call.inputs)
    out = call.placements
    arrays |= {i: jnp.moveaxis(x, 0, out[i]) if out[i] else x for i, x in batched.items()}
    return call.commit([arrays[index] for index in range(len(arrays))])


@overload
def filter_vmap(
    fn: Callable[P, R],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    *,
    rng: Literal["split", "same"] = "split",
) -> Callable[P, R]: ...
@overload
def filter_vmap(
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    rng: Literal["split", "same"] = "split",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
@refusing("sum_match")
def filter_vmap(
    fn: Any = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    *,
    rng: Literal["split", "same"] = "split",
) -> Any:
    """`jax.vmap` for functions that use modules.

    Writes to mapped modules are stacked back. A write to unmapped state happens once, and raises
    if it depends on mapped values. Captured modules, and `fn` itself, are not mapped.

    Args:
        fn: The function to map.
        in_axes: As for `jax.vmap`; an entry may also be an `Axes`. Keywords are mapped over 0.
        out_axes: Likewise, for the result. A module that already existed is returned as itself.
        axis_name: A name for collectives such as `jax.lax.pmean`.
        axis_size: The number of lanes, needed if no argument is mapped.
        spmd_axis_name: As for `jax.vmap`: the mesh axis that the lanes are divided along.
        rng: Whether an unmapped `Rng` gives each lane its own keys ("split") or all the "same".

    Examples:
        >>> keys = jax.random.split(jax.random.key(0), 4)
        >>> ensemble = om.filter_vmap(lambda key: nn.Linear(2, 3, key=key))(keys)
        >>> om.filter_vmap(lambda model: model(jnp.ones(2)))(ensemble).shape
        (4, 3)
    """
    check_rng_mode(rng)
    options = {"axis_name": axis_name, "axis_size": axis_size, "rng": rng}
    return wrap(
        _vmap, fn, axes=(in_axes, out_axes), **options, **given(spmd_axis_name=spmd_axis_name)
    )
