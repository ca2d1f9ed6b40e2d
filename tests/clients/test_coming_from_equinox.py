"""What docs/coming-from.md says of Equinox. `tests/coming_from.py` explains the scenarios."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from tests.coming_from import WITH_JAX, check_coverage, check_row, checks
from tests.models import Box, Gain, Pair, Total, assert_close, f32, key

PRELUDE = f"""{WITH_JAX}
import equinox as eqx

def linear(scale=1):
    arrays = jnp.array(scale * W.T), jnp.array(scale * B)
    return eqx.tree_at(lambda m: (m.weight, m.bias), eqx.nn.Linear(2, 2, key=key), arrays)

model, a, b = linear(), linear(2), linear(3)
"""
FIELD = """
import diffrax
class Field({}.Module):
    rate: Array
    def __call__(self, t, y, args):
        return -self.rate * y
field = Field(x)
<0>.vf(0.0, x, None)
"""


def for_both(program):
    return program.format("eqx"), program.format("om")


SCENARIOS = {
    "Declare a module": "<0>\n  w: Array\njax.tree.leaves(M(x))",
    "Keep a setting static": for_both(
        "class M({}.Module):\n  <0>\njax.jit(lambda m: jnp.ones(m.size))(M(2))"
    ),
    "Convert an argument": for_both(
        "class M({0}.Module):\n  <0>\n{0}.filter_grad(lambda m: m.w**2)(M(3.0)).w"
    ),
    "Change an array": "new = x\n<0>\nmodel(x)",
    "Keep running statistics": (
        """
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "i", momentum=0.0, mode="batch")
        def call(x, state):
            <0>
            return y, state
        y, state = jax.vmap(call, (0, None), (0, None), "i")(xs, state)
        y, norm(xs.mean(0), state, inference=True)[0]
        """,
        "norm, x = nn.BatchNorm(2, momentum=0.0), xs\n<0>\ny, norm.eval()(xs.mean(0))",
    ),
    "Drop out": (
        "dropout, x = eqx.nn.Dropout(0.5), jnp.ones(64)\nsorted(set(<0>.tolist()))",
        "dropout, x = nn.Dropout(0.5, key=key), jnp.ones(64)\nsorted(set(<0>.tolist()))",
    ),
    "Evaluate": (
        "model = eqx.nn.Dropout()\n<0>\nmodel(x)",
        "model = nn.Dropout(key=key)\n<0>\nmodel(x)",
    ),
    "Tie two weights": (
        """
        where, get = lambda pair: pair[0].weight, lambda pair: pair[1].weight
        tied = <0>
        tied()[0](x), sum(map(eqx.is_array, jax.tree.leaves(tied)))
        """,
        "<0>\na(x), len(jax.tree.leaves(net))",
    ),
    "Take the parameters out": "<0>\nsorted(x.sum() for x in jax.tree.leaves(params))",
    "Put them back": (
        "params, rest = eqx.partition(model, eqx.is_array)\n<0>(x)",
        "graph, params, rest = om.split(model, om.Param, ...)\n<0>(x)",
    ),
    "Freeze an array": (
        """
        filter_spec = eqx.tree_at(lambda m: m.bias, jax.tree.map(lambda _: True, model), False)
        <0>
        grads = jax.grad(lambda params: loss_fn(eqx.combine(params, frozen), x))(params)
        grads.weight.T, grads.bias
        """,
        "<0>\ngrads = om.filter_grad(loss_fn)(model, x)\ngrads.weight, grads.bias",
    ),
    "Compile": "<0>(model, x)",
    "Differentiate": "<0>(model, x).bias",
    "Map": "<0>(model, xs)",
    "Call on a batch": "<0>",
    "Run stacked layers": "layers = stacked(model)\n<0>",
    "Take a training step": (
        "grads, opt_state = jax.grad(loss_fn)(model, x), tx.init(model)\n<0>\n<1>\nmodel(x)",
        """
        grads, optimizer = om.filter_grad(loss_fn)(model, x), om.Optimizer(model, tx)
        <0>
        model(x)
        """,
    ),
    "Check a value at run time": (
        """
        def fails(x):
            try:
                <0>
            except RuntimeError as error:
                return "negative" in str(error)
            return False
        fails(x[0]), fails(-x[0]), fails(x[0])
        """,
        """
        import equinox as eqx
        def fn(x):
            <0>
        errors = [<1>(value)[0].get() for value in (x[0], -x[0])]
        passed = om.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))(x[0])
        errors[0] is not None, "negative" in errors[1], bool(passed != 1)
        """,
    ),
    "Save and load": "path = 'model'\n<0>\nmodel = a\n<1>\nmodel(x)",
    "Solve an ODE": "import diffrax\nf = lambda t, y, args: t - y\n<0>",
    "Hand a module to Diffrax": for_both(FIELD),
}


@pytest.mark.parametrize("task", SCENARIOS)
def test_both_columns_agree(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_row("Equinox", PRELUDE, task, SCENARIOS[task])


def test_every_row_and_difference_is_checked():
    check_coverage("Equinox", SCENARIOS, globals())


class Parent(eqx.Module):
    total: Total
    gain: Gain

    def __call__(self, x):
        return self.gain(self.total(x))


@checks("Equinox's transforms lose an objmod module's writes and kinds.")
@pytest.mark.filterwarnings("ignore::objmod.LostUpdateWarning")
def test_writes_and_kinds():
    parent = Parent(Total(), om.freeze(Gain(2)))
    eqx.filter_jit(lambda m: m(3.0))(parent)
    theirs = eqx.filter_grad(lambda m: m(3.0))(parent)
    assert (parent.total.total, theirs.total.total, theirs.gain.w) == (0, 2, 3)
    om.filter_jit(lambda m: m(3.0))(parent)
    ours, _ = om.filter_grad(lambda pair: pair[0](3.0) * pair[1])((parent, f32(1)))
    assert (parent.total.total, jax.tree.leaves(ours)) == (6, [])


@checks("A module changes in place.")
def test_a_second_name_is_no_copy():
    model = Gain(1)
    best, kept = model, om.clone(model)
    model.w += 1
    assert (best.w, kept.w) == (2, 1)


@checks("One module in two places is tied.")
def test_a_repeated_layer():
    theirs = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=key())] * 2)
    ours = nn.Sequential(*[nn.Linear(2, 2, key=key())] * 2)
    assert (len(jax.tree.leaves(theirs)), len(jax.tree.leaves(ours))) == (4, 2)


@checks("Layers have other layouts.")
def test_a_copied_matrix_needs_a_transpose():
    theirs, ours, x = eqx.nn.Linear(2, 2, key=key()), nn.Linear(2, 2, key=key()), f32([1, 2])
    om.update(ours, {"weight": theirs.weight, "bias": theirs.bias})
    assert not jnp.allclose(ours(x), theirs(x))
    ours.weight = theirs.weight.T
    assert_close(ours(x), theirs(x))


@checks("`BatchNorm` is PyTorch's.")
def test_the_running_variance():
    theirs, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "i", momentum=0.0, mode="batch")
    ours, xs = nn.BatchNorm(2, momentum=0.0), f32([[1, 2], [5, -3]])
    y, state = jax.vmap(theirs, (0, None), (0, None), "i")(xs, state)
    assert_close(ours(xs), y)
    assert_close(ours.eval()(xs[0]) * 2**0.5, theirs(xs[0], state, inference=True)[0])


@checks("A Python number in a field is static.")
def test_a_number_is_no_leaf():
    class Theirs(eqx.Module):
        value: float

    gradient = jax.grad(lambda m: 3 * m.value * f32(1))
    assert gradient(Theirs(2.0)).value == gradient(Box(f32(2))).value == 3
    assert gradient(Box(2.0)).value == 2


@checks("`eqx.nn.inference_mode` does not reach inside an objmod module.")
def test_modes():
    model = eqx.nn.inference_mode(Pair(nn.Dropout(key=key()), eqx.nn.Dropout()))
    assert model.left.training and not model.right.inference
    model.eval()
    assert not model.left.training and model.right.inference
