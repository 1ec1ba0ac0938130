"""Prepares a conversation with tools for a chat template, whether or not the template supports tools."""

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import count, groupby, zip_longest
from typing import Any, NamedTuple

from etude.gateway.chat.arguments import parse_arguments
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.sampled_turns import MARKER, Replacement, SampledTurn, TurnKey, turn_key
from etude.gateway.chat.template import ChatTemplate
from etude.gateway.chat.text_encoder import Ids
from etude.gateway.chat.tool_calls import FunctionCall, functions_of, read_call_ids, write_call, write_calls
from etude.gateway.request import Json
from etude.records import Message

_TOOL_PROMPT = "You can use these tools:\n{tools}\nTo use one, write:\n{example}"
_EXAMPLE = FunctionCall("tool name", '{"argument name": "value"}')


class TemplateInput(NamedTuple):
    messages: list[Message]
    tools: list[Json]
    replacements: list[Replacement]  # for the stand-ins among the messages, in their order


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    instruction: str = ""  # appended to the system message
    prefill: str = ""  # starts the reply
    sampled: Mapping[TurnKey, SampledTurn] = field(default_factory=dict)  # earlier turns with tool calls
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, on top of the run's
    encoded: MutableMapping[str, Ids] = field(default_factory=dict)  # earlier prompts' sections

    def for_template(self, template: ChatTemplate) -> TemplateInput:
        support = template.tool_support
        functions = [_without(tool["function"], "strict") for tool in self.tools]
        additions = [self.instruction] if self.instruction else []
        if functions:
            template.require_readable_calls()
        if functions and not support.lists_tools:
            listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
            prompt = _TOOL_PROMPT.format(tools=listed, example=write_calls(support.format, [_EXAMPLE]))
            functions, additions = [], [prompt, *additions]
        if support.needs_description:
            functions = [{"description": ""} | function for function in functions]
        turns, history = self.messages, _History(template, self.sampled)
        if not template.supports_later_system and any(turn["role"] == "system" for turn in turns[1:]):
            turns, system_texts = _take_system_messages(turns)
            additions = [*system_texts, *additions]
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = history.write(turns)
        if template.needs_alternation:
            turns = _join_user_turns(turns)
        if additions:
            turns = _add_to_system(turns, "\n\n".join(additions), template.supports_system)
        if support.drops_system:
            turns = _system_in_last_question(turns)
        tools = [{"type": "function", "function": function} for function in functions]
        return TemplateInput(turns, tools, history.replacements)


