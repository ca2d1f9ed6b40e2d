"""Refusing a value that a module's field may not hold."""

from typing import Any

from objmod.core.base.errors import BadTypeError
from objmod.core.closures.constants import Refused
from objmod.core.closures.fingerprints import STORED
from objmod.core.trees.tree import Leaves


def cannot_hold(holder: str, reason: Exception) -> BadTypeError:
    if isinstance(reason, RecursionError):
        reason = Refused("a container that holds itself. Only modules can form cycles")
    return BadTypeError(f"{holder} cannot hold {reason}.")


def refuse_unstorable(value: Any, holder: str) -> None:
    """Raise unless a module's field may hold `value`."""
    try:
        Leaves().add(value, STORED)
    except (Refused, RecursionError) as reason:
        raise cannot_hold(holder, reason) from None
