"""`load`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np

from objmod.core.base.errors import BadValueError, CheckpointError
from objmod.core.graphs.filters import Filter, select
from objmod.core.graphs.graph import Flat
from objmod.core.scopes.settings import is_number
from objmod.core.trees.messages import abridge, describe, listing
from objmod.sharding.placement import is_key, refuse_unwritable, write_arrays
from objmod.storage import numbers
from objmod.storage.buffers import can_cast, copy_as
from objmod.storage.checks import checked_path, checked_survey
from objmod.storage.files import open_checkpoint
from objmod.storage.format import Contents, header_limit
from objmod.storage.matching import label, match, unexpected
from objmod.storage.placing import loaded, seeded
from objmod.storage.refusals import printable, refusal, shortage
from objmod.storage.renaming import Convert, Rename, Renamer, converted, renamer
from objmod.storage.sources import Finder, Source, Way
from objmod.storage.torch_layout import unpublished
from objmod.training.following import is_passed_over

T = TypeVar("T")


def load(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    obj: T,
    *,
    strict: bool = True,
    layout: Literal["torch", "objmod"] | None = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    cast: bool = False,
    keep: Filter = (),
) -> T:
    """Read a safetensors checkpoint into `obj`, in place, matching by path, and return `obj`.

    Each array is placed, or sharded, like the one that it replaces. Plain numbers and flags are
    restored too, except the settings that a module's constructor left, and `training`.

    Args:
        path: A file written by `om.save` or by any other tool. For a checkpoint in several files:
            their folder, their `*.index.json`, or a list of them.
        obj: A module or a pytree of modules. It may come from `om.filter_eval_shape`.
        strict: Raise unless the file and `obj` have the same paths, shapes and dtypes. If false,
            load what fits and warn of the rest, which must not be abstract.
        layout: With `"torch"`, each layer takes the names and the axes of PyTorch's `state_dict`.
            `"objmod"` says that a file which PyTorch wrote is laid out as ours already.
        rename: Regular expressions and their replacements, applied to each name in order, as by
            `re.sub`. A replacement of `None` drops the entry. It comes after `convert`, and before
            `layout`.
        convert: Takes the file's entries, as a dict of NumPy arrays that are read when they are
            looked up, and returns those to load, by path. It may rename, transpose, split, stack,
            cast, add and drop them.
        cast: Give each array the dtype of the one that it replaces. Floats are rounded; any other
            change of value, such as an overflow, raises.
        keep: A filter for arrays that the file need not have. Those that it lacks keep their
            values, and those that it has are loaded.

    Raises:
        CheckpointError: If a file cannot be read, fails a checksum or does not fit. Nothing is
            changed. If nothing is at `path`, the error is also a `FileNotFoundError`.

    Examples:
        >>> def build(seed):
        ...     return nn.Linear(2, 3, key=jax.random.key(seed))
        >>> om.save("model.safetensors", build(0))
        >>> model = om.load("model.safetensors", om.filter_eval_shape(build, 1))
        >>> bool(jnp.all(model.weight == build(0).weight))
        True
    """
    given = list(path) if isinstance(path, list | tuple | Iterator) else [path]
    files = [checked_path("load", item) for item in given]
    flat = checked_survey("load", obj)
    if not files:
        raise refusal("om.load was given an empty list of files", "Pass at least one")
    refuse_unwritable("om.load", obj, flat)
    if layout not in (None, "torch", "objmod"):
        raise BadValueError(
            f"om.load has no layout {describe(layout)}.\n"
            'Pass "torch" or "objmod". For any other, rearrange the arrays with `convert`.'
        )
    options = _Options(layout, renamer(rename), convert, cast, set(select(keep, flat)), strict)
    source, places = abridge(files, 3), numbers.places_of(obj, flat)
    try:
        with open_checkpoint(files, header_limit(len(flat.arrays))) as contents:
            arrays, values = _read(source, contents, flat, places, options)
    except MemoryError as error:
        raise shortage(f"loading {source}", error) or error from None
    write_arrays(obj, flat, arrays)
    numbers.restore(obj, flat, places, values)
    numbers.restart_followers(flat, arrays.keys(), values)
    numbers.note_checkpointed(flat)
    return obj


class _Options(NamedTuple):
    layout: str | None
    renamed: Renamer
    convert: Convert | None
    cast: bool
    optional: set[int]
    strict: bool


class _Named(NamedTuple):
    """An entry, or a plain value, after `rename`."""

    name: str
    label: str
    value: Any


def _read(
    source: str, contents: Contents, flat: Flat, places: Mapping[str, Any], options: _Options
) -> tuple[dict[int, Any], dict[str, Any]]:
    """The new arrays, by index, and the new plain values, by path."""
    sources, to_seed, values = _plan(source, contents, flat, places, options)
    paths = flat.layout.paths
    # One at a time, so that the host holds no more than one array that the devices also do.
    # The largest go first, while most of the model's memory is not yet taken.
    arrays = {
        index: loaded(sources.pop(index), flat.arrays[index], paths[index])
        for index in sorted(sources, key=lambda index: -flat.arrays[index].size)
    }
    return arrays | {index: seeded(flat.arrays[index], paths[index]) for index in to_seed}, values


def _plan(
    source: str, contents: Contents, flat: Flat, places: Mapping[str, Any], options: _Options
) -> tuple[dict[int, list[Source]], list[int], dict[str, Any]]:
    """The sources of each array, the streams to seed, and the plain values. Reports misfits."""
    entries, moved = contents.entries, str
    if options.convert is not None:
        entries, moved = converted(options.convert, contents.entries)
    named = _renamed(entries, options.renamed)
    is_unsaid = contents.is_from_torch and options.layout is None and options.convert is None
    if is_unsaid:
        _refuse_unsaid_layout(source, named, flat)
    sources, strays = _sources(named, Finder(flat, options.layout == "torch"))
    given = _renamed_numbers(contents, flat, places, moved or str, options.renamed)
    if contents.is_ours:
        strays = [x for x in strays if not is_passed_over(x.name, flat)]
        strays = [x for x in strays if not _is_taken_as_a_number(x, places, given.state)]
        sources += _numbers_for_arrays(given.state, flat)
    values, unplaced, problems = numbers.planned(given, places)
    if moved is None:  # `convert` may have dropped their modules, or have moved them
        ends = {path.rpartition(".")[2] for path in places}
        unplaced = [path for path in unplaced if path.rpartition(".")[2] in ends]
    problems += [f"{printable(x)}: a number with no place; see `rename`" for x in unplaced[:100]]

    is_published = options.layout == "torch" or (options.layout and not contents.is_ours)
    spared = (unpublished(flat) if is_published else set()) - {x.way.array for x in sources}
    to_seed = [i for i in spared if _is_abstract(flat.arrays[i]) and is_key(flat.arrays[i])]
    found = match(sources, flat, options.cast, options.optional | spared, to_seed)
    missing = [flat.layout.paths[index] for index in found.absent if index not in spared]
    problems = found.problems + unexpected([(x.name, x.label) for x in strays], missing) + problems
    if problems:
        filled = {*found.sources, *to_seed}
        skipped = [array for index, array in enumerate(flat.arrays) if index not in filled]
        _report(source, problems, skipped, options.strict, is_unsaid)
    return found.sources, to_seed, values


def _renamed(values: Mapping[str, Any], renamed: Renamer) -> list[_Named]:
    names = {old: renamed(old) for old in values}
    return [_Named(x, label(x, old), values[old]) for old, x in names.items() if x is not None]


def _renamed_numbers(
    contents: Contents, flat: Flat, places: Mapping[str, Any], moved: Renamer, renamed: Renamer
) -> numbers.Numbers:
    def table(stored: Mapping[str, Any]) -> dict[str, Any]:
        kept = {x.name: x.value for x in _renamed(stored, moved)}
        return {x.name: x.value for x in _renamed(kept, renamed)}

    state, settings = map(table, contents.numbers)
    paths = (path if path in places else numbers.by_first_path(path, flat) for path in state)
    return numbers.Numbers(dict(zip(paths, state.values(), strict=True)), settings)


def _sources(named: Sequence[_Named], finder: Finder) -> tuple[list[Source], list[_Named]]:
    """The sources that the entries give, and the entries that lead nowhere."""
    sources, strays = [], []
    for entry in named:
        if (ways := finder.ways(entry.name)) is None:
            strays.append(entry)
        sources += [Source(entry.label, entry.value, way) for way in ways or ()]
    return sources, strays


def _refuse_unsaid_layout(source: str, named: Sequence[_Named], flat: Flat) -> None:
    for found in _sources(named, Finder(flat, is_torch=True))[0]:
        if found.way.steps:
            raise refusal(
                f"{source} was written by PyTorch, which lays out {found.name} otherwise than we "
                "do: a square weight would fit, and be wrong",
                'Pass layout="torch", or layout="objmod" if its weights are (..., in, out) already',
            )


def _is_taken_as_a_number(entry: _Named, places: Mapping[str, Any], state: dict[str, Any]) -> bool:
    """A count or a best loss often starts as a number, and a step makes it an array."""
    place, array = places.get(entry.name), entry.value
    if array.shape or is_key(array):
        return False
    if place is None:  # a list of NumPy's scalars is among the numbers too, whole
        return isinstance(state.get(entry.name.rpartition(".")[0]), list | tuple)
    if not is_number(place.value) and (place.value is not None or place.module is not None):
        return False
    state[entry.name] = Source(entry.label, array, Way()).read().item()
    return True


def _numbers_for_arrays(state: dict[str, Any], flat: Flat) -> list[Source]:
    """The reverse: take out of `state` each number at whose path the object has a scalar array."""
    sources = []
    for path, number in list(state.items()):
        index = flat.layout.index_of.get(path) if is_number(number) else None
        if index is not None and can_cast(np.asarray(number).dtype, flat.arrays[index].dtype):
            array = copy_as(np.asarray(state.pop(path)), flat.arrays[index].dtype, path)
            sources.append(Source(path, array, Way(index)))
    return sources


def _is_abstract(array: Any) -> bool:
    return isinstance(array, jax.ShapeDtypeStruct)


def _report(
    source: str, problems: list[str], skipped: list[Any], strict: bool, is_from_torch: bool
) -> None:
    if strict:
        first = 'layout="torch", ' if is_from_torch else ""
        advice = f"Use {first}`rename`, `convert`, `cast` or `keep`, or skip with strict=False."
    elif any(map(_is_abstract, skipped)):
        advice = "A skipped array would stay abstract: load into a built model."
    else:
        message = listing(f"Skipped in {source}:", problems, "The rest is loaded.")
        warnings.warn(message, stacklevel=5)
        return
    heading = f"{source} does not fit:"
    raise CheckpointError(listing(heading, problems, f"Nothing was changed. {advice}"))
