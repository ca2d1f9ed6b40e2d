"""A *walk* finds every link that some code may read, without running any of it.

It follows each function's statements (`bytecode.py`) with the objects that the function will really
meet, and into the functions that it calls. It ignores their order and takes every branch, so it
may find too much, but never too little. It is built in layers: `containers.py`, `attributes.py`,
`crowds.py`, `passing.py`, `calls.py`, `operations.py`, and this file, which reads the functions.
"""

import builtins
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, Self

from objmod.core.closures import links
from objmod.core.closures.authors import is_installed_code
from objmod.core.closures.bytecode import Expression, statements_in
from objmod.core.closures.flows import UNKNOWN, Arguments, Flow, Inner, Rest
from objmod.core.closures.links import UNBOUND, Link
from objmod.core.closures.operations import Operations

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_STARRED = 4  # more would let a function that calls itself with `*args` go on for ever
_BUILTINS = frozenset(vars(builtins))
_SEEING_VARIABLES = "locals", "vars", "eval", "exec"


class Frame:
    """One function, with what all of its calls may give each variable."""

    def __init__(
        self, code: CodeType, function: FunctionType, outer: "Frame | None", results: Flow
    ):
        self.code, self.outer, self.results = code, outer, results
        self.function = function  # the outermost one, which has the globals and the cells
        self.variables: dict[str, Flow] = {}
        self.values: dict[Expression, Flow] = {}


