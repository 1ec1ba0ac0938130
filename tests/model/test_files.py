"""Loading a model as the hub ships it, and writing it back."""

import shutil

import peft
import pytest
import torch
from support import hub
from support.families import FAMILIES, save_tiny_family, tiny_family
from support.models import save_tiny_model

from etude import ConfigError
from etude.model import lora
from etude.model.files import load_model
from etude.model.trained import describe_trained
from etude.runtime.model_process import snapshot
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot


def written(model, folder):
    """As for a sampling server."""
    folder.mkdir()
    Snapshot.of_working_weights(model).copy_to_host().write(folder)
    return folder


def doubled(folder, out):
    """Every weight that could be trained is written from the model, and not from its first files."""
    model = load_model(str(folder))
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data = 2 * tensor.data
    changed = hub.assert_same_layout(written(model, out), folder)
    before, after = hub.read_tensors(folder), hub.read_tensors(out)
    assert all(torch.equal(after[name], 2 * before[name]) for name in changed)
    return {name for name in before if name not in changed and before[name].any()}


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "ministral3", "qwen3_5_moe", "qwen3_next", "gpt_oss"])
def test_each_tensor_is_written_under_its_name_on_disk(family, tmp_path):
    kept = doubled(hub.save_as_on_the_hub(tmp_path / "base", family), tmp_path / "out")
    assert all(name == hub.MTP or any(tower in name for tower in hub.TOWERS) for name in kept)


def test_fused_experts_stay_fused_beside_untrained_ones_that_are_not(tmp_path):
    base = hub.save_as_on_the_hub(tmp_path / "base", "qwen3_5_moe")
    hub.write_tensors(base, tiny_family("qwen3_5_moe").state_dict() | {hub.MTP: torch.ones(4, 4)})
    doubled(base, tmp_path / "out")


def test_experts_that_are_transposed_on_loading_are_transposed_back(tmp_path, monkeypatch):
    _, text, vision = FAMILIES["qwen3_vl"]
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    monkeypatch.setitem(FAMILIES, "vl_moe", ("qwen3_vl_moe", text | experts, vision))
    base = save_tiny_family(tmp_path / "base", "vl_moe")
    hub.write_tensors(base, {n: t.mT if ".experts." in n else t for n, t in hub.read_tensors(base).items()})
    doubled(base, tmp_path / "out")


