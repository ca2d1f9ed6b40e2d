"""Running staged functions together, as loops, branches and solvers do.

The functions share an *environment*: every slot that one of them touches, and their constants,
by number. A *program* is a staged function that refers to nothing else, so it can be cached.

These transforms trace their functions on every call, so they are never stale. Programs are
compared by their operations, so an eager call that repeats an earlier one compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jax.extend.linear_util import WrappedFun

from objmod.core.graph import Slot, SlotKey, flatten, write_slots
from objmod.core.static import Identity, argument_key
from objmod.core.traces import EAGER, current_trace, staging_trace
from objmod.core.tree import Leaves
from objmod.lifting.staging import Staged, replay

Environment: TypeAlias = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Any = dataclasses.field(compare=False)
    inputs: tuple[int, ...]
    writes: tuple[int, ...]
    key: Hashable

    def __call__(self, arguments: Sequence[Any], env: Environment) -> tuple[list[Any], Environment]:
        """The result's arrays, and the environment afterwards."""
        outputs = replay(self.jaxpr, *arguments, *[env[number] for number in self.inputs])
        count = len(outputs) - len(self.writes)
        return outputs[:count], env | dict(zip(self.writes, outputs[count:], strict=True))


class Linked:
    """Programs for `stages`, traced from the functions `fns` on `arguments`."""

    def __init__(self, stages: Sequence[Staged], fns: Any, arguments: Any):
        self._is_staging = staging_trace(current_trace()) is not None
        self.env: Environment = {}
        self.slots: dict[int, Slot] = {}
        self._numbers: dict[SlotKey | int, int] = {}
        self.programs = tuple(self._link(staged, fns, arguments) for staged in stages)
        self.written = tuple(sorted({n for program in self.programs for n in program.writes}))

    def _number(self, key: SlotKey | int) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _link(self, staged: Staged, fns: Any, arguments: Any) -> Program:
        inputs = [self._number(slot.key) for slot in staged.reads]
        inputs += [self._number(len(self._numbers)) for _ in staged.constants]
        self.env |= zip(inputs, staged.values + staged.constants, strict=True)
        writes = tuple(self._number(slot.key) for slot in staged.outcome.updated)
        self.slots |= zip(writes, staged.outcome.updated, strict=True)
        key = None if self._is_staging else _program_key(staged, fns, arguments)
        return Program(staged.jaxpr, tuple(inputs), writes, key)

    def commit(self, written: Environment) -> None:
        write_slots([self.slots[number] for number in written], written.values())

    def run(self, policy: Callable[..., Any], options: Hashable, *operands: Any) -> Any:
        """Call `policy(programs, options, env, *operands)`, which must depend on nothing else."""
        if self._is_staging:
            return policy(self.programs, options, self.env, *operands)
        return _compiled(policy, self.programs, options)(self.env, *operands)


@functools.lru_cache(maxsize=128)
def _compiled(policy: Callable[..., Any], programs: Any, options: Hashable) -> Callable[..., Any]:
    return jax.jit(functools.partial(policy, programs, options))


def _program_key(staged: Staged, fns: Any, arguments: Any) -> Hashable:
    closures: list[Any] = []
    key = _jaxpr_key(staged.jaxpr, closures, {})
    if current_trace() is EAGER:  # nothing can ask for a derivative, so its rules do not matter
        closures = [name for name, _ in closures if not name.startswith("custom_")]
    if not closures:
        return key
    # Rules and callbacks cannot be compared, so the same functions on the same statics must do.
    structure = flatten((arguments, staged.touched)).graph.key
    return key, Leaves().add(fns, Identity), structure


def _jaxpr_key(jaxpr: Any, closures: list[Any], known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def use(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    def define(variables: Sequence[Any]) -> Hashable:
        numbers.update({variable: len(numbers) + i for i, variable in enumerate(variables)})
        return tuple(variable.aval for variable in variables)

    def parameter(primitive: str, value: Any) -> Hashable:
        if isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):  # open or closed
            if id(value) not in known:
                constants = tuple(map(Identity, getattr(value, "consts", ())))
                known[id(value)] = _jaxpr_key(inner, closures, known), constants
            return known[id(value)]
        if isinstance(value, tuple | list):
            return tuple(parameter(primitive, item) for item in value)
        if isinstance(value, WrappedFun | FunctionType):
            closures.append((primitive, value))
            return None
        return argument_key(value)

    parts = [define([*jaxpr.constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        options = tuple((n, parameter(eqn.primitive.name, v)) for n, v in eqn.params.items())
        operands = tuple(map(use, eqn.invars))
        parts.append((eqn.primitive, options, eqn.ctx, operands, define(eqn.outvars)))
    return *parts, tuple(map(use, jaxpr.outvars))
