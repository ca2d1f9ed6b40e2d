"""The second layer of a walk: the attributes of an object that it knows, as Python finds them."""

import abc
import functools
from collections.abc import Iterator
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callables import part_names
from objmod.core.closures.containers import Containers
from objmod.core.closures.flows import (
    MODULE,
    UNKNOWN,
    Arguments,
    Bound,
    Flow,
    Fresh,
    Super,
    Token,
    is_token,
)
from objmod.core.closures.links import CONTAINERS, UNBOUND, Link, namespace_source
from objmod.core.closures.values import has_state, is_leaf, is_numpy_object


def is_watched_class(cls: type) -> bool:
    """The user's classes, and our layers, whose methods users replace too."""
    return not is_trusted(cls) or (issubclass(cls, Node) and cls.__base__ not in (Node, object))


def is_special(name: Any) -> bool:
    return type(name) is str and name.startswith("__") and name.endswith("__")


def _has_descriptor(cls: type, name: str) -> bool:
    return any(hasattr(type(vars(base).get(name)), "__set__") for base in cls.__mro__)


class Attributes(Containers, abc.ABC):
    @abc.abstractmethod
    def call(self, callee: Any, arguments: Arguments, results: Flow) -> None: ...

    @abc.abstractmethod
    def unknown_attribute(self, token: Token, name: str, found: Flow) -> None: ...

    @abc.abstractmethod
    def fresh_attribute(self, fresh: Fresh, name: str, found: Flow) -> None: ...

    @abc.abstractmethod
    def assign_unknown_attribute(self, token: Token, name: str, is_count: bool) -> None: ...

    def attribute(self, holder: Any, name: str, found: Flow) -> None:
        if holder is UNKNOWN or holder is MODULE:
            self.unknown_attribute(holder, name, found)
        elif type(holder) is Fresh:
            self.fresh_attribute(holder, name, found)
        elif type(holder) is Super:
            self.inherited(holder.owner, name, found)
        elif is_token(holder) or is_leaf(holder):
            self.passed.add(holder)
            is_template = type(holder) is str and name.startswith("format")
            found.add(self.token(Bound, str.format, holder) if is_template else UNKNOWN)
            if is_numpy_object(holder) and not is_trusted(holder):
                self.from_instance(holder, name, found)
        elif name == "__dict__" and namespace_source(holder):
            found.add(self.namespace(holder))
        elif name == "__class__":
            found.add(self.watch(holder, links.TYPE))
        elif name == "__subclasses__" and issubclass(type(holder), type):
            self.passed.add(self.watch(holder, links.SUBCLASSES))
            found.add(UNKNOWN)
        elif issubclass(type(holder), type):
            if not self._from_class(holder, name, None, found) or is_special(name):
                found.add(UNKNOWN)
                if not self.special_methods(holder, name, found):  # those of its metaclass
                    self.call_special(holder, "__getattr__", (self.only(name),), found)
        else:
            self.from_instance(holder, name, found)

    def namespace(self, holder: Any) -> Any:
        source = namespace_source(holder)
        return self.watch(holder, source) if source else None

    def definitions(self, cls: type, name: str) -> Iterator[tuple[Any, Flow]]:
        """Each value of `name` in a class and its bases, with what code may find there."""
        for index, base in enumerate(cls.__mro__):
            is_present = name in vars(base)
            if is_watched_class(base) and (is_present or not is_trusted(base)):
                base = self.watch(cls, links.BASE, index) if index else base
                flow = self.read(link := self.link(self.namespace(base), links.ENTRY, name))
                yield from [] if link.value is UNBOUND else [(link.value, flow)]
            elif is_present:
                yield vars(base)[name], self.only(vars(base)[name])

    def watch_class_names(self, cls: type) -> None:
        """Notice when one of the user's classes among `cls` and its bases gains an attribute."""
        for index, base in enumerate(cls.__mro__):
            if not is_trusted(base):
                base = self.watch(cls, links.BASE, index) if index else base
                self.watch(self.namespace(base), links.LENGTH)

    def class_of(self, holder: Any) -> type:
        cls = type(holder)
        return self.watch(holder, links.TYPE) if is_watched_class(cls) else cls

    def _from_class(self, cls: type, name: str, owner: Any, found: Flow) -> bool:
        """Add the first definition, as `owner` gets it. Gives whether there is one."""
        for _, flow in self.definitions(cls, name):
            flow.each(lambda value: self.bind(value, cls, owner, found))
            return True
        return False

    def from_instance(self, holder: Any, name: str, found: Flow) -> None:
        cls = self.class_of(holder)
        if type(cls.__getattribute__) is FunctionType and not is_trusted(cls.__getattribute__):
            self.passed.add(holder)
            found.add(UNKNOWN)
        is_librarys_method = is_trusted(cls) and callable(getattr(cls, name, None))
        if is_librarys_method and not has_state(holder) and not issubclass(cls, ModuleType):
            self._from_class(cls, name, holder, found)  # such as `logger.info`
            return
        namespace, definition = self.namespace(holder), None
        if name in (namespace or ()) and not _has_descriptor(cls, name):
            self.watch_class_names(cls)  # a property that is added later would take precedence
        else:
            definition, _ = next(self.definitions(cls, name), (None, None))
        if namespace is not None and not hasattr(type(definition), "__set__"):
            link = self._own_attribute(namespace, name)
            self.read_entry(link).each(found.add)
            if link.value is not UNBOUND:
                return
        if not self._from_class(cls, name, holder, found):
            self._by_getattr(holder, name, found)

    def _own_attribute(self, namespace: Any, name: str) -> Link:
        is_plain = type(namespace) in (dict, MappingProxyType)
        return self.link(namespace, links.ENTRY if is_plain else links.RAW_ENTRY, name)

    def _by_getattr(self, holder: Any, name: str, found: Flow) -> None:
        found.add(UNKNOWN)
        if issubclass(type(holder), ModuleType):
            hook = self.link(self.namespace(holder), links.ENTRY, "__getattr__")
            self.call_each(self.read(hook), Arguments((self.only(name),)), found)
            return
        has_hook = self.call_special(holder, "__getattr__", (self.only(name),), found)
        if not has_hook and not has_state(holder):  # C code may make the attribute up
            self.passed.add(holder)

    def inherited(self, owner: Any, name: str, found: Flow) -> None:
        """Every definition, since which one `super()` means depends on the method that asks."""
        if is_token(owner):
            return self.attribute(owner, name, found)
        is_class = issubclass(type(owner), type)
        cls = owner if is_class else self.class_of(owner)
        for _, flow in self.definitions(cls, name):
            flow.each(lambda value: self.bind(value, cls, None if is_class else owner, found))

    def bind(self, value: Any, cls: type, owner: Any, found: Flow) -> None:
        """Add what a class's `value` is as an attribute of `owner`, or of the class if `None`."""
        kind, parts = type(value), part_names(value)
        if is_token(value) or not hasattr(kind, "__get__"):
            found.add(value)
        elif parts == ("_target",):  # a module's method
            self.part(value, "_target").each(lambda x: self.bind(x, cls, owner, found))
        elif issubclass(kind, staticmethod):
            self.part(value, "__func__").each(found.add)
        elif issubclass(kind, classmethod):
            self.part(value, "__func__").each(lambda x: found.add(self.token(Bound, x, cls)))
        elif owner is None and is_trusted(kind.__get__):
            found.add(value)
        elif is_trusted(kind.__get__) and issubclass(kind, (property, functools.cached_property)):
            self.call_each(self.part(value, parts[0]), Arguments((self.only(owner),)), found)
        elif kind is MemberDescriptorType and not is_token(owner):
            self.read(self.link(owner, links.SLOT, value)).each(found.add)
        elif callable(value) and is_trusted(kind):
            found.add(self.token(Bound, value, owner))
        else:
            found.add(UNKNOWN)
            self.passed.add(value)
            self.passed.add(cls if owner is None else owner)

    def part(self, wrapper: Any, name: str) -> Flow:
        if name == "_target":
            return self.read(self.link(wrapper, links.PROXYS_PART, type(wrapper)._target.__get__))
        return self.read(self.link(wrapper, links.PART, name))

    def call_each(self, callees: Flow, arguments: Arguments, results: Flow) -> None:
        callees.each(lambda callee: self.call(callee, arguments, results))

    def call_special(self, holder: Any, name: str, given: tuple[Flow, ...], results: Flow) -> bool:
        """Call a method as Python's own syntax does. Gives whether the class has one."""
        methods = self.flow()
        self.call_each(methods, Arguments(given), results)
        return self.special_methods(holder, name, methods)

    def special_methods(self, holder: Any, name: str, found: Flow) -> bool:
        return self._from_class(self.class_of(holder), name, holder, found)

    def assign_attribute(self, holder: Any, name: str, is_count: bool) -> None:
        if holder is UNKNOWN or holder is MODULE:
            self.assign_unknown_attribute(holder, name, is_count)
        if is_token(holder) or is_leaf(holder):
            return
        cls = self.class_of(holder)
        definition, _ = next(self.definitions(cls, name), (None, None))
        namespace = self.namespace(holder)
        if type(definition) is MemberDescriptorType:
            link = self.link(holder, links.SLOT, definition)
        elif namespace is None or hasattr(type(definition), "__set__"):
            self.passed.add(definition)
            self.passed.add(holder)
            return
        else:
            link = self._own_attribute(namespace, name)
        if not is_trusted(cls.__setattr__) or issubclass(cls, CONTAINERS):
            self.call_special(holder, "__setattr__", (self.only(name), self.unknown), self.passed)
        self.assign_link(link, is_count)
