"""Finds how a chat template handles tools, by rendering sample calls and reading them back."""

import json
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from etude.gateway.chat.formats import HERMES, LFM2, LLAMA, TOOL_FORMATS, ReasoningFormat, ToolFormat
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.tool_calls import FunctionCall, opening_tag, read_calls, write_calls
from etude.gateway.request import Json
from etude.records import Message

# Takes messages, tools, and whether to add the generation prompt. Returns "" if the template fails.
Render = Callable[[list[Message], list[Json], bool], str]

QUESTION = {"role": "user", "content": "A question"}
SYSTEM = {"role": "system", "content": "A standing order"}
REPLY = {"role": "assistant", "content": "The last reply"}
REASONING = "A thought"
_IDS = ("000000000", "000000001")
_RESULT = {"role": "tool", "tool_call_id": _IDS[0], "name": "probe", "content": "What the tool found"}
_DESCRIPTION = "What the tool does"
_SIMPLE = {"number": 7531}
_HARD = {"text": " 1 \"é\" 'a'\n\\n ", "digits": "007", "number": 2, "nested": {"list": [True, None, "'\""]}}
_TYPES = {"text": "string", "digits": "string", "number": "integer", "nested": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "A value"} for name, kind in _TYPES.items()},
}
_FUNCTION = {"name": "probe", "parameters": _PARAMETERS}
_TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION | {"description": _DESCRIPTION}}]


@dataclass(frozen=True, slots=True)
class ToolSupport:
    """The defaults are the fallback, for a template that knows nothing of tools."""

    format: ToolFormat = HERMES
    lists_tools: bool = False  # else the system message does
    shows_results: bool = False  # else they become user messages
    takes_calls: bool = False  # as `tool_calls`; else they are written into the content
    takes_json_text: bool = False  # it wants the arguments as text, and not as an object
    keeps_content: bool = False  # it writes a turn's reasoning and content before its calls
    no_content: str | None = ""  # the value for which it writes nothing
    needs_description: bool = False
    reasoning_key: str | None = None  # the field from which it takes the reasoning before calls
    drops_system: bool = False  # it shows the system message only while the user's is the last
    needs_reply_to_results: bool = False  # it refuses a user's message straight after results
    call_suffix: str = ""  # what follows calls, up to their result
    unreadable: str = ""  # a sample call as it writes it, if that is in no known format


def find_tool_support(
    render: Render, reasoning: ReasoningFormat, added_tokens: Container[str]
) -> ToolSupport:
    prompt = render([QUESTION], _TOOLS, True)
    lists_tools = _DESCRIPTION in prompt
    takes_text = lists_tools and _RESULT["content"] in render([QUESTION, REPLY, _RESULT], _TOOLS, True)
    as_text = ToolSupport(
        lists_tools=lists_tools,
        shows_results=True,
        needs_description=not render([QUESTION], [{"type": "function", "function": _FUNCTION}], True),
    )
    sample = ""
    for takes_json_text in (False, True):
        probe = _Probe(render, reasoning, takes_json_text)
        if str(_SIMPLE["number"]) not in (written := probe.write(_SIMPLE)):
            continue
        sample = sample or written
        found = next(filter(probe.reads_back, TOOL_FORMATS), None)
        if found is None and _are_same(read_calls(HERMES, probe.write(_HARD), {})[1], [_HARD]):
            found = HERMES if takes_text else None  # with other whitespace, which its reader allows
        if found in (HERMES, LLAMA) and (takes_text or not lists_tools):
            return replace(as_text, format=found) if takes_text else ToolSupport()
        if found and _RESULT["content"] in probe.write(_SIMPLE, answered=True):
            return probe.describe(replace(as_text, format=found))
    if sample and lists_tools:
        return ToolSupport(unreadable=sample[:300])
    # Some templates list tools and leave the calls to the content, so the format is only hinted at.
    if takes_text and opening_tag(LFM2) in added_tokens:
        return replace(as_text, format=LFM2)
    if takes_text and opening_tag(HERMES) in prompt and '"arguments"' in prompt:
        return as_text
    return ToolSupport()


class _Probe:
    def __init__(self, render: Render, reasoning: ReasoningFormat, takes_json_text: bool) -> None:
        self._render = render
        self._reasoning = reasoning
        self._takes_json_text = takes_json_text
        self._opening = self._strip_tags(_after_question(render([QUESTION], _TOOLS, True)))
        self._no_content: str | None = ""
        empty, absent = self.write(_SIMPLE), self.write(_SIMPLE, fields={"content": None})
        if str(_SIMPLE["number"]) in absent and len(absent) < len(empty):
            self._no_content = None
        self._simple = self.write(_SIMPLE)

    def write(self, *arguments: Json, answered: bool = False, fields: Json | None = None) -> str:
        """Returns what the template writes after the question, for a turn with these calls."""
        turn = self._turn(*arguments) | (fields or {})
        messages: list[Message] = [QUESTION, turn, _RESULT] if answered else [QUESTION, turn]
        return _after_question(self._render(messages, _TOOLS, False))

    def _turn(self, *arguments: Json) -> Message:
        calls = [
            {
                "id": _IDS[number],
                "type": "function",
                "function": {"name": "probe", "arguments": _json(given) if self._takes_json_text else given},
            }
            for number, given in enumerate(arguments)
        ]
        return {"role": "assistant", "content": self._no_content, "tool_calls": calls}

    def reads_back(self, tool_format: ToolFormat) -> bool:
        before, found, after = self._simple.partition(_written(tool_format, _SIMPLE))
        if not found or not self._opening.startswith(self._strip_tags(before)):  # calls inside other tags
            return False
        answer = self.write(_HARD).removeprefix(before).removesuffix(after)
        content, calls = ReplyParser("off", tool_format, False, self._reasoning, _TOOLS).split_calls(answer)
        return not content and _are_same(calls, [_HARD])

    def describe(self, support: ToolSupport) -> ToolSupport:
        call = _written(support.format, _SIMPLE)
        keys = ("reasoning_content", "thinking", "reasoning")
        key = next((key for key in keys if REASONING in self.write(_SIMPLE, fields={key: REASONING})), None)
        full = self.write(_SIMPLE, fields=REPLY | ({key: REASONING} if key else {}))
        is_parallel = _written(support.format, _SIMPLE, _SIMPLE) in self.write(_SIMPLE, _SIMPLE)
        loop = [QUESTION, self._turn(_SIMPLE), _RESULT]
        return replace(
            support,
            format=replace(support.format, parallel=is_parallel),
            takes_calls=True,
            takes_json_text=self._takes_json_text,
            keeps_content=REPLY["content"] in full.partition(call)[0],
            no_content=self._no_content,
            reasoning_key=key,
            drops_system=self._shows_system([QUESTION]) and not self._shows_system(loop),
            needs_reply_to_results=not self._render([*loop, QUESTION], _TOOLS, True),
            call_suffix=self.write(_SIMPLE, answered=True).partition(call)[2],
        )

    def _shows_system(self, messages: list[Message]) -> bool:
        return SYSTEM["content"] in self._render([SYSTEM, *messages], _TOOLS, True)

    def _strip_tags(self, text: str) -> str:
        return text[: self._reasoning.tags_start(text)]


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION["content"])[2]


def _written(tool_format: ToolFormat, *arguments: Json) -> str:
    calls = [FunctionCall("probe", _json(given)) for given in arguments]
    return write_calls(tool_format, calls, _IDS)


def _are_same(calls: list[FunctionCall], arguments: list[Json]) -> bool:
    return [(name, json.loads(given)) for name, given in calls] == [("probe", given) for given in arguments]


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
