"""Warm-start conversations for each role that the agent will use, in the agent's own prompts."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from etude.recipes.sql.data.mistakes import (
    Mistake,
    list_linking_mistakes,
    list_mistakes,
    sample_mistakes,
    tidy,
)
from etude.recipes.sql.data.renaming import renamed_demonstrations
from etude.recipes.sql.data.restyle import restyle
from etude.recipes.sql.data.sources import Record
from etude.recipes.sql.execution import QueryResult, dialect_of, run_query
from etude.recipes.sql.linking.catalog import read_catalog
from etude.recipes.sql.linking.selection import catalog_for, finds_tables
from etude.recipes.sql.matching import ResultMatcher
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import (
    PREVIEW_ROWS,
    Messages,
    check_prompt,
    describe,
    find_advice,
    rewrite_prompt,
    with_evidence,
    write_prompt,
)
from etude.recipes.sql.schema import read_tables

_MISTAKE_CPU_SECONDS = 0.5  # an edit can turn a join into a cross join, which is not worth waiting for


@dataclass(frozen=True)
class DemonstrationPlan:
    max_tasks: int | None = None
    """Most tasks to demonstrate."""
    unseen_share: float = 0.0
    """Share of the databases (or, with only one, of the gold queries) that is left for RL to learn on."""
    repair_every: int = 3
    """One task in this many also shows a mistake being checked and rewritten."""


def make_demonstrations(
    records: list[Record], options: SqlOptions, plan: DemonstrationPlan, seed: int, bird: bool = False
) -> list[dict[str, Messages]]:
    rng = random.Random(seed)
    answer = functools.cache(functools.partial(_answer, options))  # Spider asks most things twice
    rows = []
    for index, record in enumerate(_choose(records, plan, rng)):
        assert record.database
        if not is_answerable(record, options):  # it would teach the model to make names up
            continue
        asked = _asked(record)
        schema, question = describe(record.database, asked, options)
        matcher = ResultMatcher(record.database, keep_distinct=True, bird=bird)
        gold = answer(matcher, record.query)
        dialect = dialect_of(record.database)
        calls = [(write_prompt(schema, question, dialect), gold)]
        if options.max_turns > 1 and index % plan.repair_every == 0:
            calls += _repair(matcher, schema, question, gold, options, rng)
        if options.prompts == "linked" and dialect == "SQLite":  # the renamed tables are made in SQLite
            calls += renamed_demonstrations(
                catalog_for(record.database, asked, options.max_columns), asked, gold, options, rng
            )
        rows += [{"messages": [*prompt, {"role": "assistant", "content": reply}]} for prompt, reply in calls]
    return rows


def is_answerable(record: Record, options: SqlOptions) -> bool:
    """Whether the agent is shown the tables of its gold query."""
    assert record.database
    return finds_tables(record.database, _asked(record), record.query, options.max_columns)


def _asked(record: Record) -> str:
    return with_evidence(record.question, record.other_fields.get("evidence"))


def _answer(options: SqlOptions, matcher: ResultMatcher, query: str) -> str:
    gold = tidy(matcher.as_run(query))
    if dialect_of(matcher.database) != "SQLite" and gold != query and not matcher.judge(query, gold).matches:
        return query  # it has a kind of string that `tidy` does not know
    if options.prompts == "linked":
        restyled = restyle(gold, read_catalog(matcher.database))
        if matcher.judge(gold, restyled).matches:
            return restyled
    return gold


def _choose(records: list[Record], plan: DemonstrationPlan, rng: random.Random) -> list[Record]:
    one_database = len({record.database for record in records}) == 1
    keys = [record.query if one_database else record.db_id for record in records]
    distinct = list(dict.fromkeys(keys))
    unseen = set(rng.sample(distinct, min(round(plan.unseen_share * len(distinct)), len(distinct) - 1)))
    shown = [record for record, key in zip(records, keys, strict=True) if key not in unseen]
    rng.shuffle(shown)
    return shown[: plan.max_tasks]


def _repair(
    matcher: ResultMatcher, schema: str, question: str, gold: str, options: SqlOptions, rng: random.Random
) -> Iterator[tuple[Messages, str]]:
    found = _find_mistake(matcher, gold, options, rng)
    if found is None:
        return
    mistake, result = found
    database, dialect, review = matcher.database, dialect_of(matcher.database), ""
    if options.check == "model":
        review = f"no, {mistake.reason}"
        if (right := run_query(database, gold, PREVIEW_ROWS)).columns:  # BIRD allows a gold query more time
            yield check_prompt(schema, question, gold, right, dialect), "yes"
        yield check_prompt(schema, question, mistake.query, result, dialect), review
    advice = find_advice(database, mistake.query, result, options)
    yield rewrite_prompt(schema, question, mistake.query, result, review, advice, dialect), gold


def _find_mistake(
    matcher: ResultMatcher, gold: str, options: SqlOptions, rng: random.Random
) -> tuple[Mistake, QueryResult] | None:
    """A mistake that would reach `rewrite`: without the model's check, only one that fails to run does."""
    database = matcher.database
    slips = list_linking_mistakes(gold, read_catalog(database)) if options.prompts == "linked" else ()
    for mistake in sample_mistakes([*list_mistakes(gold, read_tables(database)), *slips], rng):
        result = run_query(database, mistake.query, PREVIEW_ROWS, _MISTAKE_CPU_SECONDS)
        if result.hit_limit:
            continue
        if result.error is not None or (
            options.check == "model" and not matcher.judge(gold, mistake.query).matches
        ):
            return mistake, result
    return None
