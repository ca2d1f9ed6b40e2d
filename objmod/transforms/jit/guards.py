"""Guards: the checks that all which a trace read from outside is as it was.

A guard reads one link again, from the value that an earlier guard found, and compares. Guards are
lines of Python, which the slow path runs as a function and a plan runs inline, so the two cannot
disagree. They start from roots that each call supplies, and so keep no module alive.
"""

import builtins
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from objmod.core.base.node import Node
from objmod.core.closures import links
from objmod.core.closures.fingerprints import Comparison, Identity, how_to_compare, surface_by
from objmod.core.closures.links import Link, Source
from objmod.core.closures.paths import Paths
from objmod.core.closures.values import is_constant
from objmod.core.graphs.outlines import Outline
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array
from objmod.lifting.reads import Reads

# The sources that say no more than where to look next, so that their values need no check.
_STEPS = *links.NAMESPACES, links.REFERENTS


class Guard(NamedTuple):
    holder: int | None  # an earlier guard, or `None` if `key` is the number of a root
    source: Source | None
    key: Any
    comparison: Comparison | None
    expected: Hashable
    get: Callable[[], Any] | None  # gives the value that was found, if that is still known
    same_as: int | None  # an earlier guard that must find the very same object
    path: str
    description: str


def _differs(comparison: Comparison, expected: Hashable, value: Any, old: Any = None) -> bool:
    is_as_long = type(old) is type(value) is tuple and len(old) == len(value)
    is_identical = is_as_long and all(map(operator.is_, old, value))
    return not is_identical and surface_by(comparison, value) != expected


_NAMES = links.HELPERS | {"differs": _differs, "__builtins__": builtins, "__name__": __name__}


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    (code,) = [x for x in compile(source, "<objmod>", "exec").co_consts if isinstance(x, CodeType)]
    return code


def generated(source: str, values: dict[str, Any]) -> Any:
    """The function that `source` defines, whose globals are `values` and what guards name."""
    # Python tunes a code object to the globals that it runs with, so functions must not share one.
    return FunctionType(_compiled(source).replace(), _NAMES | values)


def _shown(value: Any) -> str:
    if value is links.UNBOUND:
        return "nothing"
    is_plain = is_constant(value) or type(value) in (list, tuple, dict) or is_array(value)
    return describe(value) if is_plain else type(value).__name__


class Guards:
    """For the links that a walk watched, and that can be reached from `given` or its fixed roots.

    `exact` has the ids of further objects for which no other will do.
    """

    def __init__(self, reads: Reads, given: Sequence[Any], exact: Collection[int]):
        self.guards: list[Guard] = []
        self.fixed: list[Any] = []  # the roots that follow those given
        self.modules: dict[int, weakref.ref[Any]] = {}  # those to which a guard leads
        self.unseen: str | None = None  # the path of some state that no guard covers
        self._first_fixed = len(given)
        _Builder(self, reads, exact).add(given)
        self.roots_used = [x.key for x in self.guards if x.holder is None and x.key < len(given)]

    def lines(self, root: Callable[[int], str], name: Callable[[Any], str], fail: str) -> list[str]:
        """`root(n)` is the code for a given root, `name(x)` for any value, and `fail` may use `{}`
        for the guard's number."""
        lines = []
        for number, guard in enumerate(self.guards):
            variable = f"link{number}"
            if guard.source is not None:
                reading = guard.source.expression.format(
                    holder=f"link{guard.holder}", key=name(guard.key)
                )
            elif guard.key < self._first_fixed:
                reading = root(guard.key)
            else:
                reading = name(self.fixed[guard.key - self._first_fixed])
            lines.append(f"{variable} = {reading}")
            if condition := _condition(guard, variable, name):
                lines.append(f"if {condition}: return {fail.format(number)}")
        return lines

    @functools.cached_property
    def first_failed(self) -> Callable[[Sequence[Any]], int | None]:
        """Takes the given roots, and gives the number of the first guard that fails."""
        values: dict[str, Any] = {}

        def name(value: Any) -> str:
            values[variable := f"v{len(values)}"] = value
            return variable

        lines = self.lines("roots[{}]".format, name, "{}")
        return generated("\n    ".join(["def first_failed(roots):", *lines, "return None"]), values)

    def hold(self, roots: Sequence[Any]) -> bool:
        return not self.guards or self.first_failed(roots) is None

    def outline(self) -> Outline:
        """Only hashes of strong references, so that it keeps nothing alive."""
        found: Outline = {}
        for guard in self.guards:
            is_given_code = (
                guard.key == "__code__" and self.guards[guard.holder or 0].holder is None
            )
            if guard.path and guard.comparison is not None and not is_given_code:
                is_weak = guard.comparison is Comparison.IDENTITY and type(guard.get) is weakref.ref
                # The text tells -1 from -2, which have one hash.
                same = guard.expected if is_weak else (hash(guard.expected), guard.description)
                earlier, description = found.get(guard.path, (None, guard.description))
                found[guard.path] = (earlier, same), description
        return found


