"""Parses a reply's text into reasoning, content and tool calls, whether it is complete or still streaming."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from etude.gateway.chat.formats import (
    LLAMA,
    THINK_TAGS,
    TOOL_FORMATS,
    ReasoningFormat,
    Thinking,
    ToolFormat,
    first_tag,
)
from etude.gateway.chat.tool_calls import (
    FunctionCall,
    Schemas,
    opening_tag,
    read_call_message,
    read_calls,
    write_calls,
)
from etude.gateway.request import Json

_CALL_TAGS = sorted({*filter(None, map(opening_tag, TOOL_FORMATS)), "<function=", "to=functions."})


@dataclass(slots=True)
class ReplyParser:
    """How the reply to one prompt is written."""

    thinking: Thinking = "off"
    tool_format: ToolFormat | None = None  # None if no tools were offered
    keeps_thinking: bool = False  # leave `<think>` tags and their text in the content too
    reasoning_format: ReasoningFormat = THINK_TAGS
    tools: Sequence[Json] = ()  # their schemas give the types of tagged arguments

    def split_thinking(self, text: str) -> tuple[str, str]:
        """Returns the reasoning, and the answer that follows it."""
        form = self.reasoning_format
        opening = form.open.strip()
        if self.thinking == "off" or (self.thinking == "optional" and not text.lstrip().startswith(opening)):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(opening).partition(form.close)
        while form.answer_open and answer.lstrip().startswith(opening):
            more, _, answer = answer.lstrip().removeprefix(opening).partition(form.close)
            reasoning += f"\n{more}"
        is_kept = self.keeps_thinking and form == THINK_TAGS
        return reasoning.strip("\n"), text if is_kept else answer.lstrip("\n")

    def split_calls(self, answer: str) -> tuple[str, list[FunctionCall]]:
        """Returns an answer's content and calls."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.tools}
        if self.reasoning_format.answer_open:
            return self._read_messages(answer, schemas)
        return read_calls(self.tool_format, answer, schemas) if self.tool_format else (answer, [])

    def stable_prefix(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and content that are safe to stream, since later text cannot change them."""
        form = self.reasoning_format
        if self.thinking != "off":
            if form.open.strip().startswith(text.lstrip()):
                return "", ""
            text = _strip_partial(text, form.close)
        reasoning, answer = self.split_thinking(text)
        if form.answer_open:  # until its header is whole, a message could be anything
            body = self._body(answer)
            return reasoning, "" if body is None else _before(body, first_tag(form.close))
        if self.tool_format is None:
            return reasoning, answer
        if self.tool_format.name == LLAMA.name:
            return reasoning, "" if answer.lstrip()[:1] in ("", "{") else answer
        return reasoning, _before(answer, opening_tag(self.tool_format)).rstrip()

    def find_unread_call(self, text: str) -> str:
        """Returns a reply's text from where it seems to call a tool, in any format, and no call was read."""
        reasoning, answer = self.split_thinking(text)
        content, functions = self.split_calls(answer)
        return self.find_call_start(content if content or functions else reasoning)  # if never closed

    def find_call_start(self, text: str) -> str:
        """Returns the text from where it seems to call a tool, in any format."""
        starts = [re.escape(tag) for tag in _CALL_TAGS]
        if names := "|".join(re.escape(tool["function"]["name"]) for tool in self.tools):
            starts += [rf'\{{\s*"name"\s*:\s*"(?:{names})"', rf"\b(?:{names})\(\w+=", rf"to=(?:{names})\b"]
        return text[found.start() :] if (found := re.search("|".join(starts), text)) else ""

    def write_answer(self, content: str, calls: Sequence[FunctionCall], ids: Sequence[str] = ()) -> str:
        """The inverse of `split_calls`."""
        form, tool_format = self.reasoning_format, self.tool_format
        if not calls or tool_format is None:
            return f"{form.answer_open}{content}{form.answer_close}"
        written = write_calls(tool_format, calls, ids)
        if not content or not tool_format.content_first:
            return written
        if form.answer_open:
            return f"{form.preamble_open}{content}{form.close}{written}"
        return f"{content}{tool_format.after_content}{written}"

    def _read_messages(self, answer: str, schemas: Schemas) -> tuple[str, list[FunctionCall]]:
        close = self.reasoning_format.close
        texts, functions = [], []
        for message in answer.removesuffix(first_tag(close)).split(close):
            if (body := self._body(message)) is not None:
                texts.append(body)
            elif self.tool_format and (function := read_call_message(self.tool_format, message, schemas)):
                functions.append(function)
            else:
                texts.append(message)
        return "\n".join(filter(None, texts)), functions

    def _body(self, message: str) -> str | None:
        """Returns what follows the header, if the message is for the user."""
        for header in (self.reasoning_format.answer_open, self.reasoning_format.preamble_open):
            if message.lstrip().startswith(header.strip()):
                return message.lstrip().removeprefix(header.strip())
        return None


def _before(text: str, tag: str) -> str:
    before, found, _ = text.partition(tag)
    return before if found else _strip_partial(text, tag)


def _strip_partial(text: str, tag: str) -> str:
    """Removes a suffix that could be the start of `tag`."""
    start = text.find(tag[0], max(0, len(text) - len(tag) + 1))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return text[:start] if start >= 0 else text
