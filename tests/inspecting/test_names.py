"""Operations carry the names of the modules that ran them."""

import re

import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from tests.inspecting.models import Gain, Runner, X, stack_of


def names(lowered, operation="mul"):
    return set(
        re.findall(rf'op_name="jit\([^/]*\)/([^"]*)/{operation}"', lowered.compile().as_text())
    )


@pytest.mark.parametrize("jit", [om.filter_jit, jax.jit])
def test_a_name_has_the_path_from_the_caller_and_the_class(jit):
    model = nn.Sequential(jnp.sin, Runner({"gain": Gain(2.0)}, lambda layers, x: layers["gain"](x)))
    (name,) = names(jit(lambda model, x: model(x)).lower(model, X))
    assert name.endswith("Sequential/layers.1(Runner)/layer.gain(Gain)")


def test_other_methods_scans_and_gradients():
    class Model(om.Module):
        stack: nn.Stack

        def loss(self, x):
            return self._helper(x).sum()

        def _helper(self, x):
            return self.stack(x)

    found = names(om.filter_jit(om.filter_grad(Model.loss)).lower(Model(stack_of([2.0, 3.0])), X))
    assert found and all(re.search(r"stack\(Stack\).*Scale", name) for name in found)
    found = names(om.filter_jit(Model(stack_of([2.0, 3.0])).loss).lower(X))
    assert found and all("Model.loss/stack(Stack)/" in name for name in found)


def test_a_trace_that_siblings_share_is_named_after_neither():
    call = om.filter_jit(lambda layer, x: layer(x))
    model = Runner([Gain(2.0), Gain(3.0)], lambda layers, x: call(layers[1], call(layers[0], x)))
    found = names(om.filter_jit(model).lower(X))
    assert found and all(name.endswith("/Gain") for name in found)


def test_names_and_records_add_no_operation():
    model = nn.Sequential(Gain(2.0), jnp.sin, Gain(3.0))
    ours = om.filter_make_jaxpr(model)(X)
    assert str(ours) == str(jax.make_jaxpr(lambda x, a, b: b * jnp.sin(a * x))(X, X[0], X[0]))


def test_a_traceback_names_a_method_however_it_calls_its_module():
    class Broken(om.Module):
        def __call__(this, x):
            raise KeyError

    with pytest.raises(KeyError) as caught:
        om.filter_jit(nn.Sequential(jnp.sin, Broken()))(X)
    assert "Raised in the module at Sequential.layers.1 (Broken)." in caught.value.__notes__


@pytest.mark.parametrize("jit", [om.filter_jit, jax.jit])
def test_naming_leaves_no_frame_in_a_traceback(jit):
    model = nn.Sequential(Runner(None, lambda layer, x: 1 / 0))
    with pytest.raises(ZeroDivisionError) as caught:
        jit(lambda x: model(x))(X)
    assert "run_named" not in [entry.name for entry in caught.traceback]
