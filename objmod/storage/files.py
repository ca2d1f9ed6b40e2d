"""From the path that a user gives to the files that it stands for, and their entries.

A checkpoint may be spread over several safetensors files, its *shards*. An *index* is a JSON file
whose `weight_map` gives the shard of each entry.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, TypeAlias

from objmod.core.base.errors import CheckpointError
from objmod.core.base.pickling import pickled_as
from objmod.core.trees.messages import abridge
from objmod.storage.format import StoredArray, entries_of
from objmod.storage.refusals import printable, refusal

Shard: TypeAlias = tuple[str, list[str]]  # a file, and the entries that an index expects in it

_INDEX = ".index.json"


@pickled_as("NoCheckpointError")
class NoCheckpointError(CheckpointError, FileNotFoundError):
    """There is no file, which a run that may be starting afresh can tell from a bad one."""


def open_entries(paths: Sequence[str], limit: int) -> dict[str, StoredArray]:
    """The entries of all the files. No header or index may have more than `limit` bytes."""
    # A checkpoint that lacks a shard is damaged. Taking it for absent would restart the run.
    is_absent = not any(map(os.path.exists, paths))
    entries: dict[str, StoredArray] = {}
    for path, promised in (shard for given in paths for shard in _shards(given, limit, is_absent)):
        found = entries_of(_open(path, is_absent), limit)
        if lacking := [printable(name) for name in promised if name not in found]:
            raise refusal(
                f"{path} lacks {abridge(lacking)}, which the index puts there",
                "Get the index and its shards from one source",
            )
        if twice := [name for name in found if name in entries]:
            raise refusal(
                f"{printable(twice[0])} is in both {entries[twice[0]].file.name} and {path}",
                "Pass one file, or a list of the files that make up one checkpoint",
            )
        entries |= found
    return entries


def _shards(path: str, limit: int, is_absent: bool) -> Iterator[Shard]:
    if os.path.isdir(path):
        yield from _shards_of_folder(path, limit)
    elif path.endswith(_INDEX):
        yield from _shards_of_index(path, limit, is_absent)
    else:
        yield path, []


def _shards_of_folder(folder: str, limit: int) -> Iterator[Shard]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise _unopened(folder, error) from None
    files = [name for name in names if name.endswith(".safetensors")]
    indexes = [name for name in names if name.endswith(_INDEX)]
    # Published folders often have an index of PyTorch's pickles too.
    indexes = [name for name in indexes if not name.endswith(f".bin{_INDEX}")]
    indexes = [name for name in indexes if ".safetensors." in name] or indexes
    if len(indexes) > 1:
        raise refusal(f"{folder} has several indexes: {abridge(indexes)}", "Pass one of them")
    if indexes:
        shards = list(_shards_of_index(os.path.join(folder, indexes[0]), limit))
        whole = indexes[0].removesuffix(_INDEX)
        if whole in files and os.path.join(folder, whole) not in dict(shards):
            raise refusal(
                f"{folder} has both {whole} and {indexes[0]}, and one may be left from an old save",
                "Pass one of them",
            )
        yield from shards
    elif files:
        yield from ((os.path.join(folder, name), []) for name in files)
    else:
        raise refusal(
            f"{folder} has no *.safetensors file and no index of them. It holds: {abridge(names)}",
            "Pass a safetensors file, or a folder that has one",
        )


def _shards_of_index(path: str, limit: int, is_absent: bool = False) -> Iterator[Shard]:
    def bad(reason: str) -> CheckpointError:
        return refusal(
            f"{path} is not an index of safetensors files: {reason}",
            'An index is JSON, like {"weight_map": {"weight": "model-1.safetensors"}}',
        )

    with _open(path, is_absent) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise bad(f"it is over the limit of {limit:,} bytes")
        try:
            index = json.load(file)
        except (OSError, ValueError, RecursionError) as error:
            raise bad(printable(str(error))) from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise bad("it has no weight_map with entries")
    promised: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not 0 < len(shard) < 1024 or not shard.isprintable():
            raise bad(f"it gives {printable(name)} no file name")
        promised.setdefault(os.path.normpath(shard), []).append(name)
    folder = os.path.dirname(path)
    for shard, names in promised.items():
        if _leaves(folder, shard):
            raise refusal(
                f"{path} names {printable(shard)}, which is outside its folder",
                "Keep the shards beside the index, or pass a list of files",
            )
        yield os.path.join(folder, shard), names


def _leaves(folder: str, name: str) -> bool:
    parsed = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if parsed.anchor or ".." in parsed.parts:
        return True
    # The file itself may be a link to anywhere, as all are in Hugging Face's cache.
    parent = os.path.realpath(os.path.dirname(os.path.join(folder, name)))
    return not Path(parent).is_relative_to(os.path.realpath(folder))


def _open(path: str, is_absent: bool) -> BinaryIO:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise OSError(errno.EINVAL, "it is not a regular file")
        return open(path, "rb")
    except OSError as error:
        raise _unopened(path, error, is_absent) from None


def _unopened(path: str, error: OSError, is_absent: bool = False) -> CheckpointError:
    is_missing = isinstance(error, FileNotFoundError)
    if isinstance(error, PermissionError):
        fix = "Get permission to read it"
    elif is_missing and not is_absent:
        fix = "The checkpoint is incomplete: get all of its files"
    else:
        fix = "Pass a safetensors file, an index, a folder or a list of files"
    cls = NoCheckpointError if is_missing and is_absent else CheckpointError
    return refusal(f"om.load could not open {printable(path, 1000)}: {error.strerror}", fix, cls)
