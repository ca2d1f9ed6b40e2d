"""Staging: tracing a function once, before knowing which modules it will touch.

jit, loops and branches need their inputs up front, but a function may reach a module by any
route. So it is first traced to a jaxpr, and each module's arrays are swapped for *placeholders*
as it is touched. The placeholders then become the jaxpr's inputs, and the transform replays
that jaxpr inside JAX's own transform. The user's Python does not run again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from objmod.core.base.node import Fields, Node, open_fields
from objmod.core.jax_internals.jaxprs import (
    input_and_output_types,
    placeholders,
    placeholders_as_inputs,
)
from objmod.core.jax_internals.traces import any_escaped
from objmod.core.scopes.scope import Scope
from objmod.core.scopes.slots import Slot
from objmod.core.trees.tree import arrays_of, with_arrays
from objmod.lifting.lift import LiftedCall


class StagingScope(Scope):
    is_staging = True

    def __init__(self) -> None:
        super().__init__()
        self.anchor: Any = None  # any tracer of the staging trace
        self.reads: list[Slot] = []
        self.values: list[Any] = []

    def __exit__(self, *details: object) -> None:
        self.anchor = None
        super().__exit__(*details)

    def type_inside(self, array: Any) -> Any:
        return jax.typeof(array)

    def admit(self, module: Node, fields: Fields) -> None:
        held, start = open_fields(module, fields), len(self.values)
        for name, value in held.items():
            arrays = arrays_of(value)
            self.reads += [Slot(module, name, position) for position in range(len(arrays))]
            self.values += arrays
        types = [*map(self.type_inside, self.values[start:])]
        with self.resumed():
            remaining = iter(placeholders(self.anchor, types))
        fields.update({name: with_arrays(value, remaining) for name, value in held.items()})


class StagedCall(LiftedCall):
    """After `stage`, `jaxpr` maps the inputs, then `values`, then `constants`, to the outputs."""

    def __init__(
        self, body: Callable[..., Any], inputs: Any = (), scope: StagingScope | None = None
    ):
        self._staging = scope or StagingScope()
        super().__init__(body, inputs, self._staging)
        self.reads = self._staging.reads  # the slots of the modules that the function touches
        self.values = self._staging.values  # what each of those holds outside

    def stage(self, types: Sequence[Any] | None = None) -> Self:
        """Trace the body on a list of arrays of these JAX types, or of those of `inputs`."""
        in_types = [*map(jax.typeof, self.inputs)] if types is None else types
        checks_keys = jax.debug_key_reuse.value
        output_ids: list[int] = []

        def staged_function(anchor: Any) -> list[Any]:
            self._staging.anchor = anchor
            with jax.debug_key_reuse(checks_keys):
                outputs = self.run(placeholders(anchor, in_types))
            output_ids.extend(map(id, outputs))
            return outputs

        # JAX's check would take a placeholder for a key already used. It checks the replay instead.
        with jax.debug_key_reuse(False):
            traced, self.shapes = jax.make_jaxpr(staged_function, return_shape=True)(np.False_)
        self.constants = [*traced.consts]
        if any_escaped(self.constants):  # raises, with the path, if the tracer was left in a module
            by_id = {id(constant): constant for constant in self.constants}
            self.outcome.effects([*map(by_id.get, output_ids, self.shapes)])
        self.jaxpr = placeholders_as_inputs(traced)
        self.in_types, self.out_types = input_and_output_types(self.jaxpr)
        self.touched = [*self.scope.touched.values()]
        return self

    def update_types(self) -> Iterator[tuple[Slot, Any]]:
        """Each slot that the function updates, with the type of its new array."""
        updated = self.outcome.updated
        return zip(updated, self.out_types[len(self.out_types) - len(updated) :], strict=True)
