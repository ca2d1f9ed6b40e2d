"""What every derivative shares: a function of modules, seen as a function of a few arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import Param, is_inexact
from objmod.core.graphs.filters import Filter, parameters, warn_of_unused_globs
from objmod.core.graphs.graph import flatten, survey
from objmod.core.trees.messages import as_tuple, describe, no_parameters
from objmod.core.trees.tree import is_array
from objmod.lifting.lift import LiftedCall
from objmod.lifting.stand_ins import stand_in
from objmod.lifting.tangents import Template
from objmod.lifting.values import numbers_to_arrays


class Differentiable(LiftedCall):
    """A call of `fn(*arguments)`, as a function of the arrays at `indices`.

    `run(primals)` gives the output's inexact arrays by index, then the arrays to `commit`.
    """

    output: Template

    def __init__(self, fn: Callable[..., Any], arguments: Iterable[Any], has_aux: bool):
        super().__init__(Differentiable._differentiated)
        self.fn = fn
        self.arguments = numbers_to_arrays(tuple(arguments), (float, complex))
        self.has_aux = has_aux
        self.flat = flatten(self.arguments)
        self.input = Template(self.flat.graph, self.flat.arrays)
        self.indices: list[int] = []

    def choose(self, wrt: Filter) -> list[Any]:
        """Select by filter, with paths taken from each argument. Returns the primals."""
        for argument in self.arguments:
            if isinstance(argument, int) or (is_array(argument) and not is_inexact(argument)):
                raise BadTypeError(
                    f"Cannot differentiate with respect to {describe(argument)}.\n"
                    "Pass a float, or leave this argument out of argnums."
                )
        parts, chosen, candidates = [*map(survey, self.arguments)], set(), []
        among_all = self.flat.indices_of(parts)
        for argument, part, indices in zip(self.arguments, parts, among_all, strict=True):
            inexact = [index for index in part.layout.order if is_inexact(part.arrays[index])]
            matched = set(inexact if is_array(argument) or wrt is ... else parameters(wrt, part))
            chosen |= {indices[index] for index in inexact if index in matched}
            candidates += part.by_path(parameters(Param, part))
        if wrt is not Param and not chosen:
            raise no_parameters("wrt", wrt, candidates)
        modular = [
            x for x, argument in zip(parts, self.arguments, strict=True) if not is_array(argument)
        ]
        if modular:
            warn_of_unused_globs(wrt, *modular)
        self.indices = sorted(chosen)
        return [self.flat.arrays[index] for index in self.indices]

    def _differentiated(self, primals: Sequence[Any], take: Any = None) -> tuple[Any, list[Any]]:
        """If `take(output)` is given, it picks what is differentiated."""
        replaced = dict(zip(self.indices, primals, strict=True))
        result = self.fn(*stand_in(self.scope, self.flat, replaced, "differentiated"))
        source, fix = "has_aux=True, but the function", "Return a pair (output, aux)."
        output, aux = as_tuple(result, 2, source, fix) if self.has_aux else (result, None)
        output = numbers_to_arrays(output, (float, complex))
        return (take or self._inexact_arrays)(output), self.finish((output, aux))

    def _inexact_arrays(self, output: Any) -> dict[int, Any]:
        flat = flatten(output)
        self.output = Template(flat.graph, flat.arrays)
        return {index: array for index, array in enumerate(flat.arrays) if is_inexact(array)}
