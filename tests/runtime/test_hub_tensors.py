"""What a transfer sends is what the disk would hold."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import save_tiny_family
from support.models import save_tiny_model

from etude.model.files import load_model
from etude.runtime.model_process.hub_tensors import hub_tensors, in_buckets
from etude.runtime.model_process.snapshot import Snapshot


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_moe", "qwen3_5_moe", "deepseek_v3"])
def test_buckets_hold_each_tensor_of_the_models_files_once(family, tmp_path):
    model = load_model(str(save_tiny_family(tmp_path, family)))
    weights = Snapshot.of_working_weights(model).weights
    expected = model.hub_layout.to_disk(model, weights)
    buckets = list(in_buckets(hub_tensors(model, weights.items()), 2**15))
    sent = [pair for bucket in buckets for pair in bucket]
    assert sorted(name for name, _ in sent) == sorted(model.hub_layout.shapes)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in sent)
    assert all(len(bucket) == 1 or sum(t.nbytes for _, t in bucket) <= 2**15 for bucket in buckets)


def test_a_tied_head_that_is_on_disk_is_not_sent(tmp_path):
    file = save_tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    model = load_model(str(tmp_path))
    assert "lm_head.weight" in model.hub_layout.shapes
    sent = hub_tensors(model, Snapshot.of_working_weights(model).weights.items())
    assert sorted(name for name, _ in sent) == sorted(tensors)
