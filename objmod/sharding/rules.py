"""From `{filter: PartitionSpec}` rules to a spec for each array."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jax.sharding import Mesh, PartitionSpec

from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.filters import first_matches, matcher, select
from objmod.core.graph import Flat
from objmod.core.jax_internals import EAGER, current_trace
from objmod.core.messages import describe, listing
from objmod.sharding.optimizers import NO_MODEL, parameters_followed
from objmod.transforms.shard_map import misfit

Rules: TypeAlias = Mapping[Any, PartitionSpec]

_WHOLE = PartitionSpec()


def check_arguments(caller: str, mesh: Any, rules: Any) -> None:
    if current_trace() is not EAGER:
        raise BadValueError(
            f"{caller} was called inside a transform, where arrays are on no device.\n"
            "Call it outside. Inside, use jax.lax.with_sharding_constraint or jax.sharding.reshard."
        )
    if not isinstance(mesh, Mesh):
        raise BadTypeError(
            f"{caller} takes a jax.sharding.Mesh second, not {describe(mesh)}.\n"
            "Make one with jax.make_mesh((8,), ('data',))."
        )
    for spec in rules.values() if isinstance(rules, Mapping) else [rules]:
        if spec is rules or not isinstance(spec, PartitionSpec):
            raise BadTypeError(
                f"{caller} takes a dict from filter to PartitionSpec, but found {describe(spec)}.\n"
                "Write, for example, {'*.weight': jax.P('data'), ...: jax.P()}."
            )


def specs_for(flat: Flat, mesh: Mesh, rules: Rules) -> list[PartitionSpec]:
    """The spec of each array, by index. Raises, listing all that cannot be so placed."""
    specs = _choose(flat, rules)
    problems = [
        f"{flat.layout.paths[index]}: {specs[index]} for {describe(flat.arrays[index])} {reason}"
        for index in flat.layout.order
        if (reason := misfit(flat.arrays[index], specs[index], mesh))
    ]
    if problems:
        heading = f"The rules do not fit the mesh {dict(mesh.shape)}:"
        advice = "Put a rule for these first; jax.P() replicates. Nothing was changed."
        raise BadValueError(listing(heading, problems, advice))
    return specs


def _choose(flat: Flat, rules: Rules) -> list[PartitionSpec]:
    arrays = flat.arrays
    followed = parameters_followed(flat)
    if NO_MODEL in followed.values():
        _refuse_rules_for_absent_model(flat, rules)
    # An optimizer's array needs no rule of its own.
    filters = [*rules, lambda path, _: flat.layout.find(path) in followed]
    chosen = first_matches(filters, flat)
    choices = [*rules.values(), _WHOLE]
    specs = [choices[i] if x.ndim else _WHOLE for i, x in zip(chosen, arrays, strict=True)]
    also_matches = [matcher(filter, flat) for filter in [*rules, ...]]
    for index, param in followed.items():
        if param is None:
            specs[index] = _WHOLE
        elif param != NO_MODEL and also_matches[chosen[index]](param):
            specs[index] = _like(arrays[index], arrays[param], specs[param])
    return specs


def _refuse_rules_for_absent_model(flat: Flat, rules: Rules) -> None:
    for filter in rules:
        if not select(filter, flat):
            raise BadValueError(
                f"The rule for {describe(filter)} matches nothing, and an optimizer is here "
                "without the model that its state should follow.\nPass both, as in "
                "om.shard((model, optimizer), mesh, rules), or make the optimizer after sharding."
            )


def _like(array: Any, param: Any, spec: PartitionSpec) -> PartitionSpec:
    """L-BFGS keeps a stack of each parameter, and Adafactor keeps smaller arrays."""
    extra = array.ndim - param.ndim
    if extra < 0 or array.shape[extra:] != param.shape:
        return _WHOLE
    return PartitionSpec(*[None] * extra, *spec)
