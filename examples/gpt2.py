"""GPT-2, written with objmod's layers: load it from Hugging Face, decode, and fine-tune with LoRA.

It needs the `pretrained` extra, and downloads 350 MB the first time.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int, PRNGKeyArray
from tokenizers import Tokenizer
from tqdm import trange

import objmod as om
from objmod import nn

MODEL = "distilbert/distilgpt2"
PROMPT = "The lighthouse keeper counted"
STORY = (
    "The lighthouse keeper counted the ships each night, and wrote their names in a green book. "
    "When the fog came in, she read the names aloud until morning."
)


class Block(om.Module):
    ln_1: nn.LayerNorm
    attn: nn.MultiheadAttention
    ln_2: nn.LayerNorm
    mlp: nn.MLP

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray):
        rng = om.Rng(key)
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, key=rng())
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=rng())

    def __call__(self, x: Float[Array, "*batch time width"]) -> Float[Array, "*batch time width"]:
        x = x + self.attn(self.ln_1(x), is_causal=True)
        return x + self.mlp(self.ln_2(x))


class GPT2(om.Module):
    wte: nn.Embedding
    wpe: nn.Embedding
    stack: nn.Stack
    ln_f: nn.LayerNorm

    def __init__(self, config: dict, *, key: PRNGKeyArray):
        rng, width, heads = om.Rng(key), config["n_embd"], config["n_head"]
        self.wte = nn.Embedding(config["vocab_size"], width, key=rng())
        self.wpe = nn.Embedding(config["n_positions"], width, key=rng())
        self.stack = nn.Stack(
            lambda key: Block(width, heads, key=key), config["n_layer"], key=rng()
        )
        self.ln_f = nn.LayerNorm(width)

    def __call__(self, tokens: Int[Array, "*batch time"]) -> Float[Array, "*batch time vocab"]:
        cache = self.stack.blocks.attn.cache
        start = 0 if cache is None else cache.length[0]  # each block has a length, and all agree
        x = self.wte(tokens) + self.wpe(start + jnp.arange(tokens.shape[-1]))
        return self.wte.attend(self.ln_f(self.stack(x)))  # the head is the embedding


RENAME = {
    r"\.attn\.(masked_)?bias$": None,  # a stored causal mask
    r"^transformer\.": "",
    r"^h\.": "stack.",
    r"attn\.c_attn": "attn.in_proj",  # the queries, keys and values in one
    r"attn\.c_proj": "attn.out_proj",
    r"mlp\.c_fc": "mlp.layers.0",
    r"mlp\.c_proj": "mlp.layers.1",
}


def load(name: str = MODEL) -> tuple[GPT2, Tokenizer]:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    model = om.filter_eval_shape(GPT2, config, key=jax.random.key(0))  # allocates nothing
    # Unlike most of PyTorch's models, GPT-2 holds its weights as we do: (in, out).
    om.load(hf_hub_download(name, "model.safetensors"), model, layout="objmod", rename=RENAME)
    return model, Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


@om.filter_jit
def generate(model: GPT2, prompt: Int[Array, " time"], count: int) -> Int[Array, " count"]:
    """Greedy decoding. The loop carries one token; the cache is reached by closure."""

    def step(token, _):
        following = model(token[None])[0].argmax()
        return following, following

    with nn.decoding(model, len(prompt) + count - 1):
        first = model(prompt)[-1].argmax()
        _, rest = om.filter_scan(step, first, length=count - 1)
    return jnp.concatenate([first[None], rest])


def loss_fn(model: GPT2, tokens: Int[Array, " time"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:-1]), tokens[1:]).mean()


def fine_tune(model: GPT2, tokens: Int[Array, " time"], steps: int) -> list[float]:
    """Add adapters to the attention layers, and train them alone. Gives each step's loss."""
    nn.add_lora(model, 4, where=nn.MultiheadAttention, key=jax.random.key(1))
    optimizer = om.Optimizer(model, optax.adam(3e-3))

    @om.filter_jit
    def train_step():
        loss, grads = om.filter_value_and_grad(loss_fn)(model, tokens)
        optimizer.update(model, grads)
        return loss

    return [float(train_step()) for _ in trange(steps, desc="fine-tuning")]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on Hugging Face")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--quick", action="store_true", help="decode and train only briefly")
    options = parser.parse_args(argv)
    count, steps = (5, 3) if options.quick else (30, 25)

    model, tokenizer = load(options.model)
    prompt = jnp.array(tokenizer.encode(options.prompt).ids)
    if not 0 < len(prompt) <= len(model.wpe.weight) - count:
        parser.error(f"the prompt must have from 1 to {len(model.wpe.weight) - count} tokens")

    def show(title):
        continuation = tokenizer.decode(generate(model, prompt, count).tolist())
        print(f"{title}: {options.prompt + continuation!r}")

    show("pretrained")
    losses = fine_tune(model, jnp.array(tokenizer.encode(STORY).ids), steps)
    trained = sum(array.size for array in om.state(model, om.Param).values())
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, training {trained:,} parameters")
    nn.merge_lora(model)
    show("fine-tuned")


if __name__ == "__main__":
    main()
