import optax
from flax import nnx

import objmod as om
from tests.foreign_parents import child, run_recipe
from tests.models import assert_close, assert_same
from tests.nn.helpers import normal

X = normal(4, 2)


def loss(model):
    return ((model(X) - 1) ** 2).sum()


def test_a_child_held_as_data_has_no_parameters():
    class Parent(nnx.Module):
        def __init__(self):
            self.child = nnx.data(child())

    assert not nnx.state(Parent(), nnx.Param)


def test_the_manuals_adapter_trains_as_objmod_does():
    adapter, ours = run_recipe("Flax NNX", nnx=nnx, om=om)["Adapter"](child()), child()
    parent = nnx.Sequential(adapter)
    theirs = nnx.Optimizer(parent, optax.sgd(0.1), wrt=nnx.Param)
    optimizer = om.Optimizer(ours, optax.sgd(0.1))
    step = nnx.jit(lambda parent, theirs: theirs.update(parent, nnx.grad(loss)(parent)))
    for _ in range(2):
        step(parent, theirs)
        optimizer.update(ours, om.filter_grad(loss)(ours))
    assert_same(om.merge(adapter.graph, adapter.params.get_value(), adapter.rest.get_value()), ours)
    parent.eval()
    assert_close(parent(X), ours.eval()(X))
