"""Reads CSV and TSV. Column names become lower_snake_case, and cells stay text."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from etude.data.files import read_text
from etude.data.table_layout import Layout, QuoteError, Row, find_layout
from etude.errors import DataError
from etude.records import Task

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


def read_table(path: Path) -> list[tuple[int, Task]]:
    """Each task, with the line that it starts on."""
    text = read_text(path).removesuffix("\x1a")  # the end-of-file mark of Windows' `copy`
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a zero byte, so this is not a text file. Save it as UTF-8.")
    layout = find_layout(text, path)
    try:
        return list(_read(text, layout, path))
    except QuoteError as error:
        if layout.separator == "\t" and not error.never_closed:
            # Spreadsheets quote TSV cells, but most programs write them bare, quotes and all.
            with contextlib.suppress(DataError):
                return list(_read(text, replace(layout, quoted=False), path))
        cause = "a quote is never closed" if error.never_closed else "text follows a closing quote"
        raise DataError(
            f'{path}, line {error.line}: {cause}. Put the whole cell in "quotes", and double those inside it.'
        ) from None


def _read(text: str, layout: Layout, path: Path) -> Iterator[tuple[int, Task]]:
    rows = layout.rows(text)
    if (header := next(rows, None)) is None:
        return
    columns = _name_columns(header, path)
    named = set(columns.values())
    width = max(named) + 1
    row = header
    for row in rows:
        if row.cells == header.cells and len(columns) > 1:  # where two files were joined
            continue
        if len(row.cells) < width or "".join(row.cells[len(header.cells) :]).strip():
            raise DataError(
                f"{path}, line {row.line}: the header on line {header.line} has {width} cells, and this "
                f"row {len(row.cells)}. Give each row every cell, and quote those that hold "
                f"{layout.separator!r} or a line break."
            )
        if len(row.cells) > len(named):
            _check_unnamed_cells(row, named, path)
        yield row.line, {name: row.cells[index] for name, index in columns.items()}
    if _TOTAL.fullmatch(row.filled[0]) and len(row.filled) < len(columns):
        raise DataError(
            f"{path}, line {row.line}: this looks like a total, not a task. Remove it, or fill its cells."
        )


def _name_columns(header: Row, path: Path) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, cell in enumerate(header.cells):
        name = "_".join(cell.lower().split())
        if name in columns:
            raise DataError(f"{path}, line {header.line}: two columns are named {name!r}. Rename one.")
        if name:
            columns[name] = index
    return columns


def _check_unnamed_cells(row: Row, named: set[int], path: Path) -> None:
    for index, cell in enumerate(row.cells):
        is_row_number = index == 0 and cell.isdigit()  # as pandas and R write
        if index not in named and cell.strip() and not is_row_number:
            raise DataError(
                f"{path}, line {row.line}: column {index + 1} holds {cell[:40]!r} but has no name. "
                "Name it in the header."
            )
