"""The pretrained examples against `transformers`. The first run downloads 450 MB."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import objmod as om
from examples import activation_patching, gpt2, resnet
from objmod import nn
from tests.nn.helpers import twin


def assert_logits_match(ours, theirs):
    assert ours.shape == theirs.shape
    difference = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
    print(f"largest difference in logits: {difference:.1e}")
    assert difference < 1e-3


@pytest.fixture(scope="module")
def loaded():
    return gpt2.load()


@pytest.fixture(scope="module")
def reference():
    options = {"attn_implementation": "eager"}  # the only one that gives its weights
    return transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL, **options).eval()


@pytest.fixture
def story(loaded):
    return jnp.array(loaded[1].encode(gpt2.STORY).ids)


def test_gpt2_logits(loaded, reference, story):
    model, tokens = loaded[0], np.stack([story, story[::-1]])
    with torch.no_grad():
        expected = reference(torch.tensor(tokens)).logits.numpy()
    assert_logits_match(om.filter_jit(model)(tokens), expected)
    # Equal counts mean that the head is tied here, as it is there.
    assert sum(x.size for x in om.state(model, om.Param).values()) == reference.num_parameters()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gpt2_hidden_states_and_attention_weights(loaded, reference, story, dtype):
    tokens, reference = np.stack([story, story[::-1]]), copy.deepcopy(reference)
    with torch.no_grad():
        options = {"output_hidden_states": True, "output_attentions": True}
        theirs = reference.to(getattr(torch, dtype))(torch.tensor(tokens), **options)
    with jax.enable_x64(dtype == "float64"):
        om.cast(model := twin(loaded[0]), dtype)
        where = "wte", "wpe", "stack.blocks", "ln_f", "*.attn.weights"
        seen = jax.device_get(om.filter_jit(om.capture(model, where))(tokens)[1])
    # Theirs start with the embeddings, and have the last block's output only after the final norm.
    hidden = np.stack([seen["wte"] + seen["wpe"], *seen["stack.blocks"][:-1], seen["ln_f"]])
    for name, ours, expected in [
        ("hidden states", hidden, np.stack(theirs.hidden_states)),
        ("attention weights", seen["stack.blocks.attn.weights"], np.stack(theirs.attentions)),
    ]:
        assert (ours.shape, ours.dtype) == (expected.shape, dtype)
        difference = np.abs(ours - expected)
        print(f"largest difference in {name}: {difference.max():.1e}")
        # A feature of the first token passes 1,500, where float32 itself has steps of 1e-4.
        is_coarse = (np.abs(expected) > 1000) & (dtype == "float32")
        assert (difference < np.where(is_coarse, 1e-5 * np.abs(expected), 1e-3)).all()


def test_activation_patching_agrees_with_a_forward_hook(loaded, reference, tmp_path):
    (effect,) = activation_patching.main(["--quick", "--out", str(tmp_path)]).values()
    assert (tmp_path / "activation_patching.png").exists()
    cases, encode = (activation_patching.SOURCE, activation_patching.TARGET), loaded[1].encode
    prompts = torch.tensor([encode(activation_patching.TEMPLATE.format(x)).ids for x, _ in cases])
    first, second = (encode(answer).ids[0] for _, answer in cases)

    @torch.no_grad()
    def preferences():
        logits = reference(prompts).logits[:, -1]
        return logits[:, first] - logits[:, second]

    best, worst = preferences()
    assert best > 0 > worst
    for layer, position in [(0, 4), (3, 4), (4, -1)]:

        def patch(module, inputs, output, position=position):
            hidden = output[0] if isinstance(output, tuple) else output
            hidden[1, position] = hidden[0, position]

        with reference.transformer.h[layer].register_forward_hook(patch):
            expected = (preferences()[1] - worst) / (best - worst)
        assert abs(effect[layer, position] - expected.item()) < 1e-3
    # No patch before the word that differs can matter, and the last one decides alone.
    assert np.abs(effect[:, :4]).max() < 1e-3 and abs(effect[-1, -1] - 1) < 1e-3


def test_gpt2_decodes_the_same_30_tokens(loaded, reference, story):
    model, prompt = loaded[0], story[:8]
    tokens = torch.tensor([prompt.tolist()])
    options = {"max_new_tokens": 30, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    expected = reference.generate(tokens, **options)[0, 8:].tolist()
    assert len(expected) == 30 and len(set(expected)) > 5
    assert gpt2.generate(model, prompt, 30).tolist() == expected
    assert model.stack.blocks.attn.cache is None


def test_lora_lowers_the_loss_and_leaves_the_base_weights(loaded, story):
    model = twin(loaded[0])
    before = {path: np.asarray(array).tobytes() for path, array in om.state(model).items()}
    losses = gpt2.fine_tune(model, story, 5)
    assert losses[-1] < 0.8 * losses[0]
    base = om.state(model, om.Not(nn.LoRAParam))
    after = {path.replace(".base.", "."): np.asarray(x).tobytes() for path, x in base.items()}
    assert after.keys() == before.keys()
    assert [path for path in before if after[path] != before[path]] == []
    logits = om.filter_jit(lambda model: model(story))
    adapted = logits(model)
    assert_logits_match(logits(nn.merge_lora(model)), adapted)


def test_gpt2_main(capsys):
    gpt2.main(["--quick"])
    pretrained, loss, tuned = capsys.readouterr().out.splitlines()
    assert gpt2.PROMPT in pretrained and gpt2.PROMPT in tuned
    assert "147,456 parameters" in loss  # 6 blocks * 4 projections * 2 * 768 * rank 4


def test_resnet_logits():
    pictures = [Image.fromarray(load_sample_image(name)) for name in ("flower.jpg", "china.jpg")]
    images = np.stack([resnet.preprocess(picture) for picture in pictures])
    reference = transformers.AutoModelForImageClassification.from_pretrained(resnet.MODEL).eval()
    with torch.no_grad():
        expected = reference(torch.tensor(images).movedim(-1, 1)).logits.numpy()
    model, labels = resnet.load()
    assert_logits_match(om.filter_jit(model)(images), expected)
    assert dict(enumerate(labels)) == reference.config.id2label


def test_resnet_main(capsys):
    resnet.main([])
    assert capsys.readouterr().out.splitlines()[0].endswith("palace")
