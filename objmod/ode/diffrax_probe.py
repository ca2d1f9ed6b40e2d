"""Keeping Diffrax's steps short enough for the derivatives of which `y` shows nothing.

The own solver's probe takes an explicit step, which a stiff system would not survive. Here the
field's derivative along one fixed direction of the weights is only sampled along the step. A
polynomial of the solver's order must fit it, or what is left over counts as the step's error. An
explicit solver's step must also suit the fastest change that the Jacobian allows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from objmod.core.base.kinds import is_inexact
from objmod.ode.control import units
from objmod.ode.crossings import Point
from objmod.ode.equation import Equation
from objmod.ode.inputs import Inputs
from objmod.ode.probe import SLACK, fastest_change, may_hide, probe_at, scattered
from objmod.ode.smoothing import smoothed
from objmod.ode.step import State, Time
from objmod.ode.system import System, like


def _weights(equation: Equation, inputs: Inputs) -> dict[int, Any]:
    own = inputs.args[equation.place_of("field")]
    return {place: x for place, x in enumerate(own) if is_inexact(x)}


def _slope_changes(system: System, inputs: Inputs, start: Point, point: Point) -> State:
    weights = _weights(system.equation, inputs)
    field = system.equation.field
    function = smoothed(field, system.function, *system.field_inputs(*start, inputs.args))

    def slope(weights: dict[int, Any]) -> State:
        return like(function(*system.field_inputs(*point, inputs.with_args(weights).args)), point.y)

    nudges = {place: scattered(jax.typeof(x), place, is_unit=True) for place, x in weights.items()}
    return jax.jvp(slope, (weights,), (nudges,))[1]


def needs_probe(equation: Equation, inputs: Inputs, is_explicit: bool) -> Bool[Array, ""] | None:
    """Whether the solve is differentiated and its steps may not suit that, or `None` if never.

    Diffrax's loop cannot tell: a gradient first runs it as if there were none.
    """
    weights = _weights(equation, inputs)
    system, start = System(equation, probed=[*weights]), Point(inputs.y0, inputs.ts[0])
    if system.coupled or not (weights or is_explicit):
        return None
    try:
        jax.eval_shape(lambda x, y: hidden_errors(system, x, y, y, 1, is_explicit), inputs, start)
    except (NotImplementedError, TypeError, ValueError):  # the field has no derivative
        return None

    def rule(_: Any, dots: Any) -> Any:
        is_varied = any(not isinstance(dot, SymbolicZero) for dot in dots)
        return jnp.float32(is_varied), jnp.float32(0)

    flag = jax.custom_jvp(lambda *_: jnp.float32(0))
    flag.defjvp(rule, symbolic_zeros=True)
    is_varied = flag(*weights.values(), *inputs.y0) > 0
    return is_varied if is_explicit else is_varied & may_hide(system, inputs)


def hidden_errors(
    system: System, inputs: Inputs, start: Point, end: Point, order: float, is_explicit: bool
) -> State:
    """For each array of `y`, an error that misses the tolerances as far as its derivative does."""
    h, fastest = end.t - start.t, jnp.zeros_like(start.t)
    if is_explicit:
        change = fastest_change(system, inputs, *end, h, probe_at(system, inputs, start.y))
        fastest = change ** (order / 4) / (2 * math.gamma(order + 2))
        fastest = jnp.where(jnp.isfinite(fastest), fastest, 0)
    count = math.ceil(order) + 1
    angles = (np.arange(count) + 0.5) * np.pi / count
    # These give the last two coefficients of a Chebyshev series.
    last_terms = 2 / count * np.cos(np.outer([count - 2, count - 1], angles))

    def changes_at(share: Time) -> State:
        point = jax.tree.map(lambda a, b: a + share.astype(a.dtype) * (b - a), start, end)
        return _slope_changes(system, inputs, start, point)

    def error(y: Array, unit: Array, changes: Array) -> Array:
        rises = changes * h.astype(y.dtype)
        terms = [sum(float(w) * x for w, x in zip(row, rises, strict=True)) for row in last_terms]
        size = abs(y) + unit.astype(y.real.dtype)
        share = jnp.maximum(*map(jnp.abs, terms)) / (size + abs(rises).max(0))
        found = jnp.maximum(share, fastest.astype(share.dtype)) * size / SLACK
        return jnp.where(jnp.isfinite(found), found, 0).astype(y.dtype)

    changes = system.at_each(changes_at, jnp.asarray((1 + np.cos(angles)) / 2, start.t.dtype))
    return [*map(error, start.y, units(system, inputs), changes)]
