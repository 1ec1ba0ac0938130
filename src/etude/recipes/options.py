"""Checks the config's `[agent.options]` against a recipe's own settings."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from etude import ConfigError


class RecipeOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


T = TypeVar("T", bound=BaseModel)


def parse_options(kind: type[T], table: Mapping[str, Any], agent: str) -> T:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        key = f"agent.options.{problem['loc'][0]}"
        if problem["type"] == "extra_forbidden":
            known = ", ".join(kind.model_fields)
            raise ConfigError(f"{key} is not an option of the {agent}. Use one of: {known}.") from None
        raise ConfigError(f"{key} is {problem['input']!r}. {problem['msg']}.") from None
