"""The internal names that users' pickles hold, each of which must go on resolving.

A pickle names a function or class by its module. Such a name keeps its meaning and its arguments;
a transform's function also keeps its options, and a class its attributes. A public name may be
pickled too, so a module that defines one stays where it is, or gets a line in `MOVED`.
"""

import importlib
import sys

# By the module that the pickles name.
INTERNAL = {
    "objmod.core.copying": ["fill_modules", "named_function", "new_module", "same_module"],
    "objmod.core.errors": ["BadTypeError", "BadValueError", "FieldError"],
    "objmod.core.graph": ["_graph_of"],
    "objmod.core.methods": ["Method"],
    "objmod.core.node": ["Marks"],
    "objmod.core.pytree": ["_Shown"],
    "objmod.core.static": ["Keyed"],
    "objmod.core.ties": ["Tie"],
    "objmod.nn.checks": ["LayerError"],
    "objmod.nn.lazy": ["_build"],
    "objmod.training.checkpoints.loading": ["NoCheckpointError"],
    "objmod.training.summary": ["_Table"],
    "objmod.transforms.abstract": ["_make_jaxpr"],
    "objmod.transforms.autodiff": [
        *("_grad", "_hessian", "_jacfwd", "_jacrev", "_pull_back", "_value_and_grad"),
    ],
    "objmod.transforms.checkpoint": ["_checkpoint"],
    "objmod.transforms.custom_rules": ["CustomJVP", "CustomVJP", "_custom_jvp", "_custom_vjp"],
    "objmod.transforms.jit.api": ["_Jitted", "_jit"],
    "objmod.transforms.pure": ["Snapshot"],
    "objmod.transforms.shard_map": ["_shard_map"],
    "objmod.transforms.tangents": ["Template"],
    "objmod.transforms.vmap": ["_vmap"],
    "objmod.transforms.wrapper": ["Transformed"],
}

# From the name in older pickles to the module's present one.
MOVED = {
    "objmod.training.checkpoints": "objmod.storage",
    "objmod.training.checkpoints.loading": "objmod.storage.loading",
    "objmod.training.checkpoints.saving": "objmod.storage.saving",
    "objmod.training.sharding": "objmod.sharding",
    "objmod.training.sharding.api": "objmod.sharding.api",
    "objmod.training.summary": "objmod.inspecting.summary",
    "objmod.transforms.axes": "objmod.lifting.axes",
    "objmod.transforms.ode": "objmod.ode.api",
    "objmod.transforms.tangents": "objmod.lifting.tangents",
    "objmod.transforms.wrapper": "objmod.lifting.wrapper",
}


def keep_moved_modules_importable() -> None:
    sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
