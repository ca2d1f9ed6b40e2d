"""Making an exception that passes through a transform point at the user's code.

Everything is read from the traceback afterwards, so a call that succeeds pays nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FrameType, MethodType, TracebackType
from typing import Any, ParamSpec, TypeVar

import jax

from objmod.core.base.errors import ObjmodError
from objmod.core.base.node import Node, open_fields
from objmod.core.graphs.running import run_named, source_of
from objmod.core.trees.tree import join, leaves_with_paths
from objmod.lifting.debugging import diagnose

P = ParamSpec("P")
R = TypeVar("R")

_NOTE = "Raised in the module at "
_MACHINERY = tuple(f"objmod.{x}." for x in ("core", "lifting", "transforms", "ode", "inspecting"))
_GLUE = (*_MACHINERY, "jax.", "contextlib")


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)


def _called_module(frame: FrameType) -> Node | None:
    """The module of which `frame` runs a method, unless that is one of `Module`'s own."""
    code = frame.f_code
    if code.co_varnames[:1] != ("self",) or (
        _is_in(frame, _MACHINERY) and code.co_name != "__call__"
    ):
        return None
    module = frame.f_locals.get("self")
    return module if isinstance(module, Node) else None


def _running_module(frame: FrameType) -> Node | None:
    """The hook on traced calls knows the module. An eager call or a constructor shows `self`."""
    module = frame.f_locals.get("module") if frame.f_code is run_named.__code__ else None
    return module if isinstance(module, Node) else _called_module(frame)


def _modules_in(value: Any, path: str) -> list[tuple[str, Node]]:
    with contextlib.suppress(Exception):  # a variable or a broken field may hold anything
        return [(at, x) for at, x in leaves_with_paths(value, path) if isinstance(x, Node)]
    return []


def _roots(frame: FrameType) -> Iterator[tuple[str, Node]]:
    """The modules that a frame's variables hold, each with a name to start a path with."""
    if _is_in(frame, _GLUE) and _running_module(frame) is None:
        return
    if frame.f_code is run_named.__code__:
        yield type(module := frame.f_locals["module"]).__name__, module
        return
    named = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    for name, value in [*frame.f_locals.items(), *named.items()]:
        for path, module in _modules_in(value, name):
            yield type(module).__name__ if isinstance(value, Node | MethodType) else path, module


def _path_to(target: Node, frames: list[FrameType]) -> str | None:
    """The first path to `target` from the outermost variable that holds it as a part.

    This reads the modules' own dicts: a read through the current scope would count as a use.
    """
    seen = {id(target)}
    for name, root in (found for frame in frames for found in _roots(frame)):
        pending = [] if source_of(root) is target and "." not in name else [(name, root)]
        while pending:
            path, module = pending.pop()
            if source_of(module) is target:
                return path
            if id(module) not in seen:
                seen.add(id(module))
                fields = open_fields(module, module._objmod_values).items()
                below = [x for name, value in fields for x in _modules_in(value, join(path, name))]
                pending += reversed(below)
    return None


def _note_path(error: Exception, frames: list[FrameType]) -> None:
    called = [module for module in map(_running_module, frames) if module is not None]
    path = _path_to(source_of(called[-1]), frames) if called else None
    if path is not None:
        # A transform further in may have left a note, from the part of the stack that it saw.
        notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_NOTE)]
        vars(error)["__notes__"] = [f"{_NOTE}{path} ({type(called[-1]).__name__}).", *notes]


def _drop_frames(error: Exception, links: list[TracebackType]) -> None:
    """Drop objmod's frames, except the innermost ones if the error may be a fault in objmod."""
    kept, drops = None, isinstance(error, ObjmodError)
    for link in reversed(links):
        frame = link.tb_frame
        drops = drops or not _is_in(frame, _GLUE)
        is_call = link is not links[0] and _called_module(frame) is not None
        if is_call or not (drops and _is_in(frame, _MACHINERY)):
            kept = TracebackType(kept, frame, link.tb_lasti, link.tb_lineno)
    error.with_traceback(kept)


def explain(error: Exception, again: Callable[[], Any]) -> None:
    """Note the cause of `error` and the module that raised it, and drop objmod's frames.

    Call this as the error leaves a transform. `again()` repeats the transform's call.
    """
    diagnose(error, again)
    links, link = [], error.__traceback__
    while link is not None:
        links.append(link)
        link = link.tb_next
    # The first frame is still running. Reading its locals would tie `error` into a cycle, which
    # would keep the other frames' tracers alive.
    _note_path(error, [link.tb_frame for link in links[1:]])
    if jax.config.jax_traceback_filtering != "off":  # pyright: ignore[reportAttributeAccessIssue]
        _drop_frames(error, links)


def explained(transform: Callable[P, R]) -> Callable[P, R]:
    """For the transforms that call their function at once."""

    @functools.wraps(transform)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return transform(*args, **kwargs)
        except Exception as error:
            explain(error, functools.partial(transform, *args, **kwargs))
            raise

    return call
