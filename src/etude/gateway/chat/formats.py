"""How model families write reasoning and tool calls, as data. Parsers and grammars are both built from it.

A reply is `[open REASONING close] (answer_open CONTENT answer_close | [CONTENT] CALLS)`, where CALLS is

    before_calls CALL (between_calls CALL)* after_calls
    CALL = before_name NAME after_name ARGUMENTS [before_id ID after_id] after_arguments

Any part of a literal may be an added token of the model's tokenizer.
"""

# ruff: noqa: RUF001  # DeepSeek's tokens have full-width bars

import re
from dataclasses import dataclass, replace
from typing import Literal

NAME = "{name}"  # in `after_name`, where a format writes the tool's name a second time
GEMMA_QUOTE = '<|"|>'
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
NEEDS_CDATA = r"<&\n"  # as in a regular expression's brackets
CALL_ID = "[A-Za-z0-9]{9}"  # Mistral's templates refuse any other
# Whether a reply reasons first. "open": it does, and the prompt has already written the opening text.
Thinking = Literal["off", "optional", "open"]
_TAG = re.compile(r"<[^<>]+>|\[\w+\]|<\w+ name=")


def first_tag(literal: str) -> str:
    """The tag that a literal starts with, if any."""
    return tag[0] if (tag := _TAG.match(literal)) else ""


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """With an `answer_open`, a reply is a series of messages with headers, and `close` separates any two."""

    name: str
    open: str
    close: str  # templates put whitespace of their own around it
    answer_open: str = ""  # starts the final answer, whether or not reasoning came first
    answer_close: str = ""  # ends it, before the end token
    preamble_open: str = ""  # starts content that comes before calls

    def is_used_in(self, source: str, prompt: str) -> bool:
        opening = self.open.strip()
        if self.answer_open:  # a template may put a header together from parts
            return opening in source
        return self.close in source or prompt.rstrip().endswith(opening)

    def tags_start(self, text: str) -> int:
        """Where the run of whitespace and reasoning tags that ends `text` starts."""
        while (rest := text.rstrip().removesuffix(self.close).removesuffix(self.open.strip())) != text:
            text = rest
        return len(text)


@dataclass(frozen=True, slots=True)
class ArgumentTags:
    """An argument is `before_key KEY after_key VALUE after_value`. A string is bare, and the rest is JSON."""

    before_key: str
    after_key: str
    after_value: str
    after_json_key: str = ""  # replaces `after_key` if the value is no string; else only the schema tells
    cdata: bool = False  # a string may be in a CDATA section, and is if it has one of `NEEDS_CDATA`


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """ARGUMENTS depends on `syntax`:

    json    {"city": "Oslo", "days": [1, 2]}
    tagged  one argument after another, as `tags` says
    gemma   {city:<|"|>Oslo<|"|>,days:[1,2]}    keys are bare at any depth, and strings have no escapes
    python  city="Oslo", days=[1, 2]            each value is a Python or a JSON literal
    """

    name: str
    syntax: Literal["json", "tagged", "gemma", "python"]
    before_calls: str = ""
    before_name: str = ""
    after_name: str = ""
    before_id: str = ""  # the template writes each call's id, and repeats it in the result
    after_id: str = ""
    after_arguments: str = ""
    between_calls: str = ""
    after_calls: str = ""
    after_content: str = ""  # between content and the calls
    tags: ArgumentTags | None = None
    raw_quote: str = ""  # python: an argument's string has no escapes if it is in this quote
    compact_json: bool = False  # the template writes JSON with no spaces
    parallel: bool = True  # a reply can hold several calls
    content_first: bool = True  # content can come before the calls


THINK_TAGS = ReasoningFormat("<think> tags", "<think>", "</think>")
_HARMONY_MESSAGES = ReasoningFormat(
    "Harmony channels",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_open="<|channel|>final<|message|>",
    preamble_open="<|channel|>commentary<|message|>",
)
_MUSE_MESSAGES = ReasoningFormat(
    "Muse messages",
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    answer_open=" to=user<|message|>",
    preamble_open=" to=commentary<|message|>",
)
_INKLING_MESSAGES = ReasoningFormat(
    "Inkling messages",
    "<|content_thinking|>",
    "<|end_message|><|message_model|>",
    answer_open="<|content_text|>",
    answer_close="<|end_message|>",
    preamble_open="<|content_text|>",
)
REASONING_FORMATS = (
    _HARMONY_MESSAGES,
    _MUSE_MESSAGES,
    _INKLING_MESSAGES,
    ReasoningFormat("Gemma 4's thought channel", "<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK] tags", "[THINK]", "[/THINK]"),
    THINK_TAGS,
)

