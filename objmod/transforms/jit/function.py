"""The slow path of `filter_jit`: finding or making the entry for a call."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from objmod.core.base.errors import BadTypeError
from objmod.core.base.node import Node
from objmod.core.closures.fingerprints import SHALLOW, Identity, fingerprint
from objmod.core.closures.walk import Reach, Walk, is_data
from objmod.core.graphs.graph import Flat, flatten_unchecked
from objmod.core.graphs.outlines import outline
from objmod.core.jax_internals.callbacks import kept_by
from objmod.core.scopes.scope import local
from objmod.core.scopes.tokens import context_fingerprint
from objmod.core.trees.tree import (
    Branch,
    Leaves,
    Skeleton,
    build,
    identical,
    is_array,
    leaves_with_paths,
)
from objmod.lifting.axes import Placements, for_each_argument
from objmod.lifting.lift import LiftedCall
from objmod.lifting.rebinding import refusing_rebinds
from objmod.lifting.staging import StagedCall
from objmod.transforms.jit.cache import Cache, shared_by
from objmod.transforms.jit.entry import Call, Entry, Unchecked, code_in
from objmod.transforms.jit.planner import MISS
from objmod.transforms.jit.plans import Plans
from objmod.transforms.jit.routes import Variables, hold, outline_of, own_functions

# The path of `fn`'s first module in `(held, args, kwargs)`, where `held` is `(arrays, modules)`.
_CALLED_MODULE = "0.1.0"
_PASSED_ON = "keep_unused", "inline", "compiler_options"  # to `jax.jit`


class Function:
    """A jitted callable, taken apart: its arrays and modules count as one more argument."""

    _objmod_is_cache = True  # it holds modules, but no code reaches them this way

    def __init__(self, fn: Any, options: dict[str, Any]):
        self.options = options
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.functions = own_functions(fn)
        self.leaves = Leaves()
        # What the function itself closes over is checked by the guards of its entries.
        self.skeleton = self.leaves.add(fn, SHALLOW)
        self.held = self.leaves.arrays, self.leaves.modules
        self.roots = [*self.functions, *self.leaves.statics, *code_in([self.skeleton])]
        self.wrapping = self.skeleton, fingerprint(options)
        parts = (fn.__func__, fn.__self__) if isinstance(fn, MethodType) else (fn,)
        self.very_wrapping = self.wrapping, *map(Identity, parts)  # equal only for this callable
        self.shared = shared_by(self.functions[0] if self.functions else type(fn))
        self.cache = Cache()
        self.plans = Plans()
        self.latest: tuple[Any, Callable[[], Entry | None]] = None, lambda: None
        can_change = _has_containers(self.skeleton)
        self.is_edited = (
            functools.partial(_is_edited, fn, self.skeleton, self.leaves) if can_change else None
        )

    def call(self, held: Any, args: Any, kwargs: Any) -> Any:
        arrays, modules = held
        fn = build(self.skeleton, iter(arrays), iter(modules), iter(self.leaves.statics))
        return fn(*args, **kwargs)

    def flatten(self, args: Any, kwargs: Any) -> Flat:
        """`prepare` looks for escaped tracers. `repeat`, like a plan, leaves that to JAX."""
        return flatten_unchecked((self.held, args, kwargs))

    def repeat(self, arguments: Flat, donate: bool) -> Any:
        """The result of the latest entry, or `MISS`. As in a plan, JAX checks the arrays' types."""
        shapes, entry = self.latest[0], self.latest[1]()
        if (
            entry
            and shapes == shapes_of(arguments)
            and (call := entry.match(self.roots, arguments))
        ):
            with contextlib.suppress(Unchecked, jax.errors.UnexpectedTracerError):
                return entry.run(call, donate, is_checked=False)
        return MISS

    def prepare(self, arguments: Flat, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        arguments.refuse_escaped()
        found = _fingerprint(arguments)
        for entry in self.cache.get(found):
            if call := entry.match(self.roots, arguments):
                return entry, call
        # JAX would trace a new wrapper afresh, so nothing that the code names may have changed.
        shared = self.shared.get
        for entry in shared((self.wrapping, found)) + shared((self.very_wrapping, found)):
            if (call := entry.match(self.roots, arguments)) and hold(entry.settings, call.roots):
                self.cache.add(found, entry)
                return entry, call
        return self._trace(args, kwargs)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Entry, Call]:
        _refuse_unhashable(args, kwargs)
        out_shardings = self.options["out_shardings"]

        def conclude(call: LiftedCall, result: Any) -> list[Any]:
            placed = Placements([(out_shardings, result, "out_shardings")])
            if out_shardings is not None:
                _write_again(result, placed)
            return call.finish(result, lambda outputs: placed.of(outputs.slots))

        before, shared = Variables(self.functions), self.shared
        with refusing_rebinds([self.roots, self.held, args, kwargs], "filter_jit") as stages:
            staged = StagedCall.of(self.call, (self.held, args, kwargs), {}, conclude).stage()
            stages.append(staged)
        kept = kept_by(staged.jaxpr)
        shared.written |= before.written(Walk(kept.callbacks, Reach.NAMED))
        variables = Variables(self.functions)

        # Flattened anew, since the body may have edited what a static function closes over.
        arguments = self.flatten(args, kwargs)
        own_guards = variables.guards(shared.written)
        entry = Entry(self.name, staged, arguments, self.roots, own_guards, kept, shared.vacancies)
        call = entry.call_with(self.roots, arguments)
        assert call is not None
        entry.options |= {x: self.options[x] for x in _PASSED_ON if x in self.options}
        self._shard(entry, call, args, staged.placements)
        if entry.is_reusable:
            self.cache.add(found := _fingerprint(arguments), entry)
            owner = self.very_wrapping if entry.has_unseen_state else self.wrapping
            shared.add((owner, found), entry)
        if local.scope is None and entry.is_reusable:
            subject = hash(self.wrapping), *map(Identity, self.leaves.modules)
            shared.note_trace(
                self.name, subject, self.outline(call) | outline_of(entry.variables, *entry.guards)
            )
        return entry, call

    def _shard(self, entry: Entry, call: Call, args: Any, outputs: list[Any]) -> None:
        """Give the entry its shardings. A slot that has one keeps it when it is written."""
        parts = [
            (None, self.leaves.arrays, ""),
            (for_each_argument(self.options["in_shardings"], args), args, "in_shardings"),
        ]
        given = Placements(parts).of(call.slots)
        for index, number in enumerate(entry.updated, len(outputs) - len(entry.updated)):
            outputs[index] = given[number] if outputs[index] is None else outputs[index]
        inputs = tuple(given[number] for number in entry.inputs)
        for name, values in (("in_shardings", inputs), ("out_shardings", outputs)):
            if any(value is not None for value in values):
                entry.options[name] = values

    def outline(self, call: Call) -> dict[str, tuple[Any, Any]]:
        """All that a trace depends on, by the name that a user would give it."""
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


