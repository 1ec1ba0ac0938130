"""LoRA adapters, which are peft's. It is imported only for a model that has one."""

import contextlib
import copy
import functools
import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from etude.model.lora_targets import choose_targets
from etude.model.policy import Model

ADAPTER = "default"


@functools.cache
def bitsandbytes() -> Any:
    """None if it is not installed. If it is, peft imports it too, so this must come first.

    On some CPUs, importing it would download a kernel from the hub, or log that it cannot. Etude has no use
    for that kernel.
    """
    if not importlib.util.find_spec("bitsandbytes"):
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    downloader, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if downloader:
            sys.modules["kernels"] = downloader


def import_peft() -> Any:
    bitsandbytes()
    return importlib.import_module("peft")


def add_adapter(
    model: Model, base: str, rank: int, alpha: float, targets: Sequence[str] | None = None
) -> None:
    """By default on the text model's linear layers and experts. The other weights are frozen."""
    names = choose_targets(model, targets)
    inject(model, import_peft().LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, **names), base)


def inject(model: Model, config: Any, base: str) -> None:
    targets = copy.copy(config.target_modules)
    import_peft().inject_adapter_in_model(config, model, ADAPTER)
    config.target_modules = targets  # peft shortens a long list to names that it may then read otherwise
    config.base_model_name_or_path = base


def read_config(folder: Path) -> Any:
    return import_peft().LoraConfig.from_pretrained(str(folder))


def adapter_config(model: Model) -> Any:
    """None if it has no adapter."""
    return getattr(model, "peft_config", {}).get(ADAPTER)


def is_adapted(module: Any) -> bool:
    return hasattr(module, "lora_A")


def stored_name(parameter_name: str) -> str:
    """As in peft's files."""
    return "base_model.model." + parameter_name.replace(f".{ADAPTER}.", ".")


@contextlib.contextmanager
def adapter_off(model: Model) -> Iterator[None]:
    """By a scale of zero: peft's own switch freezes parameters, which FSDP2 does not expect."""
    layers = [module for module in model.modules() if is_adapted(module)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1.0)
