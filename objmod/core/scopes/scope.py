"""Scopes: where a module's fields are read and written while a transform runs.

A *scope* lasts for one run of a transformed function, on one thread. It gives each module from
outside an *overlay*, a private copy of its fields, made when the module is first touched. So
the originals are never written while tracing, which gives rollback and thread safety.

A differentiated or mapped argument is replaced by a *stand-in*. The original then becomes an
*alias* of it: both show the same buffers and streams, but the alias *hides* the arrays that the
transform replaced, because a read by that second route would escape the transform.
"""

import contextlib
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import jax

from objmod.core.base.errors import MutationError, StructureError
from objmod.core.base.node import MARKS, NO_MARKS, Fields, Home, Node, label, open_fields
from objmod.core.closures.fingerprints import ATOMS
from objmod.core.jax_internals.traces import (
    EAGER,
    any_escaped,
    current_trace,
    staging_trace,
    under_trace,
)
from objmod.core.scopes import lost_updates, stale
from objmod.core.scopes.tokens import enter_token, exit_token, note_read
from objmod.core.trees.tree import (
    array_types,
    arrays_of,
    copy_containers,
    leaves_of,
    leaves_with_paths,
    map_leaves,
)

T = TypeVar("T")


class _Local(threading.local):
    scope: "Scope | None" = None


local = _Local()
# What `train` and `eval` found below each root. A write that may replace a child empties it.
mode_switch_cache: dict[int, Any] = {}
marks_written = [0]  # how often any module's marks were written; a list, so that importers see it
# While `filter_jit` traces, each is told of every module that a thread reads outside all scopes.
read_listeners: list[Callable[[Node], None]] = []
# By its id, what brings a module's own fields up to date with changes that told nobody.
behind: dict[int, tuple[weakref.ref[Node], list[Callable[[Any], None]]]] = {}
# Each is called after `om.freeze` and `om.unfreeze`, outside every transform.
freeze_listeners: list[Callable[[], None]] = []
_EAGER_HOME = Home(weakref.ref(EAGER), None)


class Hidden:
    """What an alias holds in place of a field that has differentiated or mapped arrays."""

    __slots__ = ("__weakref__", "_message")

    def __init__(self, field: str, role: str):
        self._message = (
            f"{field} is {role} as part of an argument, and was also read by a second route, "
            "such as a closure or another argument.\n"
            "Read it through that argument only, or give the other route an om.clone(module)."
        )

    def fail(self) -> NoReturn:
        raise StructureError(self._message)


class Overlay(NamedTuple):
    module: Node  # the module outside that takes the writes
    fields: Fields
    before: Fields


class Alias(NamedTuple):
    stand_in: Node
    hidden: dict[str, Hidden]
    originals: dict[int, Node]  # by the id of each stand-in of the same call


class _ScopeId:
    """What a module holds of the scope that made it. The scope itself would keep a trace alive."""

    __slots__ = ("outer",)

    def __init__(self, outer: "_ScopeId | None"):
        self.outer = outer