def _write_again(result: Any, placed: Placements) -> None:
    """A module that is passed through has to be written for `out_shardings` to move it."""
    flat = flatten_unchecked(result, keep=lambda module: id(module) not in placed.modules)
    pairs = enumerate(zip(flat.slots, placed.of(flat.slots), strict=True))
    moved = [index for index, (slot, to) in pairs if not slot.is_loose and to is not None]
    flat.write({index: jnp.copy(flat.arrays[index]) for index in moved})


def _fingerprint(arguments: Flat) -> Hashable:
    types = tuple(map(jax.typeof, arguments.arrays))
    return arguments.graph.structure, types, context_fingerprint()


def shapes_of(arguments: Flat) -> Any:
    """Far quicker to make and compare than a fingerprint."""
    return arguments.graph.structure, [array.shape for array in arguments.arrays]


def structure_and_types(arguments: Flat) -> Any:
    return shapes_of(arguments), [jax.typeof(array).dtype for array in arguments.arrays]


def _has_containers(skeleton: Skeleton) -> bool:
    """Whether a callable holds a list or a dict, as a partial may, that is not a data set."""
    if type(skeleton) is not Branch or is_data(skeleton.children):
        return False
    form, children, _ = skeleton
    return form.tag is list or form.is_dict or any(map(_has_containers, children))


def _is_edited(fn: Any, skeleton: Skeleton, leaves: Leaves) -> bool:
    now = Leaves()
    is_alike = now.add(fn, SHALLOW) == skeleton
    return not (is_alike and identical(now.arrays + now.modules, leaves.arrays + leaves.modules))


def _refuse_unhashable(args: Any, kwargs: Any) -> None:
    for path, leaf in leaves_with_paths(dict(enumerate(args)) | kwargs):
        if not isinstance(leaf, Node) and not is_array(leaf) and type(leaf).__hash__ is None:
            raise BadTypeError(
                f"Argument {path} is a {type(leaf).__name__}, which is neither an array nor "
                "hashable.\nUse a frozen dataclass, a tuple or a frozenset, or an om.Module."
            )
