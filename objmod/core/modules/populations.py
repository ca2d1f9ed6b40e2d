"""`stack`, `take` and `put`.

A *population* is one object each of whose arrays has a leading axis, along which lie its *members*.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.node import MARKS
from objmod.core.graphs.filters import Filter, matching, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, survey
from objmod.core.graphs.layout import ROOT
from objmod.core.graphs.outlines import first_difference
from objmod.core.modules.members import checked_index, members_of, with_members, without_repeats
from objmod.core.modules.state import as_array, is_state, match_states, survey_to_copy
from objmod.core.scopes.slots import storable
from objmod.core.scopes.threads import undonated
from objmod.core.trees.messages import abridge, describe, listing, nothing_matched, only_size
from objmod.core.trees.tree import is_array, join

T = TypeVar("T")
Indices = int | np.integer | slice | Sequence[int] | Int[Array | np.ndarray, "*chosen"]


def stack(models: Iterable[T]) -> T:
    """One object that holds all of `models`, as if `om.filter_vmap` had built them.

    Each array is a copy, with a new leading axis. Ties, freezing and annotations are kept. Models
    that differ in structure, shapes, dtypes, a static value or mode raise. So do two models that
    share a module, unless its arrays are frozen; one model may be repeated.

    Args:
        models: Modules, or pytrees of them such as `(model, optimizer)`.

    Examples:
        >>> population = om.stack(nn.Linear(2, 3, key=om.Rng(seed)) for seed in range(4))
        >>> population.weight.shape
        (4, 2, 3)
    """
    if isinstance(models, Mapping) or not isinstance(models, Iterable):
        raise BadTypeError(
            f"om.stack takes a list of models, not {describe(models)}.\n"
            "Write om.stack([first, second])."
        )
    return stack_members([*models], "om.stack", may_repeat=True)


@undonated()
def stack_members(models: Sequence[Any], taker: str, *, may_repeat: bool) -> Any:
    if not models:
        raise BadValueError(f"{taker} was given no models. Pass at least one.")
    first, *others = flats = [survey_to_copy(_in_order(x, models[0])) for x in models]
    for number, other in enumerate(others, 1):
        if difference := _difference(first, other, with_types=True):
            path, was, now = difference
            raise BadValueError(
                f"{taker} cannot stack these: {path} is {was} in model 0 and {now} in model "
                f"{number}.\nMake them alike, and hold what differs in an array; for an "
                "optimizer's settings, use optax.inject_hyperparams."
            )
    _refuse_sharing(flats, taker, may_repeat)
    return first.rebuild(map(_stacked, zip(*[flat.arrays for flat in flats], strict=True)))


def _in_order(tree: Any, like: Any) -> Any:
    """`tree` with its dicts in the order of `like`. Those inside modules stay, as code may loop."""
    if type(tree) is type(like) is dict and tree.keys() == like.keys():
        return {key: _in_order(tree[key], like[key]) for key in like}
    return tree


def _stacked(arrays: Sequence[Any]) -> Any:
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
        return jax.eval_shape(jnp.stack, arrays)
    return jnp.stack([*map(storable, arrays)])


def _difference(one: Flat, other: Flat, *, with_types: bool) -> tuple[str, str, str] | None:
    """A path at which two graphs differ, and what each has there."""
    types = [
        [jax.ShapeDtypeStruct(x.shape, x.dtype) if with_types else _ANY for x in flat.arrays]
        for flat in (one, other)
    ]
    if one.graph == other.graph and types[0] == types[1]:
        return None
    found = first_difference(one.with_arrays(types[0]), other.with_arrays(types[1]))
    if found and not found.path.endswith(MARKS):
        return found._replace(path=found.path or "the root")
    for (node, name, ours), (_, _, theirs) in zip(
        one.graph.structure.fields(), other.graph.structure.fields(), strict=False
    ):
        if ours != theirs and not found:
            path = "the root" if node == ROOT else join(one.layout.module_paths[node], name)
            return path, "of one type and order", "of another"
    return _marks_difference(one, other)


_ANY = jax.ShapeDtypeStruct((), bool)


def _marks_difference(one: Flat, other: Flat) -> tuple[str, str, str]:
    nodes = zip(one.graph.structure.nodes, other.graph.structure.nodes, strict=False)
    for node, (ours, theirs) in enumerate(nodes):
        path = one.layout.module_paths[node]
        for name in sorted(ours.marks.frozen ^ theirs.marks.frozen):
            states = ["frozen" if name in x.marks.frozen else "not frozen" for x in (ours, theirs)]
            return join(path, name), states[0], states[1]
        if ours.marks != theirs.marks:
            return path or "the root", "marked with one kind or annotation", "with another"
    return "the root", "of one structure", "of another"


def _refuse_sharing(flats: Sequence[Flat], taker: str, may_repeat: bool) -> None:
    """Copies of a module that two models share would be trained apart, and repeat its noise."""
    holders: dict[int, int] = {}
    for number, flat in enumerate(flats):
        for index, slot in enumerate(flat.slots):
            first = number if slot.is_loose else holders.setdefault(id(slot.module), number)
            if first == number or index in flat.layout.frozen:
                continue
            if not (may_repeat and flats[first].modules[0] is flat.modules[0]):
                raise BadValueError(
                    f"{taker} cannot keep a tie between models: {first} and {number} share "
                    f"{flat.layout.paths[index]}.\nGive each an om.clone of the shared module, or "
                    "hold it outside them and pass it to each call."
                )


def _size(flat: Flat, indices: Iterable[int], taker: str) -> int:
    fix = "Build it with om.stack or om.filter_vmap, and hold what its members share outside it."
    sizes: dict[int, str] = {}
    for index in indices:
        array, path = flat.arrays[index], flat.layout.paths[index] or "the array"
        if not array.shape:
            raise BadValueError(
                f"{taker} takes a population, but {path} is {describe(array)}, which has no axis "
                f"of members.\n{fix}"
            )
        sizes.setdefault(array.shape[0], path)
    return only_size(sizes, f"{taker} needs one number of members", fix)


@undonated()
def take(population: T, index: Indices) -> T:
    """A copy of one member of `population` or, for several indices, a population of those.

    An index out of range raises. If it is traced, it gives NaN for the floating arrays instead.

    Args:
        population: What `om.stack` or `om.filter_vmap` made: a module, or a pytree of modules and
            arrays.
        index: An integer, an array or list of them, or a slice. It may be negative, or traced.

    Examples:
        >>> gains = om.Shared(jnp.array([1.0, 5.0, 3.0]))
        >>> print(om.take(gains, gains.value.argmax()).value, om.take(gains, [2, 0]).value)
        5.0 [3. 1.]
    """
    flat = survey_to_copy(population)
    if not flat.arrays:  # its members are all alike, and their number is not known
        return flat.rebuild([])
    chosen = checked_index(index, _size(flat, flat.layout.order, "om.take"), "om.take")
    return flat.rebuild(members_of(array, chosen) for array in flat.arrays)


def put(population: Any, index: Indices, member: Any, filter: Filter = ...) -> None:
    """Copy the arrays of `member` into `population` at `index`, in place.

    An index out of range raises. If it is traced, nothing is written for it instead.

    Args:
        population: As for `om.take`. The arrays to write must be inside modules.
        index: As for `om.take`. Of repeated indices, the last counts.
        member: An object like those that `om.take` gives, or a dict from path to array. For
            several indices it is a population of as many members, or one member for them all.
        filter: Which arrays to write; see `om.state`. By default it is all, random streams
            included, so that the copy draws what `member` would.

    Examples:
        >>> gains = om.Shared(jnp.array([1.0, 5.0, 3.0]))
        >>> om.put(gains, gains.value.argmin(), om.take(gains, 1))
        >>> print(gains.value)
        [5. 5. 3.]
    """
    flat = survey(population)
    given, problems = _arrays_to_put(flat, _in_order(member, population))
    # A function in the filter sees the arrays of one member, as it would in `om.state(member)`.
    as_member = flat.with_arrays(given.get(i, array) for i, array in enumerate(flat.arrays))
    written = [i for i in matching(filter, as_member) if i in given]
    if not written and not problems:
        if filter is ...:
            return
        raise nothing_matched("om.put", filter, [*flat.by_path(given)])
    warn_of_unused_globs(filter, flat)
    size = _size(flat, written or flat.layout.order, "om.put")
    chosen = checked_index(index, size, "om.put")
    leading: dict[tuple[int, ...], str] = {}
    for i in written:
        old, new, path = flat.arrays[i], given[i], flat.layout.paths[i]
        one = jax.ShapeDtypeStruct(old.shape[1:], old.dtype)
        shapes = one.shape, (*np.shape(chosen), *one.shape)
        if flat.slots[i].is_loose:
            problems.append(
                f"{path}: not inside a module, so it cannot be written. {flat.how_to_hold(path)}"
            )
        elif not is_array(new) or new.shape not in shapes or new.dtype != old.dtype:
            problems.append(f"{path}: a member has {describe(one)}, but was given {describe(new)}")
        else:
            leading.setdefault(new.shape[: new.ndim - one.ndim], path)
    if len(leading) > 1:
        problems.append(f"{abridge([*leading.values()])}: only one has an axis for the indices")
    if problems:
        advice = "Pass what om.take(population, index) would give. Nothing was changed."
        raise BadValueError(listing("om.put cannot write:", problems, advice))
    chosen = without_repeats(chosen, size)
    flat.write({i: with_members(flat.arrays[i], chosen, given[i]) for i in written})


def _arrays_to_put(flat: Flat, member: Any) -> tuple[dict[int, Any], list[str]]:
    """The arrays of `member` by their index in `flat`, and what is wrong with its paths."""
    if is_state(member):
        found, problems = match_states(flat.layout, [member])
        paths = flat.layout.paths
        return {i: as_array(x, flat.arrays[i], paths[i]) for i, x in found.items()}, problems
    other = survey_to_copy(member)
    if difference := _difference(flat, other, with_types=False):
        path, was, now = (text.replace(describe(_ANY), "an array") for text in difference)
        raise BadValueError(
            f"om.put cannot write: {path} is {was} in the population and {now} in the member.\n"
            "Make them alike, or pass om.state(member) to write only its arrays."
        )
    return dict(enumerate(map(storable, other.arrays))), []
