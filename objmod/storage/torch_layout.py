"""How PyTorch names and arranges the arrays of the layers that we also have.

A *step* rearranges one array. Steps count axes from the end, so they suit stacked layers too.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from objmod import nn
from objmod.core.base.kinds import RngState
from objmod.core.graphs.graph import Flat
from objmod.nn.convolution import Conv, ConvTranspose
from objmod.nn.parameters import held
from objmod.nn.settings import is_setting
from objmod.nn.weight_norms import Reparametrized

Step: TypeAlias = Callable[[np.ndarray], np.ndarray]
Alias: TypeAlias = tuple[str, tuple[Step, ...]]  # our name, and the steps that go with it

RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(?:_l(\d{1,9})(_reverse)?)?")
_ATTENTION = re.compile(r"^(in|q|k|v)_proj_(weight|bias)$")
_WRAPPERS = {nn.Sequential: "layers", nn.RNN: "cell", nn.LoRA: "base", nn.Lazy: "layer"}
# What follows "parametrizations.<name>.", and what followed "<name>_" before that.
_PARAMETRIZED = {"original0": "g", "original1": "v", "original": "orig", "0._u": "u", "0._v": "v"}


def own_steps(layer: Any, name: str) -> tuple[Step, ...]:
    """The steps for an array that `layer` holds under the same name as PyTorch's layer does."""
    rank = _rank_of_weight(layer) if name in ("weight", "weight.value") else 0
    return (lambda x: np.moveaxis(x, (-rank, 1 - rank), (-1, -2)),) if rank else ()


def _rank_of_weight(layer: Any) -> int:
    """0, unless PyTorch's weight is `(out, in, *kernel)` where ours is `(*kernel, in, out)`."""
    if isinstance(layer, Conv | ConvTranspose):
        return layer.spatial_dims + 2
    return 2 if isinstance(layer, nn.Linear) else 0


def aliases(layer: Any, name: str) -> list[Alias] | None:
    """What PyTorch's `name` stands for in `layer`: nothing for a counter, or `None` if unknown."""
    if isinstance(layer, nn.BatchNorm) and name == "num_batches_tracked":
        return []
    if isinstance(layer, nn.MultiheadAttention):
        name = _ATTENTION.sub(r"\1_proj.\2", name)
        return fused_parts(layer, name, -2 if name.endswith("weight") else -1) or [(name, ())]
    if isinstance(layer, Reparametrized):
        return [_of_reparametrized(layer, name)]
    if found := RECURRENT.fullmatch(name):
        field, source, _, reverse = found.groups()
        if isinstance(layer, nn.Bidirectional):
            return [(f"{'backward' if reverse else 'forward'}.{name}", ())]
        if isinstance(layer, nn.RNNCell | nn.GRUCell | nn.LSTMCell):
            return [(f"{'input' if source == 'ih' else 'hidden'}_proj.{field}", ())]
    for cls, field in _WRAPPERS.items():
        if isinstance(layer, cls):
            return [(f"{field}.{name}", ())]
    return None


def fused_parts(layer: Any, name: str, axis: int) -> list[Alias] | None:
    """If `name` is of `in_proj`, which joins the three projections along `axis`, its parts."""
    projection, _, field = name.partition(".")
    if not isinstance(layer, nn.MultiheadAttention) or projection != "in_proj":
        return None
    # Groups of queries may share their keys and values, and then the three parts are unequal.
    sizes = [getattr(x, "out_features", None) for x in (layer.q_proj, layer.k_proj, layer.v_proj)]
    cuts = 3 if None in sizes else np.cumsum(sizes[:2])

    def part(index: int, x: np.ndarray) -> np.ndarray:
        return np.split(x, cuts, axis)[index]

    return [(f"{x}_proj.{field}", (functools.partial(part, i),)) for i, x in enumerate("qkv")]


def _of_reparametrized(wrapper: Reparametrized, name: str) -> Alias:
    """`torch.nn.utils` has an older and a newer way to name what these wrappers hold."""
    weight = wrapper.name
    newer = {f"parametrizations.{weight}.{new}": old for new, old in _PARAMETRIZED.items()}
    role = (newer | {f"{weight}_{old}": old for old in _PARAMETRIZED.values()}).get(name)
    is_spectral = isinstance(wrapper, nn.SpectralNorm)
    steps = own_steps(wrapper.layer, weight)
    if role == ("orig" if is_spectral else "v"):
        return f"layer.{weight}", ()
    if role == "g" and not is_spectral:
        return "scale", (*steps, lambda x: _along(x, wrapper.axis))
    if role == "u" and is_spectral:
        return "u", ()
    if role == "v" and is_spectral:
        return "v", (functools.partial(_columns, wrapper),) if steps else ()
    return f"layer.{name}", ()


def _along(x: np.ndarray, axis: int) -> np.ndarray:
    """The lengths of a weight norm, which have the weight's rank, as a vector."""
    if x.ndim < -axis or x.size != x.shape[axis]:
        raise ValueError("PyTorch took these lengths along another axis")
    return x.reshape(-1)


def _columns(wrapper: Any, v: np.ndarray) -> np.ndarray:
    """A spectral norm's `v`, whose elements are in the order of one row of the weight."""
    rank = _rank_of_weight(wrapper.layer)
    row = list(held(wrapper.layer.weight).shape[-rank:])
    row[wrapper.axis] = 1
    (to_ours,) = own_steps(wrapper.layer, "weight")
    return to_ours(v.reshape(*v.shape[:-1], row[-1], row[-2], *row[:-2])).reshape(v.shape)


def unpublished(flat: Flat) -> set[int]:
    """The arrays that a published file does not have: streams, caches and rates."""
    found = set()
    for index, (module, field, _) in enumerate(flat.slots):
        is_ours = isinstance(module, nn.KeyValueCache) or is_setting(module, field)
        if is_ours or issubclass(flat.kind(index), RngState):
            found.add(index)
    return found
