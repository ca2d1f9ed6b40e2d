"""`capture`, `intercept` and `record`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import jax.tree_util as jtu
import numpy as np

from objmod.core.base.errors import BadTypeError, BadValueError, StructureError
from objmod.core.base.node import Node
from objmod.core.base.origins import warn_caller
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import flatten_loose
from objmod.core.graphs.where import Where, name_if_selected, parts_of, warn_of_unused_globs
from objmod.core.trees.messages import abridge, describe, nothing_matched
from objmod.core.trees.tree import Skeleton, join, leaves_of
from objmod.inspecting.watching import Watch, watches
from objmod.lifting.lift import LiftedCall, atomically
from objmod.lifting.records import Record, log, merged
from objmod.lifting.tracebacks import explained
from objmod.lifting.values import in_order_of

P = ParamSpec("P")
R = TypeVar("R")


class _Capture(Watch):
    what = "om.capture"

    def __init__(self, model: Any, where: Where):
        super().__init__(model, where)
        self.token = object()  # for records to hold; the watch itself keeps a model alive
        self.offered: dict[str, bool] = {}  # by each path of each record, whether it was selected
        self._taken = {path for paths in self.paths.values() for path in paths}
        self._orders: dict[str, Skeleton] = {}

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        log([self.record_of(path, output)])
        return output

    def record_of(self, path: str, value: Any) -> Record:
        """`value` as it is now, with its dicts in the order of the first call, so they stack."""
        if path in self._orders:
            value = in_order_of(self._orders[path], value)
        else:
            self._orders[path] = flatten_loose(value).graph.structure.root
        record = Record.of(self.token, path, value)
        return record.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x)

    def path_of(self, module: Node, name: str) -> str | None:
        """Where a module's record goes, if it is wanted."""
        number = id(self.known_as(module))
        if number not in self.paths:
            self.strangers.add((type(module), name))
            found = {n: self._record_path(n, name) for n in self.paths}
            self.on_copy(module, {n: path for n, path in found.items() if path is not None})
            return None
        path = self._record_path(number, name)
        self.offered |= {join(each, name): path is not None for each in self.paths[number]}
        if path in self._taken:
            raise BadValueError(
                f"{path!r} is the path of both a module and a record.\n"
                "Give om.record a name that no field has."
            )
        return path

    def _record_path(self, number: int, name: str) -> str | None:
        return name_if_selected(self.where, [join(path, name) for path in self.paths[number]], None)


class _Intercept(Watch):
    what = "om.intercept"

    def __init__(self, model: Any, where: Where, hook: Callable[..., Any]):
        super().__init__(model, where)
        self.hook = hook
        self.is_in_hook = False  # the hook's own calls are left alone, or it would never end

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_in_hook:
            return call(*args, **kwargs)

        def run_module(*args: Any, **kwargs: Any) -> Any:
            return self._run(False, call, *args, **kwargs)

        return self._run(True, self.hook, path, run_module, *args, **kwargs)

    def on_copy(self, copy: Node, candidates: dict[int, str]) -> None:
        if not self.is_in_hook:
            super().on_copy(copy, candidates)

    def refuse_idle_hook(self) -> None:
        """Raise if the hook had no way to run. A model may skip a module, so that only warns."""
        if self.called:
            return
        reasons = dict(self.bypassed)
        if not any(callable(self.modules[number]) for number in self.selected):
            reasons = dict.fromkeys(self.selected, "has no __call__") | reasons
        fix = "Select a module that is called."
        for number, reason in reasons.items():
            raise StructureError(
                "The hook of om.intercept takes the place of __call__, but "
                f"{self.selected[number]!r} {reason}.\n{fix}"
            )
        paths = abridge([*map(repr, self.selected.values())])
        warn_caller(f"The hook of om.intercept did not run, since nothing called {paths}.\n{fix}")

    def _run(self, is_hook: bool, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was = self.is_in_hook
        try:
            self.is_in_hook = is_hook
            return fn(*args, **kwargs)
        finally:
            self.is_in_hook = was


def _nothing_matched(watch: Watch, records: list[str]) -> BadValueError:
    modules = [paths[0] for paths in watch.paths.values() if paths[0]]
    return nothing_matched(watch.what, watch.where, [*records, *modules])


def _warn_of_unused_globs(watch: Watch, records: list[str]) -> None:
    modules = [path for paths in watch.paths.values() for path in paths]
    warn_of_unused_globs(watch.what, watch.where, modules, records)


@pickled_as("Watched")
@jtu.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Watched:
    """What `capture` and `intercept` return. It is a pytree of the model, and adds to no path."""

    model: Any
    where: Where
    hook: Callable[..., Any] | None  # a capture has none

    _objmod_parts = "model", "hook"

    @explained
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.hook is not None:
            return atomically(lambda: self._intercept(self.hook, args, kwargs))
        call = LiftedCall(lambda call: call.finish(self._capture(call.log, args, kwargs)))
        return call.commit(call.run())

    def _capture(self, records: list[Record], args: Any, kwargs: Any) -> Any:
        watch = _Capture(self.model, self.where)
        with watch.open():
            output = self.model(*args, **kwargs)
        watch.refuse_missed()
        watch.refuse_unfinished(output)
        if not watch.selected and not any(watch.offered.values()):
            raise _nothing_matched(watch, [*watch.offered])
        _warn_of_unused_globs(watch, [*watch.offered])
        own = [record for record in records if record.capture is watch.token]
        records[:] = [record for record in records if record.capture is not watch.token]
        return output, {record.path: record.value for record in merged(own)}

    def _intercept(self, hook: Any, args: Any, kwargs: Any) -> Any:
        watch = _Intercept(self.model, self.where, hook)
        if not watch.selected:
            raise _nothing_matched(watch, [])
        _warn_of_unused_globs(watch, [])
        with watch.open():
            output = self.model(*args, **kwargs)
        watch.refuse_missed()
        watch.refuse_unfinished(output)
        watch.refuse_idle_hook()
        return output

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Where]:
        return [(jtu.DictKey(""), self.model), (jtu.GetAttrKey("hook"), self.hook)], self.where

    @classmethod
    def tree_unflatten(cls, where: Where, children: Any) -> Self:
        model, hook = children
        return cls(model, where, hook)


