"""Finding the operations at which a field stops being smooth, by reading its jaxpr.

A *switch* is an operation that compares, rounds or looks up a value that changes continuously. One
that depends on the time and not on `y` makes *breaks*, at which steps end. One that depends on `y`
makes *crossings*. A *kink* is a switch whose result does not jump, such as `abs`.

A *turn* is where a value stops rising or falling, as `(t - 8) ** 2` does at 8. It is a break too if
a switch reads that value, so that no window such as `(t - 8) ** 2 < 1` lies within one step.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from objmod.core.jax_internals.interpreting import Operation, Plan, survey

COMPARISONS = {"lt", "le", "gt", "ge", "lt_to", "le_to"}
KINKS = {"max", "min", "abs", "clamp"}
ROUNDINGS = {"floor", "ceil", "round", "truncate"}
_JUMPS = COMPARISONS | ROUNDINGS | {"sign", "rem", "searchsorted", "argmax", "argmin"}
_TURNS = {"square", "integer_pow", "sin", "cos", "mul"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_CENTRES = {"square", "integer_pow", "abs"}
MOVES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "pvary", "copy"}
MOVES |= {"concatenate", "stack", "transpose", "slice", "reshard", "tile"}
# Up to this many values are taken one by one. More may be the units of a network's layer.
FEW = 8


class Varies(enum.IntEnum):
    NEVER = 0
    IN_STEPS = 1  # only at breaks that have been found already
    WITH_TIME = 2
    WITH_STATE = 3
    UNKNOWN = 4  # it comes from a side effect, which no search may repeat


@dataclasses.dataclass(eq=False)
class Switch:
    """What comes later in the jaxpr decides some of these, so they are filled in as it is read."""

    name: str
    size: int
    sources: frozenset[int]  # the positions in `args` that its place in time depends on
    reads_state: bool
    reads_switch: bool  # if so, it may flip only because an earlier switch did
    is_of_layer: bool
    is_whole: bool  # whether its values are of a known number, and all on each device
    axis: int = 0  # along which `argmax` or `argmin` looks
    is_turn: bool = False
    readers: list["Switch"] = dataclasses.field(default_factory=list)  # of a turn's or kink's value
    is_activation: bool = False  # a comparison that only chooses as in `where(x > 0, x, ...)`
    is_differentiable: bool = False  # whether it acts other than through a user's own rule

    @property
    def is_kink(self) -> bool:
        return self.name in KINKS

    @property
    def makes_breaks(self) -> bool:
        """A layer's activations do not: they are many, and are left to the control of errors."""
        if self.reads_state:
            return False
        if not (self.is_turn or (self.is_of_layer and (self.is_kink or self.is_activation))):
            return True
        return any(reader.makes_breaks for reader in self.readers)

    @property
    def makes_crossings(self) -> bool:
        is_jump = self.is_differentiable and not self.is_kink
        is_scalar_or_not_activation = self.size == 1 or not self.is_activation
        is_followed = self.is_whole and not self.is_of_layer and is_scalar_or_not_activation
        return self.reads_state and is_jump and is_followed


@dataclasses.dataclass(frozen=True)
class _Fact:
    varies: Varies = Varies.NEVER
    sources: frozenset[int] = frozenset()
    is_offset: bool = False  # made from the time less many times, so each value is an edge
    is_feature: bool = False  # made from the time or the state by many weights
    is_computed: bool = False  # made from the time, and not just the time itself
    switches: frozenset[Switch] = dataclasses.field(default=frozenset(), compare=False)
    turns: frozenset[Switch] = dataclasses.field(default=frozenset(), compare=False)
    # Of a comparison's result: its switch, and the facts about what it compared.
    compared: tuple[Switch, Sequence["_Fact"]] | None = dataclasses.field(
        default=None, compare=False
    )


