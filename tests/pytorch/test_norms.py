import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations

import objmod as om
from objmod import nn
from tests.nn.helpers import KEY, RANDOM, assert_close
from tests.pytorch.compare import (
    call,
    channels_first,
    compare,
    inputs_first,
    normal,
    randomize,
    same_names,
)

both = pytest.mark.parametrize("affine", [True, False])


def assert_same_statistics(layer, reference):
    expected = {name: getattr(reference, name).numpy() for name in ("running_mean", "running_var")}
    assert_close(om.state(layer, om.Buffer), expected)


@both
@pytest.mark.parametrize("spatial", [(), (5,), (3, 2), (2, 3, 2)])
def test_batch_norm_in_training_then_in_evaluation(spatial, affine):
    layer = nn.BatchNorm(3, 1e-3, momentum=0.7, use_weight=affine, use_bias=affine)
    reference = getattr(torch.nn, f"BatchNorm{max(len(spatial), 1)}d")(3, 1e-3, 0.3, affine)
    for step in range(3):
        if step == 2:
            layer.eval(), reference.eval()
        compare(layer, reference, 2 * normal(4, *spatial, 3, seed=step) + 1, theirs=channels_first)
        assert_same_statistics(layer, reference)


def test_batch_norm_with_a_mask_is_that_of_the_unpadded_rows():
    layer, reference = nn.BatchNorm(3), torch.nn.BatchNorm1d(3)
    mask = np.arange(4) < np.array([[4], [1], [2]])
    compare(
        layer,
        reference,
        normal(3, 4, 3),
        ours=lambda layer, x: layer(x, mask=mask)[mask],
        theirs=lambda layer, x: layer(x[mask]),
    )
    assert_same_statistics(layer, reference)


def test_batch_norm_over_a_named_axis_is_that_of_the_whole_batch():
    layer, reference = nn.BatchNorm(3, axis_name="lanes"), torch.nn.BatchNorm1d(3)
    compare(
        layer,
        reference,
        normal(4, 2, 3),
        ours=lambda layer, x: om.filter_vmap(layer, axis_name="lanes")(x),
        theirs=channels_first,
    )
    assert_same_statistics(layer, reference)


@pytest.mark.parametrize("weight, bias", [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("features", [(4,), (3, 4)])
def test_layer_norm(features, weight, bias):
    layer = nn.LayerNorm(features, 0.1, use_weight=weight, use_bias=bias)
    reference = torch.nn.LayerNorm(features, 0.1, weight, bias)
    compare(layer, reference, normal(2, 3, 4), convert=same_names)


@both
@pytest.mark.parametrize("features", [(4,), (3, 4)])
def test_rms_norm(features, affine):
    layer, reference = (
        nn.RMSNorm(features, 0.1, use_weight=affine),
        torch.nn.RMSNorm(features, 0.1, affine),
    )
    compare(layer, reference, normal(2, 3, 4), convert=same_names)


@pytest.mark.parametrize(
    "layer, reference",
    [
        (nn.RMSNorm(4), torch.nn.RMSNorm(4)),
        (nn.LayerNorm(4), torch.nn.LayerNorm(4)),
        (nn.BatchNorm(4), torch.nn.BatchNorm2d(4)),
        (nn.GroupNorm(2, 4), torch.nn.GroupNorm(2, 4)),
        (nn.InstanceNorm(4), torch.nn.InstanceNorm2d(4)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_defaults_agree_on_inputs_so_small_that_eps_matters(layer, reference):
    x = normal(2, 3, 3, 4) / 1000
    theirs = call if isinstance(layer, nn.RMSNorm | nn.LayerNorm) else channels_first
    assert_close(layer(x), theirs(reference, torch.tensor(x)).detach().numpy())
    assert list(om.state(layer, om.Param)) == [name for name, _ in reference.named_parameters()]


@pytest.mark.parametrize("groups, affine", [(1, True), (2, True), (3, False)])
@pytest.mark.parametrize("spatial", [(), (5,), (3, 2), (2, 3, 2)])
def test_group_norm(spatial, groups, affine):
    options = {"spatial_dims": len(spatial), "use_weight": affine, "use_bias": affine}
    layer, reference = (
        nn.GroupNorm(groups, 6, 0.1, **options),
        torch.nn.GroupNorm(groups, 6, 0.1, affine),
    )
    compare(layer, reference, normal(2, *spatial, 6), theirs=channels_first)


@both
@pytest.mark.parametrize("spatial", [(5,), (3, 2), (2, 3, 2)])
def test_instance_norm(spatial, affine):
    layer = nn.InstanceNorm(3, spatial_dims=len(spatial), use_weight=affine, use_bias=affine)
    reference = getattr(torch.nn, f"InstanceNorm{len(spatial)}d")(3, affine=affine)
    compare(layer, reference, normal(2, *spatial, 3), theirs=channels_first)


WRAPPED = pytest.mark.parametrize(
    "name, args, shape",
    [
        ("Linear", (3, 4), (5, 3)),
        ("Conv2d", (3, 4, 2), (2, 3, 3, 3)),
        ("ConvTranspose1d", (3, 4, 2), (2, 3, 3)),
    ],
)


def unwrapped(arrays):
    paths = {"original0": "scale", "bias": "layer.bias"}
    renamed = {paths.get(n.split(".")[-1], "layer.weight"): x for n, x in arrays.items()}
    return inputs_first({n: x.ravel() if n == "scale" else x for n, x in renamed.items()})


@WRAPPED
def test_weight_norm(name, args, shape):
    layer = nn.WeightNorm(getattr(nn, name)(*args, **RANDOM))
    reference = parametrizations.weight_norm(getattr(torch.nn, name)(*args))
    compare(layer, reference, normal(*shape), convert=unwrapped, theirs=channels_first)


@WRAPPED
@pytest.mark.parametrize("iterations", [1, 3])
def test_spectral_norm_in_training_then_in_evaluation(name, args, shape, iterations):
    inner = getattr(nn, name)(*args, **RANDOM)
    layer = nn.SpectralNorm(inner, "weight", iterations, key=KEY)
    torch.manual_seed(0)
    reference = parametrizations.spectral_norm(getattr(torch.nn, name)(*args), "weight", iterations)
    randomize(reference)  # so that the vectors are far from converged
    theirs = reference.parametrizations.weight[0]

    def vectors():
        v = theirs._v.numpy().reshape(3, -1).T  # its columns have the channels first
        return {"u": theirs._u.numpy().copy(), "v": v.flatten()}

    om.update(layer, vectors())
    for step in range(3):
        if step == 2:
            layer.eval(), reference.eval()
        compare(
            layer, reference, normal(*shape), convert=unwrapped, theirs=channels_first, fresh=False
        )
        assert_close(om.state(layer, om.Buffer), vectors())
