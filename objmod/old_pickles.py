"""All that serves the pickles of earlier releases. No other file knows about old data.

Those pickles name classes and functions by the files that held them then, and some hold attributes
that have since changed.
"""

import sys
from collections import defaultdict
from types import MethodType, ModuleType
from typing import Any

from objmod.core.base.node import Fields, Node
from objmod.core.base.pickling import internal_names, migrations
from objmod.core.closures.fingerprints import ATOMS
from objmod.core.trees.methods import Method
from objmod.core.trees.tree import Form
from objmod.training.groups import Group
from objmod.training.optimizer import Optimizer

# The names in each file of version 0.1. This table is frozen, since later pickles name no file.
# Each is now a public name or, without its underscore, one in `objmod.internal`.
OLD_NAMES = {
    "core.classes": "_Constructor _Params _left_to_subclass note_post_init",
    "core.copying": "fill_modules named_function new_module same_module",
    "core.declarations": "Rule _is_floating_array _never is_number",
    "core.errors": (
        "BadTypeError BadValueError CheckpointError FieldError LostUpdateWarning MutationError "
        "ObjmodError RecompileWarning SolveError SolveWarning StaleWarning StructureError"
    ),
    "core.fields": "FieldDescriptor buffer field",
    "core.filters": "All Not",
    "core.graph": "GraphDef _graph_of",
    "core.kinds": "Buffer Frozen Kind OptState Param RngState",
    "core.method_trees": "_ReadOnly",
    "core.methods": "Method _Unbound",
    "core.module": "Module _ModuleMeta",
    "core.node": "Marks Node",
    "core.pytree": "_Meta _Shown",
    "core.rng": "Rng",
    "core.shared": "Shared",
    "core.state": "clone merge split state update",
    "core.static": "Keyed",
    "core.surgery": "freeze modules replace unfreeze",
    "core.ties": "Tie",
    "core.tree": "Form",
    "inspecting.capturing": "Watched capture intercept record",
    "inspecting.summary": "_Table summary",
    "lifting.axes": "Axes",
    "lifting.tangents": "Template",
    "lifting.wrapper": "Transformed",
    "nn.activations": "PReLU",
    "nn.attention": "MultiheadAttention",
    "nn.cache": "KeyValueCache",
    "nn.cells": "GRUCell LSTMCell RNNCell _Cell",
    "nn.checks": "LayerError",
    "nn.containers": "Identity MLP Sequential Stack",
    "nn.convolution": (
        "Conv Conv1d Conv2d Conv3d ConvTranspose ConvTranspose1d ConvTranspose2d "
        "ConvTranspose3d _Convolution"
    ),
    "nn.dropout": "Dropout",
    "nn.embedding": "Embedding RotaryEmbedding",
    "nn.lazy": (
        "LazyConv1d LazyConv2d LazyConv3d LazyConvTranspose1d LazyConvTranspose2d "
        "LazyConvTranspose3d LazyLinear _LazyConvolution _build"
    ),
    "nn.linear": "Einsum Linear",
    "nn.lora": "LoRA LoRAParam add_lora merge_lora",
    "nn.normalization": "BatchNorm GroupNorm InstanceNorm LayerNorm RMSNorm _Norm",
    "nn.ode": "NeuralODE",
    "nn.pooling": (
        "AdaptiveAvgPool AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool "
        "AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d AvgPool AvgPool1d AvgPool2d "
        "AvgPool3d MaxPool MaxPool1d MaxPool2d MaxPool3d _AdaptivePool _Pool"
    ),
    "nn.recurrent": "Bidirectional RNN",
    "nn.settings": "Tunable",
    "nn.upsampling": "Upsample",
    "nn.weight_norms": "Reparametrized SpectralNorm WeightNorm",
    "ode.api": "filter_odeint",
    "ode.failure": "SolveStats",
    "sharding.annotations": "annotate",
    "sharding.api": "init_sharded shard",
    "storage.files": "NoCheckpointError",
    "storage.loading": "NoCheckpointError load",
    "storage.saving": "save",
    "training.averaging": "MovingAverage",
    "training.casting": "cast",
    "training.checkpoints.loading": "NoCheckpointError load",
    "training.checkpoints.saving": "save",
    "training.masks": "mask",
    "training.metrics": "Accuracy Collection Mean",
    "training.optimizer": "Optimizer",
    "training.sharding.api": "init_sharded shard",
    "training.summary": "_Table summary",
    "transforms.abstract": "_make_jaxpr filter_eval_shape filter_make_jaxpr",
    "transforms.autodiff": (
        "_grad _hessian _jacfwd _jacrev _pull_back _value_and_grad filter_grad filter_hessian "
        "filter_jacfwd filter_jacrev filter_jvp filter_value_and_grad filter_vjp"
    ),
    "transforms.axes": "Axes",
    "transforms.branches": "filter_cond filter_switch",
    "transforms.checkify": "_checkify filter_checkify",
    "transforms.checkpoint": "_checkpoint filter_checkpoint",
    "transforms.custom_rules": (
        "CustomJVP CustomVJP _custom_jvp _custom_vjp filter_custom_jvp filter_custom_vjp"
    ),
    "transforms.jit.api": "_Jitted _jit filter_jit",
    "transforms.lazy": "Lazy materialize",
    "transforms.loops": "filter_fori_loop filter_scan filter_while_loop",
    "transforms.ode": "filter_odeint",
    "transforms.pure": "Snapshot pure",
    "transforms.shard_map": "_shard_map filter_shard_map",
    "transforms.tangents": "Template",
    "transforms.vmap": "_vmap filter_vmap",
    "transforms.wrapper": "Transformed",
}
_RENAMED = {"_build": "build_lazy_layer", "_is_floating_array": "never"}


