"""What cuDNN is asked for. Tracing and lowering for CUDA need no device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.nn.helpers import RANDOM, assert_close, normal, twin

BATCH, LENGTH, HEADS = 3, 6, 2
REAL = np.arange(LENGTH) >= np.array([[0], [2], [LENGTH]])
LOWEST = np.where(REAL, 0, np.finfo(np.float32).min).astype(np.float32)


def cached(layer, x):
    with nn.decoding(layer, 8, (BATCH,)):
        return layer(x, key_mask=REAL, is_causal=True)


CALLS = {
    "past window": lambda layer, x: layer(x, window=(2, 0)),
    "two-sided window": lambda layer, x: layer(x, window=1),
    "causal window": lambda layer, x: layer(x, window=2, is_causal=True),
    "key_mask": lambda layer, x: layer(x, key_mask=REAL),
    "bias": lambda layer, x: layer(x, bias=normal(1, HEADS, 1, LENGTH), key_mask=REAL),
    "padding bias": lambda layer, x: layer(x[:2], bias=LOWEST[:2, None, None], is_causal=True)[
        :, 2:
    ],
    "cache": cached,
    "mapped": lambda layer, x: om.filter_vmap(lambda x, m: layer(x, key_mask=m))(x, REAL),
    "mapped window": lambda layer, x: om.filter_vmap(lambda x: layer(x, window=1))(x),
}


def build(implementation):
    return nn.MultiheadAttention(16, HEADS, scale=0.1, implementation=implementation, **RANDOM)


def tokens():
    return normal(BATCH, LENGTH, 16).astype(jnp.bfloat16)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.full_run(but=["bias", "mapped"])
def test_each_call_and_its_gradient_lower_for_cuda(name, monkeypatch):
    kernel = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{kernel}.check_cudnn_version", lambda: 91200)
    gradient = jax.jit(jax.grad(lambda x: CALLS[name](twin(layer), x).sum()))
    layer = build("cudnn")
    # As an export, since a cache's check is a callback, which is lowered only for a real device.
    kernels = [f"__cudnn$fmha{a}Softmax{b}" for a in ("", "ScaleBias") for b in ("", "Backward")]
    allowed = [*map(jax.export.DisabledSafetyCheck.custom_call, kernels)]
    lower = jax.export.export(gradient, platforms=["cuda"], disabled_checks=allowed)
    assert "SoftmaxBackward" in lower(tokens()).mlir_module()


def like_cudnn(attend, q, k, v, bias=None, mask=None, *, implementation, **options):
    """XLA's attention, held to what cuDNN takes and does."""
    assert implementation == "cudnn"
    if (window := options.pop("local_window_size", None)) is not None:
        assert options["is_causal"]
        options["local_window_size"] = window[0], LENGTH  # it bounds only the past
    for array in bias, mask:
        assert array is None or array.shape[-2:] == (q.shape[-3], k.shape[-3])
    assert bias is None or bias.dtype == q.dtype
    if mask is not None:
        bias = (0 if bias is None else bias) + jnp.where(mask, 0, -(2.0**15))  # float16's
    return attend(q, k, v, bias, **options)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.full_run(but=["past window", "padding bias"])
def test_each_call_means_to_cudnn_what_it_does_by_hand(name, monkeypatch):
    by_hand = build(None)
    by_hand.dropout = lambda weights: weights
    kernel = functools.partial(like_cudnn, jax.nn.dot_product_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    both = om.filter_jit(lambda x, *layers: [CALLS[name](layer, x) for layer in layers])
    assert_close(*both(tokens().astype(float), build("cudnn"), by_hand), 1e-4)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
@pytest.mark.parametrize("name", CALLS)
def test_each_call_and_its_gradient_agree_with_xla_on_a_gpu(name):
    def result_and_gradient(implementation):
        layer = om.cast(build(implementation), jnp.bfloat16)
        result, pull_back = jax.vjp(jax.jit(lambda x: CALLS[name](twin(layer), x)), tokens())
        return result, *pull_back(jnp.ones_like(result))

    for ours, theirs in zip(result_and_gradient("cudnn"), result_and_gradient("xla"), strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), atol=0.05, rtol=0.05)
