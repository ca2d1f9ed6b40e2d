"""`filter_cond` and `filter_switch`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from objmod.core.base.errors import BadTypeError, BadValueError, StructureError
from objmod.core.graphs.graph import Flat
from objmod.core.graphs.outlines import Difference, first_difference
from objmod.core.jax_internals.array_types import retyped, varying_axes
from objmod.core.trees.narrowing import refuse_wrapping
from objmod.core.trees.tree import identical
from objmod.lifting.changes import COPY_IN_PLACE, refuse_reshaping, rigid_scopes
from objmod.lifting.debugging import is_jit_disabled
from objmod.lifting.lift import LiftedCall
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.rebinding import refusing_rebinds
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.lifting.unstaged import as_result, check_functions, is_concrete, run_directly
from objmod.lifting.values import (
    common_dtype,
    conform,
    in_order_of,
    numbers_to_arrays,
    vary,
    vary_with,
)

R = TypeVar("R")
_NOT_GIVEN: Any = object()


def _choose(
    programs: Sequence[Program], options: Any, env: Environment, selector: Any, operands: Any
) -> Any:
    is_cond, written, types, varying = options

    def branch(program: Program) -> Any:
        outputs, after = program(operands, env)
        updates = [vary(after[n], axes) for n, axes in zip(written, varying, strict=True)]
        return [*map(conform, outputs, types)], updates

    return _select(is_cond, selector, [functools.partial(branch, program) for program in programs])


def _select(is_cond: bool, selector: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    return jax.lax.cond(selector, *branches) if is_cond else jax.lax.switch(selector, branches)


def _branch(transform: str, selector: Any, fns: Sequence[Any], operands: Any, operand: Any) -> Any:
    if operand is not _NOT_GIVEN:
        if operands:
            raise BadTypeError(f"{transform} takes `operand=` or positional operands, not both.")
        operands = (operand,)
    refuse_wrapping({"operands": operands, "the selector": selector}, "")
    if is_jit_disabled() and is_concrete(selector):
        # JAX checks the selector and chooses, as it does when it compiles.
        numbered = [functools.partial(jnp.asarray, number) for number in range(len(fns))]
        fn = fns[int(_select(transform == "filter_cond", selector, numbered))]
        return run_directly(lambda *operands: as_result(fn(*operands)), operands, {})

    def conclude(call: LiftedCall, result: Any) -> list[Any]:
        refuse_reshaping(call.scope, transform)
        result = numbers_to_arrays(result)
        if stages:
            result = in_order_of(stages[0].outcome.result_skeleton, result)
        return call.finish(result)

    with refusing_rebinds([fns, operands], transform) as stages:
        for fn in fns:
            call = StagedCall.of(fn, operands, {}, conclude)
            rigid_scopes.add(call.scope)
            stages.append(call.stage())
    result = functools.reduce(functools.partial(_agree, transform), map(_result_types, stages))
    stages[0].outcome.refuse_escaped_closures()
    linked = Linked(stages)
    varying = {number: varying_axes(jax.typeof(linked.env[number])) for number in linked.written}
    for program, staged in zip(linked.programs, stages, strict=True):
        for number, (_, aval) in zip(program.writes, staged.update_types(), strict=True):
            varying[number] |= varying_axes(aval)
    options = transform == "filter_cond", linked.written, tuple(result.arrays), (*varying.values(),)
    outputs = linked.run(_choose, options, selector, stages[0].inputs)
    arrays, updates = vary_with(outputs, jax.typeof(selector))
    linked.commit(dict(zip(linked.written, updates, strict=True)))
    value, _ = result.rebuild(arrays)
    return value


def _result_types(staged: StagedCall) -> Flat:
    """A branch's pair (result, patches), with types in the place of arrays."""
    graph, kept, updated = staged.outcome.graph, staged.outcome.kept, staged.outcome.updated
    return Flat(graph, staged.out_types[: len(staged.out_types) - len(updated)], [], kept)


def _agree(transform: str, first: Flat, second: Flat) -> Flat:
    """The result that covers two branches' results."""
    if first.is_like(second):
        widened = first.with_arrays(map(_widen, first.arrays, second.arrays))
        first, second = widened, second.with_arrays(map(_widen, second.arrays, first.arrays))
        if first.arrays == second.arrays or not first_difference(first, second):
            return first
    path, one, other = first_difference(first, second) or Difference()
    _, _, path = path.partition(".")  # from the result, not from the pair
    raise StructureError(
        f"The branches of {transform} return {one} and {other}{f' at {path}' * bool(path)}.\n"
        "Return the same structure, shapes and dtypes, and the same existing modules, from each."
        + f"\n{COPY_IN_PLACE}"
        * (not identical(first.kept, second.kept))
    )


def _widen(aval: Any, other: Any) -> Any:
    if (dtype := common_dtype(aval, other)) is None:
        return aval
    varying = varying_axes(aval) | varying_axes(other)
    return retyped(aval, dtype, aval.weak_type and other.weak_type, varying)


@explained
def filter_cond(
    pred: bool | Bool[Array, ""],
    true_fn: Callable[..., R],
    false_fn: Callable[..., R],
    *operands: Any,
    operand: Any = _NOT_GIVEN,
) -> R:
    """`jax.lax.cond` for functions that use modules. Only the taken branch's writes happen.

    Args:
        pred: One boolean, which may be traced.
        true_fn: What to run if it is true.
        false_fn: What to run otherwise. It must return the same structure, shapes and dtypes.
        *operands: The arguments of either.
        operand: A single argument, by JAX's older name for it.

    Examples:
        >>> count = om.Shared(0)
        >>> def bump(x):
        ...     count.value += 1
        ...     return 2 * x
        >>> print(om.filter_cond(False, bump, jnp.negative, jnp.array(3)), count.value)
        -3 0
    """
    check_functions("filter_cond", true_fn=true_fn, false_fn=false_fn)
    return _branch("filter_cond", pred, [true_fn, false_fn], operands, operand)


@explained
def filter_switch(
    index: int | Int[Array, ""],
    branches: Sequence[Callable[..., R]],
    *operands: Any,
    operand: Any = _NOT_GIVEN,
) -> R:
    """`jax.lax.switch` for functions that use modules. As there, `index` is clamped.

    Args:
        index: One integer, which may be traced.
        branches: Functions that all return the same structure, shapes and dtypes.
        *operands: The arguments of the chosen one.
        operand: A single argument, by JAX's older name for it.

    Examples:
        >>> count = om.Shared(0)
        >>> def bump(x):
        ...     count.value += 1
        ...     return 2 * x
        >>> print(om.filter_switch(1, [jnp.negative, bump], jnp.array(3)), count.value)
        6 1
    """
    if not (branches := list(branches)):
        raise BadValueError("filter_switch was given no branches. Pass at least one function.")
    check_functions("filter_switch", **{f"branch {i}": fn for i, fn in enumerate(branches)})
    return _branch("filter_switch", index, branches, operands, operand)
