"""Turns a row, in any of the layouts that public data sets use, into messages in OpenAI's chat form."""

from dataclasses import dataclass, field
from typing import Any

from etude.data.files import nearest
from etude.data.message_images import MessageImages
from etude.data.messages import WEIGHT, parse_json_text, read_messages
from etude.errors import DataError
from etude.records import Message, Task

EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
# In each of these, the first field that a row has is the one that is read.
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "query", "question", "problem", "input")
_REPLIES = ("output", "completion", "response", "chosen", "solution", "answer")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")


@dataclass(frozen=True)
class Turn:
    """An assistant's message to learn, in its context."""

    history: list[Message]
    reply: Message
    tools: list[dict[str, Any]] = field(default_factory=list)
    weight: float = 1.0  # of each of its tokens in the loss
    # Only a recorded call has these.
    instruction: str = ""  # what the gateway adds to the system message
    prefill: str = ""  # the agent's own start of the reply
    is_cut: bool = False


def read_turns(row: Task, images: MessageImages | None = None) -> list[Turn]:
    """Every assistant's turn, including those with a weight of zero."""
    tools = _read_tools(row)
    messages = read_messages(_find_messages(row), has_tools=bool(tools))
    system = row[name] if (name := _first(row, _SYSTEMS)) else None
    if isinstance(system, str | list) and not any(message["role"] == "system" for message in messages[:1]):
        messages = read_messages([{"role": "system", "content": system}]) + messages
    if images:
        images.place(messages, row)
    weights = [message.pop(WEIGHT) for message in messages]
    turns = [
        Turn(messages[:index], message, tools, weights[index])
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant"
    ]
    if not turns:
        raise DataError("there is nothing to learn. Add a message with the role 'assistant' after the first.")
    if messages[0]["role"] == "assistant":
        raise DataError("the first message is the assistant's. Put its prompt before it.")
    return turns


def _first(row: Task, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if row.get(name) not in (None, "", [])), None)


def _find_messages(row: Task) -> list[Any]:
    if name := _first(row, _CONVERSATIONS):
        messages = parse_json_text(row[name])
        if not isinstance(messages, list):
            raise DataError(f"{name!r} is no list of messages. Write each row as {EXAMPLE}")
        messages = [message for item in messages for message in _split_exchange(item)]
        has_chosen = row.get("chosen") and isinstance(row["chosen"], str | list | dict)
        if has_chosen and messages and read_messages(messages)[-1]["role"] != "assistant":
            return _join(messages, row["chosen"])
        return messages
    prompt, reply = _first(row, _PROMPTS), _first(row, _REPLIES)
    if reply == "chosen" and not prompt and isinstance(row[reply], list):
        return list(row[reply])
    if not prompt or not reply:
        raise DataError(_explain_layout(row, prompt, reply))
    if not isinstance(row[reply], str | list | dict):
        raise DataError(f"{reply!r} must be text or messages. Put it in quotes.")
    if isinstance(row[prompt], list):
        return _join(row[prompt], row[reply])
    parts = [row[name] for name in dict.fromkeys((prompt, "input", "context")) if _first(row, (name,))]
    if not all(isinstance(part, str) for part in parts):
        raise DataError(
            f"{prompt!r}, and any 'input' or 'context' beside it, must be text. Put it in quotes."
        )
    return _read_history(row) + _join([{"role": "user", "content": "\n".join(parts)}], row[reply])


def _split_exchange(item: Any) -> list[Any]:
    """ms-swift's ShareGPT has a question and its answer in one object."""
    if isinstance(item, dict) and item.keys() == {"human", "assistant"}:
        return [{"role": role, "content": item[role]} for role in ("human", "assistant")]
    return [item]


def _join(prompt: list[Any], reply: Any) -> list[Any]:
    """An assistant's turn in the prompt is context. A reply may be the whole conversation."""
    replies = reply if isinstance(reply, list) else [reply]
    replies = [each if isinstance(each, dict) else {"role": "assistant", "content": each} for each in replies]
    if read_messages(replies[:1])[0]["role"] in ("system", "user"):
        return replies
    return [each | {WEIGHT: 0} if isinstance(each, dict) else each for each in prompt] + replies


def _read_history(row: Task) -> list[Any]:
    """Alpaca's earlier exchanges, which are learned too."""
    history = parse_json_text(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
        raise DataError('\'history\' is no list of pairs. Write it as [["question", "answer"]].')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)
    ]


def _read_tools(row: Task) -> list[dict[str, Any]]:
    """The first message may hold them too."""
    first = row["messages"][0] if isinstance(row.get("messages"), list) and row["messages"] else None
    holder = first if isinstance(first, dict) and not _first(row, _TOOLS) else row
    if not (name := _first(holder, _TOOLS)):
        return []
    tools = parse_json_text(holder[name]) or []
    tools = [parse_json_text(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        if first and name == "functions":  # beside `messages`, it may be a note of the data set's own
            return []
        raise DataError(f"{name!r} is no list of tools, nor its JSON text. Write it in OpenAI's form.")
    return [tool if "function" in tool else _wrap_tool(tool) for tool in tools]


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Anthropic and MCP have their own names for the parameters."""
    schema = _first(tool, ("input_schema", "inputSchema"))
    return {"type": "function", "function": {"parameters": tool[schema]} | tool if schema else tool}


def _explain_layout(row: Task, prompt: str | None, reply: str | None) -> str:
    if empty := [name for name in (*_CONVERSATIONS, *(_PROMPTS if reply else _REPLIES)) if name in row]:
        return f"{empty[0]!r} is empty. Fill it, or remove the row."
    wanted = "response" if prompt else "prompt" if reply else "messages"
    for name in dict.fromkeys(("messages", wanted)):
        if match := nearest(
            name, [field for field in row if name != "messages" or isinstance(row[field], list)]
        ):
            return f"there is no {name!r}. Rename {match!r} to it."
    fields = ", ".join(list(row)[:20]) or "its fields"
    return (
        f"there is no list 'messages', and no prompt with its reply, among {fields}. "
        f'Write each row as {EXAMPLE}, or as {{"prompt": "...", "completion": "..."}}.'
    )
