import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etude import DataError
from etude.data import read_tasks


def read(folder, table, **options):
    pq.write_table(table, folder / "t.parquet", **options)
    return read_tasks(folder / "t.parquet")


def test_nested_tasks_of_differing_shapes_match_json_lines(tmp_path):
    shapes = [
        {"meta": {"tools": [{"name": "é", "args": {"n": 1}}, {"name": "b"}]}},
        {"meta": {"level": 0.25, "tools": []}, "tags": ["x", None]},
        {"done": False},
    ]
    tasks = [{"id": number, **shapes[number % 3]} for number in range(5000)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    from_parquet = read(tmp_path, pa.Table.from_struct_array(pa.array(tasks)), row_group_size=37)
    assert json.dumps(from_parquet, sort_keys=True) == json.dumps(tasks, sort_keys=True)
    assert from_parquet == read_tasks(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([datetime.date(2024, 3, 1)]), "2024-03-01"),
        (pa.array([datetime.datetime(2024, 3, 1, 9, 30)]), "2024-03-01T09:30:00"),
        (pa.array([datetime.timedelta(minutes=1.5)]), 90.0),
        (pa.array([decimal.Decimal("0.00000010")]), "0.00000010"),
        (pa.array(["é".encode()]), "é"),
        (pa.array([[float("nan"), 1.5]]), [None, 1.5]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [1, 2]),
        (pa.array([[(1, "a"), (2, None)]], pa.map_(pa.int8(), pa.string())), {"1": "a", "2": None}),
        (pa.array(["a"]).dictionary_encode(), "a"),
    ],
)
def test_other_types_become_json_values(tmp_path, column, expected):
    assert read(tmp_path, pa.table({"x": column, "__index_level_0__": [5]})) == [{"x": expected}]


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="needs pyarrow 19")
def test_a_json_column_keeps_its_nulls(tmp_path):
    assert read(tmp_path, pa.table({"x": pa.array(['{"a": null}'], pa.json_())})) == [{"x": {"a": None}}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([{"bytes": b"ok"}, {"bytes": b"\x89PNG"}], "row 2: in 'x', in 'bytes', the bytes are not UTF-8"),
        ([1.0, float("inf")], "row 2: in 'x', inf is not a finite number"),
    ],
)
def test_a_value_that_json_cannot_hold_is_named(tmp_path, values, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, pa.table({"x": values}))


def test_a_cut_file_is_refused(tmp_path):
    read(tmp_path, pa.table({"x": [1]}))
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-9])
    with pytest.raises(DataError, match="not readable as Parquet"):
        read_tasks(tmp_path / "t.parquet")
