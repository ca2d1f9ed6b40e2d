"""Convolutions and pooling, over options drawn from a seed."""

import numpy as np
import pytest
import torch

from objmod import nn
from tests.nn.helpers import RANDOM
from tests.pytorch.compare import channels_first, compare, normal

MODES = "zeros", "circular", "reflect", "replicate"


class Draw:
    def __init__(self, dims, seed):
        self.dims, self.random = dims, np.random.default_rng([dims, seed])

    def sizes(self, least, most):
        return tuple(self.random.integers(least, np.add(most, 1), self.dims).tolist())

    def flag(self):
        return bool(self.random.integers(2))

    def check(self, name, *args, ours=None, theirs=None, channels=2, ties=False):
        name = f"{name}{self.dims}d"
        x = normal(2, *self.sizes(7, 9), channels)
        layer = getattr(nn, name)(*args, **ours or {})
        reference = getattr(torch.nn, name)(*args, **theirs or {})
        compare(layer, reference, x.round() if ties else x, theirs=channels_first)


@pytest.fixture(params=[(dims, seed) for dims in (1, 2, 3) for seed in range(8)], ids=str)
def draw(request):
    return Draw(*request.param)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_conv(dims, seed, mode):
    draw = Draw(dims, 4 * seed + MODES.index(mode))
    padding = ["same", "valid", draw.sizes(0, 3), 1][seed]
    stride = 1 if padding == "same" else draw.sizes(1, 3)  # PyTorch has no strided "same"
    groups, bias = int(draw.random.choice([1, 2, 4])), draw.flag()
    draw.check(
        "Conv",
        *(4, 3 * groups, draw.sizes(1, 4), stride, padding, draw.sizes(1, 2), groups),
        ours={"padding_mode": mode, "use_bias": bias, **RANDOM},
        theirs={"padding_mode": mode, "bias": bias},
        channels=4,
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_causal_conv_is_padding_on_the_left(stride):
    compare(
        nn.Conv1d(2, 3, 3, stride, "causal", 2, **RANDOM),
        torch.nn.Conv1d(2, 3, 3, stride, 0, 2),
        normal(2, 7, 2),
        theirs=lambda conv, x: channels_first(conv, torch.nn.functional.pad(x, (0, 0, 4, 0))),
    )


def test_conv_transpose(draw):
    stride, dilation = draw.sizes(1, 3), draw.sizes(1, 2)
    output_padding = draw.sizes(0, np.maximum(stride, dilation) - 1)
    groups, bias = int(draw.random.choice([1, 2, 4])), draw.flag()
    draw.check(
        "ConvTranspose",
        *(4, 3 * groups, draw.sizes(1, 3), stride, draw.sizes(0, 2), output_padding, groups),
        ours={"dilation": dilation, "use_bias": bias, **RANDOM},
        theirs={"dilation": dilation, "bias": bias},
        channels=4,
    )


@pytest.mark.parametrize("dilated", [False, True])
def test_max_pool(draw, dilated):
    kernel, options = draw.sizes(1, 3), {"ceil_mode": draw.flag()}
    stride = draw.sizes(1, 3) if draw.flag() else None
    args = kernel, stride, draw.sizes(0, np.floor_divide(kernel, 2)), 2 if dilated else 1
    draw.check("MaxPool", *args, ours=options, theirs=options, ties=True)


def test_avg_pool(draw):
    kernel, stride = draw.sizes(1, 4), draw.sizes(1, 4) if draw.flag() else None
    padding = draw.sizes(0, np.floor_divide(kernel, 2))
    draw.check("AvgPool", kernel, stride, padding, draw.flag(), draw.flag())


@pytest.mark.parametrize("name", ["AdaptiveMaxPool", "AdaptiveAvgPool"])
@pytest.mark.parametrize("most", [1, 4, 6, 12])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_adaptive_pool(dims, most, name):
    draw = Draw(dims, most)
    draw.check(name, draw.sizes(max(most - 2, 1), most), ties=True)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_max_pool_without_overlap(dims):
    Draw(dims, 0).check("MaxPool", (2, 3, 4)[:dims], ties=True)


@pytest.mark.parametrize(
    "dims, mode, align_corners",
    [(dims, mode, None) for dims in (1, 2, 3) for mode in ("nearest", "nearest-exact")]
    + [
        (dims, mode, aligned)
        for dims, mode in [(1, "linear"), (2, "bilinear"), (3, "trilinear"), (2, "bicubic")]
        for aligned in (False, True)
    ],
)
@pytest.mark.parametrize("size, factor", [((1, 13, 7), None), (None, (3, 0.6, 1.7))])
def test_upsample(dims, mode, align_corners, size, factor):
    arguments = size and size[-dims:], factor and factor[-dims:], mode, align_corners
    x = normal(2, *(3, 6, 5)[-dims:], 2)
    compare(nn.Upsample(*arguments), torch.nn.Upsample(*arguments), x, theirs=channels_first)
