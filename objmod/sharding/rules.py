"""From annotations and `{filter: PartitionSpec}` rules to a spec for each array."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jax.sharding import Mesh, PartitionSpec

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.graphs.filters import first_matches, matcher, matching
from objmod.core.graphs.graph import Flat
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.trees.messages import describe, listing
from objmod.sharding.annotations import annotations_of, check_rules, unused_rules
from objmod.sharding.axes import AxisNames, check_axes, names_in, on_mesh_axes, unused_axes
from objmod.sharding.optimizers import NO_MODEL, parameters_averaged, parameters_followed
from objmod.transforms.shard_map import misfit

Rules: TypeAlias = Mapping[Any, PartitionSpec]

_WHOLE = PartitionSpec()


def check_arguments(caller: str, mesh: Any, rules: Any, axes: Any) -> None:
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
    if rules is not None:
        check_rules(caller, rules)
    if axes is not None:
        check_axes(caller, mesh, axes)


def specs_for(
    flat: Flat, mesh: Mesh, rules: Rules | None, axes: AxisNames | None
) -> list[PartitionSpec]:
    """The spec of each array, by index. Raises, listing all that cannot be so placed."""
    annotated = annotations_of(flat)
    logical = names_in(annotated.values()) - {*mesh.axis_names}
    if axes is not None:
        rules = rules and {filter: on_mesh_axes(spec, axes) for filter, spec in rules.items()}
        all_axes = dict.fromkeys(logical) | dict(axes)
        annotated = {index: on_mesh_axes(spec, all_axes) for index, spec in annotated.items()}
    specs = _choose(flat, rules, annotated)
    problems = [
        f"{flat.layout.paths[index]}: {specs[index]} for {describe(flat.arrays[index])} {reason}"
        for index in flat.layout.order
        if (reason := misfit(flat.arrays[index], specs[index], mesh))
    ]
    if problems:
        heading = f"The rules do not fit the mesh {dict(mesh.shape)}:"
        advice = "Put a rule for these first; jax.P() replicates. Nothing was changed."
        if logical:
            advice = f"Pass axes={{name: mesh axis}} for the logical names to divide. Or: {advice}"
        raise BadValueError(listing(heading, problems, advice))
    return specs


def unused(caller: str, flat: Flat, rules: Rules | None, axes: AxisNames | None) -> list[str]:
    """A warning for each rule and each logical name that matches nothing."""
    specs = [*annotations_of(flat).values(), *(rules or {}).values()]
    return unused_rules(caller, rules or (), flat) + unused_axes(caller, axes or {}, specs)


def _choose(
    flat: Flat, rules: Rules | None, annotated: dict[int, PartitionSpec]
) -> list[PartitionSpec]:
    arrays, followed = flat.arrays, parameters_followed(flat)
    # Where rules are all that there is to go by, each array needs one, but for an optimizer's.
    is_strict = rules is not None and not annotated
    rest = (lambda path, _: flat.layout.find(path) in followed) if is_strict else ...
    rules = rules or {}
    if NO_MODEL in followed.values():
        _refuse_absent_model(flat, rules)
    chosen, choices = first_matches([*rules, rest], flat), [*rules.values()]
    specs = [
        _WHOLE if not x.ndim else choices[n] if n < len(choices) else annotated.get(index, _WHOLE)
        for index, (n, x) in enumerate(zip(chosen, arrays, strict=True))
    ]
    unruled = {
        i: param for i, param in parameters_averaged(flat).items() if chosen[i] == len(rules)
    }
    also_matches = [matcher(filter, flat) for filter in [*rules, ...]]
    for index, param in (followed | unruled).items():
        if index in annotated and chosen[index] == len(rules):
            continue
        if param is None:
            specs[index] = _WHOLE
        elif param != NO_MODEL and also_matches[chosen[index]](param):
            specs[index] = _like(arrays[index], arrays[param], specs[param])
    return specs


def _refuse_absent_model(flat: Flat, rules: Rules) -> None:
    idle = [filter for filter in rules if not matching(filter, flat)]
    if idle or not rules:
        fault = f"The rule for {describe(idle[0])} matches nothing" if idle else "There is no rule"
        raise BadValueError(
            f"{fault}, and an optimizer is here without the model that its state should follow.\n"
            "Pass both, as in om.shard((model, optimizer), mesh, rules), or make the optimizer "
            "after sharding."
        )


def _like(array: Any, param: Any, spec: PartitionSpec) -> PartitionSpec:
    """L-BFGS keeps a stack of each parameter, and Adafactor keeps smaller arrays."""
    extra = array.ndim - param.ndim
    if extra < 0 or array.shape[extra:] != param.shape:
        return _WHOLE
    return PartitionSpec(*[None] * extra, *spec)
