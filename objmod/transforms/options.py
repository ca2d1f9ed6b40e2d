"""The options of JAX's transforms that ours do not take, each with what to do instead."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from objmod.core.base.errors import BadTypeError

F = TypeVar("F", bound=Callable[..., Any])

_STATIC = "Leave it out: every argument that is not an array is static already."
_DONATE = "Use donate=True, which donates the arrays of modules that the call overwrites."
_DEVICE = "Move the arrays with jax.device_put or om.shard, or use in_shardings."
_NONDIFF = (
    "Leave it out: what is not an array is static already. Give None as its gradient, and pass it "
    "to a backward rule among the residuals."
)
_PLAIN = "Leave it out, or use JAX's own transform on the arrays that om.split gives."
_INSTEAD = {
    **dict.fromkeys(["static_argnums", "static_argnames", "concrete"], _STATIC),
    **dict.fromkeys(["donate_argnums", "donate_argnames"], _DONATE),
    **dict.fromkeys(["device", "backend"], _DEVICE),
    **dict.fromkeys(["nondiff_argnums", "nondiff_argnames"], _NONDIFF),
    "reduce_axes": "Use jax.lax.psum on the gradient.",
    "sum_match": "Map the result, and sum it over that axis.",
    "in_nzs": "Choose what is differentiated with wrt.",
    "saveable_args": "Use om.filter_checkpoint to choose what is stored.",
    "symbolic_zeros": "Leave it out: the rule gets arrays of zeros.",
}


def refusing(*names: str) -> Callable[[F], F]:
    """Make a transform refuse these keywords of its namesake, and say what to use."""

    def decorate(transform: F) -> F:
        @functools.wraps(transform)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name in filter(kwargs.__contains__, names):
                message = f"{transform.__name__} does not take JAX's option {name}."
                raise BadTypeError(f"{message}\n{_INSTEAD.get(name, _PLAIN)}")
            return transform(*args, **kwargs)

        return cast(F, checked)

    return decorate


def given(**options: Any) -> dict[str, Any]:
    """The options that are on. The rest are not passed to JAX, so its own defaults apply."""
    return {name: x for name, x in options.items() if x is not None and x is not False}
