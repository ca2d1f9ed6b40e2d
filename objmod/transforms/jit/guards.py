"""Guards: the checks that all which a trace read from outside is as it was.

A guard reads one link again, from the value that an earlier guard found, and compares. Guards are
lines of Python, which the slow path runs as a function and a plan runs inline, so the two cannot
disagree. They start from roots that each call supplies, and so keep no module alive.
"""

import builtins
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from objmod.core.closures import links
from objmod.core.closures.authors import is_trusted
from objmod.core.closures.callables import layers_of, part_names
from objmod.core.closures.fingerprints import Comparison, surface_by
from objmod.core.closures.links import Source
from objmod.core.graphs.outlines import Outline


class Guard(NamedTuple):
    """With a `source`, it reads a link of the value that the guard `holder` found. With none, it
    takes the call's root number `key`, or if `is_fixed` the value `key` itself."""

    key: Any
    source: Source | None = None
    holder: int | None = None
    is_fixed: bool = False
    comparison: Comparison | None = None
    expected: Hashable = None
    get: Callable[[], Any] | None = None  # gives the value that was found, if that is still known
    same_as: int | None = None  # an earlier guard that must find the very same object
    path: str = ""
    description: str = ""

    @property
    def is_root(self) -> bool:
        return self.source is None and not self.is_fixed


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


class Guards:
    def __init__(self, guards: list[Guard]):
        self.guards = guards

    def lines(
        self,
        root: Callable[[int], str],
        name: Callable[[Any], str],
        fail: str,
        is_for_plan: bool = False,
    ) -> list[str]:
        """The code of the guards. A `KeyError` from it means that one has failed too.

        Args:
            root: Gives the code for one of the call's roots.
            name: Gives a name for any value.
            fail: What to return if a guard fails. `{}` stands for its number.
            is_for_plan: The roots are the very objects for which the guards have just held, and
                the code may hold what only a full collection would free.
        """
        lines, codes = [], []  # for each guard, the code that then gives its value
        for number, guard in enumerate(self.guards):
            twin = guard.same_as
            is_known = is_for_plan and guard.is_root
            if is_known and twin is not None and self.guards[twin].source is None:
                codes.append(codes[twin])
                continue
            if guard.source is None:
                codes.append(name(guard.key) if guard.is_fixed else root(guard.key))
            else:
                parts = {"holder": codes[guard.holder or 0], "key": name(guard.key)}
                codes.append(f"link{number}")
                lines.append(f"link{number} = {guard.source.expression.format(**parts)}")
            if twin is not None:
                test = f"{codes[number]} is not {codes[twin]}"
            else:
                test = "" if is_known else _failure(guard, codes[number], name, is_for_plan)
            lines += [f"if {test}: return {fail.format(number)}"] * bool(test)
        return lines

    @functools.cached_property
    def _first_failed(self) -> Callable[[Sequence[Any]], int | None]:
        """Takes the given roots, and gives the number of the first guard that fails."""
        values: dict[str, Any] = {}

        def name(value: Any) -> str:
            values[variable := f"v{len(values)}"] = value
            return variable

        lines = self.lines("roots[{}]".format, name, "{}")
        return generated("\n    ".join(["def first_failed(roots):", *lines, "return None"]), values)

    def hold(self, roots: Sequence[Any]) -> bool:
        try:
            return not self.guards or self._first_failed(roots) is None
        except KeyError:
            return False

    def failed_path(self, roots: Sequence[Any]) -> str | None:
        """The path of the first guard that fails, if one does."""
        try:
            number = self._first_failed(roots)
        except KeyError as absent:
            return str(absent)
        return None if number is None else self.guards[number].path or "a function that it uses"

    def outline(self) -> Outline:
        """Only hashes of strong references, so that it keeps nothing alive."""
        found: Outline = {}
        for guard in self.guards:
            if guard.path and guard.comparison is not None:
                is_weak = guard.comparison is Comparison.IDENTITY and type(guard.get) is weakref.ref
                # The text tells -1 from -2, which have one hash.
                same = guard.expected if is_weak else (hash(guard.expected), guard.description)
                earlier, description = found.get(guard.path, (None, guard.description))
                found[guard.path] = (earlier, same), description
        return found


def _is_code(value: Any) -> bool:
    """Whether it is a class, a Python module, or one of a library's decorated functions."""
    if issubclass(type(value), (type, ModuleType)):
        return True
    return part_names(value) == ("__wrapped__",) and all(map(is_trusted, layers_of(value)))


def _failure(guard: Guard, variable: str, name: Callable[[Any], str], may_hold: bool) -> str:
    """The code that is true if the guard fails. A test of identity goes first, as it is quick."""
    comparison, get = guard.comparison, guard.get
    if comparison is None:
        return ""
    if comparison is Comparison.CLASS:
        return f"type({variable}) is not {name(guard.expected)}"
    differs = f"differs({name(comparison)}, {name(guard.expected)}, {variable}"
    if get is None:
        return f"{differs})"
    if type(get) is weakref.ref and not (may_hold and _is_code(get())):
        is_other = f"({variable} is not {name(get)}() or {variable} is None)"
        return is_other if comparison is Comparison.IDENTITY else f"{is_other} and {differs})"
    is_other = f"{variable} is not {name(get())}"
    return (
        is_other
        if comparison is Comparison.IDENTITY or get() is links.UNBOUND
        else f"{is_other} and {differs}, {name(get())})"
    )
