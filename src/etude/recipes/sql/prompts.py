"""What each role is told. Text goes from most shared to least, so that shared tokens are computed once.

An earlier query is quoted in the user's message and is not an assistant turn, because a warm start
learns every assistant turn and would learn the mistake.
"""

from etude.recipes.sql.execution import QueryResult

PREVIEW_ROWS = 3
_MAX_CELL_CHARS = 40
_MAX_FEEDBACK_CHARS = 300

Messages = list[dict[str, str]]


def write_prompt(schema: str, question: str) -> Messages:
    return _prompt(schema, question)


def check_prompt(schema: str, question: str, query: str, result: QueryResult) -> Messages:
    return _prompt(schema, question, *_attempt(query, result), 'Is it right? Say "yes", or "no" and why.')


def rewrite_prompt(schema: str, question: str, query: str, result: QueryResult, review: str = "") -> Messages:
    notes = [f"Review: {review}"] if review else []
    return _prompt(schema, question, *_attempt(query, result), *notes, "Write a corrected query.")


def _prompt(schema: str, *lines: str) -> Messages:
    return [
        {"role": "system", "content": f"Answer with one SQLite query. Tables:\n{schema}"},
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
    return "NULL" if value is None else _shorten(repr(value), _MAX_CELL_CHARS)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."
