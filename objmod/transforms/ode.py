"""`filter_odeint`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from jaxtyping import Array, ArrayLike, Float

from objmod.core.errors import BadValueError, StructureError
from objmod.core.graph import flatten, flatten_loose, unflatten
from objmod.core.kinds import is_inexact
from objmod.core.messages import describe
from objmod.core.rng import Rng, fork
from objmod.core.slots import storable
from objmod.core.tree import join
from objmod.lifting.changes import refuse_writes
from objmod.lifting.lift import LiftedCall
from objmod.lifting.programs import Environment, Linked, Program
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import conform, numbers_to_arrays

Y = TypeVar("Y")


def _as_floats(array: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`array` carried exactly in floats, and the way back.

    `odeint` can be differentiated neither with keys or integers among its arguments, nor with
    mapped values in its closure.
    """
    dtype = array.dtype
    if is_inexact(array):
        return array, lambda floats: floats
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        impl = jax.random.key_impl(array)
        floats, decode = _as_floats(jax.random.key_data(array))
        return floats, lambda floats: jax.random.wrap_key_data(decode(floats), impl=impl)
    if dtype.itemsize <= 2:
        return array.astype(jnp.float32), lambda floats: floats.astype(dtype)
    halves = jax.lax.bitcast_convert_type(array, jnp.uint16).astype(jnp.float32)
    return halves, lambda floats: jax.lax.bitcast_convert_type(floats.astype(jnp.uint16), dtype)


def _solve(
    programs: Sequence[Program], options: Any, env: Environment, y0: Any, ts: Any, args: Any
) -> Any:
    (program,) = programs
    used = {id(v) for eqn in program.jaxpr.eqns for v in eqn.invars} | {
        *map(id, program.jaxpr.outvars)
    }
    variables = program.jaxpr.invars[len(y0) + 1 :]
    values = [*args, *[env[number] for number in program.inputs]]
    # The adjoint integrates a gradient for every argument, so pass only those that are used.
    passed = {i: _as_floats(x) for i, x in enumerate(values) if id(variables[i]) in used}
    decoders = {index: decode for index, (_, decode) in passed.items()}
    types = [variable.aval for variable in program.jaxpr.invars]
    count = len(args)

    def field(y: Any, t: Any, floats: dict[int, Any]) -> Any:
        inputs = [decoders[i](floats[i]) if i in floats else None for i in range(len(variables))]
        known = dict(zip(program.inputs, inputs[count:], strict=True))
        slopes, _ = program([*map(conform, [*y, t], types), *inputs[:count]], known)
        return slopes

    floats = {index: encoded for index, (encoded, _) in passed.items()}
    solution = odeint(field, y0, ts, floats, **dict(options))
    # Traced times could not be checked, and out of order they give plausible nonsense.
    return [jnp.where(jnp.all(jnp.diff(ts) > 0), y, jnp.nan) for y in solution]


def _times(ts: Any) -> Float[Array, " times"]:
    is_known = not any(isinstance(t, jax.core.Tracer) for t in jax.tree.leaves(ts))
    times = jnp.asarray(ts)
    if times.ndim != 1 or not times.size:
        raise BadValueError(f"ts is {describe(times)}. Pass a vector of times, starting with y0's.")
    if is_known and not np.all(np.diff(np.asarray(ts, float)) > 0):
        raise BadValueError(
            "The times in ts must be strictly increasing.\n"
            "To run backwards, solve -fn(y, -t) at the times -ts."
        )
    return times if is_inexact(times) else times.astype(float)


@explained
def filter_odeint(
    fn: Callable[..., Y],
    y0: Y,
    ts: ArrayLike | Sequence[float],
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
) -> Y:
    """`jax.experimental.ode.odeint` for a vector field `fn(y, t, *args)` that uses modules.

    Gradients reach the parameters that `fn` captures. Noise drawn from an `Rng` is fixed for one
    solve and fresh for the next. Any other write raises, since a solver calls `fn` an unknown
    number of times.

    Returns:
        `y` at each of the times `ts`, along a new leading axis. Times that do not increase raise,
        or give NaN if they are traced.
    """
    times = _times(ts)
    state = flatten(numbers_to_arrays(y0))
    initial = [storable(y) if is_inexact(y) else jnp.asarray(y, float) for y in state.arrays]
    paths = state.layout.paths
    extra = flatten_loose(args)

    def body(call: LiftedCall, arrays: list[Any]) -> list[Any]:
        y, (t, *others) = arrays[: len(initial)], arrays[len(initial) :]
        result = fn(unflatten(state.graph, y), t, *unflatten(extra.graph, others, extra.kept))
        place = "in the vector field of filter_odeint, which a solver calls any number of times"
        fix = "Make it part of the solved state y, or write to it outside the solve."
        refuse_writes(call.scope, place, fix, lambda module: isinstance(module, Rng))
        return call.finish(_slopes(result, dict(zip(paths, y, strict=True))))

    staged = StagedCall(body).stage([*map(jax.typeof, [*initial, times[0], *extra.arrays])])
    linked = Linked([staged], fn, args)
    following = {}
    for number in linked.written:
        following[number], linked.env[number] = fork(linked.env[number])
    options = ("rtol", rtol), ("atol", atol), ("mxstep", mxstep)
    solution = linked.run(_solve, options, initial, times, extra.arrays)
    linked.commit(following)
    return unflatten(state.graph, solution)


def _slopes(result: Any, y: dict[str, Any]) -> list[Any]:
    flat = flatten(numbers_to_arrays(result))
    slopes = dict(zip(flat.layout.paths, flat.arrays, strict=True))
    for path in y | slopes:
        if path not in y or path not in slopes or y[path].shape != slopes[path].shape:
            was, now = (describe(side[path]) if path in side else "nothing" for side in (y, slopes))
            raise StructureError(
                f"The vector field of filter_odeint returned {now} for {join('y', path)}, which "
                f"is {was}.\nReturn the structure and shapes of y0."
            )
    return [jnp.asarray(slopes[path]).astype(y[path].dtype) for path in y]
