"""`[model]` and `[sampling]`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from etude.config.base import ConfigPath, Section, resolve
from etude.errors import ConfigError


def _resolve_model(name: str, info: ValidationInfo) -> str:
    folder = resolve(Path(name), info)
    return str(folder) if folder.exists() or name.startswith((".", "/", "~")) else name


ModelName = Annotated[str, Field(min_length=1), AfterValidator(_resolve_model)]


class ModelSettings(Section):
    path: ModelName
    """A Hugging Face model name, or a folder."""
    revision: str = Field("main", min_length=1)
    """The branch, tag or commit of a Hugging Face model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, if it has any."""
    chat_template: ConfigPath | None = None
    """A jinja file to use in place of the model's chat template. Checkpoints and exports get it."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    image_kwargs: dict[str, Any] = {}
    """Arguments for the model's image processor, such as `do_image_splitting`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes an NVIDIA GPU if there is one."""
    max_context: int | None = Field(None, ge=2)
    """Most tokens in one call, prompt and reply. Default: the model's limit."""
    lora_rank: int | None = Field(None, ge=1)
    """Train a LoRA adapter of this rank, and not the weights."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapter is scaled by this over its rank. Default: twice the rank."""
    lora_targets: list[Annotated[str, Field(min_length=1)]] | None = Field(None, min_length=1)
    """Layers to adapt, such as `q_proj` or `experts`. Default: the text model's linear layers and experts."""
    quantization: Literal["4bit"] | None = None
    """`4bit` holds the frozen weights under LoRA [in 4 bits](models.md#4-bit-weights)."""

    @property
    def lora(self) -> tuple[int, float] | None:
        """Rank and alpha."""
        return (self.lora_rank, self.lora_alpha or 2 * self.lora_rank) if self.lora_rank else None

    def read_chat_template(self) -> str | None:
        if self.chat_template is None:
            return None
        try:
            text = self.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot read model.chat_template: {error}. Name a jinja file, saved as UTF-8."
            ) from None
        if not text.strip():
            raise ConfigError(f"model.chat_template, {self.chat_template}, is empty. Name a jinja file.")
        return text

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{name} would be ignored; remove it, or set lora_rank")
        return self


class InferenceConfig(Section):
    """All that `etude infer` reads."""

    model: ModelSettings


def _check_speculate(value: object) -> object:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError(f'found {repr(value)[:60]}. Write "auto", or true or false without quotes')
    return value


class SamplingSettings(Section):
    temperature: float = Field(1.0, gt=0)
    """Temperature of training episodes."""
    max_tokens: int = Field(512, ge=1)
    """Most tokens in one reply. An agent may ask for fewer."""
    speculate: Annotated[Literal[True, False, "auto"], BeforeValidator(_check_speculate)] = "auto"
    """Check several guessed tokens in each pass; `"auto"` does so where it pays. No sample changes."""
