"""Layers made of other layers."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, PRNGKeyArray, Shaped

import objmod as om
from objmod.core.modules.rng import KeySource, drawn
from objmod.nn.appends import HeldBack, hold_back, write_held_back
from objmod.nn.cache import KeyValueCache
from objmod.nn.checks import (
    check_callable,
    check_sizes,
    checked_input,
    describe,
    is_integer,
    mismatch,
)
from objmod.nn.linear import Linear
from objmod.nn.parameters import LECUN_NORMAL, ZEROS

T = TypeVar("T")


class Identity(om.Module):
    """Returns its input: a stand-in for a layer that is left out.

    Examples:
        >>> nn.Identity()(3)
        3
    """

    def __call__(self, x: T) -> T:
        return x


class Sequential(om.Module):
    """Calls each layer on the result of the one before.

    It can be indexed, sliced and iterated; a slice shares its layers with the original.

    Args:
        *layers: Modules or plain functions.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4, key=jax.random.key(0)), jax.nn.relu)
        >>> model(jnp.ones(3)).shape
        (4,)
        >>> model[0].out_features
        4
    """

    layers: list[Callable[..., Any]]

    def __init__(self, *layers: Any):
        for index, layer in enumerate(layers):
            fix = "Pass the layers one by one: Sequential(*layers)."
            check_callable(self, f"layer {index}", layer, fix)
        self.layers = list(layers)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class MLP(om.Module):
    """A multilayer perceptron: hidden layers of one width, then a linear output layer.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        width: The number of features of each hidden layer.
        depth: The number of hidden layers. With 0 it is one `Linear`.
        activation: The function that follows each hidden layer.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Examples:
        >>> mlp = nn.MLP(3, 4, width=4, depth=1, key=jax.random.key(0))
        >>> mlp(jnp.ones(3)).shape
        (4,)
        >>> [layer.weight.shape for layer in mlp.layers]
        [(3, 4), (4, 4)]
    """

    layers: list[Linear]
    activation: Callable[..., Any]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        depth: int,
        activation: Callable[..., Any] = jax.nn.relu,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        check_sizes(self, in_features=in_features, out_features=out_features)
        check_sizes(self, depth=depth, least=0)
        check_sizes(self, width=width, least=min(depth, 1))
        check_callable(self, "activation", activation)
        sizes = [in_features, *[width] * depth, out_features]
        keys = jax.random.split(drawn(key), depth + 1)
        options: dict[str, Any] = {"weight_init": weight_init, "bias_init": bias_init}
        self.layers = [
            Linear(sizes[i], sizes[i + 1], use_bias=use_bias, dtype=dtype, key=keys[i], **options)
            for i in range(depth + 1)
        ]
        self.activation = activation

    def __call__(
        self, x: Shaped[Array, "*batch in_features"]
    ) -> Inexact[Array, "*batch out_features"]:
        layers, activation = self.layers, self.activation
        # Surgery may have put anything in the first layer's place.
        x = checked_input(self, x, getattr(layers[0], "in_features", "features"))
        for layer in layers[:-1]:
            x = activation(layer(x))
        return layers[-1](x)


class Stack(om.Module):
    """`depth` blocks of one structure, run one after another by `om.filter_scan`.

    The block is traced and compiled once, however deep the stack is. `stack[i]` gives a copy of
    block `i`.

    Args:
        build: Called as `build(key=key)` to make one block. Block `i` equals the one built from
            `jax.random.split(key, depth)[i]`.
        depth: The number of blocks.
        checkpoint: Recompute the inside of each block in the backward pass, to save memory. One of
            `jax.checkpoint_policies` does so too, and keeps the values that it names.
        key: The key that is split among the blocks.

    Attributes:
        blocks: One block, each of whose arrays has a leading axis of size `depth`.

    Examples:
        >>> stack = nn.Stack(lambda key: nn.Linear(4, 4, key=key), 3, key=jax.random.key(0))
        >>> stack(jnp.ones(4)).shape
        (4,)
        >>> stack.blocks.weight.shape
        (3, 4, 4)
        >>> stack[0].weight.shape
        (4, 4)
    """

    blocks: Any
    depth: int
    checkpoint: bool | Callable[..., Any]

    def __init__(
        self,
        build: Callable[..., Any],
        depth: int,
        *,
        checkpoint: bool | Callable[..., Any] = False,
        key: KeySource,
    ):
        if isinstance(build, om.Module) or not callable(build):
            fix = "Write Stack(lambda key: Block(..., key=key), depth, key=key)."
            raise mismatch(self, "a function that builds one block", describe(build), fix)
        check_sizes(self, depth=depth)
        if isinstance(checkpoint, str):
            fix = "Pass one such as jax.checkpoint_policies.dots_saveable."
            raise mismatch(self, "checkpoint to be a boolean or a policy", repr(checkpoint), fix)
        ranks: dict[str, int] = {}

        def build_one(key: PRNGKeyArray) -> Any:
            block = build(key=key)
            check_callable(self, "the built block", block)
            ranks.update({path: array.ndim for path, array in om.state(block).items()})
            return block

        self.blocks = om.filter_vmap(build_one)(jax.random.split(drawn(key), depth))
        self.depth = depth
        self.checkpoint = checkpoint
        # A module that `build` only captured has no axis of blocks, and the scan would slice it.
        if shared := [path for path, x in om.state(self.blocks).items() if x.ndim == ranks[path]]:
            fix = "Pass a module that the blocks share to each call instead: stack(x, module)."
            received = f"a block that shares {', '.join(shared)}"
            raise mismatch(self, "each block to own its arrays", received, fix)

    def __call__(self, x: T, /, *args: Any, **kwargs: Any) -> T:
        """Apply `x = block(x, *args, **kwargs)` for each block. `x` keeps its shapes and dtypes."""

        def step(x: Any, block: Any) -> tuple[Any, HeldBack]:
            y, held = hold_back(_caches(block), lambda: block(x, *args, **kwargs))
            if isinstance(x, jax.Array) and isinstance(y, jax.Array) and x.shape != y.shape:
                raise mismatch(self, f"each block to keep the shape {x.shape}", y.shape)
            return y, held

        body, checkpoint = step, self.checkpoint
        if checkpoint:
            policy = checkpoint if callable(checkpoint) else None
            # The loop already keeps XLA from merging the recomputation with the forward pass.
            body = om.filter_checkpoint(step, policy=policy, prevent_cse=False)
        y, held = om.filter_scan(body, x, self.blocks, self.depth)
        write_held_back(_caches(self.blocks), held)
        return y

    def __getitem__(self, index: int) -> Any:
        """A copy of block `index`. To change the stack, write to `blocks`."""
        if not is_integer(index):
            raise mismatch(self, "an integer index", describe(index))
        if not -self.depth <= index < self.depth:
            raise IndexError(f"A Stack of {self.depth} blocks has no block {index}.")
        graph, arrays = om.split(self.blocks)
        return om.merge(graph, {path: _slice(array, index) for path, array in arrays.items()})

    def __len__(self) -> int:
        return self.depth


def _caches(block: Any) -> list[KeyValueCache]:
    return [cache for _, cache in om.modules(block, KeyValueCache)]


def _slice(array: Any, index: int) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):  # of an abstract model
        return jax.eval_shape(lambda array: array[index], array)
    return array[index]
