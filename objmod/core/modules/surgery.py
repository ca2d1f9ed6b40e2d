"""Finding, swapping, freezing and switching the modules below an object, in place."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.kinds import Param
from objmod.core.base.node import MARKS, NO_MARKS, Node, open_fields
from objmod.core.graphs.filters import Filter, matcher, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, flatten, flatten_unchecked, survey
from objmod.core.graphs.where import Where, name_if_selected, paths_for
from objmod.core.graphs.where import warn_of_unused_globs as warn_of_unused_module_globs
from objmod.core.scopes.scope import fields_of, freeze_listeners, local, write_all
from objmod.core.trees.messages import describe, nothing_matched
from objmod.core.trees.storable import refuse_unstorable
from objmod.core.trees.tree import leaves_of, map_leaves

T = TypeVar("T")


def modules(obj: Any, cls: type[T] = Node) -> list[tuple[str, T]]:
    """Each module of class `cls` in `obj`, once, with its first path. The root's path is "".

    Args:
        obj: A module, or a pytree of modules.
        cls: The class to look for. By default, every module is listed.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> [path for path, _ in om.modules({"head": model, "act": nn.Identity()}, nn.Linear)]
        ['head']
    """
    flat = flatten(obj, allow_hidden=True)
    pairs = [(path, flat.modules[node]) for node, path in flat.layout.module_paths.items()]
    return [(path, module) for path, module in pairs if isinstance(module, cls)]


def replace(obj: Any, where: Where, fn: Callable[[Any], Any]) -> None:
    """Swap each module below `obj` that `where` selects for `fn(module)`, in place.

    A shared module is swapped once and stays shared. Neither a selected module nor its replacement
    is entered, so `fn` may wrap the module that it is given.

    Args:
        obj: A module, or a list or dict that holds modules.
        where: A module class, a glob over the modules' paths, or a tuple, `om.All` or `om.Not` of
            those. If it selects nothing, this raises.
        fn: Takes each such module, and returns what takes its place.

    Examples:
        >>> layers = [nn.Linear(2, 2, key=jax.random.key(seed)) for seed in range(2)]
        >>> om.replace(layers, om.All(nn.Linear, om.Not("0")), lambda linear: nn.Identity())
        >>> layers[1]
        Identity()
    """
    if not callable(fn):
        raise BadTypeError(
            "om.replace takes one `where`, and then a function.\n"
            "Write om.replace(model, nn.Linear, lambda linear: ...)."
        )
    whole = flatten(obj, allow_hidden=True)
    below = [(whole.modules[n], paths) for n, paths in paths_for(where, whole.layout).items()]
    below = [(module, paths) for module, paths in below if module is not obj]
    selected = {id(m): m for m, paths in below if name_if_selected(where, paths, m) is not None}
    flat = flatten_unchecked(obj, keep=lambda found: id(found) in selected)
    targets = {id(module) for module in flat.kept}
    if not targets:
        classes = sorted({type(module).__name__ for module, _ in below})
        known = classes if isinstance(where, type) else [paths[0] for _, paths in below]
        raise nothing_matched("om.replace", where, known)
    warn_of_unused_module_globs("om.replace", where, [path for _, paths in below for path in paths])
    if not isinstance(obj, Node | list | dict) and _holds(obj, targets):
        raise BadValueError(
            "om.replace works in place, and cannot swap a module that a tuple or another "
            "immutable container holds outside any module.\nPass a module, a list or a dict."
        )
    # Depth first, so that an `fn` which draws keys meets the modules in the order of `modules`.
    new = {number: fn(module) for number, module in selected.items() if number in targets}
    refuse_unstorable([*new.values()], f"A field that om.replace fills for {describe(where)}")

    def swap(tree: Any) -> Any:
        return map_leaves(lambda leaf: new.get(id(leaf), leaf), tree)

    write_all(
        (module, name, swap(value))
        for module in flat.modules
        for name, value in open_fields(module, fields_of(module)).items()
        if _holds(value, targets)
    )
    if not isinstance(obj, Node) and _holds(obj, targets):
        for key, value in list(obj.items() if isinstance(obj, dict) else enumerate(obj)):
            if _holds(value, targets):
                obj[key] = swap(value)


def _holds(tree: Any, targets: set[int]) -> bool:
    return any(id(leaf) in targets for leaf in leaves_of(tree))


class _Thawed(Flat):
    kind = Flat.unfrozen_kind


def _matching(filter: Filter, among: Iterable[int], flat: Flat) -> list[int]:
    """Match by the present kind or the one before freezing, so that freezing twice is harmless."""
    thawed = _Thawed(flat.graph, flat.arrays, flat.modules, flat.kept)
    matches_now, matched_before = matcher(filter, flat), matcher(filter, thawed)
    return [index for index in among if matches_now(index) or matched_before(index)]


def _set_frozen(indices: list[int], frozen: bool, flat: Flat) -> None:
    flat.refuse_loose(indices, "frozen")
    changed: dict[int, set[str]] = {}
    for index in indices:
        node, path = flat.layout.owners[index]
        changed.setdefault(node, set()).add(path)
    writes = []
    for node, paths in changed.items():
        marks = fields_of(flat.modules[node]).get(MARKS, NO_MARKS)
        paths = marks.frozen | paths if frozen else marks.frozen - paths
        writes.append((flat.modules[node], MARKS, dataclasses.replace(marks, frozen=paths)))
    write_all(writes)
    for listener in freeze_listeners if local.scope is None else ():
        listener()


def freeze(obj: T, filter: Filter = ...) -> T:
    """Make the matching parameters `Frozen`, in place, and return `obj`.

    They get no gradient, optimizer state or weight decay, and stay frozen when assigned to.

    Args:
        obj: A module, or a pytree of modules and arrays.
        filter: Which parameters to freeze; see `om.state`. One that matches none raises.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.freeze(model, "weight")
        Linear(weight=Frozen(float32[2, 3]), bias=Param(float32[3]))
    """
    flat = survey(obj)
    params = [i for i in flat.layout.order if issubclass(flat.unfrozen_kind(i), Param)]
    matched = _matching(filter, params, flat)
    if not matched:
        raise nothing_matched("om.freeze", filter, [*flat.by_path(params)])
    warn_of_unused_globs(filter, flat)
    _set_frozen(matched, True, flat)
    return obj


def unfreeze(obj: T, filter: Filter = ...) -> T:
    """Give the matching frozen arrays their former kind, in place, and return `obj`.

    Args:
        obj: A module, or a pytree of modules and arrays.
        filter: Which arrays to unfreeze; see `om.state`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> om.unfreeze(om.freeze(model), "bias")
        Linear(weight=Frozen(float32[2, 3]), bias=Param(float32[3]))
    """
    flat = survey(obj)
    matched = _matching(filter, flat.layout.frozen, flat)
    warn_of_unused_globs(filter, flat)
    _set_frozen(matched, False, flat)
    return obj
