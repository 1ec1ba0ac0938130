"""The grammar of a whole reply in its model's own format: free reasoning, then an answer or tool calls."""

from dataclasses import dataclass

from etude.gateway.chat.argument_grammar import ArgumentGrammar
from etude.gateway.chat.formats import CALL_ID, HARMONY, NAME, ReasoningFormat, Thinking, ToolFormat
from etude.gateway.chat.lark import ANY_TEXT, NOTHING, LarkBuilder, either, optional, quote, without
from etude.gateway.request import Json

# gpt-oss names the recipient after the channel, although its template writes it before.
_HARMONY_AS_SAMPLED = ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>")
_STARTS_AS_CALL = r'/(?s:\s*\{\s*"name".*)/'


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Thinking
    reasoning: ReasoningFormat
    tools: ToolFormat | None


class ReplyGrammar:
    def __init__(self, lark: LarkBuilder, form: ReplyFormat) -> None:
        self.left_out: set[str] = set()  # the keywords that the model's syntax for arguments cannot express
        self._lark = lark
        self._form = form
        self._reasoning = form.reasoning

    def write(self, answer: str | None, tools: dict[str, Json], must_call: bool, parallel: bool) -> str:
        """`answer` is a rule's body, or None for any text. `tools` has each one's schema, by its name."""
        lark, reasoning, form = self._lark, self._reasoning, self._form.tools
        calls = self._calls(form, tools, parallel) if form and tools else {}
        if answer is None and not must_call:
            return lark.finish(f"{self._thoughts(blank_lines=False)} {either(self._text_or_calls(calls))}")
        endings = self._calls_alone(calls)
        if answer is not None and not must_call:
            before, after = map(lark.literal, (reasoning.answer_open, reasoning.answer_close))
            endings.append(f"{before} {lark.rule(answer)} {after}")
        return lark.finish(f"{self._thoughts(blank_lines=True)} {either(endings)}")

    def _calls_alone(self, calls: dict[str, str]) -> list[str]:
        return [f"{self._lark.literal(opening)} {rest}" for opening, rest in calls.items()]

    def _text_or_calls(self, calls: dict[str, str]) -> list[str]:
        """The alternatives for an answer that is free until a call begins."""
        lark, reasoning, form = self._lark, self._reasoning, self._form.tools
        assert form
        text = ANY_TEXT if self._form.thinking == "off" else without(ANY_TEXT, reasoning.open)
        if reasoning.answer_open:  # each part of the reply has a header
            closing = reasoning.answer_close
            answer = lark.until(text, closing) if closing else lark.terminal(text)
            preamble = f"{lark.literal(reasoning.preamble_open)} {lark.until(text, reasoning.close)}"
            return [
                f"{optional(preamble)} {either(self._calls_alone(calls))}",
                f"{lark.literal(reasoning.answer_open)} {answer}",
            ]
        if form.content_first:
            after_text = [f"{lark.until(text, opening)} {rest}" for opening, rest in calls.items()]
            return [*after_text, lark.terminal(without(text, *calls))]
        # The opening is one terminal here, or text would win at its brace.
        at_start = [f"{quote(opening)} {rest}" for opening, rest in calls.items()]
        return [*at_start, lark.terminal(f"{text} & ~{_STARTS_AS_CALL}")]

    def _thoughts(self, blank_lines: bool) -> str:
        """The reply cannot end inside them. `blank_lines` may follow them, where the answer allows none."""
        if self._form.thinking == "off":
            return NOTHING
        lark, reasoning = self._lark, self._reasoning
        thoughts = lark.until(ANY_TEXT, reasoning.close)
        if blank_lines and not reasoning.answer_open:
            thoughts += r" /\n{1,2}/?"
        if self._form.thinking == "open":
            return thoughts
        return optional(f"{lark.literal(reasoning.open)} {thoughts}")

    def _calls(self, form: ToolFormat, tools: dict[str, Json], parallel: bool) -> dict[str, str]:
        """What follows each literal that starts the calls."""
        lark, arguments = self._lark, {}
        for name, schema in tools.items():
            grammar = ArgumentGrammar(lark, form, schema)
            arguments[name] = lark.rule(grammar.rule())
            self.left_out |= grammar.left_out
        spellings = [(form.before_name, form.after_name)]
        if form.name == HARMONY.name:
            spellings.append(_HARMONY_AS_SAMPLED)
        ending = lark.literal(form.after_arguments)
        if form.before_id:  # the model may leave the id out
            call_id = f"{lark.literal(form.before_id)} /{CALL_ID}/ {lark.literal(form.after_id)}"
            ending = f"{optional(call_id)} {ending}"
        calls = {}
        for before, after in spellings:
            pieces = [lark.literal(piece) for piece in after.split(NAME)]
            # A format may write the name again between these pieces.
            heads = {name: " ".join(f"{quote(name)} {piece}" for piece in pieces) for name in tools}
            named = (f"{heads[name]} {arguments[name]}" for name in tools)
            call = lark.rule(f"{either(named)} {ending}")
            if parallel and form.parallel:
                call += f" ({lark.literal(form.between_calls)} {lark.literal(before)} {call})*"
            calls[form.before_calls + before] = f"{call} {lark.literal(form.after_calls)}"
        return calls
