"""Activation patching: where in DistilGPT2 does a fact travel?

Two prompts differ in one word, and so in their answer. Copy one activation from the first prompt's
run into the second's, and see how far the answer moves back. The model is that of `gpt2.py`, which
must lie beside this file, and it is not edited. It needs the `pretrained` extra.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure

import objmod as om

if __package__:
    from . import gpt2
else:
    import gpt2

TEMPLATE = "I grew up in {}, so I speak fluent"
SOURCE, TARGET = ("France", " French"), ("Germany", " German")
PARTS = {
    "block output": "stack.blocks",
    "attention output": "stack.blocks.attn",
    "MLP output": "stack.blocks.mlp",
}


@om.filter_jit
def effects(
    model: gpt2.GPT2,
    where: str,
    source: Int[Array, " time"],
    target: Int[Array, " time"],
    answers: Int[Array, " 2"],
) -> Float[Array, "layer time"]:
    """How far each patch moves the target's answer: 0 is not at all, and 1 is to the source's."""

    def preference(logits):
        return logits[-1, answers[0]] - logits[-1, answers[1]]

    logits, seen = om.capture(model, where)(source)
    activations = seen[where]  # the blocks run in a scan, so this has an axis of layers

    def patched(layer, position):
        depth = om.Shared(0)  # every block has the same path, so the hook counts its calls

        def hook(path, call, *args, **kwargs):
            output = call(*args, **kwargs)
            is_turn = depth.value == layer
            depth.value += 1
            return jnp.where(is_turn, output.at[position].set(activations[layer, position]), output)

        return preference(om.intercept(model, where, hook)(target))

    everywhere = om.filter_vmap(om.filter_vmap(patched, (None, 0)), (0, None))
    found = everywhere(jnp.arange(len(activations)), jnp.arange(len(target)))
    before = preference(model(target))
    return (found - before) / (preference(logits) - before)


def plot(results, words, path):
    figure = Figure(figsize=(1.5 + 2.8 * len(results), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (title, effect) in zip(panels, results.items(), strict=True):
        image = axes.imshow(effect.T, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        axes.set(title=title, xlabel="layer", xticks=range(len(effect)))
        axes.set_yticks(range(len(words)), words)
    figure.colorbar(image, ax=panels, label=f"shift from{TARGET[1]} (0) to{SOURCE[1]} (1)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="patch only the blocks' outputs")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the picture")
    args = parser.parse_args(argv)

    model, tokenizer = gpt2.load()
    source, target = (tokenizer.encode(TEMPLATE.format(x)).ids for x, _ in (SOURCE, TARGET))
    answers = [tokenizer.encode(answer).ids[0] for _, answer in (SOURCE, TARGET)]
    pairs = [
        [tokenizer.decode([x]).strip() for x in pair] for pair in zip(source, target, strict=True)
    ]
    words = [old if old == new else f"{new} → {old}" for new, old in pairs]

    results = {}
    for title, where in list(PARTS.items())[: 1 if args.quick else None]:
        effect = results[title] = effects(model, where, *map(jnp.array, (source, target, answers)))
        strongest = (f"{words[row.argmax()]!r} {row.max():.2f}" for row in effect)
        print(f"{title}, strongest in each layer: {', '.join(strongest)}")
    plot(results, words, args.out / "activation_patching.png")
    return results


if __name__ == "__main__":
    main()
