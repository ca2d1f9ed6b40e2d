"""Files as PyTorch and transformers write them. The first run downloads 350 MB."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from jax import P

import objmod as om
from examples import gpt2
from tests.models import Gain, refused
from tests.sharding.meshes import assert_all_placed, make_mesh

TOKENS = np.array([[464, 46371, 28189, 14789, 262, 7937, 1123, 1755]])
SPECS = {
    "wte.weight": P(None, "model"),
    "stack.blocks.attn.q_proj.weight": P(None, None, "model"),
    "stack.blocks.mlp.layers.0.weight": P(None, None, "model"),
    "stack.blocks.mlp.layers.1.weight": P(None, "model"),
}


def test_gpt2_in_shards_loads_into_an_abstract_sharded_model(tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).eval()
    reference.save_pretrained(tmp_path, max_shard_size="60MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with torch.no_grad():
        expected = reference(torch.tensor(TOKENS)).logits.numpy()

    config = json.loads((tmp_path / "config.json").read_text())
    mesh = make_mesh(jax.sharding.AxisType.Auto, model=4)
    model = om.filter_eval_shape(gpt2.GPT2, config, key=jax.random.key(0))
    om.load(
        tmp_path, om.shard(model, mesh, SPECS | {...: P()}), layout="objmod", rename=gpt2.RENAME
    )

    assert_all_placed(model, mesh, SPECS)
    np.testing.assert_allclose(om.filter_jit(model)(TOKENS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_of_torch_save_is_named_as_such(tmp_path, zipped):
    torch.save({"w": torch.ones(())}, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with refused(om.CheckpointError, "PyTorch .pt", "safetensors.torch.save_file"):
        om.load(tmp_path / "model.pt", Gain())
