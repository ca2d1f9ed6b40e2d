"""Watching a model's calls: what `capture`, `intercept` and `summary` share."""

import contextlib
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from types import FunctionType, MethodType
from typing import Any

from objmod.core.base.errors import StructureError
from objmod.core.base.node import Node, open_fields
from objmod.core.closures.callables import layers_of
from objmod.core.graphs.graph import flatten
from objmod.core.graphs.running import source_of
from objmod.core.graphs.where import Where, name_if_selected, paths_for
from objmod.core.jax_internals.traces import current_trace
from objmod.core.modules.views import as_view
from objmod.core.scopes.scope import Scope, local, read_listeners
from objmod.core.scopes.tokens import note_read, unshared_traces
from objmod.core.trees.methods import hooked
from objmod.core.trees.tree import is_array, join, leaves_of


class _Watches(threading.local):
    active: tuple["Watch", ...] = ()


watches = _Watches()
_BY_THREAD = "was used only by another thread"


def entry_point(model: Any) -> tuple[Any, Any]:
    """Where paths start: the module behind any methods, partials and transforms, or else `model`.

    With it comes the function whose calls count as those of that module.
    """
    for layer in layers_of(model):
        if isinstance(layer, Node):
            return layer, _call_of(layer)
        if isinstance(layer, MethodType) and isinstance(layer.__self__, Node):
            return layer.__self__, layer.__func__
    return model, None


