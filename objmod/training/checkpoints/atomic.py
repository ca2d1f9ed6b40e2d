"""Replacing a file so that its path always holds the old contents or the new, whole."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write to, which then takes the place of `path`, durably."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    new_folders = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that whatever a killed writer leaves behind is under one telling name.
    prefix = f".{target.name[:50]}."
    with tempfile.TemporaryDirectory(".partial", prefix, target.parent) as scratch:
        draft, default = Path(scratch, "draft"), Path(scratch, "default")
        yield draft
        # safetensors makes files private. Keep the old file's mode, or use the umask's.
        default.touch()
        shutil.copymode(target if target.exists() else default, draft)
        _flush(draft)
        os.replace(draft, target)
    for changed in [target, *new_folders]:
        _flush(changed.parent)


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
