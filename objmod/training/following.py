"""Keeping state by a model's paths, without holding the model.

Paths alone cannot tell that layers have changed places, or that an array sat out some steps. So an
optimizer has a *trail*: weak references to the model that it was last used with. What the trail
shows is put in a static field whenever the optimizer is looked at from outside a transform. That
makes a jitted step trace again, and goes with copies, which have no trail until their first step.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from objmod.core.base.kinds import Frozen, Kind, default_kind
from objmod.core.base.node import MARKS, NO_MARKS, Node, open_fields
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.filters import Filter, matching
from objmod.core.graphs.graph import Flat, flatten_loose
from objmod.core.graphs.layout import ROOT
from objmod.core.graphs.outlines import leaves_by_path
from objmod.core.graphs.running import source_of
from objmod.core.jax_internals.traces import EAGER
from objmod.core.modules.fields import field
from objmod.core.modules.module import Module
from objmod.core.scopes import shifts
from objmod.core.scopes.scope import catch_up, look_after
from objmod.core.scopes.shifts import Moves
from objmod.core.trees.tree import join, leaves_of, leaves_with_paths


class _Place(NamedTuple):
    module: weakref.ref[Node]
    path: str | None  # from the module; none once the array has left it


class Trail:
    """Where each array was, by its path then."""

    def __init__(self) -> None:
        self.places: dict[str, _Place] = {}
        # These three are for `idling.py`.
        self.frozen_at: dict[str, Any] = {}
        self.seen_idle: set[str] = set()  # by a step's Python, even if only inside a transform
        self.is_watched = False
        self._roots: list[tuple[str, weakref.ref[Node]]] = []
        self._links: list[tuple[weakref.ref[Node], str, list[int]]] = []
        self._lenders: list[weakref.ref[Node]] = []  # which hold some of the arrays in containers
        self._has_shifted = False

    def learn(self, model: Any, flat: Flat, paths: Iterable[str]) -> None:
        """Take the arrays of `model` to be at home at these paths."""
        modules, layout = [*map(source_of, flat.modules)], flat.layout
        if any(module._objmod_home.trace() is not EAGER for module in modules):
            return  # they last only as long as a transform
        owners = {path: layout.owners[layout.index_of[path]] for path in paths}
        self.places = {
            path: _Place(weakref.ref(modules[node]), inner)
            for path, (node, inner) in owners.items()
            if node != ROOT
        }
        held = {
            (node, x.partition(".")[0]) for node, x in owners.values() if node != ROOT and "." in x
        }
        for node, name in held:
            shifts.follow(modules[node], name, self)
        self._lenders = [
            weakref.ref(modules[n]) for n, _ in held if not isinstance(modules[n], Follower)
        ]
        self._roots = [
            (path, weakref.ref(source_of(leaf)))
            for path, _, leaf in leaves_by_path(flatten_loose(model))
            if isinstance(leaf, Node)
        ]
        self._links = [
            (weakref.ref(module), name, ids)
            for module in modules
            for name, value in open_fields(module, module._objmod_values).items()
            if (ids := _ids_of_modules(value))
        ]
        self._has_shifted = False

    def note_moves(self, module: Node, moves: Moves) -> None:
        for path, place in self.places.items():
            if place.module() is module and place.path in moves:
                self.places[path] = place._replace(path=moves[place.path or ""])
                self._has_shifted = True
        for follower, trail in trails():
            if trail is self:  # at once, since a warm call does not look at the follower
                _note_moves(follower)

    def moves_in(self, flat: Flat) -> Moves:
        nodes = flat.layout.module_paths.items()
        return self._moves({id(source_of(flat.modules[node])): path for node, path in nodes})

    def present_moves(self) -> Moves:
        """Likewise for the model as it is outside every transform."""
        for alive in self._lenders:
            if (module := alive()) is not None:
                catch_up(module)
        if not self._has_shifted and all(
            (module := alive()) is None or _ids_of_modules(module._objmod_values[name]) == ids
            for alive, name, ids in self._links
        ):
            return {}
        paths: dict[int, str] = {}
        pending = [(path, alive()) for path, alive in reversed(self._roots)]
        while pending:
            path, module = pending.pop()
            if isinstance(module, Node) and id(module) not in paths:
                paths[id(module)] = path
                for name, value in reversed(open_fields(module, module._objmod_values).items()):
                    pending += reversed([*leaves_with_paths(value, join(path, name))])
        return self._moves(paths)

    def _moves(self, paths_by_id: Mapping[int, str]) -> Moves:
        found = {
            path: inner and join(paths_by_id[id(module)], inner)
            for path, (alive, inner) in self.places.items()
            if (module := alive()) is not None and id(module) in paths_by_id
        }
        return {old: new for old, new in found.items() if old != new}

    def frozen(self) -> set[str]:
        """The paths whose arrays are frozen now, outside every transform."""
        return {
            path
            for path, (alive, inner) in self.places.items()
            if (module := alive()) is not None
            and inner in module._objmod_values.get(MARKS, NO_MARKS).frozen
        }


def _ids_of_modules(value: Any) -> list[int]:
    return [id(leaf) for leaf in leaves_of(value) if isinstance(leaf, Node)]


_trails: dict[int, tuple[weakref.ref[Node], Trail]] = {}  # by the id of each follower


@pickled_as("Follower")
class Follower(Module):
    """The base of the modules that keep something for each array of a model."""

    # Each path whose array has moved, with its new one.
    _moves: Any = field(default=None, init=False, repr=False)
    # The paths that earlier releases also kept state for, which their checkpoints hold.
    _left_out: Any = field(default=None, init=False, repr=False)


def trail_of(follower: Follower) -> Trail:
    real = source_of(follower)  # a mapped argument is a stand-in that lasts for one call
    if id(real) not in _trails:
        _trails[id(real)] = weakref.ref(real, functools.partial(_trails.pop, id(real))), Trail()
        look_after(real, _note_moves)
    return _trails[id(real)][1]


def trails() -> list[tuple[Node, Trail]]:
    pairs = [(alive(), trail) for alive, trail in [*_trails.values()]]
    return [(follower, trail) for follower, trail in pairs if follower is not None]


def _note_moves(follower: Any) -> None:
    trail, fields = trail_of(follower), follower._objmod_values
    moves = tuple(trail.present_moves().items()) or None
    if trail.places and moves != fields.get("_moves"):
        fields["_moves"] = moves


def moves_of(follower: Follower, flat: Flat) -> Moves:
    """Where the arrays of `flat` have gone since the follower last used them."""
    trail = trail_of(follower)
    return trail.moves_in(flat) if trail.places else dict(follower._moves or ())


class _ByDeclaration(Flat):
    """The kinds of earlier releases, in which no annotation or NNX variable made a buffer."""

    def kind(self, index: int) -> type[Kind]:
        declared = next(iter(self.layout.declared[index])) or default_kind(self.arrays[index])
        return Frozen if index in self.layout.frozen else declared


def note_left_out(follower: Follower, flat: Flat, wrt: Filter, kept: Iterable[str]) -> None:
    earlier = matching(wrt, _ByDeclaration(flat.graph, flat.arrays, flat.modules, flat.kept))
    paths = flat.by_path(earlier).keys() - kept | {*(follower._left_out or ())}
    follower._left_out = tuple(sorted(paths)) or None


def is_passed_over(name: str, flat: Flat) -> bool:
    """Whether a checkpoint's entry, for which `flat` has no array, is state that is not needed.

    That is an optimizer's or an average's entry for an array that an earlier release trained.
    """
    return any(
        name.startswith(prefix and f"{prefix}.") and name.endswith(f".{path}")
        for node, module in enumerate(flat.modules)
        if isinstance(module, Follower)
        for path in module._left_out or ()
        for prefix in flat.layout.all_module_paths[node]
    )
