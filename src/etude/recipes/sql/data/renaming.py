"""Augments demonstrations by renaming tables and columns, so that a tiny model cannot memorise the names."""

import contextlib
import random
import re
import sqlite3
from collections.abc import Iterator, Mapping

from etude.recipes.sql.data.mistakes import TOKEN, Mistake, list_linking_mistakes, sample_mistakes
from etude.recipes.sql.data.restyle import FUNCTIONS
from etude.recipes.sql.execution import QueryResult
from etude.recipes.sql.linking.advice import advise
from etude.recipes.sql.linking.catalog import Catalog, Join, Name
from etude.recipes.sql.linking.description import describe_linked
from etude.recipes.sql.linking.words import split_name, split_text
from etude.recipes.sql.options import SqlOptions
from etude.recipes.sql.prompts import Messages, rewrite_prompt, write_prompt
from etude.recipes.sql.schema.sqlite import spell

_WORDS_CHANGED = 0.4
_VAGUE_WORDS = split_text(
    "agent asset batch body cell data detail entity entry form info item label link main mark member node "
    "note object part party piece place point post record ref slot source spec tag term thing unit"
)

Renaming = Mapping[str, str]


def renamed_demonstrations(
    real: Catalog, question: str, gold: str, options: SqlOptions, rng: random.Random
) -> Iterator[tuple[Messages, str]]:
    """Prompts and replies. The renamed database has no rows, so only compile errors are shown."""
    renaming = _choose_renaming(real, rng)
    catalog, gold = _rename_catalog(real, renaming, question), _rename_query(gold, renaming)
    if _compile_error(catalog, gold):  # it could not be restyled
        return
    schema, question = describe_linked(catalog, question)
    yield write_prompt(schema, question), gold
    if options.max_turns == 1 or options.check == "model":
        return
    for _, query in sample_mistakes(
        [*_list_original_name_mistakes(gold, renaming), *list_linking_mistakes(gold, catalog)], rng
    ):
        if error := _compile_error(catalog, query):
            advice = advise(catalog, query, error)
            yield rewrite_prompt(schema, question, query, QueryResult(error=error), advice=advice), gold
            return


def _choose_renaming(catalog: Catalog, rng: random.Random) -> Renaming:
    """Maps old names to new ones. A word is changed in the same way in every name that has it."""
    taken = {part for name in catalog.words for part in name} | FUNCTIONS
    names = sorted(name for name in taken - FUNCTIONS if name.isidentifier())
    words = sorted({word for name in names for word in name.split("_") if word})
    changed = {word: _vary(word, rng) for word in words if rng.random() < _WORDS_CHANGED}
    glue = rng.choice(["_", "_", "_", ""])
    renaming = {}
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        for name in names:
            new = glue.join(changed.get(word, word) for word in name.split("_"))
            if new not in taken and spell(connection, new) == new:
                renaming[name] = new
                taken.add(new)
    return renaming


def _vary(word: str, rng: random.Random) -> str:
    vague = rng.choice(_VAGUE_WORDS)
    other_number = word.removesuffix("s") if word.endswith("s") else f"{word}s"
    shortened = [word[: rng.randint(3, 5)], word[0] + re.sub("[aeiou]", "", word[1:])[:3]]
    return rng.choice([*shortened, other_number, vague, f"{vague}_{word}", f"{word}_{vague}"]) or word


def _rename_query(restyled: str, renaming: Renaming) -> str:
    return "".join(renaming.get(token, token) for token in TOKEN.findall(restyled))


def _rename_catalog(real: Catalog, renaming: Renaming, question: str) -> Catalog:
    """The catalog under the new names, with only the cell values that occur in the question."""
    moved = {name: Name(*(renaming.get(part, part) for part in name)) for name in real.words}
    return Catalog(
        columns={
            moved[Name(table)].table: [moved[name] for name in real.columns[table]] for table in real.columns
        },
        words={
            new: split_name(new.column or new.table)
            if (old.column or old.table) in renaming
            else real.words[old]
            for old, new in moved.items()
        },
        joins=[Join(moved[child], moved[parent]) for child, parent in real.joins],
        values={
            run: [(moved[name], text) for name, text in cells]
            for run, cells in real.values_in(split_text(question)).items()
        },
        codes={moved[name]: codes for name, codes in real.codes.items()},
    )


def _list_original_name_mistakes(renamed: str, renaming: Renaming) -> Iterator[Mistake]:
    """The query with one real name back in it, which is the name that the question suggests."""
    tokens = set(TOKEN.findall(renamed))
    for old, new in renaming.items():
        if new in tokens:
            kind = "table" if f" {new}." in renamed else "column"
            yield Mistake(f"guessed {kind}", _rename_query(renamed, {new: old}))


def _compile_error(catalog: Catalog, query: str) -> str | None:
    """What SQLite says of the query on these tables, without running it."""
    tables = (
        f"CREATE TABLE {table} ({', '.join(name.column for name in names) or 'none'});"
        for table, names in catalog.columns.items()
        if table in query
    )
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.executescript("".join(tables))
            connection.execute(f"EXPLAIN {query}")
        except sqlite3.Error as error:
            return str(error)
    return None
