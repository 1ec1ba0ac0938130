"""A run's state, from what it last recorded and whether its process is still there."""

import socket
import statistics
from typing import Any

from etude.store.files import Row
from etude.store.status import WRITE_EVERY_S

_RECENT_S = 5 * WRITE_EVERY_S  # a status this new proves a live process, even one that we cannot see
_STALLED_S = 120.0
_VANISHED = (
    "Its process ended without recording a cause. It was killed, perhaps for lack of memory, or its machine "
    "restarted, or its disk was full. The same command resumes it."
)


def find_state(status: Row | None, holds_lock: bool, now: float, progress: Row) -> Row:
    """`progress` has the last `step`, the `steps` in the settings, and `step_s` for the latest steps."""
    found: dict[str, Any] = {"step": progress["step"], "steps": progress["steps"]}
    if status is None:
        return found | _without_status(holds_lock, progress)
    found["steps"] = status.get("steps") or progress["steps"]
    name, silent_s = status["state"], now - status["updated_at"]
    if name == "finished":
        return found | {"name": name, "steps": progress["step"]}
    if name == "stopped":
        return found | {"name": name, "cause": "It was asked to stop. The same command resumes it."}
    if name == "failed":
        return found | {"name": name, "cause": status.get("error")}
    if silent_s > _RECENT_S and not holds_lock and status.get("host") == socket.gethostname():
        return found | {"name": "failed", "cause": _VANISHED}
    doing = ": ".join(filter(None, [status.get("activity"), status.get("waiting_for")]))
    if silent_s > _STALLED_S:
        cause = f"Its process on {status.get('host')} has written nothing for {_minutes(silent_s)}."
        return found | {"name": "stalled", "cause": f"{cause} It may be suspended, or gone."}
    # Nothing moves during an update, which is as long as it is for a large model or on a CPU.
    idle_s = status.get("idle_s", 0)
    if idle_s > max(_STALLED_S, 2 * statistics.median(progress["step_s"] or [0])):
        return found | {
            "name": "stalled",
            "cause": f"Nothing has moved for {_minutes(idle_s)}. Still {doing}",
        }
    return found | {"name": name, "doing": doing, "seconds_left": status.get("seconds_left")}


def _without_status(holds_lock: bool, progress: Row) -> Row:
    if holds_lock:
        return {"name": "training" if progress["step"] else "starting"}
    if progress["steps"] is not None and progress["step"] >= progress["steps"]:
        return {"name": "finished"}
    return {"name": "stopped", "cause": "It is not running, and its folder does not say how it ended."}


def _minutes(seconds: float) -> str:
    return f"{seconds // 60:,.0f} minutes"
