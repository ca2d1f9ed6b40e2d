import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import Counter, Gain, Pair, key, refused


def test_it_has_an_entry_for_each_trained_array():
    tied = Counter()
    model = Pair([tied, om.freeze(Gain()), Gain()], tied)
    assert om.mask(model, "right.*") == {"left.0.w": True, "left.2.w": False}
    assert om.mask(model, Counter, wrt="left.[12].w") == {"left.2.w": False}
    assert om.mask(model, lambda _, x: x > 0, wrt="right.w")["left.0.w"] is True


def test_the_biases_of_a_stack_do_not_decay():
    stack = nn.Stack(lambda key: nn.Linear(2, 2, key=key), 3, key=key())
    weight, stack.blocks.bias = stack.blocks.weight, jnp.ones((3, 2))
    tx = optax.adamw(1.0, weight_decay=0.5, mask=om.mask(stack, om.Not("*bias")))
    om.Optimizer(stack, tx).update(stack, optax.tree.zeros_like(om.state(stack)))
    np.testing.assert_array_equal(stack.blocks.bias, 1)
    np.testing.assert_allclose(stack.blocks.weight, weight / 2)


USES = {
    "adamw": lambda mask: optax.adamw(0.1, mask=mask),
    "MultiSteps": lambda mask: optax.chain(optax.MultiSteps(optax.lion(0.1, mask=mask), 2)),
    "injected": lambda mask: optax.inject_hyperparams(optax.adamw, "mask")(0.1, mask=mask),
    "freeze_mask": lambda mask: optax.selective_transform(optax.sgd(0.1), freeze_mask=mask),
}


@pytest.mark.parametrize("use", USES)
def test_a_bare_filter_as_a_mask_raises(use):
    for filter in om.Not("w"), om.All(om.Param, "w"), "w", ("w", "x"), om.Param, Gain, ...:
        with refused(om.ObjmodError, "om.mask(model, filter)"):
            om.Optimizer(Gain(), USES[use](filter))
    assert om.Optimizer(Gain(), USES[use]({"w": True})).step == 0


def test_it_raises_without_an_optimizer_too():
    for filter in om.Not("w"), om.All("w"):
        with refused(om.ObjmodError, "om.mask(model, filter)"):
            USES["adamw"](filter).init(om.state(Gain()))
