"""Layers made of other layers."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

import jax
import jax.core
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Int, PRNGKeyArray, Shaped

import objmod as om
from objmod.core.jax_internals.traces import current_trace
from objmod.core.modules.members import BadIndexError, checked_index
from objmod.core.modules.populations import stack_members
from objmod.core.modules.rng import KeySource, drawn
from objmod.core.modules.views import ViewFields, as_view, view_of
from objmod.core.scopes.settings import note_settings
from objmod.core.trees.tree import is_array, leaves_of, map_leaves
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
Block = TypeVar("Block")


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

    It can be indexed, sliced, iterated and assigned to as a list can; a slice shares its layers
    with the original. Given all the blocks of a `Stack`, it holds independent copies of them.

    Args:
        *layers: Modules or plain functions.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4, key=jax.random.key(0)), jax.nn.relu)
        >>> model(jnp.ones(3)).shape
        (4,)
        >>> model[0].out_features
        4
    """

    layers: list[Any]

    def __init__(self, *layers: Any):
        self._hold(_unstacked([*layers]))

    def _hold(self, layers: list[Any]) -> None:
        for index, layer in enumerate(layers):
            fix = "Pass the layers one by one: Sequential(*layers)."
            check_callable(self, f"layer {index}", layer, fix)
        self.layers = layers

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int | slice, layer: Any) -> None:
        layers = [*self.layers]
        layers[index] = layer
        self._hold(layers)

    def __delitem__(self, index: int | slice) -> None:
        layers = [*self.layers]
        del layers[index]
        self._hold(layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


def _unstacked(layers: list[Any]) -> list[Any]:
    """`layers`, with copies for the blocks of each `Stack` all of whose blocks are among them."""
    blocks: dict[int, dict[int, ViewFields]] = {}  # by the id of the stacked module, and their own
    for leaf in leaves_of(layers):
        if (view := as_view(leaf)) is not None and view.is_whole_member:
            blocks.setdefault(id(view.source), {})[id(leaf)] = view
    copies = {
        number: om.take(view.source, view.position.member)
        for views in blocks.values()
        for number, view in views.items()
        if len(views) == view.position.size
    }
    return map_leaves(lambda leaf: copies.get(id(leaf), leaf), layers) if copies else layers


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


class Stack(om.Module, Generic[Block]):
    """`depth` blocks of one structure, run one after another by `om.filter_scan`.

    The block is traced and compiled once, however deep the stack is. It can also be indexed,
    sliced and iterated as a list of blocks: each shows the stack's present arrays, and what is
    written to its arrays lands in the stack. Any other change must be made to all the blocks at
    once, through `blocks`. For a copy of a block, use `om.take(stack.blocks, i)`.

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

    blocks: Block
    depth: int
    checkpoint: bool | Callable[..., Any]
    # If the blocks were given one module without arrays, each must not fill it for itself.
    _shares_module: bool = om.field(default=False, repr=False)

    def __init__(
        self,
        build: Callable[..., Block],
        depth: int,
        *,
        checkpoint: bool | Callable[..., Any] = False,
        key: KeySource,
    ):
        if isinstance(build, om.Module) or not callable(build):
            fix = "Write Stack(lambda key: Block(..., key=key), depth, key=key)."
            raise mismatch(self, "a function that builds one block", describe(build), fix)
        check_sizes(self, depth=depth)
        _check_checkpoint(checkpoint)
        ranks: dict[str, int] = {}
        inside: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

        def build_one(key: PRNGKeyArray) -> Any:
            block = build(key=key)
            check_callable(self, "the built block", block)
            ranks.update({path: array.ndim for path, array in om.state(block).items()})
            inside.update(om.modules(block))
            return block

        self.blocks = om.filter_vmap(build_one)(jax.random.split(drawn(key), depth))
        self.depth = depth
        self.checkpoint = checkpoint
        self._shares_module = any(inside.get(p) is m for p, m in om.modules(self.blocks))
        # A module that `build` only captured has no axis of blocks, and the scan would slice it.
        if shared := [path for path, x in om.state(self.blocks).items() if x.ndim == ranks[path]]:
            fix = "Pass a module that the blocks share to each call instead: stack(x, module)."
            received = f"a block that shares {', '.join(shared)}"
            raise mismatch(self, "each block to own its arrays", received, fix)

    @staticmethod
    def of(blocks: Iterable[T], *, checkpoint: bool | Callable[..., Any] = False) -> "Stack[T]":
        """A stack of copies of `blocks`, which `om.stack` must accept.

        Args:
            blocks: Modules of one structure that share no arrays, but for frozen ones.
            checkpoint: As for the constructor.

        Examples:
            >>> stack = nn.Stack.of(nn.Linear(4, 4, key=om.Rng(seed)) for seed in range(3))
            >>> stack.blocks.weight.shape
            (3, 4, 4)
        """
        if not isinstance(blocks, Iterable):
            raise mismatch("Stack.of", "a list of blocks", describe(blocks))
        _check_checkpoint(checkpoint)
        blocks = [*blocks]
        for index, block in enumerate(blocks):
            check_callable("Stack.of", f"block {index}", block)
        stack: Stack[T] = Stack.__new__(Stack)
        stack.blocks = stack_members(blocks, "Stack.of", may_repeat=False)
        stack.depth = len(blocks)
        stack.checkpoint = checkpoint
        stack._shares_module = len(om.modules(blocks)) < len(blocks) * len(om.modules(stack.blocks))
        note_settings(stack, ["depth", "checkpoint", "_shares_module"])  # as a constructor would
        return stack

    def __call__(self, x: T, /, *args: Any, **kwargs: Any) -> T:
        """Apply `x = block(x, *args, **kwargs)` for each block. `x` keeps its shapes and dtypes."""
        outer_trace = current_trace()

        def step(x: Any, block: Any) -> tuple[Any, HeldBack]:
            y, held = hold_back(_caches(block), lambda: block(x, *args, **kwargs), outer_trace)
            if isinstance(x, jax.Array) and isinstance(y, jax.Array) and x.shape != y.shape:
                raise mismatch(self, f"each block to keep the shape {x.shape}", y.shape)
            return y, held

        body, checkpoint = step, self.checkpoint
        if checkpoint:
            policy = checkpoint if callable(checkpoint) else None
            # The loop already keeps XLA from merging the recomputation with the forward pass.
            body = om.filter_checkpoint(step, policy=policy, prevent_cse=False)
        axes = 0 if self._shares_module else om.Axes({...: 0})
        y, held = om.filter_scan(body, x, self.blocks, self.depth, axes=axes)
        write_held_back(_caches(self.blocks), held)
        return y

    @overload
    def __getitem__(self, index: int | Int[Array, ""]) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self.depth)[index]]
        is_scalar = is_array(index) and not index.shape and index.dtype.kind in "iu"
        if not is_scalar and not is_integer(index):
            fix = "For a copy of several blocks, use om.take(stack.blocks, indices)."
            raise mismatch(self, "an integer index or a slice", describe(index), fix)
        if not isinstance(index, jax.core.Tracer) and not -self.depth <= int(index) < self.depth:
            raise BadIndexError(f"A Stack of {self.depth} blocks has no block {index}.")
        return view_of(self.blocks, checked_index(index, self.depth, "Stack"), self.depth)

    def __setitem__(self, index: int, block: Block) -> None:
        # If this copied arrays, `stack[0], stack[1] = stack[1], stack[0]` would lose a block.
        fix = "To copy a block's arrays in, use om.put(stack.blocks, index, block)."
        raise mismatch(self, "to keep its own blocks", f"{describe(block)} for block {index}", fix)

    def __iter__(self) -> Iterator[Block]:
        return (self[index] for index in range(self.depth))

    def __len__(self) -> int:
        return self.depth


def _check_checkpoint(checkpoint: Any) -> None:
    if isinstance(checkpoint, str):
        fix = "Pass one such as jax.checkpoint_policies.dots_saveable."
        raise mismatch("Stack", "checkpoint to be a boolean or a policy", repr(checkpoint), fix)


def _caches(block: Any) -> list[KeyValueCache]:
    return [cache for _, cache in om.modules(block, KeyValueCache)]
