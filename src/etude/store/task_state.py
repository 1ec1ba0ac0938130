"""What a checkpoint holds of the choice of tasks. A task is named by its index in the training data."""

import base64
import operator
import zlib
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class TaskSamplerState:
    stream_position: int  # replays and skips move it away from the number of the next group
    unfinished: tuple[tuple[int, ...], ...] = ()  # each has a group, its task, and which replay it is or 0
    replays: tuple[tuple[int, ...], ...] = ()  # each has a task, the step when it is due, and which replay
    no_signal: bytes = b""  # a bit for each task, set if its last group had no signal

    def fits(self, tasks: int) -> bool:
        named = [task for _, task, _ in self.unfinished] + [task for task, _, _ in self.replays]
        return all(0 <= task < tasks for task in named) and len(self.no_signal) in (0, tasks // 8 + 1)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"no_signal": base64.b64encode(zlib.compress(self.no_signal)).decode()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Raises `ValueError` or `TypeError` if they are damaged."""
        try:
            return cls(
                operator.index(fields["stream_position"]),
                _triples(fields["unfinished"]),
                _triples(fields["replays"]),
                zlib.decompress(base64.b64decode(fields["no_signal"])),
            )
        except (KeyError, zlib.error) as error:
            raise ValueError(f"task_sampler is damaged: {error}") from error


def _triples(rows: list[list[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(operator.index, (first, second, third))) for first, second, third in rows)
