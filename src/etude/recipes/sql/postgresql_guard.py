"""Refuses a query that could do more on a PostgreSQL server than read its tables.

A read-only transaction does not stop `pg_read_file`, `dblink` or `set_config`. The server's catalog says
which functions can have effects. The query is searched for their names as plain text, strings and comments
included, so that nothing depends on parsing it just as the server does.
"""

import re
from typing import Any

import psycopg

_ESCAPED_NAME = re.compile(r'u&"', re.IGNORECASE)
# `*_to_xml` and extensions' stable row sources, such as `crosstab`, run SQL that is given to them as text.
_REFUSED_NAMES = """
    SELECT proname::text, true FROM pg_proc JOIN pg_language AS language ON language.oid = prolang
    WHERE strpos(%(query)s, lower(proname::text COLLATE "C")) > 0
        AND (provolatile = 'v' OR proname ~ '^pg_|_to_xml'
            OR (provolatile = 's' AND proretset AND lanname = 'c'))
        AND prokind != 'p' AND prorettype != 'trigger'::regtype AND 'internal'::regtype != ALL(proargtypes)
        AND NOT (pronamespace = 'pg_catalog'::regnamespace AND proname = ANY(%(harmless)s))
    UNION SELECT relname::text, false FROM pg_class
    WHERE strpos(%(query)s, 'pg_') > 0 AND relname ~ '^_?pg_' AND strpos(%(query)s, relname) > 0
        AND relnamespace::regnamespace::text IN ('pg_catalog', 'pg_toast', 'information_schema')
    ORDER BY 2, 1
"""
_HARMLESS = ["clock_timestamp", "gen_random_uuid", "pg_typeof", "random", "random_normal", "timeofday"]
# Foreign tables, the tables that have one as a partition, and views that call such code as `dblink`.
_REACHING_OUT = """
    WITH RECURSIVE found(id) AS (
        SELECT ftrelid FROM pg_foreign_table
        UNION SELECT inhparent FROM pg_inherits JOIN found ON inhrelid = id
    )
    SELECT id FROM found
    UNION SELECT ev_class FROM pg_proc AS function
        JOIN pg_language AS language ON language.oid = prolang
        JOIN pg_depend ON refclassid = 'pg_proc'::regclass AND refobjid = function.oid
        JOIN pg_rewrite AS rule ON classid = 'pg_rewrite'::regclass AND objid = rule.oid
        JOIN pg_class AS view ON view.oid = ev_class AND relkind = 'v'
    WHERE provolatile = 'v' AND lanname NOT IN ('internal', 'sql', 'plpgsql')
"""
_LOCKED = (
    "SELECT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid() AND relation = ANY(%s::oid[])"
)


def find_refusal(connection: psycopg.Connection[tuple[Any, ...]], query: str) -> str | None:
    if _ESCAPED_NAME.search(query):
        return 'names written as U&"..." are not allowed'
    text = _fold(query)
    names = connection.execute(_REFUSED_NAMES, {"query": text, "harmless": _HARMLESS}).fetchall()
    for name, is_function in names:
        if is_function and _may_call(text, _fold(name)):
            return f"the function {name} is not allowed, as it may do more than read tables"
        if not is_function and re.search(_word(name), text):
            return f"the system catalog {name} is not allowed"
    if outside := [oid for (oid,) in connection.execute(_REACHING_OUT)]:
        # Preparing runs nothing, and locks every table that the query reads, through any depth of views.
        connection.execute(f"PREPARE probe AS {query}", binary=True)
        if found := connection.execute(_LOCKED, [outside]).fetchone():
            return f"{found[0]} is not allowed, as it reads from outside the database"
    return None


def _fold(text: str) -> str:
    return text.encode().lower().decode()


def _word(name: str) -> str:
    return rf'"?(?<![a-z_]){re.escape(name)}(?![a-z_])"?'


def _may_call(text: str, name: str) -> bool:
    """`f(x)` can also be written `x.f`, and a comment can stand on either side of the name."""
    word = _word(name)
    return re.search(rf"{word}\s*(?:\(|--|/\*)|\.\s*(?:(?:--|/\*).*)?{word}", text, re.DOTALL) is not None
