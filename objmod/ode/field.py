"""Turning the functions of an equation, which may use modules, into functions of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from objmod.core.base.errors import BadTypeError, StructureError
from objmod.core.base.kinds import is_inexact
from objmod.core.graphs.graph import flatten, flatten_loose
from objmod.core.jax_internals.array_types import retyped, varying_axes
from objmod.core.modules.rng import Rng
from objmod.core.scopes.slots import storable
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array, join
from objmod.lifting.changes import refuse_writes
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall, StagingScope
from objmod.lifting.values import numbers_to_arrays, vary
from objmod.ode.equation import Part
from objmod.ode.step import State

# It takes the arrays of `y`, a scalar, and the field's own arguments, and gives checked arrays.
Body: TypeAlias = Callable[..., list[Any]]

_FIX = (
    'Pass writes="once" to keep one evaluation\'s writes or writes="discard" to drop them, make it '
    "part of the solved state y, or write to it outside the solve."
)
_TITLES = {
    "field": "the vector field",
    "dose": "the at_break function",
    "condition": "the event's condition",
    "reset": "the event's reset",
}


class _VaryingScope(StagingScope):
    """Gives each device its own weights, so that their gradients are summed once, not each step."""

    def __init__(self, axes: frozenset[Any]):
        super().__init__()
        self.axes = axes

    def type_inside(self, array: Any) -> Any:
        aval = jax.typeof(array)
        return _varying(aval, self.axes) if is_inexact(array) else aval


def _varying(aval: Any, axes: frozenset[Any]) -> Any:
    return retyped(aval, aval.dtype, aval.weak_type, varying_axes(aval) | axes) if axes else aval


class Stager:
    """Stages the parts of one equation, for the public function called `name`.

    Under `shard_map`, `y` and `t` differ between devices wherever anything that they depend on
    does. Those mesh axes are `axes`.
    """

    def __init__(self, name: str, y0: Any, args: Any, writes: str):
        self.name, self.writes = name, writes
        self.state = flatten(numbers_to_arrays(y0))
        self.y0 = [
            storable(y if is_inexact(y) else jnp.asarray(y, float)) for y in self.state.arrays
        ]
        self.args = flatten_loose(args)
        self.axes: frozenset[Any] = frozenset()

    def stage(self, bodies: dict[Part, Body], time: Any, others: Sequence[Any]) -> list[StagedCall]:
        """Stage each part for a `t` like `time`. The steps also depend on `others`."""
        causes = [*map(jax.typeof, [*self.y0, time, *others, *self.args.arrays])]
        while True:
            self.axes = frozenset().union(*map(varying_axes, causes))
            stages = [self._stage(part, body, time) for part, body in bodies.items()]
            causes += [aval for staged in stages for aval in staged.in_types + staged.out_types]
            if all(varying_axes(aval) <= self.axes for aval in causes):
                return stages

    def _stage(self, part: Part, body: Body, time: Any) -> StagedCall:
        title, size = f"{_TITLES[part]} of {self.name}", len(self.y0)

        def run(call: LiftedCall, arrays: list[Any]) -> list[Any]:
            args = self.args.rebuild(arrays[size + 1 :]) if part == "field" else ()
            results = body(arrays[:size], arrays[size], *args)
            if self.writes == "raise":
                when = f"in {title}, which a solver calls any number of times"
                refuse_writes(call.scope, when, _FIX, lambda module: isinstance(module, Rng))
            return call.finish(results)

        # What is written must stay common to the devices, and so must what it is made from.
        is_kept = self.writes == "once" and part == "field"
        scope = _VaryingScope(frozenset() if is_kept else self.axes)
        *types, scalar = map(jax.typeof, [*self.y0, time])
        is_index = part == "dose"
        types.append(
            retyped(scalar, np.dtype("i4"), False, varying_axes(scalar)) if is_index else scalar
        )
        given = map(scope.type_inside, self.args.arrays if part == "field" else ())
        staged = StagedCall(run, scope=scope)
        staged.stage([*[_varying(aval, self.axes) for aval in types], *given])
        if any(isinstance(constant, jax.Ref) for constant in staged.constants):
            raise BadTypeError(
                f"{_capital(title)} uses a jax.Ref from outside it.\n"
                "Read the Ref before the solve, or hold the array in a module."
            )
        return staged

    def giving_state(self, part: Part, fn: Callable[..., Any], title: str = "") -> Body:
        """The body for a function whose result is like `y`."""

        def body(y: State, *others: Any) -> State:
            result = fn(self.state.rebuild(y), *others)
            return self._like_state(title or _TITLES[part], result, y, has_noises=False)

        return body

    def giving_diffusion(self, fn: Callable[..., Any]) -> Body:
        def body(y: State, *others: Any) -> State:
            result = fn(self.state.rebuild(y), *others)
            found = self._like_state("the diffusion", result, y, has_noises=True)
            counts = {g.shape[-1] for g, x in zip(found, y, strict=True) if g.ndim > x.ndim}
            if len(counts) > 1:
                raise StructureError(
                    f"The diffusion of {self.name} has last axes of sizes {sorted(counts)} for its "
                    "one vector of noises.\nGive them one size."
                )
            return found

        return body

    def giving_scalar(self, fn: Callable[..., Any]) -> Body:
        def body(y: State, t: Any) -> list[Any]:
            result = numbers_to_arrays(fn(self.state.rebuild(y), t))
            if (
                not is_array(result)
                or result.ndim
                or not jnp.issubdtype(result.dtype, jnp.floating)
            ):
                raise StructureError(
                    f"The event's condition of {self.name} returned {describe(result)}.\n"
                    "Return one real scalar that crosses zero, such as y[0] - limit."
                )
            return [vary(jnp.asarray(result), self.axes)]

        return body

    def _like_state(self, title: str, result: Any, arrays: State, has_noises: bool) -> State:
        y = dict(zip(self.state.layout.paths, arrays, strict=True))
        flat = flatten(numbers_to_arrays(result))
        given = dict(zip(flat.layout.paths, flat.arrays, strict=True))
        fix = "Return the structure and shapes of y0"
        fix += ", or with one more last axis for a vector of noises." if has_noises else "."
        for path in y | given:
            was, now = (describe(side[path]) if path in side else "nothing" for side in (y, given))
            found = f"{_capital(title)} of {self.name} returned {now} for {join('y', path)}, which"
            shape = given[path].shape if path in given else (None, None)
            if path not in y or y[path].shape not in (shape, shape[:-1] if has_noises else shape):
                raise StructureError(f"{found} is {was}.\n{fix}")
            if jnp.iscomplexobj(given[path]) and not jnp.iscomplexobj(y[path]):
                raise BadTypeError(
                    f"{found} is {was} and would lose the imaginary part.\n"
                    "Make y0 complex, or return the real part."
                )
        return [_like(jnp.asarray(given[path]), y[path]) for path in y]


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _like(result: Any, y: Any) -> Any:
    aval = jax.typeof(y)
    result = vary(jax.lax.convert_element_type(result, aval.dtype), varying_axes(aval))
    is_placed = tuple(jax.typeof(result).sharding.spec)[: y.ndim] == tuple(aval.sharding.spec)
    return result if is_placed else jax.sharding.reshard(result, aval.sharding)
