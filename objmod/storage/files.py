"""From the path that a user gives to the files that it stands for, and their entries.

A checkpoint may be spread over several safetensors files, its *shards*. An *index* is a JSON file
whose `weight_map` gives the shard of each entry.
"""

import contextlib
import errno
import functools
import json
import operator
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, TypeAlias

from objmod.core.base.errors import CheckpointError
from objmod.core.base.pickling import pickled_as
from objmod.core.trees.messages import abridge
from objmod.storage.format import Contents, contents_of
from objmod.storage.refusals import printable, refusal, shortage

Shard: TypeAlias = tuple[str, list[str]]  # a file, and the entries that an index expects in it

# Hugging Face puts the name of a *variant*, such as fp16, before the last suffix.
_INDEX = re.compile(r"\.index(?P<variant>\.[^./\\]+)?\.json$")
_OF_OTHER_FORMATS = re.compile(r"\.(bin|pt|pth|ckpt|h5|msgpack|npz|onnx|gguf)(\.[^.]+)?\.index\.")


@pickled_as("NoCheckpointError")
class NoCheckpointError(CheckpointError, FileNotFoundError):
    """There is no file, which a run that may be starting afresh can tell from a bad one."""


@contextlib.contextmanager
def open_checkpoint(paths: Sequence[str], limit: int) -> Iterator[Contents]:
    """The contents of all the files. No header or index may have more than `limit` bytes.

    An error closes the files at once, since its traceback would keep them open. Otherwise each
    closes with the last of its entries.
    """
    with contextlib.ExitStack() as opened:
        yield _joined(paths, limit, opened)
        opened.pop_all()


def _joined(paths: Sequence[str], limit: int, opened: contextlib.ExitStack) -> Contents:
    # A checkpoint that lacks a shard is damaged. Taking it for absent would restart the run.
    is_absent = not any(map(os.path.exists, paths))
    entries, parts = {}, []
    for path, promised in (shard for given in paths for shard in _shards(given, limit, is_absent)):
        parts.append(contents_of(opened.enter_context(_open(path, is_absent)), limit))
        found = parts[-1].entries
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
    _, numbers, are_ours, are_from_torch = zip(*parts, strict=True)
    joined = [functools.reduce(operator.or_, tables) for tables in zip(*numbers, strict=True)]
    return Contents(entries, joined, all(are_ours), any(are_from_torch))


def _shards(path: str, limit: int, is_absent: bool) -> Iterator[Shard]:
    if os.path.isdir(path):
        yield from _shards_of_folder(path, limit)
    elif _INDEX.search(path):
        yield from _shards_of_index(path, limit, is_absent)
    else:
        yield path, []


def _shards_of_folder(folder: str, limit: int) -> Iterator[Shard]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise _unopened(folder, error) from None
    files = [name for name in names if name.endswith(".safetensors")]
    indexes = [name for name in names if _INDEX.search(name) and not _OF_OTHER_FORMATS.search(name)]
    indexes = [name for name in indexes if ".safetensors." in name] or indexes
    # As in transformers, a variant counts only where the plain weights are not there.
    plain = [name for name in indexes if name.endswith(".index.json")]
    if not plain and (whole := sorted({_INDEX.sub("", name) for name in indexes} & set(files))):
        files, indexes = whole, []
    indexes = plain or indexes
    if len(indexes) > 1:
        raise refusal(f"{folder} has several indexes: {abridge(indexes)}", "Pass one of them")
    if indexes:
        shards = list(_shards_of_index(os.path.join(folder, indexes[0]), limit))
        whole = _INDEX.sub("", indexes[0])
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
        except (OSError, ValueError, RecursionError, MemoryError) as error:
            raise shortage(f"reading {path}", error) or bad(printable(str(error))) from None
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
    if short := shortage(f"opening {printable(path, 1000)}", error):
        return short
    is_missing = isinstance(error, FileNotFoundError)
    if isinstance(error, PermissionError):
        fix = "Get permission to read it"
    elif is_missing and not is_absent:
        fix = "The checkpoint is incomplete: get all of its files"
    else:
        fix = "Pass a safetensors file, an index, a folder or a list of files"
    cls = NoCheckpointError if is_missing and is_absent else CheckpointError
    return refusal(f"om.load could not open {printable(path, 1000)}: {error.strerror}", fix, cls)
