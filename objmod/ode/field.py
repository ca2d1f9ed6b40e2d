"""Turning a vector field that uses modules into a function of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError, StructureError
from objmod.core.base.kinds import is_inexact
from objmod.core.graphs.graph import flatten, flatten_loose
from objmod.core.jax_internals.array_types import retyped, varying_axes
from objmod.core.modules.rng import Rng
from objmod.core.scopes.slots import storable
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import join
from objmod.lifting.changes import refuse_writes
from objmod.lifting.lift import LiftedCall
from objmod.lifting.staging import StagedCall, StagingScope
from objmod.lifting.values import numbers_to_arrays, vary
from objmod.ode.step import State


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


class Field:
    """`fn(y, t, *args)`, staged. Its jaxpr takes the arrays of `y`, `t`, then those of `args`.

    Under `shard_map`, `y` and `t` differ between devices wherever anything that they depend on
    does. Those mesh axes are `axes`.
    """

    def __init__(self, fn: Callable[..., Any], y0: Any, args: Any, writes: str):
        self.fn, self.writes = fn, writes
        self.state = flatten(numbers_to_arrays(y0))
        self.y0 = [
            storable(y if is_inexact(y) else jnp.asarray(y, float)) for y in self.state.arrays
        ]
        self.args = flatten_loose(args)
        self.axes: frozenset[Any] = frozenset()

    def stage(self, time: Any, others: Sequence[Any]) -> StagedCall:
        """Stage the field for a `t` like `time`. The steps also depend on `others`."""
        types = [*map(jax.typeof, [*self.y0, time])]
        causes = [*types, *map(jax.typeof, [*others, *self.args.arrays])]
        while True:
            self.axes = frozenset().union(*map(varying_axes, causes))
            # What is written must stay common to the devices, and so must what it is made from.
            scope = _VaryingScope(frozenset() if self.writes == "once" else self.axes)
            given = [*map(scope.type_inside, self.args.arrays)]
            staged = StagedCall(self._call, scope=scope)
            staged.stage([*[_varying(aval, self.axes) for aval in types], *given])
            _refuse_refs(staged.constants)
            causes += staged.in_types + staged.out_types
            if all(varying_axes(aval) <= self.axes for aval in causes):
                return staged

    def _call(self, call: LiftedCall, arrays: list[Any]) -> list[Any]:
        y, (t, *others) = arrays[: len(self.y0)], arrays[len(self.y0) :]
        result = self.fn(self.state.rebuild(y), t, *self.args.rebuild(others))
        if self.writes == "raise":
            when = "in the vector field of filter_odeint, which a solver calls any number of times"
            fix = (
                'Pass writes="once" to keep one evaluation\'s writes or writes="discard" to drop '
                "them, make it part of the solved state y, or write to it outside the solve."
            )
            refuse_writes(call.scope, when, fix, lambda module: isinstance(module, Rng))
        return call.finish(self._slopes(result, y))

    def _slopes(self, result: Any, arrays: State) -> State:
        y = dict(zip(self.state.layout.paths, arrays, strict=True))
        flat = flatten(numbers_to_arrays(result))
        slopes = dict(zip(flat.layout.paths, flat.arrays, strict=True))
        for path in y | slopes:
            was, now = (describe(side[path]) if path in side else "nothing" for side in (y, slopes))
            found = f"The vector field of filter_odeint returned {now} for {join('y', path)}, which"
            if path not in y or path not in slopes or y[path].shape != slopes[path].shape:
                raise StructureError(f"{found} is {was}.\nReturn the structure and shapes of y0.")
            if jnp.iscomplexobj(slopes[path]) and not jnp.iscomplexobj(y[path]):
                raise BadTypeError(
                    f"{found} is {was} and would lose the imaginary part.\n"
                    "Make y0 complex, or return the slope's real part."
                )
        return [_like(jnp.asarray(slopes[path]), y[path]) for path in y]


def _refuse_refs(constants: Sequence[Any]) -> None:
    if any(isinstance(constant, jax.Ref) for constant in constants):
        raise BadTypeError(
            "The vector field of filter_odeint uses a jax.Ref from outside it.\n"
            "Read the Ref before the solve, or hold the array in a module."
        )


def _like(slope: Any, y: Any) -> Any:
    aval = jax.typeof(y)
    slope = vary(jax.lax.convert_element_type(slope, aval.dtype), varying_axes(aval))
    is_placed = tuple(jax.typeof(slope).sharding.spec) == tuple(aval.sharding.spec)
    return slope if is_placed else jax.sharding.reshard(slope, aval.sharding)
