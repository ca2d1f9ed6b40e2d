"""A layer whose sizes come from a dry run."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Key

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import RngState
from objmod.core.modules.fields import field
from objmod.core.modules.module import Module
from objmod.core.modules.rng import KeySource, drawn, typed_key
from objmod.transforms.materialize import layer_for_dry_run


class Lazy(Module):
    """A layer that `om.materialize` builds once it has seen the inputs' shapes.

    Args:
        build: Called as `build(*input_shapes, key=key)`, with a `jax.ShapeDtypeStruct` for each
            array among the positional inputs.
        key: The key for `build`.

    Attributes:
        layer: The built module, or `None`. Once it is built, `build` and `key` are `None`.

    Examples:
        >>> def build(x, key):
        ...     return nn.Linear(x.shape[-1], 2 * x.shape[-1], key=key)
        >>> layer = om.materialize(nn.Lazy(build, key=jax.random.key(0)), jnp.ones(3))
        >>> layer(jnp.ones(3)).shape
        (6,)
    """

    layer: Any
    build: Callable[..., Any] | None
    key: Key[Array, "*replicas"] | None = field(kind=RngState)
    training: bool = True
    _ticket: object = field(default=None, repr=False)  # see `transforms/materialize.py`

    _objmod_is_lazy = True

    def __init__(self, build: Callable[..., Any], *, key: KeySource):
        if not callable(build):
            raise BadTypeError(f"Lazy takes a function build(*input_shapes, key), not {build!r}.")
        self.layer = None
        self.build = build
        self.key = typed_key(drawn(key), type(self).__name__)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        layer = layer_for_dry_run(self, inputs) if self.layer is None else self.layer
        return layer(*inputs, **options)
