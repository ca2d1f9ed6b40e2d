"""How a module is shown: as a compact tree of text, or through treescope.

A repr is most needed when something is broken, so this walks the fields itself and checks
nothing, where `flatten` would refuse a bad value.
"""

import contextlib
import inspect
import itertools
import reprlib
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from objmod.core.base.errors import ObjmodError
from objmod.core.base.kinds import Buffer, Frozen, Kind, Param, default_kind
from objmod.core.base.node import MARKS, NO_MARKS, Fields, Node
from objmod.core.scopes.scope import Hidden, fields_of
from objmod.core.trees.foreign import untrained_by_nnx
from objmod.core.trees.messages import describe
from objmod.core.trees.methods import Method
from objmod.core.trees.tree import (
    Leaves,
    is_array,
    join,
    keyed_children,
    open_container,
    skeleton_leaves,
)

_WIDTH = 88
_DEEPEST = 24  # modules and containers inside one another
_MOST_READ = 1000  # items of one container
_MOST_SHOWN = 50  # of those, once equal neighbours are merged


class _Word(str):
    """Text in the place of a value."""

    __repr__ = str.__str__


def _fields(module: Node) -> Fields:
    try:
        return fields_of(module)
    except ObjmodError:  # an escaped tracer, or a scope that may not reach this module
        return module._objmod_values


def _shown_fields(module: Node) -> Fields:
    fields = _fields(module)
    names = [name for name, declared in module._objmod_fields.items() if declared.repr]
    shown = {name: fields.get(name, _Word("<unset>")) for name in names}
    return {name: _Word("<hidden>") if type(v) is Hidden else v for name, v in shown.items()}


def _static(value: Any) -> str:
    if inspect.isroutine(value) or (callable(value) and hasattr(value, "__name__")):
        return value.__name__
    return describe(value).replace("\n", " ")


def _constants(module: Node, name: str, path: str) -> set[str]:
    with contextlib.suppress(Exception):  # a broken value is shown all the same
        skeleton = Leaves().add(_fields(module)[name])
        if name not in module._objmod_for_numbers:
            return untrained_by_nnx(skeleton, path)
        return {at for leaf, _ in skeleton_leaves(skeleton, path) for at in (leaf, f"{leaf}.value")}
    return set()


class _Position(NamedTuple):
    """Where a value stands."""

    path: str = ""
    kind: type[Kind] | None = None  # declared by the nearest field above that declares one
    frozen: frozenset[str] = frozenset()  # the paths that the enclosing module has frozen
    ancestors: tuple[int, ...] = ()
    constants: frozenset[str] = frozenset()  # paths that hold no parameters; see `Layout`

    def below(self, parent: Any, key: Any) -> Self:
        return self._replace(path=join(self.path, key), ancestors=(*self.ancestors, id(parent)))

    def group(self, opening: str, items: Sequence[str], closing: str) -> str:
        line = f"{opening}{', '.join(items)}{closing}"
        if "\n" not in line and 2 * len(self.ancestors) + len(line) <= _WIDTH:
            return line
        body = textwrap.indent("".join(f"{item},\n" for item in items), "  ")
        return f"{opening}\n{body}{closing}"


