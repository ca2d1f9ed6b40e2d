"""A solve and its derivatives as JAX primitives, so that `vmap` adds lanes to the solver's loop.

Mapping the loop itself would make a gradient for each lane. Each primitive holds the staged
equation, and a `body`: the loops for that equation and those lanes, traced again by each rule.

Every derivative is the number `<cotangent, D^k solve(inputs)[direction 1, ..., direction k]>` with
one of those factors left *open*: the cotangent for forward mode, a direction for a gradient. So
one primitive serves them all. Differentiating adds a direction; transposing opens another factor.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from objmod.core.base.errors import BadTypeError, StructureError
from objmod.core.jax_internals.array_types import cotangent_type, stacked_type
from objmod.core.jax_internals.jaxprs import constants_as_inputs, input_and_output_types, replay
from objmod.core.jax_internals.primitives import (
    as_array,
    define_primitive,
    is_linear,
    is_zero,
    lanes_first,
    zero_tangent,
)
from objmod.core.jax_internals.reading import (
    axis_of,
    holds_checks,
    operation_names,
    outward_effects,
)
from objmod.lifting.debugging import is_checking_numbers, is_jit_disabled
from objmod.ode import backward, forward
from objmod.ode.equation import PARTS, Equation
from objmod.ode.failure import Report
from objmod.ode.forward import Solved
from objmod.ode.inputs import Inputs, Limits
from objmod.ode.system import LaneAxis, System, default_promotion, reusable
from objmod.ode.tape import Record, Tape, slopes_to_keep
from objmod.ode.unreached import with_stand_ins

Direction: TypeAlias = dict[int, Any]  # a tangent of some inputs, by their place among the leaves


class Problem(NamedTuple):
    """All that is static in a solve. See `System`."""

    equation: Equation
    checkpoints: int
    kept_slopes: int  # by the tape of a gradient
    has_custom_rules: bool
    lanes: tuple[LaneAxis, ...] = ()
    probed: tuple[int, ...] | None = None
    moves_times: bool = False

    def system(self, order: int = 0, is_pushed: bool = False) -> System:
        # A kept slope stands for a value, so it serves only the one derivative that comes after it.
        slopes = 0 if self.probed is None or is_pushed else self.kept_slopes
        given = self.equation, self.lanes, self.probed, self.moves_times, order, is_pushed
        return System(*given, kept_slopes=slopes)

    @property
    def first_arg(self) -> int:
        return self.equation.size + 1 + len(Limits._fields)

    @property
    def effects(self) -> set[Any]:
        return set().union(*map(outward_effects, self.equation.jaxprs))

    def inputs(self, leaves: Sequence[Any]) -> Inputs:
        size, first = self.equation.size, self.first_arg
        limits = Limits(*leaves[size + 1 : first])
        return Inputs([*leaves[:size]], leaves[size], limits, [*leaves[first:]])

    def solved(self, stream: Iterator[Any]) -> Solved:
        """The outputs that have derivatives, which come first."""
        return Solved([*islice(stream, self.equation.size)], self._if_events(stream))

    def _if_events(self, stream: Iterator[Any]) -> Any:
        return None if self.equation.condition is None else next(stream)

    def outputs(self, leaves: Sequence[Any]) -> tuple[Solved, Report, Any]:
        """What a solve gives: the states, the report, and the tape if it is differentiated."""
        solved = self.solved(stream := iter(leaves))
        report = Report(*[*islice(stream, len(Report._fields) - 1), self._if_events(stream)])
        if self.probed is None:
            return solved, report, None
        y = [*islice(stream, self.equation.size)]
        t, target, accepted = islice(stream, 3)
        slopes = [[*islice(stream, len(y))] for _ in range(self.kept_slopes)]
        return solved, report, Tape(Record(y, t, target, accepted, slopes), *stream)

    def args_among(self, places: Sequence[int]) -> list[int]:
        return [place - self.first_arg for place in places if place >= self.first_arg]

    def probing(self, direction: Direction) -> "Problem":
        probed = {*(self.probed or ()), *self.args_among([*direction])}
        moves_times = self.moves_times or self.equation.size in direction
        return self._replace(probed=tuple(sorted(probed)), moves_times=moves_times)


class _Operands(NamedTuple):
    """Those of a solve are only its inputs."""

    inputs: list[Any]
    directions: tuple[Direction, ...] = ()
    cotangent: list[Any] | None = None
    saved: tuple[Report, Tape] | None = None  # the forward pass, if its result is at hand

    @property
    def is_derivative(self) -> bool:
        return bool(self.directions) or self.cotangent is not None


def _solve(problem: Problem, operands: _Operands) -> list[Any]:
    checkpoints = 0 if problem.probed is None else problem.checkpoints
    solution = forward.solve(problem.system(), problem.inputs(operands.inputs), checkpoints)
    return jax.tree.leaves(solution)


def _derivative(problem: Problem, wanted: tuple[int, ...] | None, operands: _Operands) -> Any:
    """`wanted` is the places of the open direction, or `None` if the cotangent is open."""
    order = len(operands.directions) + (wanted is not None)
    system = problem.system(order, is_pushed=bool(operands.directions))

    def base(leaves: list[Any]) -> list[Any]:
        inputs = problem.inputs(leaves)
        if wanted is None or operands.cotangent is None:
            solved, report, _ = forward.solve(system, inputs)
            ys = system.map(with_stand_ins)(inputs, solved.ys, report)
            return jax.tree.leaves(solved._replace(ys=ys))
        saved = operands.saved or forward.solve(system, inputs, problem.checkpoints)[1:]
        cotangent, wants_times = problem.solved(iter(operands.cotangent)), len(inputs.y0) in wanted
        args = problem.args_among(wanted)
        bar = backward.gradient(system, inputs, *saved, cotangent, args, wants_times)
        gradients = [*bar.y0, bar.ts, *[None] * len(Limits._fields), *bar.args]
        return [gradients[place] for place in wanted]

    def along(fn: Callable[..., Any], direction: Direction, leaves: list[Any]) -> list[Any]:
        def moved(chosen: Direction) -> list[Any]:
            return fn([chosen.get(place, leaf) for place, leaf in enumerate(leaves)])

        return jax.jvp(moved, ({place: leaves[place] for place in direction},), (direction,))[1]

    differentiated = functools.reduce(
        lambda fn, direction: functools.partial(along, fn, direction), operands.directions, base
    )
    return differentiated(operands.inputs)


def _body(problem: Problem, wanted: Any, operands: _Operands) -> list[Any]:
    with default_promotion():
        if operands.is_derivative:
            return _derivative(problem, wanted, operands)
        return _solve(problem, operands)


def _bind(
    primitive: Any, problem: Problem, wanted: Any, operands: _Operands, is_first: bool = True
) -> list[Any]:
    """The body is traced only if it is lowered, which saves time where a rule replaces it.

    But one that `is_first` to differentiate the field may be unable to wait. A custom rule must run
    now, while the modules that it may read are in scope. And JAX's debugging modes would step
    through a body that waited, and stop at the NaNs that it discards.
    """
    leaves, tree = jax.tree.flatten(operands)
    leaves = [*map(reusable, leaves)]
    # JAX, and our own readers, look for an operation's jaxprs no deeper than in a tuple.
    options = {"problem": problem, "wanted": wanted, "tree": tree, "parts": problem.equation}
    if not (is_first and (problem.has_custom_rules or is_jit_disabled() or is_checking_numbers())):
        return primitive.bind(*leaves, body=None, **options)
    traced = jax.make_jaxpr(functools.partial(_body, problem, wanted))(operands)
    return primitive.bind(*traced.consts, *leaves, body=constants_as_inputs(traced), **options)


def _unpack(tree: Any, leaves: Sequence[Any]) -> _Operands:
    """The operands, without the constants of the body, which come first."""
    return jax.tree.unflatten(tree, leaves[len(leaves) - tree.num_leaves :])


def _run(*leaves: Any, body: Any, problem: Problem, wanted: Any, tree: Any, **_: Any) -> list[Any]:
    if body is not None:
        return replay(body, *leaves)
    operands = _unpack(tree, leaves)
    if operands.is_derivative and problem.system().has_custom_vjp:
        raise BadTypeError(
            "The vector field of filter_odeint holds a custom_vjp, which has no forward mode.\n"
            "Use reverse mode (grad or jacrev, for second derivatives too), or a custom_jvp."
        )
    return _body(problem, wanted, operands)


def _types(*avals: Any, body: Any, problem: Problem, wanted: Any, tree: Any, **_: Any) -> Any:
    if body is not None:
        return input_and_output_types(body)[1], outward_effects(body)
    operands, names = _unpack(tree, avals), {axis.name for axis in problem.lanes}
    y0, ts, limits, _args = problem.inputs(operands.inputs)
    time, count, axis, equation = limits.hmax, limits.mxstep, len(problem.lanes), problem.equation
    events = [] if equation.condition is None else [stacked_type(time, equation.max_events, axis)]
    types = [*[stacked_type(y, ts.shape[-1], axis) for y in y0], *events]
    if wanted is not None:
        types = [cotangent_type(operands.inputs[place]) for place in wanted]
    elif not operands.is_derivative:
        types += [count, time, count, count, count, count, *events]  # the report
        if problem.probed is not None:
            types += Tape.types(y0, time, problem.checkpoints, problem.kept_slopes)
    return types, {effect for effect in problem.effects if axis_of(effect) not in names}


def _moving(tangents: Any) -> Direction:
    pairs = tangents.items() if isinstance(tangents, dict) else enumerate(tangents)
    return {place: tangent for place, tangent in pairs if not is_zero(tangent)}


def _tangent_operands(tree: Any, tangents: Sequence[Any]) -> _Operands:
    if _moving(tangents[: len(tangents) - tree.num_leaves]):
        raise StructureError(
            "A custom rule in the vector field of filter_odeint reads a differentiated value by "
            "closure.\nPass it to the function with the custom rule as an argument."
        )
    return _unpack(tree, tangents)


def _solve_jvp(primals: Any, tangents: Any, *, problem: Problem, tree: Any, **_: Any) -> Any:
    operands = _unpack(tree, primals)
    direction = _moving(_tangent_operands(tree, tangents).inputs)
    probed = problem.probing(direction)
    solved, report, tape = probed.outputs(_bind(_solve_p, probed, None, operands))
    along = operands._replace(directions=(direction,), saved=(report, tape))
    others = jax.tree.leaves((report, None if problem.probed is None else tape))
    dots = _bind(_derivative_p, probed, None, along, is_first=False)
    return [*jax.tree.leaves(solved), *others], [*dots, *map(zero_tangent, others)]


def _derivative_jvp(primals: Any, tangents: Any, **options: Any) -> Any:
    problem, wanted, tree = options["problem"], options["wanted"], options["tree"]
    operands, dots = _unpack(tree, primals), _tangent_operands(tree, tangents)
    terms = []
    if direction := _moving(dots.inputs):
        further = operands._replace(directions=(*operands.directions, direction), saved=None)
        terms.append(_bind(_derivative_p, problem.probing(direction), wanted, further))
    for number, moving in enumerate(map(_moving, dots.directions)):
        if moving:
            directions = *operands.directions[:number], moving, *operands.directions[number + 1 :]
            changed = operands._replace(directions=directions)
            terms.append(
                _bind(_derivative_p, problem, wanted, changed, options["body"] is not None)
            )
    if dots.cotangent and _moving(dots.cotangent):
        changed = operands._replace(cotangent=[*map(as_array, dots.cotangent)])
        terms.append(_bind(_derivative_p, problem, wanted, changed))
    outputs = _derivative_p.bind(*primals, **options)
    sums = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return outputs, sums or [*map(zero_tangent, outputs)]


def _transpose(bars: Any, *leaves: Any, problem: Problem, wanted: Any, tree: Any, **_: Any) -> Any:
    operands = _unpack(tree, leaves)
    places = _unpack(tree, range(len(leaves)))
    bars = [*map(as_array, bars)]
    directions = [*operands.directions]
    if any(map(is_linear, operands.cotangent or ())):
        opened, targets = None, places.cotangent or []
        directions.insert(0, dict(zip(wanted, bars, strict=True)))
        operands = operands._replace(directions=tuple(directions), cotangent=None)
    else:
        linear = [[p for p in each if is_linear(each[p])] for each in directions]
        number = next(number for number, found in enumerate(linear) if found)
        opened = tuple(linear[number])
        targets = [places.directions[number][place] for place in opened]
        if wanted is None:
            del directions[number]
        else:
            directions[number] = dict(zip(wanted, bars, strict=True))
        cotangent = bars if wanted is None else operands.cotangent
        operands = operands._replace(directions=tuple(directions), cotangent=cotangent)
    if directions:
        operands = operands._replace(saved=None)
    found: dict[Any, Any] = dict(
        zip(targets, _bind(_derivative_p, problem, opened, operands), strict=True)
    )
    return [found.get(i) if is_linear(x) else None for i, x in enumerate(leaves)]


def _batch(primitive: Any, axis: Any, leaves: Any, dims: Any, **options: Any) -> Any:
    problem, wanted, tree = options["problem"], options["wanted"], options["tree"]
    if all(dim is None for dim in dims) and axis.name not in map(axis_of, problem.effects):
        outputs = primitive.bind(*leaves, **options)
        return outputs, [None] * len(outputs)
    numbers = _unpack(tree, range(len(leaves)))

    def placed(number: int) -> Any:
        return lanes_first(axis, leaves[number], dims[number])

    # An input and all its tangents have the same lanes, and so has a gradient that is asked for.
    factors = [dict(enumerate(numbers.inputs)), *numbers.directions]
    mapped = {place for each in factors for place in each if dims[each[place]] is not None}
    mapped |= {*range(problem.first_arg), *(wanted or ())}
    inputs, *directions = [
        {place: placed(n) if place in mapped else leaves[n] for place, n in each.items()}
        for each in factors
    ]
    saved = None  # it is made again if the lanes do not share the order of their tape
    if numbers.saved and all(dims[number] is None for number in numbers.saved[1][1:]):
        report, (rows, *order) = numbers.saved
        report, rows = jax.tree.map(placed, (report, rows))
        saved = report, Tape(rows, *[leaves[number] for number in order])
    cotangent = jax.tree.map(placed, numbers.cotangent)
    operands = _Operands([*inputs.values()], tuple(directions), cotangent, saved)
    is_mapped = tuple(place in mapped for place in range(problem.first_arg, len(inputs)))
    lanes = LaneAxis(axis.name, axis.spmd_name, is_mapped), *problem.lanes
    is_first = options["body"] is not None
    outputs = _bind(primitive, problem._replace(lanes=lanes), wanted, operands, is_first)
    has_tape = primitive is _solve_p and problem.probed is not None
    common = len(Tape._fields) - 1 if has_tape else 0  # all but its rows
    return outputs, [0] * (len(outputs) - common) + [None] * common


_solve_p = define_primitive(
    "objmod_solve",
    run=_run,
    types=_types,
    batch=lambda *given, **options: _batch(_solve_p, *given, **options),
    jvp=_solve_jvp,
)
_derivative_p = define_primitive(
    "objmod_solve_derivative",
    run=_run,
    types=_types,
    batch=lambda *given, **options: _batch(_derivative_p, *given, **options),
    jvp=_derivative_jvp,
    transpose=_transpose,
)


def _unchecked(jaxpr: Any) -> Any:
    if jaxpr is None or not holds_checks(jaxpr):
        return jaxpr
    unchecked = checkify.checkify(functools.partial(replay, jaxpr))
    traced = jax.make_jaxpr(lambda *x: unchecked(*x)[1])(*input_and_output_types(jaxpr)[0])
    return constants_as_inputs(traced)


def solve(equation: Equation, inputs: Inputs, checkpoints: int) -> tuple[Solved, Report]:
    """The states at times that were not reached are meaningless."""
    inputs = inputs._replace(limits=jax.lax.stop_gradient(inputs.limits))
    # checkify cannot look into a primitive, so it gets a solve of its own.
    if any(map(holds_checks, equation.jaxprs)):
        forward.solve(System(equation), jax.lax.stop_gradient(inputs))
        equation = equation._replace(**{x: _unchecked(getattr(equation, x)) for x in PARTS})
    names = set().union(*map(operation_names, equation.jaxprs))
    has_rules = bool(names & {"custom_jvp_call", "custom_vjp_call"})
    problem = Problem(equation, checkpoints, slopes_to_keep(equation, checkpoints), has_rules)
    operands = _Operands(jax.tree.leaves(inputs))
    return problem.outputs(_bind(_solve_p, problem, None, operands, is_first=False))[:2]
