"""The third layer of a walk: the attributes of objects that it has lost sight of.

Once an object is *passed on*, as to a library or into a list, the code may get it back anywhere. It
then joins a *crowd*, and has each attribute watched that the code reads of any unknown object.
Modules have a crowd of their own, so that `self.step` in a module says nothing about a trainer.
"""

import functools
import itertools
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from objmod.core.closures import links
from objmod.core.closures.attributes import Attributes, is_special, is_watched_class
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.bytecode import names_used
from objmod.core.closures.flows import (
    MODULE,
    UNKNOWN,
    Flow,
    Fresh,
    Token,
    is_token,
)
from objmod.core.closures.values import is_leaf

CONSTRUCTORS = "__new__", "__init__", "__post_init__", "__check_init__"
SHOWING = "__format__", "__str__", "__repr__"
# Python calls any other special method without naming it.
_CALLED_BY_NAME = {
    *(*CONSTRUCTORS, *SHOWING, "__annotate_func__", "__del__", "__init_subclass__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__treescope_repr__"),
}
_CALLED_BY_JAX = "tree_flatten", "tree_flatten_with_keys", "tree_unflatten"


class Instances(NamedTuple):
    """In a crowd, the instances of a class. Its methods get `owner` as `self`."""

    cls: type
    owner: Token


class Crowd:
    def __init__(self, fields: Flow, instances: Flow, classes: Flow) -> None:
        self.members: list[Any] = []
        self.instances = instances  # the members that are not classes
        self.classes = classes  # of all the members
        self.fields = fields  # the values in modules' opaque fields
        self.read: dict[str, Flow] = {}  # what each attribute may be, of any member
        self.written: dict[str, bool] = {}  # the attributes assigned, and if only by adding
        self.reflected: Flow | None = None  # what any attribute may be, once code has asked


