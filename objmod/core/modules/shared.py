"""Tying a single array."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Shaped

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import Kind
from objmod.core.base.node import MARKS, Marks
from objmod.core.modules.fields import check_kind
from objmod.core.modules.module import Module
from objmod.core.scopes.scope import write_all
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array


class Shared(Module):
    """One array as a module, so that several modules can hold it.

    It may stand for an array of a layer in `objmod.nn`. In your own module, read its `value`.

    Args:
        array: What `value` holds.
        kind: The array's kind, if not that of the fields that hold this module.

    Examples:
        >>> weight = om.Shared(jnp.ones(2))
        >>> list(om.state({"encoder": weight, "decoder": weight}))
        ['encoder.value']
    """

    value: Shaped[Array, "..."]

    _objmod_is_shared_array = True

    def __init__(self, array: ArrayLike, *, kind: type[Kind] | None = None):
        check_kind(kind)
        write_all([(self, MARKS, Marks(kind=kind))])
        self.value = array if is_array(array) else _number(array)  # pyright: ignore


def _number(value: ArrayLike) -> Shaped[Array, ""]:
    if not jnp.isscalar(value) or isinstance(value, str):
        raise BadTypeError(
            f"om.Shared holds one array, not {describe(value)}.\n"
            "To share a module, hold the module itself in both places."
        )
    return jnp.asarray(value)
