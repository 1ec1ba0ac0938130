"""`[teacher]`: the model that scores the sampled tokens, for on-policy distillation."""

from typing import Self

from pydantic import Field, model_validator

from etude.config.base import Section
from etude.config.model import ModelName


class TeacherSettings(Section):
    path: ModelName | None = None
    """The [teacher](algorithms.md#distillation): a Hugging Face model name, or a folder."""
    url: str | None = Field(None, pattern=r"^https?://[^/\s]")
    """In place of `path`: a vLLM server. Its key, if it asks for one, is `$ETUDE_TEACHER_KEY`."""
    model: str | None = Field(None, min_length=1)
    """The teacher's name on that server. Default: the first that it lists."""
    coef: float = Field(1.0, ge=0)
    """Weight of the teacher's signal in each token's advantage. With 0, the KL is only measured."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.path is None) == (self.url is None):
            raise ValueError("give either path, for a local model, or url, for a vLLM server")
        if self.model and not self.url:
            raise ValueError("model names the teacher on a server; remove it, or give url in place of path")
        return self
