import json

import pytest

from etude import DataError
from etude.data import read_tasks

TASKS = [
    {"Question": "北京\u2028はどこ", "meta": {"tags": ["a", None], "weight": 0.1}, "answer": 2**70},
    {"Question": " padded\r\n😀", "answer": None, "meta": [[], {}]},
]
LINES = [json.dumps(task, ensure_ascii=False) for task in TASKS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", "\n".join(LINES)),
        ("t.JSONL", "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n"),
        ("t.jsonl", "\n\ufeff".join(LINES)),
        ("t.json", "\n".join(LINES)),
        ("t.json", json.dumps(TASKS, indent=2)),
        ("t.jsonl", json.dumps(TASKS)),
    ],
    ids=["lines", "windows", "joined files", "lines as .json", "list", "list as .jsonl"],
)
def test_tasks_arrive_unchanged_however_they_were_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_tasks(tmp_path / name) == TASKS


def test_nan_is_null(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"a": [NaN]}')
    assert read_tasks(tmp_path / "t.jsonl") == [{"a": [None]}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "column 1 of line 4"),
        (b'{"a": "cut', "no closing quote"),
        (b"{'a': 1}", "double quotes"),
        (b'{"a": True}', "lower case"),
        (b'{"a": 1,}', "comma"),
        (b'{"a": "C:\\data"}', "backslash"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a": 1e999}', "not a finite number"),
        (b'{"a": -Infinity}', "not a finite number"),
        (b'{"a": "\\ud83d"}', "half of a character"),
        (b'{"a": "caf\xe9"}', "Save the file as UTF-8"),
        (b"[1, 2]", "a list, not an object"),
        (b'"text"', "text, not an object"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "5000 digits", id="long number"),
        pytest.param(b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "deep", id="deep"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "deep", id="deeper than the stack"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "t.jsonl").write_bytes(b'{"ok": 1}\r\n\r\n' + line + b'\r\n{"ok": 2}\r\n')
    with pytest.raises(DataError, match=f"t.jsonl, line 3: .*{cause}"):
        read_tasks(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"a": 1},\n{"a": 2},', "line 3: the list ends with no ]"),
        ('[\n{"a": 1},\n7]', "line 3: found a number"),
        ('{"data": [{"a": 1}]}', "one object, not a list"),
        ('[{"role": "user"}, {"role": "assistant"}]\n[{"role": "user"}]', "line 2: a second list"),
        ("[]", "no tasks"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_list_of_tasks_is_refused(tmp_path, text, cause):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_tasks(tmp_path / "t.json")
