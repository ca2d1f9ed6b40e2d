"""The one module by which pickles name what is not public. It has nothing for a program to use."""

from typing import Any

from objmod.core.base.pickling import internal_names


def __getattr__(name: str) -> Any:
    if name not in internal_names:
        raise AttributeError(f"This objmod has no {name!r}. If a pickle names it, upgrade objmod.")
    return internal_names[name]
