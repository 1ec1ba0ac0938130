"""What a checkpoint holds of the choice of tasks. A task is named by its index in the training data."""

import base64
import zlib
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class TaskSamplerState:
    stream_position: int  # replays and skips move it away from the number of the next group
    unfinished: tuple[tuple[int, ...], ...] = ()  # each has a group, its task, and which replay it is or 0
    replays: tuple[tuple[int, ...], ...] = ()  # each has a task, the step when it is due, and which replay
    no_signal: bytes = b""  # a bit for each task, set if its last group had no signal

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"no_signal": base64.b64encode(zlib.compress(self.no_signal)).decode()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Raises `ValueError` or `TypeError` if they are damaged."""
        try:
            return cls(
                fields["stream_position"],
                tuple((group, task, replay) for group, task, replay in fields["unfinished"]),
                tuple((task, due, replay) for task, due, replay in fields["replays"]),
                zlib.decompress(base64.b64decode(fields["no_signal"])),
            )
        except (KeyError, zlib.error) as error:
            raise ValueError(f"task_sampler is damaged: {error}") from error
