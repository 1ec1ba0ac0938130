"""`[data]` and `[agent]`."""

import re
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from etude.config.base import DataFiles, Reference, Section


class DataSettings(Section):
    train: DataFiles | None = None
    """Training tasks: a file, a pattern such as `shards/*.parquet`, or a list. `etude train` needs them."""
    val: DataFiles | None = None
    """Validation tasks, named in the same way."""
    hidden: list[str] = []
    """Task fields that the scorer sees and the agent does not."""
    images: list[str] = []
    """Task fields that name image files, relative to the task file. Agents get each as a `data:` URL."""


class AgentSettings(Section):
    must_be_named: ClassVar[bool] = True

    function: Reference | None = None
    """The agent, as `file.py:function` or `package.module:function`."""
    command: list[str] | None = Field(None, min_length=1)
    """Instead of `function`: a program and its arguments, run once for each episode."""
    agent_class: str | None = None
    """Instead of `function`: the class of an Agent Lightning 1.0 agent."""
    env_map: dict[str, str] = {}
    """Environment variables for `command` or `agent_class`: `input.field` of the task, or plain text."""
    agent_match: str | None = None
    """A regular expression. Only calls in whose role it is found are trained."""
    scorer: Reference | None = None
    """The scorer, named as `function` is. Without one, the agent gives its own reward."""
    options: dict[str, Any] = {}
    """A free table, given to the agent as `llm.options` and to the scorer as `options`."""
    timeout_s: float = Field(300, gt=0)
    """Time for the agent, less its waits for the model, and the same again for the scorer."""
    failure_reward: float = 0.0
    """Reward of a failed episode, unless its group has a lower score."""
    retries: int = Field(1, ge=0)
    """Further tries for an unscored episode."""
    max_calls: int = Field(256, ge=1)
    """Most model calls in one episode."""
    concurrency: int = Field(512, ge=1)
    """Most episodes running at once."""
    workers: int | None = Field(None, ge=1)
    """Agent processes, and scorer processes. Default: by the number of cores."""

    @field_validator("agent_class")
    @classmethod
    def _check_class(cls, name: str | None) -> str | None:
        if name is None:
            return None
        module, _, class_name = name.rpartition(":" if ":" in name else ".")
        if not module or not class_name.isidentifier() or class_name == "py":
            raise ValueError('write it as "file.py:Class", "package.module:Class" or "package.module.Class"')
        return f"{module}:{class_name}"

    @field_validator("agent_match")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f'it is not a regular expression ({error}). Write it as "write|check"') from None
        return pattern

    @property
    def kinds(self) -> list[str]:
        """The settings that name an agent."""
        return [name for name in ("function", "command", "agent_class") if getattr(self, name)]

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        given = self.kinds
        if not given and self.must_be_named:
            raise ValueError(
                'name the agent, with function = "agent.py:solve" or command = ["node", "agent.js"]'
            )
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both name an agent; remove one")
        if self.env_map and self.function:
            raise ValueError(
                "env_map is for command and agent_class; remove it, and read the function's task"
            )
        if unfit := [name for name in self.env_map if not re.fullmatch(r"[^=\0]+", name)]:
            raise ValueError(
                f"env_map has {unfit[0]!r}, which cannot name an environment variable; rename it"
            )
        return self
