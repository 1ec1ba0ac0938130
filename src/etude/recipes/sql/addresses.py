"""A database is named by a file's path or by a PostgreSQL URL. No message here repeats a password."""

import re
from pathlib import Path
from urllib.parse import unquote

from etude import DataError

_POSTGRESQL = ("postgresql://", "postgres://")
_OTHER_SERVER = re.compile(r"\w://|^postgres(?:ql)?:/|(?:^|[\s;])(?:host|dbname|password)\s*=", re.IGNORECASE)
# Wider than libpq's own reading, since a password with a bare / or @ would come back in its errors.
_IN_USER_PART = re.compile(r"://.*:.*@", re.DOTALL)
_IN_PARAMETERS = re.compile(r"(?:password|secret|_key)\s*=", re.IGNORECASE)


def is_url(database: str | Path) -> bool:
    return str(database).startswith(_POSTGRESQL)


def locate(database: str | Path, base: Path = Path()) -> str:
    """The URL, or the file's absolute path. The result is safe to store and to show."""
    text = str(database)
    if is_url(text):
        if _IN_USER_PART.search(text) or _IN_PARAMETERS.search(unquote(text)):
            raise DataError(
                "The database's URL holds a password, which would be stored with every task. Remove it, "
                "and put it in PGPASSWORD or ~/.pgpass. Write any @ outside the user's part as %40."
            )
        return text
    if _OTHER_SERVER.search(text):
        raise DataError(
            "The database is neither a file nor a PostgreSQL URL. "
            "Give a SQLite or DuckDB file's path, or postgresql://USER@HOST:PORT/NAME."
        )
    return str((base / database).absolute())


def short_name(database: str | Path) -> str:
    if is_url(database):
        return unquote(str(database).partition("?")[0].partition("://")[2].partition("/")[2]) or "postgresql"
    return Path(database).stem


def version_of(address: str) -> int:
    """When the file last changed. A server is taken to keep its schema while a command runs."""
    try:
        return 0 if is_url(address) else Path(address).stat().st_mtime_ns
    except OSError as error:
        raise unreadable(address, error.strerror) from error


def unreadable(address: str, cause: object) -> DataError:
    fix = (
        "Check the URL, that the server is running, and the password in PGPASSWORD or ~/.pgpass."
        if is_url(address)
        else "Check that it exists, is a SQLite or DuckDB file and is not being written."
    )
    return DataError(f"Cannot read the database {address}: {cause}. {fix}")
