"""The types of arrays, as `jax.typeof` gives them."""

from typing import Any

import jax
import jax.core
import jax.extend.core as jex
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

TYPE_ATTRIBUTE = "aval"  # of a `jax.Array`: its `jax.typeof`, far quicker


def varying_axes(aval: Any) -> frozenset[Any]:
    """The mesh axes over which a value of this type differs, under `shard_map`."""
    return aval.manual_axis_type.varying


def retyped(aval: Any, dtype: Any, weak_type: bool, varying: frozenset[Any]) -> Any:
    axes = aval.manual_axis_type.update(varying=varying)
    return aval.update(dtype=dtype, weak_type=weak_type, manual_axis_type=axes)


def slice_type(array: Any) -> Any:
    return jex.mapped_aval(array.shape[0], 0, jax.typeof(array))


def stacked_type(aval: Any, count: Any, axis: int) -> Any:
    return jex.unmapped_aval(count, axis, aval)


def cotangent_type(aval: Any) -> Any:
    return aval.to_ct_aval()


zeros_of_type = ad.zeros_like_aval


def type_on_mesh(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
    return jax.typeof(array).update(sharding=NamedSharding(mesh, spec), weak_type=False)
