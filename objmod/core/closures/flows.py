"""Flows: the values that an expression may have, which grow as a walk finds more.

A flow holds the very objects that the code will meet, and tokens for those that do not exist yet.
"""

from collections import deque
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple


class Token:
    __slots__ = ()


UNKNOWN = Token()  # something that the code computes, or any of the objects that were passed on
MODULE = Token()  # some module; its fields need no links, since the caller compares them all


class Bound(Token):
    """A method, with what it will get as `self`."""

    __slots__ = ("function", "owner")

    def __init__(self, function: Any, owner: Any):
        self.function, self.owner = function, owner


class Inner(Token):
    """A function that is written inside another one, whose `frame` has its free variables."""

    __slots__ = ("code", "frame")

    def __init__(self, code: CodeType, frame: Any):
        self.code, self.frame = code, frame


class Applied(Token):
    """A `functools.partial` that the code makes."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Any, arguments: "Arguments"):
        self.function, self.arguments = function, arguments


class Rest(Token):
    """The tuple that a function gets as `*args`, as far as it is known."""

    __slots__ = ("flows",)

    def __init__(self, *flows: "Flow"):
        self.flows = flows


class Fresh(Token):
    """An object that the code makes, as its constructor gets it."""

    __slots__ = ("cls",)

    def __init__(self, cls: type):
        self.cls = cls


class Super(Token):
    """What `super()` gives in a method of `owner`."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any):
        self.owner = owner


_TOKENS = frozenset({Token, Bound, Inner, Applied, Rest, Fresh, Super})


def is_token(value: Any) -> bool:
    return type(value) in _TOKENS  # `isinstance` would ask a user's proxy for its class


class Flow:
    __slots__ = ("_pending", "listeners", "values")

    def __init__(self, pending: deque[tuple[Callable[[Any], Any], Any]]):
        self.values: dict[int, Any] = {}
        self.listeners: list[Callable[[Any], Any]] = []
        self._pending = pending

    def add(self, value: Any) -> None:
        if id(value) not in self.values:
            self.values[id(value)] = value
            self._pending.extend([(listener, value) for listener in self.listeners])

    def each(self, listener: Callable[[Any], Any]) -> None:
        """Have `listener` called with each value, now or when it is added."""
        self.listeners.append(listener)
        self._pending.extend([(listener, value) for value in self.values.values()])


class Arguments(NamedTuple):
    positional: tuple[Flow, ...] = ()
    keywords: tuple[tuple[str, Flow], ...] = ()
    is_partial: bool = False  # there may be more, which are unknown

    @property
    def flows(self) -> list[Flow]:
        return [*self.positional, *[flow for _, flow in self.keywords]]

    def followed_by(self, later: "Arguments") -> "Arguments":
        """Those of a partial and then of its call."""
        positional = self.positional + later.positional
        return Arguments(positional, self.keywords + later.keywords, later.is_partial)

    def after(self, *first: Flow) -> "Arguments":
        return self._replace(positional=(*first, *self.positional))


ANY_ARGUMENTS = Arguments(is_partial=True)


class Network:
    """Makes flows, and runs their listeners from a queue, so that depth is no limit."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Callable[[Any], Any], Any]] = deque()
        self._flows: list[Flow] = []
        self._tokens: dict[tuple[Any, ...], Any] = {}
        self._singles: dict[int, Flow] = {}

    def flow(self, values: Iterable[Any] = ()) -> Flow:
        self._flows.append(flow := Flow(self._pending))
        for value in values:
            flow.add(value)
        return flow

    def only(self, value: Any) -> Flow:
        """The flow of one value. Nothing may be added to it."""
        if id(value) not in self._singles:
            self._singles[id(value)] = self.flow([value])
        return self._singles[id(value)]

    def token(self, cls: type[Token], *parts: Any) -> Any:
        """`cls(*parts)`, which is made only once, so that the walk comes to an end."""
        key = cls, *map(id, parts)
        return self._tokens.get(key) or self._tokens.setdefault(key, cls(*parts))

    def settle(self) -> None:
        while self._pending:
            listener, value = self._pending.popleft()
            listener(value)

    def close(self) -> None:
        """Break the cycles between flows, which would keep the user's objects alive."""
        for flow in self._flows:
            flow.values.clear()
            flow.listeners.clear()
        self._pending.clear()
