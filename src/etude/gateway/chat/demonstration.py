"""Chooses the text of a demonstrated reply: one that the gateway's parser reads as what the message says."""

from dataclasses import replace
from typing import Any

from etude.errors import DataError
from etude.gateway.chat.arguments import parse_arguments
from etude.gateway.chat.formats import THINK_TAGS
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.tool_calls import FunctionCall, functions_of
from etude.records import Message


def write_reply(message: Message, parser: ReplyParser, prompt: str, rendered: str | None) -> str:
    """`rendered` is the template's own text for the reply, which is preferred if it reads back."""
    form, content = parser.reasoning_format, message["content"]
    functions = functions_of(message.get("tool_calls", []))
    if parser.thinking == "off" and prompt.rstrip().endswith(form.close) and form.close in content:
        raise DataError("A reply holds thinking, which model.chat_template_kwargs turns off; remove it.")
    if len(functions) > 1 and parser.tool_format and not parser.tool_format.parallel:
        raise DataError(f"A {parser.tool_format.name} reply holds one tool call; give each its own message.")

    # The content may be a reply as it was sampled, with its reasoning and calls still in the text.
    inline_parser = parser if form.close in content else replace(parser, thinking="off")
    inline_reasoning, answer = inline_parser.split_thinking(content)
    reasoning = "" if parser.thinking == "off" else inline_reasoning or message.get("reasoning_content", "")
    said, inline_functions = parser.split_calls(answer)
    meaning = _comparable(reasoning, said, [*inline_functions, *functions])

    candidates = [] if rendered is None else [rendered]
    if not form.answer_open:
        candidates += [parser.write_answer(content, functions)]
    candidates += [_write_reasoning(parser, reasoning, prompt) + parser.write_answer(answer, functions)]
    for candidate in candidates:
        read_reasoning, read_answer = parser.split_thinking(candidate)
        if _comparable(read_reasoning, *parser.split_calls(read_answer)) == meaning:
            return candidate
    raise DataError(_explain(parser, said, functions))


def adapt_reply(message: Message, parser: ReplyParser, is_cut: bool) -> Message:
    """Another model's reply, less what this model's format cannot hold."""
    content, calls, form = message["content"], message.get("tool_calls"), parser.tool_format
    if is_cut:  # the last character may lack bytes, and half a call is still in the other model's format
        content = content.removesuffix(parser.find_call_start(content)).rstrip("\ufffd")
    if not calls or form is None:
        return message | {"content": content}
    return message | {
        "content": content if form.content_first else "",
        "tool_calls": calls if form.parallel else calls[:1],
    }


def cut_reply(written: str, message: Message) -> str:
    """Removes what would close a reply that never ended, such as the end of its reasoning."""
    if "tool_calls" in message:
        return written
    last = message["content"].strip() or message.get("reasoning_content", "").strip()
    return written[: at + len(last)] if last and (at := written.rfind(last)) >= 0 else ""


def _write_reasoning(parser: ReplyParser, reasoning: str, prompt: str) -> str:
    form, is_open = parser.reasoning_format, parser.thinking == "open"
    if not reasoning and not is_open:
        return ""
    if form != THINK_TAGS:
        return f"{'' if is_open else form.open}{reasoning}{form.close}"
    if is_open and not prompt.endswith("\n"):  # this template writes the tags with no newlines
        return f"{reasoning}{form.close}"
    opening = "" if is_open else f"{form.open}\n"
    return f"{opening}{reasoning}\n{form.close}\n\n"


def _comparable(reasoning: str, content: str, functions: list[FunctionCall]) -> tuple[Any, ...]:
    """Templates differ in the whitespace around text, and in the order of keys."""
    return reasoning.strip(), content.strip(), [(name, parse_arguments(given)) for name, given in functions]


def _explain(parser: ReplyParser, content: str, functions: list[FunctionCall]) -> str:
    if not functions or parser.tool_format is None:
        return "A reply would not be read back as it is written; remove the model's own tags from its text."
    name = parser.tool_format.name
    if any(parse_arguments(function.arguments) is None for function in functions):
        return "The arguments of a tool call are no JSON object; correct them."
    if content.strip() and not parser.tool_format.content_first:
        return f"A {name} reply cannot hold both text and tool calls; remove the text."
    return (
        f"A tool call would not be read back from the {name} format as it is written. Give the first message "
        '"tools" whose schemas fit the arguments, and remove the format\'s own tags from the text.'
    )
