"""What docs/coming-from.md says of Flax NNX. `tests/coming_from.py` explains the scenarios."""

import jax.numpy as jnp
import pytest
from flax import nnx

import objmod as om
from objmod import nn
from tests.coming_from import WITH_JAX, check_coverage, check_row, checks
from tests.models import Box, f32, key

PRELUDE = f"""{WITH_JAX}
from flax import nnx

def linear(scale=1):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = jnp.array(scale * W), jnp.array(scale * B)
    return layer

model, a, b = linear(), linear(2), linear(3)
net = nnx.Sequential(a, b)
"""
HOLDER = """
class M(nnx.Module):
    def __init__(self, w):
        <0>
jax.tree.leaves(nnx.state(M(x), nnx.{}))
"""
OUR_HOLDER = """
class M(om.Module):
    <0>
    def __init__(self, w):
        <1>
jax.tree.leaves(om.state(M(x), om.{}))
"""
MESH = 'mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))'


def for_both(program):
    return program.format("nnx"), program.format("om")


SCENARIOS = {
    "Hold a parameter": (HOLDER.format("Param"), OUR_HOLDER.format("Param")),
    "Hold a statistic": (HOLDER.format("BatchStat"), OUR_HOLDER.format("Buffer")),
    "Hold state of your own type": (
        """
        <0>
        class M(nnx.Module):
            def __init__(self, w):
                <1>
        jax.tree.leaves(nnx.state(M(x), Cache))
        """,
        "<0>\nclass M(om.Module):\n  <1>\nom.state(M(x), Cache)",
    ),
    "Update state": (
        """
        self = nnx.Dict(count=nnx.Variable(jnp.array(1)))
        @nnx.jit
        def count(self):
            <0>
        count(self)
        self.count[...]
        """,
        """
        class M(om.Module):
            count: Array = om.buffer(default=1)
        self = M()
        @om.filter_jit
        def count(self):
            <0>
        count(self)
        self.count
        """,
    ),
    "Hold several layers": (
        "net.layers = <0>\nnet(x), len(jax.tree.leaves(nnx.state(net)))",
        "net.layers = <0>\nnet(x), len(om.state(net))",
    ),
    "Make a layer": "<0>\nfirst, second = <1>, <1>\nfirst(x).shape, (first(x) != second(x)).all()",
    "Take the state out": "<0>\nsorted(x.sum() for x in jax.tree.leaves([params, rest]))",
    "Put it back": for_both(
        "graph, params, rest = {0}.split(a, {0}.Param, ...)\n<1>\n<0>(x), model(x)"
    ),
    "Read one array of a state": "<0>",
    "Copy": for_both("copy = <0>\n{0}.update(model, {0}.state(a))\ncopy(x), model(x)"),
    "Compile": "<0>(model, x)",
    "Differentiate": "sorted(x.sum() for x in jax.tree.leaves(<0>(model, x)))",
    "Differentiate a part": "<0>(model, x)",
    "Recompute to save memory": "jax.grad(lambda model: <0>(model, x))(model).bias",
    "Map over parameters alone": "<0>(stacked(model), x)",
    "Run stacked layers": "layers = stacked(model)\n<0>",
    "Take a training step": (
        "grads = nnx.grad(loss_fn)(model, x)\n<0>\n<1>\nmodel(x)",
        "grads = om.filter_grad(loss_fn)(model, x)\n<0>\n<1>\nmodel(x)",
    ),
    "Average a metric": "both = <0>\nboth.update(loss=x)\nboth.update(loss=xs)\nboth.compute()",
    "See a value inside": (
        """
        class M(nnx.Module):
            def __call__(self, x):
                h = 2 * x
                <0>
        model = M()
        <1>
        """,
        """
        class M(om.Module):
            def __call__(self, x):
                h = 2 * x
                <0>
        model = M()
        <1>
        """,
    ),
    "Say how a weight is sharded": (
        f"""
        {MESH}
        class M(nnx.Module):
            def __init__(self, w):
                <0>
        with jax.set_mesh(mesh):
            model = nnx.jit(lambda: M(x))()
        [shard.data for shard in model.w[...].addressable_shards]
        """,
        f"""
        {MESH}
        class M(om.Module):
            w: Array
            def __post_init__(self):
                <0>
        model = M(x)
        <1>
        [shard.data for shard in model.w.addressable_shards]
        """,
    ),
    "Check a value at run time": """
        def fn(model, x):
            checkify.check(x[0] > 0, "negative")
            return model(x)
        results = [<0>(model, value) for value in (x, -x)]
        [(error.get() is None, y) for error, y in results]
        """,
    "Print a table of layers": "text = str(<0>)\ntext.index('Linear') < text.rindex('12')",
}


@pytest.mark.parametrize("task", SCENARIOS)
def test_both_columns_agree(task):
    check_row("Flax NNX", PRELUDE, task, SCENARIOS[task])


def test_every_row_and_difference_is_checked():
    check_coverage("Flax NNX", SCENARIOS, globals())


class Constant(om.Module):
    value: object = om.buffer()


@checks("A bare floating array is trained.")
def test_a_bare_array():
    class Theirs(nnx.Module):
        def __init__(self):
            self.value = f32(1)

    assert not nnx.state(Theirs(), nnx.Param)
    assert list(om.state([Box(f32(1)), Constant(f32(1))], om.Param)) == ["0.value"]


@checks("A key used twice gives equal weights.")
def test_a_key_used_twice():
    def are_equal(build):
        return (build()(f32([1])) == build()(f32([1]))).all()

    rngs, rng = nnx.Rngs(0), om.Rng(key())
    assert are_equal(lambda: nn.Linear(1, 1, key=key()))
    assert not are_equal(lambda: nnx.Linear(1, 1, rngs=rngs))
    assert not are_equal(lambda: nn.Linear(1, 1, key=rng))


@checks("Layers have other defaults.")
def test_defaults():
    rngs, x = nnx.Rngs(0), jnp.ones((2, 5, 1))
    assert nnx.Conv(1, 1, 3, rngs=rngs)(x).shape == (2, 5, 1)
    assert nn.Conv1d(1, 1, 3, key=key())(x).shape == (2, 3, 1)
    theirs, ours = nnx.BatchNorm(1, rngs=rngs), nn.BatchNorm(1)
    theirs(x), ours(x)
    assert [1 - theirs.mean[0], 1 - ours.running_mean[0]] == pytest.approx([0.99, 0.9])
    x = f32([[0], [2]])
    theirs, ours = nnx.BatchNorm(1, momentum=0, rngs=rngs), nn.BatchNorm(1, momentum=0)
    theirs(x), ours(x)
    assert (theirs.var[0], ours.running_var[0]) == (1, 2)
    assert (nnx.LayerNorm(1, rngs=rngs).epsilon, nn.LayerNorm(1).eps) == (1e-6, 1e-5)


@checks("The lanes of a map get different noise.")
def test_noise_under_a_map():
    def is_common(vmap, dropout, **options):
        masks = vmap(lambda d, x: d(x), in_axes=(None, 0), **options)(dropout, jnp.ones((2, 64)))
        return (masks[0] == masks[1]).all()

    assert is_common(nnx.vmap, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert not is_common(om.filter_vmap, nn.Dropout(key=key()))
    assert is_common(om.filter_vmap, nn.Dropout(key=key()), rng="same")
