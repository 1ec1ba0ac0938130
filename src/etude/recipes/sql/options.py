"""The agent's settings: the config's `[agent.options]`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from etude import ConfigError


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    max_turns: int = Field(3, ge=1)
    """Most queries in an episode: the first and its rewrites."""
    check: Literal["model", "execution"] = "model"
    """`execution` accepts any query that runs, without asking the model."""
    query_max_tokens: int = Field(256, ge=1)
    """Most tokens in a `write` or `rewrite` reply."""
    check_max_tokens: int = Field(64, ge=1)
    """Most tokens in a `check` reply."""


def parse_options(table: Mapping[str, Any]) -> Options:
    try:
        return Options.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        key = f"agent.options.{problem['loc'][0]}"
        if problem["type"] == "extra_forbidden":
            known = ", ".join(Options.model_fields)
            raise ConfigError(f"{key} is not an option of the SQL agent. Use one of: {known}.") from None
        raise ConfigError(f"{key} is {problem['input']!r}. {problem['msg']}.") from None
