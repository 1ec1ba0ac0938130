"""Writes a checkpoint as a model folder, and proves that plain transformers reads it back."""

import shutil
import tempfile
from pathlib import Path

from etude.errors import ConfigError, RunError
from etude.store.checkpoints import Checkpoint
from etude.store.layout import OPTIMIZER_FILE, PROGRESS_FILE, WEIGHTS_FILE


def export_checkpoint(checkpoint: Checkpoint, out_dir: Path) -> None:
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise ConfigError(f"{out_dir} exists and is not an empty folder. Choose another, or remove it.")
    try:
        out_dir.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out_dir.parent) as scratch:
            draft = Path(scratch) / "model"
            _write_and_verify(checkpoint.folder, draft)
            draft.replace(out_dir)
    except OSError as error:
        raise RunError(
            f"Cannot export to {out_dir}: {error}. Check the disk's space and permissions."
        ) from error


def _write_and_verify(source: Path, draft: Path) -> None:
    import torch
    import transformers
    from safetensors import SafetensorError

    from etude.model.policy import load_model

    transformers.logging.disable_progress_bar()
    # The generation config is copied, not saved again: transformers refuses to save some that it loads.
    shutil.copytree(source, draft, ignore=shutil.ignore_patterns(WEIGHTS_FILE, OPTIMIZER_FILE, PROGRESS_FILE))
    model = load_model(str(source), torch.float32)
    model.generation_config = transformers.GenerationConfig()
    try:
        model.save_pretrained(draft)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copy(source / "generation_config.json", draft)

    tokenizer = transformers.AutoTokenizer.from_pretrained(draft)
    ids = tokenizer("SELECT name FROM singers WHERE age > 30", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(input_ids=ids).logits
        del model
        difference = float((load_model(str(draft))(input_ids=ids).logits - expected).abs().max())
    if not difference <= 1e-4:
        raise RunError(
            f"The exported model's logits differ from the checkpoint's by {difference:.3g}. Report a bug."
        )
