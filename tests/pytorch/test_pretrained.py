"""The pretrained examples against `transformers`. The first run downloads 450 MB."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import objmod as om
from examples import gpt2, resnet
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
    return transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).eval()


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