def _check(what: str, model: Any, where: Any) -> None:
    if not callable(model) or not any(isinstance(leaf, Node) for leaf in leaves_of(model)):
        raise BadTypeError(
            f"{what} takes a callable module or a bound method of one, not {describe(model)}.\n"
            "Paths start at that module. To watch a function, make it a method."
        )
    parts_of(where)


def capture(model: Callable[P, R], where: Where) -> Callable[P, tuple[R, dict[str, Any]]]:
    """A function that calls `model`, and also returns what its modules gave: `(output, seen)`.

    `seen` has an entry, by path, for each selected module that was called and each selected
    `om.record`. After one call, an entry is the output itself. Repeated calls, by a loop or a scan,
    are stacked in the order they ran, or listed if their shapes differ. A map adds an axis for its
    lanes. In a branch, a while loop or a solver's field, a selected call raises.

    Args:
        model: A module or a bound method, or a transform of one. Paths start at that module.
        where: A glob over the paths of modules and records, a module class, or a tuple, `om.All`
            or `om.Not` of those. If it matches nothing, the call raises; if one of its globs
            does, it warns. `"*.name"` also finds the record `name` of `model` itself.

    Examples:
        >>> model = nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
        >>> y, seen = om.capture(model, nn.Linear)(jnp.ones(3))
        >>> {path: output.shape for path, output in seen.items()}
        {'layers.0': (8,), 'layers.1': (2,)}
    """
    _check("om.capture", model, where)
    return Watched(model, where, None)


def intercept(model: Callable[P, R], where: Where, hook: Callable[..., Any]) -> Callable[P, R]:
    """A function that calls `model`, with `hook` in the place of each selected module's call.

    It raises if the hook has no way to run, as when `model` returns a generator, and warns if the
    hook merely did not run.

    Args:
        model: A module or a bound method, or a transform of one. Paths start at that module.
        where: Which modules, as for `om.capture`.
        hook: Called as `hook(path, call, *args, **kwargs)` to give the output, where
            `call(*args, **kwargs)` runs the module. It may use other modules and traced values.
            What it calls by itself, and not through `call`, is not intercepted.

    Examples:
        >>> model = nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
        >>> def silence(path, call, x):
        ...     return 0 * call(x)
        >>> print(om.intercept(model, "layers.0", silence)(jnp.ones(3)))
        [0. 0.]
    """
    _check("om.intercept", model, where)
    if not callable(hook):
        raise BadTypeError(
            f"om.intercept takes a function as its hook, not {describe(hook)}.\n"
            "Write `def hook(path, call, *args, **kwargs)`, and return the module's output."
        )
    return Watched(model, where, hook)


def record(module: Node, name: str, value: Any) -> None:
    """Offer `value` to `om.capture`, at the path of `module` and then `name`.

    Outside a capture that selects that path it does nothing, and compiled code leaves out whatever
    only the record needed.

    Args:
        module: The module that is running, usually `self`.
        name: The last part of the record's path.
        value: An array, or any pytree of them.

    Examples:
        >>> class Halve(om.Module):
        ...     def __call__(self, x):
        ...         om.record(self, "size", jnp.abs(x).max())
        ...         return x / 2
        >>> _, seen = om.capture(nn.Sequential(Halve()), "*.size")(jnp.array([1, -4]))
        >>> print(seen["layers.0.size"])
        4
    """
    if not isinstance(module, Node) or not isinstance(name, str) or not name:
        raise BadTypeError(
            f"om.record takes a module and a name first, not {describe(module)} and "
            f'{describe(name)}.\nWrite om.record(self, "name", value).'
        )
    if watches.active:
        log(watch.record_of(path, value) for watch, path in _takers(module, name))


def is_recorded(module: Node, name: str) -> bool:
    """Whether a capture wants this record, for a layer that has to do more work to make it."""
    return bool(watches.active and _takers(module, name))


def _takers(module: Node, name: str) -> list[tuple[_Capture, str]]:
    for watch in watches.active:
        watch.note_use()
    captures = [watch for watch in watches.active if isinstance(watch, _Capture)]
    paths = [(watch, watch.path_of(module, name)) for watch in captures]
    return [(watch, path) for watch, path in paths if path is not None]
