"""Keeping state by a model's paths, without holding the model.

Paths alone cannot tell that layers have changed places, or that an array sat out some steps. So an
optimizer has a *trail*: weak references to the model that it was last used with. What the trail
shows is put in a static field whenever the optimizer is looked at from outside a transform. That
makes a jitted step trace again, and goes with copies. A copy that is made along with one model that
fits begins with a trail to it. Any other has none until its first step, and until then knows the
model's modules by their lineages. A compiled step that is given other modules rechecks them.
"""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from objmod.core.base.lineages import lineage_of, named, set_lineage
from objmod.core.base.node import MARKS, NO_MARKS, Fields, Node, open_fields
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import Flat
from objmod.core.graphs.layout import ROOT, Layout, Structure, layout_for
from objmod.core.graphs.rechecks import recheck
from objmod.core.graphs.running import source_of
from objmod.core.jax_internals.traces import EAGER
from objmod.core.modules.fields import field
from objmod.core.modules.module import Module
from objmod.core.scopes import shifts
from objmod.core.scopes.scope import catch_up, freeze_listeners, look_after
from objmod.core.scopes.shifts import Moves
from objmod.core.trees.tree import identical, join, leaves_of, leaves_with_paths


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
        self.copied_with: Any = None  # a structure, and weak references to its modules
        self._modules: list[weakref.ref[Node]] = []
        self._module_paths: Mapping[int, str] = {}
        self._roots: list[tuple[str, weakref.ref[Node]]] = []
        self._links: list[tuple[weakref.ref[Node], str, list[int]]] = []
        self._lenders: list[weakref.ref[Node]] = []  # which hold some of the arrays in containers
        self._has_shifted = False

    def learn(self, layout: Layout, modules: Sequence[Node], paths: Iterable[str]) -> None:
        """Take the arrays of a model to be at home at these paths."""
        sources = [*map(source_of, modules)]
        if all(module._objmod_home.trace() is EAGER for module in sources):  # or they soon die
            self._learn(layout, sources, ROOT, {path: layout.index_of[path] for path in paths})

    def knows(self, layout: Layout, modules: Sequence[Node]) -> bool:
        """Whether it last learned these very modules, at these paths."""
        is_alike = bool(self.places) and layout.module_paths == self._module_paths
        return is_alike and identical([alive() for alive in self._modules], modules)

    def reaches(self, modules: Sequence[Node]) -> bool:
        """Whether it leads to any of these modules."""
        given = {id(source_of(module)) for module in modules}
        return any(id(alive()) in given for alive, _ in self.places.values())

    def find_model(self, paths: Collection[str]) -> None:
        """Learn the one module with these paths, among those that the follower was copied with."""
        structure, references = self.copied_with
        layout, modules = layout_for(structure), [alive() for alive in references]
        found = [
            (node, {path: layout.index_of[join(prefix, path)] for path in paths})
            for node, prefix in layout.module_paths.items()
            if all(join(prefix, path) in layout.index_of for path in paths)
        ]
        if len(found) == 1 and modules[found[0][0]] is not None:
            self._learn(layout, modules, *found[0])

    def _learn(
        self, layout: Layout, modules: list[Any], root: int, indices: dict[str, int]
    ) -> None:
        alive = {node: weakref.ref(x) for node, x in enumerate(modules) if x is not None}
        self._modules, self._module_paths = [*alive.values()], layout.module_paths
        owners = {path: layout.owners[index] for path, index in indices.items()}
        self.places = {p: _Place(alive[n], inner) for p, (n, inner) in owners.items() if n in alive}
        held = {(n, x.partition(".")[0]) for n, x in owners.values() if n in alive and "." in x}
        for node, name in held:
            shifts.follow(modules[node], name, self)
        self._lenders = [alive[node] for node, _ in held if not isinstance(modules[node], Follower)]
        links: dict[tuple[int, str], list[int]] = {}
        for node in alive:
            for path, child, is_array, _ in layout.members[node]:
                if not is_array:
                    links.setdefault((node, path.partition(".")[0]), []).append(id(modules[child]))
        self._links = [(alive[node], name, ids) for (node, name), ids in links.items()]
        tops = [(x.path, x.target) for x in layout.members[ROOT] if not x.is_array]
        self._roots = [(path, alive[n]) for path, n in (tops if root == ROOT else [("", root)])]
        self._has_shifted = False

    def note_moves(self, module: Node, moves: Moves) -> None:
        moved = {
            path: _Place(alive, moves[inner])
            for path, (alive, inner) in self.places.items()
            if alive() is module and inner is not None and inner in moves
        }
        self.places |= moved
        self._has_shifted |= bool(moved)
        for alive, trail in [*_trails.values()] if moved else ():
            if trail is self and (follower := alive()) is not None:
                _note_moves(follower)  # at once, since a warm call does not look at it

    def moves_in(self, layout: Layout, modules: Sequence[Node]) -> Moves:
        nodes = layout.module_paths.items()
        return self._moves({id(source_of(modules[node])): path for node, path in nodes})

    def present_moves(self) -> Moves:
        """Likewise for the model as it is outside every transform."""
        for alive in self._lenders:
            if (module := alive()) is not None:
                catch_up(module)
        if not self._has_shifted and all(
            (module := alive()) is None or _ids_of_modules(module._objmod_values.get(name)) == ids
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


_trails: dict[int, tuple[weakref.ref[Any], Trail]] = {}  # by the id of each follower


def _when_copied(follower: Any, structure: Structure, modules: Sequence[Node]) -> None:
    if follower._objmod_home.trace() is EAGER and len(modules) > 1:
        trail_of(follower).copied_with = structure, [*map(weakref.ref, modules)]


@pickled_as("Follower")
class Follower(Module):
    """The base of the modules that keep something for each array of a model."""

    # Each path whose array has moved, with its new one.
    _moves: Any = field(default=None, init=False, repr=False)
    # See `older_files.py`.
    _left_out: Any = field(default=None, init=False, repr=False)

    _objmod_when_copied = staticmethod(_when_copied)

    @staticmethod
    def _objmod_paths(fields: Fields) -> Collection[str]:
        """The paths that a follower with these fields keeps something for."""
        raise NotImplementedError

    @staticmethod
    def _objmod_watch(follower: Any, trail: Trail, /) -> None:
        """Called when the trail is new, and when arrays may have been frozen or unfrozen."""


def trail_of(follower: Follower) -> Trail:
    real: Any = source_of(follower)  # a mapped argument is a stand-in that lasts for one call
    if id(real) not in _trails:
        _trails[id(real)] = weakref.ref(real, functools.partial(_trails.pop, id(real))), Trail()
        look_after(real, _note_moves)
    _, trail = _trails[id(real)]
    if trail.copied_with is not None:  # only now, since most copies are never used for a step
        fields = real._objmod_values
        is_whole = MARKS not in fields or not fields[MARKS].places  # and holds no axes or labels
        if is_whole and fields["_moves"] is None:
            trail.find_model(real._objmod_paths(fields))
            real._objmod_watch(real, trail)
        trail.copied_with = None
    return trail


def _note_moves(follower: Any) -> None:
    trail, fields = trail_of(follower), follower._objmod_values
    moves = tuple(trail.present_moves().items()) or None
    if trail.places and moves != fields.get("_moves"):
        fields["_moves"] = moves


def _after_freezing() -> None:
    for alive, _ in [*_trails.values()]:
        if (follower := alive()) is not None and (trail := trail_of(follower)).places:
            follower._objmod_watch(follower, trail)


def _after_tying(module: Node, name: str) -> None:
    """The array at `module.name` was replaced by the tie of another."""
    for _, trail in [*_trails.values()]:
        trail.note_moves(module, {name: None})


freeze_listeners.append(_after_freezing)
shifts.tie_listeners.append(_after_tying)


def follow(follower: Follower, flat: Flat, paths: Iterable[str], minds_moves: bool = True) -> None:
    """Take the arrays of a model to be at home at these paths."""
    paths = tuple(paths)
    _follow(source_of(follower), flat.layout, flat.modules, paths)
    check = functools.partial(_may_go_on, flat.layout, paths, minds_moves)
    recheck(check, [follower, *flat.modules])


def _follow(follower: Any, layout: Layout, modules: Sequence[Node], paths: Iterable[str]) -> None:
    trail = trail_of(follower)
    trail.learn(layout, modules, paths)
    follower._objmod_watch(follower, trail)
    # A follower's own lineage is its places, with the lineage of each module in its stead.
    if places := {
        path: (named(module), inner)
        for path, (alive, inner) in trail.places.items()
        if inner and (module := alive()) is not None and not isinstance(module, Follower)
    }:
        set_lineage(follower, places)


def _may_go_on(layout: Layout, paths: Sequence[str], minds_moves: bool, given: list[Any]) -> bool:
    """Do for a cached trace what its Python would. If that is to raise, it must be traced again."""
    follower, *modules = given
    if not trail_of(follower).knows(layout, modules):
        if minds_moves and _moves_among(follower, layout, modules):
            return False
        _follow(follower, layout, modules, paths)
    return True


def moves_of(follower: Follower, flat: Flat) -> Moves:
    """Where the arrays of `flat` have gone since the follower last used them."""
    return _moves_among(follower, flat.layout, flat.modules, follower._moves)


def _moves_among(
    follower: Follower, layout: Layout, modules: Sequence[Node], noted: Any = None
) -> Moves:
    trail = trail_of(follower)
    if trail.reaches(modules):
        return trail.moves_in(layout, modules)
    return dict(() if trail.places else noted or ()) or _moves_by_lineage(
        source_of(follower), layout, modules
    )


def _moves_by_lineage(follower: Node, layout: Layout, modules: Sequence[Node]) -> Moves:
    """For a copy of the follower or of the model. Twins in one model cannot be told apart."""
    prefixes = defaultdict(list)
    for node, prefix in layout.module_paths.items():
        if not isinstance(module := source_of(modules[node]), Follower):
            prefixes[lineage_of(module)].append(prefix)
    places = lineage_of(follower) or {}
    before = Counter(name for name, _ in {(x, p.removesuffix(i)) for p, (x, i) in places.items()})
    found = {
        path: join(prefixes[name][0], inner)
        for path, (name, inner) in places.items()
        if len(prefixes[name]) == before[name] == 1
    }
    return {old: new for old, new in found.items() if old != new}


def start_from_file(follower: Any, moves: Any) -> None:
    """Its state was just loaded, and so goes by the file's paths, but for the file's `moves`."""
    trail = trail_of(follower)
    if moves or follower._moves or not trail.places:
        trail.places = {}
        set_lineage(follower, {})
        follower._moves = moves


def is_passed_over(name: str, flat: Flat) -> bool:
    """Whether a checkpoint's entry, for which `flat` has no array, is for a path left out."""
    return any(
        name.startswith(prefix and f"{prefix}.") and name.endswith(f".{path}")
        for node, module in enumerate(flat.modules)
        if isinstance(module, Follower)
        for path in module._left_out or ()
        for prefix in flat.layout.all_module_paths[node]
    )
