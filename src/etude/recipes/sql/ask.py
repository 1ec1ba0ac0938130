"""One question for the agent, with no gold query: its task, and the rows that its answer returns."""

from pathlib import Path
from typing import Any

from etude import ConfigError
from etude.recipes.sql.addresses import locate, short_name
from etude.recipes.sql.execution import QueryResult, run_query
from etude.recipes.sql.schema import require_tables

AGENT = "etude.recipes.sql.agent:solve"
SCORER = f"{__name__}:accept"


def make_task(database: str | Path, question: str) -> dict[str, Any]:
    if not question.strip():
        raise ConfigError("The question is empty. Put it in quotes after the database.")
    require_tables(database)
    return {"db_id": short_name(database), "database": locate(database), "question": question}


def accept(task: dict[str, Any], answer: object) -> float:
    """A placeholder scorer, since there is no gold query to compare the answer with."""
    return 0.0


def fetch_rows(database: str | Path, query: str, most: int) -> QueryResult:
    """Runs the query read-only, within the same limits as in training."""
    result = run_query(database, query, keep_rows=most)
    return result if result.error or result.columns else QueryResult(error="it holds no statement")
