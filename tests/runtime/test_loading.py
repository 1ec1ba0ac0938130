import gc
import os

import pytest
import torch
from support.models import save_tiny_model
from support.policies import run_requests

from etude import ConfigError, RunError
from etude.model.device import choose_device
from etude.model.files import load_model
from etude.runtime.model_process import loading, server
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.embedded.paged import PagedSampler
from etude.sampler.protocol import SampleRequest


def load(folder, device="cpu", max_context=None):
    return loading.load_parts(LoadRequest(str(folder), device, max_context, trainable=True), lambda: None)


def test_only_the_end_tokens_of_a_generation_config_apply(tmp_path):
    folder = save_tiny_model(tmp_path)
    settings = '{"do_sample": true, "top_k": 2, "top_p": 0.1, "temperature": 0.1, "eos_token_id": [7, 9]}'
    (folder / "generation_config.json").write_text(settings)
    replies = run_requests(
        load(folder).sampler, [SampleRequest([1], 60, 1.0, 99 * seed) for seed in range(40)]
    )
    assert {reply.ids[-1] for reply in replies if reply.finish_reason == "stop"} == {7, 9}
    assert len({reply.ids[0] for reply in replies}) > 20


def test_a_model_that_does_not_load_or_fit_is_explained(model_dir, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="Cannot load the model"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="lower it to the model's 2048"):
        load(model_dir, max_context=4096)
    monkeypatch.setattr(loading, "free_memory", lambda _: 1000)
    with pytest.raises(RunError, match="Training this model needs"):
        load(model_dir)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("host_memory", [0, 2**40])
def test_a_save_holds_the_weights_of_its_moment_with_or_without_room_for_a_copy(
    device, host_memory, model_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr(server, "available_memory", lambda: host_memory)
    engine = server.ModelServer(channel=None)
    engine._parts = load(model_dir, device)
    masters = engine._parts.whole.policy.masters
    expected = {name: master.detach().cpu().clone() for name, master in masters.items()}
    written = engine.save(tmp_path)
    assert written.done() or host_memory
    for master in masters.values():
        master.data.zero_()
    written.result()
    saved = load_model(str(tmp_path)).state_dict()
    assert all(torch.equal(saved[name], value) for name, value in expected.items())


@pytest.mark.parametrize(("driver", "index"), [("12.2", "cu126"), ("13.0", "cu130")])
def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_was_asked_for(
    driver, index, tmp_path, monkeypatch
):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\necho '| Driver Version: 535.1   CUDA Version: {driver} |'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=f"pip install .*torch.*{index}"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


def test_with_servers_no_sampler_outlives_the_trial(model_dir):
    def samplers():
        return {id(found) for found in gc.get_objects() if type(found) is PagedSampler}

    earlier = samplers()
    request = LoadRequest(str(model_dir), "cpu", None, trainable=True, on_servers=True)
    parts = loading.load_parts(request, lambda: None)
    assert samplers() <= earlier and "cache" not in parts.info.memory_plan
