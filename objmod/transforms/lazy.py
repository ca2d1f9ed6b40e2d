"""Layers whose sizes come from a dry run.

A dry run hands each unbuilt `Lazy` a *ticket*. Copies made by any transform carry it along, so
the shapes seen by a copy are credited to the original, which is built once the run is over.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Key

from objmod.core.errors import BadTypeError, StructureError
from objmod.core.fields import field
from objmod.core.kinds import RngState
from objmod.core.module import Module
from objmod.core.node import Fields, Node
from objmod.core.rng import KeySource, drawn, typed_key
from objmod.core.scope import Scope
from objmod.core.surgery import modules
from objmod.core.tree import is_array, map_leaves
from objmod.lifting.lift import atomically
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.transforms.abstract import filter_eval_shape
from objmod.transforms.vmap import filter_vmap

F = TypeVar("F", bound=Callable[..., Any])


class _DryRun(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.lazies: dict[object, Lazy] = {}
        self.shapes: dict[object, Any] = {}

    def admit(self, module: Node, fields: Fields) -> None:
        if isinstance(module, Lazy) and fields["layer"] is None:
            fields["_ticket"] = object()
            self.lazies[fields["_ticket"]] = module


class _Current(threading.local):
    run: _DryRun | None = None


_current = _Current()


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
    _ticket: object = field(default=None, repr=False)

    def __init__(self, build: Callable[..., Any], *, key: KeySource):
        if not callable(build):
            raise BadTypeError(f"Lazy takes a function build(*input_shapes, key), not {build!r}.")
        self.layer = None
        self.build = build
        self.key = typed_key(drawn(key), type(self).__name__)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.layer is not None:
            return self.layer(*inputs, **options)
        run = _current.run
        if run is None:
            raise StructureError(
                f"{type(self).__name__} was called before it was built.\n"
                "Call om.materialize(model, *example_inputs) first."
            )
        shapes = map_leaves(_shape_of, inputs)
        if self._ticket in run.lazies:
            shapes = run.shapes.setdefault(self._ticket, shapes)
        return _built(self, shapes)(*inputs, **options)


def _shape_of(leaf: Any) -> Any:
    if isinstance(leaf, Node):
        return filter_eval_shape(lambda: leaf)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array(leaf) else leaf


def _built(lazy: Any, shapes: Any) -> Any:
    def build(key: Any) -> Any:
        return lazy.build(*shapes, key=key)

    for _ in range(lazy.key.ndim):  # a stack of replicas
        build = filter_vmap(build)
    layer = build(lazy.key)
    return layer.eval() if isinstance(layer, Module) and not lazy.training else layer


@explained
def materialize(fn: F, /, *example_inputs: Any, **options: Any) -> F:
    """Run `fn` abstractly, build every `nn.Lazy` that it reaches, and return `fn`.

    No other state changes. `fn` is any callable, and may reach a `Lazy` through any transform.

    Args:
        fn: A model, or a function that calls one.
        *example_inputs: Its arguments. Only the shapes and dtypes of arrays matter.
        **options: Its keyword arguments.

    Examples:
        >>> model = om.materialize(nn.LazyLinear(3, key=jax.random.key(0)), jnp.ones(5))
        >>> model.layer.weight.shape
        (5, 3)
    """

    def dry_run_and_build() -> bool:
        outer, run = _current.run, _DryRun()
        try:
            _current.run = run
            run.run(lambda: StagedCall.of(fn, example_inputs, options).stage())
        finally:
            _current.run = outer
        lazies = [run.lazies[ticket] for ticket in run.shapes]
        for lazy, shapes in zip(lazies, run.shapes.values(), strict=True):
            lazy.layer = _built(lazy, shapes)
            lazy.build = lazy.key = None
        return any(inner.layer is None for _, inner in modules(lazies, Lazy))

    def build_all() -> None:
        while dry_run_and_build():  # a built layer may hold lazy layers of its own
            pass

    atomically(build_all)
    return fn
