"""What `Optimizer.update` is given, checked and put in the form that one group's optax takes."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import optax

from objmod.core.base.errors import BadValueError
from objmod.core.base.kinds import is_inexact
from objmod.core.base.node import Node
from objmod.core.graphs.graph import flatten_unchecked
from objmod.core.graphs.layout import Layout
from objmod.core.modules.state import State
from objmod.core.trees.messages import describe, listing
from objmod.training.groups import descent
from objmod.training.optax_states import nodes_of


def gradients_for(
    grads: Any, params: State, active: Collection[str], layout: Layout, per_example: bool = False
) -> State:
    """A gradient for each of `params`, which is zero unless the parameter is `active`."""
    flat = flatten_unchecked(grads)
    found = flat.by_path(range(len(flat.arrays)))
    problems = [f"{path}: not in the model" for path in found if layout.find(path) is None]
    given = {path: found[path] for path in active if path in found}
    batch = (max([1, *[x.shape[0] for x in given.values() if x.ndim]]),) if per_example else ()
    for path in active:
        param = params[path]
        if path not in given and is_inexact(param):
            problems.append(f"{path}: no gradient")
        elif path in given and given[path].shape != (*batch, *param.shape):
            problems.append(f"{path}: {describe(given[path])} for {describe(param)}")
    if problems:
        advice = "Take the gradient of this model, with the optimizer's `wrt`."
        if per_example:
            advice = "This optimizer takes a gradient for each example, from om.filter_vmap."
        advice += " Nothing was changed."
        raise BadValueError(listing("The gradients do not fit:", problems, advice))
    return {path: given[path] if path in given else _zeros(x, batch) for path, x in params.items()}


def _zeros(param: Any, batch: tuple[int, ...]) -> Any:
    zeros = jnp.zeros_like(param)
    return jnp.broadcast_to(zeros, (*batch, *param.shape)) if batch else zeros


def is_function(name: str, value: Any) -> bool:
    """A gradient module is callable if the model is, so for a module the name must tell."""
    return name.endswith("_fn") if isinstance(value, Node) else callable(value)


def extra_for(
    name: str, value: Any, params: State, active: Collection[str], layout: Layout, opt_state: Any
) -> Any:
    """One of the keyword arguments for the transformation's `update`."""
    if is_function(name, value):
        if name == "grad_fn":  # SAM steps along what this gives, as along the gradient
            return lambda *args, **kwargs: descent(value(*args, **kwargs))
        return value
    if flatten_unchecked(value).modules:
        value = gradients_for(value, params, active, layout)
    # Of optax's line searches, one conjugates `grad` by itself and the other expects that done.
    is_conjugated_there = nodes_of(opt_state, optax.ScaleByBacktrackingLinesearchState)
    return descent(value) if name == "grad" and not is_conjugated_there else value
