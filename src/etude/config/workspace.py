"""`[workspace]`: a fresh folder for each attempt, and the sandbox for what runs in it."""

import warnings
from typing import Self

from pydantic import Field, model_validator

from etude.config.base import ConfigPath, Section

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "copy"')  # it hides a method that pydantic has deprecated

    class WorkspaceSettings(Section):
        copy: str | None = Field(None, min_length=1)  # type: ignore[assignment]
        """A folder whose contents each [workspace](workspaces.md) starts with. `{name}` is a task's field."""
        setup: list[str] | None = Field(None, min_length=1)
        """A program and its arguments, run in the workspace before the agent. It gets the task as input."""
        sandbox: bool = False
        """Run the workspace's commands, and a command agent, under bubblewrap."""
        network: bool = False
        """Give the sandbox this machine's network."""
        visible: list[ConfigPath] = []
        """More files and folders that the sandbox may read, such as a toolchain."""
        memory_gib: float = Field(4.0, ge=0.1)
        """Most memory for one command in the sandbox, with all that it starts."""

        @model_validator(mode="after")
        def _check(self) -> Self:
            for name in ("visible", "memory_gib"):
                if not self.sandbox and getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"{name} would be ignored; remove it, or set sandbox = true")
            if any(path == path.parent for path in self.visible):
                raise ValueError(
                    "visible has /, which would undo the sandbox; list the folders that are needed"
                )
            return self
