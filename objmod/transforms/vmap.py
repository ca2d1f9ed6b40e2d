"""`filter_vmap`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import batching

from objmod.core.errors import BadTypeError, BadValueError, MutationError
from objmod.core.graph import Flat, Slot, describe, flatten
from objmod.core.node import Fields, Node
from objmod.core.paths import layout_of, refuse_escaped
from objmod.core.rng import Rng, fork
from objmod.core.scope import Scope
from objmod.transforms.axes import Assignment
from objmod.transforms.lift import Finished, finish, is_outside, original, stand_in, where
from objmod.transforms.wrapper import wrap

P = ParamSpec("P")
R = TypeVar("R")


def _report_batched(_: Any, arrays: Any, dims: Any, *, report: Callable[[Any], None]) -> Any:
    report([dim is not None for dim in dims])
    return [], []


_probe = Primitive("objmod_probe")
_probe.multiple_results = True
batching.fancy_primitive_batchers[_probe] = _report_batched


def _are_batched(arrays: Sequence[Any]) -> list[bool]:
    """Whether each array differs between the lanes of the innermost vmap."""
    found: list[bool] = []
    _probe.bind(*arrays, report=found.extend)
    return found


class _LaneScope(Scope):
    """Gives each lane its own branch of every unmapped stream."""

    def __init__(self, splits: bool):
        super().__init__()
        self.splits = splits
        self.lane: Any = None
        self.forks: list[tuple[Fields, Any, Any]] = []

    def __exit__(self, *details: object) -> None:
        self.lane, self.forks = None, []
        super().__exit__(*details)

    def admit(self, module: Node, fields: Fields) -> None:
        if self.splits and isinstance(module, Rng) and "key" in fields:
            # The first touch may come under a nested transform, which must not own the result.
            with set_current_trace(self.trace):
                following, fields["key"] = fork(fields["key"], self.lane)
            self.forks.append((fields, fields["key"], following))

    def join_streams(self) -> None:
        """A stream that the lanes drew from moves on by one draw."""
        for fields, forked, following in self.forks:
            if fields["key"] is not forked and _are_batched([fields["key"]])[0]:
                fields["key"] = following


def _lanes(flat: Flat, axes: dict[int, Any], axis_size: int | None) -> Any:
    """Each lane's number. `axis_index` will not do: nested maps may share a name."""
    paths = layout_of(flat.graph).paths
    sizes = {} if axis_size is None else {axis_size: "axis_size"}
    mesh_axis = None
    for index, axis in axes.items():
        array, name = flat.arrays[index], argument_name(paths[index])
        _check_axis(axis, array.ndim, f"{name}, which is {describe(array)}")
        sizes.setdefault(array.shape[axis], name)
        sharding = jax.typeof(array).sharding
        if sharding.spec[axis] is not None:
            mesh_axis = sharding.update(spec=jax.P(sharding.spec[axis]))
    if len(sizes) != 1:
        found = ", ".join(f"{size} ({name})" for size, name in sizes.items())
        raise BadValueError(
            f"filter_vmap needs one size for the mapped axis, and found {found or 'none'}.\n"
            "Give None in in_axes to what is not mapped, or axis_size if nothing is."
        )
    return jax.lax.broadcasted_iota(jnp.uint32, (*sizes,), 0, out_sharding=mesh_axis)


def argument_name(path: str) -> str:
    """A path from `(args, kwargs)`, as a user would say it."""
    return f"argument {path.partition('.')[2]}"


def _check_axis(axis: Any, ndim: int, what: str) -> None:
    if type(axis) is not int:
        raise BadTypeError(f"An axis is an int, None or om.Axes(...), not {axis!r}: {what}.")
    if not -ndim <= axis < ndim:
        raise BadValueError(
            f"filter_vmap cannot use axis {axis} for {what}.\n"
            "Give it None, or choose by filter with om.Axes({om.Param: 0, ...: None})."
        )


