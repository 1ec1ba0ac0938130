"""A model whose weights stay on disk, to be read a tensor or a layer at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.model import files, lora, quantized
from etude.model.files import ModelSource
from etude.model.hub_layout import layer_of, read_beside_shards
from etude.model.hub_reader import HubReader
from etude.model.policy import Model, tower_prefixes
from etude.model.tensor_files import read_shards, stored_names
from etude.store.layout import ADAPTER_CONFIG_FILE, PROGRESS_FILE, SHARDED_WEIGHTS

# Gives the tensors that are named, whole and on the host, with a layer's together.
Reader = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]

_UNREAD = "etude_unread"


@dataclass(frozen=True)
class LazyModel:
    model: Model  # in float32. Its parameters take no memory, and its buffers are real
    read: Reader  # by the names that the model had when it was opened
    warnings: list[str] = field(default_factory=list)

    def unread(self) -> dict[str, str]:
        """The text model's stored parameters: each one's name for `read`, and its name under any adapter."""
        skipped = tower_prefixes(self.model)
        return {
            name.replace(".base_layer", ""): name
            for name, parameter in self.model.named_parameters()
            if hasattr(parameter, _UNREAD) and not name.startswith(skipped)
        }


def placeholder(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Not on the meta device, where peft would put an adapter too, and never initialise it."""
    return torch.zeros((), device=device, dtype=dtype).expand(shape)


def on_device(parameter: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy, or zeros for one that is still to be read."""
    if hasattr(parameter, _UNREAD):
        return torch.zeros(parameter.shape, device=device, dtype=dtype)
    return parameter.data.to(device, dtype, copy=True)


def replace_parameters(model: Model, replacement: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Tied parameters stay tied."""
    new = {parameter: replacement(name, parameter) for name, parameter in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new.get(parameter, parameter))


def open_model(
    path: str, *, revision: str = "main", trust_remote_code: bool = False, text_only: bool = False
) -> LazyModel:
    """What `load_model` would give, with any adapter merged."""
    return _open(ModelSource(path, revision, trust_remote_code, text_only))


def open_adapter(checkpoint: Path, trust_remote_code: bool) -> Model:
    """A checkpoint's adapter, on a base whose weights are not read."""
    base = files.base_of(ModelSource(str(checkpoint), "main", trust_remote_code, False))
    return files.add_saved_adapter(_open(base).model, checkpoint, base.path).get_base_model()


def _open(source: ModelSource) -> LazyModel:
    folder = Path(source.path)
    with files.explaining_errors(source):
        if not (folder / ADAPTER_CONFIG_FILE).is_file():
            return _open_plain(source)
        if not (folder / PROGRESS_FILE).is_file() or files.runs_in_four_bits(source.path):
            return _open_in_memory(source)
        base = _open(files.base_of(source))
        read = functools.partial(_merging, base.read, open_adapter(folder, source.trust_remote_code))
        return LazyModel(base.model, read, base.warnings)


@torch.no_grad()
def _open_plain(source: ModelSource) -> LazyModel:
    config, quantization = files.read_config(source)
    model = files.on_meta(
        source, files.auto_class(config, source.text_only), config, dtype=torch.float32
    ).eval()
    model.generation_config = files.read_generation_config(source, model)
    stored: Mapping[str, Tensor]
    read: Reader
    if (shards := Path(source.path) / SHARDED_WEIGHTS).is_dir():
        shapes, stored = read_beside_shards(shards)
        present, read = stored_names(shards), functools.partial(_read_by_layers, shards)
    else:
        stored = listed = files.map_weights(source)
        if quantization:
            stored = lazy = quantized.Dequantized(listed, quantization, torch.float32)
            listed = lazy.on_meta
        files.require_plain(listed, source.path)
        shapes = {name: list(tensor.shape) for name, tensor in listed.items()}
        reader = HubReader(copy.deepcopy(model), stored)
        present, read = reader.names, reader.read
    stored_as = _resolve_ties(model, present, read)
    _make_buffers(model)
    _empty_parameters(model)
    state = model.state_dict(keep_vars=True)
    found = {id(state[name]) for name in stored_as}
    files.keep_layout(
        source, model, config, shapes, stored, [n for n, t in state.items() if id(t) not in found]
    )

    def read_checked(names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        asked = {stored_as[name]: name for name in names}
        with files.explaining_errors(source):
            for name, tensor in read(asked):
                if tensor.shape != wanted[name]:
                    raise ValueError(f"{name} has the shape {[*tensor.shape]}, not {[*wanted[name]]}")
                yield asked[name], tensor

    wanted = {name: tensor.shape for name, tensor in state.items()}
    for name, tensor in read_checked([name for name, _ in model.named_buffers() if name in stored_as]):
        state[name].copy_(tensor)
    return LazyModel(model, read_checked)


def _resolve_ties(model: Model, present: Collection[str], read: Reader) -> dict[str, str]:
    """The name that each tensor is stored under. As in transformers, tied ones that differ are untied."""
    stored_as, first_names = dict[str, str](), dict[int, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        first = first_names.setdefault(id(tensor), name)
        if name not in present:
            continue
        if first not in stored_as:
            stored_as[first] = name
        elif not torch.equal(*(stored for _, stored in read([stored_as[first], name]))):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(tensor)))
            stored_as[name] = name
    return stored_as


def _make_buffers(model: Model) -> None:
    """Those that are not stored, such as rotary frequencies, are computed as `from_pretrained` does it."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # which costs nothing for parameters on the meta device


def _empty_parameters(model: Model) -> None:
    def empty(_: str, parameter: nn.Parameter) -> nn.Parameter:
        new = nn.Parameter(placeholder(parameter.shape, torch.device("cpu"), torch.float32))
        setattr(new, _UNREAD, True)
        return new

    replace_parameters(model, empty)


def _read_by_layers(shards: Path, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    for _, layer in itertools.groupby(names, layer_of):
        yield from read_shards(shards, list(layer)).items()


def _merging(read: Reader, adapted: Model, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    adapters: dict[str, Any] = {
        f"{name.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}": module
        for name, module in adapted.named_modules()
        if lora.is_adapted(module)
    }
    for name, tensor in read(names):
        with torch.no_grad():
            merged = tensor + adapters[name].get_delta_weight(lora.ADAPTER) if name in adapters else tensor
        yield name, merged


def _open_in_memory(source: ModelSource) -> LazyModel:
    """Another program's adapter may change a model in any way that peft knows, so peft merges it."""
    model = files.load_model(source.path, torch.float32, **source.options)
    weights = model.state_dict()
    _empty_parameters(model)
    warning = (
        f"Each rank merges the adapter {source.path} into a whole model in host memory. To avoid that, merge "
        "it first, and name the merged model."
    )
    return LazyModel(model, lambda names: ((name, weights[name]) for name in names), [warning])
