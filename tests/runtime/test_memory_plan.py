"""The plan against what loading takes, and its choices for the shapes and cards that people have."""

import dataclasses
import functools

import pytest
import torch
from support.families import FAMILIES, tiny_family
from support.models import save_tiny_model
from support.policies import INTERPRETED
from transformers import AutoConfig

from etude import RunError
from etude.config.train import TrainSettings
from etude.learner.micro_batch import _activation_bytes
from etude.model.decoder import Decoder
from etude.model.files import empty_model
from etude.model.four_bit import quantized_weights
from etude.model.lora import add_adapter
from etude.model.sizes import ModelSizes
from etude.model.tracing import trace
from etude.runtime.model_process import loading
from etude.runtime.model_process.memory_plan import RankSetup, plan_memory
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.embedded.cache import bytes_per_token

GIB = 2**30
# Layers, hidden width, MLP width and query heads of Qwen3's models.
QWEN3 = {
    "1.7B": (28, 2048, 6144, 16),
    "4B": (36, 2560, 9728, 32),
    "8B": (36, 4096, 12288, 32),
    "32B": (64, 5120, 25600, 64),
}


def write_config(folder, name):
    layers, hidden, mlp, heads = QWEN3[name]
    AutoConfig.for_model(
        "qwen3",
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=hidden < 4096,
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def on_a_gpu(tmp_path_factory):
    @functools.cache
    def sizes(name):
        return ModelSizes.of(empty_model(write_config(tmp_path_factory.mktemp("config"), name)))

    def setup(name, gib, host_gib=128, **fields):
        device = torch.device("cuda", 0)
        return RankSetup(sizes(name), device, torch.bfloat16, int(gib * GIB), host_gib * GIB, 4096, **fields)

    return setup


@pytest.mark.parametrize(
    ("name", "gib", "fields", "on_host", "held_gib"),
    [
        ("1.7B", 78.5, {}, False, 28.8),
        ("1.7B", 39.5, {}, False, 28.8),
        ("1.7B", 78.5, {"optimizer_state": "host"}, True, 9.6),
        ("1.7B", 23.5, {}, True, 9.6),
        ("4B", 78.5, {}, True, 22.5),
        ("4B", 78.5, {"micro_batch_tokens": 1024}, False, 67.4),
        ("4B", 78.5, {"host_gib": 40}, False, 67.4),
        ("8B", 23.5, {"lora_rank": 16, "four_bit": True}, False, 6.7),
        ("8B", 23.5, {"lora_rank": 16}, False, 16.0),  # its passes are small, but the host would not help
        ("8B", 78.5, {"sharded": True, "ranks": 4}, True, 30.5),
        ("32B", 78.5, {"sharded": True, "ranks": 32, "on_servers": True}, False, 15.3),
        ("32B", 78.5, {"sharded": True, "ranks": 32, "on_servers": True, "has_kl": True}, False, 17.2),
        ("1.7B", 78.5, {"sharded": True, "ranks": 4, "on_servers": True}, False, 6.4),
        ("1.7B", 78.5, {"sharded": True, "ranks": 4, "on_servers": True, "keep_whole": True}, False, 9.6),
        ("32B", 78.5, {"sharded": True, "ranks": 32, "on_servers": True, "keep_whole": True}, False, 15.3),
        ("32B", 78.5, {"sharded": True, "ranks": 8, "on_servers": True, "lora_rank": 16}, False, 7.9),
    ],
)
def test_the_state_goes_to_the_host_only_where_that_pays(on_a_gpu, name, gib, fields, on_host, held_gib):
    plan = plan_memory(on_a_gpu(name, gib, **fields))
    assert plan.state_on_host == on_host == ("in host memory" in plan.describe())
    assert sum(plan.held.values()) / GIB == pytest.approx(held_gib, abs=0.05)
    assert held_gib * GIB < plan.peak < gib * GIB


@pytest.mark.parametrize(
    ("name", "gib", "fields", "expected"),
    [
        ("1.7B", 23.5, {"optimizer_state": "device"}, 'train.optimizer_state = "auto"'),
        ("8B", 23.5, {}, "model.lora_rank = 16"),
        ("8B", 15.5, {}, 'model.lora_rank = 16 and model.quantization = "4bit"'),
        ("4B", 31.5, {"has_kl": True}, "train.kl_coef = 0"),
        ("8B", 78.5, {"has_critic": True, "host_gib": 1024}, "cluster.devices = 4"),
        ("8B", 78.5, {"has_critic": True}, "a train.algorithm with no critic"),
        ("32B", 23.5, {"trains": False}, 'model.quantization = "4bit", with `etude infer`'),
        ("32B", 7.5, {}, None),
        ("32B", 78.5, {"sharded": True, "ranks": 16}, "sampling servers in [sampler]"),
        ("32B", 78.5, {"host_gib": 1024}, "cluster.devices = 8 and sampling servers in [sampler]"),
        ("8B", 15.5, {"on_servers": True}, "model.lora_rank = 16 and cluster.devices = 4"),
    ],
)
def test_a_model_that_cannot_fit_is_told_the_least_changes_that_would(on_a_gpu, name, gib, fields, expected):
    with pytest.raises(RunError, match=f"but {gib} GiB is free on cuda:0") as refusal:
        plan_memory(on_a_gpu(name, gib, **fields))
    options = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert expected in options if expected else not options
    assert not any("4bit" in option and ("servers" in option or "on_servers" in fields) for option in options)
    assert not any(a != b and {*a.split(" and ")} < {*b.split(" and ")} for a in options for b in options)


def test_the_ranks_of_a_machine_need_host_memory_for_all_their_shards(on_a_gpu):
    setup = on_a_gpu("8B", 78.5, host_gib=64, optimizer_state="device", sharded=True)
    plan_memory(dataclasses.replace(setup, ranks=64, ranks_on_machine=8))
    with pytest.raises(RunError, match=r"needs 91\.5 GiB of host memory"):
        plan_memory(dataclasses.replace(setup, ranks=4, ranks_on_machine=4))


def test_the_refusal_comes_before_any_weight_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda _: 16 * GIB)
    request = LoadRequest(write_config(tmp_path, "1.7B"), "cpu", None, trainable=True)
    with pytest.raises(RunError, match=r"(?s)needs 25\.6 GiB.*would fit:\n  model\.lora_rank = 16$"):
        loading.load_parts(request, lambda: None)


