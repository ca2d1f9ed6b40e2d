"""An NNX layer in a field updates itself under objmod's transforms as it does eagerly."""

import jax
import optax
import pytest
from flax import nnx

import objmod as om
from tests.models import Gain, assert_close, plain
from tests.nn.helpers import normal


class Parent(Gain):
    child: nnx.Module

    def __init__(self, child):
        super().__init__()
        self.child = child

    def __call__(self, x):
        return self.child(self.w * x)


CHILDREN = {
    "BatchNorm": lambda: nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0)),
    "Dropout": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
}
CALL = om.filter_jit(lambda model, x: model(x))
WAYS = {
    "jit, passed in": lambda model, xs: [CALL(model, x) for x in xs],
    "jit, captured": lambda model, xs: [*map(om.filter_jit(lambda x: model(x)), xs)],
    "scan": lambda model, xs: [*om.filter_scan(lambda _, x: (None, model(x)), None, xs)[1]],
    "checkpoint": lambda model, xs: [*map(om.filter_checkpoint(model), xs)],
    "grad": lambda model, xs: [
        om.filter_grad(lambda m, x: ((y := m(x)).sum(), y), has_aux=True)(model, x)[1] for x in xs
    ],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("child", CHILDREN.values(), ids=CHILDREN)
def test_a_child_acts_as_it_does_alone(child, way):
    model, alone, xs = Parent(child()), child(), normal(3, 2, 4)
    actual, expected = (way(model, xs), model.child), ([alone(2 * x) for x in xs], alone)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(plain(ours), plain(theirs))


def test_only_a_childs_params_are_trained():
    model = Parent(nnx.Sequential(*[make() for make in CHILDREN.values()]))
    trained = ["w", "child.layers.0.bias.value", "child.layers.0.scale.value"]
    assert list(om.state(model, om.Param)) == trained
    assert len(om.state(model, om.Buffer)) == repr(model).count("Buffer(") == 4
    optimizer = om.Optimizer(model, optax.add_decayed_weights(-0.5), wrt="child")
    optimizer.update(model, jax.tree.map(lambda x: 0 * x, om.state(model, om.Param)))
    norm = model.child.layers[0]
    assert (norm.scale[0], norm.var[0]) == (0.5, 1)


@pytest.mark.parametrize("child", CHILDREN.values(), ids=CHILDREN)
def test_eval_and_train_reach_a_child(child):
    model, alone, x = Parent(nnx.Sequential(child())), child(), normal(2, 4)
    for mode in "eval", "train", "eval":
        getattr(alone, mode)()
        assert_close(CALL(getattr(model, mode)(), x), alone(2 * x))
