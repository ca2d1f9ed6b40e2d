"""`filter_scan`, `filter_while_loop` and `filter_fori_loop`.

Only the slots that the body writes are carried; those that it only reads are loop constants.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Int

from objmod.core.errors import BadTypeError, BadValueError
from objmod.core.graph import Flat, flatten
from objmod.core.jax_internals import slice_type
from objmod.core.messages import as_tuple, describe, only_size
from objmod.core.scope import Scope
from objmod.core.tree import is_array, join
from objmod.lifting.carry import Carry
from objmod.lifting.lift import LiftedCall
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.rebinding import refusing_rebinds
from objmod.lifting.staging import StagedCall
from objmod.lifting.stand_ins import stand_in
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import conform, numbers_to_arrays, vary_with

C = TypeVar("C")
Y = TypeVar("Y")


def _like(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: conform(a, jax.typeof(b)), new, old)


def _pick(env: Environment, numbers: Sequence[int]) -> Environment:
    return {number: env[number] for number in numbers}


def _length(xs: Flat, length: int | None) -> int:
    lengths = {} if length is None else {int(length): "length"}
    for path, array in zip(xs.layout.paths, xs.arrays, strict=True):
        if not array.shape:
            raise BadValueError(
                f"{join('xs', path)} is {describe(array)}, which has no axis to scan over.\n"
                "Stack it (build layers under om.filter_vmap), or reach it by closure."
            )
        lengths.setdefault(array.shape[0], join("xs", path))
    fix = "Give the arrays of xs equal leading axes, or pass `length` if there are none."
    return only_size(lengths, "filter_scan needs one length", fix)


def _scan(programs: Sequence[Program], options: Any, env: Environment, init: Any, xs: Any) -> Any:
    carried, stacked, length, reverse, unroll = options

    def step(state: Any, x: Any) -> Any:
        carry, written = state
        outputs, after = programs[0]([*carry, *x], env | written)
        following = outputs[: len(carry)], _pick(after, carried)
        return _like(following, state), (outputs[len(carry) :], _pick(after, stacked))

    return jax.lax.scan(step, (init, _pick(env, carried)), xs, length, reverse, unroll)


@explained
def filter_scan(
    fn: Callable[[C, Any], tuple[C, Y]],
    init: C,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[C, Y]:
    """`jax.lax.scan` for functions that use modules.

    Writes to captured and carried modules pass from step to step, and must keep structure,
    shapes and dtypes. Modules in `xs` are stacked layers: each step gets one slice, and its
    writes are stacked back.

    Args:
        fn: Takes `(carry, x)` and returns `(carry, y)`. The `y`s are stacked.
        init: The first carry.
        xs: Arrays or stacked modules, which are sliced along their first axis.
        length: The number of steps, needed if `xs` has no array.
        reverse: Go from the last slice to the first.
        unroll: How many steps to compile as one iteration, or `True` for all.

    Example:
        >>> count = om.Shared(0)
        >>> def step(total, x):
        ...     count.value += 1
        ...     return total + x, total
        >>> print(*om.filter_scan(step, 0, jnp.array([1, 2, 3])), count.value)
        6 [0 1 3] 3
    """
    carry = Carry(init, "filter_scan")
    flat = flatten(xs)
    length = _length(flat, length)

    def body(scope: Scope, value: Any, slices: list[Any]) -> Any:
        result = fn(value, stand_in(scope, flat, dict(enumerate(slices)), "scanned over"))
        fix = "Return a pair (carry, y); y may be None."
        return as_tuple(result, 2, "The function of filter_scan", fix)

    with refusing_rebinds([fn, init], "filter_scan") as stages:
        stages.append(staged := carry.stage_body(body, [*map(slice_type, flat.arrays)]))
    linked = Linked(stages)
    carried = tuple(number for number in linked.written if number in linked.env)
    stacked = tuple(number for number in linked.written if number not in linked.env)
    options = carried, stacked, length, reverse, unroll
    (final, written), (ys, layers) = linked.run(_scan, options, carry.arrays, flat.arrays)
    updates = [(written | layers)[number] for number in linked.programs[0].writes]
    _, result = staged.commit([*final, *ys, *updates])
    return carry.flat.rebuild(final), result


def _while(programs: Sequence[Program], written: Any, env: Environment, init: Any) -> Any:
    test, body = programs

    # The predicate runs before the loop and after each step, so that its writes are kept.
    def tested(carry: Any, env: Environment) -> Any:
        (go,), env = test(carry, env)
        return go, carry, _pick(env, written)

    def step(state: Any) -> Any:
        _, carry, slots = state
        following, after = body(carry, env | slots)
        return _like(tested(_like(following, carry), after), state)

    _, final, slots = jax.lax.while_loop(lambda state: state[0], step, tested(init, env))
    return final, slots


@explained
def filter_while_loop(cond_fn: Callable[[C], Any], body_fn: Callable[[C], C], init: C) -> C:
    """`jax.lax.while_loop` for functions that use modules. The predicate may write too.

    Args:
        cond_fn: Takes the carry, and returns one boolean: whether to go on.
        body_fn: Takes the carry, and returns the next.
        init: The first carry.

    Example:
        >>> count = om.Shared(0)
        >>> def bump(x):
        ...     count.value += 1
        ...     return 2 * x
        >>> print(om.filter_while_loop(lambda x: x < 5, bump, 1), count.value)
        8 3
    """
    carry = Carry(init, "filter_while_loop")

    def test(call: LiftedCall, arrays: list[Any]) -> list[Any]:
        go = numbers_to_arrays(carry.call(call.scope, cond_fn, arrays))
        if not is_array(go) or go.shape or go.dtype != bool:
            raise BadTypeError(
                f"The predicate of filter_while_loop returned {describe(go)}.\n"
                "Return one boolean, such as `i < n` or `jnp.any(...)`."
            )
        return call.finish(go)

    with refusing_rebinds([cond_fn, body_fn, init], "filter_while_loop") as stages:
        body = carry.stage_body(lambda _, value, __: (body_fn(value), None), [])
        predicate = StagedCall(test).stage(carry.types)
        stages += [predicate, body]
    linked = Linked(stages)
    outputs = linked.run(_while, linked.written, carry.arrays)
    final, written = vary_with(outputs, predicate.out_types[0])
    linked.commit(written)
    return carry.flat.rebuild(final)


def _fori(
    programs: Sequence[Program], options: Any, env: Environment, init: Any, bounds: Any
) -> Any:
    written, known_bounds, index_type = options

    def step(index: Any, state: Any) -> Any:
        carry, slots = state
        carry, after = programs[0]([*carry, conform(index, index_type)], env | slots)
        return _like((carry, _pick(after, written)), state)

    lower, upper = known_bounds or bounds
    return jax.lax.fori_loop(lower, upper, step, (init, _pick(env, written)))


@explained
def filter_fori_loop(
    lower: int | Int[Array, ""],
    upper: int | Int[Array, ""],
    body_fn: Callable[[Int[Array, ""], C], C],
    init: C,
) -> C:
    """`jax.lax.fori_loop` for functions that use modules.

    As in JAX, reverse-mode differentiation needs bounds that are not traced.

    Args:
        lower: The first index.
        upper: The index at which to stop, which is not run.
        body_fn: Takes `(index, carry)`, and returns the next carry.
        init: The first carry.

    Example:
        >>> count = om.Shared(0)
        >>> def add(index, carry):
        ...     count.value += index
        >>> om.filter_fori_loop(0, 4, add, None)
        >>> print(count.value)
        6
    """
    bounds = lower, upper
    if any(jnp.ndim(b) or not jnp.issubdtype(jnp.result_type(b), jnp.integer) for b in bounds):
        raise BadTypeError(
            f"filter_fori_loop was given the bounds {describe(lower)} and {describe(upper)}.\n"
            "Each must be one integer."
        )
    is_traced = any(isinstance(bound, jax.core.Tracer) for bound in bounds)
    index_type = jax.typeof(lower + upper)
    carry = Carry(init, "filter_fori_loop")
    with refusing_rebinds([body_fn, init], "filter_fori_loop") as stages:
        stages.append(carry.stage_body(lambda _, x, i: (body_fn(i[0], x), None), [index_type]))
    linked = Linked(stages)
    options = linked.written, None if is_traced else (int(lower), int(upper)), index_type
    outputs = linked.run(_fori, options, carry.arrays, bounds if is_traced else None)
    final, written = vary_with(outputs, index_type)
    linked.commit(written)
    return carry.flat.rebuild(final)
