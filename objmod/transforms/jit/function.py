"""The slow path of `filter_jit`: finding or making the entry for a call."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core

from objmod.core.base.errors import BadTypeError
from objmod.core.base.node import Node
from objmod.core.closures.fingerprints import Identity
from objmod.core.closures.starts import announce
from objmod.core.graphs.graph import Flat
from objmod.core.graphs.outlines import Outline, outline
from objmod.core.scopes.scope import local
from objmod.core.scopes.tokens import context_fingerprint
from objmod.core.trees.tree import is_array, leaves_with_paths
from objmod.transforms.jit.cache import Cache, shared_by
from objmod.transforms.jit.callee import Callee
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.planner import MISS
from objmod.transforms.jit.plans import Plans
from objmod.transforms.jit.programs import Unchecked
from objmod.transforms.jit.retraces import Seen
from objmod.transforms.jit.tracing import trace

# The path of `fn`'s first module in `(held, args, kwargs)`, where `held` is `(arrays, modules)`.
_CALLED_MODULE = "0.1.0"


class Function(Callee):
    """One wrapper's callable, with its entries and its plans."""

    def __init__(self, fn: Any, options: dict[str, Any]):
        super().__init__(fn, options)
        self.shared = shared_by(self.owner)
        self.cache: Cache[Entry] = Cache()
        self.plans = Plans()
        self.latest: tuple[Any, Callable[[], Entry | None]] = None, lambda: None

    def repeat(self, arguments: Flat, donate: bool) -> Any:
        """The result of the latest entry, or `MISS`. As in a plan, JAX checks the arrays' types."""
        shapes, entry = self.latest[0], self.latest[1]()
        if (
            entry
            and shapes == shapes_of(arguments)
            and (call := entry.match(self.leaves.statics, arguments))
        ):
            with contextlib.suppress(Unchecked, jax.errors.UnexpectedTracerError):
                return entry.run(call, donate, is_checked=False)
        return MISS

    def prepare(self, arguments: Flat, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        arguments.refuse_escaped()
        found, shared = _fingerprint(arguments), self.shared.entries.get
        own = self.cache.get(found)
        others = shared((self.key, found)) + shared((self.identity_key, found))
        for entry in dict.fromkeys(own + others):
            if call := entry.match(self.leaves.statics, arguments):
                if entry not in own:
                    self.cache.add(found, entry, entry.needs)
                for code in entry.installed_code:  # a trace around this one depends on it too
                    announce(code)
                return entry, call
        return self._trace(args, kwargs)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        _refuse_unhashable(args, kwargs)
        entry, call, obstacle, reads_unseen_state = trace(self, args, kwargs)
        shared = self.shared
        shared.keep(entry.program, call.modules if entry.program.holds_arrays else [])
        if entry.is_reusable:
            self.cache.add(found := _fingerprint(call.arguments), entry, entry.needs)
            # JAX would trace another callable afresh, and so see what no guard can.
            key = self.identity_key if reads_unseen_state else self.key
            shared.entries.add((key, found), entry, entry.needs)
        is_outermost = local.scope is None and not any(map(_is_tracer, entry.constants))
        if is_outermost or jax.explain_cache_misses.value:
            subject = hash(self.key), *map(Identity, self.leaves.modules)
            seen = Seen(self.outline(call), entry.guards.outline())
            shared.retraces.note(self.name, subject, seen, obstacle, is_outermost)
        return entry, call

    def outline(self, call: Call) -> Outline:
        """The call's arguments and modules, by the names that a user would give them."""
        seen = {}
        for path, found in outline(call.arguments).items():
            part, _, rest = path.partition(".")
            below = path.removeprefix(_CALLED_MODULE) if path.startswith(_CALLED_MODULE) else ""
            seen[f"{self.name}{below}" if part == "0" else f"argument {rest}"] = found
        roots = [type(module).__name__ for module in call.captured.modules + call.captured.kept]
        for path, found in outline(call.captured).items():
            root, _, rest = path.partition(".")
            seen[f"the captured {roots[int(root)]}{'.' * bool(rest)}{rest}"] = found
        return seen


def _is_tracer(get: Callable[[], Any]) -> bool:
    return isinstance(get(), jax.core.Tracer)


def _fingerprint(arguments: Flat) -> Hashable:
    types = tuple(map(jax.typeof, arguments.arrays))
    return arguments.graph.structure, types, context_fingerprint()


def shapes_of(arguments: Flat) -> Any:
    """Far quicker to make and compare than a fingerprint."""
    return arguments.graph.structure, [array.shape for array in arguments.arrays]


def structure_and_types(arguments: Flat) -> Any:
    return shapes_of(arguments), [jax.typeof(array).dtype for array in arguments.arrays]


def _refuse_unhashable(args: Any, kwargs: Any) -> None:
    for path, leaf in leaves_with_paths(dict(enumerate(args)) | kwargs):
        if not isinstance(leaf, Node) and not is_array(leaf) and type(leaf).__hash__ is None:
            raise BadTypeError(
                f"Argument {path} is a {type(leaf).__name__}, which is neither an array nor "
                "hashable.\nUse a frozen dataclass, a tuple or a frozenset, or an om.Module."
            )
