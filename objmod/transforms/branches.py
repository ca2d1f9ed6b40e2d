"""`filter_cond` and `filter_switch`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Bool, Int

from objmod.core.errors import BadValueError, StructureError
from objmod.core.graph import flatten, unflatten
from objmod.core.paths import first_difference, outline, refuse_escaped_closures
from objmod.core.scope import Scope
from objmod.lifting.lift import Finished, finish, is_outside, refuse_reshaping
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.staging import stage
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import (
    common_dtype,
    conform,
    in_order_of,
    numbers_to_arrays,
    vary,
    vary_with,
    varying_axes,
)

R = TypeVar("R")


def _choose(
    programs: Sequence[Program], options: Any, env: Environment, selector: Any, operands: Any
) -> Any:
    is_cond, written, types, varying = options

    def branch(program: Program) -> Any:
        outputs, after = program(operands, env)
        updates = [vary(after[n], axes) for n, axes in zip(written, varying, strict=True)]
        return [*map(conform, outputs, types)], updates

    branches = [functools.partial(branch, program) for program in programs]
    return jax.lax.cond(selector, *branches) if is_cond else jax.lax.switch(selector, branches)


def _branch(transform: str, selector: Any, fns: Sequence[Any], operands: Any) -> Any:
    flat = flatten(operands, keep=lambda _: True)
    results: list[Any] = []  # each branch's, flattened, with types in the place of arrays

    def body(fn: Any, scope: Scope, arrays: list[Any]) -> Finished:
        result = numbers_to_arrays(fn(*unflatten(flat.graph, arrays, flat.kept)))
        refuse_reshaping(scope, transform)
        if results:
            result = in_order_of(results[0].graph.key[0], result)
        found = flatten(result, keep=lambda module: is_outside(scope, module))
        results.append(found._replace(arrays=[*map(jax.typeof, found.arrays)], modules=[]))
        return finish(scope, result)

    in_types = [*map(jax.typeof, flat.arrays)]
    stages = [stage(functools.partial(body, fn), in_types) for fn in fns]
    types = functools.reduce(functools.partial(_agree, transform), results).arrays
    refuse_escaped_closures(results[0].graph)
    linked = Linked(stages, list(fns), operands)
    varying = {number: varying_axes(jax.typeof(linked.env[number])) for number in linked.written}
    for program, staged in zip(linked.programs, stages, strict=True):
        for number, aval in zip(program.writes, staged.out_types[len(types) :], strict=True):
            varying[number] |= varying_axes(aval)
    options = transform == "filter_cond", linked.written, tuple(types), tuple(varying.values())
    outputs = linked.run(_choose, options, selector, flat.arrays)
    arrays, updates = vary_with(outputs, jax.typeof(selector))
    linked.commit(dict(zip(linked.written, updates, strict=True)))
    return unflatten(results[0].graph, arrays, results[0].kept)


def _agree(transform: str, first: Any, second: Any) -> Any:
    """The result that covers two branches' results."""
    if first.graph == second.graph and [*map(id, first.kept)] == [*map(id, second.kept)]:
        pairs = list(zip(first.arrays, second.arrays, strict=True))
        first = first._replace(arrays=[_widen(a, b) for a, b in pairs])
        second = second._replace(arrays=[_widen(b, a) for a, b in pairs])
        if first.arrays == second.arrays or not first_difference(outline(first), outline(second)):
            return first
    path, one, other = first_difference(outline(first), outline(second)) or (
        "",
        "one type",
        "another",
    )
    raise StructureError(
        f"The branches of {transform} return {one} and {other}{f' at {path}' * bool(path)}.\n"
        "Return the same structure, shapes and dtypes, and the same existing modules, from each."
    )


def _widen(aval: Any, other: Any) -> Any:
    dtype = common_dtype(aval, other)
    if dtype is None:
        return aval
    axes = aval.manual_axis_type.update(varying=varying_axes(aval) | varying_axes(other))
    weak_type = aval.weak_type and other.weak_type
    return aval.update(dtype=dtype, weak_type=weak_type, manual_axis_type=axes)


@explained
def filter_cond(
    pred: bool | Bool[Array, ""],
    true_fn: Callable[..., R],
    false_fn: Callable[..., R],
    *operands: Any,
) -> R:
    """`jax.lax.cond` for functions that use modules. Only the taken branch's writes happen."""
    return _branch("filter_cond", pred, [true_fn, false_fn], operands)


@explained
def filter_switch(
    index: int | Int[Array, ""], branches: Sequence[Callable[..., R]], *operands: Any
) -> R:
    """`jax.lax.switch` for functions that use modules. As there, `index` is clamped."""
    if not (branches := list(branches)):
        raise BadValueError("filter_switch was given no branches. Pass at least one function.")
    return _branch("filter_switch", index, branches, operands)
