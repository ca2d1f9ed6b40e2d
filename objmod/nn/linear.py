"""Dense layers."""

import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Shaped

import objmod as om
from objmod.core.base.hints import Assignable, MaybeNone
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.checks import check_sizes, check_unstacked, checked_input, mismatch
from objmod.nn.meshes import out_sharding, spec_of
from objmod.nn.parameters import (
    LECUN_NORMAL,
    ZEROS,
    add_bias,
    floating,
    held,
    project,
    ready_for,
    weight_and_bias,
)


class Linear(om.Module):
    """`x @ weight + bias`, over the last axis.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        use_bias: If false, `bias` is `None`.
        dtype: How the parameters are stored. The layer computes in its floating input's dtype.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> linear = nn.Linear(3, 4, key=jax.random.key(0))
        >>> linear(jnp.ones((5, 3))).shape
        (5, 4)
    """

    weight: Assignable[Inexact[Array, "in_features out_features"], om.Shared]
    bias: Assignable[Inexact[Array, " out_features"] | MaybeNone, om.Shared]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        check_sizes(self, in_features=in_features, out_features=out_features)
        shape = in_features, out_features
        self.weight, self.bias = weight_and_bias(
            self, shape, dtype, weight_init, bias_init if use_bias else None, key
        )

    @property
    def in_features(self) -> int:
        """The size of the input's last axis."""
        return held(self.weight).shape[-2]

    @property
    def out_features(self) -> int:
        """The size of the output's last axis."""
        return held(self.weight).shape[-1]

    def __call__(
        self, x: Shaped[Array, "*batch in_features"]
    ) -> Inexact[Array, "*batch out_features"]:
        weight = held(self.weight)
        check_unstacked(self, weight, 2)
        x = floating(checked_input(self, x, weight.shape[0]), weight)
        return add_bias(project(x, weight), held(self.bias))


class Einsum(om.Module):
    """`jnp.einsum(equation, x, weight) + bias`, with any batch axes in front of `x`.

    The bias has the weight's axes that reach the output, in the output's order. The initializers
    see each map as a matrix, from the summed axes to the new ones.

    Args:
        equation: `"input,weight->output"`. A leading `...` on the input and output is optional.
        weight_shape: One size for each of the weight's labels.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> heads = nn.Einsum("d,dhk->hk", (8, 2, 4), key=jax.random.key(0))  # 2 heads of 4
        >>> heads(jnp.ones((5, 8))).shape
        (5, 2, 4)
    """

    weight: Assignable[Inexact[Array, "..."], om.Shared]
    bias: Assignable[Inexact[Array, "..."] | MaybeNone, om.Shared]
    equation: str

    def __init__(
        self,
        equation: str,
        weight_shape: Sequence[int],
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        self.equation = equation
        inputs, weights, outputs = self._labels()
        if not isinstance(weight_shape, Sequence) or len(weight_shape) != len(weights):
            raise mismatch(self, f"weight_shape to have one size each for {weights}", weight_shape)
        sizes = dict(zip(weights, weight_shape, strict=True))
        check_sizes(self, **{f"the size of {label}": size for label, size in sizes.items()})
        summed = [label for label in weights if label not in outputs]
        new = [label for label in weights if label in outputs and label not in inputs]
        apart = [label for label in weights if label in outputs and label in inputs]
        count, *shape = (math.prod(sizes[x] for x in labels) for labels in (apart, summed, new))
        init = weight_init, bias_init if use_bias else None
        weight, bias = jax.vmap(lambda key: weight_and_bias(self, (*shape,), dtype, *init, key))(
            jax.random.split(drawn(key), count)
        )

        def arranged(array: Array, labels: list[str], order: str) -> Array:
            array = array.reshape([sizes[label] for label in labels])
            return array.transpose([labels.index(label) for label in order if label in labels])

        self.weight = arranged(weight, apart + summed + new, weights)
        self.bias = None if bias is None else arranged(bias, apart + new, outputs)

    def _labels(self) -> tuple[str, ...]:
        pattern = r"(?:\.\.\.)?([a-zA-Z]*),([a-zA-Z]+)->(?:\.\.\.)?([a-zA-Z]*)"
        match = re.fullmatch(pattern, str(self.equation).replace(" ", ""))
        terms = match.groups() if match else ()
        has_repeats = any(len(set(term)) < len(term) for term in terms)
        if not terms or has_repeats or set(terms[2]) - set(terms[0] + terms[1]):
            fix = "No term may repeat a label, and each label of the output must come from another."
            raise mismatch(self, 'an equation such as "d,dhk->hk"', repr(self.equation), fix)
        return terms

    def __call__(self, x: Shaped[Array, "..."]) -> Inexact[Array, "..."]:
        inputs, weights, outputs = self._labels()
        weight, bias = held(self.weight), held(self.bias)
        check_unstacked(self, weight, len(weights))
        sizes = dict(zip(weights, weight.shape, strict=True))
        x = floating(checked_input(self, x, *[sizes.get(a, a) for a in inputs]), weight)
        weight, batch = ready_for(x, weight, len(inputs)), x.ndim - len(inputs)
        pairs = zip(inputs + weights, spec_of(x)[batch:] + spec_of(weight), strict=True)
        axes = {label: entry for label, entry in pairs if entry}
        sharding = out_sharding(*spec_of(x)[:batch], *map(axes.get, outputs))
        y = jnp.einsum(f"...{inputs},{weights}->...{outputs}", x, weight, out_sharding=sharding)
        shape = [sizes.get(label, 1) for label in outputs]
        return add_bias(y, None if bias is None else bias.reshape(shape))