def _output_axes(
    scope: Scope, finished: Finished, given: Assignment, returned: Assignment
) -> list[Any]:
    slots = finished.slots()
    loose = iter(returned.loose)
    axes = []
    for slot, array, is_batched in zip(
        slots, finished.arrays, _are_batched(finished.arrays), strict=True
    ):
        if slot is None:
            axis = next(loose)
        else:
            alias = scope.aliases.get(id(slot.module))
            key = slot._replace(module=alias.stand_in).key if alias else slot.key
            axis = given.by_slot.get(key, returned.by_slot.get(key))
        if axis is not None:
            _check_axis(axis, array.ndim + 1, f"a result that is {describe(array)} in each lane")
        elif is_batched:
            raise _unmapped_error(scope, slot)
        axes.append(axis)
    return axes


def _unmapped_error(scope: Scope, slot: Slot | None) -> Exception:
    if slot is None or not is_outside(scope, slot.module):
        name = "A result" if slot is None else where(scope, slot.module, slot.field)
        return BadValueError(
            f"{name} differs between the lanes of filter_vmap, but has no axis.\n"
            "Give it one in out_axes."
        )
    return MutationError(
        f"{where(scope, slot.module, slot.field)} is not mapped, but was written with a value "
        "that differs between the lanes of filter_vmap.\nReduce it over the lanes (axis_name "
        "and jax.lax.pmean), map the module too, or return the value."
    )


def _vmap(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    in_axes: Any,
    out_axes: Any,
    axis_name: Hashable | None,
    axis_size: int | None,
    rng: str,
) -> Any:
    def assign(args: Any, kwargs: Any, keep: Any = None) -> Assignment:
        return Assignment([(in_axes, args, "in_axes"), (0, kwargs, "keywords")], keep)

    given = assign(args, kwargs)
    flat = flatten((args, kwargs), keep=lambda module: id(module) not in given.modules)
    refuse_escaped(flat)
    axes = {i: axis for i, axis in enumerate(given.for_slots(flat.slots())) if axis is not None}
    lanes = _lanes(flat, axes, axis_size)
    scope = _LaneScope(rng == "split")
    found: list[Any] = []

    def lane_function(lane: Any, mapped: dict[int, Any]) -> Any:
        with scope:
            scope.lane = lane
            args, kwargs = stand_in(scope, flat, mapped, "mapped")
            result = fn(*args, **kwargs)
            # Assigned anew, so that arrays which the call added to an argument get its axis.
            now_given = assign(
                args,
                kwargs,
                lambda m: is_outside(scope, m) and id(original(scope, m)) not in given.modules,
            )
            returned = Assignment([(out_axes, result, "out_axes")], lambda m: is_outside(scope, m))
            scope.join_streams()
            finished = finish(scope, result)
            placed = _output_axes(scope, finished, now_given, returned)
        found.extend((finished.outcome, placed))
        pairs = list(enumerate(zip(finished.arrays, placed, strict=True)))
        batched = {index: array for index, (array, axis) in pairs if axis is not None}
        return batched, {index: array for index, (array, axis) in pairs if axis is None}

    mapped = {index: flat.arrays[index] for index in axes}
    batched, arrays = jax.vmap(lane_function, (0, axes), (0, None), axis_name)(lanes, mapped)
    outcome, placed = found
    arrays |= {i: jnp.moveaxis(x, 0, placed[i]) if placed[i] else x for i, x in batched.items()}
    return outcome.commit([arrays[index] for index in range(len(arrays))])


def check_rng_mode(rng: Any) -> None:
    if rng not in ("split", "same"):
        raise BadValueError(f'rng is "split" (keys for each lane) or "same", not {rng!r}.')


@overload
def filter_vmap(
    fn: Callable[P, R],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    rng: Literal["split", "same"] = "split",
) -> Callable[P, R]: ...
@overload
def filter_vmap(
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    rng: Literal["split", "same"] = "split",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def filter_vmap(
    fn: Any = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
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
        rng: Whether an unmapped `Rng` gives each lane its own keys ("split") or all the "same".
    """
    check_rng_mode(rng)
    options = {"axis_name": axis_name, "axis_size": axis_size, "rng": rng}
    return wrap(_vmap, fn, in_axes=in_axes, out_axes=out_axes, **options)
