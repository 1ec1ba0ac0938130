"""Models on disk as the hub ships them, and what a copy of one must have in common with it."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from etude.model.files import load_model
from etude.model.lazy_model import open_model
from support.families import FAMILIES, save_tiny_family

IDS = torch.arange(3, 23)[None]
MTP = "mtp.layers.0.mlp.experts.0.up_proj.weight"
TOWERS = ("visual.", "vision_tower.", "multi_modal_projector.", "embed_vision.")


def read_tensors(folder):
    return {
        name: t.clone() for file in folder.glob("model*.safetensors") for name, t in load_file(file).items()
    }


def write_tensors(folder, tensors):
    """In two files, with an index."""
    for file in folder.glob("model*.safetensors"):
        file.unlink()
    files = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: t.contiguous().clone() for name, t in tensors.items() if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def read_config(folder, without=None):
    def keep(pairs):
        return {key: value for key, value in pairs if key != without}

    return json.loads((folder / "config.json").read_text(), object_pairs_hook=keep)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


def save_as_on_the_hub(folder, family):
    """With a tensor that transformers does not load, and a processor if the family has towers."""
    save_tiny_family(folder, family)
    write_tensors(folder, read_tensors(folder) | {MTP: torch.randn(4, 4).bfloat16()})
    if FAMILIES[family][2]:
        (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
        (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return folder


def load_in_its_class(folder):
    (name,) = read_config(folder)["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def assert_same_layout(folder, base):
    """Returns the names of the tensors that differ, none of which is a tower's."""
    assert read_config(folder, "dtype") == read_config(base, "dtype")
    ours, theirs = read_tensors(folder), read_tensors(base)
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    for file in base.glob("*processor_config.json"):
        assert (folder / file.name).read_bytes() == file.read_bytes()
    changed = [name for name in ours if not torch.equal(ours[name], theirs[name])]
    assert not [name for name in changed if name == MTP or any(tower in name for tower in TOWERS)]
    return changed


def assert_reads_as_it_loads(folder, **options):
    lazy, expected = open_model(str(folder), **options), load_model(str(folder), torch.float32, **options)
    assert type(lazy.model) is type(expected)
    assert all(p.untyped_storage().nbytes() == 4 for p in lazy.model.parameters())
    assert dict(lazy.model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    for name, tensor in lazy.read(lazy.unread()):
        lazy.model.get_parameter(name).data = tensor.float()
    with torch.no_grad():
        torch.testing.assert_close(lazy.model(IDS).logits, expected(IDS).logits)
    assert lazy.model.hub_layout.renamed == expected.hub_layout.renamed
    assert lazy.model.hub_layout.untrained.keys() == expected.hub_layout.untrained.keys()
    return lazy
