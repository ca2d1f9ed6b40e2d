"""The errors for files that cannot be used."""

import errno
import os
import re
import sys

from objmod.core.base.errors import CheckpointError

_FROM_TORCH = "Convert PyTorch's weights with safetensors.torch.save_file"
# By the bytes that a file starts with: what it is, and what to do.
_SIGNATURES = {
    b"version https://git-lfs": ("a Git LFS pointer", "Get the real file with `git lfs pull`"),
    b"PK\x03\x04": ("a zip archive, such as a PyTorch .pt or NumPy .npz file", _FROM_TORCH),
    b"\x80": ("a pickle, such as an old PyTorch .pt file", _FROM_TORCH),
    b"{": ("JSON", "If it is an index of shards, its name must end in .index.json"),
    b"<": ("a web page", "Download the file itself"),
}
# Windows numbers its errors in its own way, and safetensors passes those numbers on.
_FROM_WINDOWS = {
    **dict.fromkeys([2, 3], errno.ENOENT),
    4: errno.EMFILE,
    5: errno.EACCES,
    **dict.fromkeys([8, 14, 1450, 1455], errno.ENOMEM),
    19: errno.EROFS,
    **dict.fromkeys([32, 33, 1224], errno.EBUSY),
    **dict.fromkeys([39, 112, 223, 1295, 1816], errno.ENOSPC),
    **dict.fromkeys([80, 183, 267], errno.EEXIST),
}
_SHORTAGES = {
    **dict.fromkeys(
        [errno.EMFILE, errno.ENFILE],
        ("file descriptors", "Close other files, or raise the limit with `ulimit -n`"),
    ),
    errno.ENOMEM: ("memory", "Free some memory, or use a larger machine"),
}


def refusal(
    problem: str, fix: str, cls: type[CheckpointError] = CheckpointError
) -> CheckpointError:
    return cls(f"{problem}.\n{fix}. Nothing was changed.")


def printable(text: str, most: int = 300) -> str:
    """Text from a file, which may be of any length and hold a terminal's control codes."""
    text = text if len(text) <= most else f"{text[:most]}..."
    return text if text.isprintable() else ascii(text)[1:-1]


def code_of(error: BaseException) -> int | None:
    """The `errno` of an error from the system, which safetensors gives only as text."""
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if (code := getattr(error, "winerror", None)) in _FROM_WINDOWS:
        return _FROM_WINDOWS[code]
    if found := re.search(r"\(os error (\d{1,9})\)", str(error)):
        is_windows = os.name == "nt" or sys.platform == "win32"
        return _FROM_WINDOWS.get(int(found[1]), errno.EIO) if is_windows else int(found[1])
    return getattr(error, "errno", None)


def shortage(what: str, error: BaseException) -> CheckpointError | None:
    """The refusal for an `error` that is no fault of the file: the process ran out of something."""
    if (found := _SHORTAGES.get(code_of(error) or 0)) is None:
        return None
    return refusal(f"This process ran out of {found[0]} while {what}", found[1])


def unread(path: str, error: BaseException) -> CheckpointError:
    return shortage(f"reading {path}", error) or damaged(path, str(error))


def damaged(path: str, reason: str) -> CheckpointError:
    return refusal(
        f"{path} is cut, damaged or not a safetensors file ({printable(reason)})",
        "Load another copy, or an earlier checkpoint",
    )


def foreign(path: str, start: bytes) -> CheckpointError:
    """For a file whose first bytes, `start`, cannot be those of a safetensors file."""
    what, fix = next(
        (advice for signature, advice in _SIGNATURES.items() if start.startswith(signature)),
        ("another format, or a damaged file", "Load another copy, or convert it"),
    )
    return refusal(
        f"{path} is not a safetensors file: it looks like {what}.\n"
        "A safetensors file is a JSON header and then raw arrays, as om.save writes",
        fix,
    )