def test_a_tied_head_on_disk_and_names_with_no_prefix_are_kept(tmp_path):
    tied = save_tiny_model(tmp_path / "tied", "qwen3", tie_word_embeddings=True)
    tensors = hub.read_tensors(tied)
    hub.write_tensors(tied, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert not doubled(tied, tmp_path / "tied-out")
    bare = save_tiny_family(tmp_path / "bare", "gpt2")
    hub.write_tensors(bare, {n.removeprefix("transformer."): t for n, t in hub.read_tensors(bare).items()})
    assert not doubled(bare, tmp_path / "bare-out")


def test_pickled_weights_load_and_a_large_export_takes_several_files(model_dir, tmp_path, monkeypatch):
    base = shutil.copytree(model_dir, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(hub.read_tensors(model_dir), base / "pytorch_model.bin")
    monkeypatch.setattr(snapshot, "_EXPORT_FILE_BYTES", 50_000)
    (out := tmp_path / "out").mkdir()
    Snapshot.of_working_weights(load_model(str(base))).export(out)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert not hub.assert_same_layout(out, model_dir)
    hub.load_in_its_class(out)


def test_a_model_may_lack_its_towers_but_no_weight_of_its_text_model(tmp_path):
    base = hub.save_as_on_the_hub(tmp_path / "base", "qwen3_5")
    text = {name: tensor for name, tensor in hub.read_tensors(base).items() if "visual" not in name}
    hub.write_tensors(base, text)
    assert doubled(base, tmp_path / "out") == {hub.MTP}
    hub.write_tensors(base, {name: tensor for name, tensor in text.items() if "q_proj" not in name})
    with pytest.raises(ConfigError, match=r"has no weights for .*q_proj"):
        load_model(str(base))


def test_towers_are_frozen_and_the_run_says_so(tmp_path):
    base = hub.save_as_on_the_hub(tmp_path, "qwen3_vl")
    parts = load_parts(LoadRequest(str(base), "cpu", None, trainable=True), lambda: None)
    assert not [name for name in parts.whole.policy.masters if "visual" in name]
    text = sum(t.numel() for n, t in hub.read_tensors(base).items() if "visual" not in n and n != hub.MTP)
    assert parts.info.trained == f"all {text / 1000:.0f}K weights of the text model, and not its vision tower"


@pytest.mark.parametrize(
    ("family", "targets", "adapted", "words"),
    [
        ("gemma3", ["q_proj", "v_proj"], 4, "q_proj and v_proj"),
        ("gemma3", ["layers.1.mlp.up_proj"], 1, "up_proj"),
        ("qwen3_moe", ["experts"], 4, "the experts"),
        ("qwen3_next", ["down_proj"], 6, "down_proj and the experts' down_proj"),
        ("qwen3_next", ["gate_proj", "up_proj"], 6, "gate_proj, up_proj and none of the experts"),
    ],
)
def test_targets_are_adapted_and_plain_peft_reads_them_alike(family, targets, adapted, words, tmp_path):
    model = tiny_family(family)
    lora.add_adapter(model, "base", 2, 4, targets)
    assert sum(map(lora.is_adapted, model.modules())) == adapted
    assert describe_trained(model).endswith(f" weights) on {words}")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    loaded = peft.PeftModel.from_pretrained(tiny_family(family), written(model, tmp_path / "adapter"))
    assert torch.equal(loaded(input_ids=hub.IDS).logits, model.eval()(input_ids=hub.IDS).logits)


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("qproj", "matches no layer"),
        ("linear_fc1", "matches no layer of the text model"),
        ("lm_head", "is the model's head or an embedding"),
        ("embed_tokens", "is the model's head or an embedding"),
        ("gate", "is not a linear layer"),
    ],
)
def test_a_wrong_target_is_explained(target, problem):
    with pytest.raises(ConfigError, match=f"'{target}' in model.lora_targets {problem}.*q_proj.*experts"):
        lora.add_adapter(tiny_family("qwen3_5_moe"), "base", 2, 4, ["q_proj", target])


def test_fp8_blocks_are_scaled_even_where_the_gpu_has_fp8(tmp_path, monkeypatch):
    """Blocks of 24 x 48 do not divide the matrices, as in DeepSeek's."""
    base = hub.save_as_on_the_hub(tmp_path / "base", "qwen3_moe")
    plain = shutil.copytree(base, tmp_path / "plain")
    tensors, expert = hub.read_tensors(base), "model.layers.1.mlp.experts.2.up_proj.weight"
    for name in (expert, "model.layers.0.self_attn.k_proj.weight"):
        tensors[name] = torch.full((32, 64), 1.5).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.tensor([[2.0, 4.0], [0.5, -1.0]])
    tensors[hub.MTP] = torch.full((4, 4), 3.0).to(torch.float8_e4m3fn)
    hub.write_tensors(base, tensors | {f"{hub.MTP}_scale_inv": torch.tensor([[0.25]])})
    hub.edit_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": [24, 48]})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        model = load_model(str(base), torch.float32)

    expected = torch.tensor([[3.0] * 48 + [6.0] * 16] * 24 + [[0.75] * 48 + [-1.5] * 16] * 8)
    assert torch.equal(model.model.layers[0].self_attn.k_proj.weight, expected)
    assert torch.equal(model.model.layers[1].mlp.experts.gate_up_proj[2, 32:], expected)
    out = hub.read_tensors(written(model, tmp_path / "out"))
    assert torch.equal(out[expert], expected)
    assert out[hub.MTP].tolist() == [[0.75] * 4] * 4
    assert out.keys() == hub.read_tensors(plain).keys()
    assert hub.read_config(tmp_path / "out") == hub.read_config(plain)
    hub.assert_reads_as_it_loads(base)


