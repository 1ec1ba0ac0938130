"""LoRA on 4-bit weights, against plain transformers on the values that those weights have."""

import copy
import json
import sys

import pytest
import torch
from support import hub
from support.batches import (
    accumulate,
    as_batch,
    assert_gradients,
    make_learner,
    random_forest,
    row_gradients,
    with_random_routing,
)
from support.commands import succeed
from support.families import save_tiny_family, tiny_family
from support.models import save_tiny_model, tiny_model
from support.policies import CPU, GPU_FAMILIES, INTERPRETED, plain_logprobs, run_requests, with_adapter
from support.projects import Project

import etude
from etude.config.loading import load_config
from etude.model import four_bit, lora
from etude.model.decoder import Decoder
from etude.model.files import load_model
from etude.model.policy import place
from etude.model.tracing import trace
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.protocol import SampleRequest
from etude.training.evaluation.targets import untrained_target

pytest.importorskip("bitsandbytes")

FOUR_BIT = ["model.lora_rank=2", "model.quantization=4bit", "train.lr=2e-2"]
# Between them: biases, a width that stays in 16 bits, recurrent layers, a tower, and both layouts of experts.
MODELS = {
    "qwen2": lambda: tiny_model("qwen2", intermediate_size=128),
    "qwen3_5": lambda: tiny_family("qwen3_5"),
    "qwen3_moe": lambda: tiny_family("qwen3_moe", moe_intermediate_size=64),
    "gpt_oss": lambda: tiny_family("gpt_oss", intermediate_size=64),
}


def quantized_and_plain(name, backend):
    with_adapter(model := MODELS[name]())
    for parameter in model.parameters():
        parameter.data = parameter.data.to(backend.dtype).float()
    four_bit.simulate_quantization(reference := copy.deepcopy(model))
    four_bit.quantize(model, torch.device(backend.device))
    return place(model, torch.device(backend.device), backend.dtype, trainable=True), reference


@pytest.mark.parametrize(
    ("name", "backend", "path"),
    [
        *((name, CPU, "fast") for name in MODELS),
        ("qwen3_moe", CPU, "plain"),
        ("qwen2", INTERPRETED, "kernels"),
        *(pytest.param(name, GPU_FAMILIES, "kernels", marks=pytest.mark.gpu) for name in MODELS),
    ],
)
def test_the_adapters_gradient_is_that_on_plain_weights_of_the_same_values(name, backend, path):
    if backend is INTERPRETED and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
    policy, reference = quantized_and_plain(name, backend)
    decoder = None if path == "plain" else Decoder(policy.model, trace(policy.model))
    if path == "kernels":
        from etude.model.fused import kernel_decoder

        decoder = kernel_decoder(policy.model, decoder.architecture)
    examples = random_forest(reference, 1, *((2, 6) if backend is INTERPRETED else (8, 40)))
    batch = as_batch(with_random_routing(examples, decoder.architecture) if decoder else examples)
    accumulate(make_learner(policy, decoder), policy, batch)
    assert_gradients(policy, row_gradients(reference, batch), backend)


