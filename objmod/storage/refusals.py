"""The errors for files that cannot be used."""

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


def refusal(
    problem: str, fix: str, cls: type[CheckpointError] = CheckpointError
) -> CheckpointError:
    return cls(f"{problem}.\n{fix}. Nothing was changed.")


def printable(text: str, most: int = 300) -> str:
    """Text from a file, which may be of any length and hold a terminal's control codes."""
    text = text if len(text) <= most else f"{text[:most]}..."
    return text if text.isprintable() else ascii(text)[1:-1]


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