def test_fp8_with_one_scale_for_a_matrix_as_ministral_ships(tmp_path):
    base = hub.save_as_on_the_hub(tmp_path, "ministral3")
    tensors = hub.read_tensors(base)
    layer = next(name for name in tensors if name.endswith("layers.0.self_attn.q_proj.weight"))[:-6]
    tensors[f"{layer}weight"] = torch.full((64, 64), -448.0).to(torch.float8_e4m3fn)
    tensors |= {
        f"{layer}weight_scale_inv": torch.tensor(2.0**-6),
        f"{layer}activation_scale": torch.tensor(9.0),
    }
    hub.write_tensors(base, tensors)
    hub.edit_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    model = load_model(str(base))
    assert model.dtype == torch.bfloat16
    assert model.get_decoder().layers[0].self_attn.q_proj.weight.unique().tolist() == [-7.0]
    assert not [name for name in model.hub_layout.shapes if "scale" in name]


def test_mxfp4_as_gpt_oss_ships(tmp_path):
    base = hub.save_as_on_the_hub(tmp_path / "base", "gpt_oss")
    plain = shutil.copytree(base, tmp_path / "plain")
    tensors, name = hub.read_tensors(base), "model.layers.0.mlp.experts.gate_up_proj"
    del tensors[name]
    # Each output has two blocks of 32 inputs. A byte's low half comes first: 0x3 is 1.5, and 0xE is -4.
    tensors[f"{name}_blocks"] = torch.full((6, 64, 2, 16), 0xE3, dtype=torch.uint8)
    tensors[f"{name}_scales"] = torch.tensor([128, 125], dtype=torch.uint8).expand(6, 64, 2)
    hub.write_tensors(base, tensors)
    hub.edit_config(base, quantization_config={"quant_method": "mxfp4"})
    model = load_model(str(base), torch.float32)
    expected = torch.tensor([3.0, -8.0] * 16 + [0.375, -1.0] * 16)[None, :, None].expand(6, 64, 64)
    assert torch.equal(model.get_parameter(name), expected)
    assert hub.assert_same_layout(written(model, tmp_path / "out"), plain) == [name]
    hub.assert_reads_as_it_loads(base)


@pytest.mark.parametrize(
    ("settings", "dtype", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, torch.int32, "with gptq"),
        ({"quant_method": "compressed-tensors"}, torch.float8_e4m3fn, "with compressed-tensors"),
        ({"load_in_4bit": True}, torch.uint8, "with bitsandbytes"),
        ({"quant_method": "fp8"}, torch.float8_e4m3fn, "to float8_e4m3fn in .*q_proj"),  # it has no scale
        (None, torch.int8, "to int8 in .*q_proj"),
    ],
)
def test_other_quantization_is_refused_by_name(settings, dtype, named, model_dir, tmp_path):
    base = shutil.copytree(model_dir, tmp_path / "base")
    hub.write_tensors(
        base, {n: t.to(dtype) if "q_proj" in n else t for n, t in hub.read_tensors(base).items()}
    )
    hub.edit_config(base, quantization_config=settings)
    with pytest.raises(ConfigError, match=f"is quantized {named}"):
        load_model(str(base))


def test_float32_masters_of_a_bfloat16_model_read_back_whole(tmp_path):
    """As on a GPU, where a checkpoint loads in the type that its config names. Towers keep their own."""
    tiny_family("qwen3_5").bfloat16().save_pretrained(tmp_path / "base")
    model = load_model(str(tmp_path / "base"))
    for parameter in model.parameters():
        parameter.data = parameter.data.float() + 1e-6
    again = load_model(str(written(model, tmp_path / "out")))
    assert all(map(torch.equal, again.get_decoder().parameters(), model.get_decoder().parameters()))
    tower = {tensor.dtype for name, tensor in hub.read_tensors(tmp_path / "out").items() if "visual" in name}
    assert tower == {torch.bfloat16}
