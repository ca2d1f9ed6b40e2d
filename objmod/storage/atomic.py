"""Replacing a file so that its path always holds the old contents or the new, whole."""

import contextlib
import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_SCRATCH = ".objmod-partial-"
_ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write to, which then takes the place of `path`, durably."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    new_folders = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    # A folder, so that whatever a killed writer leaves behind is under one telling name.
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=target.parent) as scratch:
        draft, default = Path(scratch, "draft"), Path(scratch, "default")
        yield draft
        # safetensors makes files private. Keep the old file's mode, or use the umask's.
        default.touch()
        shutil.copymode(target if target.exists() else default, draft)
        _flush(draft)
        os.replace(draft, target)
    for changed in [target, *new_folders]:
        _flush(changed.parent)


def _remove_abandoned(folder: Path) -> None:
    """Or a job that is often killed would fill its disk. By age, as locks fail across machines."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):  # it may be another user's, or have just been finished
            last_write = max(path.stat().st_mtime for path in [scratch, *scratch.iterdir()])
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