class Scope:
    """Make it outside JAX's transform and `run` it inside, so that it knows both traces."""

    is_staging = False
    log: list[Any] | None = None  # what `om.capture` saw here, if a lifted call will carry it out

    def __init__(self) -> None:
        self.parent = local.scope
        self.outer_trace = current_trace()
        self.trace: Any = None
        self.mesh: Any = None
        self.id_object = _ScopeId(self.parent.id_object if self.parent else None)
        self.overlays: dict[int, Overlay] = {}
        self.aliases: dict[int, Alias] = dict(self.parent.aliases) if self.parent else {}
        self.touched: dict[int, Node] = {}
        # An alias may show a copy of a container, and an edit to that would be lost. So each is
        # noted here, with an error's message and how it began, and checked when the function ends.
        self.lent: list[tuple[str, Any, Any]] = []
        self.behind: dict[int, Any] = {}  # as outside, for the fields that this scope shows
        self.is_replaying = False

    def run(self, fn: Callable[..., T], *args: Any) -> T:
        try:
            with self:
                return fn(*args)
        except BaseException:
            self.__exit__()  # again, since Ctrl-C may have cut entering or leaving short
            raise

    def __enter__(self) -> Self:
        self.trace = current_trace()
        self.mesh = jax.sharding.get_abstract_mesh()
        if self.parent is None:
            enter_token()
        local.scope = self
        return self

    def __exit__(self, *_: object) -> None:
        local.scope = self.parent
        if self.parent is None:
            exit_token()
        # Nothing that holds a tracer may outlive the trace.
        self.trace = None
        self.overlays, self.aliases, self.lent, self.behind = {}, {}, [], {}
        if self.log:
            self.log.clear()

    def admit(self, module: Node, fields: Fields) -> None:
        """Prepare the overlay of a module on first touch. Transforms override this."""

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Go back to the scope's own trace and mesh.

        `admit` may be called under a nested transform, whose tracers would not last long enough.
        """
        with under_trace(self.trace), contextlib.ExitStack() as stack:
            if jax.sharding.get_abstract_mesh() != self.mesh:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh))
            yield

    def made(self, module: Node) -> bool:
        return module._objmod_home.scope is self.id_object

    def made_at_any_depth(self, module: Node) -> bool:
        found: Any = module._objmod_home.scope
        while found is not None and found is not self.id_object:
            found = found.outer
        return found is self.id_object

    def is_outside(self, module: Node) -> bool:
        """Whether `module` existed before the scope, or stands in for one that did."""
        return not self.made(module) or id(module) in self.overlays

    def original(self, module: Node) -> Node:
        return self.overlays[id(module)].module if id(module) in self.overlays else module

    def track(self, inside: Node, module: Node, fields: Fields) -> None:
        """Make `fields`, which the function reaches through `inside`, the overlay of `module`."""
        self.overlays[id(inside)] = Overlay(module, fields, _copy_fields(module, fields))

    def read(self, module: Node) -> Fields:
        alias = self.aliases.get(id(module))
        if alias is None:
            return self._own_fields(module, current_trace())
        self.touched[id(module)] = module
        shown = dict(self.read(alias.stand_in)) | alias.hidden
        for name, value in open_fields(module, shown).items():
            if any(id(leaf) in alias.originals for leaf in leaves_of(value)):
                shown[name] = map_leaves(lambda leaf: alias.originals.get(id(leaf), leaf), value)
                message = (
                    f"{label(module, name)} belongs to a differentiated or mapped argument, and was"
                    " edited by a second route, such as a closure.\nEdit it through that argument."
                )
                self.lent.append((message, shown[name], copy_containers(shown[name])))
        return shown

    def catch_up(self) -> None:
        """Call this before looking at the overlays themselves."""
        for bring_up_to_date in [*self.behind.values()]:
            bring_up_to_date()

    def owner(self, module: Node) -> Any:
        """The one trace under which `module` may be written."""
        return module._objmod_home.trace() if self.made(module) else self.trace

    def _own_fields(self, module: Node, trace: Any) -> Fields:
        owner = self.owner(module)
        if trace is not owner:
            if self.is_replaying and not self.made(module) and staging_trace(trace, owner):
                raise StructureError(
                    f"A plain JAX custom rule inside om.filter_jit read a {type(module).__name__} "
                    "by closure, and JAX would keep what it saw.\nUse om.filter_custom_vjp or "
                    "om.filter_custom_jvp, and pass the module as an argument."
                )
            note_read(trace, owner)
        if self.behind and id(module) in self.behind:
            self.behind[id(module)]()
        if self.made(module):
            return module._objmod_values
        if id(module) not in self.overlays:
            parent = self.parent
            outer = (parent._own_fields if parent else _unscoped_fields)(module, self.outer_trace)
            with under_trace(self.outer_trace):
                refuse_escaped_fields(module, outer)
            fields = _copy_fields(module, outer)
            self.admit(module, fields)
            self.touched[id(module)] = module
            self.track(module, module, fields)
        return self.overlays[id(module)].fields


def look_after(module: Node, bring_up_to_date: Callable[[Any], None]) -> None:
    """Have a function called on `module` whenever its own fields are about to be looked at."""
    alive = weakref.ref(module, functools.partial(behind.pop, id(module)))
    behind.setdefault(id(module), (alive, []))[1].append(bring_up_to_date)


def catch_up(module: Node) -> None:
    for bring_up_to_date in behind[id(module)][1] if id(module) in behind else ():
        bring_up_to_date(module)


def note_unscoped_read(module: Node) -> None:
    for listener in [*read_listeners]:
        listener(module)


def _unscoped_fields(module: Node, trace: Any) -> Fields:
    if behind and id(module) in behind:
        catch_up(module)
    if read_listeners:
        note_unscoped_read(module)
    return module._objmod_values if trace is EAGER else stale.read_all(module, trace)


def _copy_fields(module: Node, fields: Fields) -> Fields:
    opaque = module._objmod_opaque
    return {n: v if n in opaque else copy_containers(v) for n, v in fields.items()}


def escaped_error(path: str) -> MutationError:
    return MutationError(
        f"{path} holds a tracer that escaped from a finished JAX transform, probably by an edit "
        "to a list or dict.\nAssign it a real array, and make such edits under an objmod "
        "transform (om.filter_jit, om.filter_scan, ...)."
    )


def refuse_escaped_fields(module: Node, fields: Fields) -> None:
    for name, value in open_fields(module, fields).items():
        if any_escaped(leaves_of(value)):
            path = next(p for p, x in leaves_with_paths(value, name) if any_escaped([x]))
            raise escaped_error(label(module, path))


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Around the run of a cached trace, where only a derivative's rule can still reach a module."""
    scope = local.scope or Scope()
    was, scope.is_replaying = scope.is_replaying, True
    try:
        yield
    finally:
        scope.is_replaying = was


