"""The iterations of Diffrax's implicit solvers, where the user has left them at their default."""

import dataclasses
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix

_STAGE_ARGUMENTS = 8  # that Diffrax gives a root finder, where it solves for a stage's slope
_ROUNDINGS = 4  # a change in `y` of this many floats is taken for no change


class _ChordInState(diffrax.VeryChord):
    """It stops when `y` has settled. Diffrax's waits for the slope to meet the tolerance of `y`.

    A stiff field multiplies the rounding of `y` by its rate, so in float32 the slope never does.
    """

    def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        slope, state, aux = super().step(fn, y, args, options, state, tags)
        if not isinstance(args, tuple) or len(args) != _STAGE_ARGUMENTS:
            return slope, state, aux
        _, diagonal, _, product, _, partial, _, control = args

        def scaled(change: Any, rise: Any, partial: Any) -> Any:
            size = jnp.maximum(abs(partial), abs(partial + diagonal * rise))
            rounding = _ROUNDINGS * float(jnp.finfo(size.dtype).eps) * size
            excess = jnp.maximum(abs(diagonal * change) - rounding, 0)
            return jnp.where(excess == 0, 0, excess / (self.atol + self.rtol * size))

        changes = product(state.diff, control), product(slope, control), partial
        size = self.norm(jax.tree.map(scaled, *changes)).astype(state.diffsize.dtype)
        size = jnp.where(size < self.kappa / 10, 0, size)
        return slope, eqx.tree_at(lambda state: state.diffsize, state, size), aux


def with_root_finder(solver: Any, tolerances: tuple[Any, Any] | None) -> Any:
    """`solver`, ready to run. It needs `tolerances` unless an adaptive controller has some."""
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    finder = solver.root_finder
    if type(finder) is not diffrax.VeryChord or eqx.is_array_like(finder.rtol):
        return solver
    fields = {field.name: getattr(finder, field.name) for field in dataclasses.fields(finder)}
    if tolerances is not None:
        fields |= {"rtol": tolerances[0], "atol": tolerances[1], "norm": optimistix.max_norm}
    return eqx.tree_at(lambda solver: solver.root_finder, solver, _ChordInState(**fields))
