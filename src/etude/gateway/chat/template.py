"""A model's chat template. Its support for tools, thinking and system messages is found by test renders."""

import inspect
import json
import logging
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jinja2.meta

from etude.errors import ConfigError
from etude.gateway.chat.formats import REASONING_FORMATS, THINK_TAGS, Thinking
from etude.gateway.chat.tool_support import QUESTION, REASONING, REPLY, SYSTEM, find_tool_support
from etude.gateway.errors import ClientError, ServerError, UnreadableFormat
from etude.gateway.request import Json
from etude.records import Message

logger = logging.getLogger(__name__)

_LATER_SYSTEM = {"role": "system", "content": "A later order"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self._source = str(tokenizer.chat_template)
        self._needs_parts = False
        if QUESTION["content"] not in self._try([QUESTION]):  # some vision models read only a list of parts
            self._needs_parts = True
            self._needs_parts = QUESTION["content"] in self._try([QUESTION])
        self._check()
        self.reads_clock = "strftime_now" in self._source
        # A request must not reach the options of `apply_chat_template`, one of which replaces the template.
        self._reserved = {"self", "messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

        prompt = self.render([QUESTION])
        texts = self._source + prompt + self._try([QUESTION, REPLY | {"reasoning_content": REASONING}])
        found = next((form for form in REASONING_FORMATS if form.is_used_in(texts, prompt)), None)
        self.can_think = found is not None
        self.reasoning_format = found or THINK_TAGS
        self.thinking = self.thinking_after(prompt)  # for a first question, with the run's variables

        self.turn_suffix = self._after_reply(self.render([QUESTION, REPLY], prompt=False))
        if not self.turn_suffix.strip():  # GLM ends a turn by opening the next
            self.turn_suffix = self._after_reply(self._try([QUESTION, REPLY, QUESTION], prompt=False))

        self.two_turns = self._try([QUESTION, REPLY, QUESTION])  # shows the tokens that stand between turns
        self.supports_system = SYSTEM["content"] in self._try([SYSTEM, QUESTION])
        self.supports_later_system = all(
            self._shows_system_messages(messages)
            for messages in (
                [SYSTEM, _LATER_SYSTEM, QUESTION],
                [SYSTEM, QUESTION, _LATER_SYSTEM],
                [QUESTION, REPLY, _LATER_SYSTEM, QUESTION],
            )
        )
        self.needs_alternation = not self._try([QUESTION, QUESTION])
        self.tool_support = find_tool_support(self._try, self.reasoning_format, tokenizer.get_added_vocab())
        self.tool_format = self.tool_support.format
        self.supports_tools = self.tool_support.shows_results  # false for the fallback

    @cached_property
    def settable_variables(self) -> frozenset[str]:
        """The variables that the template reads, and that neither transformers nor the gateway gives it."""
        template = self._tokenizer.get_chat_template()
        source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # a tag of transformers' own
        parsed = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        given = {*self._reserved, *self._tokenizer.special_tokens_map, "raise_exception", "strftime_now"}
        return frozenset(jinja2.meta.find_undeclared_variables(parsed) - given)

    def render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if variables and (reserved := self._reserved.intersection(variables)):
            raise ClientError(
                f"{min(reserved)!r} is no template variable; remove it.", "chat_template_kwargs"
            )
        given = {**self._variables, **(variables or {}), **({"tools": tools} if tools else {})}
        if self._needs_parts:
            messages = [m | {"content": _as_parts(m["content"])} for m in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **given
            )
            text.encode()  # a lone surrogate, which a data file can hold, would crash the tokenizer
        except Exception as error:  # a template is a program, and can raise anything
            raise ClientError(f"The chat template failed: {str(error)[:300]}", "messages") from None
        return text

    def render_with_tools(
        self, messages: list[Message], tools: list[Json], prompt: bool, variables: Json
    ) -> str:
        """As `render`, but the policy does not pay for a schema that the template cannot write."""
        try:
            return self.render(messages, tools, prompt, variables)
        except ClientError:
            if not tools:
                raise
        try:
            return self.render(messages, _with_plain_schemas(tools), prompt, variables)
        except ClientError as error:
            self.render(messages, None, prompt, variables)  # raises if the messages are at fault
            raise ServerError(
                f"{error}\nIt cannot show these tools; simplify their schemas, or set model.chat_template.",
                code="unrenderable_tools",
                status=400,
            ) from None

    def thinking_after(self, prompt: str) -> Thinking:
        """Whether a reply reasons first, given the end of its prompt."""
        form, prompt = self.reasoning_format, prompt.rstrip()
        if not self.can_think or (prompt.endswith(form.close) and not form.answer_open):
            return "off"
        return "open" if prompt.endswith(form.open.strip()) else "optional"

    def describe(self) -> str:
        if self.tool_support.unreadable:
            calls = "tool calls in a format that cannot be read"
        elif self.supports_tools:
            calls = f"tool calls as {self.tool_format.name}"
        else:
            calls = f"tool calls as {self.tool_format.name}, the fallback for a template that has none"
        return calls if self.thinking == "off" else f"{calls}; reasoning in {self.reasoning_format.name}"

    def require_readable_calls(self) -> None:
        if sample := self.tool_support.unreadable:
            raise UnreadableFormat(
                f"Etude cannot read the tool calls of {self._tokenizer.name_or_path}, whose chat template "
                f"writes one as {sample!r}.\nSet model.chat_template to a template with a format that "
                "docs/tool-calls.md lists, or with no tools, which gets the Hermes fallback."
            )

    def _check(self) -> None:
        name = self._tokenizer.name_or_path
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"{name} has no chat template; use the model's instruct version, "
                "or set model.chat_template to a jinja file."
            )
        fix = f"Correct the template of {name}, or model.chat_template, or model.chat_template_kwargs."
        try:
            prompt = self.render([QUESTION])
            self.render([QUESTION, REPLY], prompt=False)
        except ClientError as error:
            raise ConfigError(f"{error}\n{fix}") from None
        if QUESTION["content"] not in prompt:
            raise ConfigError(f"The chat template leaves out the user's message.\n{fix}")
        for variable in self._variables:
            if variable not in self._source:
                logger.warning(
                    "model.chat_template_kwargs sets %r, which the template never reads.", variable
                )

    def _after_reply(self, text: str) -> str:
        suffix = text.rpartition(REPLY["content"])[2].partition(QUESTION["content"])[0]
        return suffix.removeprefix(self.reasoning_format.answer_close)

    def _shows_system_messages(self, messages: list[Message]) -> bool:
        text = self._try(messages)
        return all(message["content"] in text for message in messages)

    def _try(self, messages: list[Message], tools: list[Json] | None = None, prompt: bool = True) -> str:
        try:
            return self.render(messages, tools, prompt)
        except ClientError:
            return ""


def _as_parts(content: str | list[Json] | None) -> list[Json]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _with_plain_schemas(value: Any, key: str = "") -> Any:
    """gpt-oss's template fails on an enum's default that is no string, and others on the schema `true`."""
    if key == "default" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return [_with_plain_schemas(item) for item in value]
    if not isinstance(value, dict):
        return value
    if key == "properties":
        return {name: {} if part is True else _with_plain_schemas(part) for name, part in value.items()}
    return {name: _with_plain_schemas(part, name) for name, part in value.items()}