class _Tree:
    def __init__(self) -> None:
        self.first_paths: dict[int, str] = {}

    def value(self, value: Any, position: _Position) -> str:
        try:
            if is_array(value):
                declared = Frozen if position.path in position.frozen else position.kind
                kind = declared or default_kind(value)
                kind = (
                    Buffer
                    if position.path in position.constants and issubclass(kind, Param)
                    else kind
                )
                return f"{kind.__name__}({describe(value)})"
            if isinstance(value, Node):
                return self.child(value, position)
            opened = open_container(value)
            return _static(value) if opened is None else self.container(value, *opened, position)
        except Exception:  # from someone else's __repr__ or pytree registration
            return f"<{type(value).__name__}>"

    def child(self, module: Node, position: _Position) -> str:
        name = type(module).__name__
        if id(module) in self.first_paths:
            link = "cycle to" if id(module) in position.ancestors else "tied to"
            return f"<{name}, {link} {self.first_paths[id(module)] or 'the root'}>"
        if len(position.ancestors) >= _DEEPEST:
            return f"{name}(...)"
        if type(module).__repr__.__qualname__ != "Module.__repr__":
            self.first_paths[id(module)] = position.path
            return repr(module)
        return self.module(module, position)

    def module(self, module: Node, position: _Position) -> str:
        self.first_paths[id(module)] = position.path
        marks = _fields(module).get(MARKS, NO_MARKS)
        frozen = frozenset(join(position.path, path) for path in marks.frozen)
        items = []
        for name, value in _shown_fields(module).items():
            if name in module._objmod_opaque and type(value) is not _Word:
                items.append(f"{name}=<opaque {type(value).__name__}>")
                continue
            kind = marks.kind or module._objmod_kinds.get(name) or position.kind
            inner = position.below(module, name)._replace(kind=kind, frozen=frozen)
            inner = inner._replace(
                constants=position.constants | _constants(module, name, inner.path)
            )
            items.append(f"{name}={self.value(value, inner)}")
        return position.group(f"{type(module).__name__}(", items, ")")

    def container(self, value: Any, form: Any, children: Sequence[Any], position: _Position) -> str:
        cls = type(value)
        if id(value) in position.ancestors or len(position.ancestors) >= _DEEPEST:
            return f"{cls.__name__}(...)"
        is_sequence = cls is list or cls is tuple
        most = _MOST_READ if is_sequence else _MOST_SHOWN
        read = itertools.islice(keyed_children(form, children), most)
        keyed = [(key, self.value(child, position.below(value, key))) for key, child in read]
        texts = [text for _, text in keyed]
        if form.tag is Method:
            return f"{texts[0]}.{value.__name__}"
        if is_sequence:
            items, shown = _merged(texts)
        else:
            items = [(f"{key!r}: " if cls is dict else _keyword(key)) + text for key, text in keyed]
            shown = len(items)
        if shown < len(children):
            items.append(f"... {len(children) - shown:,} more")
        if cls is tuple and len(children) == 1 and "\n" not in items[0]:
            return f"({items[0]},)"
        brackets = {list: "[]", tuple: "()", dict: "{}"}.get(cls, (f"{cls.__name__}(", ")"))
        return position.group(brackets[0], items, brackets[1])


def _keyword(key: Any) -> str:
    is_positional = isinstance(key, int) or key in ("", "func")  # "func" is a partial's function
    return "" if is_positional else f"{key}="


def _merged(texts: list[str]) -> tuple[list[str], int]:
    """The items with each run of equal layers or arrays as one, and how many they stand for."""
    items: list[tuple[str, int]] = []
    for text, run in itertools.groupby(texts):
        count = len(list(run))
        is_merged = count > 1 and count * len(text) > 40  # (3, 3) reads better as it is
        items += [(f"{count} x {text}", count)] if is_merged else [(text, 1)] * count
    items = items[:_MOST_SHOWN]
    return [text for text, _ in items], sum(count for _, count in items)


@reprlib.recursive_repr()  # a cycle may pass through a class's own __repr__
def render(module: Node) -> str:
    """A tree of classes, kinds, shapes and dtypes, without the arrays' values."""
    return _Tree().module(module, _Position())


def render_treescope(module: Node, path: str | None, subtree_renderer: Callable[..., Any]) -> Any:
    # Only treescope calls this, so it need not be installed.
    from treescope import formatting_util, repr_lib

    cls = type(module)
    color = formatting_util.color_from_string(cls.__qualname__)
    fields = _shown_fields(module)
    return repr_lib.render_object_constructor(cls, fields, path, subtree_renderer, color=color)
