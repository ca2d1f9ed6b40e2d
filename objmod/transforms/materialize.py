"""`materialize`: building the `nn.Lazy` layers of a model, with the shapes that a dry run finds.

A dry run hands each unbuilt `Lazy` a *ticket*. Copies made by any transform carry it along, so
the shapes seen by a copy are credited to the original, which is built once the run is over.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from objmod.core.base.errors import StructureError
from objmod.core.base.node import Fields, Node
from objmod.core.modules.module import Module
from objmod.core.modules.surgery import modules
from objmod.core.scopes.scope import Scope
from objmod.core.trees.tree import is_array, map_leaves
from objmod.lifting.lift import atomically
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.transforms.abstract import filter_eval_shape
from objmod.transforms.vmap import filter_vmap

F = TypeVar("F", bound=Callable[..., Any])


class _DryRun(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.lazies: dict[object, Any] = {}
        self.shapes: dict[object, Any] = {}

    def admit(self, module: Node, fields: Fields) -> None:
        if hasattr(type(module), "_objmod_is_lazy") and fields["layer"] is None:
            fields["_ticket"] = object()
            self.lazies[fields["_ticket"]] = module


class _Current(threading.local):
    run: _DryRun | None = None


_current = _Current()


def is_unbuilt(module: Any) -> bool:
    return hasattr(type(module), "_objmod_is_lazy") and module.layer is None


def layer_for_dry_run(lazy: Any, inputs: tuple[Any, ...]) -> Any:
    """The layer that an unbuilt `lazy` will become. Outside `materialize` this raises."""
    run = _current.run
    if run is None:
        raise StructureError(
            f"{type(lazy).__name__} was called before it was built.\n"
            "Call om.materialize(model, *example_inputs) first."
        )
    shapes = map_leaves(_shape_of, inputs)
    if lazy._ticket in run.lazies:
        shapes = run.shapes.setdefault(lazy._ticket, shapes)
    return _built(lazy, shapes)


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
        return any(is_unbuilt(inner) for _, inner in modules(lazies))

    def build_all() -> None:
        while dry_run_and_build():  # a built layer may hold lazy layers of its own
            pass

    atomically(build_all)
    return fn
