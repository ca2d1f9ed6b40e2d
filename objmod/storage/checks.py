"""What saving and loading both ask of their arguments."""

import os
import re
from typing import Any

from objmod.core.base.errors import BadTypeError, CheckpointError
from objmod.core.graphs.graph import Flat, survey
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.trees.messages import abridge, describe
from objmod.storage.refusals import refusal
from objmod.transforms.materialize import is_unbuilt

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, since `Path` drops the second


def checked_path(verb: str, path: Any) -> str:
    """`path` as the name of a local file."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(
            f"om.{verb} takes a path first, not {describe(path)}.\nWrite om.{verb}(path, model)."
        )
    text = os.fsdecode(path)
    if _URL.match(text):
        raise refusal(
            f"om.{verb} works on local files, and {text} is a URL",
            "Use a local copy or a mounted folder. For a bucket, give om.state(obj) to Orbax",
        )
    if "\0" in text:
        raise refusal(f"om.{verb} was given the path {text!r}", "Remove its null character")
    return os.path.expanduser(text)


def checked_survey(verb: str, obj: Any) -> Flat:
    if current_trace() is not EAGER:
        raise CheckpointError(
            f"om.{verb} was called inside a transform, where it would run only while tracing.\n"
            "Call it outside, between steps."
        )
    flat = survey(obj)
    if not flat.modules and not flat.arrays:
        raise BadTypeError(
            f"om.{verb} found no module or array in {describe(obj)}.\n"
            'Pass a module, or a pytree of them such as {"model": model, "optimizer": optimizer}.'
        )
    unbuilt = [
        name or "the root"
        for node, name in flat.layout.module_paths.items()
        if is_unbuilt(flat.modules[node])
    ]
    if unbuilt:
        raise CheckpointError(
            f"om.{verb} needs every Lazy layer built, and these are not: {abridge(unbuilt)}.\n"
            "Call om.materialize(model, *example_inputs) first."
        )
    return flat
