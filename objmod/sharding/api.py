"""`shard` and `init_sharded`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from objmod.core.base.errors import BadTypeError
from objmod.core.base.node import Node
from objmod.core.graphs.graph import Flat, survey
from objmod.core.jax_internals.jaxprs import auto_mesh, replay_on_auto_axes
from objmod.core.trees.messages import describe
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.sharding.annotations import warn
from objmod.sharding.axes import AxisNames
from objmod.sharding.placement import put, refuse_unwritable, write_arrays
from objmod.sharding.rules import Rules, check_arguments, specs_for, unused

T = TypeVar("T")


def shard(obj: T, mesh: Mesh, rules: Rules | None = None, *, axes: AxisNames | None = None) -> T:
    """Place the arrays of `obj` on `mesh`, in place, and return `obj`.

    Args:
        obj: A module or a pytree of modules. If it comes from `om.filter_eval_shape`, nothing is
            allocated, and `om.load` will fill each array where the rules put it.
        mesh: A mesh with Auto or Explicit axes.
        rules: A `{filter: PartitionSpec}` dict. The first match wins, and a rule that matches
            nothing warns. Other arrays follow `om.annotate`, or are replicated; but if there are
            rules and no annotations, each array needs a rule. Scalars are always replicated. An
            optimizer's state follows its parameters, unless a rule such as `om.OptState` tells it
            from them.
        axes: For logical names in specs, a mesh axis, a tuple of them or `None`. An annotation's
            name that is neither here nor in the mesh is not divided.

    Examples:
        >>> mesh = jax.make_mesh((1,), ("data",))
        >>> model = nn.Linear(8, 2, key=jax.random.key(0))
        >>> model = om.shard(model, mesh, {"weight": jax.P("data"), ...: jax.P()})
        >>> model.weight.sharding.spec[0]
        'data'
    """
    check_arguments("om.shard", mesh, rules, axes)
    flat = survey(obj)
    if not flat.modules and not flat.arrays:
        raise BadTypeError(
            f"om.shard found no module or array in {describe(obj)}.\n"
            "Pass a module or a pytree of them. Give a function that builds one to om.init_sharded."
        )
    refuse_unwritable("om.shard", obj, flat)
    specs = specs_for(flat, mesh, rules, axes)
    warn(unused("om.shard", flat, rules, axes))
    return _place(obj, flat, mesh, specs)


def _place(obj: Any, flat: Flat, mesh: Mesh, specs: list[PartitionSpec]) -> Any:
    # An array in two slots stays one array, or `donate=True` could not see that they share memory.
    wanted = list(zip(map(id, flat.arrays), specs, strict=True))
    distinct = dict(zip(wanted, flat.arrays, strict=True))
    placed = {(i, spec): put(x, NamedSharding(mesh, spec)) for (i, spec), x in distinct.items()}
    return write_arrays(obj, flat, {index: placed[pair] for index, pair in enumerate(wanted)})


@explained
def init_sharded(
    build: Callable[[], T], mesh: Mesh, rules: Rules | None = None, *, axes: AxisNames | None = None
) -> T:
    """`om.shard(build(), ...)`, but each device computes only its own shards.

    Args:
        build: A function of no arguments, such as `lambda: Model(key=key)`. It is traced once, as
            by `om.filter_jit`.
        mesh: As for `om.shard`.
        rules: As for `om.shard`.
        axes: As for `om.shard`.

    Examples:
        >>> mesh = jax.make_mesh((1,), ("data",))
        >>> model = om.init_sharded(lambda: om.Shared(jnp.ones(8)), mesh, {...: jax.P("data")})
        >>> model.value.sharding.spec[0]
        'data'
    """
    check_arguments("om.init_sharded", mesh, rules, axes)
    if isinstance(build, Node) or not callable(build):
        raise BadTypeError(
            f"om.init_sharded takes a function that builds the model, not {describe(build)}.\n"
            "Pass `lambda: Model(key=key)`, or use om.shard for a model that exists."
        )

    warnings: list[str] = []  # given after the trace, so that they name the user's line

    def conclude(call: LiftedCall, result: Any) -> list[Any]:
        flat = survey(result)
        ids = [slot.id for slot in flat.slots]
        specs = dict(zip(ids, specs_for(flat, mesh, rules, axes), strict=True))
        warnings.extend(unused("om.init_sharded", flat, rules, axes))
        return call.finish(result, lambda outputs: [specs.get(slot.id) for slot in outputs.slots])

    staged = StagedCall.of(build, (), {}, conclude).stage()
    warn(warnings)
    auto = auto_mesh(mesh)
    with jax.set_mesh(auto):
        on_auto_axes = functools.partial(replay_on_auto_axes, staged.jaxpr)
        run = jax.jit(on_auto_axes, out_shardings=staged.placements)
        outputs = run(*[_moved(array, auto) for array in [*staged.values, *staged.constants]])
    result = staged.commit([_moved(array, mesh) for array in outputs])
    # The result may also hold modules that existed before.
    flat = survey(result)
    return _place(result, flat, mesh, specs_for(flat, mesh, rules, axes))


def _moved(array: Any, mesh: Mesh) -> Any:
    """`array` on `mesh`, with no copy if only the types of the mesh's axes differ."""
    if not isinstance(array, jax.Array) or not array.committed:
        return array
    old = array.sharding
    if isinstance(old, NamedSharding) and old.mesh.shape == mesh.shape:
        return put(array, NamedSharding(mesh, old.spec))
    return put(array, NamedSharding(mesh, PartitionSpec()))
