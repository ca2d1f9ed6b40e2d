"""Low-rank adaptation: training a small correction to frozen weights."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Shaped

import objmod as om
from objmod.core.graphs.filters import matching, warn_of_unused_globs
from objmod.core.graphs.graph import survey
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import (
    check_sizes,
    check_unstacked,
    checked_input,
    checked_number,
    describe,
    mismatch,
)
from objmod.nn.lazy_layers import Lazy
from objmod.nn.linear import Linear
from objmod.nn.parameters import cast, check_dtype, floating, held, project, store, widened
from objmod.nn.weight_norms import Reparametrized

T = TypeVar("T")


class LoRAParam(om.Param):
    """The kind of a `LoRA`'s own arrays: `om.state(model, nn.LoRAParam)` is just the adapters.

    Examples:
        >>> layer = nn.LoRA(nn.Linear(3, 4, key=jax.random.key(0)), 2, key=jax.random.key(1))
        >>> list(om.state(layer, nn.LoRAParam))
        ['down', 'up']
    """


class LoRA(om.Module):
    """`base(x) + alpha / rank * x @ down @ up`. Since `up` starts at zero, so does the correction.

    Args:
        base: The layer to adapt, which is frozen in place.
        rank: The inner size of the correction.
        alpha: The correction is scaled by `alpha / rank`; by default 1.
        dtype: How the adapters are stored.
        key: The key for `down`, whose variance is `1 / in_features`.

    Examples:
        >>> layer = nn.LoRA(nn.Linear(3, 4, key=jax.random.key(0)), 2, key=jax.random.key(1))
        >>> layer(jnp.ones(3)).shape
        (4,)
        >>> list(om.state(layer, om.Frozen))
        ['base.weight', 'base.bias']
    """

    base: Linear
    down: Inexact[Array, "in_features rank"] = om.field(kind=LoRAParam)
    up: Inexact[Array, "rank out_features"] = om.field(kind=LoRAParam)
    scale: float

    def __init__(
        self,
        base: Linear,
        rank: int,
        *,
        alpha: float | None = None,
        dtype: DTypeLike = jnp.float32,
        key: KeySource,
    ):
        if not isinstance(base, Linear):
            raise mismatch(self, "a Linear", describe(base), "For a whole model, use nn.add_lora.")
        check_sizes(self, rank=rank)
        check_dtype(self, dtype)
        self.scale = 1.0 if alpha is None else checked_number(self, "alpha", alpha) / rank
        *stacked, inputs, outputs = held(base.weight).shape  # as the blocks of a `Stack` are
        down = jax.random.normal(drawn(key), (*stacked, inputs, rank), dtype)
        self.down = down / math.sqrt(inputs)
        self.up = jnp.zeros((*stacked, rank, outputs), dtype)
        self.base = om.freeze(base)

    @property
    def in_features(self) -> int:
        """The size of the input's last axis."""
        return held(self.down).shape[-2]

    @property
    def out_features(self) -> int:
        """The size of the output's last axis."""
        return held(self.up).shape[-1]

    def __call__(
        self, x: Shaped[Array, "*batch in_features"]
    ) -> Inexact[Array, "*batch out_features"]:
        down, up = held(self.down), held(self.up)
        check_unstacked(self, down, 2)
        x = floating(checked_input(self, x, self.in_features), down)
        return self.base(x) + self.scale * project(project(x, down), up)

    def merged(self) -> Linear:
        """A copy of `base` with the correction added to its weight. It is still frozen."""
        if type(self.base).__call__ is not Linear.__call__:
            received = f"{describe(self.base)}, which has its own __call__"
            raise mismatch(self, "a base that computes x @ weight + bias, to merge it", received)
        merged = om.clone(self.base)
        weight, down, up = map(held, (merged.weight, self.down, self.up))
        correction = self.scale * jnp.matmul(widened(down), widened(up), precision="highest")
        store(merged, "weight", cast(widened(weight) + correction, weight.dtype))
        return merged


def add_lora(
    model: T,
    rank: int,
    where: Any = ...,
    *,
    alpha: float | None = None,
    dtype: DTypeLike = jnp.float32,
    key: KeySource,
) -> T:
    """Wrap the `Linear` layers of `model` in `LoRA`, freeze all but the adapters, and return it.

    It works in place, and a shared layer stays shared. It passes over layers that are already
    inside a `LoRA`, `WeightNorm` or `SpectralNorm`.

    Args:
        model: A module, or a list or dict that holds modules.
        rank: The inner size of each correction.
        where: A filter on the layers' weights, such as `"*.q_proj.*"` or `nn.MultiheadAttention`.
            If it matches none, nothing is changed and it raises.
        alpha: Each correction is scaled by `alpha / rank`; by default 1.
        dtype: How the adapters are stored.
        key: The key that is split among the adapters.

    Examples:
        >>> model = nn.MLP(3, 4, width=4, depth=1, key=jax.random.key(0))
        >>> model = nn.add_lora(model, 2, where="layers.0.*", key=jax.random.key(1))
        >>> list(om.state(model, om.Param))
        ['layers.0.down', 'layers.0.up']
    """
    if unbuilt := [path for path, lazy in om.modules(model, Lazy) if lazy.layer is None]:
        fix = "Call om.materialize(model, *example_inputs) first."
        raise mismatch("add_lora", "a built model", f"lazy layers at {unbuilt}", fix)
    adaptable = om.All((om.Param, om.Frozen), om.Not((LoRA, Reparametrized)))
    layers = _linears_by_weight(model)
    flat = survey(model)
    matched = flat.by_path(matching(om.All(where, adaptable), flat))
    chosen = [x for path in matched for x in layers.get(path, ())]
    if not chosen:
        paths = [path for path in om.state(model, adaptable) if path in layers]
        fix = f"Choose among: {', '.join(paths[:8])}{', ...' if len(paths) > 8 else ''}."
        expected = "`where` to match the weight of a Linear inside the model"
        raise mismatch("add_lora", expected, repr(where), fix if paths else "It has none to adapt.")
    warn_of_unused_globs(where, flat)
    om.replace(model, Linear, lambda layer: layer)  # raise now, if it will, before any is frozen
    keys = jax.random.split(drawn(key), len(chosen))
    adapters = {
        id(layer): LoRA(layer, rank, alpha=alpha, dtype=dtype, key=layer_key)
        for layer, layer_key in zip(chosen, keys, strict=True)
    }
    om.replace(model, Linear, lambda layer: adapters.get(id(layer), layer))
    return om.freeze(model, om.Not(LoRAParam))


def _linears_by_weight(model: Any) -> dict[str, list[Linear]]:
    """The layers that use each weight, by its first path. Tied layers have one weight."""
    tied = {id(shared): f"{path}.value" for path, shared in om.modules(model, om.Shared)}
    layers: dict[str, list[Linear]] = {}
    for path, layer in om.modules(model, Linear):
        layers.setdefault(tied.get(id(layer.weight), f"{path}.weight"), []).append(layer)
    return layers


def merge_lora(model: T) -> T:
    """Replace each `LoRA` in `model` by its `merged()` layer, in place, and return `model`.

    The parameters stay frozen; `om.unfreeze(model)` makes them trainable again.

    Args:
        model: A module, or a list or dict that holds modules.

    Examples:
        >>> model = nn.MLP(3, 4, width=4, depth=1, key=jax.random.key(0))
        >>> model = nn.add_lora(model, 2, key=jax.random.key(1))
        >>> type(nn.merge_lora(model).layers[0]).__name__
        'Linear'
    """
    om.replace(model, LoRA, LoRA.merged)
    return model
