import contextlib
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etude import DataError
from etude.data import read_demonstrations, read_tasks, require_fields

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Olá"}
PIECES = [*'{}[]:,;|"\\\n\r\t 1a\ufeff\0', '"a":', '{"a":1}', "NaN", "1e999", "\\ud800", "sep=", "Total"]
PIECES += ['{"messages":', json.dumps(USER), json.dumps(ASSISTANT)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.jsonl", "Did you mean train.jsonl"),
        ("data\\train.jsonl", "with / in place of"),
        ("absent/train.jsonl", "no such file"),
        pytest.param("x" * 5000, "no such file", id="over-long"),
        (".", "a folder"),
        ("tasks.xls", "unknown format"),
        ("shards/*.jsonl", "no file matches this pattern"),
    ],
)
def test_a_wrong_path_is_explained(tmp_path, name, message):
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "tasks.xls").touch()
    with pytest.raises(DataError, match=message):
        read_tasks(tmp_path / name)


def test_a_hidden_field_must_be_in_some_task():
    tasks = [{"question": "q"}, {"question": "q", "answer": 1, "meta": {"gold": 1}}]
    require_fields(tasks, ["answer"], "t.jsonl")
    with pytest.raises(DataError) as raised:
        require_fields(tasks, ["Anwser", "meta.gold", "zzz"], "t.jsonl")
    misspelt, nested, unknown = str(raised.value).splitlines()
    assert misspelt.startswith("t.jsonl: ")
    assert misspelt.endswith("Did you mean 'answer'?")
    assert nested.endswith("name 'meta'.")
    assert unknown.endswith("question, answer, meta.")


def assert_tasks_or_our_error(path, content):
    path.write_bytes(content)
    with contextlib.suppress(DataError):
        tasks = read_tasks(path)
        assert json.loads(json.dumps(tasks, allow_nan=False, ensure_ascii=False).encode()) == tasks
        read_demonstrations(path)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv"])
@settings(max_examples=200)
@given(st.binary() | st.lists(st.sampled_from(PIECES), min_size=3).map("".join).map(str.encode))
def test_any_text_gives_tasks_or_our_error(tmp_path_factory, suffix, content):
    assert_tasks_or_our_error(tmp_path_factory.getbasetemp() / f"fuzzed.{suffix}", content)


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 10_000), st.integers(0, 255), min_size=1, max_size=3))
def test_damaged_parquet_gives_tasks_or_our_error(tmp_path_factory, damage):
    whole = io.BytesIO()
    columns = {"messages": [[USER, ASSISTANT]], "day": pa.array([1], pa.date32()), "weight": [0.5]}
    pq.write_table(pa.table(columns), whole, compression="none")
    content = bytearray(whole.getvalue())
    for position, byte in damage.items():
        content[position % len(content)] = byte
    assert_tasks_or_our_error(tmp_path_factory.getbasetemp() / "fuzzed.parquet", content)
