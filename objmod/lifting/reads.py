"""A walk of what a staged function reads, which also looks inside modules and pytrees.

Their fields need no links, since a transform compares or carries them anyway. But their classes
and static values are code and data that the function may use, so each is one more root.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import jax.tree_util as jtu

from objmod.core.base.node import Node
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.flows import MODULE, UNKNOWN, Arguments, Flow
from objmod.core.closures.starts import hearing_starts
from objmod.core.closures.values import is_leaf
from objmod.core.closures.walk import Walk
from objmod.core.trees.methods import Method
from objmod.core.trees.tree import array_types, is_array, open_container
from objmod.lifting.wrapper import Transformed


class Reads(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.fixed: dict[int, Any] = {}  # the roots that are part of a structure, such as classes
        self.met: dict[int, Node] = {}  # every module that the code can reach

    def add_call(self, fn: Any, args: Any, kwargs: Any) -> None:
        """Add `fn(*args, **kwargs)`. What `fn` holds counts as more arguments."""
        while isinstance(fn, functools.partial | Transformed):
            if isinstance(fn, functools.partial):
                fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
            else:
                self.passed.add(self._fix(fn._options))
                fn = fn._fn
        if type(fn) is Method:
            callees, args = self.only(self._fix(fn.__func__)), (fn.__self__, *args)
        else:
            callees = self._given(fn)
        keywords = tuple((name, self._given(value)) for name, value in kwargs.items())
        self.call_each(callees, Arguments(tuple(map(self._given, args)), keywords), self.passed)
        self.settle()

    def add_tree(self, tree: Any) -> None:
        """Add a tree whose leaves may be used in any way."""
        for value in (pending := [tree]):
            if type(value) in array_types or is_leaf(value):
                continue
            if isinstance(value, Node):
                if id(value) not in self.met:
                    self.met[id(value)] = value
                    pending += self._open_module(value)
            elif opened := open_container(value):
                self._add_form(type(value), opened[0])
                pending += opened[1]
            else:
                self.passed.add(value)

    def meet_module(self, module: Node) -> None:
        self.add_tree(module)

    def _given(self, argument: Any) -> Flow:
        if isinstance(argument, Node) or is_array(argument) or open_container(argument):
            self.add_tree(argument)
            return self.only(MODULE if isinstance(argument, Node) else UNKNOWN)
        return self.only(argument)

    def _fix(self, root: Any) -> Any:
        return self.fixed.setdefault(id(root), root)

    def _open_module(self, module: Node) -> list[Any]:
        """Its own dict is read, since a read through the current scope would count as a use."""
        cls, fields = type(module), module._objmod_values
        if id(cls) not in self.fixed:
            self.join_instances(self._fix(cls))
            for rule in () if is_trusted(cls) else cls._objmod_rules.values():
                self.passed.add(self._fix(rule.converter))
        for name in cls._objmod_opaque.intersection(fields):
            value = fields[name]
            if isinstance(value, Node):
                self.modules[id(value)] = value
                self.add_tree(value)
            else:
                self.crowd_attribute(self.module_crowd, name).add(value)
                self.module_crowd.fields.add(value)
        return [value for name, value in fields.items() if name not in cls._objmod_opaque]

    def _add_form(self, cls: type, form: Any) -> None:
        if form.tag is Method:
            self.passed.add(self._fix(form.detail[0]))
        elif form.tag is jtu.PyTreeDef:
            self.join_instances(self._fix(cls))
            self.passed.add(self._fix(form.detail.node_data()[1]))

    def finish(self, modules: list[Node], rules: Iterable[Any]) -> None:
        """After the trace: add the `modules` that it used, and what it put in libraries' caches.

        Derivative `rules` may run only later, so installed ones are read now, with all they call.
        """
        self.add_tree(modules)
        for value in [*self.searched.values()]:
            if hasattr(type(value), "cache_info"):
                self.search_again(value)
        self.settle()
        passed_over = set(self.waiting)
        due = {rule.__code__ for rule in rules if type(rule) is FunctionType} & passed_over
        while due:
            for code in due:
                self.start(code)
            due = self.waiting.keys() - passed_over

    @contextlib.contextmanager
    def while_running(self) -> Iterator[None]:
        """Around the trace: read each installed function just before it starts."""
        if not self.waiting:
            yield
            return
        with hearing_starts(self.start) as can_hear:
            if not can_hear:
                self.start_all()
            yield
