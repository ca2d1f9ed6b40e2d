import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def test_linear_holds_only_its_arrays():
    layer = nn.Linear(3, 2, **RANDOM)
    x = normal(5, 3)
    assert_close(layer(x), np.asarray(x) @ np.asarray(layer.weight) + np.asarray(layer.bias))
    assert (layer.in_features, layer.out_features) == (3, 2)
    assert list(om.state(nn.Linear(3, 2, use_bias=False, **RANDOM))) == ["weight"]


def test_layers_with_different_initializers_have_one_structure():
    ones = nn.Linear(3, 2, weight_init=jax.nn.initializers.ones, key=KEY)
    assert om.split(ones)[0] == om.split(nn.Linear(3, 2, **RANDOM))[0]
    assert_close(om.state(ones), {"weight": np.ones((3, 2)), "bias": np.zeros(2)})


def test_a_subclass_with_a_new_field_keeps_the_constructor():
    class Scaled(nn.Linear):
        scale: float = 2.0

        def __call__(self, x):
            return self.scale * super().__call__(x)

    x = normal(3)
    assert_close(Scaled(3, 2, **RANDOM)(x), 2 * nn.Linear(3, 2, **RANDOM)(x))


def test_cooperative_post_inits_of_a_diamond_of_layers_each_run_once():
    calls = []

    class Left(nn.Linear):
        def __post_init__(self):
            calls.append("left")
            super().__post_init__()

    class Right(nn.Linear):
        def __post_init__(self):
            calls.append("right")
            super().__post_init__()

    class Both(Left, Right):
        def __post_init__(self):
            calls.append(("both", self.weight.shape))
            super().__post_init__()

    Both(3, 2, **RANDOM)
    assert calls == [("both", (3, 2)), "left", "right"]


@pytest.mark.parametrize(
    "stored, given, computed",
    [
        ("float32", "float16", "float16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "int32", "float32"),
        ("bfloat16", "uint8", "bfloat16"),
        ("float32", "bool", "float32"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float32", "complex64"),
    ],
)
def test_the_dtype_that_linear_computes_in(stored, given, computed):
    layer = nn.Linear(3, 2, dtype=stored, **RANDOM)
    y = layer(np.ones(3, given))
    assert y.dtype == computed
    assert_close(
        y, np.asarray(layer.weight, complex).sum(0) + np.asarray(layer.bias, complex), 0.02
    )


@pytest.mark.parametrize(
    "build, fan_in",
    [
        (lambda: nn.Linear(64, 48, key=KEY), 64),
        (lambda: nn.Embedding(64, 48, key=KEY), 48),
        (lambda: nn.Einsum("eab,aeob->eo", (8, 3, 16, 8), key=KEY), 64),
        (lambda: nn.Conv1d(32, 48, 4, groups=2, key=KEY), 64),
        (lambda: nn.ConvTranspose1d(32, 48, 4, groups=2, key=KEY), 64),
    ],
)
def test_weights_start_with_a_variance_of_one_over_the_fan_in(build, fan_in):
    assert np.var(np.asarray(build().weight)) * fan_in == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "equation, weight, x, bias",
    [
        ("d,dhk->hk", (3, 2, 4), (3,), (2, 4)),
        ("...hk, hkd -> ...d", (2, 4, 3), (2, 4), (3,)),
        ("ed,edo->oe", (2, 3, 4), (2, 3), (4, 2)),
        ("td,do->ot", (3, 4), (6, 3), (4, 1)),
    ],
)
def test_einsum(equation, weight, x, bias):
    layer, xs = nn.Einsum(equation, weight, **RANDOM), np.asarray(normal(5, *x))
    products = [np.einsum(equation, x, np.asarray(layer.weight)) for x in xs]
    assert_close(layer(xs), np.stack(products) + np.reshape(layer.bias, bias))


def test_an_id_outside_the_table_gives_nan_not_another_ids_vector():
    layer = nn.Embedding(3, 2, 1, key=KEY)
    for run in layer, om.filter_jit(layer):
        vectors = np.asarray(run(np.array([-1, 3, 1, 2])))
        assert np.isnan(vectors[:2]).all()
        assert_close(vectors[2:], np.stack([np.zeros(2), layer.weight[2]]))


def test_dropout_shares_its_mask_along_the_axes_that_it_is_told():
    y = np.asarray(nn.Dropout(0.5, shared_axes=(-3, -2), key=KEY)(np.ones((8, 3, 3, 8))))
    assert (y == y[:, :1, :1]).all()
    assert set(y.ravel()) == {0, 2}
    assert (y != y[:1]).any() and (y != y[..., :1]).any()


def test_dropping_everything_has_a_finite_gradient():
    gradient = om.filter_grad(lambda x: nn.Dropout(1, key=KEY)(x).sum())(normal(3))
    assert_close(gradient, np.zeros(3))


def test_sequential_is_a_sequence_whose_slices_share_layers():
    first, last = nn.Linear(3, 2, **RANDOM), nn.Identity()
    model, x = nn.Sequential(first, jnp.tanh, last), normal(3)
    assert len(model) == 3 and list(model) == [first, jnp.tanh, last]
    assert model[-1] is last and model[:2][0] is first
    assert_close(model[:2](x), jnp.tanh(first(x)))


def test_an_mlp_without_hidden_layers_is_linear():
    x = normal(3)
    assert_close(nn.MLP(3, 2, 0, 0, **RANDOM)(x), nn.Linear(3, 2, **RANDOM)(x))


@pytest.mark.parametrize("x64", [False, True])
def test_an_id_too_large_for_32_bits_does_not_wrap_round_into_the_table(x64):
    embedding, ids = nn.Embedding(3, 1, key=KEY), np.array([2**32 + 1, 1 - 2**32, 1])
    with jax.enable_x64(x64):
        for given in [ids, ids.astype(np.uint64), *[jnp.asarray(ids)] * x64]:
            assert np.isnan(embedding(given)).ravel().tolist() == [True, True, False]
        assert np.isnan([embedding(one) for one in (ids[0], 2**32 + 1, 2**70)]).all()
