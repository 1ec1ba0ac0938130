"""Loads a model from a hub name or a folder: a plain model, an adapter, or a checkpoint of several ranks."""

import contextlib
import copy
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from etude.errors import ConfigError, EtudeError, explain_untrusted_code, first_line
from etude.model import four_bit, lora, quantized
from etude.model.hub_layout import PROCESSOR_FILES, HubLayout, Shapes, read_beside_shards
from etude.model.policy import Model, tower_prefixes
from etude.model.tensor_files import find_weights, read_into, read_shards, stored_names
from etude.store.layout import ADAPTER_CONFIG_FILE, PROGRESS_FILE, SHARDED_WEIGHTS, WEIGHTS_FILE


@dataclass(frozen=True)
class ModelSource:
    path: str
    revision: str
    trust_remote_code: bool
    text_only: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def find(self, name: str) -> Path | None:
        """Downloads it if need be."""
        found = cached_file(
            self.path,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # a cached model loads without the network
        )
        return Path(found) if found else None


def load_model(
    path: str,
    dtype: torch.dtype | str = "auto",
    merge: bool = True,
    *,
    revision: str = "main",
    trust_remote_code: bool = False,
    text_only: bool = False,
) -> Model:
    """An adapter is merged into its base. Without `merge`, a checkpoint's stays apart, as it was trained.
    One that was trained on 4-bit weights is merged into their values. If it stays apart, the caller must
    quantize the model: see `runs_in_four_bits`.

    A model with towers loads in its own class. `text_only` takes its `...ForCausalLM` class, if it has one.
    """
    return _load(ModelSource(path, revision, trust_remote_code, text_only), dtype, merge)


def empty_model(
    path: str, *, revision: str = "main", trust_remote_code: bool = False, text_only: bool = False
) -> Model:
    """What `load_model` would give, on the meta device and with no adapter. It reads only configs."""
    source = ModelSource(path, revision, trust_remote_code, text_only)
    while (Path(source.path) / ADAPTER_CONFIG_FILE).is_file():
        with explaining_errors(source):
            source = base_of(source)
    with explaining_errors(source):
        config, _ = read_config(source)
        return on_meta(source, auto_class(config, source.text_only), config)


def runs_in_four_bits(path: str) -> bool:
    """Whether it is a checkpoint whose adapter, unless it is merged, belongs on 4-bit weights."""
    return four_bit.is_marked(Path(path)) and (Path(path) / PROGRESS_FILE).is_file()


def is_text_only(folder: Path) -> bool:
    """Whether its tensors are named as in a `...ForCausalLM` class, which Etude 0.2 took for every model."""
    if not (weights := find_weights(folder)).exists():
        return False
    return not any({"language_model", "text_model"} & {*name.split(".")} for name in stored_names(weights))


def _load(source: ModelSource, dtype: torch.dtype | str, merge: bool = True) -> Model:
    with explaining_errors(source):
        if (Path(source.path) / ADAPTER_CONFIG_FILE).is_file():
            return _load_adapted(source, dtype, merge)
        return _load_whole(source, dtype)


