import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Counter, refused, unchanged
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def column(*values):
    return jnp.asarray(np.array(values, np.float32)[:, None])


def test_batch_norm_trains_on_each_batchs_own_statistics():
    layer = nn.BatchNorm(1)
    assert_close(layer(column(1, 3)), column(-1, 1))
    assert_close(layer(column(101, 103)), column(-1, 1))
    assert_close(layer.running_mean, np.array([0.9 * 0.2 + 10.2]))
    assert_close(layer.running_var, np.array([0.9 * 1.1 + 0.2]))


def test_a_fresh_batch_norm_evaluates_to_its_input():
    assert_close(nn.BatchNorm(1).eval()(np.ones(1)), np.ones(1))


@pytest.mark.full_run
def test_one_batch_norm_mapped_over_examples():
    named = nn.BatchNorm(1, axis_name="batch")
    for mean in 0.2, 0.38:
        assert_close(om.filter_vmap(named, axis_name="batch")(column(1, 3)), column(-1, 1))
        assert_close(named.running_mean, np.array([mean]))
    unnamed = nn.BatchNorm(1)
    for x in column(1, 3), normal(2, 2, 1):
        with refused(om.ObjmodError, "BatchNorm", "running_mean", "axis_name", keeps=unnamed):
            om.filter_vmap(unnamed)(x)


def test_batch_norm_weighs_masked_lanes_by_their_counts():
    x, mask = normal(2, 2, 3, 1), np.array([[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [0, 1, 1]]], bool)
    layer, whole = nn.BatchNorm(1, axis_name=("a", "b")), nn.BatchNorm(1)
    inner = om.filter_vmap(lambda x, mask: layer(x, mask=mask), axis_name="b")
    y = om.filter_jit(om.filter_vmap(inner, axis_name="a"))(x, mask)
    assert_close(np.asarray(y)[mask], om.filter_jit(whole)(np.asarray(x)[mask]))
    assert_close(om.state(layer), om.state(whole))


@om.filter_jit
def masked_step(layer, x, mask):
    def loss(layer, x):
        y = layer(x, mask=mask)
        return jnp.sin(y).sum(), y

    return om.filter_grad(loss, (0, 1), has_aux=True)(layer, x)


@pytest.mark.parametrize(
    "mask, expected, mean, variance",
    [
        ((1, 1, 0), (-1, 1, 0), 0.2, 1.1),
        ((0, 1, 0), (0, 0, 0), 0.3, 1),
        ((0, 0, 0), (0, 0, 0), 0, 1),
    ],
)
def test_batch_norm_ignores_padding_even_if_nan(mask, expected, mean, variance):
    layer = nn.BatchNorm(1)
    gradients, y = masked_step(layer, column(1, 3, np.nan), np.array(mask, bool))
    assert_close(y, column(*expected))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
    assert_close((layer.running_mean[0], layer.running_var[0]), (mean, variance))


def test_no_gradient_flows_through_running_statistics():
    layer = nn.BatchNorm(1)

    def later_output(x):
        layer(x)
        return layer.eval()(column(5)).sum()

    assert_close(om.filter_jit(om.filter_grad(later_output))(column(1, 3)), column(0, 0))


def test_running_statistics_of_bfloat16_are_float32():
    layer = nn.BatchNorm(1, momentum=0.999, dtype=jnp.bfloat16)
    layer(column(1, 3).astype(jnp.bfloat16))
    assert_close(layer.running_var, np.array([1.001]))


@pytest.mark.parametrize(
    "layer, shape",
    [
        (nn.LayerNorm(3), (3,)),
        (nn.GroupNorm(1, 1, spatial_dims=1), (3, 1)),
        (nn.BatchNorm(1), (3, 1)),
    ],
)
def test_a_large_mean_does_not_swamp_the_variance(layer, shape):
    y = layer(np.array([10000, 10001, 10002], np.float32).reshape(shape))
    assert_close(np.ravel(y), np.array([-1.2247, 0, 1.2247]), 1e-4)


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_squares_of_float16_do_not_overflow(cls):
    y = cls(2)(np.array([-1000, 1000], np.float16))
    assert y.dtype == jnp.float16
    assert_close(y, np.array([-1, 1]))


def test_weight_norm_starts_as_its_layer_and_ignores_the_raw_length():
    inner, x = nn.Linear(3, 2, **RANDOM), normal(3)
    expected, layer = inner(x), nn.WeightNorm(inner)
    assert_close(layer(x), expected)
    inner.weight *= 7
    with unchanged(layer):
        assert_close(layer(x), expected)


def test_spectral_norm_divides_by_the_largest_singular_value_and_survives_a_zero_weight():
    inner = nn.Linear(3, 3, use_bias=False, weight_init=jax.nn.initializers.zeros, key=KEY)
    layer = nn.SpectralNorm(inner, n_power_iterations=10, key=KEY)
    assert_close(layer(np.eye(3)), np.zeros((3, 3)))
    inner.weight = np.diag(np.array([1, -4, 2], np.float32))
    assert_close(layer(np.eye(3)), np.diag([0.25, -1, 0.5]))


@pytest.mark.parametrize("transform", [lambda f: f, om.filter_jit])
def test_a_wrapped_layers_own_writes_are_kept(transform):
    counter = Counter(jnp.ones(1))
    layer = nn.WeightNorm(nn.Sequential(counter), "layers.0.w")
    layer.scale *= 3
    for _ in range(2):
        assert_close(transform(layer)(jnp.ones(1)), np.array([3]))
    assert counter.calls == 2
    assert_close(counter.w, np.ones(1))


def test_a_wrapped_layer_that_changes_its_structure_is_refused():
    class Remembers(nn.Linear):
        last: jax.Array | None = None

        def __call__(self, x):
            self.last = super().__call__(x)

    layer = nn.SpectralNorm(Remembers(3, 3, **RANDOM), key=KEY)
    with refused(ValueError, "SpectralNorm", "Remembers", "structure", keeps=layer):
        layer(normal(3))


def test_a_masked_group_norm_equals_the_norm_of_the_real_positions():
    norm, x = nn.GroupNorm(2, 4, spatial_dims=1), np.array(normal(2, 4, 4))
    om.update(norm, {"weight": normal(4, seed=1), "bias": normal(4, seed=2)})
    mask = np.array([[True, False, True, True], [False] * 4])
    x[~mask] = np.nan

    @om.filter_jit
    def run(x, mask):
        y, pull_back = om.filter_vjp(lambda norm, x: norm(x, mask=mask), norm, x)
        return y, *pull_back(jnp.cos(y))

    y, grads, x_grad = run(x, mask)
    assert_close((y[mask], grads, x_grad[mask]), run(x[mask], None))
    assert not y[~mask].any() and not x_grad[~mask].any()


@pytest.mark.full_run
@pytest.mark.parametrize(
    "norm", [nn.BatchNorm(1), nn.GroupNorm(1, 1, spatial_dims=1)], ids=["batch", "group"]
)
def test_second_derivatives_are_those_of_the_plain_formula(norm):
    def plain(x):
        return (x - x.mean()) / jnp.sqrt(x.var() + 1e-5)

    def hessian(fn):
        return om.filter_jit(om.filter_hessian(lambda x: jnp.sin(fn(x)).sum()))(normal(4, 1))

    assert_close(hessian(norm), hessian(plain), 1e-4)
