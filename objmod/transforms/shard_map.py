"""`filter_shard_map`.

The function is staged first, because JAX needs a spec for every input and output beforehand,
and because a mesh with explicit axes refuses closures.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from objmod.core.base.errors import BadTypeError, BadValueError, MutationError
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.jax_internals.array_types import type_on_mesh, varying_axes
from objmod.core.scopes.slots import Slot
from objmod.core.trees.messages import describe
from objmod.core.trees.narrowing import refuse_wrapping
from objmod.lifting.axes import Axes
from objmod.lifting.changes import where
from objmod.lifting.debugging import is_locating
from objmod.lifting.lanes import LaneScope, argument_name, check_rng_mode
from objmod.lifting.lift import LiftedCall
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.staging import StagedCall, StagingScope
from objmod.lifting.wrapper import wrap
from objmod.transforms.options import given

P = ParamSpec("P")
R = TypeVar("R")

_WHOLE = PartitionSpec()


def _mesh_axes(*specs: Any) -> set[Any]:
    return set(jax.tree.leaves([tuple(spec) for spec in specs if spec is not None]))


def _without(spec: PartitionSpec, axes: frozenset[Any]) -> PartitionSpec:
    return PartitionSpec(
        *[tuple(x for x in jax.tree.leaves(part) if x not in axes) for part in spec]
    )


class _DeviceScope(LaneScope):
    transform = "filter_shard_map"
    option = "specs"
    whole = "not mapped over every mesh axis"

    def __init__(self, specs: Any, rng: str, axes: frozenset[Any], check_vma: bool):
        super().__init__(specs, rng)
        self.axes, self.check_vma = axes, check_vma

    def placement(self, given: Any) -> Any:
        if given is not None and not isinstance(given, PartitionSpec):
            raise BadTypeError(
                f"{describe(given)} is not a spec.\nUse a jax.P(...), None, or for a module "
                "a dict such as {'*.weight': jax.P('model'), ...: jax.P()}."
            )
        return given if _mesh_axes(given) else None

    def lane_axis(self) -> tuple[Any, Callable[[Any], Any]]:
        names = tuple(name for name in self.mesh.axis_names if name in self.axes)
        return PartitionSpec(names), lambda array: jax.lax.expand_dims(array, [0])

    def overflow(self, arrays: Sequence[Any], placements: Sequence[Any]) -> list[bool]:
        axes = self.axes
        varying = [axes & varying_axes(jax.typeof(x)) if self.check_vma else axes for x in arrays]
        return [not a <= _mesh_axes(spec) for a, spec in zip(varying, placements, strict=True)]

    def refuse_overflow(self, slot: Slot) -> None:
        if self.check_vma:
            super().refuse_overflow(slot)
        elif not slot.is_loose and self.is_outside(slot.module):  # as in JAX, results go unchecked
            raise MutationError(
                f"{where(self, slot.module, slot.field)} was written under check_vma=False, where "
                "its copies on different devices cannot be shown to agree.\nUse check_vma=True, "
                "shard it over every mesh axis, or return the value."
            )


class _StagingDeviceScope(_DeviceScope, StagingScope):
    def type_inside(self, array: Any) -> Any:
        return type_on_mesh(array, self.mesh, _without(jax.typeof(array).sharding.spec, self.axes))


def misfit(array: Any, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> str | None:
    """Why `array` cannot be divided so, if it cannot."""
    names = jax.tree.leaves(tuple(spec))
    if unknown := [name for name in names if name not in mesh.shape]:
        return f"names {unknown[0]!r}, which is not an axis of the mesh"
    if len(set(names)) < len(names):
        return "uses a mesh axis twice"
    if len(spec) > array.ndim:
        return "has too many entries"
    for size, axes in zip(array.shape, spec, strict=False):
        parts = math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))
        if size % parts:
            return f"does not divide {size} evenly by {parts}"
    return None


def _gathered(axes: frozenset[Any], array: Any, spec: PartitionSpec) -> Any:
    """Explicit axes do not gather by themselves what every device is to see whole."""
    sharding = jax.typeof(array).sharding
    if spec != _WHOLE or not axes & _mesh_axes(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=_without(sharding.spec, axes)))


def _inferred(args: Any, mesh: Any, axes: frozenset[Any]) -> Axes:
    """As in JAX, each array is divided as its type says."""
    if not axes <= set(mesh.explicit_axes):
        raise BadTypeError(
            "filter_shard_map needs in_specs, unless every mesh axis that it maps over is Explicit."
        )

    def spec_of(array: Any) -> PartitionSpec:
        return _without(jax.typeof(array).sharding.spec, frozenset(mesh.axis_names) - axes)

    specs = set(map(spec_of, flatten_unchecked(args).arrays))
    return Axes({(lambda _, x, to=to: spec_of(x) == to): to for to in specs} | {...: None})


def _run(programs: Sequence[Program], options: Any, env: Environment, arrays: Any) -> Any:
    mesh, in_specs, out_specs, check_vma, axes = options
    gathered = functools.partial(_gathered, axes)

    def on_device(env: Environment, *arrays: Any) -> Any:
        return tuple(programs[0].outcome_arrays(arrays, env))

    specs = {"in_specs": (_WHOLE, *in_specs), "out_specs": out_specs}
    whole = {number: gathered(array, _WHOLE) for number, array in env.items()}
    run = jax.shard_map(on_device, mesh=mesh, check_vma=check_vma, axis_names=axes, **specs)
    return run(whole, *map(gathered, arrays, in_specs))


@pickled_as("shard_map")
def _shard_map(
    fn: Any,
    args: Any,
    kwargs: Any,
    *,
    mesh: Any,
    specs: Any,
    check_vma: bool,
    rng: str,
    axis_names: Any = (),
) -> Any:
    if kwargs:
        raise BadTypeError(
            f"filter_shard_map has no spec for the keyword {next(iter(kwargs))!r}.\n"
            "Pass it by position, or bind it with functools.partial."
        )
    known_mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if known_mesh.empty:
        raise BadValueError("filter_shard_map has no mesh. Pass mesh=..., or use jax.set_mesh.")
    axes = frozenset(axis_names or known_mesh.axis_names)
    given_in, given_out = specs
    given_in = _inferred(args, known_mesh, axes) if given_in is ... else given_in
    settings = (given_in, given_out), rng, axes, check_vma
    scope = _StagingDeviceScope(*settings)
    flat, divided = scope.divide(args, kwargs)
    for index, array in enumerate(flat.arrays):
        refuse_wrapping(array, argument_name(flat, index))
    for index, spec in divided.items():
        if reason := misfit(flat.arrays[index], spec, known_mesh):
            raise BadValueError(
                f"{spec} for {argument_name(flat, index)}, {describe(flat.arrays[index])}, "
                f"{reason}.\nGive it jax.P(), or choose by filter, as in "
                "{om.Param: jax.P('x'), ...: jax.P()}."
            )
    in_specs = tuple(divided.get(index, _WHOLE) for index in range(len(flat.arrays)))

    def body(call: Any, arrays: Sequence[Any]) -> list[Any]:
        used = _mesh_axes(*in_specs)
        lane = jax.lax.axis_index(tuple(name for name in known_mesh.axis_names if name in used))
        mapped = {index: arrays[index] for index in divided}
        return call.scope.run_lane(call, fn, flat.with_arrays(arrays), mapped, lane)

    def on_shards(run: Callable[..., Any]) -> None:
        same = {"mesh": mesh, "in_specs": in_specs, "check_vma": check_vma, "axis_names": axes}
        shards = map(functools.partial(_gathered, axes), flat.arrays, in_specs)
        jax.shard_map(run, out_specs=None, **same)(*shards)

    def stage(*shards: Any) -> None:
        types = [*map(jax.typeof, shards)]
        del shards  # `jax.debug.breakpoint` takes every tracer on Python's stack
        call.stage(types)

    def step_through(*shards: Any) -> None:
        direct.run(shards)

    if is_locating():
        direct = LiftedCall(body, scope=(plain := _DeviceScope(*settings)))
        plain.divide(args, kwargs)
        on_shards(step_through)
    call = StagedCall(body, flat.arrays, scope)
    with jax.disable_jit(False):  # it is staged all the same, and a replay would hide a NaN
        jax.make_jaxpr(lambda: on_shards(stage))()
        out_specs = tuple(_WHOLE if spec is None else spec for spec in call.placements)
        options = mesh, in_specs, out_specs, check_vma, axes
        return call.commit(Linked([call], keeps_records=True).run(_run, options, call.inputs))


@overload
def filter_shard_map(
    fn: Callable[P, R],
    *,
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: Any = ...,
    out_specs: Any,
    axis_names: Iterable[Hashable] = frozenset(),
    check_vma: bool = True,
    rng: Literal["split", "same"] = "split",
) -> Callable[P, R]: ...
@overload
def filter_shard_map(
    *,
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: Any = ...,
    out_specs: Any,
    axis_names: Iterable[Hashable] = frozenset(),
    check_vma: bool = True,
    rng: Literal["split", "same"] = "split",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def filter_shard_map(
    fn: Any = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: Any = ...,
    out_specs: Any,
    axis_names: Iterable[Hashable] = frozenset(),
    check_vma: bool = True,
    rng: Literal["split", "same"] = "split",
) -> Any:
    """`jax.shard_map` for functions that use modules.

    Every device sees a captured module whole. A write to such replicated state happens once,
    and raises unless it is the same on every device.

    Args:
        fn: The function that each device runs on its shards.
        mesh: The mesh, if not the one that `jax.set_mesh` has set.
        in_specs: As for `jax.shard_map`; a module's entry may be a `{filter: spec}` dict. On
            Explicit mesh axes it may be left out, and each array is divided as it is sharded.
        out_specs: Likewise, for the result.
        axis_names: The mesh axes to map over, if not all. The compiler handles the others.
        check_vma: As for `jax.shard_map`. Without it, writes to replicated state raise.
        rng: Whether a replicated `Rng` gives each device along the mesh axes in `in_specs` its
            own keys ("split"), or all the "same".

    Examples:
        >>> gain = om.Shared(2.0)
        >>> mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
        >>> @om.filter_shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
        ... def total(x):
        ...     return jax.lax.psum(gain.value * x.sum(), "data")
        >>> print(total(jnp.ones(4)))
        8.0
    """
    check_rng_mode(rng)
    specs = in_specs, out_specs
    if isinstance(axis_names, str):
        raise BadTypeError(f"axis_names is a set of names, such as {{{axis_names!r}}}.")
    axes = given(axis_names=frozenset(axis_names) or None)
    return wrap(_shard_map, fn, mesh=mesh, specs=specs, check_vma=check_vma, rng=rng, **axes)
