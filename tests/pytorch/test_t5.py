"""T5, loaded by `layout` and `rename`, against `transformers`. The first run downloads 240 MB."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import objmod as om
from objmod import nn

MODEL = "google-t5/t5-small"
SENTENCES = [
    "translate English to German: The house is wonderful.",
    "translate English to French: When the fog came in, she read the names aloud until morning.",
    "translate English to Romanian: Thank you.",
]
RENAME = {
    # T5 keeps the table of biases in its first block. An older file has one that it never uses.
    r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias": "distances",
    r"EncDecAttention\.relative_attention_bias": None,
    r"\.(\d)\.(SelfAttention|EncDecAttention|DenseReluDense)": r".\1.inner",
    r"\.([qkv])\.weight": r".\1_proj.weight",
    r"\.o\.weight": ".out_proj.weight",
    r"\.wi\.": ".layers.0.",
    r"\.wo\.": ".layers.1.",
}


class Residual(om.Module):
    inner: om.Module
    layer_norm: nn.RMSNorm

    def __call__(self, x, *args, **options):
        return x + self.inner(self.layer_norm(x), *args, **options)


class Block(om.Module):
    layer: list[Residual]

    def __init__(self, config, is_decoder, *, key):
        width, options = config.d_model, {"use_bias": False, "key": key}
        inners = [
            nn.MultiheadAttention(width, config.num_heads, 0.1, scale=1.0, **options)
            for _ in range(1 + is_decoder)
        ]
        inners.append(nn.MLP(width, width, config.d_ff, 1, **options))
        self.layer = [Residual(inner, nn.RMSNorm(width, 1e-6)) for inner in inners]

    def __call__(self, x, bias, is_real, memory=None):
        if memory is None:
            return self.layer[1](self.layer[0](x, bias=bias, key_mask=is_real))
        x = self.layer[0](x, bias=bias, is_causal=True)
        return self.layer[2](self.layer[1](x, memory, key_mask=is_real))


class Half(om.Module):
    block: nn.Stack
    distances: nn.Embedding
    final_layer_norm: nn.RMSNorm
    is_decoder: bool

    def __init__(self, config, is_decoder, *, key):
        build = functools.partial(Block, config, is_decoder)
        self.block = nn.Stack(build, config.num_layers, key=key)
        self.distances = nn.Embedding(32, config.num_heads, key=key)
        self.final_layer_norm = nn.RMSNorm(config.d_model, 1e-6)
        self.is_decoder = is_decoder

    def __call__(self, x, queries, keys, *args):
        """`queries` and `keys` are their positions."""
        ahead = keys - queries[:, None]
        count = 32 if self.is_decoder else 16
        distance, exact = jnp.maximum(-ahead, 0) if self.is_decoder else abs(ahead), count // 2
        far = exact + (jnp.log(distance / exact) / math.log(128 / exact) * exact).astype(int)
        bucket = jnp.where(distance < exact, distance, jnp.minimum(far, count - 1))
        bucket += 0 if self.is_decoder else count * (ahead > 0)
        bias = jnp.moveaxis(self.distances(bucket), -1, 0)[None]
        return self.final_layer_norm(self.block(x, bias, *args))


class T5(om.Module):
    shared: nn.Embedding
    encoder: Half
    decoder: Half

    def __init__(self, config, *, key):
        self.shared = nn.Embedding(config.vocab_size, config.d_model, key=key)
        self.encoder, self.decoder = (Half(config, flag, key=key) for flag in (False, True))


@om.filter_jit
def translate(model, tokens, is_real, count):
    places = jnp.arange(tokens.shape[1])
    memory = model.encoder(model.shared(tokens), places, places, is_real)

    def step(last, place):
        x = model.shared(last[:, None])
        x = model.decoder(x, place[None], jnp.arange(count), is_real, memory)[:, 0]
        following = model.shared.attend(x).argmax(-1)
        following = jnp.where((place > 0) & (last <= 1), 0, following)  # padding, after the end
        return following, following

    with nn.decoding(model.decoder, count, tokens.shape[:1]):
        return om.filter_scan(step, jnp.zeros(len(tokens), int), jnp.arange(count))[1].T


def test_a_padded_batch_is_translated_with_the_same_greedy_tokens():
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval()
    # As many sentences as heads, so that a bias of each head could pass for one of each sentence.
    sentences = (SENTENCES * 3)[: reference.config.num_heads]
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(sentences, padding=True)
    tokens, is_real = np.array(batch["input_ids"]), np.array(batch["attention_mask"], bool)
    options = {"max_new_tokens": 32, "do_sample": False, "num_beams": 1}
    expected = reference.generate(
        torch.tensor(tokens), attention_mask=torch.tensor(is_real), **options
    )
    expected = expected[:, 1:].numpy()
    assert len({*is_real.sum(1)}) == len({*(expected > 0).sum(1)}) == 3

    model = om.filter_eval_shape(lambda: T5(reference.config, key=jax.random.key(0)))
    om.load(hf_hub_download(MODEL, "model.safetensors"), model, layout="torch", rename=RENAME)
    arguments = model.eval(), tokens, is_real, expected.shape[1]
    np.testing.assert_array_equal(translate(*arguments), expected)

    # Five products of the encoder's block give an array like the memory, and two of the decoder's.
    # Had the loop over tokens its own two, there would be nine.
    lines = translate.lower(*arguments).compile().as_text().splitlines()
    assert sum(f"= f32[{tokens.size},512]" in x and " dot(" in x for x in lines) == 7
    assert sum(" conditional(" in x for x in lines) == 1