def serve() -> None:
    """Make the old names importable, and have old attributes migrated as they are loaded."""
    packages = [sys.modules[name] for name in ("objmod", "objmod.nn", "objmod.metrics")]
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    present = internal_names | public
    for file, names in OLD_NAMES.items():
        module = _module_named(f"objmod.{file}")
        for name in names.split():
            vars(module).setdefault(name, present[_RENAMED.get(name) or name.lstrip("_")])
    migrations.append(_migrate)


def _module_named(name: str) -> ModuleType:
    """The module of that name, or an empty one in its place if it is gone."""
    if name not in sys.modules:
        _module_named(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


def _migrate(cls: type, stored: Any) -> Any:
    if cls is Form:
        return _with_method_tag(stored if type(stored) is Form else _form_of_tuple(*stored))
    if issubclass(cls, Optimizer) and "_update" in stored:
        stored = _with_groups(stored)
    return _with_later_fields(cls, stored)


def _form_of_tuple(tag: Any, first: Any, second: Any, factory: Any = None) -> Form:
    """The first tree structures described a container by a plain tuple."""
    if tag is dict:
        return Form(defaultdict, first, factory) if factory else Form(dict, first)
    return Form(tag, second, first)


def _with_method_tag(form: Form) -> Form:
    """A bound method had Python's own class as its tag, and at first only a function as detail."""
    if form.tag is not MethodType:
        return form
    return Form(Method, ("",), form.detail if type(form.detail) is tuple else (form.detail, None))


def _with_groups(fields: Fields) -> Fields:
    """An optimizer had three fields: the parts of its one group, or else tuples of such parts."""
    fields = dict(fields)
    parts = [fields.pop(name) for name in ("_update", "_paths", "_structure")]
    rows = [parts] if callable(parts[0]) else zip(*parts, strict=True)
    return fields | {"_groups": tuple(Group._make([*row, n]) for n, row in enumerate(rows))}


def _with_later_fields(cls: type[Node], fields: Fields) -> Fields:
    """`fields` and the constant defaults of any added since, in the order of a new module's."""
    declared = cls._objmod_fields
    added = {
        name: declared[name].default
        for name in cls._objmod_kindless - fields.keys()
        if type(declared[name].default) in ATOMS
    }
    merged = fields | added
    return {name: merged[name] for name in declared if name in merged} | merged
