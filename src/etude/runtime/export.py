"""Writes a checkpoint as a model or an adapter folder, and proves that it reads back the same."""

import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from etude.errors import ConfigError, RunError, explain_untrusted_code
from etude.processes.machine import available_memory
from etude.store import layout
from etude.store.checkpoints import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

_NOT_COPIED = (
    *(layout.WEIGHTS_FILE, layout.ADAPTER_FILE, layout.ADAPTER_CONFIG_FILE, layout.SHARDED_WEIGHTS),
    *(layout.OPTIMIZER_FILE, layout.SHARDED_OPTIMIZER, layout.PROGRESS_FILE),
)
_BYTES_TO_RUN = 10  # for each weight: float32, a copy in the layout on disk, and one that is rounded
_TOLERANCE = 1e-4  # relative to the largest logit: merging an adapter changes the order of sums


def export_checkpoint(
    checkpoint: Checkpoint,
    out_dir: Path,
    as_adapter: bool = False,
    trust_remote_code: bool = False,
    dtype: str = "float32",
) -> float | None:
    """Returns the most that rounding to `dtype` changed a logit of a test sentence, or None if the model is
    too large to run here. Then it is written a layer at a time, and only its tensors are compared.

    The run's own settings grant no trust, since someone else may have written its folder.
    """
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise ConfigError(f"{out_dir} exists and is not an empty folder. Choose another, or remove it.")
    if as_adapter and not (checkpoint.folder / layout.ADAPTER_CONFIG_FILE).is_file():
        raise ConfigError("This run trained the whole model, so it has no adapter. Leave out --adapter.")
    try:
        out_dir.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out_dir.parent) as scratch:
            draft = Path(scratch) / "model"
            write = _write_and_verify if _can_run(checkpoint.folder, trust_remote_code) else _write_by_layers
            rounding = write(checkpoint.folder, draft, as_adapter, trust_remote_code, dtype)
            (ordinary := Path(scratch) / "ordinary").touch()
            for weights in draft.glob("*.safetensors"):  # the library leaves them for their owner alone
                shutil.copymode(ordinary, weights)
            draft.replace(out_dir)
        return rounding
    except OSError as error:
        raise RunError(
            f"Cannot export to {out_dir}: {error}. Check the disk's space and permissions."
        ) from error


def describe_base(checkpoint: Checkpoint, as_adapter: bool) -> str:
    """What an adapter that was trained on 4-bit weights is merged into, or belongs on. Otherwise nothing."""
    if not (checkpoint.folder / layout.QUANTIZATION_FILE).is_file():
        return ""
    settings = json.loads((checkpoint.folder / layout.ADAPTER_CONFIG_FILE).read_text(encoding="utf-8"))
    weights = f"the 4-bit weights of {settings['base_model_name_or_path']}"
    if as_adapter:
        return f"The adapter belongs on {weights}: bitsandbytes' NF4, without double quantization."
    return f"The adapter is merged into {weights}, dequantized, and not into the original ones."


def _can_run(source: Path, trusted: bool) -> bool:
    from etude.model.files import empty_model, runs_in_four_bits

    if runs_in_four_bits(str(source)):  # its base is quantized as a whole
        return True
    weights: int = empty_model(str(source), trust_remote_code=trusted).num_parameters()
    return _BYTES_TO_RUN * weights < available_memory()


def _write_by_layers(source: Path, draft: Path, as_adapter: bool, trusted: bool, dtype: str) -> None:
    from etude.runtime.layer_export import write_by_layers

    shutil.copytree(source, draft, ignore=shutil.ignore_patterns(*_NOT_COPIED))
    write_by_layers(source, draft, as_adapter, trusted, dtype)
    _keep_template(source, draft)


def _keep_template(source: Path, draft: Path) -> None:
    if (template := source / "chat_template.json").is_file():  # an adapter's base model may have another
        shutil.copy(template, draft)


def _write_and_verify(source: Path, draft: Path, as_adapter: bool, trusted: bool, dtype: str) -> float:
    import torch
    import transformers

    from etude.model.files import load_model, runs_in_four_bits
    from etude.model.four_bit import quantize
    from etude.model.lora import adapter_config
    from etude.runtime.model_process.snapshot import Snapshot

    transformers.logging.disable_progress_bar()
    load = functools.partial(load_model, dtype=torch.float32, trust_remote_code=trusted)
    model = load(str(source), merge=False)
    if runs_in_four_bits(str(source)):  # so that the export is compared with the model that was trained
        quantize(model, model.device)
    shutil.copytree(source, draft, ignore=shutil.ignore_patterns(*_NOT_COPIED))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(draft, trust_remote_code=trusted)
    except ValueError as error:
        raise explain_untrusted_code(error, str(source)) or error from None
    ids = tokenizer("SELECT name FROM singers WHERE age > 30", return_tensors="pt").input_ids
    logits = torch.no_grad()(lambda model: model(input_ids=ids).logits)
    trained = logits(model)
    if adapter_config(model) and not as_adapter:
        del model
        model = load(str(source))
        _require_same(logits(model), trained)
    Snapshot.of_working_weights(model).round_to(getattr(torch, dtype)).export(draft)
    _keep_template(source, draft)
    rounded = logits(model)
    del model
    _require_same(logits(load(str(draft))), rounded)
    return float((rounded - trained).abs().max())


def _require_same(logits: "Tensor", expected: "Tensor") -> None:
    difference = float((logits - expected).abs().max())
    if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise RunError(
            f"The exported model's logits differ from the checkpoint's by {difference:.3g}. Report a bug."
        )
