"""Chat completions for one episode, with no client library to install."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from etude import LLM, EtudeError

Message = dict[str, Any]


class CallRefused(EtudeError):
    """The gateway answered with an error."""


class ImageRefused(CallRefused):
    """An image is broken or too large."""


class ContextFull(CallRefused):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class Reply:
    id: str
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]

    def as_message(self) -> Message:
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: x for name, x in parts.items() if x}


class Chat:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self._url = url

    async def reply(self, role: str, messages: list[Message], **fields: Any) -> Reply:
        request = {"model": role, "messages": messages, **fields}
        async with self._http.post(self._url, json=request) as response:
            body = await response.json()
        if error := body.get("error"):
            kinds = {"context_length_exceeded": ContextFull, "invalid_image": ImageRefused}
            raise kinds.get(error["code"], CallRefused)(error["message"])
        message = body["choices"][0]["message"]
        text, reasoning = message["content"] or "", message.get("reasoning_content", "")
        return Reply(body["id"], text, reasoning, message.get("tool_calls", []))


@contextlib.asynccontextmanager
async def open_chat(llm: LLM) -> AsyncIterator[Chat]:
    headers = {"Authorization": f"Bearer {llm.api_key}"}
    no_limit = aiohttp.ClientTimeout()  # a call may wait out a whole weight update
    async with aiohttp.ClientSession(headers=headers, timeout=no_limit) as http:
        yield Chat(http, f"{llm.base_url}/chat/completions")


def as_plain_text(text: str) -> str:
    """Text from outside must not end a turn with `<|im_end|>`, nor hold what UTF-8 cannot carry."""
    return text.replace("<|", "< |").encode(errors="replace").decode()