class Crowds(Attributes):
    def __init__(self) -> None:
        super().__init__()
        self.objects, self.module_crowd = [
            Crowd(self.flow(), self.flow(), self.flow()) for _ in range(2)
        ]
        self._joined: set[tuple[bool, int]] = set()
        self._reflected: dict[tuple[bool, int], Flow] = {}
        for name in _CALLED_BY_JAX:
            self.crowd_attribute(self.objects, name).each(self.passed.add)

    def crowds_of(self, token: Any) -> list[Crowd]:
        return [self.module_crowd] if token is MODULE else [self.module_crowd, self.objects]

    def unknown_attribute(self, token: Token, name: str, found: Flow) -> None:
        found.add(UNKNOWN)
        for crowd in self.crowds_of(token):
            self.crowd_attribute(crowd, name).each(found.add)

    def fresh_attribute(self, fresh: Fresh, name: str, found: Flow) -> None:
        found.add(UNKNOWN)
        self.member_attribute(Instances(fresh.cls, fresh), name, found)

    def assign_unknown_attribute(self, token: Token, name: str, is_count: bool) -> None:
        for crowd in self.crowds_of(token):
            if crowd.written.get(name, True):
                crowd.written[name] = is_count
                for member in [*crowd.members]:
                    self._assign_member(member, name, is_count)

    def crowd_attribute(self, crowd: Crowd, name: str) -> Flow:
        if name not in crowd.read:
            crowd.read[name] = found = self.flow()
            for member in [*crowd.members]:
                self.member_attribute(member, name, found)
            if name == "__dict__":
                self.crowd_reflection(crowd).each(self.passed.add)
        return crowd.read[name]

    def crowd_reflection(self, crowd: Crowd) -> Flow:
        if crowd.reflected is None:
            crowd.reflected = self.flow()
            crowd.fields.each(crowd.reflected.add)
            for member in [*crowd.members]:
                self.every_attribute(member).each(crowd.reflected.add)
        return crowd.reflected

    def reflects_deeply(self, token: Any, found: Flow) -> None:
        for crowd in self.crowds_of(token):
            crowd.fields.each(found.add)
            crowd.instances.each(found.add)

    def member_attribute(self, member: Any, name: str, found: Flow) -> None:
        """An absent attribute needs no link, since each member's set of names is watched."""
        if type(member) is Instances:
            cls, owner = member
            if name not in getattr(cls, "_objmod_fields", ()) and _is_defined(cls, name):
                for _, flow in self.definitions(cls, name):
                    flow.each(lambda value: self.bind(value, cls, owner, found))
        elif issubclass(type(member), type):
            if _is_defined(member, name):
                self.inherited(member, name, found)
        elif name in (self.namespace(member) or ()):
            self.from_instance(member, name, found)
        elif _is_defined(type(member), name):
            self.inherited(member, name, found)

    def _assign_member(self, member: Any, name: str, is_count: bool) -> None:
        if type(member) is not Instances:
            self.assign_attribute(member, name, is_count)
        elif isinstance(getattr(member.cls, name, None), property):
            self.passed.add(next(self.definitions(member.cls, name))[0])

    def join(self, crowd: Crowd, member: Any) -> None:
        if (key := _key_of(member)) in self._joined:
            return
        self._joined.add(key)
        crowd.members.append(member)
        crowd.classes.add(_class_of(member))
        if _is_instance(member):
            crowd.instances.add(member)
            self.class_of(member)
            if (namespace := self.namespace(member)) is not None:
                self.members(self.watch(namespace, self.keys(namespace).source))
        if not issubclass(type(member), type):
            for name in self._called_unnamed(_class_of(member)):
                self.member_attribute(member, name, self.passed)
        for name, found in [*crowd.read.items()]:
            self.member_attribute(member, name, found)
        for name, is_count in [*crowd.written.items()]:
            self._assign_member(member, name, is_count)
        if crowd.reflected is not None:
            self.every_attribute(member).each(crowd.reflected.add)

    def _called_unnamed(self, cls: type) -> list[str]:
        """The methods that Python or a library's base class may call, unnamed by the user."""
        names, trusted = [], [base for base in cls.__mro__[:-1] if is_trusted(base)]
        self.watch_class_names(cls)
        for base in cls.__mro__:
            if is_trusted(base):
                if is_watched_class(base):
                    names.append("__call__")
                    self._layers_read(base)
                continue
            for name, value in [*vars(base).items()]:
                is_method = hasattr(type(value), "__get__") and name not in _CALLED_BY_NAME
                is_override = any(name in vars(other) for other in trusted)
                is_called = callable(value) if is_special(name) else is_override
                names += [name] if is_method and is_called else []
        return names

    def _layers_read(self, layer: type) -> None:
        for name in _names_in_layer(layer):
            self.crowd_attribute(self.module_crowd, name).each(self.passed.add)

    def every_attribute(self, holder: Any) -> Flow:
        """For code that computes a name, as with `getattr` or `vars`."""
        if (key := _key_of(holder)) in self._reflected:
            return self._reflected[key]
        self._reflected[key] = found = self.flow([UNKNOWN])
        if holder is UNKNOWN or holder is MODULE or type(holder) is Fresh:
            for crowd in self.crowds_of(holder):
                self.crowd_reflection(crowd).each(found.add)
        elif not is_token(holder) and not is_leaf(holder):
            bases = [base for base in _class_of(holder).__mro__ if not is_trusted(base)]
            names = [name for base in bases for name in vars(base)]
            if type(holder) is not Instances:
                self.passed.add(holder)
                self.call_special(holder, "__getattr__", (self.unknown,), found)
                names += [*(self.namespace(holder) or ())] if _is_instance(holder) else []
            for name in itertools.filterfalse(is_special, names):
                self.member_attribute(holder, name, found)
        return found

    def data_in(self, holder: Any) -> Flow:
        """For a library that reads all of an object's state, but calls none of its methods."""
        found = self.flow()
        if (namespace := self.namespace(holder)) is not None:
            for flow in self.everything_in(namespace):
                flow.each(found.add)
        for base in type(holder).__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    self.read(self.link(holder, links.SLOT, slot)).each(found.add)
        return found


def _is_instance(member: Any) -> bool:
    return type(member) is not Instances and not issubclass(type(member), type)


def _class_of(member: Any) -> Any:
    if _is_instance(member):
        return type(member)
    return member.cls if type(member) is Instances else member


def _key_of(member: Any) -> tuple[bool, int]:
    is_instances = type(member) is Instances
    return is_instances, id(member.cls if is_instances else member)


@functools.cache
def _names_in_layer(cls: type) -> list[str]:
    """The attributes that one of our layers reads, as `nn.RNN` does a cell's `initial_state`."""
    functions = [x for x in vars(cls).values() if isinstance(x, FunctionType)]
    codes = [x.__code__ for x in functions if x.__name__ not in CONSTRUCTORS]
    found = [name for code in codes for name in names_used(code, "LOAD_ATTR", "LOAD_METHOD")]
    return [name for name in found if not is_special(name)] if "__call__" in vars(cls) else []


def _is_defined(cls: type, name: str) -> bool:
    """Whether it is defined where it is watched. A trusted method reads nothing that matters."""
    return any(name in vars(base) for base in cls.__mro__ if is_watched_class(base))