def held_tensors(parts, with_state):
    learner = parts.learner
    for network in filter(None, [parts.whole, learner.reference, learner.critic, learner.teacher.network]):
        yield from network.policy.model.parameters()
        for weight in quantized_weights(network.policy.model):
            yield from (weight.codes, weight.scales)
    for network in filter(None, [learner.actor, learner.critic]):
        yield from network.optimizer._gradients
        if with_state:
            yield from network.policy.masters.values()
            yield from (tensor for tensor in network.optimizer.state.values() if tensor.ndim)


@pytest.mark.parametrize(
    ("device", "state"),
    [("cpu", "host"), *(pytest.param("cuda", state, marks=pytest.mark.gpu) for state in ("device", "host"))],
)
@pytest.mark.parametrize(
    "fields", [{}, {"lora": (4, 8)}, {"lora": (4, 8), "quantization": "4bit"}], ids=["all", "lora", "4bit"]
)
def test_the_plan_counts_the_bytes_that_loading_takes(device, state, fields, model_dir, tmp_path):
    if "quantization" in fields:
        pytest.importorskip("bitsandbytes")
    train = TrainSettings(algorithm="ppo", kl_coef=0.1, optimizer_state=state)
    teacher = str(save_tiny_model(tmp_path, tie_word_embeddings=True))
    request = LoadRequest(str(model_dir), device, None, True, train=train, teacher_path=teacher, **fields)
    parts = loading.load_parts(request, lambda: None)
    assert parts.plan.state_on_host == (device == "cuda" and state == "host") and not parts.info.warnings

    def size(with_state):
        tensors = {tensor.data_ptr(): tensor for tensor in held_tensors(parts, with_state)}
        return sum(tensor.nbytes for tensor in tensors.values())

    on_device = size(not parts.plan.state_on_host)
    assert sum(parts.plan.held.values()) == pytest.approx(on_device, rel=2e-3)
    assert parts.plan.host_state == pytest.approx(size(True) - on_device, rel=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_sizes_follow_from_its_config(family, tmp_path):
    model = tiny_family(family, **{"num_key_value_heads": 4} if family == "gpt2" else {})  # as it has
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    sizes = ModelSizes.of(empty_model(str(tmp_path)))
    assert sizes.weights == model.num_parameters()
    assert (sizes.text_weights < sizes.weights) == hasattr(model.config, "vision_config")
    decoder = Decoder(model, dataclasses.replace(trace(model), replays_routing=False))
    assert 4 * sizes.keys_values == bytes_per_token(decoder)
    add_adapter(model, "base", 3, 6)
    assert 3 * sizes.adapter == model.num_parameters(only_trainable=True)


@pytest.mark.parametrize("family", ["smollm3", "qwen3_moe"])
def test_the_estimate_of_activations_is_near_what_the_kernels_keep(family):
    policy, decoder, reference = INTERPRETED.load(family)
    measured = _activation_bytes(policy.model, decoder) / 2  # it counts two more layers, and these have two
    assert 4 * ModelSizes.of(reference).activations == pytest.approx(measured, rel=0.25)
