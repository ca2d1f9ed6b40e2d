"""MAML's outer gradient, against the same inner loop written in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from examples import maml
from objmod import nn
from tests.models import assert_close, key, unchanged

X = np.linspace(-3, 3, 10, dtype=np.float32)[:, None]
SEEN, UNSEEN = (X, 3 * np.sin(X)), (X + 0.3, 3 * np.sin(X + 0.3))


def plain_loss(params, x, y):
    hidden = jnp.tanh(x @ params["layers.0.weight"] + params["layers.0.bias"])
    return jnp.mean((hidden @ params["layers.1.weight"] + params["layers.1.bias"] - y) ** 2)


def plain_meta_loss(params):
    for _ in range(maml.INNER_STEPS):
        grads = jax.grad(plain_loss)(params, *SEEN)
        params = {path: param - maml.INNER_RATE * grads[path] for path, param in params.items()}
    return plain_loss(params, *UNSEEN)


@pytest.mark.full_run
def test_the_gradient_passes_through_the_writes_to_a_clone():
    model = nn.MLP(1, 1, 8, 1, jnp.tanh, key=key())
    gradient = om.filter_grad(lambda model: maml.loss_fn(maml.adapt(model, *SEEN), *UNSEEN))
    with unchanged(model):
        grads = om.state(om.filter_jit(gradient)(model))
    expected = jax.jit(jax.grad(plain_meta_loss))(om.state(model))
    assert grads.keys() == expected.keys()
    for path, grad in grads.items():
        assert_close(grad, expected[path])
