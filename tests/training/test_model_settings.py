"""`model.revision`, `model.trust_remote_code` and `model.lora_targets`, in whole runs."""

import json
import shutil

import pytest
from support import fork_server, hub
from support.models import save_tiny_model
from support.projects import Project, etude, forked_etude

import etude as api

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class MineConfig(LlamaConfig):
    model_type = "mine"

class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig
"""


@pytest.fixture(scope="module")
def offline_hub(tmp_path_factory):
    """A Hugging Face cache for the processes that these tests start. Its settings are read at import."""
    home = tmp_path_factory.mktemp("hf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(home))
        patch.delenv("HF_HUB_CACHE", raising=False)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv(fork_server.ADDRESS, raising=False)
        with fork_server.running():
            yield home / "hub"


def succeed(*arguments):
    done = forked_etude(*arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_a_revision_is_trained_evaluated_and_exported(offline_hub, tmp_path):
    """The cache has no `main`, so anything that ignored the revision would fail."""
    repository = offline_hub / "models--someone--tiny"
    base = save_tiny_model(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text("a" * 40)
    project = Project(tmp_path, "someone/tiny")
    settings = [
        "model.revision=v2",
        "model.lora_rank=2",
        'model.lora_targets=["v_proj"]',
        "data.val=val.jsonl",
    ]
    succeed("train", project.config, *settings, "train.steps=1")
    adapter = json.loads((project.run.checkpoints.last().folder / "adapter_config.json").read_text())
    assert (adapter["revision"], adapter["target_modules"]) == ("v2", ["v_proj"])
    succeed("eval", project.config, *settings, "run_dir=untrained")
    succeed("export", project.run.path, tmp_path / "out")
    changed = hub.assert_same_layout(tmp_path / "out", base)
    assert {name.split(".")[-2] for name in changed} == {"v_proj"}

    with pytest.raises(api.ConfigError, match=r"model\.revision was v2 and is now v3"):
        api.train(project.config, [*settings, "model.revision=v3"])
    with pytest.raises(api.ConfigError, match=r"model\.lora_targets was v_proj and is now q_proj"):
        api.train(project.config, [*settings, 'model.lora_targets=["q_proj"]'])
    with pytest.raises(api.ConfigError, match="lora_targets would be ignored"):
        api.train(project.config, ['model.lora_targets=["q_proj"]'])


def test_a_models_own_code_runs_only_if_trusted_and_is_exported_with_it(offline_hub, model_dir, tmp_path):
    base = shutil.copytree(model_dir, tmp_path / "base")
    ran = tmp_path / "ran"
    (base / "mine.py").write_text(f"open({str(ran)!r}, 'w').close()\n{CODE}")
    classes = {"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.MineForCausalLM"}
    hub.edit_config(base, model_type="mine", architectures=["MineForCausalLM"], auto_map=classes)
    project = Project(tmp_path, base)
    refused = etude("train", project.config, input="y\n")
    assert refused.returncode == 2
    assert "model.trust_remote_code = true" in " ".join(refused.stderr.split())
    assert not ran.exists()

    for step, ranks in [(1, 1), (2, 2)]:
        settings = ["model.trust_remote_code=true", f"train.steps={step}", f"cluster.devices={ranks}"]
        succeed("train", project.config, *settings)
    ran.unlink()
    refused = forked_etude("export", project.run.path, tmp_path / "out")
    assert (refused.returncode, ran.exists()) == (2, False)
    assert "--trust-remote-code" in refused.stderr
    succeed("export", project.run.path, tmp_path / "out", "--trust-remote-code")
    assert hub.assert_same_layout(tmp_path / "out", base)
    assert (tmp_path / "out" / "mine.py").read_text() == (base / "mine.py").read_text()