class Walk(Operations):
    """Give it some roots and `settle` it. `close` it afterwards, as a `with` block does."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: dict[int, Frame] = {}
        self.started: set[CodeType] | None = set()  # the installed code that is read; `None` if all
        self.waiting: dict[CodeType, list[Callable[[], None]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.waiting.clear()
        self.close()

    @classmethod
    def of(cls, roots: Iterable[Any], with_installed: bool = False) -> Self:
        """The finished walk of roots that may be used in any way."""
        with cls() as walk:
            walk.flow(roots).each(walk.passed.add)
            walk.started = None if with_installed else set()
            walk.settle()
        return walk

    def start(self, code: CodeType) -> None:
        """Read an installed function that is about to run."""
        if self.started is not None and code not in self.started:
            self.started.add(code)
            for resume in self.waiting.pop(code, ()):
                resume()
            self.settle()

    def start_all(self) -> None:
        self.started = None
        while self.waiting:
            for resume in self.waiting.popitem()[1]:
                resume()
        self.settle()

    def enter(self, function: FunctionType | Inner, arguments: Arguments, results: Flow) -> None:
        if isinstance(function, Inner):
            code, outer = function.code, function.frame
        else:
            code, outer = self.watch(function, links.CODE), None
            is_started = self.started is None or code in self.started
            if not is_started and is_installed_code(function.__globals__):
                waiting = self.waiting.setdefault(code, [])
                return waiting.append(lambda: self.enter(function, arguments, results))
        if (frame := self.frames.get(id(function))) is None:
            outermost = function.frame.function if isinstance(function, Inner) else function
            frame = self.frames[id(function)] = Frame(code, outermost, outer, self.flow())
            for statement in statements_in(code):
                self._evaluate(statement, frame)
        self._bind_arguments(frame, arguments)
        if code.co_flags & _SUSPENDS:
            results.add(UNKNOWN)
        frame.results.each(self.passed.add if code.co_flags & _SUSPENDS else results.add)

    def _bind_arguments(self, frame: Frame, arguments: Arguments) -> None:
        code = frame.code
        count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        names = code.co_varnames[:named]
        given = dict(zip(names[:count], arguments.positional, strict=False))
        for name, flow in [*given.items(), *arguments.keywords]:
            flow.each(self._variable_flow(frame, name).add if name in names else self.passed.add)
        rest, has_star = arguments.positional[count:], code.co_flags & inspect.CO_VARARGS
        for flow in rest[_MOST_STARRED * bool(has_star) :]:
            flow.each(self.passed.add)
        if has_star:
            starred = self._variable_flow(frame, code.co_varnames[named])
            starred.add(self.token(Rest, *rest[:_MOST_STARRED]))
        given |= arguments.keywords
        if code.co_flags & inspect.CO_VARKEYWORDS:
            self._variable_flow(frame, code.co_varnames[named + bool(has_star)]).add(UNKNOWN)
        for index, name in enumerate(names):
            if name in given:
                continue
            variable = self._variable_flow(frame, name)
            if arguments.is_partial or frame.outer:
                variable.add(UNKNOWN)
            if frame.outer is None:
                source = links.DEFAULTS if index < count else links.KEYWORD_DEFAULTS
                if source.read(frame.function, None) is not None:
                    defaults = self.watch(frame.function, source)
                    self.read_item(defaults, index - count if index < count else name, variable)

    def _place_of(self, frame: Frame, name: str) -> Flow | Link:
        """The flow of a local variable, or the link to one that existed before the call."""
        while name in frame.code.co_freevars:
            if frame.outer is None:
                return self.link(frame.function, links.CELL, frame.code.co_freevars.index(name))
            frame = frame.outer
        return self._variable_flow(frame, name)

    def _variable_flow(self, frame: Frame, name: str) -> Flow:
        return frame.variables.get(name) or frame.variables.setdefault(name, self.flow())

    def _global_link(self, frame: Frame, name: str) -> Link:
        return self.link(self.watch(frame.function, links.GLOBALS), links.ENTRY, name)

    def _evaluate(self, expression: Expression | None, frame: Frame) -> Flow:
        if expression is None:
            return self.unknown
        if (found := frame.values.get(expression)) is None:
            found = getattr(self, f"_on_{expression.form}")(frame, *expression[1:]) or self.unknown
            frame.values[expression] = found
        return found

    def _each(self, frame: Frame, operands: Any, act: Callable[..., Any]) -> None:
        """Call `act` with each value of one operand, or with each pair of values of two."""
        first, *rest = [self._evaluate(operand, frame) for operand in operands]
        first.each((lambda x: rest[0].each(lambda y: act(x, y))) if rest else act)

    # Expressions

    def _on_constant(self, _: Frame, __: Any, detail: Any) -> Flow:
        return self.only(detail[1])

    def _on_variable(self, frame: Frame, _: Any, name: str) -> Flow:
        place = self._place_of(frame, name)
        return self.read(place) if isinstance(place, Link) else place

    def _on_global(self, frame: Frame, _: Any, name: str) -> Flow:
        found = self.read_entry(link := self._global_link(frame, name))
        if link.value is not UNBOUND:
            return found
        if name in _BUILTINS:
            either = self.flow([frame.function.__builtins__.get(name)])
        else:  # a program may add to the builtins
            added = self.watch(frame.function, links.PART, "__builtins__")
            self.read(self.link(added, links.ENTRY, name)).each((either := self.flow()).add)
        found.each(either.add)
        return either

    def _on_imported(self, frame: Frame, _: Any, detail: Any) -> Flow:
        name, level, takes_names = detail
        try:
            package = frame.function.__globals__.get("__package__")
            name = importlib.util.resolve_name("." * level + name, package)
        except ImportError:
            return self.unknown
        name = name if takes_names else name.partition(".")[0]
        return self.read(self.link(frame.function, links.IMPORTED, name))

    def _on_attribute(self, frame: Frame, operands: Any, name: str) -> Flow:
        found = self.flow()
        self._each(frame, operands, lambda holder: self.attribute(holder, name, found))
        return found

    def _on_item(self, frame: Frame, operands: Any, _: None) -> Flow:
        found = self.flow()
        self._each(frame, operands, lambda container, key: self.subscript(container, key, found))
        return found

    def _on_either(self, frame: Frame, operands: Any, _: None) -> Flow:
        found = self.flow()
        for operand in operands:
            self._evaluate(operand, frame).each(found.add)
        return found

    def _on_element(self, frame: Frame, operands: Any, _: None) -> Flow:
        found = self.flow()
        self._each(frame, operands, lambda iterated: self.iterate(iterated, found))
        return found

    def _on_function(self, frame: Frame, _: Any, code: CodeType) -> Flow:
        return self.only(self.token(Inner, code, frame))

    def _on_call(self, frame: Frame, operands: Any, keywords: tuple[str, ...]) -> Flow:
        callees, *given = [self._evaluate(operand, frame) for operand in operands]
        builtin = operands[0].detail if operands[0] and operands[0].form == "global" else None
        if builtin == "globals":
            return self.only(self.watch(frame.function, links.GLOBALS))
        if builtin == "super" and not given and frame.code.co_argcount:
            given = [self.unknown, self._variable_flow(frame, frame.code.co_varnames[0])]
        if builtin in _SEEING_VARIABLES and (builtin != "vars" or not given):
            self._see_variables(frame, sees_globals=builtin in ("eval", "exec"))
        split, results = len(given) - len(keywords), self.flow()
        arguments = Arguments(
            tuple(given[:split]), tuple(zip(keywords, given[split:], strict=True))
        )
        self.call_each(callees, arguments, results)
        return results

    def _on_call_with_star(self, frame: Frame, operands: Any, _: None) -> Flow:
        """The last operand is starred, and any keywords have been passed on."""
        callees, *first, starred = [self._evaluate(operand, frame) for operand in operands]

        def call_with(rest: Any) -> None:
            if type(rest) is not Rest:
                self.passed.add(rest)
            given = *first, *(rest.flows if type(rest) is Rest else ())
            self.call_each(callees, Arguments(given, is_partial=True), results)

        results = self.flow()
        starred.each(call_with)
        return results

    def _see_variables(self, frame: Frame, sees_globals: bool) -> None:
        code = frame.code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            self._on_variable(frame, (), name).each(self.passed.add)
        if sees_globals:
            self.passed.add(self.watch(frame.function, links.GLOBALS))
            self.every_attribute(UNKNOWN).each(self.passed.add)

    # Statements

    def _on_pass_on(self, frame: Frame, operands: Any, _: None) -> None:
        for operand in operands:
            self._evaluate(operand, frame).each(self.passed.add)

    _on_sum = _on_sequence = _on_starred = _on_pass_on

    def _on_use(self, frame: Frame, operands: Any, _: None) -> None:
        for operand in operands:
            self._evaluate(operand, frame)

    def _on_identify(self, frame: Frame, operands: Any, _: None) -> None:
        for operand in operands:
            self._evaluate(operand, frame).each(self.identify)

    def _on_show(self, frame: Frame, operands: Any, _: None) -> None:
        for operand in operands:
            self._evaluate(operand, frame).each(self.show)

    def _on_compare(self, frame: Frame, operands: Any, _: None) -> None:
        for operand in operands:
            self._evaluate(operand, frame).each(self.compare)

    def _on_test(self, frame: Frame, operands: Any, _: None) -> None:
        self._each(frame, operands, self.measure)

    def _on_contains(self, frame: Frame, operands: Any, _: None) -> None:
        self._each(frame, operands, self.contain)

    def _on_reflect(self, frame: Frame, operands: Any, _: None) -> None:
        self._each(frame, operands, lambda x: self.every_attribute(x).each(self.passed.add))

    def _on_give(self, frame: Frame, operands: Any, _: None) -> None:
        self._each(frame, operands, frame.results.add)

    def _on_count(self, frame: Frame, operands: Any, _: None) -> None:
        self._store(frame, operands[0], None, is_count=True)

    def _on_assign(self, frame: Frame, operands: Any, _: None) -> None:
        self._store(frame, *operands, is_count=False)

    def _store(self, frame: Frame, place: Expression, value: Any, is_count: bool) -> None:
        form, operands, name = place
        values = self._evaluate(value, frame)
        if form == "attribute":
            self._each(frame, operands, lambda x: self.assign_attribute(x, name, is_count))
        elif form == "item":
            self._each(frame, operands, lambda x, key: self.assign_item(x, key, is_count))
        else:
            find = self._place_of if form == "variable" else self._global_link
            if isinstance(target := find(frame, name), Flow):
                if is_count:
                    target.each(self.passed.add)
                return values.each(target.add)
            self.assign_link(target, is_count)
        values.each(self.passed.add)
