"""Staging: tracing a function once, before knowing which modules it will touch.

jit, loops and branches need their inputs up front, but a function may reach a module by any
route. So it is first traced to a jaxpr, and each module's arrays are swapped for *placeholders*
as it is touched. The placeholders then become the jaxpr's inputs, and the transform replays
that jaxpr inside JAX's own transform. The user's Python does not run again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend.core import Primitive

from objmod.core.graph import Slot, flatten, unflatten
from objmod.core.node import Fields, Node
from objmod.core.scope import Scope
from objmod.core.traces import any_escaped
from objmod.core.tree import is_array, leaves_of, with_arrays
from objmod.lifting.lift import Finished, Outcome, finish

_placeholder = Primitive("objmod_placeholder")
_placeholder.multiple_results = True
_placeholder.def_abstract_eval(lambda anchor, *, types: types)


class StagingScope(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.anchor: Any = None  # a tracer as operand keeps placeholders from being folded
        self.reads: list[Slot] = []
        self.values: list[Any] = []

    def __exit__(self, *details: object) -> None:
        self.anchor = None
        super().__exit__(*details)

    def placeholders(self, types: Sequence[Any]) -> list[Any]:
        with self.resumed():
            return _placeholder.bind(self.anchor, types=tuple(types)) if types else []

    def type_inside(self, array: Any) -> Any:
        return jax.typeof(array)

    def admit(self, module: Node, fields: Fields) -> None:
        names = [name for name in fields if name not in module._objmod_opaque]
        start = len(self.values)
        for name in names:
            arrays = [*filter(is_array, leaves_of(fields[name]))]
            self.reads += [Slot(module, name, position) for position in range(len(arrays))]
            self.values += arrays
        stream = iter(self.placeholders([*map(self.type_inside, self.values[start:])]))
        fields.update({name: with_arrays(fields[name], stream) for name in names})


class Staged(NamedTuple):
    """`jaxpr` maps the arguments, then `values`, then `constants`, to the outcome's arrays."""

    jaxpr: Any
    reads: list[Slot]
    values: list[Any]  # what each of `reads` holds outside
    constants: list[Any]
    outcome: Outcome
    touched: list[Node]
    shapes: list[jax.ShapeDtypeStruct]

    @property
    def out_types(self) -> list[Any]:
        return [variable.aval for variable in self.jaxpr.outvars]


def stage(
    body: Callable[[Scope, list[Any]], Finished],
    types: Sequence[Any],
    scope: StagingScope | None = None,
) -> Staged:
    """Trace `body(scope, arguments)` on arguments of the given JAX types."""
    scope = scope or StagingScope()
    outcomes: list[Outcome] = []
    output_ids: list[int] = []
    checks_keys = jax.debug_key_reuse.value

    def staged_function(anchor: Any) -> list[Any]:
        with jax.debug_key_reuse(checks_keys), scope:
            scope.anchor = anchor
            finished = body(scope, scope.placeholders(types))
        outcomes.append(finished.outcome)
        output_ids.extend(map(id, finished.arrays))
        return finished.arrays

    with jax.debug_key_reuse(False):  # placeholders would pass for used keys; the replay is checked
        closed, shapes = jax.make_jaxpr(staged_function, return_shape=True)(np.False_)
    if any_escaped(closed.consts):  # if it was left in a module, say where
        constants = {id(constant): constant for constant in closed.consts}
        outcomes[0].effects([*map(constants.get, output_ids, shapes)])
    traced = closed.jaxpr
    inputs = [v for eqn in traced.eqns if eqn.primitive is _placeholder for v in eqn.outvars]
    jaxpr = traced.replace(
        constvars=[],
        invars=[*inputs, *traced.constvars],
        eqns=[eqn for eqn in traced.eqns if eqn.primitive is not _placeholder],
    )
    touched = list(scope.touched.values())
    return Staged(jaxpr, scope.reads, scope.values, [*closed.consts], outcomes[0], touched, shapes)


def replay(jaxpr: Any, *inputs: Any) -> list[Any]:
    # As in JAX's own replays: operations such as `jnp.var` make NaNs that they then discard.
    with jax.debug_nans(False):
        return list(jax.core.eval_jaxpr(jaxpr, [], *inputs))


def replay_whole(jaxpr: Any, *inputs: Any) -> list[Any]:
    """`replay` as one call, since binding each operation again adds a quarter to a first call."""

    def staged(x: Any) -> tuple[Any, Any]:
        return ~x, ~x

    # JAX fills in the call's many options. Those with an item for each input or output are widened.
    (call,) = jax.make_jaxpr(jax.jit(staged))(np.False_).eqns
    counts = {1: len(inputs), 2: len(jaxpr.outvars)}
    options = {
        name: option[:1] * counts[len(option)] if type(option) is tuple and option else option
        for name, option in call.params.items()
    }
    body = call.params["jaxpr"].replace(jaxpr=jaxpr, consts=[])
    return call.primitive.bind(*inputs, **options | {"jaxpr": body})


def stage_call(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    conclude: Callable[[Scope, Any], Finished] = finish,
) -> tuple[Staged, list[Any]]:
    """Stage `fn(*args, **kwargs)`. Also gives the arguments' arrays that are outside modules."""
    flat = flatten((args, kwargs), keep=lambda _: True)

    def body(scope: Scope, arrays: list[Any]) -> Finished:
        args, kwargs = unflatten(flat.graph, arrays, flat.kept)
        return conclude(scope, fn(*args, **kwargs))

    return stage(body, [*map(jax.typeof, flat.arrays)]), flat.arrays