def _condition(guard: Guard, variable: str, name: Callable[[Any], str]) -> str:
    """The code that is true if the guard fails. A test of identity goes first, as it is quick."""
    comparison, get = guard.comparison, guard.get
    if guard.same_as is not None:
        return f"{variable} is not link{guard.same_as}"
    if comparison is None:
        return ""
    if comparison is Comparison.CLASS:
        return f"type({variable}) is not {name(guard.expected)}"
    differs = f"differs({name(comparison)}, {name(guard.expected)}, {variable}"
    if get is None:
        return f"{differs})"
    if type(get) is weakref.ref:
        is_other = f"({variable} is not {name(get)}() or {variable} is None)"
        return is_other if comparison is Comparison.IDENTITY else f"{is_other} and {differs})"
    return f"{variable} is not {name(get())} and {differs}, {name(get())})"


class _Builder:
    def __init__(self, guards: Guards, reads: Reads, exact: Collection[int]):
        self._guards, self._reads, self._exact = guards, reads, exact
        self._paths = Paths(reads)
        self._numbers: dict[int, int] = {}  # of the guard that first finds each holder
        self._links: dict[int, list[Link]] = {}
        for link in [*reads.links.values()]:
            if link.is_watched:
                self._links.setdefault(id(link.holder), []).append(link)

    def add(self, given: Sequence[Any]) -> None:
        guards = self._guards
        guards.fixed = [x for x in self._reads.fixed.values() if id(x) in self._links]
        for number, root in enumerate([*given, *guards.fixed]):
            if id(root) in self._links or (id(root) in self._exact and callable(root)):
                self._add_root(number, root, is_given=number < len(given))

    def _add_root(self, number: int, root: Any, is_given: bool) -> None:
        """The cache has compared the root already, but takes a function that is alike for it."""
        guards, start = self._guards.guards, len(self._guards.guards)
        same_as = self._numbers.get(id(root))
        guards.append(Guard(None, None, number, None, None, None, same_as, "", ""))
        unseen = self._add_below(root) if same_as is None else None
        self._guards.unseen = self._guards.unseen or unseen
        if is_given and callable(root) and (unseen or self._is_exact(root)):
            path = (
                f"a function that names {unseen}" if unseen else "a function that a callback uses"
            )
            guards[start] = self._compared(guards[start], Comparison.IDENTITY, root)._replace(
                path=path, description=repr(root) if type(root) is FunctionType else ""
            )

    def _is_exact(self, value: Any) -> bool:
        cells = value.__closure__ or () if type(value) is FunctionType else ()
        return any(id(part) in self._exact for part in (value, *cells))

    def _add_below(self, root: Any) -> str | None:
        """Gives the path of the first state below that no guard covers."""
        guards, reads, unseen = self._guards.guards, self._reads, None
        self._numbers[id(root)] = len(guards) - 1
        for holder in (pending := [root]):
            for link in self._links.get(id(holder), ()):
                value, path = link.value, self._paths.of(link)
                guard = Guard(
                    self._numbers[id(holder)],
                    link.source,
                    link.key,
                    None,
                    None,
                    None,
                    None,
                    path,
                    _shown(value),
                )
                is_holder = id(value) in self._links
                if is_holder and id(value) in self._numbers:
                    guard = guard._replace(same_as=self._numbers[id(value)])
                elif link.source not in _STEPS:
                    comparison = how_to_compare(value, reads)
                    if (
                        comparison is Comparison.CLASS
                        and self._is_exact(value)
                        and type(value) is not tuple
                    ):
                        comparison = Comparison.IDENTITY
                    guard = self._compared(guard, comparison, value, link.contents)
                if is_holder and id(value) not in self._numbers:
                    self._numbers[id(value)] = len(guards)
                    pending.append(value)
                if issubclass(type(value), Node):
                    self._guards.modules[id(value)] = weakref.ref(value)
                unseen = unseen or (path if reads.is_unseen(link) else None)
                guards.append(guard)
        return unseen

    def _compared(
        self, guard: Guard, comparison: Comparison, value: Any, contents: Any = None
    ) -> Guard:
        expected, get = contents or surface_by(comparison, value), None
        if is_constant(value) or (comparison is Comparison.IDENTITY and type(value) is CodeType):
            get = lambda: value  # noqa: E731
        elif comparison in (Comparison.VALUE, Comparison.IDENTITY):
            get = weak if type(weak := Identity(value).get) is weakref.ref else None
        return guard._replace(comparison=comparison, expected=expected, get=get)
