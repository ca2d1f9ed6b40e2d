"""What every derivative shares: a function of modules, seen as a function of a few arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from objmod.core.errors import BadTypeError
from objmod.core.filters import Filter, nothing_matched, select
from objmod.core.graph import describe, flatten
from objmod.core.kinds import Param, is_inexact
from objmod.core.paths import refuse_escaped, survey
from objmod.core.scope import Scope
from objmod.core.tree import is_array
from objmod.lifting.lift import Outcome, finish, stand_in
from objmod.lifting.tangents import Template
from objmod.lifting.values import numbers_to_arrays


def _chosen_keys(argument: Any, wrt: Filter) -> tuple[list[Any], list[str]]:
    """For each array of an argument, its slot and whether `wrt` takes it; and the candidates."""
    flat, layout = survey(argument)
    inexact = [index for index in layout.order if is_inexact(flat.arrays[index])]
    chosen = set(inexact if is_array(argument) else select(wrt, layout, flat.arrays)) & {*inexact}
    slots = [(slot, index in chosen) for index, slot in enumerate(flat.slots())]
    return slots, [layout.paths[index] for index in inexact]


class Differentiable:
    """A call of `fn(*arguments)`, as a function of the arrays at `indices`."""

    def __init__(self, fn: Callable[..., Any], arguments: Iterable[Any], has_aux: bool):
        self.fn = fn
        self.arguments = numbers_to_arrays(tuple(arguments), (float, complex))
        self.has_aux = has_aux
        self.flat = flatten(self.arguments)
        self.flat.refuse_hidden()
        refuse_escaped(self.flat)
        self.indices: list[int] = []
        self.scope = Scope()
        self.input = Template(self.flat)
        self.output: Template
        self.outcome: Outcome

    def choose(self, wrt: Filter) -> list[Any]:
        """Select by filter, with paths taken from each argument. Returns the primals."""
        loose, keys, candidates = [], set(), []
        for argument in self.arguments:
            if isinstance(argument, int) or (is_array(argument) and not is_inexact(argument)):
                raise BadTypeError(
                    f"Cannot differentiate with respect to {describe(argument)}.\n"
                    "Pass a float, or leave this argument out of argnums."
                )
            slots, paths = _chosen_keys(argument, wrt)
            candidates += paths
            loose += [is_chosen for slot, is_chosen in slots if slot is None]
            keys |= {slot.key for slot, is_chosen in slots if slot and is_chosen}
        slots = enumerate(self.flat.slots())
        self.indices = [i for i, slot in slots if (slot.key in keys if slot else loose[i])]
        if wrt is not Param and not self.indices:
            raise nothing_matched("wrt", wrt, candidates)
        return [self.flat.arrays[index] for index in self.indices]

    def run(self, primals: Sequence[Any], differentiate: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Call inside JAX's transform. Gives `differentiate(output)` and the outcome's arrays."""
        with self.scope:
            replaced = dict(zip(self.indices, primals, strict=True))
            result = self.fn(*stand_in(self.scope, self.flat, replaced, "differentiated"))
            if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise BadTypeError(
                    f"has_aux=True, but the function returned {describe(result)}.\n"
                    "Return a pair (output, aux)."
                )
            output, aux = result if self.has_aux else (result, None)
            output = numbers_to_arrays(output, (float, complex))
            differentiated = differentiate(output)
            finished = finish(self.scope, (output, aux))
        self.outcome = finished.outcome
        return differentiated, finished.arrays

    def run_for_arrays(self, primals: Sequence[Any]) -> tuple[dict[int, Any], Any]:
        """`run`, differentiating each inexact array of the output, by its index."""

        def inexact_arrays(output: Any) -> dict[int, Any]:
            flat = flatten(output)
            flat.refuse_hidden()
            arrays = {i: array for i, array in enumerate(flat.arrays) if is_inexact(array)}
            self.output = Template(flat)
            return arrays

        return self.run(primals, inexact_arrays)
