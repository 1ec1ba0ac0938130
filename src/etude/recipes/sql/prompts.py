"""What each role is told. Text goes from most shared to least, so that shared tokens are computed once.

An earlier query is quoted in the user's message and is not an assistant turn, because a warm start
learns every assistant turn and would learn the mistake.
"""

from decimal import Decimal
from pathlib import Path

from etude.recipes.sql.execution import QueryResult, SqlDialect
from etude.recipes.sql.linking.advice import advise
from etude.recipes.sql.linking.description import describe_linked
from etude.recipes.sql.linking.selection import catalog_for, is_large, select_tables
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.schema import describe_schema, read_tables

PREVIEW_ROWS = 3
_MAX_CELL_CHARS = 40
_MAX_FEEDBACK_CHARS = 300

Messages = list[dict[str, str]]


def describe(
    database: str | Path, question: str, options: SqlOptions, evidence: object = None
) -> tuple[str, str]:
    """The schema and the question with its evidence, as every role is shown them."""
    question = with_evidence(question, evidence)
    if options.prompts == "linked":
        return describe_linked(catalog_for(database, question, options.max_columns), question)
    if is_large(database, options.max_columns):
        shown = select_tables(database, question, options.max_columns)
        return "\n".join(table.line for table in read_tables(database) if table.identifier in shown), question
    return describe_schema(database), question


def with_evidence(question: str, evidence: object) -> str:
    """Evidence is BIRD's word for what one must know to answer, such as the meaning of a code."""
    text = "" if evidence is None else str(evidence).strip()
    return f"{question}\nEvidence: {text}" if text else question


def find_advice(database: str | Path, query: str, result: QueryResult, options: SqlOptions) -> str | None:
    """Advice on the query's error, which may be empty. None with no error, or with plain prompts."""
    if options.prompts == "linked" and result.error is not None:
        return advise(catalog_for(database, query, options.max_columns), query, result.error)
    return None


def write_prompt(schema: str, question: str, dialect: SqlDialect = "SQLite") -> Messages:
    return _prompt(dialect, schema, question)


def check_prompt(
    schema: str, question: str, query: str, result: QueryResult, dialect: SqlDialect = "SQLite"
) -> Messages:
    request = 'Is it right? Say "yes", or "no" and why.'
    return _prompt(dialect, schema, question, *_attempt(query, result), request)


def rewrite_prompt(
    schema: str,
    question: str,
    query: str,
    result: QueryResult,
    review: str = "",
    advice: str | None = None,
    dialect: SqlDialect = "SQLite",
) -> Messages:
    """Advice takes the place of the failed query, which a tiny model would only copy."""
    quote, feedback = _attempt(query, result)
    lines = [quote, feedback] if advice is None else [feedback, advice]
    lines += [f"Review: {review}"] if review else []
    return _prompt(dialect, schema, question, *filter(None, lines), "Write a corrected query.")


def _prompt(dialect: SqlDialect, schema: str, *lines: str) -> Messages:
    return [
        {"role": "system", "content": f"Answer with one {dialect} query. Tables:\n{schema}"},
        {"role": "user", "content": "\n".join(lines)},
    ]


def _attempt(query: str, result: QueryResult) -> list[str]:
    return [f"Query: {query}", _shorten(_feedback(result), _MAX_FEEDBACK_CHARS)]


def _feedback(result: QueryResult) -> str:
    if result.error is not None:
        return f"Error: {result.error}"
    if not result.columns:
        return "Error: no query"
    rows = "; ".join(", ".join(map(_cell, row)) for row in result.rows[:PREVIEW_ROWS])
    count = "1 row" if result.row_count == 1 else f"{result.row_count} rows"
    return f"{count}: {rows}" if rows else count


def _cell(value: object) -> str:
    return _shorten(_literal(value), _MAX_CELL_CHARS)


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value[:_MAX_CELL_CHARS]))}]"
    return "NULL" if value is None else f"{value:f}" if isinstance(value, Decimal) else repr(value)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."
