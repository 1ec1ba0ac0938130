"""Makes tasks from a log of queries, by having a model write the question that each query answers."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sqlparse import tokens
from sqlparse.lexer import tokenize

from etude import DataError
from etude.recipes.sql.data.mistakes import tidy
from etude.recipes.sql.data.screening import check_gold
from etude.recipes.sql.data.sources import Problem, RecordSplits, hold_out, own_records, read_rows
from etude.recipes.sql.linking.selection import tables_named
from etude.recipes.sql.prompts import Messages
from etude.recipes.sql.replies import without_thinking
from etude.recipes.sql.schema import read_tables, require_tables

MODEL_LABELLED = "model-labelled"

_SERVER_ENTRY = re.compile(
    r"^[^\t\n]*?\bLOG:  (?:duration: \S+ ms  )?(?:statement|execute [^:\n]*): (.*(?:\n\t.*)*)", re.MULTILINE
)
_STATEMENTS = {"select", "with", "insert", "update", "delete", "create", "drop", "alter", "explain"}
_STATEMENTS |= {"begin", "commit", "rollback", "show", "pragma", "vacuum"}
_LEADS_TO_A_STATEMENT = {"with", "insert", "explain", "as", "union", "union all", "except", "intersect"}
_LEADS_TO_A_NAME = {
    ",",
    "select",
    "distinct",
    "from",
    "join",
    "on",
    "where",
    "and",
    "or",
    "order by",
    "group by",
}

_INSTRUCTIONS = (
    "Write the one question that the SQL query answers, in plain English, as a person who does not know SQL "
    "would ask it. Name every value, filter and order that the query uses. Reply with the question alone."
)
_EXAMPLES = {
    "Tables:\nship(id, name, port, tons)\nQuery: SELECT count(*) FROM ship WHERE port = 'Oslo'": (
        "How many ships are based in Oslo?"
    ),
    "Tables:\nfilm(id, title, year, gross)\nQuery: SELECT title FROM film WHERE year > 1990 "
    "ORDER BY gross DESC LIMIT 3": "What are the titles of the 3 highest-grossing films made after 1990?",
}
_DECORATION = re.compile(r"^[\s*#>-]*(?:question\**:)?[\s*]*|[\s*]+$", re.IGNORECASE)
_SQL = re.compile(r"```|\bSELECT\b|^(?i:select\b.*\bfrom\b.*[;=(])")
_COMPARED_TEXT = re.compile(r"(?:=|\bin\s*\(|',)\s*'([^\W\d_][^']{2,})(?=')", re.IGNORECASE)
_MAX_QUESTION_CHARS = 600
_SETS_A_PASSWORD = re.compile(r"\b(password\s+e?)'(?:[^']|'')*'", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class QueryLog:
    path: Path
    text: str | None
    """None if the file is a table, with the queries in one field."""
    writer: str
    ask_writer: Callable[[list[Messages]], list[str | Problem]]
    """Gives a reply for each prompt."""


def read_log(database: str | Path, log: QueryLog) -> RecordSplits:
    """Only queries that can be trained on are sent to the writer. A row that has a question keeps it."""
    require_tables(database)
    if log.text is None:
        rows = read_rows(log.path, ["query"])
    else:
        rows = [{"query": query} for query in split_log(log.text)]
    if not rows:
        raise DataError(f"{log.path} holds no queries. Give a file of SQL statements.")
    usable, left_out, seen = [], [], set()
    for record in own_records(database, log.path, rows):
        if not (isinstance(record.query, str) and (query := tidy(record.query))):
            problem: Problem | None = Problem("no query")
        else:
            problem = (
                Problem("repeated") if query in seen else check_gold(database, record.query, training=True)
            )
            seen.add(query)
        if problem:
            if isinstance(record.query, str):  # a server's log has its ALTER ROLE statements too
                record = dataclasses.replace(record, query=_SETS_A_PASSWORD.sub(r"\1'***'", record.query))
            left_out.append((record, problem))
        else:
            usable.append(record)

    unlabelled = [_prompt(database, record.query) for record in usable if not record.question]
    replies = iter(log.ask_writer(unlabelled) if unlabelled else [])
    labelled = []
    for record in usable:
        if record.question:
            labelled.append(record)
        elif isinstance(question := _read_question(next(replies)), Problem):
            left_out.append((record, question))
        else:
            fields = record.other_fields | {"question_source": MODEL_LABELLED, "writer": log.writer}
            if texts := [
                t for t in _COMPARED_TEXT.findall(record.query) if t.lower() not in question.lower()
            ]:
                fields["not_in_question"] = texts
            labelled.append(dataclasses.replace(record, question=question, other_fields=fields))
    return dataclasses.replace(hold_out(labelled), left_out=left_out)


def split_log(text: str) -> list[str]:
    """The statements of a file of SQL, or of PostgreSQL's own log."""
    entries = [entry.replace("\n\t", "\n") for entry in _SERVER_ENTRY.findall(text)]
    return [statement for entry in entries or [text] for statement in _split_statements(entry)]


def _split_statements(text: str) -> Iterator[str]:
    """A statement ends at a semicolon, or before a line that can only start another."""
    parts: list[str] = []
    depth, previous, starts_line, is_unfinished = 0, "", True, False
    for kind, token in tokenize(text):
        word = " ".join(token.lower().split())
        is_code = kind not in tokens.Whitespace and kind not in tokens.Comment
        starts_next = starts_line and depth == 0 and word in _STATEMENTS and not is_unfinished
        if parts and (word == ";" or (starts_next and previous not in _LEADS_TO_A_NAME)):
            yield "".join(parts).strip()
            parts, depth, is_unfinished = [], 0, False
        if word != ";" and (parts or is_code):
            parts.append(token)
        if depth == 0 and word in _STATEMENTS | _LEADS_TO_A_STATEMENT | {"from", "values"}:
            is_alias = word == "as" and parts[0].lower() != "create" and not is_unfinished
            is_unfinished = word in _LEADS_TO_A_STATEMENT and not is_alias
        depth += (word == "(") - (word == ")")
        previous = word if is_code else previous
        starts_line = token.endswith("\n") or (starts_line and not is_code)
    if parts:
        yield "".join(parts).strip()


def _prompt(database: str | Path, query: str) -> Messages:
    used = tables_named(database, query)
    lines = [table.line for table in read_tables(database) if table.identifier in used]
    turns = [("system", _INSTRUCTIONS)]
    for example, question in _EXAMPLES.items():
        turns += [("user", example), ("assistant", question)]
    turns.append(("user", "\n".join(["Tables:", *lines, f"Query: {query}"])))
    return [{"role": role, "content": content} for role, content in turns]


def _read_question(reply: str | Problem) -> str | Problem:
    """The first line that asks something, or else the first. SQL in it would give the answer away."""
    if isinstance(reply, Problem):
        return reply
    text = without_thinking(reply)
    lines = [_unquote(_DECORATION.sub("", line)) for line in text.splitlines()]
    lines = [line for line in lines if line and not line.endswith(":")]
    question = next((line for line in lines if line.endswith("?")), lines[0] if lines else "")
    if not question or len(question) > _MAX_QUESTION_CHARS or _SQL.search(question) or "<think>" in text:
        return Problem("no question written", f"the writer said: {reply[:_MAX_QUESTION_CHARS]}")
    return question


def _unquote(line: str) -> str:
    return line[1:-1] if line.startswith('"') and line.endswith('"') and line.count('"') == 2 else line
