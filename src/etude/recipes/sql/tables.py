"""Whether two query results are the same table, whatever the order of their columns."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

Line = tuple[Any, ...]  # a row or a column


class _Labelled(NamedTuple):
    """A table whose lines have labels. A line can only pair with one of the same label in the other table."""

    rows: Sequence[Line]
    columns: Sequence[Line]
    row_labels: list[int]
    column_labels: list[int]


def same_table(left: Sequence[Line], right: Sequence[Line], ordered: bool) -> bool:
    """Whether some order of `right`'s columns gives `left`'s rows: as a list if `ordered`, else as a bag."""
    if ordered:
        return Counter(zip(*left, strict=True)) == Counter(zip(*right, strict=True))
    return Counter(left) == Counter(right) or _can_pair(_label(left), _label(right))


def _label(rows: Sequence[Line]) -> _Labelled:
    copies = Counter(zip(*rows, strict=True))  # equal columns are interchangeable, so they count as one
    return _Labelled(list(zip(*copies, strict=True)), list(copies), [0] * len(rows), list(copies.values()))


def _relabel(
    lines: Iterable[Line], labels: list[int], crossing_labels: list[int], names: dict[Hashable, int]
) -> list[int]:
    return [
        names.setdefault(
            (label, frozenset(Counter(zip(crossing_labels, line, strict=True)).items())), len(names)
        )
        for label, line in zip(labels, lines, strict=True)
    ]


def _refine(table: _Labelled, names: dict[Hashable, int]) -> _Labelled:
    """Splits each label by what its lines hold, and in which kinds of crossing line."""
    column_labels = _relabel(table.columns, table.column_labels, table.row_labels, names)
    row_labels = _relabel(table.rows, table.row_labels, column_labels, names)
    return table._replace(row_labels=row_labels, column_labels=column_labels)


def _single_out(table: _Labelled, column: int) -> _Labelled:
    labels = table.column_labels
    return table._replace(column_labels=[*labels[:column], -1, *labels[column + 1 :]])


def _can_pair(left: _Labelled, right: _Labelled) -> bool:
    """Colour refinement. A pairing is guessed only among columns that nothing in the data tells apart."""
    previous_kinds = None
    while True:
        names: dict[Hashable, int] = {}
        left, right = _refine(left, names), _refine(right, names)
        columns, rows = Counter(left.column_labels), Counter(left.row_labels)
        if columns != Counter(right.column_labels) or rows != Counter(right.row_labels):
            return False
        if len(columns) == len(left.columns):
            return True
        if len(columns) + len(rows) == previous_kinds:
            break
        previous_kinds = len(columns) + len(rows)
    [(tied, _)] = columns.most_common(1)
    left = _single_out(left, left.column_labels.index(tied))
    candidates = (column for column, label in enumerate(right.column_labels) if label == tied)
    return any(_can_pair(left, _single_out(right, column)) for column in candidates)
