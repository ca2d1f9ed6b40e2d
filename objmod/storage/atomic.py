"""Replacing a file so that its path always holds the old contents or the new, whole."""

import contextlib
import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

if os.name != "nt":
    import fcntl

_SCRATCH = ".objmod-partial-"
_ABANDONED_AFTER_SECONDS = 3600
# What a mount answers if it has no such operation. Any other error means that data may be lost.
_NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_NOT_FOR_FOLDERS = _NOT_OFFERED | {errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR}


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
    with tempfile.TemporaryDirectory(
        prefix=_SCRATCH, dir=target.parent, ignore_cleanup_errors=True
    ) as scratch:
        draft, default = Path(scratch, "draft"), Path(scratch, "default")
        yield draft
        with _passing_over(_NOT_OFFERED):
            _flush(draft, os.O_RDWR)
        # safetensors makes files private. Keep the old file's mode, or use the umask's.
        with contextlib.suppress(OSError):  # a mount without modes, such as FAT or a bucket
            default.touch()
            shutil.copymode(target if target.exists() else default, draft)
        os.replace(draft, target)
    for changed in [target, *new_folders]:
        with _passing_over(_NOT_FOR_FOLDERS):  # Windows and many mounts cannot flush a folder
            _flush(changed.parent, os.O_RDONLY)


def flush_data(descriptor: int) -> None:
    """Write out a draft's data early, so that other work can overlap the wait."""
    if hasattr(os, "fdatasync"):
        with _passing_over(_NOT_OFFERED):
            os.fdatasync(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """Or a job that is often killed would fill its disk. By age, as locks fail across machines."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):  # it may be another user's, or have just been finished
            last_write = max(path.stat().st_mtime for path in [scratch, *scratch.iterdir()])
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)


@contextlib.contextmanager
def _passing_over(codes: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
        # On macOS, `fsync` leaves the data in the drive's own cache.
        if os.name != "nt" and (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
            fcntl.fcntl(descriptor, full)
    finally:
        os.close(descriptor)
