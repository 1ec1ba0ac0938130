"""Reads a query or a verdict out of a model's reply."""

import re
import sqlite3

# A reply that ran out of tokens leaves its fence open.
_FENCED = re.compile(r"```(?:(?:sqlite3?|sql)\b)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_NAME = r"""(?:\w+\b|"[^"]*"|'[^']*'|`[^`]*`|\[[^\]]*\])"""
_GAP = r"(?:\s|--[^\n]*\n|/\*[^*]*\*/)*"
# Prose starts with "With" too.
_WITH = _GAP.join(
    [
        r"with\b",
        rf"(?:recursive\b{_GAP})?{_NAME}",
        rf"(?:\([^()]*\){_GAP})?as",
        r"(?:(?:not\s+)?materialized\s*)?\(",
    ]
)
_QUERY_START = re.compile(rf"^[ \t]*(?:select\b|{_WITH})", re.IGNORECASE | re.MULTILINE)
_YES = re.compile(r"\W*yes\b", re.IGNORECASE)


def extract_query(reply: str) -> str:
    """The first statement of a reply, which may be bare, follow some lines of prose, or be in a fence."""
    text = without_thinking(reply)
    text = next((block for block in _FENCED.findall(text) if _QUERY_START.search(block)), text)
    if start := _QUERY_START.search(text):
        text = text[start.start() :].partition("\n```")[0]
    for semicolon in re.finditer(";", text):
        if sqlite3.complete_statement(text[: semicolon.end()].replace("\0", " ")):
            return text[: semicolon.start()].strip()
    return text.strip()


def approves(review: str) -> bool:
    """Anything but a leading "yes" asks for a rewrite."""
    return _YES.match(review) is not None


def without_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2].strip()
