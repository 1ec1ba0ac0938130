"""A model that is read a tensor at a time, against the one that transformers loads."""

import pytest
import torch
from support import hub
from support.families import FAMILIES
from support.models import save_tiny_model

from etude import ConfigError
from etude.model.files import load_model
from etude.model.lazy_model import open_model
from etude.model.lora import add_adapter
from etude.runtime.model_process.snapshot import Snapshot


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_logits(family, tmp_path):
    hub.assert_reads_as_it_loads(hub.save_as_on_the_hub(tmp_path, family))


def test_the_text_model_alone_is_read_from_files_with_towers(tmp_path):
    hub.assert_reads_as_it_loads(hub.save_as_on_the_hub(tmp_path, "qwen3_5"), text_only=True)


@pytest.mark.parametrize("head", ["same", "other", "alone"])
def test_a_tied_head_on_disk_stays_tied_unless_it_differs(head, tmp_path):
    tensors = hub.read_tensors(save_tiny_model(tmp_path, tie_word_embeddings=True))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if head == "other" else 1)
    if head == "alone":
        del tensors["model.embed_tokens.weight"]
    hub.write_tensors(tmp_path, tensors)
    assert ("lm_head.weight" in hub.assert_reads_as_it_loads(tmp_path).unread()) == (head == "other")


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("is_checkpoint", [True, False])
def test_an_adapter_is_merged(family, is_checkpoint, tmp_path):
    base = str(hub.save_as_on_the_hub(tmp_path / "base", family))
    add_adapter(model := load_model(base), base, 2, 4)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.normal_(std=0.1)
    Snapshot.of_working_weights(model).write(tmp_path)
    if is_checkpoint:
        (tmp_path / "progress.json").touch()
    assert bool(hub.assert_reads_as_it_loads(tmp_path).warnings) != is_checkpoint


def test_a_weight_that_is_missing_or_of_another_shape_is_refused(tmp_path):
    tensors = hub.read_tensors(save_tiny_model(tmp_path))
    hub.write_tensors(tmp_path, tensors | {"model.norm.weight": torch.ones(1)})
    lazy = open_model(str(tmp_path))
    with pytest.raises(ConfigError, match=r"model.norm.weight has the shape \[1\], not \[64\]"):
        list(lazy.read(lazy.unread()))
    del tensors["model.norm.weight"]
    hub.write_tensors(tmp_path, tensors)
    with pytest.raises(ConfigError, match=r"has no weights for model\.norm\.weight"):
        open_model(str(tmp_path))
