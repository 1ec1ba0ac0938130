"""The agent's settings: the config's `[agent.options]`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from etude.recipes import options


class SqlOptions(options.RecipeOptions):
    max_turns: int = Field(3, ge=1)
    """Most queries in an episode: the first and its rewrites."""
    check: Literal["model", "execution"] = "model"
    """`execution` accepts any query that runs, without asking the model."""
    prompts: Literal["plain", "linked"] = "plain"
    """`linked` marks what the question's words may mean, and advises on errors: for small models."""
    max_columns: int = Field(400, ge=1)
    """Of a schema with more columns, only the tables that the question seems to need are shown."""
    query_max_tokens: int = Field(256, ge=1)
    """Most tokens in a `write` or `rewrite` reply."""
    check_max_tokens: int = Field(64, ge=1)
    """Most tokens in a `check` reply."""


Options = SqlOptions  # the name that the agent.py of release 0.2.0 imports


def parse_options(table: Mapping[str, Any]) -> SqlOptions:
    return options.parse_options(SqlOptions, table, "SQL agent")
