"""Whose code is whose: the user's, or that of a library."""

import functools
import inspect
import sys
import warnings
from types import FrameType
from typing import Any

_LIBRARIES = sys.stdlib_module_names - {"__main__", "test"} | {
    *("jax", "jaxlib", "numpy", "scipy", "ml_dtypes"),
    *("objmod", "equinox", "jaxtyping", "optax", "diffrax", "optimistix"),
}
_warned: dict[str, dict[Any, Any]] = {}  # by file, for `warnings` to give each message only once


def is_library(module_name: Any) -> bool:
    """Whether a Python module is the standard library's, objmod's, or part of what it builds on."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def is_installed(module_name: Any) -> bool:
    """Whether a Python module is a library or comes from any other installed package."""
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_script = module_name == "__main__"
    return is_library(module_name) or (not is_script and "-packages" in file)


def _is_users(frame: FrameType) -> bool:
    is_generated = (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__init__")
    return not is_generated and not is_library(frame.f_globals.get("__name__"))


def caller() -> tuple[str, int]:
    """The file and line of the nearest frame outside objmod, JAX and the libraries on JAX."""
    frame = inspect.currentframe()
    while frame and frame.f_back and not _is_users(frame):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


def warn_caller(message: str) -> None:
    """Give a `UserWarning` that names the user's own line."""
    file, line = caller()
    warnings.warn_explicit(message, UserWarning, file, line, registry=_warned.setdefault(file, {}))