@pytest.mark.parametrize("fast", [True, False])
def test_the_backward_pass_keeps_no_dequantized_weight(fast):
    policy, reference = quantized_and_plain("qwen3_moe", CPU)
    quantized = four_bit.quantized_weights(policy.model)
    assert sorted(len(weight.shape) for weight in quantized) == 8 * [2] + 4 * [3]
    learner = make_learner(policy, Decoder(policy.model, trace(policy.model)) if fast else None)
    batch, saved = as_batch(random_forest(reference, 1, 1, length=8)), set()

    def note(tensor):
        saved.add(tuple(sorted(tensor.shape)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        accumulate(learner, policy, batch)
    assert saved and saved.isdisjoint(tuple(sorted(weight.shape)) for weight in quantized)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_quantized_in_parts_are_what_the_library_makes_of_the_whole(device, monkeypatch):
    monkeypatch.setattr(four_bit, "_WEIGHTS_AT_ONCE", 7 * 256)
    weight = torch.randn(3, 50, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    library = lora.bitsandbytes().functional
    expected = library.dequantize_4bit(*library.quantize_4bit(weight, quant_type="nf4"))
    ours = four_bit.FourBitWeight.of(weight, torch.device(device)).dequantize(torch.float32).cpu()
    assert ((ours - expected).abs() > 1e-5).float().mean() < 1e-3  # a GPU may round a tie the other way
    assert 0.05 < (ours - weight).norm() / weight.norm() < 0.12


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["smollm3", "qwen3_moe"])
def test_a_gpu_samples_from_graphs_and_never_holds_the_16_bit_model(family, tmp_path):
    shape = {"num_hidden_layers": 4, "hidden_size": 512, "head_dim": 64, "initializer_range": 0.02}
    shape |= {"intermediate_size": 4096} if family == "smollm3" else {"moe_intermediate_size": 640}
    folder = str(save_tiny_family(tmp_path, family, tie_word_embeddings=False, **shape))
    model, before = load_model(folder, torch.bfloat16), torch.cuda.memory_allocated()
    whole = 2 * model.num_parameters()
    torch.cuda.reset_peak_memory_stats()
    four_bit.quantize(model, torch.device("cuda", 0))
    assert torch.cuda.max_memory_allocated() - before < 0.7 * whole

    parts = load_parts(LoadRequest(folder, "cuda", 128, True, lora=(4, 8), quantization="4bit"), lambda: None)
    assert "Triton" in parts.info.path and not parts.info.warnings
    has_grouped_kernel = torch.cuda.get_device_capability()[0] >= 9
    assert parts.sampler.uses_graphs or (family == "qwen3_moe" and not has_grouped_kernel)
    four_bit.simulate_quantization(reference := load_model(folder, torch.float32))
    for count in (2, 80):  # the library has a kernel for few rows, and dequantizes for many
        replies = run_requests(parts.sampler, [SampleRequest([5, 6, 7], 12, 1.0, n) for n in range(count)])
        gaps = [plain_logprobs(reference, [5, 6, 7], r.ids) - torch.tensor(r.logprobs) for r in replies[:4]]
        assert torch.cat(gaps).abs().mean() < 0.02


def test_a_run_resumes_on_two_ranks_and_is_evaluated_and_exported_on_the_same_weights(tmp_path):
    base = save_tiny_family(tmp_path / "base", "qwen3_moe", moe_intermediate_size=64)
    project = Project(tmp_path, base)
    settings = [*FOUR_BIT, "train.algorithm=ppo", "train.kl_coef=0.01", "train.updates_per_step=1"]
    etude.train(project.config, [*settings, "train.steps=1"])
    etude.train(project.config, [*settings, "train.steps=2", "cluster.devices=2"])
    first, second = project.run.metrics.read()
    assert max(first["logprob_gap"], second["logprob_gap"], first["kl"]) < 1e-5 < second["kl"]
    with pytest.raises(etude.ConfigError, match=r"model\.quantization was removed"):
        etude.train(project.config, ["model.lora_rank=2", "train.steps=3"])

    checkpoint = project.run.checkpoints.last().folder
    served = load_parts(LoadRequest(str(checkpoint), "cpu", None, trainable=False), lambda: None)
    assert four_bit.quantized_weights(served.whole.policy.model)
    (reply,) = run_requests(served.sampler, [SampleRequest([5, 6, 7], 8, 1.0, 0)])

    def gap(model):
        return (plain_logprobs(model, [5, 6, 7], reply.ids) - torch.tensor(reply.logprobs)).abs().max()

    said = succeed("export", project.run.path, tmp_path / "merged").stdout
    assert f"merged into the 4-bit weights of {base}, dequantized" in said
    assert hub.read_tensors(tmp_path / "merged").keys() == hub.read_tensors(base).keys()
    assert gap(load_model(str(tmp_path / "merged"))) < 1e-4

    assert "belongs on the 4-bit" in succeed("export", project.run.path, tmp_path / "out", "--adapter").stdout
    marker = tmp_path / "out" / "quantization.json"
    assert json.loads(marker.read_text())["type"] == "nf4"
    assert gap(load_model(str(tmp_path / "out"))) < 1e-4
    for path, trainable in [(tmp_path / "merged", False), (tmp_path / "out", False), (checkpoint, True)]:
        again = LoadRequest(str(path), "cpu", None, trainable, lora=(2, 4.0), quantization="4bit")
        with pytest.raises(etude.ConfigError, match="would round that training away"):
            load_parts(again, lambda: None)
    marker.unlink()
    assert gap(load_model(str(tmp_path / "out"))) > 1e-2


def test_the_untrained_model_is_evaluated_in_4_bits_too(project):
    assert untrained_target(load_config(project.config, FOUR_BIT)).quantization == "4bit"


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (["model.quantization=4bit"], r"set model\.lora_rank"),
        ([*FOUR_BIT, "sampler.engine=vllm", 'sampler.urls=["http://127.0.0.1:1"]'], "vllm would not sample"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, fix):
    with pytest.raises(etude.ConfigError, match=fix):
        etude.train(project.config, settings)


def test_a_missing_library_or_a_model_with_nothing_to_quantize_is_explained(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, hidden_size=48, head_dim=8)
    request = LoadRequest(str(folder), "cpu", None, True, lora=(2, 4), quantization="4bit")
    with pytest.raises(etude.ConfigError, match=r"multiple of 64\. Remove model\.quantization"):
        load_parts(request, lambda: None)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(four_bit, "bitsandbytes", lora.bitsandbytes.__wrapped__)
    with pytest.raises(etude.ConfigError, match=r"pip install '\.\[4bit\]'"):
        load_parts(request, lambda: None)
