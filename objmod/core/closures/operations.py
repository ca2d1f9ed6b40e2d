"""The sixth layer of a walk: what Python's own syntax and builtins read of a value."""

import functools
import importlib
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import jax
from jax.experimental import io_callback

from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.calls import Calls
from objmod.core.closures.flows import (
    MODULE,
    UNKNOWN,
    Applied,
    Arguments,
    Flow,
    Super,
    is_token,
)
from objmod.core.closures.links import CONTAINERS
from objmod.core.closures.values import has_state, is_container, is_key, is_leaf, is_record

_CALLBACKS = jax.debug.callback, jax.pure_callback, io_callback

_builtins: dict[int, Callable[..., None]] = {}


def _models(*functions: Any) -> Callable[[Any], Any]:
    def register(model: Any) -> Any:
        _builtins.update((id(function), model) for function in functions)
        return model

    return register


class Operations(Calls):
    uses_ids = False  # the code calls `id` on what may be a module

    def call_modelled(self, callee: Any, arguments: Arguments, results: Flow) -> bool:
        if callee is functools.partial and arguments.positional and not arguments.is_partial:
            self._apply(arguments, results)
            return True
        if model := _builtins.get(id(callee)):
            for _, flow in arguments.keywords:
                flow.each(self.passed.add)
            given = [*arguments.positional, *[self.unknown] * 3 * arguments.is_partial]
            model(self, callee, given, results)
        return model is not None

    def subscript(self, container: Any, key: Any, found: Flow) -> None:
        if issubclass(type(container), type):
            self.attribute(container, "__class_getitem__", methods := self.flow())
            self.call_each(methods, Arguments((self.only(key),)), found)
            self.call_special(container, "__getitem__", (self.only(key),), found)
        elif is_token(container) or is_leaf(container):
            self.call_unread(container, Arguments((self.only(key),)), found)
        elif type(container) in (*CONTAINERS, MappingProxyType):
            self.read_item(container, key, found)
        elif not self.call_special(container, "__getitem__", (self.only(key),), found):
            self.call_unread(container, Arguments((self.only(key),)), found)

    def assign_item(self, container: Any, key: Any, is_count: bool) -> None:
        self.passed.add(key)
        self.edits_unknown |= container is UNKNOWN
        is_plain = is_trusted(getattr(type(container), "__setitem__", None))
        if not is_container(container) or not is_plain:
            self.passed.add(container)
            if has_state(container):
                self.data_in(container).each(self.passed.add)
            return
        self.edited.add(id(container))
        if (link := self.entry(container, key)) is not None:
            return self.assign_link(link, is_count)
        self.edit(container)
        if is_count:
            self.open(container)
        else:
            self.passed.add(container)

    def iterate(self, iterated: Any, found: Flow) -> None:
        if type(iterated) not in CONTAINERS or is_leaf(iterated):
            return self.call_unread(iterated, Arguments(), found)
        if type(iterated) is dict and not links.is_data(iterated):
            flows = self.members(self.watch(iterated, links.ITERATED))
        else:
            flows = self.everything_in(iterated)
        for flow in flows:
            flow.each(found.add)
        self.from_container(iterated, found)

    def compare(self, value: Any) -> None:
        self.passed.add(value)
        if is_record(value):
            self.data_in(value).each(self.passed.add)

    def contain(self, container: Any, key: Any) -> None:
        is_hashed = type(container) in (dict, set, frozenset)
        if is_hashed and is_key(key):
            self.watch(container, links.HAS, key)
        elif type(container) is dict and not links.is_data(container):
            self.passed.add(self.watch(container, links.ITERATED))
            self.passed.add(key)
        elif is_token(container) or not self.call_special(
            container, "__contains__", (self.only(key),), self.passed
        ):
            self.call_unread(container, Arguments((self.only(key),)), self.passed)

    def measure(self, value: Any) -> None:
        """As `len(value)` and `if value:` do."""
        if is_container(value):
            self.length(value).is_watched = True
        elif not is_token(value) and not is_leaf(value):
            for name in ("__bool__", "__len__"):
                self.call_special(value, name, (), self.passed)

    def identify(self, value: Any) -> None:
        if not is_token(value):
            self.identified.add(id(value))

    # Python's builtins, and a few more

    @_models(getattr, hasattr, setattr, delattr)
    def _by_name(self, builtin: Any, given: list[Flow], results: Flow) -> None:
        act = self.get_by_name if builtin in (getattr, hasattr) else self.set_by_name
        found = results if builtin is getattr else self.flow()
        holders, names, *others = [*given, self.unknown, self.unknown][: max(2, len(given))]
        holders.each(lambda holder: names.each(lambda name: act(holder, name, found)))
        for other in others:
            other.each(results.add if builtin is getattr else self.passed.add)
        if builtin is not getattr:
            results.add(UNKNOWN)

    @_models(vars)
    def _vars(self, _: Any, given: list[Flow], results: Flow) -> None:
        for holders in given[:1]:
            holders.each(lambda holder: self.attribute(holder, "__dict__", results))

    @_models(len, bool)
    def _len(self, _: Any, given: list[Flow], results: Flow) -> None:
        results.add(UNKNOWN)
        for values in given[:1]:
            values.each(self.measure)

    @_models(isinstance, issubclass, callable)
    def _isinstance(self, _: Any, __: list[Flow], results: Flow) -> None:
        results.add(UNKNOWN)  # the class of each link's value is checked anyway

    @_models(id)
    def _id(self, _: Any, given: list[Flow], results: Flow) -> None:
        def note(value: Any) -> None:
            self.uses_ids |= value is UNKNOWN or value is MODULE
            self.identify(value)

        results.add(UNKNOWN)
        for values in given[:1]:
            values.each(note)

    @_models(str, repr, format)
    def _str(self, _: Any, given: list[Flow], results: Flow) -> None:
        results.add(UNKNOWN)
        for values in given[:1]:
            values.each(self.show)

    @_models(importlib.import_module)
    def _import(self, function: Any, given: list[Flow], results: Flow) -> None:
        def find(name: Any) -> None:
            if type(name) is str:
                self.read(self.link(function, links.IMPORTED, name)).each(results.add)
            else:
                self.passed.add(name)

        results.add(UNKNOWN)
        for names in given[:1]:
            names.each(find)

    @_models(super)
    def _super(self, _: Any, given: list[Flow], results: Flow) -> None:
        for owners in given[1:2]:
            owners.each(lambda owner: results.add(self.token(Super, owner)))

    def _apply(self, arguments: Arguments, results: Flow) -> None:
        """A call of `functools.partial`. One of another is not followed, as that may not end."""
        functions, *given = arguments.positional
        held = arguments._replace(positional=tuple(given))

        def apply(function: Any) -> None:
            if type(function) is Applied:
                self.call_unread(function, held, results)
            else:
                results.add(self.token(Applied, function, held))

        functions.each(apply)

    @_models(type)
    def _type(self, _: Any, given: list[Flow], results: Flow) -> None:
        if len(given) == 1:
            given[0].each(lambda value: self.attribute(value, "__class__", results))
        else:
            self.call_unread(UNKNOWN, Arguments(tuple(given)), results)

    @_models(*_CALLBACKS)
    def _callback(self, _: Any, given: list[Flow], results: Flow) -> None:
        """The function runs with the program, and then sees all as it is."""
        results.add(UNKNOWN)
        for index, values in enumerate(given):
            values.each(self.passed.add if index else self.identify)