HERMES = ToolFormat(
    name="Hermes JSON",
    syntax="json",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    between_calls="\n",
    after_content="\n",
)
LLAMA = ToolFormat(
    name="Llama 3 JSON",
    syntax="json",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    between_calls="; ",  # its template has no way to write several
    content_first=False,
)
MISTRAL_LIST = ToolFormat(
    name="Mistral JSON list",
    syntax="json",
    before_calls="[TOOL_CALLS][",
    before_name='{"name": "',
    after_name='", "arguments": ',
    before_id=', "id": "',
    after_id='"',
    after_arguments="}",
    between_calls=", ",
    after_calls="]",
)
HARMONY = ToolFormat(
    name="Harmony",
    syntax="json",
    before_name=" to=functions.",
    after_name="<|channel|>commentary json<|message|>",
    between_calls=_HARMONY_MESSAGES.close,
    parallel=False,
)
LFM2 = ToolFormat(
    name="LFM2 Python",
    syntax="python",
    before_calls="<|tool_call_start|>[",
    after_name="(",
    after_arguments=")",
    between_calls=", ",
    after_calls="]<|tool_call_end|>",
)
_DEEPSEEK = ToolFormat(
    name="DeepSeek V3.1",
    syntax="json",
    before_calls="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    after_calls="<｜tool▁calls▁end｜>",
)
TOOL_FORMATS = (
    HERMES,
    LLAMA,
    HARMONY,
    ToolFormat(
        name="Qwen XML",
        syntax="tagged",
        before_name="<tool_call>\n<function=",
        after_name=">\n",
        tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
        after_arguments="</function>\n</tool_call>",
        between_calls="\n",
        after_content="\n\n",
    ),
    ToolFormat(
        name="GLM 4.5",
        syntax="tagged",
        before_name="<tool_call>",
        after_name="\n",
        tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        after_arguments="</tool_call>",
        between_calls="\n",
        after_content="\n",
    ),
    ToolFormat(
        name="GLM 4.7",
        syntax="tagged",
        before_name="<tool_call>",
        tags=ArgumentTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
        after_arguments="</tool_call>",
    ),
    ToolFormat(
        name="Gemma 4", syntax="gemma", before_name="<|tool_call>call:", after_arguments="<tool_call|>"
    ),
    ToolFormat(name="Mistral", syntax="json", before_name="[TOOL_CALLS]", after_name="[ARGS]"),
    MISTRAL_LIST,
    replace(MISTRAL_LIST, before_calls="[TOOL_CALLS] ["),
    replace(
        _DEEPSEEK,
        name="DeepSeek V3",
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_arguments="\n```<｜tool▁call▁end｜>",
        between_calls="\n",
    ),
    _DEEPSEEK,
    ToolFormat(
        name="DeepSeek DSML",
        syntax="tagged",
        before_calls="<｜DSML｜ calls>\n",
        before_name='<｜DSML｜ invoke name="',
        after_name='">\n',
        tags=ArgumentTags(
            '<｜DSML｜ parameter name="', '" string="true">', "</｜DSML｜ parameter>\n", '" string="false">'
        ),
        after_arguments="</｜DSML｜ invoke>",
        between_calls="\n",
        after_calls="\n</｜DSML｜ calls>",
        after_content="\n\n",
    ),
    LFM2,
    replace(LFM2, raw_quote="'"),
    replace(LFM2, raw_quote='"'),
    replace(
        LFM2,
        name="OLMo 3 Python",
        before_calls="<function_calls>",
        between_calls="\n",
        after_calls="</function_calls>",
    ),
    ToolFormat(
        name="Muse XML",
        syntax="tagged",
        before_name=" to=",
        after_name=f'<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        tags=ArgumentTags('<atem:parameter name="', '">', "</atem:parameter>\n"),
        after_arguments="</atem:invoke>\n</atem:function_calls>",
        between_calls=_MUSE_MESSAGES.close,
    ),
    ToolFormat(
        name="MiniCPM XML",
        syntax="tagged",
        before_name='<function name="',
        after_name='">',
        tags=ArgumentTags('<param name="', '">', "</param>", cdata=True),
        after_arguments="</function>",
        between_calls="\n",
        after_content="\n",
    ),
    ToolFormat(
        name="Inkling JSON",
        syntax="json",
        after_name=f'<|content_invoke_tool_json|>{{"name":"{NAME}","args":',
        after_arguments="}",
        between_calls=_INKLING_MESSAGES.close,
        after_calls=_INKLING_MESSAGES.answer_close,
        compact_json=True,
    ),
)
