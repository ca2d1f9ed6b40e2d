"""Checking the times and the options of a solve, as far as they are known before it runs."""

import math
import numbers
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.trees.messages import describe
from objmod.ode.step import State

_SET_BY_THE_CALL = ("terms", "t0", "t1", "args", "saveat")


def _is_known(value: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def checked_times(ts: Any, y0: State, may_be_endless: bool) -> Float[Array, " times"]:
    """`ts` as an array that is as precise as `y0`, since times enter each step's arithmetic."""
    times = jnp.asarray(ts)
    if times.ndim != 1 or times.size == 0 or jnp.iscomplexobj(times):
        raise BadValueError(f"ts is {describe(times)}. Pass a vector of times, starting with y0's.")
    dtypes = [jnp.float32, times.dtype if is_inexact(times) else jnp.result_type(float)]
    dtypes += [jnp.finfo(y.dtype).dtype for y in y0]
    dtype = jnp.dtype(max(dtypes, key=lambda x: jnp.dtype(x).itemsize))
    if _is_known(ts):
        _check_times(np.asarray(ts, float), dtype, may_be_endless)
    return jax.lax.convert_element_type(times, dtype)


def _check_times(ts: Float[np.ndarray, " times"], dtype: Any, may_be_endless: bool) -> None:
    finite = ts[:-1] if may_be_endless and len(ts) > 1 and np.isinf(ts[-1]) else ts
    if not np.isfinite(finite).all():
        raise BadValueError("ts holds NaN or infinity.\nPass finite times; to pad, repeat one.")
    if not ((np.diff(ts) >= 0).all() or (np.diff(ts) <= 0).all()):
        raise BadValueError(
            "The times in ts go both forwards and backwards.\n"
            "Sort them, in either direction; to pad, repeat the last one."
        )
    # Times that rounding had made equal would pass for padding.
    if 0 < np.ptp(finite) < 100 * np.abs(finite.astype(dtype) - finite).max():
        raise BadValueError(
            f"The times in ts are too close together for {dtype}, so far from zero.\n"
            "Subtract ts[0] from them first, or turn on jax_enable_x64."
        )


def _check_number(name: str, value: Any, least: float, may_be_traced: bool = False) -> None:
    if not isinstance(value, numbers.Real | jax.Array | np.ndarray) or np.ndim(value):
        raise BadTypeError(f"{name} is {describe(value)}. Pass one number.")
    if not _is_known(value) and not may_be_traced:
        raise BadTypeError(f"{name} is traced, but it shapes the program. Pass a Python number.")
    if _is_known(value) and not float(value) >= least:
        bound = "above 0" if 0 < least < 1 else f"of at least {least}"
        raise BadValueError(f"{name} is {value}. Pass a number {bound}.")


def check_tolerances(rtol: Any, atol: Any) -> None:
    _check_number("rtol", rtol, 0, may_be_traced=True)
    _check_number("atol", atol, 0, may_be_traced=True)
    if _is_known((rtol, atol)) and not float(rtol) + float(atol):
        raise BadValueError("rtol and atol are both 0, which no step can meet. Raise one of them.")


def check_options(
    mxstep: Any,
    hmax: Any,
    checkpoints: Any,
    writes: Any,
    throw: Any,
    solver: Any,
    **diffrax_options: Any,
) -> None:
    _check_number("mxstep", mxstep, 1)
    _check_number("hmax", hmax, math.ulp(0), may_be_traced=True)
    _check_number("checkpoints", checkpoints, 1)
    if math.isinf(checkpoints):
        raise BadValueError("checkpoints is inf, but their memory is set aside. Pass a count.")
    if not isinstance(throw, bool):
        raise BadTypeError(f"throw is {describe(throw)}. Pass True or False.")
    if writes not in ("raise", "discard", "once"):
        raise BadValueError(f'writes is "raise", "discard" or "once", not {writes!r}.')
    if diffrax_options and solver is None:
        raise BadTypeError(
            f"filter_odeint has no option {next(iter(diffrax_options))!r} of its own.\nIf it is "
            "one of Diffrax's, pass a solver too, such as solver=diffrax.Tsit5()."
        )
    for name in _SET_BY_THE_CALL:
        if name in diffrax_options:
            raise BadTypeError(
                f"filter_odeint sets Diffrax's {name!r} itself, from fn, ts and args.\n"
                "To choose it, call diffrax.diffeqsolve on diffrax.ODETerm(om.pure(module))."
            )
