"""Reading modules while another thread trains them.

A step stores all its arrays in one call of C code, which no other thread interrupts. A reader takes
its copy of the fields in the same way. A step that donates also deletes the old arrays, so it and
a reader who still needs those take turns.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from objmod.core.base.node import Fields, Node
from objmod.core.scopes.scope import fields_of

# The threads that are reading arrays, and those that are donating some. Each adds itself to its own
# set before it looks at the other, so they cannot both go ahead.
readers: set[int] = set()
donors: set[int] = set()

_PAUSE = 1e-4
_LONGEST_WAIT = 60  # a reader may be a callback of the very step that it waits for


def fields_at_once(modules: Sequence[Node]) -> list[Fields]:
    """A copy of the fields of each module, all from one moment."""
    return [*map(dict, [*map(fields_of, modules)])]


@contextlib.contextmanager
def undonated() -> Iterator[None]:
    """Meanwhile, no other thread donates an array. Take the arrays out of their modules inside."""
    thread, deadline = threading.get_ident(), time.monotonic() + _LONGEST_WAIT
    is_outermost = thread not in readers
    try:
        readers.add(thread)
        while donors - {thread} and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        yield
    finally:
        if is_outermost:
            readers.discard(thread)


@contextlib.contextmanager
def donating() -> Iterator[None]:
    """Around a donating program and the storing of its outputs. It waits for readers."""
    thread = threading.get_ident()
    try:
        donors.add(thread)
        while readers - {thread}:
            donors.discard(thread)
            time.sleep(_PAUSE)
            donors.add(thread)
        yield
    finally:
        donors.discard(thread)
