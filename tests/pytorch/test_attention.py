import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

from objmod import nn
from tests.nn.helpers import RANDOM, assert_close
from tests.pytorch.compare import compare, inputs_first, normal

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 2, 3, 5, 6


def projections(arrays):
    ours = {
        name.replace("_weight", ".weight"): x for name, x in arrays.items() if "in_" not in name
    }
    for field in "weight", "bias":
        if (fused := arrays.get(f"in_proj_{field}")) is not None:
            ours |= {f"{n}_proj.{field}": x for n, x in zip("qkv", np.split(fused, 3), strict=True)}
    return inputs_first(ours)


def random_mask(*shape):
    mask = normal(*shape, seed=3) > 0
    mask[..., 0] = True
    return mask


def per_head(array):
    """PyTorch's three-axis masks have the heads folded into the batch."""
    return np.broadcast_to(array, (BATCH, HEADS, QUERIES, KEYS)).reshape(-1, QUERIES, KEYS).copy()


PAIRS, BATCHED = random_mask(QUERIES, KEYS), random_mask(BATCH, QUERIES, KEYS)
EACH_HEAD, REAL = random_mask(BATCH, HEADS, QUERIES, KEYS), random_mask(BATCH, KEYS)
BIAS, CAUSAL = normal(1, HEADS, QUERIES, KEYS), np.tri(QUERIES, KEYS, dtype=bool)
BLIND = PAIRS & np.array([[True], [False], [True]])
MASKS = {
    "none": ({}, {}),
    "pairs": ({"mask": PAIRS}, {"attn_mask": ~PAIRS}),
    "batched": ({"mask": BATCHED}, {"attn_mask": per_head(~BATCHED[:, None])}),
    "each head": ({"mask": EACH_HEAD}, {"attn_mask": per_head(~EACH_HEAD)}),
    "a query with no key": ({"mask": BLIND}, {"attn_mask": ~BLIND}),
    "padding": ({"key_mask": REAL}, {"key_padding_mask": ~REAL}),
    "bias": ({"bias": BIAS}, {"attn_mask": per_head(BIAS)}),
    "causal": ({"is_causal": True}, {"attn_mask": ~CAUSAL}),
    "all at once": (
        {"is_causal": True, "mask": PAIRS, "key_mask": REAL},
        {"attn_mask": ~(CAUSAL & PAIRS), "key_padding_mask": ~REAL},
    ),
}


@pytest.mark.parametrize("through_dropout", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_cross_attention(masks, through_dropout):
    ours, theirs = MASKS[masks]
    theirs = {name: torch.tensor(mask) for name, mask in theirs.items()}
    # Too small a rate to drop anything, but it takes the path that has dropout.
    layer = nn.MultiheadAttention(WIDTH, HEADS, 1e-9 * through_dropout, kdim=4, vdim=7, **RANDOM)
    compare(
        layer,
        torch.nn.MultiheadAttention(WIDTH, HEADS, kdim=4, vdim=7, batch_first=True),
        *(normal(BATCH, *shape) for shape in [(QUERIES, WIDTH), (KEYS, 4), (KEYS, 7)]),
        convert=projections,
        ours=lambda layer, *inputs: layer(*inputs, **ours),
        theirs=lambda layer, *inputs: layer(*inputs, need_weights=False, **theirs)[0],
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_self_attention(batch, bias):
    compare(
        nn.MultiheadAttention(WIDTH, 3, 0.5, use_bias=bias, **RANDOM).eval(),
        torch.nn.MultiheadAttention(WIDTH, 3, 0.5, bias, batch_first=True).eval(),
        normal(*batch, KEYS, WIDTH),
        convert=projections,
        theirs=lambda layer, x: layer(x, x, x)[0],
    )


@pytest.mark.parametrize("dropout", [0, 1e-9])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_queries_and_rotary_embeddings_are_llamas(kv_heads, dropout):
    config = LlamaConfig(
        hidden_size=8, num_attention_heads=4, num_key_value_heads=kv_heads, head_dim=6
    )
    config._attn_implementation = "eager"
    positions = np.array([[0, 1, 2, 3, 4], [7, 9, 10, 20, 21]])
    causal = torch.full((KEYS, KEYS), -torch.inf).triu(1)

    def theirs(layer, x):
        angles = modeling_llama.LlamaRotaryEmbedding(config)(x, torch.tensor(positions))
        return layer(x, position_embeddings=angles, attention_mask=causal[None, None])[0]

    options = {"num_kv_heads": kv_heads, "head_dim": 6, "rotary": nn.RotaryEmbedding()}
    compare(
        nn.MultiheadAttention(8, 4, dropout, use_bias=False, **options, **RANDOM),
        modeling_llama.LlamaAttention(config, 0),
        normal(BATCH, KEYS, 8),
        convert=lambda arrays: {n.replace("o_proj", "out_proj"): x.T for n, x in arrays.items()},
        ours=lambda layer, x: layer(x, is_causal=True, positions=positions),
        theirs=theirs,
    )


def test_interleaved_rotary_embeddings_are_gptjs():
    x = normal(2, 5, 3, 8)
    sin, cos = modeling_gptj.create_sinusoidal_positions(5, 8)[None].split(4, -1)
    expected = modeling_gptj.apply_rotary_pos_emb(torch.tensor(x), sin, cos)
    assert_close(nn.RotaryEmbedding(interleaved=True)(x), expected.numpy())
