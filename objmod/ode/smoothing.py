"""A field whose derivative does not jump within one step, for the probe.

A relu makes the true derivative jump many times in each step. A step that met the tolerance for it
would be ten times too short, and gain little. So each choice between values, such as `max` makes,
passes on the derivative of what it chose at one point of the step. The values stay as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import stop_gradient

from objmod.core.jax_internals.interpreting import (
    Operation,
    Surveyor,
    essential,
    evaluate,
    narrowed,
    survey,
)
from objmod.core.jax_internals.jaxprs import input_and_output_types

_CHOICES = {"select_n", "max", "min", "abs"}
# A function with a rule of its own is looked into, unless JAX may be unable to differentiate it.
_OPAQUE = {"pure_callback", "io_callback", "ffi_call", "pallas_call", "while", "custom_vjp_call"}


class _Marker(Surveyor):
    """Marks the choices, and each `custom_vjp`, which has no forward mode."""

    constant = None

    def join(self, facts: Sequence[None]) -> None: ...

    def apply(self, operation: Operation, facts: list[None]) -> tuple[list[None], Any] | None:
        name, results = operation.name, operation.out_types
        if name == "custom_jvp_call":
            return ([None] * len(results), None) if operation.inner_names & _OPAQUE else None
        if operation.bodies and name != "custom_vjp_call":
            return None
        is_choice = name in _CHOICES and all(
            jnp.issubdtype(aval.dtype, jnp.floating) for aval in operation.in_types[-1:]
        )
        is_marked = is_choice or "custom_vjp_call" in {name, *operation.inner_names}
        return [None] * len(results), operation if is_marked else None


def _note(operation: Operation, run: Callable[..., Any], inputs: list[Any], _: Any) -> Any:
    if operation.name not in _CHOICES:
        return run(*inputs), None
    if operation.name == "select_n":
        return run(*inputs), jnp.asarray(inputs[0])
    first, second = (*inputs, 0)[:2]
    return run(*inputs), jnp.less(first, second) if operation.name == "min" else jnp.greater(
        first, second
    )


def _steady(operation: Operation, run: Callable[..., Any], inputs: list[Any], choice: Any) -> Any:
    if operation.name not in _CHOICES:
        if operation.bodies and not operation.inner_names & _OPAQUE:
            return evaluate(operation.bodies[0], {}, inputs, _steady)[0], None
        return run(*stop_gradient(inputs)), None
    if operation.name == "select_n":
        chosen = run(choice, *inputs[1:])[0]
    else:
        chosen = jnp.where(choice, inputs[0], -inputs[0] if len(inputs) == 1 else inputs[1])
    change = jnp.where(jnp.isfinite(chosen), chosen - stop_gradient(chosen), 0)
    return [run(*stop_gradient(inputs))[0] + change], None


def smoothed(field: Any, function: Callable[..., Any], *point: Any) -> Callable[..., list[Any]]:
    """`function`, which runs the jaxpr `field`, with the choices that it makes at `point`."""
    plan = narrowed(survey(field, [None] * len(point), _Marker())[1], bool)
    if not plan:
        return function
    types = input_and_output_types(field)[0]
    choices = essential(lambda *inputs: evaluate(field, plan, inputs, _note)[1], types)(*point)
    return lambda *inputs: evaluate(field, plan, inputs, _steady, choices)[0]
