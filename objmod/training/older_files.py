"""The entries of an older checkpoint for arrays that are no longer trained.

Earlier releases trained whatever `wrt` matched. A file may be loaded without the model, so an
optimizer notes, while it sees the model, which other paths it would have kept state for.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from objmod.core.base.kinds import Frozen, Kind, default_kind
from objmod.core.graphs.filters import All, Filter, Not, matching
from objmod.core.graphs.graph import Flat
from objmod.training.following import Follower


class _AsBefore(Flat):
    """No annotation or NNX variable made a buffer, and `om.freeze` could miss a tied array."""

    def kind(self, index: int) -> type[Kind]:
        layout = self.layout
        node, _ = layout.owners[index]
        if index in layout.frozen and not layout.classes[node]._objmod_is_shared_array:
            return Frozen
        return next(iter(layout.declared[index])) or default_kind(self.arrays[index])


def _as_before(filter: Filter) -> Filter:
    """A glob had to match the array's own path."""
    if isinstance(filter, str):
        return lambda path, _: fnmatchcase(path, filter)
    if isinstance(filter, Not):
        return Not(_as_before(filter.filter))
    if isinstance(filter, All):
        return All(*map(_as_before, filter.filters))
    return tuple(map(_as_before, filter)) if isinstance(filter, tuple) else filter


def note_left_out(follower: Follower, flat: Flat, wrt: Filter, kept: Iterable[str]) -> None:
    before = _AsBefore(flat.graph, flat.arrays, flat.modules, flat.kept)
    paths = {*flat.by_path(matching(_as_before(wrt), before)), *(follower._left_out or ())}
    follower._left_out = tuple(sorted(paths.difference(kept))) or None
