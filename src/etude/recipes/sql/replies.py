"""Reads a query or a verdict out of a model's reply."""

import contextlib
import enum
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_ANSWER = re.compile(r"<(answer|final_answer|solution)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
# A reply that ran out of tokens leaves its block open.
_BLOCK = re.compile(
    r"(?:```(?:(?:\w*sql\w*|duckdb|postgres)\b)?|<(?:sql|query|code)>|\[sql\])"
    r"(.*?)(```|</(?:sql|query|code)>|\[/sql\]|\Z)",
    re.DOTALL | re.IGNORECASE,
)
_JSON_FIELD = re.compile(r'[{,]\s*"\w*(?:sql|query|answer)"\s*:\s*("(?:[^"\\]|\\.)*")\s*[,}]', re.IGNORECASE)

_NAME = r"""(?:\w+\b|"[^"]*"|'[^']*'|`[^`]*`|\[[^\]]*\])"""
_GAP = r"(?:\s|--[^\n]*\n|/\*[^*]*\*/)*"
# Prose starts with "With" and "Select" too.
_WITH = _GAP.join(
    [
        r"with\b",
        rf"(?:recursive\b{_GAP})?{_NAME}",
        rf"(?:\([^()]*\){_GAP})?as",
        r"(?:(?:not\s+)?materialized\s*)?\(",
    ]
)
_KEYWORD = rf"(?:select\b(?! (?:the|only|each|those)\b|(?-i:(?<=elect))[^\n]*:[ \t]*\n)|{_WITH})"
_LINE_START = re.compile(rf"^[ \t]*(?:\(\s*){{0,4}}{_KEYWORD}", re.IGNORECASE | re.MULTILINE)
_WITHIN_A_LINE = re.compile(
    rf"""(?P<mark>`|\*\*|")(?={_KEYWORD}\s*[^\s`"])|(?:[:>]|:\*\*|\bis)[ \t]*(?={_KEYWORD})"""
    r"|(?<=[ \t])(?=(?-i:SELECT (?![a-z]+ [a-z]+ )[^\n]{0,500}\bFROM\b))",
    re.IGNORECASE,
)
_QUOTED_OR_COMMENT = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`\n]+`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)
_STATEMENT_END = re.compile(r";|\n[ \t]*```|</\w+>")
_CLAUSES = "select|from|where|group|order|having|limit|join|inner|left|right|full|cross|on|and|or|union"
_UNFINISHED = re.compile(rf"(?:[,(=+]|\b(?:{_CLAUSES}|by|as|distinct|when|then|else))\s*\Z", re.IGNORECASE)
_SENTENCE = re.compile(
    r"\n[ \t]*(?:#|\*\*|(?:[-*] |\d+\. )?(?:[A-Z][a-z]+|I|A)\b[^\n]*[.:!?][ \t]*$"
    rf"|(?!(?i:{_CLAUSES}|except|intersect|case|when|then|else|end|not)\b)[A-Z][a-z]+(?::\s|,? [a-z]+ [a-z]))"
    r"|\.(?=\s+[A-Z][a-z]|\s*\Z)",
    re.MULTILINE,
)

_LAST_SENTENCE = re.compile(r"(?:[^.!?\n]|\.(?=\w))*\W*\Z")
_CONCLUDES = re.compile(
    r"\b(?:final|corrected|revised|simplified|(?:complete|full) (?:sql|query)|together)\b", re.IGNORECASE
)
_ASIDE = re.compile(
    r"^\W*or\b|\b(?:alternative(?:ly)?|another way|equivalent(?:ly)?|for (?:example|instance)|"
    r"(?:can|could) also|if you|to (?:verify|test|check)|do not use|don't use)\b",
    re.IGNORECASE,
)
_MOST_STATEMENTS = 30  # a model that repeats itself may write thousands
_YES = re.compile(r"\W*yes\b", re.IGNORECASE)


class _Prominence(enum.IntEnum):
    WITHIN_A_LINE = 0
    OWN_LINES = 1
    BLOCK = 2


