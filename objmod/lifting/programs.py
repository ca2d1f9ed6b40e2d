"""Running staged functions together, as loops, branches and solvers do.

The functions share an *environment*: every slot that one of them touches, and their constants,
by number. A *program* is a staged function that refers to nothing else, so it can be cached.

These transforms trace their functions on every call, so they are never stale. Programs are
compared by their operations, so an eager call that repeats an earlier one compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from objmod.core.base.node import Node
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callbacks import callback_key, reachable_from_callbacks
from objmod.core.closures.fingerprints import Identity, fingerprint_of_reads
from objmod.core.closures.walk import Walk
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.jax_internals.callbacks import Kept, kept_by
from objmod.core.jax_internals.comparing import jaxpr_fingerprint
from objmod.core.jax_internals.jaxprs import replay
from objmod.core.jax_internals.traces import EAGER, current_trace, staging_trace
from objmod.core.scopes.slots import Slot, SlotId, write_slots
from objmod.lifting.records import refuse_uncounted
from objmod.lifting.staging import StagedCall

Environment: TypeAlias = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Any = dataclasses.field(compare=False)
    inputs: tuple[int, ...]
    writes: tuple[int, ...]
    fingerprint: Hashable

    def outcome_arrays(self, arguments: Sequence[Any], env: Environment) -> list[Any]:
        """The result's arrays, and then those that it writes."""
        return replay(self.jaxpr, *arguments, *[env[number] for number in self.inputs])

    def __call__(self, arguments: Sequence[Any], env: Environment) -> tuple[list[Any], Environment]:
        """The result's arrays, and the environment afterwards."""
        outputs = self.outcome_arrays(arguments, env)
        count = len(outputs) - len(self.writes)
        return outputs[:count], env | dict(zip(self.writes, outputs[count:], strict=True))


class Linked:
    """Programs for `stages`. A transform `keeps_records` if it commits all of their outputs."""

    def __init__(self, stages: Sequence[StagedCall], *, keeps_records: bool = False):
        for staged in () if keeps_records else stages:
            refuse_uncounted(staged.outcome.records)
        self._is_staging = staging_trace(current_trace()) is not None
        self.env: Environment = {}
        self.slots: dict[int, Slot] = {}
        self._numbers: dict[SlotId | int, int] = {}
        self.programs = tuple(map(self._link, stages))
        self.written = tuple(sorted({n for program in self.programs for n in program.writes}))

    def _number(self, source: SlotId | int) -> int:
        return self._numbers.setdefault(source, len(self._numbers))

    def _link(self, staged: StagedCall) -> Program:
        inputs = [self._number(slot.id) for slot in staged.reads]
        inputs += [self._number(len(self._numbers)) for _ in staged.constants]
        self.env |= zip(inputs, staged.values + staged.constants, strict=True)
        writes = tuple(self._number(slot.id) for slot in staged.outcome.updated)
        self.slots |= zip(writes, staged.outcome.updated, strict=True)
        same = None if self._is_staging else _fingerprint(staged.jaxpr)
        return Program(staged.jaxpr, tuple(inputs), writes, same)

    def commit(self, written: Environment) -> None:
        write_slots((self.slots[number], array) for number, array in written.items())

    def run(self, policy: Callable[..., Any], options: Hashable, *operands: Any) -> Any:
        """Call `policy(programs, options, env, *operands)`, which must depend on nothing else."""
        if self._is_staging:
            return policy(self.programs, options, self.env, *operands)
        return _compiled(policy, self.programs, options)(self.env, *operands)


def run_afresh(fn: Any, args: Any, kwargs: Any) -> Any:
    """Like a jitted call, but traced each time. Equal operations are still compiled only once."""
    staged = StagedCall.of(fn, args, kwargs).stage()
    return staged.commit(Linked([staged], keeps_records=True).run(once, None, staged.inputs))


def once(programs: Sequence[Program], _: None, env: Environment, arrays: Any) -> list[Any]:
    """The policy that runs one program, and gives all the arrays of its outcome."""
    return [*map(jnp.asarray, programs[0].outcome_arrays(arrays, env))]


@functools.lru_cache(maxsize=128)
def _compiled(policy: Callable[..., Any], programs: Any, options: Hashable) -> Callable[..., Any]:
    return jax.jit(functools.partial(policy, programs, options))


def _fingerprint(jaxpr: Any) -> Hashable:
    kept = kept_by(jaxpr)
    if current_trace() is EAGER:  # nothing can ask for a derivative, so its rules do not matter
        kept.rules.clear()
    return jaxpr_fingerprint(jaxpr)[0], kept_fingerprint(kept)


def kept_fingerprint(kept: Kept, live_cells: Container[int] = ()) -> Hashable:
    """Equal for callbacks and rules that do the same, and share whatever can change."""
    functions = [callback_key(x, live_cells) for x in kept.callbacks + kept.rules]
    held = reachable_from_callbacks(kept.rules).values()
    modules = [x for x in held if isinstance(x, Node)]
    rules = [x for x in held if not is_trusted(x) and not isinstance(x, Node)]
    if not rules and not modules:
        return tuple(functions)
    # JAX will trace a rule once, and keep what it read then: of modules, and of anything else.
    walk = Walk.of(rules, with_installed=True)
    read = flatten_unchecked([*walk.modules.values(), *modules])
    reads = fingerprint_of_reads(walk), read.graph.structure, *map(Identity, read.arrays)
    return *functions, *reads
