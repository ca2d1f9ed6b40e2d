"""Running staged functions together, as loops, branches and solvers do.

The functions share an *environment*: every slot that one of them touches, and their constants,
by number. A *program* is a staged function that refers to nothing else, so it can be cached.

These transforms trace their functions on every call, so they are never stale. Programs are
compared by their operations, so an eager call that repeats an earlier one compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax

from objmod.core.graph import flatten_unchecked
from objmod.core.jax_internals import EAGER, current_trace, jaxpr_fingerprint, replay, staging_trace
from objmod.core.slots import Slot, SlotId, write_slots
from objmod.core.static import IDENTITY
from objmod.core.tree import Leaves
from objmod.lifting.staging import StagedCall

Environment: TypeAlias = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Any = dataclasses.field(compare=False)
    inputs: tuple[int, ...]
    writes: tuple[int, ...]
    fingerprint: Hashable

    def __call__(self, arguments: Sequence[Any], env: Environment) -> tuple[list[Any], Environment]:
        """The result's arrays, and the environment afterwards."""
        outputs = replay(self.jaxpr, *arguments, *[env[number] for number in self.inputs])
        count = len(outputs) - len(self.writes)
        return outputs[:count], env | dict(zip(self.writes, outputs[count:], strict=True))


class Linked:
    """Programs for `stages`, traced from the functions `fns` on `arguments`."""

    def __init__(self, stages: Sequence[StagedCall], fns: Any, arguments: Any):
        self._is_staging = staging_trace(current_trace()) is not None
        self.env: Environment = {}
        self.slots: dict[int, Slot] = {}
        self._numbers: dict[SlotId | int, int] = {}
        self.programs = tuple(self._link(staged, fns, arguments) for staged in stages)
        self.written = tuple(sorted({n for program in self.programs for n in program.writes}))

    def _number(self, source: SlotId | int) -> int:
        return self._numbers.setdefault(source, len(self._numbers))

    def _link(self, staged: StagedCall, fns: Any, arguments: Any) -> Program:
        inputs = [self._number(slot.id) for slot in staged.reads]
        inputs += [self._number(len(self._numbers)) for _ in staged.constants]
        self.env |= zip(inputs, staged.values + staged.constants, strict=True)
        writes = tuple(self._number(slot.id) for slot in staged.outcome.updated)
        self.slots |= zip(writes, staged.outcome.updated, strict=True)
        same = None if self._is_staging else _fingerprint(staged, fns, arguments)
        return Program(staged.jaxpr, tuple(inputs), writes, same)

    def commit(self, written: Environment) -> None:
        write_slots((self.slots[number], array) for number, array in written.items())

    def run(self, policy: Callable[..., Any], options: Hashable, *operands: Any) -> Any:
        """Call `policy(programs, options, env, *operands)`, which must depend on nothing else."""
        if self._is_staging:
            return policy(self.programs, options, self.env, *operands)
        return _compiled(policy, self.programs, options)(self.env, *operands)


@functools.lru_cache(maxsize=128)
def _compiled(policy: Callable[..., Any], programs: Any, options: Hashable) -> Callable[..., Any]:
    return jax.jit(functools.partial(policy, programs, options))


def _fingerprint(staged: StagedCall, fns: Any, arguments: Any) -> Hashable:
    operations, with_functions = jaxpr_fingerprint(staged.jaxpr)
    if current_trace() is EAGER:  # nothing can ask for a derivative, so its rules do not matter
        with_functions = [name for name in with_functions if not name.startswith("custom_")]
    if not with_functions:
        return operations
    # Rules and callbacks cannot be compared. Take them for equal only if the very same functions
    # were traced, on arguments and modules with equal static values.
    structure = flatten_unchecked((arguments, staged.touched)).graph.structure
    return operations, Leaves().add(fns, IDENTITY), structure
