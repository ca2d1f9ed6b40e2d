"""What saving and loading both ask of their arguments."""

import os
from typing import Any

from objmod.core.errors import BadTypeError, CheckpointError
from objmod.core.graph import Flat, survey
from objmod.core.jax_internals import EAGER, current_trace
from objmod.core.messages import abridge, describe
from objmod.transforms.lazy import Lazy


def checked_survey(verb: str, path: Any, obj: Any) -> Flat:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(
            f"om.{verb} takes a path first, not {describe(path)}.\nWrite om.{verb}(path, model)."
        )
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
        if isinstance(module := flat.modules[node], Lazy) and module.layer is None
    ]
    if unbuilt:
        raise CheckpointError(
            f"om.{verb} needs every Lazy layer built, and these are not: {abridge(unbuilt)}.\n"
            "Call om.materialize(model, *example_inputs) first."
        )
    return flat
