"""The fifth layer of a walk: calls of wrappers, of classes and of trusted libraries."""

import abc
import dataclasses
import functools
import operator
import re
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callables import layers_of, part_names
from objmod.core.closures.crowds import CONSTRUCTORS, SHOWING, Instances
from objmod.core.closures.flows import (
    ANY_ARGUMENTS,
    MODULE,
    UNKNOWN,
    Applied,
    Arguments,
    Bound,
    Flow,
    Fresh,
    Inner,
    Token,
    is_token,
)
from objmod.core.closures.links import UNBOUND
from objmod.core.closures.passing import Passing
from objmod.core.closures.values import has_state, is_container, is_leaf

_LOGGING = frozenset({"append", "appendleft", "extend", "extendleft", "add"})
_EDITING = _LOGGING | {
    *("insert", "pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse"),
    *("rotate", "update", "setdefault", "move_to_end", "__setitem__", "__delitem__"),
}
# Their functions read attributes that the calling code does not name.
_REFLECTING_MODULES = "dataclasses", "copy", "pickle", "_pickle", "json", "inspect", "pprint"
_REFLECTING = operator.attrgetter, operator.methodcaller, dir
_FIELD_IN_TEMPLATE = re.compile(r"\{\w*[.\[]")


class Calls(Passing):
    def __init__(self) -> None:
        super().__init__()
        self.edits_unknown = False  # the code edits a container that may be any of those passed on
        self._deeply_read = self.flow()
        self._deeply_read.each(self._read_deeply)
        self._made: set[Any] = set()

    @abc.abstractmethod
    def call_modelled(self, callee: Any, arguments: Arguments, results: Flow) -> bool:
        """Call a builtin whose effect is known. Gives whether `callee` is one."""

    @abc.abstractmethod
    def enter(
        self, function: FunctionType | Inner, arguments: Arguments, results: Flow
    ) -> None: ...

    def call(self, callee: Any, arguments: Arguments, results: Flow) -> None:
        cls = type(callee)
        if (made := (id(callee), arguments, results)) in self._made:
            return
        self._made.add(made)
        if cls is Inner or (cls is FunctionType and not is_trusted(callee)):
            self.enter(callee, arguments, results)
        elif cls is Bound:
            self._call_method(callee.function, callee.owner, arguments, results)
        elif cls is Applied:
            self.call(callee.function, callee.arguments.followed_by(arguments), results)
        elif is_token(callee) or is_leaf(callee):
            self.call_unread(UNKNOWN, arguments, results)
        elif self.call_modelled(callee, arguments, results):
            return
        elif issubclass(cls, type):
            self._construct(callee, arguments, results)
        elif (parts := part_names(callee)) and parts != ("__wrapped__",):
            self._call_wrapper(callee, parts, arguments, results)
        elif cls is BuiltinFunctionType and _is_method_of_state(callee):
            owner = self.part(callee, "__self__")
            owner.each(lambda owner: self._call_builtin(callee.__name__, owner, arguments, results))
        elif is_trusted(callee):
            self._call_library(callee, arguments, results)
        else:
            methods = self.flow()
            self.call_each(methods, arguments, results)
            self.special_methods(callee, "__call__", methods)

    def call_unread(self, callee: Any, arguments: Arguments, results: Flow) -> None:
        results.add(UNKNOWN)
        self.passed.add(callee)
        for flow in arguments.flows:
            flow.each(self.passed.add)

    def _call_library(self, callee: Any, arguments: Arguments, results: Flow) -> None:
        is_named = isinstance(callee, FunctionType | BuiltinFunctionType | type)
        is_reflecting = is_named and str(callee.__module__).partition(".")[0] in _REFLECTING_MODULES
        reads_any_object = any(x is callee or x is type(callee) for x in _REFLECTING)
        if reads_any_object or (is_reflecting and arguments.is_partial):
            self._deeply_read.add(UNKNOWN)
        for flow in arguments.flows if is_reflecting else ():
            flow.each(self._deeply_read.add)
        if callee is dataclasses.replace:
            self.may_construct()
        self.search(callee)
        self.call_unread(callee, arguments, results)

    def _read_deeply(self, value: Any) -> None:
        """As `dataclasses.asdict` does."""
        self.passed.add(value)
        if value is UNKNOWN or value is MODULE:
            self.reflects_deeply(value, self._deeply_read)
        elif is_container(value) or has_state(value):
            for flow in self.everything_in(value) if is_container(value) else [self.data_in(value)]:
                flow.each(lambda item: item is UNKNOWN or self._deeply_read.add(item))

    def _call_wrapper(self, wrapper: Any, parts: Any, arguments: Arguments, results: Flow) -> None:
        inner = self.part(wrapper, parts[0])
        if parts[-1] == "__self__":
            owners = self.part(wrapper, "__self__")
            inner.each(lambda f: owners.each(lambda x: self._call_method(f, x, arguments, results)))
        elif issubclass(type(wrapper), functools.partial):
            keywords = self.watch(wrapper, links.PART, "keywords")
            self.members(names := self.watch(keywords, links.ITERATED))
            given = [(name, self.read(self.link(keywords, links.ENTRY, name))) for name in names]
            held = self.watch(wrapper, links.PART, "args")
            first = [self.unknown] * len(held) if is_leaf(held) else self.members(held)
            arguments = arguments._replace(keywords=(*given, *arguments.keywords))
            self.call_each(inner, arguments.after(*first), results)
        else:  # a transform of ours hands its static arguments on as they are
            is_transform = parts[0] in ("_fn", "_target", "model")
            self.call_each(inner, arguments if is_transform else ANY_ARGUMENTS, self.passed)
            for name in parts[1:]:
                self.part(wrapper, name).each(self.passed.add)
            self.call_unread(UNKNOWN, ANY_ARGUMENTS if is_transform else arguments, results)

    def _call_method(self, function: Any, owner: Any, arguments: Arguments, results: Flow) -> None:
        if is_trusted(function) and not hasattr(type(function), "_objmod_parts"):
            self.search(function)
            if all(map(is_trusted, layers_of(function))):
                self._call_builtin(getattr(function, "__name__", ""), owner, arguments, results)
            else:  # a library's decorator around the user's method, which the search has found
                self.call_unread(owner, arguments, results)
        else:
            self.call(function, arguments.after(self.only(owner)), results)

    def _call_builtin(self, name: str, owner: Any, arguments: Arguments, results: Flow) -> None:
        """A method whose code is not read."""
        given = arguments.positional
        if is_container(owner) and name in _LOGGING:
            self.log_to(owner)
            owner = UNKNOWN
        elif is_container(owner) and name in ("get", "__getitem__") and given:
            given[0].each(lambda key: self.read_item(owner, key, results))
            for default in given[1:]:
                default.each(results.add)
            if name == "get" and len(given) == 1:
                results.add(None)
            return
        elif is_container(owner) and name in _EDITING:
            self.edit(owner)
        elif type(owner) is str:
            use = self._deeply_read.add if _FIELD_IN_TEMPLATE.search(owner) else self.show
            for flow in arguments.flows:
                flow.each(use)
        elif name in ("__getattribute__", "__setattr__") and given and not is_token(owner):
            act = self.get_by_name if name == "__getattribute__" else self.set_by_name
            given[0].each(lambda name: act(owner, name, results))
        elif has_state(owner) and not is_container(owner):
            self.data_in(owner).each(self.passed.add)
        self.call_unread(owner, arguments, results)

    def _construct(self, cls: type, arguments: Arguments, results: Flow) -> None:
        if is_trusted(cls):
            return self._call_library(cls, arguments, results)
        self.call_unread(UNKNOWN, arguments, results)
        self.join_instances(cls)
        if not is_trusted(type(cls).__call__):  # a metaclass may give any object, as a singleton's
            self.special_methods(cls, "__call__", methods := self.flow())
            self.call_each(methods, arguments._replace(is_partial=True), results)
        for name in CONSTRUCTORS:
            self.member_attribute(Instances(cls, self.token(Fresh, cls)), name, self.passed)
        for field in getattr(cls, "__dataclass_fields__", {}).values():
            self.passed.add(field.default_factory)

    def join_instances(self, cls: type) -> None:
        is_module = hasattr(cls, "_objmod_fields")
        member = Instances(cls, MODULE if is_module else UNKNOWN)
        self.join(self.module_crowd if is_module else self.objects, member)

    def may_construct(self) -> None:
        """The code may make a new object of an unknown one's class."""
        for crowd in self.crowds_of(UNKNOWN):
            self.call_each(crowd.classes, ANY_ARGUMENTS, self.passed)

    def unknown_attribute(self, token: Token, name: str, found: Flow) -> None:
        super().unknown_attribute(token, name, found)
        self.edits_unknown |= token is UNKNOWN and name in _EDITING
        if name == "__class__":
            self.may_construct()

    def read_item(self, container: Any, key: Any, found: Flow) -> None:
        link = self.entry(container, key)
        if link is None:
            self.call_unread(container, Arguments((self.only(key),)), found)
            return
        self.read_entry(link).each(found.add)
        if link.value is UNBOUND and type(container) is not dict:  # it may make the item up
            found.add(UNKNOWN)
            self.call_special(container, "__missing__", (self.only(key),), found)

    def show(self, value: Any) -> None:
        self.passed.add(value)
        for name in SHOWING if value is UNKNOWN or value is MODULE or has_state(value) else ():
            methods = self.flow()
            self.attribute(value, name, methods)
            self.call_each(methods, ANY_ARGUMENTS, self.passed)

    def get_by_name(self, holder: Any, name: Any, found: Flow) -> None:
        if type(name) is str:
            self.attribute(holder, name, found)
        else:
            self.every_attribute(holder).each(found.add)

    def set_by_name(self, holder: Any, name: Any, _: Flow) -> None:
        if type(name) is str:
            self.assign_attribute(holder, name, False)
        elif holder is not MODULE:
            self.every_attribute(holder).each(self.passed.add)


def _is_method_of_state(builtin: Any) -> bool:
    """Whether it is such as `log.append`, and not such as `math.sin`."""
    return builtin.__self__ is not None and not isinstance(builtin.__self__, ModuleType | type)
