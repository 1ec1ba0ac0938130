"""`etude export --dtype`, and the export of a model that is too large to run."""

import pytest
import torch
from safetensors.torch import load_file
from support import hub
from support.commands import succeed
from support.projects import Project

import etude
from etude.model.files import load_model
from etude.model.rounding import round_weight
from etude.runtime import export


@pytest.mark.parametrize(("family", "settings"), [("deepseek_v3", []), ("qwen3_5", ["model.lora_rank=2"])])
def test_bfloat16_is_the_float32_export_rounded_and_by_layers_both_are_the_same(
    family, settings, tmp_path, monkeypatch
):
    project = Project(tmp_path, hub.save_as_on_the_hub(tmp_path / "base", family))
    etude.train(project.config, ["train.steps=1", *settings])
    succeed("export", project.run.path, tmp_path / "wide")
    assert (
        "but for rounding"
        in succeed("export", project.run.path, tmp_path / "out", "--dtype", "bfloat16").stdout
    )

    wide, narrow = hub.read_tensors(tmp_path / "wide"), hub.read_tensors(tmp_path / "out")
    assert narrow.keys() == wide.keys()
    masters, working = (load_model(str(tmp_path / name)).state_dict() for name in ("wide", "out"))
    for name, tensor in working.items():  # in the model's layout, where the experts are one tensor
        rounding = torch.Tensor.to if "visual" in name else round_weight
        assert torch.equal(tensor, rounding(masters[name], tensor.dtype)), name
    loaded = load_model(str(tmp_path / "wide"), torch.bfloat16).state_dict()  # a router may stay in float32
    kept = [{name for name, t in tensors.items() if t.dtype == torch.float32} for tensors in (narrow, loaded)]
    assert kept[0] == kept[1] and bool(kept[0]) == (family == "deepseek_v3")
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("out", "wide")]
    assert (
        len({(tmp_path / "out" / name).stat().st_mode for name in ("model.safetensors", "config.json")}) == 1
    )
    assert sizes[0] < 0.55 * sizes[1]
    assert hub.read_config(tmp_path / "out")["dtype"] == "bfloat16"
    if settings:
        succeed("export", project.run.path, tmp_path / "adapter", "--adapter", "--dtype", "bfloat16")
        adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
        assert {tensor.dtype for tensor in adapter.values()} == {torch.bfloat16}

    monkeypatch.setattr(export, "available_memory", lambda: 0)
    cases = {"wide": [], "out": ["--dtype", "bfloat16"], "adapter": ["--adapter", "--dtype", "bfloat16"]}
    for name, flags in list(cases.items())[: 3 if settings else 2]:
        said = succeed("export", project.run.path, parts := tmp_path / f"{name}-in-parts", *flags).stdout
        assert "logits were not checked" in " ".join(said.split())
        if name == "adapter":
            torch.testing.assert_close(load_file(parts / "adapter_model.safetensors"), adapter)
        else:
            torch.testing.assert_close(hub.read_tensors(parts), hub.read_tensors(tmp_path / name))
            assert hub.read_config(parts) == hub.read_config(tmp_path / name)
            hub.load_in_its_class(parts)
