"""Mutable, object-oriented modules for JAX, with explicit state extraction."""

from objmod import metrics
from objmod.core.base.errors import (
    CheckpointError,
    LostUpdateWarning,
    MutationError,
    ObjmodError,
    RecompileWarning,
    SolveError,
    SolveWarning,
    StaleWarning,
    StructureError,
)
from objmod.core.base.kinds import Buffer, Frozen, Kind, OptState, Param, RngState
from objmod.core.base.pickling import publish
from objmod.core.graphs.filters import All, Not
from objmod.core.graphs.graph import GraphDef
from objmod.core.modules.blending import blend
from objmod.core.modules.fields import buffer, field
from objmod.core.modules.module import Module
from objmod.core.modules.populations import put, stack, take
from objmod.core.modules.rng import Rng
from objmod.core.modules.shared import Shared
from objmod.core.modules.state import clone, merge, split, state, update
from objmod.core.modules.surgery import freeze, modules, replace, unfreeze
from objmod.inspecting.capturing import capture, intercept, record
from objmod.inspecting.summary import summary
from objmod.lifting.axes import Axes
from objmod.ode.api import filter_odeint, filter_sdeint
from objmod.ode.events import Event
from objmod.ode.failure import SolveStats
from objmod.sharding import annotate, init_sharded, shard
from objmod.training.averaging import MovingAverage
from objmod.training.casting import cast
from objmod.training.masks import mask
from objmod.training.optimizer import Optimizer
from objmod.transforms.abstract import filter_eval_shape, filter_make_jaxpr
from objmod.transforms.autodiff import (
    filter_grad,
    filter_hessian,
    filter_jacfwd,
    filter_jacrev,
    filter_jvp,
    filter_value_and_grad,
    filter_vjp,
)
from objmod.transforms.branches import filter_cond, filter_switch
from objmod.transforms.checkify import filter_checkify
from objmod.transforms.checkpoint import filter_checkpoint
from objmod.transforms.custom_rules import filter_custom_jvp, filter_custom_vjp
from objmod.transforms.jit.api import filter_jit
from objmod.transforms.loops import filter_fori_loop, filter_scan, filter_while_loop
from objmod.transforms.materialize import materialize
from objmod.transforms.pure import pure
from objmod.transforms.shard_map import filter_shard_map
from objmod.transforms.vmap import filter_vmap

# isort: split
# Last, because the layers are written against the names above, and checkpoints know the layers.
from objmod import internal, nn, old_pickles  # noqa: F401
from objmod.storage import load, save

__all__ = [
    "All",
    "Axes",
    "Buffer",
    "CheckpointError",
    "Event",
    "Frozen",
    "GraphDef",
    "Kind",
    "LostUpdateWarning",
    "Module",
    "MovingAverage",
    "MutationError",
    "Not",
    "ObjmodError",
    "OptState",
    "Optimizer",
    "Param",
    "RecompileWarning",
    "Rng",
    "RngState",
    "Shared",
    "SolveError",
    "SolveStats",
    "SolveWarning",
    "StaleWarning",
    "StructureError",
    "annotate",
    "blend",
    "buffer",
    "capture",
    "cast",
    "clone",
    "field",
    "filter_checkify",
    "filter_checkpoint",
    "filter_cond",
    "filter_custom_jvp",
    "filter_custom_vjp",
    "filter_eval_shape",
    "filter_fori_loop",
    "filter_grad",
    "filter_hessian",
    "filter_jacfwd",
    "filter_jacrev",
    "filter_jit",
    "filter_jvp",
    "filter_make_jaxpr",
    "filter_odeint",
    "filter_scan",
    "filter_sdeint",
    "filter_shard_map",
    "filter_switch",
    "filter_value_and_grad",
    "filter_vjp",
    "filter_vmap",
    "filter_while_loop",
    "freeze",
    "init_sharded",
    "intercept",
    "load",
    "mask",
    "materialize",
    "merge",
    "metrics",
    "modules",
    "nn",
    "pure",
    "put",
    "record",
    "replace",
    "save",
    "shard",
    "split",
    "stack",
    "state",
    "summary",
    "take",
    "unfreeze",
    "update",
]

publish(__name__)
old_pickles.serve()
