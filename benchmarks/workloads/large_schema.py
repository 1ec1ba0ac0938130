"""How often the SQL agent is shown every table of the gold query, on Spider's databases merged into one."""

import contextlib
import json
import sqlite3
import statistics
import sys
import time

from etude.recipes.sql.linking.selection import select_tables
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import describe
from etude.recipes.sql.schema import describe_schema, read_tables

SPLITS = {"train": "train_spider.json", "dev": "dev.json"}  # tune on the first only
MAX_COLUMNS = (SqlOptions().max_columns, 100)


def quote(name):
    return '"' + name.replace('"', '""') + '"'


def merge(spider, merged):
    """Returns each table's new name. One that is taken gets a number, which does not tell its origin."""
    names, taken = {}, set()
    with contextlib.closing(sqlite3.connect(merged, uri=True, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        for path in sorted(spider.resolve().glob("database/*/*.sqlite")):
            tables = read_tables(path)
            for table in tables:
                numbered = (f"{table.name}_{number}" for number in range(2, len(taken) + 3))
                new = next(name for name in (table.name, *numbered) if name.lower() not in taken)
                names[path.stem, table.name.lower()] = new
                taken.add(new.lower())
            renamed = {table.identifier: quote(names[path.stem, table.name.lower()]) for table in tables}
            connection.execute("ATTACH ? AS source", [f"{path.as_uri()}?mode=ro"])
            for table in tables:
                new = renamed[table.identifier]
                connection.execute(f"CREATE TABLE {new} ({', '.join(definition(table, renamed))})")
                connection.execute(f"INSERT OR IGNORE INTO {new} SELECT * FROM source.{table.identifier}")
            connection.execute("DETACH source")
    return names


def definition(table, renamed):
    yield from map(quote, table.columns.values())
    if table.primary_key:
        yield f"PRIMARY KEY ({', '.join(table.primary_key)})"
    for column, parent, target in table.foreign_keys:
        if parent in renamed:
            yield f"FOREIGN KEY ({column}) REFERENCES {renamed[parent]}" + (target and f" ({target})")


def tables_read(path, query):
    """As SQLite itself reports them. None if the database is missing or the query does not compile."""
    found = set()

    def note(action, table, *_):
        found.update([table.lower()] if action == sqlite3.SQLITE_READ else [])
        return sqlite3.SQLITE_OK

    try:
        with contextlib.closing(
            sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        ) as connection:
            connection.set_authorizer(note)
            connection.execute(f"EXPLAIN {query}")
    except sqlite3.Error:
        return None
    return found


def read_questions(spider, file, merged, names):
    identifiers = {table.name: table.identifier for table in read_tables(merged)}
    for row in json.loads((spider / file).read_text(encoding="utf-8")):
        db_id = row["db_id"]
        if tables := tables_read(spider / "database" / db_id / f"{db_id}.sqlite", row["query"]):
            yield row["question"], {identifiers[names[db_id, table]] for table in tables}


def run(arguments):
    if not arguments.spider:
        sys.exit("large_schema needs --spider.")
    merged = arguments.scratch / "merged.sqlite"
    names = merge(arguments.spider, merged)
    started = time.process_time()
    describe(merged, "", SqlOptions())
    result = {
        "first_question_cpu_s": time.process_time() - started,
        "tables": len(names),
        "columns": sum(len(table.columns) for table in read_tables(merged)),
        "whole_schema_chars": len(describe_schema(merged)),
    }
    for split, file in SPLITS.items():
        questions = list(read_questions(arguments.spider, file, merged, names))
        result[split] = {"questions": len(questions)}
        for limit in MAX_COLUMNS:
            started = time.process_time()
            shown = [select_tables(merged, question, limit) for question, _ in questions]
            result[split][f"max_columns={limit}"] = {
                "question_cpu_s": (time.process_time() - started) / len(questions),
                "all_tables_shown": statistics.mean(
                    needed <= tables for (_, needed), tables in zip(questions, shown, strict=True)
                ),
                "tables_shown": statistics.mean(map(len, shown)),
            }
    return result