class _Candidate(NamedTuple):
    query: str
    prominence: _Prominence
    introduction: str  # the sentence before it, which is empty if it opens the reply
    cut_off: bool = False


def extract_query(reply: str) -> str:
    """The statement that a reader would take as the answer: bare, in prose, in a code block or in tags."""
    text = without_thinking(reply)
    text = next((inside for _, inside in reversed(_ANSWER.findall(text)) if inside.strip()), text)
    if not _LINE_START.match(text) and (fields := _JSON_FIELD.findall(text)):
        with contextlib.suppress(ValueError):
            text = json.loads(fields[-1], strict=False)
    answer = None
    for candidate in _find_candidates(text):
        if answer is None or _replaces(candidate, answer):
            answer = candidate
    if answer:
        return answer.query
    text = block[1] if (block := _BLOCK.search(text)) else text
    return text[: _statement_length(text, in_prose=False)].strip()


def _replaces(later: _Candidate, earlier: _Candidate) -> bool:
    """Replies work up to their answer. What follows it is an aside, or explains a part of it."""
    if _ASIDE.search(later.introduction):
        return earlier.prominence == _Prominence.WITHIN_A_LINE < later.prominence
    is_part = "".join(later.query.lower().split()) in "".join(earlier.query.lower().split())
    if _CONCLUDES.search(later.introduction):
        return not (is_part and (later.cut_off or later.prominence < earlier.prominence))
    if is_part or _CONCLUDES.search(earlier.introduction):
        return False
    if later.prominence != earlier.prominence:
        return later.prominence > earlier.prominence
    return not later.cut_off and bool(later.prominence == _Prominence.BLOCK or earlier.introduction)


def _find_candidates(text: str) -> Iterator[_Candidate]:
    position = 0
    for block in _BLOCK.finditer(text):
        if inside := list(_find_statements(block[1], in_prose=False)):
            before = text[position : block.start()]
            yield from _find_statements(before, in_prose=True)
            first, *others = inside
            introduction = f"{_last_sentence(before)} {first.introduction}"
            cut_off = not block[2] and ";" not in block[1]
            yield _Candidate(first.query, _Prominence.BLOCK, introduction, cut_off)
            yield from others
            position = block.end()
    yield from _find_statements(text[position:], in_prose=True)


def _find_statements(text: str, in_prose: bool) -> Iterator[_Candidate]:
    for _ in range(_MOST_STATEMENTS):
        own_line = _LINE_START.search(text)
        within = _WITHIN_A_LINE.search(text) if in_prose else None
        if within and not (own_line and own_line.start() <= within.end()):
            before, text, prominence = text[: within.end()], text[within.end() :], _Prominence.WITHIN_A_LINE
            enclosed = text.partition(within["mark"])[0] if within["mark"] else text
        elif own_line:
            before, text, prominence = (
                text[: own_line.start()],
                text[own_line.start() :],
                _Prominence.OWN_LINES,
            )
            enclosed = text
        else:
            return
        length = _statement_length(enclosed, in_prose)
        yield _Candidate(text[:length].strip(), prominence, _last_sentence(before))
        text = text[max(1, length) :]


def _statement_length(text: str, in_prose: bool) -> int:
    code = _QUOTED_OR_COMMENT.sub(lambda found: "_" * len(found[0]), text)
    if end := _STATEMENT_END.search(code):
        code = code[: end.start()]
    for sentence in _SENTENCE.finditer(code) if in_prose else ():
        if not _UNFINISHED.search(code, max(0, sentence.start() - 80), sentence.start()):
            return sentence.start()
    return len(code)


def _last_sentence(text: str) -> str:
    found = _LAST_SENTENCE.search(text[-200:])
    return found[0].strip() if found else ""


def approves(review: str) -> bool:
    """Anything but a leading "yes" asks for a rewrite."""
    return _YES.match(review) is not None


def without_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2].strip()
