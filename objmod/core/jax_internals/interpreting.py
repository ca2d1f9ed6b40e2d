"""Following values through a jaxpr, and running it with some operations replaced.

A *survey* passes a *fact* about each value from operation to operation, without tracing anything,
and puts *marks* on some operations. Its result is a *plan*: those marks, by position. Both the
survey and `evaluate` go inside calls, branches and scans.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.extend.core as jex

from objmod.core.jax_internals.jaxprs import constants_as_inputs, pruned, replay
from objmod.core.jax_internals.reading import axis_of, called_by, name_of, operation_names

Plan: TypeAlias = dict[int, Any]  # a mark, or else an `_Inside`


class _Inside(NamedTuple):
    plans: list[Plan]  # for each jaxpr that the operation holds


class Operation:
    def __init__(self, eqn: Any):
        self._eqn, self.name, self.options = eqn, name_of(eqn), eqn.params
        self.in_types = [atom.aval for atom in eqn.invars]
        self.out_types = [atom.aval for atom in eqn.outvars]
        self.has_effects = any(axis_of(effect) is None for effect in eqn.effects)
        self.bodies = _bodies(eqn)  # the jaxprs that a survey can go into

    @functools.cached_property
    def inner_names(self) -> set[str]:
        """Those of the operations in any jaxpr that it holds."""
        held = [*self.bodies, *jex.jaxprs_in_params(self._eqn.params)]
        return set().union(*[operation_names(_opened(jaxpr)[0]) for jaxpr in held])


class Surveyor(Protocol):
    constant: Any  # the fact about a literal

    def apply(self, operation: Operation, facts: list[Any]) -> tuple[list[Any], Any] | None:
        """The results' facts and a mark or `None`; or just `None`, to go into the bodies."""

    def join(self, facts: Sequence[Any]) -> Any:
        """The fact about a value that may be any of several."""

    def leave(self, operation: Operation, given: list[Any], found: list[Any]) -> list[Any]:
        """The results' facts, given those that were `found` in the bodies."""
        return found


def _bodies(eqn: Any) -> list[Any]:
    if eqn.primitive.name == "cond":  # a branch for another platform may not even compile
        return [] if eqn.params.get("branches_platforms") else [*eqn.params["branches"]]
    if eqn.primitive.name == "scan":
        return [eqn.params["jaxpr"]]
    return [] if (called := called_by(eqn)) is None else [called]


