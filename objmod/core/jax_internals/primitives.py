"""Defining a primitive, and what its rules are given."""

from typing import Any

import jax
import jax.core
import jax.extend.core as jex
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec


class _Primitive(jex.Primitive):
    """It notes whether 64-bit types are on, since a user's block may end before JAX lowers it."""

    def bind(self, *operands: Any, **options: Any) -> Any:
        return super().bind(*operands, **{"x64": jax.enable_x64.value} | options)

    def is_high(self, *_: Any, **__: Any) -> bool:
        """Lowering traces `run`, and so expands any high-level operation in a parameter."""
        return False


def _as_bound(rule: Any) -> Any:
    def call(*operands: Any, x64: bool, **options: Any) -> Any:
        with jax.enable_x64(x64):
            return rule(*operands, **options)

    return call


def define_primitive(
    name: str, *, run: Any, types: Any, batch: Any, jvp: Any = None, transpose: Any = None
) -> Any:
    """A primitive with a list of results. Each rule also takes the primitive's parameters.

    Args:
        run: `run(*operands)` computes it with JAX's operations, eagerly and when it is compiled.
        types: `types(*operand_types)` gives the results' types, and its effects.
        batch: `batch(axis, operands, dims)` gives results and their mapped dimensions. `axis` has
            the `name` and `spmd_name` of the `vmap`. It is called even if no operand is mapped.
        jvp: `jvp(primals, tangents)` gives results and their tangents. See `is_zero`.
        transpose: `transpose(cotangents, *operands)` gives theirs. See `is_linear`.
    """
    primitive = _Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_as_bound(run))
    primitive.def_effectful_abstract_eval(_as_bound(types))
    mlir.register_lowering(primitive, _as_bound(mlir.lower_fun(run)))
    batching.fancy_primitive_batchers[primitive] = _as_bound(batch)
    if jvp is not None:
        ad.primitive_jvps[primitive] = _as_bound(jvp)
    if transpose is not None:
        ad.primitive_transposes[primitive] = _as_bound(transpose)
    return primitive


def lanes_first(axis: Any, array: Any, dim: int | None) -> Any:
    """For a batching rule: `array` with the mapped axis in front, even if it was not mapped."""
    mesh_axis = axis.explicit_mesh_axis
    array = batching.bdim_at_front(array, dim, axis.size, mesh_axis)
    if mesh_axis and jax.typeof(array).sharding.mesh.empty:  # JAX leaves such a constant whole
        return jax.sharding.reshard(array, PartitionSpec(mesh_axis))
    return array


def is_zero(tangent: Any) -> bool:
    """Whether JAX knows a tangent or a cotangent to be zero, and so has made no array of it."""
    return type(tangent) is ad.Zero


def zero_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


as_array = ad.instantiate_zeros
is_linear = ad.is_undefined_primal  # an operand that a transpose must give a cotangent for
