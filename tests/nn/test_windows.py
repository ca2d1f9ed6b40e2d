"""What convolutions and pooling do beyond PyTorch's."""

import jax
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close, normal


def column(*values):
    return np.array(values, np.float32)[:, None]


@pytest.mark.parametrize(
    "padding, mode, expected",
    [
        ("valid", "zeros", [123, 234]),
        ("same", "zeros", [12, 123, 234, 340]),
        ("same", "circular", [412, 123, 234, 341]),
        ("same", "reflect", [212, 123, 234, 343]),
        ("same", "replicate", [112, 123, 234, 344]),
        ("causal", "zeros", [1, 12, 123, 234]),
        ("causal", "replicate", [111, 112, 123, 234]),
        ([(0, 2)], "zeros", [123, 234, 340, 400]),
    ],
)
def test_what_each_window_sees(padding, mode, expected):
    conv = nn.Conv1d(1, 1, 3, padding=padding, padding_mode=mode, use_bias=False, **RANDOM)
    conv.weight = column(100, 10, 1)[..., None]
    assert_close(conv(column(1, 2, 3, 4)), column(*expected))


@pytest.mark.parametrize("kernel, stride, dilation", [(3, 2, 1), (4, 3, 2), (1, 3, 1)])
def test_same_padding_with_a_stride_is_jaxs(kernel, stride, dilation):
    conv = nn.Conv2d(2, 3, kernel, stride, "same", dilation, use_bias=False, **RANDOM)
    x, layout = normal(1, 7, 6, 2), ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, conv.weight, [stride] * 2, "SAME", None, [dilation] * 2, layout
    )
    assert_close(conv(x), expected)


@pytest.mark.full_run(but="reflect")
@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
@pytest.mark.parametrize(
    "dims, kernel, stride, padding, extra, dilation",
    [
        (1, 3, 2, "same", 0, 2),
        (1, 1, 3, "same", 0, 1),
        (2, (2, 3), (2, 1), ((2, 0), (1, 3)), (1, 0), 1),
        (3, 2, 2, "valid", 0, 1),
    ],
)
def test_a_transposed_convolution_is_the_adjoint(
    dims, kernel, stride, padding, extra, dilation, mode
):
    options = {"dilation": dilation, "groups": 2, "padding_mode": mode, "use_bias": False} | RANDOM
    conv = getattr(nn, f"Conv{dims}d")(4, 6, kernel, stride, padding, **options)
    adjoint = getattr(nn, f"ConvTranspose{dims}d")(6, 4, kernel, stride, padding, extra, **options)
    assert adjoint.weight.shape == conv.weight.shape
    adjoint.weight = conv.weight

    @om.filter_jit
    def both(y):
        x = adjoint(y)
        return x, jax.vjp(conv, x)[1](y)[0]

    x, expected = both(normal(2, *[4] * dims, 6))
    assert_close(x, expected)
    assert padding != "same" or x.shape[1] == 4 * stride


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("cls, length", [(nn.Conv2d, 3), (nn.ConvTranspose2d, 12)])
def test_no_causal_output_sees_a_later_input(cls, length, mode):
    layer = cls(1, 1, 3, (2, 1), "causal", dilation=(2, 1), padding_mode=mode, **RANDOM)
    jacobian = np.asarray(om.filter_jit(om.filter_jacfwd(layer.__call__))(normal(6, 3, 1)))
    assert jacobian.shape == (length, 3, 1, 6, 3, 1)
    outputs, inputs = np.nonzero(jacobian.any((1, 2, 4, 5)))
    assert min(outputs / length - inputs / 6) == pytest.approx(0)


def test_a_lazy_convolution_equals_the_one_built_with_its_size():
    x = normal(2, 5, 5, 4)
    lazy = om.materialize(nn.LazyConv2d(6, [3, 2], 2, padding="same", groups=2, key=KEY), x)
    assert_close(lazy(x), nn.Conv2d(4, 6, (3, 2), 2, "same", groups=2, key=KEY)(x))


@pytest.mark.parametrize("cls, reduce", [(nn.MaxPool2d, np.max), (nn.AvgPool2d, np.mean)])
def test_the_stride_of_pooling_is_its_window(cls, reduce):
    x = np.asarray(normal(1, 6, 6, 4))
    assert cls(2)(x).shape == (1, 3, 3, 4)
    assert_close(cls(2)(x), reduce(x.reshape(1, 3, 2, 3, 2, 4), (2, 4)))


def test_pooling_with_named_padding():
    x = column(-1, -2, -6)
    assert_close(nn.MaxPool1d(2, 2, "same")(x), column(-1, -6))
    assert_close(nn.MaxPool1d(2, 1, "causal")(x), column(-1, -1, -2))
    assert_close(nn.AvgPool1d(2, 1, "causal")(x), column(-0.5, -1.5, -4))
    assert_close(nn.AvgPool1d(2, 1, "same", count_include_pad=False)(x), column(-1.5, -4, -6))


@pytest.mark.parametrize("layer", [nn.MaxPool1d(2, dilation=2), nn.AdaptiveMaxPool1d(1)])
def test_the_maximum_does_not_hide_nan(layer):
    assert np.isnan(layer(column(1, 2, np.nan))).all()


@pytest.mark.parametrize("layer", [nn.AvgPool1d(600), nn.AdaptiveAvgPool1d(1)])
def test_a_mean_of_bfloat16_is_summed_in_float32(layer):
    assert_close(layer(np.ones((600, 1), jax.numpy.bfloat16)), np.ones((1, 1)), 0)


@pytest.mark.full_run
@pytest.mark.parametrize("kernel", [(2, 2), (3, 1), (2, 4)])
def test_windows_that_do_not_overlap_treat_ties_and_nan_as_reduce_window_does(kernel):
    def plain(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (*kernel, 1), (*kernel, 1), "VALID")

    def run(pool, x):
        return jax.jit(lambda x: (pool(x), jax.grad(lambda x: pool(x).sum())(x)))(x)

    pool, x = nn.MaxPool2d(kernel), np.array(normal(7, 9, 8)).round()
    assert_close(run(pool, x), run(plain, x), 0)
    x[normal(7, 9, 8, seed=1) > 1] = np.nan
    np.testing.assert_array_equal(run(pool, x)[0], run(plain, x)[0])