def _scan_split(eqn: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and the sequences."""
    if "ft_in" in eqn.params:
        constants, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        constants, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    end = constants + carry
    return [*inputs[:constants]], [*inputs[constants:end]], [*inputs[end:]]


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr, ()) if not hasattr(jaxpr, "consts") else (jaxpr.jaxpr, jaxpr.consts)


def survey(jaxpr: Any, facts: Sequence[Any], surveyor: Surveyor) -> tuple[list[Any], Plan]:
    """The facts about the outputs, given those about the inputs; and the plan."""
    jaxpr, _ = _opened(jaxpr)
    known, plan = dict(zip(jaxpr.invars, facts, strict=True)), {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        variables = [None if isinstance(atom, jex.Literal) else atom for atom in atoms]
        return [known.get(variable, surveyor.constant) for variable in variables]

    for index, eqn in enumerate(jaxpr.eqns):
        operation, given = Operation(eqn), read(eqn.invars)
        if (applied := surveyor.apply(operation, given)) is None:
            found, plans = _survey_inside(eqn, operation.bodies, given, surveyor)
            applied = surveyor.leave(operation, given, found), _Inside(plans)
        known.update(zip(eqn.outvars, applied[0], strict=True))
        if applied[1] is not None:
            plan[index] = applied[1]
    return read(jaxpr.outvars), plan


def _survey_inside(
    eqn: Any, bodies: list[Any], facts: list[Any], surveyor: Surveyor
) -> tuple[list[Any], list[Plan]]:
    if eqn.primitive.name == "cond":
        found, plans = zip(*[survey(body, facts[1:], surveyor) for body in bodies], strict=True)
        return [surveyor.join([facts[0], *each]) for each in zip(*found, strict=True)], [*plans]
    if eqn.primitive.name != "scan":
        found, plan = survey(bodies[0], facts, surveyor)
        return found, [plan]
    constants, carry, sequences = _scan_split(eqn, facts)
    while True:
        found, plan = survey(bodies[0], [*constants, *carry, *sequences], surveyor)
        joined = [surveyor.join(pair) for pair in zip(carry, found, strict=False)]
        if joined == carry:
            return [*joined, *found[len(carry) :]], [plan]
        carry = joined


def marks_of(plan: Plan) -> list[Any]:
    """In the order in which `evaluate` meets them."""
    parts = [map(marks_of, x.plans) if type(x) is _Inside else [[x]] for x in plan.values()]
    return [mark for lists in parts for marks in lists for mark in marks]


def narrowed(plan: Plan, is_kept: Callable[[Any], Any]) -> Plan:
    """The plan with only some of its marks. It goes inside nothing that has none of them."""
    kept = {}
    for index, entry in plan.items():
        if type(entry) is _Inside:
            plans = [narrowed(inner, is_kept) for inner in entry.plans]
            kept |= {index: _Inside(plans)} if any(plans) else {}
        elif is_kept(entry):
            kept[index] = entry
    return kept


# `visit(mark, run, inputs, hint)` gives an operation's results and a note. `run` is the operation.
Visit: TypeAlias = Callable[[Any, Callable[..., list[Any]], list[Any], Any], tuple[list[Any], Any]]


def evaluate(
    jaxpr: Any, plan: Plan, inputs: Sequence[Any], visit: Visit, hints: Sequence[Any] | None = None
) -> tuple[list[Any], list[Any]]:
    """The outputs with each marked operation left to `visit`, and its notes.

    There is a note and a hint for each mark. Both have a leading axis for each scan around it.
    """
    jaxpr, constants = _opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    remaining, notes = itertools.repeat(None) if hints is None else iter(hints), []

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, jex.Literal) else values[atom] for atom in atoms]

    for index, eqn in enumerate(jaxpr.eqns):

        def run(*given: Any, eqn: Any = eqn) -> list[Any]:
            with eqn.ctx.manager:
                found = eqn.primitive.bind(*given, **eqn.primitive.get_bind_params(eqn.params))
            return [*found] if eqn.primitive.multiple_results else [found]

        if (entry := plan.get(index)) is None:
            results = run(*read(eqn.invars))
        elif type(entry) is _Inside:
            results, more = _evaluate_inside(eqn, entry.plans, read(eqn.invars), visit, remaining)
            notes += more
        else:
            results, note = visit(entry, run, read(eqn.invars), next(remaining))
            notes.append(note)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars), notes


def _evaluate_inside(
    eqn: Any, plans: list[Plan], inputs: list[Any], visit: Visit, remaining: Iterator[Any]
) -> tuple[list[Any], list[Any]]:
    bodies = _bodies(eqn)
    hints = [[next(remaining) for _ in marks_of(plan)] for plan in plans]
    if eqn.primitive.name == "cond":  # every branch, so that every mark has its note
        branches = zip(bodies, plans, hints, strict=True)
        found = [evaluate(body, plan, inputs[1:], visit, own) for body, plan, own in branches]
        cases = zip(*[outputs for outputs, _ in found], strict=True)
        outputs = [jax.lax.select_n(inputs[0], *each) for each in cases]
        return outputs, [note for _, notes in found for note in notes]
    if eqn.primitive.name != "scan":
        return evaluate(bodies[0], plans[0], inputs, visit, hints[0])
    constants, start, sequences = _scan_split(eqn, inputs)

    def step(carry: list[Any], sliced: Any) -> Any:
        given = [*constants, *carry, *sliced[0]]
        outputs, notes = evaluate(bodies[0], plans[0], given, visit, sliced[1])
        return outputs[: len(carry)], (outputs[len(carry) :], notes)

    options = {name: eqn.params[name] for name in ("length", "reverse")}
    carry, (stacked, notes) = jax.lax.scan(step, start, (sequences, hints[0]), **options)
    return [*carry, *stacked], notes


def essential(fn: Callable[..., Any], types: Sequence[Any]) -> Callable[..., Any]:
    """`fn` with only the work that its result needs, and no effect for its own sake.

    Any input that this work does not read may be given as `None`.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)
    jaxpr = constants_as_inputs(traced)
    eqns = [
        x.replace(effects=jex.no_effects) if Operation(x).has_effects else x for x in jaxpr.eqns
    ]
    jaxpr, is_used = pruned(jaxpr.replace(eqns=eqns), len(jaxpr.outvars), 0)
    constants, tree = [*traced.consts], jax.tree.structure(shapes)

    def call(*inputs: Any) -> Any:
        return tree.unflatten(replay(jaxpr, *itertools.compress([*constants, *inputs], is_used)))

    return call
