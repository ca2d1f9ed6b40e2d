"""Running one of our layers and one of PyTorch's on the same weights and inputs."""

import jax
import numpy as np
import torch

import objmod as om
from tests.nn.helpers import assert_close


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def same_names(arrays):
    return arrays


def inputs_first(arrays):
    """PyTorch's weights are `(out, in, ...)`, and ours `(..., in, out)`."""
    return {n: np.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x for n, x in arrays.items()}


def call(layer, *inputs):
    return layer(*inputs)


def channels_first(layer, x):
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def randomize(reference):
    with torch.no_grad():
        for seed, parameter in enumerate(reference.parameters(), 100):
            parameter.copy_(torch.tensor(normal(*parameter.shape, seed=seed)) / 2)


def compare(layer, reference, *inputs, convert=inputs_first, ours=call, theirs=call, fresh=True):
    """Check the outputs, and the gradient of every parameter and every input.

    `convert` rearranges a dict of PyTorch's parameters, or of their gradients, into our state.
    `ours` and `theirs` make the calls. With `fresh`, the parameters are first made random.
    """
    if fresh:
        randomize(reference)
    reference.zero_grad()
    parameters = dict(reference.named_parameters())
    om.update(layer, convert({name: p.detach().numpy().copy() for name, p in parameters.items()}))

    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    outputs = jax.tree.leaves(theirs(reference, *tensors))
    cotangents = [normal(*y.shape, seed=seed) for seed, y in enumerate(outputs, 200)]
    torch.autograd.backward(outputs, [torch.tensor(c) for c in cotangents])
    expected = {
        "outputs": [y.detach().numpy() for y in outputs],
        "parameters": convert({name: p.grad.numpy() for name, p in parameters.items()}),
        "inputs": [tensor.grad.numpy() for tensor in tensors],
    }

    @om.filter_jit
    def run(*arguments):
        ys, pullback = om.filter_vjp(lambda *a: jax.tree.leaves(ours(*a)), *arguments)
        layer_grads, *input_grads = pullback(cotangents)
        return {"outputs": ys, "parameters": om.state(layer_grads), "inputs": input_grads}

    assert_close(run(layer, *inputs), expected, 1e-4)
