"""Views: the modules that `stack[i]` gives.

A *view* is a module of the same class as its stacked *source*, whose fields are not stored. A read
takes one member of each of the source's arrays, and a write puts one back. All of that is in the
view's `__dict__`, so the rest of objmod treats it as any module: a transform gives it an overlay,
and the commit lands in the source.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax

from objmod.core.base.errors import BadValueError, StructureError
from objmod.core.base.node import Fields, Home, Node, blank, label, set_settings
from objmod.core.graphs.graph import add_field
from objmod.core.jax_internals.traces import EAGER, current_trace, under_trace
from objmod.core.modules.members import Index, members_of, with_members
from objmod.core.modules.watched_containers import watched
from objmod.core.scopes.scope import Scope, catch_up, fields_of, here, local, write_all
from objmod.core.scopes.slots import storable
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import Leaves, arrays_of, identical, is_array, map_leaves, with_arrays


class Position(NamedTuple):
    """Which member a view shows, and where it was asked for."""

    member: Index
    size: int
    home: Home
    scope: Scope | None
    mesh: Any


# So that `stack[0] is stack[0]`, as in a list.
live_views: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_set_dict = vars(Node)["__dict__"].__set__


def view_of(stacked: Any, index: Index, size: int) -> Any:
    """Member `index` of a tree of stacked modules and arrays, with a view for each module."""
    position = Position(index, size, here(), local.scope, jax.sharding.get_abstract_mesh())

    def show(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return _member(leaf, position, "Stack.blocks") if is_array(leaf) else leaf
        view = _view(leaf, position)
        view._objmod_values.is_whole_member = True
        return view

    return map_leaves(show, stacked)


def _view(source: Node, position: Position) -> Any:
    index = position.member
    key = id(source), index if isinstance(index, int) else (id(index),), position.home
    if (view := live_views.get(key)) is None:
        view = live_views[key] = blank(type(source), position.home)
        set_settings(view, source._objmod_settings)
        _set_dict(view, ViewFields(source, position))
    return view


def _member(array: Any, position: Position, name: str) -> Any:
    if array.shape[:1] != (position.size,):
        raise BadValueError(
            f"{name} is {describe(array)}, which has no axis for the {position.size} blocks of its "
            "Stack.\nPass a module that the blocks share to each call instead: stack(x, module)."
        )
    return members_of(array, position.member)


class ViewFields(MutableMapping[str, Any], dict[str, Any]):  # pyright: ignore
    """A view's fields. Only a `dict` can be a `__dict__`, but this one stays empty."""

    def __init__(self, source: Node, position: Position):
        self.source, self.position = source, position
        self.is_whole_member = False  # and not a child of one
        # For each field, what was last shown for each array or module of the source, by its id.
        self._shown: dict[str, dict[int, tuple[Callable[[], Any], Any]]] = {}

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[Fields]:
        """The source's fields where the view was made, which an inner transform starts from."""
        _, _, home, scope, mesh = self.position
        trace = home.trace()
        while scope is not None and scope.trace is None:  # the view has outlived this scope
            scope, trace = scope.parent, None
        trace = trace or (scope.trace if scope else EAGER)
        with contextlib.ExitStack() as stack:
            if local.scope is not scope or current_trace() is not trace:
                stack.callback(setattr, local, "scope", local.scope)
                local.scope = scope
                stack.enter_context(under_trace(trace))
                if jax.sharding.get_abstract_mesh() != mesh:
                    stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            if scope is None and trace is EAGER:
                catch_up(self.source)
                yield self.source._objmod_values  # jit would take `fields_of` for another thread
            else:
                yield fields_of(self.source)

    def _read(self, name: str, stacked: Any) -> Any:
        if name in self.source._objmod_opaque:
            return stacked
        earlier, shown = self._shown.get(name, {}), {}

        def show(leaf: Any) -> Any:
            if not is_array(leaf) and not isinstance(leaf, Node):
                return leaf
            reference, member = earlier.get(id(leaf), (None, None))
            if reference is None or reference() is not leaf:
                if isinstance(leaf, Node):
                    member = _view(leaf, self.position)
                else:
                    member = _member(leaf, self.position, label(self.source, name))
            shown[id(leaf)] = _reference(leaf), member
            return member

        value = map_leaves(show, stacked)
        self._shown[name] = shown
        return value

    def _plain(self, name: str) -> Any:
        with self._at_home() as fields:
            return self._read(name, fields[name])

    def copy(self) -> Fields:
        with self._at_home() as fields:
            return {name: self._read(name, value) for name, value in fields.items()}

    def __getitem__(self, name: str) -> Any:
        value = self._plain(name)
        if name in self.source._objmod_opaque:
            return value
        return watched(
            value,
            label(self.source, name),
            lambda edit: self.__setitem__(name, edit(self._plain(name))),
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            raise uneven_error(self.source, name)
        before, after = Leaves(), Leaves()
        old = add_field(before, self.source, {name: self._plain(name)}, name)
        is_alike = old == add_field(after, self.source, {name: value}, name)
        arrays = [*map(storable, after.arrays)]
        if not (is_alike and identical(before.modules, after.modules)):
            raise uneven_error(self.source, name, is_child=bool(before.modules and after.modules))
        if _types(before.arrays) != _types(arrays):
            raise uneven_error(self.source, name)
        if identical(before.arrays, arrays):
            return
        stacked = fields_of(self.source)[name]
        written = [
            whole if new is was else with_members(whole, self.position.member, new)
            for whole, was, new in zip(arrays_of(stacked), before.arrays, arrays, strict=True)
        ]
        write_all([(self.source, name, with_arrays(stacked, iter(written)))])
        pairs = zip(written, arrays, strict=True)
        self._shown[name] |= {id(whole): (_reference(whole), new) for whole, new in pairs}

    def __delitem__(self, name: str) -> None:
        raise uneven_error(self.source, name)

    def _names(self) -> list[str]:
        with self._at_home() as fields:
            return [*fields]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __repr__(self) -> str:
        return repr(self.copy())


def _reference(leaf: Any) -> Callable[[], Any]:
    """Weak where it can be, so that a view keeps no old copy of the whole stack alive."""
    return (lambda: leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else weakref.ref(leaf)


def _types(arrays: Sequence[Any]) -> list[Any]:
    return [(array.shape, array.dtype) for array in arrays]


def uneven_error(module: Node, name: str, *, is_child: bool = False) -> StructureError:
    fix = "To copy a child's arrays, use om.update(child, new).\n" * is_child
    return StructureError(
        f"{label(module, name)} cannot be changed in one block of a Stack, since the blocks share "
        f"their structure, shapes, dtypes, static values and mode.\n{fix}Make the change on "
        "stack.blocks, as in stack.blocks.eval(), or on a copy: om.take(stack.blocks, i)."
    )


def as_view(module: Any) -> ViewFields | None:
    """The fields of `module`, if it is a view."""
    fields = module._objmod_values if isinstance(module, Node) else None
    return fields if isinstance(fields, ViewFields) else None


def address_of(module: Node) -> tuple[Node, list[Index]]:
    """The module that stores the arrays of `module`, and the indices that lead from it."""
    indices = []
    while (view := as_view(module)) is not None:
        module, indices = view.source, [view.position.member, *indices]
    return module, indices