class Watch:
    """Sends each call of the modules that `where` selects through `on_call`."""

    what: str

    def __init__(self, model: Any, where: Where):
        root, self._entry_function = entry_point(model)
        flat = flatten(root, allow_hidden=True)
        self.where, self._scope, self._model = where, local.scope, root
        # The classes of modules without a path that were called (`None`), or made a named record.
        self.strangers: set[tuple[type, str | None]] = set()
        self._root = source_of(root) if isinstance(root, Node) else None
        self.modules = {id(source): source for source in map(source_of, flat.modules)}
        self.paths: dict[int, list[str]] = {}
        for node, paths in paths_for(where, flat.layout).items():
            self.paths.setdefault(id(source_of(flat.modules[node])), []).extend(paths)
        names = {n: name_if_selected(where, p, self.modules[n]) for n, p in self.paths.items()}
        self.selected = {number: name for number, name in names.items() if name is not None}
        self.called: set[int] = set()  # of those selected
        self.bypassed: dict[int, str] = {}  # how a selected module was used without being called
        self._thread = threading.get_ident()

    def known_as(self, module: Node) -> Node:
        """The model's own module, if `module` stands in for one or is a block of one."""
        module = source_of(module)
        while id(module) not in self.modules and (view := as_view(module)) is not None:
            module = source_of(view.source)
        return module

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_copy(self, copy: Node, candidates: dict[int, str]) -> None:
        """Raise if a module that was made during the call may be a copy of a candidate."""
        if not any(scope.made(copy) for scope in self._scopes()):
            return
        classes, shapes = _outline(copy)
        # With no arrays and no transform in sight, it is more likely new: `nn.Identity()(x)`.
        if not shapes and not self._is_under_plain_jax():
            return
        for number, path in candidates.items():
            if type(self.modules[number]) is not type(copy):
                continue
            their_classes, their_shapes = _outline(self.modules[number])
            is_alike = (classes, len(shapes)) == (their_classes, len(their_shapes))
            if is_alike and all(map(_may_be_slice, shapes, their_shapes)):
                raise StructureError(
                    f"{self.what} cannot tell whether a {type(copy).__name__} that was made during "
                    f"the call is a copy of the one that gives {path!r}.\nPass the module itself "
                    "to objmod's transforms (om.filter_scan, om.filter_jit, ...), hand other "
                    "libraries om.pure(module), or leave it out of `where`."
                )

    def refuse_missed(self) -> None:
        """After the call: raise if the model has gained a module that should have been watched."""
        if not self.strangers:
            return
        flat = flatten(self._model, allow_hidden=True)
        for node, paths in paths_for(self.where, flat.layout).items():
            module = flat.modules[node]
            if id(source_of(module)) in self.modules:
                continue
            # By class, since a module that is made inside a transform comes out as a copy.
            for name in [name for cls, name in self.strangers if cls is type(module)]:
                offered = [join(path, name) for path in paths] if name else paths
                if missed := name_if_selected(self.where, offered, None if name else module):
                    raise StructureError(
                        f"{self.what} cannot see {missed!r}, since that {type(module).__name__} "
                        "joined the model during the call.\nCall the model once beforehand, or "
                        "leave it out of `where`."
                    )

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Use it inside the scope that the watch was made in."""
        outer = watches.active
        try:
            watches.active = *outer, self
            read_listeners.append(self._note_read)
            with hooked(self._hook), unshared_traces():
                yield
        finally:
            watches.active = outer
            with contextlib.suppress(ValueError):  # Ctrl-C may have come before it was added
                read_listeners.remove(self._note_read)

    def _note_read(self, module: Node) -> None:
        if id(module) in self.selected and threading.get_ident() != self._thread:
            self.bypassed[id(module)] = _BY_THREAD

    def refuse_unfinished(self, output: Any) -> None:
        """After the call: raise if the model's work is done later, or on another thread."""
        for leaf in leaves_of(output):
            is_suspended = isinstance(leaf, Generator | AsyncGenerator | Awaitable)
            is_deferred = isinstance(leaf, Iterator | FunctionType) and bool(self.selected)
            if is_suspended or (is_deferred and not self.called):
                if isinstance(leaf, Coroutine):
                    leaf.close()  # or Python would also warn that it was never awaited
                raise StructureError(
                    f"{self.what} ends when the call returns, but this one returned a "
                    f"{type(leaf).__name__}, whose work comes later.\nWatch a method that does the "
                    "work itself, such as one that returns list(self.generate(x))."
                )
        for number, how in [*self.bypassed.items()]:
            if how == _BY_THREAD and number not in self.called:
                raise StructureError(
                    f"{self.what} cannot see {self.selected[number]!r}, which {how}.\n"
                    "Call it on the thread of the watched call, or watch it on its own thread."
                )

    def note_use(self) -> None:
        """Keep JAX from reusing a trace that is open, since that would skip the watch."""
        trace = current_trace()
        for scope in self._scopes():
            note_read(trace, scope.trace)
            trace = scope.outer_trace

    def _hook(self, method: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.note_use()
        if isinstance(module := method.__self__, Node):
            source = self.known_as(module)
            # Comparing functions leaves out other methods, and `super().__call__`.
            wanted = self._entry_function if source is self._root else _call_of(module)
            if method.__func__ is wanted:
                if (path := self.selected.get(id(source))) is not None:
                    self.called.add(id(source))
                    return self.on_call(path, call, args, kwargs)
                if id(source) not in self.modules:
                    self.strangers.add((type(module), None))
                    self.on_copy(module, self.selected)
            elif id(source) in self.selected:
                name = getattr(method.__func__, "__name__", "")
                self.bypassed.setdefault(id(source), f"was used only through its method {name}")
        return call(*args, **kwargs)

    def _scopes(self) -> Iterator[Scope]:
        """From the current one out to the watch's own."""
        scope = local.scope
        while scope is not None:
            yield scope
            scope = None if scope is self._scope else scope.parent

    def _is_under_plain_jax(self) -> bool:
        scopes = [*self._scopes()]
        traces = [current_trace(), *[scope.outer_trace for scope in scopes]]
        return any(s.log is None or s.trace is not t for s, t in zip(scopes, traces, strict=False))


def _call_of(module: Node) -> Any:
    return getattr(type(module), "__call__", None)  # noqa: B004


def _outline(root: Node) -> tuple[list[type], list[tuple[int, ...]]]:
    """The classes and shapes in a module, from its own dicts: a scope would count it as used."""
    modules, seen, shapes = [root], {id(root)}, []
    for module in modules:
        for leaf in leaves_of(open_fields(module, module._objmod_values)):
            if is_array(leaf):
                shapes.append(leaf.shape)
            elif isinstance(leaf, Node) and id(leaf) not in seen:
                seen.add(id(leaf))
                modules.append(leaf)
    return [*map(type, modules)], shapes


def _may_be_slice(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether they differ at most in axes that a map or a scan may have taken away."""
    sizes = iter(whole)
    return all(size in sizes for size in shape)
