"""Reads the rows that `etude episodes` and `etude eval --episodes` write, as turns for any model."""

import json
from typing import Any

from etude.data.conversations import Turn
from etude.data.image_files import ImageFile
from etude.data.images import name_image, short_name
from etude.data.message_images import MessageImages
from etude.data.messages import read_parts, split_thinking
from etude.errors import DataError
from etude.records import Message, Task

_FIELDS = {"episode_id": str, "task": dict, "outcome": str, "reward": int | float | None, "calls": list}
_CALL_FIELDS = {
    "role": str,
    "messages": list,
    "reply": str,
    "finish_reason": str,
    **dict.fromkeys(("content", "reasoning", "instruction"), str | None),
    **dict.fromkeys(("tools", "tool_calls"), list | None),
}
_WRITE_AGAIN = "Write the file again with `etude episodes` or `etude eval --episodes`."


def is_episode(row: Task) -> bool:
    """With `messages` added to it, a row is that conversation."""
    return "episode_id" in row and "calls" in row and "messages" not in row


def require_episode(row: Task) -> None:
    if name := _find_wrong_field(row, _FIELDS):
        raise DataError(f"the episode's {name!r} is missing or of the wrong type. {_WRITE_AGAIN}")
    for number, call in enumerate(row["calls"], 1):
        name = _find_wrong_field(call if isinstance(call, dict) else {}, _CALL_FIELDS)
        if name or not all(
            _find_wrong_field(m, {"role": str, "content": str | list}) is None for m in call["messages"]
        ):
            raise DataError(
                f"call {number}'s {name or 'messages'!r} is missing or of the wrong type. {_WRITE_AGAIN}"
            )


def _find_wrong_field(record: Any, kinds: dict[str, Any]) -> str | None:
    fields = record if isinstance(record, dict) else {}
    return next((name for name, kind in kinds.items() if not isinstance(fields.get(name), kind)), None)


def task_key(task: Task) -> str:
    """The same for a task from any file format: Parquet leaves out nulls, and a table holds only text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items() if item not in (None, "")}
        if isinstance(value, ImageFile):
            return short_name(value.fingerprint())
        return [plain(item) for item in value] if isinstance(value, list) else name_image(str(value))

    return json.dumps(plain(task), sort_keys=True)


def read_call(call: dict[str, Any], images: MessageImages) -> Turn:
    """Takes what the agent sent and received, and nothing that is in the recording model's own format."""
    history, prefill = [_with_read_parts(message) for message in call["messages"]], ""
    images.place(history, {})
    if call.get("prefilled"):
        history, prefill = history[:-1], history[-1]["content"]
    reply = {"role": "assistant", "content": _content(call)}
    reply |= {"reasoning_content": call["reasoning"]} if call.get("reasoning") else {}
    reply |= {"tool_calls": call["tool_calls"]} if call.get("tool_calls") else {}
    # A model that does not reason writes `<think>` because the agent asks for it, and the agent reads it.
    thoughts, _ = split_thinking(call["reply"])
    tags_are_text = thoughts and call.get("completion_ids") and not call.get("reasoning")
    is_raw = tags_are_text or prefill or [message["role"] for message in history] == ["prompt"]
    return Turn(
        history if tags_are_text else [_with_reasoning_apart(message) for message in history],
        reply if is_raw else _with_reasoning_apart(reply),
        call.get("tools") or [],
        instruction=call.get("instruction") or "",
        prefill=prefill,
        is_cut=call["finish_reason"] == "length",
    )


def _with_read_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    try:
        return message | {"content": read_parts(message["content"], message["role"])[0]}
    except DataError as error:
        raise DataError(f"a message {error}.") from None


def _content(call: dict[str, Any]) -> str:
    if call.get("content") is not None:
        return str(call["content"])
    # A plain chat leaves `<think>` in the reply. Formats 1 and 2 also left Hermes' or Llama's calls there.
    reply: str = call["reply"]
    if call.get("reasoning") and call.get("completion_ids"):
        reply = reply.partition("</think>")[2].lstrip("\n")
    if call.get("tool_calls") and call.get("completion_ids"):
        reply = reply.partition("<tool_call>")[0].strip() if "<tool_call>" in reply else ""
    return reply


def _with_reasoning_apart(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    reasoning, content = split_thinking(message["content"])
    if content == message["content"]:
        return message
    return message | {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
