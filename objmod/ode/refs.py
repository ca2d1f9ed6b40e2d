"""A solve whose field uses a `jax.Ref`, which only JAX's own loops can carry."""

from typing import Any, NoReturn

import jax

from objmod.core.base.errors import BadTypeError
from objmod.core.jax_internals.jaxprs import replay
from objmod.ode import forward
from objmod.ode.failure import Report
from objmod.ode.step import State
from objmod.ode.system import Inputs, System


def is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


@jax.custom_jvp
def _undifferentiated(arrays: Any) -> Any:
    return arrays


@_undifferentiated.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise BadTypeError(
        "The vector field of filter_odeint uses a jax.Ref, so the solve cannot be differentiated.\n"
        "Read the Ref before the solve, or hold the array in a module."
    )


def solve(field: Any, inputs: Inputs) -> tuple[State, Report]:
    given = inputs._replace(args=[None if is_ref(x) else x for x in inputs.args])
    given = _undifferentiated(given)
    args = [old if new is None else new for old, new in zip(inputs.args, given.args, strict=True)]
    system = System(field, (), None)
    system.pushed = lambda *y_and_t: replay(field, *y_and_t, *args)
    return forward.solve(system, given._replace(args=[]))[:2]
