"""What a module is made of, for the code below `Module` that stores and walks it.

A *node* is a module seen as a dict of fields. Its *marks* are facts about single arrays that
belong to the instance rather than the class. Its *home* is where it was made.
"""

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeAlias

from objmod.core.base.kinds import Kind
from objmod.core.base.pickling import pickled_as

Fields: TypeAlias = dict[str, Any]
FieldId: TypeAlias = tuple[int, str]  # the id of a module, and the name of a field

# Marks are stored as one more field, so whatever copies or checks fields covers them too.
MARKS = "__marks__"


@pickled_as("Marks")
@dataclasses.dataclass(frozen=True)
class Marks:
    """`frozen` and `places` hold paths from the module, such as "weight" or "taps.0"."""

    frozen: frozenset[str] = frozenset()
    places: frozenset[str] = frozenset()  # where `jax.tree.map` put a non-array for an array
    kind: type[Kind] | None = None
    # From `om.annotate`: a path, its array's rank then, and a spec.
    specs: frozenset[tuple[str, int, Any]] = frozenset()


NO_MARKS = Marks()


# By field and then by path, the text of each number that a constructor left; see `settings.py`.
# Copies of a module share one, so it is replaced and never edited.
Settings: TypeAlias = Mapping[str, Mapping[str, str]]
NO_SETTINGS: Settings = {}


class Home(NamedTuple):
    trace: Callable[[], Any]  # a weak reference, so that a module keeps no trace alive
    scope: object | None  # the `id_object` of the scope that was open
    is_copy: bool = False  # made by a plain JAX transform, which will not hand writes back
    original: Callable[[], Any] | None = None  # a weak reference to what it stands in for


@pickled_as("Node")
class Node:
    __slots__ = ("__dict__", "__weakref__", "_objmod_home", "_objmod_loans", "_objmod_settings")

    _objmod_home: Home
    _objmod_loans: dict[str, Any]  # unset in most modules; see `shifts.py`
    _objmod_settings: Settings
    _objmod_values: Fields  # the real `__dict__`, whatever scope is open
    _objmod_fields: ClassVar[dict[str, dataclasses.Field[Any]]] = {}
    _objmod_kinds: ClassVar[dict[str, type[Kind]]] = {}
    _objmod_kindless: ClassVar[frozenset[str]] = frozenset()  # no kind and no converter
    _objmod_takes_atoms: ClassVar[frozenset[str]] = frozenset()  # of those, all but for arrays
    _objmod_rules: ClassVar[dict[str, Any]] = {}  # see `declarations.Rule`
    _objmod_opaque: ClassVar[frozenset[str]] = frozenset()
    _objmod_for_numbers: ClassVar[frozenset[str]] = frozenset()  # annotated so, and with no kind
    # Called with a copy of such a module, and the structure and the modules that it is among.
    _objmod_when_copied: ClassVar[Any] = None
    _objmod_is_shared_array: ClassVar[bool] = False  # true of `om.Shared`


Node._objmod_values = vars(Node)["__dict__"]
values_of = attrgetter("_objmod_values")
_set_home = vars(Node)["_objmod_home"].__set__
set_settings = vars(Node)["_objmod_settings"].__set__


def blank(cls: type[Any], home: Home) -> Any:
    """An instance of `cls` with no fields; none of the class's own code runs."""
    node = object.__new__(cls)
    _set_home(node, home)
    set_settings(node, NO_SETTINGS)
    return node


def open_fields(node: Node, fields: Fields) -> Fields:
    """The fields that objmod looks inside: all but the opaque ones."""
    return {name: value for name, value in fields.items() if name not in node._objmod_opaque}


def label(node: Node, name: str) -> str:
    cls = type(node).__name__
    return f"{cls} (its frozen or annotated parts)" if name == MARKS else f"{cls}.{name}"