def _is_real(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def _is_discrete(aval: Any) -> bool:
    kinds = (jnp.integer, jnp.bool_) if hasattr(aval, "dtype") else ()
    return any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _size(aval: Any) -> Any:
    size = getattr(aval, "size", 1)
    return size if isinstance(size, int) else math.inf  # a symbolic one may be large


def _name(operation: Operation) -> str:
    """Its name, where a few operations that are known by their options have one of their own."""
    name, results = operation.name, operation.out_types
    if name == "jit" and operation.options["name"] == "searchsorted":
        return "searchsorted"
    if name == "convert_element_type" and _is_discrete(results[0]):
        return "equals_zero" if results[0].dtype == bool else "truncate"
    return name


class _Finder:
    constant = _Fact()

    def __init__(self) -> None:
        self.computes_with_time = False

    def note_uses(self, facts: Sequence[_Fact]) -> None:
        """Those are about values that meet the state, or that are slopes."""
        self.computes_with_time |= any(
            x.is_computed and x.varies == Varies.WITH_TIME for x in facts
        )

    def join(self, facts: Sequence[_Fact]) -> _Fact:
        for fact in facts:
            if fact.compared:
                fact.compared[0].is_activation = False
        varies = max((fact.varies for fact in facts), default=Varies.NEVER)
        switches = frozenset().union(*[fact.switches for fact in facts])
        if varies >= Varies.WITH_STATE:
            self.note_uses(facts)
            is_feature = any(x.is_feature and x.varies >= Varies.WITH_STATE for x in facts)
            return _Fact(varies, is_feature=is_feature, switches=switches)
        return _Fact(
            varies,
            frozenset().union(*[fact.sources for fact in facts]),
            any(fact.is_offset for fact in facts),
            any(fact.is_feature for fact in facts),
            any(fact.is_computed for fact in facts),
            switches,
            frozenset().union(*[fact.turns for fact in facts]),
        )

    def leave(self, operation: Operation, given: list[_Fact], found: list[_Fact]) -> list[_Fact]:
        if not operation.name.startswith("custom_"):
            return found
        outer = frozenset().union(*[fact.switches for fact in given])
        kept = [frozenset(x for x in fact.switches if x.is_kink or x in outer) for fact in found]
        return [dataclasses.replace(x, switches=own) for x, own in zip(found, kept, strict=True)]

    def apply(self, operation: Operation, facts: list[_Fact]) -> tuple[list[_Fact], Any] | None:
        name, count = _name(operation), len(operation.out_types)
        if operation.bodies and name != "searchsorted":
            return None
        if operation.has_effects:
            return [_Fact(Varies.UNKNOWN)] * count, None
        if name in MOVES and len(facts) == 1:
            return facts * count, None
        fact = self._passed_on(name, operation, facts)
        if fact.varies == Varies.WITH_TIME and name not in MOVES:
            fact = dataclasses.replace(fact, is_computed=True)
        pairs = zip(facts, operation.in_types, strict=True)
        moving = [x for x, aval in pairs if x.varies >= Varies.WITH_TIME and _is_real(aval)]
        if not moving or fact.varies == Varies.UNKNOWN:
            return [fact] * count, None
        is_turn = name in _TURNS and fact.varies == Varies.WITH_TIME
        if is_turn and (name != "mul" or len(moving) == 2):
            turn = self._switch(name, operation, fact)
            turn.is_turn = True
            return [dataclasses.replace(fact, turns=fact.turns | {turn})], turn
        is_lookup = name in ("pure_callback", "sort", "top_k")  # if they give an integer
        is_lookup &= fact.varies == Varies.WITH_TIME and any(map(_is_discrete, operation.out_types))
        if name not in _JUMPS | KINKS and not is_lookup:
            return [fact] * count, None
        return self._switched(name, operation, facts, fact)

    def _passed_on(self, name: str, operation: Operation, facts: list[_Fact]) -> _Fact:
        if name == "select_n" and facts[0].compared:
            _, operands = facts[0].compared
            cases = [x for x in facts[1:] if x.varies >= Varies.WITH_TIME]
            if any(case is operand for case in cases for operand in operands):
                facts = [dataclasses.replace(facts[0], compared=None), *facts[1:]]
        fact = self.join(facts)
        if name == "stop_gradient":
            return dataclasses.replace(fact, sources=frozenset(), switches=frozenset())
        if fact.varies == Varies.WITH_STATE and name in _PRODUCTS:
            return dataclasses.replace(fact, is_feature=True)
        if fact.varies != Varies.WITH_TIME:
            return fact
        if name in ("eq", "ne", "is_finite", "equals_zero"):  # true or false at single points
            return dataclasses.replace(fact, varies=Varies.IN_STEPS)
        is_long_sum = name == "reduce_sum" and _size(operation.in_types[0]) > FEW
        if is_long_sum or name in _PRODUCTS:
            is_feature = fact.is_feature or not is_long_sum
            return dataclasses.replace(fact, is_feature=is_feature, turns=frozenset())
        pairs = zip(facts, operation.in_types, strict=True)
        meets_many = any(x.varies < Varies.WITH_TIME and _size(aval) > FEW for x, aval in pairs)
        if meets_many and not (fact.is_offset or fact.is_feature):
            is_scaled = name in ("mul", "div")
            return dataclasses.replace(fact, is_offset=not is_scaled, is_feature=is_scaled)
        return fact

    def _switch(self, name: str, operation: Operation, fact: _Fact) -> Switch:
        result = operation.out_types[0]
        is_sharded = any(getattr(getattr(result, "sharding", None), "spec", ()))
        return Switch(
            name,
            _size(result),
            fact.sources,
            reads_state=fact.varies == Varies.WITH_STATE,
            reads_switch=any(not switch.is_kink for switch in fact.switches),
            is_of_layer=fact.is_feature and _size(result) > FEW,
            is_whole=_size(result) < math.inf and not is_sharded,
            axis=operation.options["axes"][0] if name in ("argmax", "argmin") else 0,
            is_activation=name in COMPARISONS,
        )

    def _switched(
        self, name: str, operation: Operation, facts: list[_Fact], fact: _Fact
    ) -> tuple[list[_Fact], Switch]:
        switch = self._switch(name, operation, fact)
        # Many bumps, such as `relu(1 - abs(x))`, are no layer's units: a step could miss one.
        switch.is_of_layer &= not any(turn.name in _CENTRES for turn in fact.turns)
        for turn in fact.turns:
            turn.readers.append(switch)
        fact = dataclasses.replace(fact, switches=fact.switches | {switch})
        if switch.is_kink:
            turns = fact.turns | {switch} if switch.is_of_layer else fact.turns
            return [dataclasses.replace(fact, turns=turns)], switch
        compared = (switch, facts) if name in COMPARISONS else None
        fact = dataclasses.replace(fact, compared=compared)
        if name == "rem" or switch.reads_state:
            return [fact] * len(operation.out_types), switch
        stepwise = dataclasses.replace(fact, varies=Varies.IN_STEPS, turns=frozenset())
        results = [_is_discrete(x) or name in _JUMPS for x in operation.out_types]
        return [stepwise if is_stepwise else fact for is_stepwise in results], switch


class Switches(NamedTuple):
    plan: Plan  # whose marks are all the field's switches and turns
    computes_with_time: bool  # whether it has an input that is a continuous function of the time


def find_switches(field: Any, size: int) -> Switches:
    """Those of a jaxpr that takes `size` arrays of `y`, the time, and then `args`."""
    args = [_Fact(sources=frozenset([i])) for i in range(len(field.invars) - size - 1)]
    state = [_Fact(Varies.WITH_STATE) for _ in range(size)]
    finder = _Finder()
    slopes, plan = survey(field, [*state, _Fact(Varies.WITH_TIME), *args], finder)
    finder.note_uses(slopes)
    for switch in finder.join(slopes).switches:
        switch.is_differentiable = True
    return Switches(plan, finder.computes_with_time)