class _History:
    """Gives a template earlier calls and their results in the form that it takes."""

    def __init__(self, template: ChatTemplate, sampled: Mapping[TurnKey, SampledTurn]) -> None:
        self._support = template.tool_support
        self._sampled = sampled
        self._writer = ReplyParser("off", template.tool_format, reasoning_format=template.reasoning_format)
        self._ids = (f"{number:09}" for number in count())  # some templates insist on nine characters
        self.replacements: list[Replacement] = []

    def write(self, messages: list[Message]) -> list[Message]:
        turns: list[Message] = []
        for message, results in _with_results(messages):
            calls = message.get("tool_calls", []) if message else []
            if message and calls and self._support.takes_calls:
                turns += self._as_calls(message, results)
                continue
            turns += [self._as_text(message) if calls else message] if message else []
            turns += [{"role": "tool", "content": result["content"]} for result in results]
        if self._support.shows_results and not self._support.takes_calls:
            return turns
        turns = _results_as_user_turns(turns)
        return _reply_to_results(turns) if self._support.needs_reply_to_results else turns

    def _as_text(self, message: Message) -> Message:
        content, calls = message["content"], message["tool_calls"]
        if sampled := self._sampled.get(turn_key(content, calls)):
            is_fallback = not self._support.shows_results  # its turns are plain text to the template
            content = sampled.answer.text if is_fallback else f"{MARKER}{len(self.replacements)}x"
            self.replacements.append(Replacement(content, content, sampled, keeps_text=is_fallback))
        else:
            content = self._writer.write_answer(content, functions_of(calls))
        return _without(message, "tool_calls") | {"content": content}

    def _as_calls(self, message: Message, results: list[Message]) -> list[Message]:
        calls = message["tool_calls"]
        if len(calls) > 1 and not self._support.format.parallel:  # each becomes a turn of its own
            turns, paired = [], _pair(calls, results)
            for number, call in enumerate(calls):
                source = {"role": "assistant", "content": ""} if number else message
                own = [result for position, result in paired if position == number]
                turns += self._as_calls(source | {"tool_calls": [call]}, own)
            return turns
        support, content, functions = self._support, message["content"], functions_of(calls)
        replacement: SampledTurn | str | None = self._sampled.get(turn_key(content, calls))
        is_broken = any(parse_arguments(function.arguments) is None for function in functions)
        ids = [next(self._ids) for _ in calls]
        if isinstance(replacement, SampledTurn):  # results repeat the ids that the model wrote
            written = read_call_ids(support.format, replacement.answer.text)
            ids = [own or made for own, made in zip_longest(written, ids, fillvalue="")]
        if replacement is None and (is_broken or (content and not support.keeps_content)):
            replacement = self._writer.write_answer(content, functions, ids)
        if replacement is not None:
            stem = f"{MARKER}{len(self.replacements)}x"
            functions = [FunctionCall(name, f'{{"{stem}{n}": 0}}') for n, (name, _) in enumerate(functions)]
            first, last = (write_call(support.format, functions[at], ids[at]) for at in (0, -1))
            self.replacements.append(Replacement(first, last, replacement))
            content = ""
        given = list(map(self._call, functions, ids))
        turn = message | {"content": content or support.no_content, "tool_calls": given}
        if support.reasoning_key and "reasoning_content" in turn:
            turn[support.reasoning_key] = turn.pop("reasoning_content")
        return [
            turn,
            *(
                result | {"tool_call_id": ids[position], "name": functions[position].name}
                for position, result in _pair(calls, results)
            ),
        ]

    def _call(self, function: FunctionCall, call_id: str) -> Json:
        arguments: Any = parse_arguments(function.arguments)
        arguments = json.dumps(arguments, ensure_ascii=False) if self._support.takes_json_text else arguments
        fields = {"name": function.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": fields}


def _with_results(messages: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Pairs each other message with the results after it. The model sees no ids, so order must tie them."""
    paired: list[tuple[Message | None, list[Message]]] = [(None, [])]
    positions: dict[str, int] = {}
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            paired[-1][1].extend(sorted(run, key=lambda r: positions.get(r["tool_call_id"], len(positions))))
            continue
        for message in run:
            if calls := message.get("tool_calls"):
                positions = _positions(calls)
            paired.append((message, []))
    return paired


def _positions(calls: list[Json]) -> dict[str, int]:
    return {call["id"]: position for position, call in enumerate(calls) if call["id"]}


def _pair(calls: list[Json], results: list[Message]) -> list[tuple[int, Message]]:
    """Gives each result its call's position: by its id if that is known, and otherwise by its order."""
    positions = _positions(calls)
    return [
        (positions.get(result["tool_call_id"], min(number, len(calls) - 1)), result)
        for number, result in enumerate(results)
    ]


def _results_as_user_turns(turns: list[Message]) -> list[Message]:
    """Makes user turns of the results that the template cannot tie to a call.

    They are merged with each other and with a user message after them, as some templates need alternation.
    """
    merged: list[Message] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool" and "tool_call_id" not in turn
        if is_result:
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if after_result and turn["role"] == "user":
            merged[-1]["content"] += f"\n{turn['content']}"
        else:
            merged.append(turn)
        after_result = is_result
    return merged


def _reply_to_results(turns: list[Message]) -> list[Message]:
    """Puts an empty reply between results and a user's message."""
    replied: list[Message] = []
    for turn in turns:
        if replied and (replied[-1]["role"], turn["role"]) == ("tool", "user"):
            replied.append({"role": "assistant", "content": ""})
        replied.append(turn)
    return replied


def _system_in_last_question(turns: list[Message]) -> list[Message]:
    """Where Mistral's older templates put it themselves, but only until a tool is called."""
    questions = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions or turns[0]["role"] != "system":
        return turns
    at = questions[-1]
    return [*turns[1:at], *_add_to_system(turns[at:], turns[0]["content"], supports_system=False)]


def _take_system_messages(turns: list[Message]) -> tuple[list[Message], list[str]]:
    """Returns the other messages, and the text of these. User messages that were on both sides are joined."""
    rest: list[Message] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] == "system":
            continue
        if before and before["role"] == "system" and rest and rest[-1]["role"] == turn["role"] == "user":
            rest[-1] = rest[-1] | {"content": f"{rest[-1]['content']}\n\n{turn['content']}"}
        else:
            rest.append(turn)
    return rest, [turn["content"] for turn in turns if turn["role"] == "system"]


def _join_user_turns(turns: list[Message]) -> list[Message]:
    """Codex sends its environment and the task as two messages."""
    joined: list[Message] = []
    for is_user, group in groupby(turns, lambda turn: turn["role"] == "user"):
        run = list(group)
        joined += [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)}] if is_user else run
    return joined


def _add_to_system(turns: list[Message], addition: str, supports_system: bool) -> list[Message]:
    if not turns:
        return [{"role": "system" if supports_system else "user", "content": addition}]
    first, *rest = turns
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{addition}"}, *rest]
    if supports_system:
        return [{"role": "system", "content": addition}, *turns]
    return [first | {"content": f"{addition}\n\n{first['content'] or ''}"}, *rest]


def _without(fields: Json, name: str) -> Json:
    return {key: value for key, value in fields.items() if key != name}