@contextlib.contextmanager
def explaining_errors(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except EtudeError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise explain_untrusted_code(error, source.path) or ConfigError(
            f"Cannot load the model {source.path}: {cause}\n"
            "Set model.path to a causal language model: a Hugging Face name, or a folder with its weights."
        ) from error


def read_config(source: ModelSource) -> tuple[Any, dict[str, Any] | None]:
    """And, apart from it, how the files are quantized."""
    path = source.path
    if source.find(ADAPTER_CONFIG_FILE):  # transformers would apply it, without merging it
        raise ConfigError(
            f"{path} is an adapter on the hub. Download it with `hf download {path} --local-dir FOLDER`, "
            "and set model.path to that folder."
        )
    config = transformers.AutoConfig.from_pretrained(path, **source.options)
    return config, quantized.take_quantization(config, path)


def _load_whole(source: ModelSource, dtype: torch.dtype | str) -> Model:
    path = source.path
    config, quantization = read_config(source)
    auto = auto_class(config, source.text_only)
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if (shards := Path(path) / SHARDED_WEIGHTS).is_dir():
        shapes, stored = read_beside_shards(shards)
        model, report = _from_tensors(source, auto, config, stored | read_shards(shards), options)
    else:
        stored = map_weights(source)
        if quantization:
            wanted = dtype if isinstance(dtype, torch.dtype) else torch.bfloat16
            stored = quantized.dequantize(stored, quantization, wanted)
        require_plain(stored, path)
        shapes = {name: list(tensor.shape) for name, tensor in stored.items()}
        if quantization:
            model, report = _from_tensors(source, auto, config, dict(stored), options | {"dtype": wanted})
        else:
            model, report = auto.from_pretrained(path, config=config, **options, **source.options)
    keep_layout(source, model, config, shapes, stored, report["missing_keys"])
    return model


def keep_layout(
    source: ModelSource,
    model: Model,
    config: Any,
    shapes: Shapes,
    stored: Mapping[str, Tensor],
    absent: Collection[str],
) -> None:
    """Notes on the model how it lay on disk. Raises if the files lack a weight that text needs."""
    path = source.path
    # Some models are published without their towers, and text does not need them.
    optional = tower_prefixes(model)
    if missing := sorted(name for name in absent if not name.startswith(optional)):
        raise ConfigError(
            f"The model {path} has no weights for {missing[0]} ({len(missing)} missing in all). "
            "Download it again, or set model.path to a complete causal language model."
        )
    model.missing_tower_weights = sorted(absent)
    is_text_class = auto_class(config, source.text_only) is not auto_class(config, text_only=False)
    if is_text_class and type(model.config) is not type(config):
        HubLayout.attach(model, {}, {}, {})  # its files are those of another class
        return
    files = {name: file.read_bytes() for name in PROCESSOR_FILES if (file := source.find(name))}
    HubLayout.attach(model, shapes, stored, files)
    if (Path(path) / PROGRESS_FILE).is_file():  # a mapped file would fill the disk even after it is pruned
        untrained = model.hub_layout.untrained
        untrained |= {name: tensor.clone() for name, tensor in untrained.items()}


def auto_class(config: Any, text_only: bool) -> Any:
    text_only = text_only or any(name.endswith("ForCausalLM") for name in config.architectures or ())
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if has_towers and not config.is_encoder_decoder and not (text_only and has_text_class):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def map_weights(source: ModelSource) -> dict[str, Tensor]:
    """Under their names on disk. The files are mapped, not read."""
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        if whole := source.find(name):
            return load_state_dict(str(whole))
        if index := source.find(f"{name}.index.json"):
            tensors: dict[str, Tensor] = {}
            for part in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                if not (file := source.find(part)):
                    raise FileNotFoundError(f"{part} is missing, or cannot be downloaded")
                tensors |= load_state_dict(str(file))
            return tensors
    raise FileNotFoundError(f"{WEIGHTS_FILE} is missing, or cannot be downloaded")


def require_plain(stored: dict[str, Tensor], path: str) -> None:
    """Cast without its scales, such a weight would make a broken model that still runs."""
    for name, tensor in stored.items():
        is_weight = tensor.ndim > 1 and name.endswith(("weight", "_proj", "_blocks"))
        if is_weight and (tensor.element_size() == 1 or not tensor.is_floating_point()):
            raise quantized.refusal(path, f"to {str(tensor.dtype).removeprefix('torch.')} in {name}")


def on_meta(source: ModelSource, auto: Any, config: Any, **options: Any) -> Model:
    # Once a model's own code is registered, transformers would pass this on to its class.
    fetches_code = config._auto_class and type(config) not in auto._model_mapping
    code = {"code_revision": source.revision} if fetches_code else {}
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=source.trust_remote_code, **code, **options)


def _from_tensors(
    source: ModelSource, auto: Any, config: Any, tensors: dict[str, Tensor], options: dict[str, Any]
) -> Any:
    empty = on_meta(source, auto, config)  # only for its class, since the auto classes take no tensors
    generation = read_generation_config(source, empty)
    return type(empty).from_pretrained(
        None, config=empty.config, state_dict=tensors, generation_config=generation, **options
    )


def read_generation_config(source: ModelSource, model: Model) -> Any:
    file = source.find("generation_config.json")
    return transformers.GenerationConfig.from_pretrained(file.parent) if file else model.generation_config


def base_of(adapter: ModelSource) -> ModelSource:
    folder = Path(adapter.path)
    settings = json.loads((folder / ADAPTER_CONFIG_FILE).read_text(encoding="utf-8"))
    path = settings["base_model_name_or_path"]
    if Path(path).is_absolute() and not Path(path).exists():
        raise ConfigError(
            f"The adapter in {folder} belongs to {path}, which is gone. "
            f"Correct base_model_name_or_path in its {ADAPTER_CONFIG_FILE}."
        )
    return replace(
        adapter, path=path, revision=settings.get("revision") or "main", text_only=is_text_only(folder)
    )


def _load_adapted(source: ModelSource, dtype: torch.dtype | str, merge: bool) -> Model:
    peft, folder, base = lora.import_peft(), Path(source.path), base_of(source)
    is_checkpoint = (folder / PROGRESS_FILE).is_file()
    merge = merge or not is_checkpoint
    plain = _load(base, torch.float32 if merge else dtype)
    if merge and four_bit.is_marked(folder):
        four_bit.simulate_quantization(plain)
    if not is_checkpoint:
        return _merged(peft.PeftModel.from_pretrained(plain, folder))
    adapted = add_saved_adapter(plain, folder, base.path)
    return _merged(adapted) if merge else adapted.get_base_model()


def add_saved_adapter(plain: Model, folder: Path, base: str) -> Any:
    """Puts a checkpoint's adapter on the model, and returns peft's wrapper."""
    config = lora.read_config(folder)
    config.base_model_name_or_path = None  # or peft warns where the base was itself an adapter
    targets = copy.copy(config.target_modules)
    adapted = lora.import_peft().get_peft_model(plain, config)
    model = adapted.get_base_model()
    config.base_model_name_or_path, config.target_modules = base, targets
    weights = {lora.stored_name(name): p.data for name, p in model.named_parameters() if "lora_" in name}
    read_into(weights, find_weights(folder))
    return adapted


def _merged(adapted: Any) -> Model:
    model = adapted.merge_and_unload().requires_grad_(True)
    vars(model).pop("peft_config", None)
    return model
