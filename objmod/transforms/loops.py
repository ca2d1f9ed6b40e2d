"""`filter_scan`, `filter_while_loop` and `filter_fori_loop`.

Only the slots that the body writes are carried; those that it only reads are loop constants.

If tracing the body shows a change of structure, that trace is run once, as the first step. The
body is then traced again, on the modules as that step left them, for the rest of the loop.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.graphs.graph import flatten_loose
from objmod.core.jax_internals.array_types import slice_type, varying_axes
from objmod.core.scopes.scope import Scope
from objmod.core.trees.messages import as_tuple, describe
from objmod.core.trees.narrowing import refuse_wrapping
from objmod.core.trees.tree import is_array
from objmod.lifting.carry import Carry
from objmod.lifting.changes import refuse_reshaping, rigid_scopes
from objmod.lifting.debugging import is_jit_disabled
from objmod.lifting.lift import LiftedCall, atomically
from objmod.lifting.programs import Environment, Linked, Program, once
from objmod.lifting.rebinding import refusing_rebinds
from objmod.lifting.records import Steps
from objmod.lifting.stacks import Stacks
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.lifting.unstaged import as_result, check_functions, is_concrete
from objmod.lifting.values import conform, numbers_to_arrays, vary_with

C = TypeVar("C")
Y = TypeVar("Y")


def _like(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: conform(a, jax.typeof(b)), new, old)


def _pick(env: Environment, numbers: Sequence[int]) -> Environment:
    return {number: env[number] for number in numbers}


def _run(linked: Linked, policy: Callable[..., Any], options: Any, *operands: Any) -> Any:
    # A loop that was staged in spite of `disable_jit` is one that Python cannot run.
    with jax.disable_jit(False):
        return linked.run(policy, options, *operands)


def _scan(programs: Sequence[Program], options: Any, env: Environment, *operands: Any) -> Any:
    (carried, stacked, length, reverse, unroll), (init, counters, xs) = options, operands

    def step(state: Any, x: Any) -> Any:
        carry, counters, written = state
        outputs, after = programs[0]([*carry, *counters, *x[0]], env | written)
        following = outputs[: len(carry)], [i + 1 for i in counters], _pick(after, carried)
        return _like(following, state), (outputs[len(carry) :], _pick(after, stacked))

    # JAX takes a symbolic length only from an array.
    xs = xs, None if xs or isinstance(length, int) else jnp.arange(length)
    length = length if isinstance(length, int) else None
    return jax.lax.scan(step, (init, counters, _pick(env, carried)), xs, length, reverse, unroll)


@dataclasses.dataclass
class _Scan:
    """A loop whose number of steps is known."""

    fn: Callable[..., Any]
    stacks: Stacks
    reverse: bool
    unroll: int
    # For `filter_fori_loop`, which has no `xs`: gives the index of a step from its position.
    index: Callable[[int], Any] | None = None

    def counters(self, position: int) -> list[Any]:
        return [self.index(position)] if self.index else []

    def step(self, scope: Scope, value: Any, inputs: list[Any], may_reshape: bool) -> Any:
        if self.index:
            x, result = None, (self.fn(inputs[0], value), None)
        else:
            x, fix = self.stacks.enter(scope, inputs), "Return a pair (carry, y); y may be None."
            result = as_tuple(self.fn(value, x), 2, "The function of filter_scan", fix)
        self.stacks.leave(scope, x, self.name, may_reshape=may_reshape)
        return result

    @property
    def name(self) -> str:
        return "filter_fori_loop" if self.index else "filter_scan"

    def stage(self, init: Any, *, is_first: bool) -> tuple[Carry, StagedCall]:
        carry = Carry(init, self.name)
        types = [*map(jax.typeof, self.counters(0)), *map(slice_type, self.stacks.arrays.values())]
        step = functools.partial(self.step, may_reshape=is_first)
        with refusing_rebinds([self.fn, init], self.name) as stages:
            stages.append(carry.stage_body(step, types))
        return carry, stages[0]

    def loop(self, carry: Carry, staged: StagedCall, xs: list[Any], skipped: int) -> list[Any]:
        """The arrays of `staged.outcome`, after all the steps but those `skipped`."""
        linked = Linked([staged], keeps_records=True)
        carried = tuple(n for n in linked.written if linked.slots[n].id not in self.stacks.arrays)
        if self.stacks.reshapes_shared:  # there are no steps, and the writes may not fit a carry
            carried = ()
        stacked = tuple(n for n in linked.written if n not in carried)
        options = carried, stacked, self.stacks.length - skipped, self.reverse, self.unroll
        operands = carry.arrays, self.counters(skipped), xs
        (final, _, written), (ys, layers) = _run(linked, _scan, options, *operands)
        return [*final, *ys, *_pick(written | layers, linked.programs[0].writes).values()]

    def run(self, init: Any) -> Any:
        stacks = self.stacks
        if is_jit_disabled() and isinstance(stacks.length, int) and stacks.length:
            return atomically(lambda: self.in_python(init))
        carry, staged = self.stage(init, is_first=True)
        if stacks.reshapes_shared and stacks.length != 0:
            return atomically(lambda: self.in_two_parts(carry, staged))
        outputs = self.loop(carry, staged, [*stacks.arrays.values()], 0)
        if stacks.reshapes_shared:  # the step that would make the state does not run
            (final, ys), _ = staged.outcome.effects(outputs)
        else:
            final, ys = staged.commit(outputs, Steps(stacks.length, self.reverse))
        return carry.flat.rebuild(final), ys

    def in_two_parts(self, carry: Carry, staged: StagedCall) -> Any:
        stacks = self.stacks
        first, rest = (-1, slice(None, -1)) if self.reverse else (0, slice(1, None))
        arguments = [*carry.arrays, *self.counters(0), *stacks.at(first)]
        outputs = _run(Linked([staged], keeps_records=True), once, None, arguments)
        final, part = stacks.commit(first, staged.outcome, outputs)
        parts = [part]
        if stacks.length != 1:
            carry, staged = self.stage(carry.flat.rebuild(final), is_first=False)
            outputs = self.loop(carry, staged, stacks.at(rest), 1)
            loop = Steps(stacks.length - 1, self.reverse)
            final, part = stacks.commit(rest, staged.outcome, outputs, loop)
            parts.insert(0 if self.reverse else 1, part)
        return carry.flat.rebuild(final), stacks.stack(parts)

    def in_python(self, carry: Any) -> Any:
        def body(call: LiftedCall, carry: Any, inputs: list[Any]) -> list[Any]:
            carry, y = self.step(call.scope, carry, inputs, may_reshape=True)
            return call.finish((as_result(carry), y))

        carry, parts, order = as_result(carry), [], slice(None, None, -1 if self.reverse else 1)
        for position in range(self.stacks.length)[order]:
            call, before = LiftedCall(body), flatten_loose(carry).kept
            outputs = call.run(carry, [*self.counters(position), *self.stacks.at(position)])
            carry, part = self.stacks.commit(position, call.outcome, outputs)
            # A carried module that was replaced is a value, so it is stacked if it is in `y`.
            replaced = set(map(id, before)) - set(map(id, flatten_loose(carry).kept))
            parts.append(part._replace(kept=part.kept - replaced))
        return carry, self.stacks.stack(parts[order])


@explained
def filter_scan(
    fn: Callable[[C, Any], tuple[C, Y]],
    init: C,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    axes: Any = 0,
) -> tuple[C, Y]:
    """`jax.lax.scan` for functions that use modules.

    Writes to captured and carried modules pass from step to step. The first step may also change
    their structure, for instance to make a parameter; later steps must keep structure, shapes and
    dtypes. Modules in `xs` are stacked layers: each step gets one slice, and its writes, new
    arrays included, are stacked back. A module there that has no arrays may be written only if
    `axes` says that it is a layer.

    Args:
        fn: Takes `(carry, x)` and returns `(carry, y)`. The `y`s are stacked.
        init: The first carry.
        xs: Arrays or stacked modules, which are sliced along their first axis.
        length: The number of steps, needed if `xs` has no array.
        reverse: Go from the last slice to the first.
        unroll: How many steps to compile as one iteration, or `True` for all.
        _split_transpose: Has no effect, as in JAX.
        axes: Which arrays of `xs` are sliced (0), and which all the steps share (`None`), as in
            `om.Axes({om.Rng: None, ...: 0})`. Writes to shared arrays pass from step to step.

    Examples:
        >>> count = om.Shared(0)
        >>> def step(total, x):
        ...     count.value += 1
        ...     return total + x, total
        >>> print(*om.filter_scan(step, 0, jnp.array([1, 2, 3])), count.value)
        6 [0 1 3] 3
    """
    check_functions("filter_scan", fn=fn)
    refuse_wrapping({"init": init, "xs": xs}, "")
    return _Scan(fn, Stacks(xs, axes, length), bool(reverse), _checked_unroll(unroll)).run(init)


def _checked_unroll(unroll: Any) -> int:
    if not _is_one_integer(unroll, jnp.bool_) or isinstance(unroll, jax.core.Tracer) or unroll < 0:
        raise BadValueError(f"unroll is a count of steps or a bool, not {describe(unroll)}.")
    # JAX reads 0 as "all the steps", and a cache would take `True` for 1 and `False` for 0.
    return int(not unroll) if jnp.result_type(unroll) == jnp.bool_ else int(unroll)


def _is_one_integer(value: Any, *others: Any) -> bool:
    if not is_array(value) and not isinstance(value, int | np.generic):
        return False
    dtype = jnp.result_type(value)
    return not jnp.ndim(value) and (jnp.issubdtype(dtype, jnp.integer) or dtype in others)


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


def _bounded(programs: Sequence[Program], options: Any, env: Environment, init: Any) -> Any:
    """`_while` as a scan of steps that do nothing once the predicate has failed."""
    (test, body), (written, max_steps) = programs, options

    def tested(state: Any) -> Any:
        _, carry, slots = state
        # A predicate that only reads need not be differentiable, as in JAX's own loop.
        inputs = carry, env | slots
        (go,), after = test(*(inputs if test.writes else jax.lax.stop_gradient(inputs)))
        return _like((go, carry, slots | _pick(after, test.writes)), state)

    def stepped(state: Any) -> Any:
        go, carry, slots = state
        following, after = body(carry, env | slots)
        return _like((go, following, _pick(after, written)), state)

    # Without this, the backward pass would keep a copy of the weights for each step.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: Any, _: None) -> Any:
        for run in (tested, stepped):
            state = jax.lax.cond(state[0], run, lambda state: state, state)
        return state, None

    state = jnp.array(True), init, _pick(env, written)
    (_, final, slots), _ = jax.lax.scan(step, state, length=max_steps)
    return final, slots


def _checked_predicate(go: Any) -> Any:
    go = numbers_to_arrays(go)
    if not (is_array(go) or isinstance(go, np.generic)) or go.shape or go.dtype != bool:
        raise BadTypeError(
            f"The predicate of filter_while_loop returned {describe(go)}.\n"
            "Return one boolean, such as `i < n` or `jnp.any(...)`."
        )
    return go


class _TracedPredicate(Exception):
    pass


def _while_in_python(cond_fn: Any, body_fn: Any, carry: Any, max_steps: int | None) -> Any:
    for _ in itertools.count() if max_steps is None else range(max_steps):
        if not is_concrete(go := _checked_predicate(cond_fn(carry))):
            raise _TracedPredicate
        if not go:
            break
        carry = as_result(body_fn(carry))
    return carry


@explained
def filter_while_loop(
    cond_fn: Callable[[C], Any], body_fn: Callable[[C], C], init: C, *, max_steps: int | None = None
) -> C:
    """`jax.lax.while_loop` for functions that use modules. The predicate may write too.

    Args:
        cond_fn: Takes the carry, and returns one boolean: whether to go on.
        body_fn: Takes the carry, and returns the next.
        init: The first carry.
        max_steps: Stop after this many steps, without asking `cond_fn` again. The loop then has a
            reverse derivative, which stores this many carries.

    Examples:
        >>> count = om.Shared(0)
        >>> def bump(x):
        ...     count.value += 1
        ...     return 2 * x
        >>> print(om.filter_while_loop(lambda x: x < 5, bump, 1), count.value)
        8 3
    """
    check_functions("filter_while_loop", cond_fn=cond_fn, body_fn=body_fn)
    refuse_wrapping(init, "init")
    if max_steps is not None:
        if (
            not _is_one_integer(max_steps)
            or isinstance(max_steps, jax.core.Tracer)
            or max_steps < 0
        ):
            raise BadValueError(
                f"max_steps is a whole number that is not traced, not {describe(max_steps)}.\n"
                "Test a traced limit in the predicate, and give its greatest value here."
            )
        max_steps = int(max_steps)
    if is_jit_disabled():
        with contextlib.suppress(_TracedPredicate):  # which undoes the steps so far
            return atomically(
                lambda: _while_in_python(cond_fn, body_fn, as_result(init), max_steps)
            )
    carry = Carry(init, "filter_while_loop")

    def test(call: LiftedCall, arrays: list[Any]) -> list[Any]:
        rigid_scopes.add(call.scope)
        go = carry.call(call.scope, cond_fn, arrays)
        refuse_reshaping(call.scope, "filter_while_loop")
        return call.finish(_checked_predicate(go))

    def step(scope: Scope, value: Any, _: list[Any]) -> Any:
        rigid_scopes.add(scope)
        value = body_fn(value)
        refuse_reshaping(scope, "filter_while_loop")
        return value, None

    with refusing_rebinds([cond_fn, body_fn, init], "filter_while_loop") as stages:
        body = carry.stage_body(step, [])
        predicate = StagedCall(test).stage(carry.types)
        stages += [predicate, body]
    linked = Linked(stages)
    if max_steps is None:
        outputs = _run(linked, _while, linked.written, carry.arrays)
    elif varying_axes(predicate.out_types[0]):
        # Its gradient would sum over the devices in steps that only some of them take, and hang.
        raise BadValueError(
            "The predicate of filter_while_loop differs between the devices of a shard_map, which "
            "max_steps does not allow.\nMake them agree, as in `jax.lax.pmax(error, axis) > tol`, "
            "or leave out max_steps."
        )
    else:
        options = linked.written, max_steps
        outputs = _run(linked, _bounded, options, carry.arrays)
    final, written = vary_with(outputs, predicate.out_types[0])
    linked.commit(written)
    return carry.flat.rebuild(final)


def _fori(
    programs: Sequence[Program], written: Any, env: Environment, init: Any, bounds: Any
) -> Any:
    def step(index: Any, state: Any) -> Any:
        carry, slots = state
        carry, after = programs[0]([*carry, index], env | slots)
        return _like((carry, _pick(after, written)), state)

    return jax.lax.fori_loop(bounds[0], bounds[1], step, (init, _pick(env, written)))


def _fori_with_traced_bounds(bounds: Any, index_type: Any, body_fn: Any, init: Any) -> Any:
    def step(scope: Scope, value: Any, others: list[Any]) -> Any:
        rigid_scopes.add(scope)
        value = body_fn(others[0], value)
        refuse_reshaping(scope, "filter_fori_loop with traced bounds")
        return value, None

    carry = Carry(init, "filter_fori_loop")
    with refusing_rebinds([body_fn, init], "filter_fori_loop") as stages:
        stages.append(carry.stage_body(step, [index_type]))
    linked, bounds = Linked(stages), [conform(bound, index_type) for bound in bounds]
    outputs = _run(linked, _fori, linked.written, carry.arrays, bounds)
    final, written = vary_with(outputs, index_type)
    linked.commit(written)
    return carry.flat.rebuild(final)


@explained
def filter_fori_loop(
    lower: int | Int[Array, ""],
    upper: int | Int[Array, ""],
    body_fn: Callable[[Int[Array, ""], C], C],
    init: C,
    *,
    unroll: int | bool | None = None,
) -> C:
    """`jax.lax.fori_loop` for functions that use modules.

    As in JAX, reverse-mode differentiation needs bounds that are not traced. With such bounds
    the first step may change the structure of modules, as in `filter_scan`.

    Args:
        lower: The first index.
        upper: The index at which to stop, which is not run.
        body_fn: Takes `(index, carry)`, and returns the next carry.
        init: The first carry.
        unroll: How many steps to compile as one iteration, or `True` for all. It needs bounds that
            are not traced.

    Examples:
        >>> count = om.Shared(0)
        >>> def add(index, carry):
        ...     count.value += index
        >>> om.filter_fori_loop(0, 4, add, None)
        >>> print(count.value)
        6
    """
    check_functions("filter_fori_loop", body_fn=body_fn)
    given: list[Any] = [lower, upper]
    given = [jnp.asarray(x) if jax.export.is_symbolic_dim(x) else x for x in given]
    if not all(map(_is_one_integer, given)):
        raise BadTypeError(
            f"filter_fori_loop was given the bounds {describe(lower)} and {describe(upper)}.\n"
            "Each must be one integer."
        )
    refuse_wrapping({"lower": lower, "upper": upper, "init": init}, "")
    index_type = jax.typeof(jnp.add(*given))
    unroll = 1 if unroll is None else _checked_unroll(unroll)
    if not all(map(is_concrete, given)):
        if unroll != 1:
            raise BadValueError(
                "filter_fori_loop cannot unroll a loop whose bounds are traced.\n"
                "Leave out `unroll`, or give Python integers as the bounds."
            )
        return _fori_with_traced_bounds(given, index_type, body_fn, init)
    steps = range(*map(int, given))
    if is_jit_disabled() and not steps:
        return as_result(init)

    def index(position: int) -> Any:
        return jnp.asarray(
            steps.start + position, None if index_type.weak_type else index_type.dtype
        )

    return _Scan(body_fn, Stacks(None, 0, len(steps)), False, unroll, index).run(init)[0]