def here(is_copy: bool = False) -> Home:
    """The home of a module made now."""
    scope, trace = local.scope, current_trace()
    if scope is None:
        return _EAGER_HOME if trace is EAGER else Home(weakref.ref(trace), None, is_copy)
    return Home(weakref.ref(trace), scope.id_object, is_copy and trace is not scope.trace)


def fields_of(module: Node) -> Fields:
    if (scope := local.scope) is not None:
        return scope.read(module)
    if behind and id(module) in behind:
        catch_up(module)
    if read_listeners:
        note_unscoped_read(module)
    trace = current_trace()
    return module._objmod_values if trace is EAGER else stale.read_all(module, trace)


def writable_fields(module: Node, name: str) -> Fields:
    """The dict that takes a write to `module.name`. Raises if the write would be lost."""
    scope, trace = local.scope, current_trace()
    if scope is None:
        if trace is EAGER or trace is module._objmod_home.trace():
            return module._objmod_values
    else:
        while id(module) in scope.aliases:
            scope.touched[id(module)] = module
            module = scope.aliases[id(module)].stand_in
        if trace is scope.owner(module):
            return scope.read(module)
    stale.forget(trace)
    raise MutationError(
        f"{label(module, name)} was assigned inside a plain JAX transform, which would lose "
        "the update.\nUse the matching objmod transform (om.filter_scan, om.filter_vmap, "
        "om.filter_jit, om.filter_grad, ...),\nor hand other libraries om.pure(module)."
    )


def write_all(writes: Iterable[tuple[Node, str, Any]]) -> None:
    """Set all the fields or, if one may not be set or Ctrl-C comes first, none."""
    checked = [(writable_fields(module, name), module, name, new) for module, name, new in writes]
    stores, replaced = [], []
    for fields, module, name, value in checked:
        if module._objmod_home.is_copy and arrays_of(value):
            lost_updates.note_write(module, name)
        if name == MARKS:
            marks_written[0] += 1
        if mode_switch_cache and {type(value), type(fields.get(name))} - ATOMS - array_types:
            mode_switch_cache.clear()
        is_removal = name == MARKS and value == NO_MARKS
        stores.append((fields.pop, name, None) if is_removal else (fields.__setitem__, name, value))
        replaced.append(fields.get(name))  # kept alive, since a finalizer is Python code
    # Python handles a signal only while it runs Python code, and this line runs none.
    list(itertools.starmap(operator.call, stores))
    if stale.watched:
        stale.note_writes(
            (module, name)
            for (fields, module, name, new), old in zip(checked, replaced, strict=True)
            if fields is module._objmod_values and new is not old
        )
