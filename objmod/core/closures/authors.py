"""Whose code a walk reads.

*Trusted* code is never read: it is Python's, objmod's, or that of a library whose results depend
only on its arguments. Other *installed* code is read when it starts to run, since a package that is
merely named could lead to the whole process. The rest is read whether it runs or not.
"""

import functools
import os
import sys
from types import FunctionType
from typing import Any

from objmod.core.base.origins import is_library

# But for absl's flags, which are settings like any other.
_STATELESS = frozenset(
    [
        "absl",
        "beartype",
        "chex",
        "einops",
        "flax",
        "lineax",
        "opt_einsum",
        "typeguard",
        "typing_extensions",
        "wadler_lindig",
    ]
)
# A class that `type(...)` or `make_dataclass` makes may say that it comes from one of these.
_CLASS_FACTORIES = "abc", "types", "typing"
_IS_IMMUTABLE = 1 << 8  # among the flags of a class that C code defines
_PYTHONS_FOLDER = os.path.dirname(os.__file__)


@functools.lru_cache(maxsize=4096)
def _is_trusted_name(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's own file may be called `trace` or `code`
        file = getattr(sys.modules.get(package), "__file__", None) or _PYTHONS_FOLDER
        return is_library(package) and (file.startswith(_PYTHONS_FOLDER) or file[-3:] != ".py")
    return is_library(package) or (package in _STATELESS and ".flags" not in module_name)


def is_trusted_name(module_name: Any) -> bool:
    return type(module_name) is str and _is_trusted_name(module_name)


def is_trusted(value: Any) -> bool:
    """Whether a function, a class, or the class of any other value, is trusted."""
    cls = type(value)
    if cls is FunctionType:
        return is_trusted_name(value.__globals__.get("__name__"))
    cls = value if issubclass(cls, type) else cls
    origin = getattr(cls, "__module__", None)
    if origin in _CLASS_FACTORIES and not cls.__flags__ & _IS_IMMUTABLE:
        return vars(sys.modules[origin]).get(cls.__name__) is cls
    return is_trusted_name(origin)


def is_installed_code(namespace: dict[str, Any]) -> bool:
    """Whether the functions with these globals come from an installed package."""
    return namespace.get("__name__") != "__main__" and "-packages" in str(namespace.get("__file__"))
