import gzip
import hashlib
import json
import lzma

import pytest

from etude import DataError, read_tasks
from etude.data import files, read_demonstrations
from etude.store.identity import fingerprint_rows

TASKS = [{"q": "é"}, {"q": "b"}]
LINES = "".join(json.dumps(task) + "\n" for task in TASKS)
PACKED = gzip.compress(LINES.encode(), mtime=0)  # it is in test ids, which all workers must agree on


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix.lower() == ".gz" else text.encode())
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [("t.jsonl.gz", LINES), ("t.JSON.GZ", json.dumps(TASKS)), ("t.csv.gz", "\ufeffq\r\né\r\nb\r\n")],
)
def test_a_gzipped_file_is_read_as_its_content_is(tmp_path, name, text):
    assert read_tasks(write(tmp_path / name, text)) == TASKS


@pytest.mark.parametrize("content", [PACKED[:-9], PACKED[:12] + b"\xff" * 40, LINES.encode()])
def test_damaged_gzip_is_refused_whole(tmp_path, content):
    (tmp_path / "t.jsonl.gz").write_bytes(content)
    with pytest.raises(DataError, match="not readable as gzip"):
        read_tasks(tmp_path / "t.jsonl.gz")


def test_xz_is_read_and_refused_if_it_is_cut(tmp_path):
    (tmp_path / "t.JSONL.XZ").write_bytes(packed := lzma.compress(b'{"a": 1}'))
    assert read_tasks(tmp_path / "t.JSONL.XZ") == [{"a": 1}]
    for content in (packed[:-9], b'{"a": 1} is not packed'):
        (tmp_path / "t.JSONL.XZ").write_bytes(content)
        with pytest.raises(DataError, match="not readable as xz"):
            read_tasks(tmp_path / "t.JSONL.XZ")


def test_the_limit_counts_every_member_of_a_gzip_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2 * len(LINES))
    (path := tmp_path / "t.jsonl.gz").write_bytes(PACKED * 2)
    assert read_tasks(path) == TASKS * 2
    path.write_bytes(PACKED * 3)
    with pytest.raises(DataError, match="unpacks to more than"):
        read_tasks(path)


def test_a_list_keeps_its_order_and_a_pattern_sorts_its_matches(tmp_path):
    folder = tmp_path / "data [old]"
    for name in ("b.jsonl", "a.jsonl", "more/c.jsonl", ".hidden.jsonl", "z[1].jsonl"):
        write(folder / name, json.dumps({"q": name[:-6]}))
    last = write(folder / "last.csv.gz", "q\nlast\n")

    def names(path):
        return " ".join(task["q"] for task in read_tasks(path))

    assert names([last, str(folder / "?.jsonl")]) == "last a b"
    assert names(folder / "**/*.jsonl") == "a b more/c z[1]"
    assert names(folder / "z[1].jsonl") == "z[1]"


def test_a_mistake_among_several_files_names_its_file(tmp_path):
    good = write(tmp_path / "a.jsonl", LINES)
    for other, message in [
        (write(tmp_path / "b.jsonl", ""), "b.jsonl: it holds no tasks"),
        (write(tmp_path / "c.jsonl.gz", LINES + "{"), "c.jsonl.gz, line 3: not valid JSON"),
        (tmp_path / "*.csv", r"\*.csv: no file matches"),
    ]:
        with pytest.raises(DataError, match=message):
            read_tasks([good, other])
    with pytest.raises(DataError, match="list of files is empty"):
        read_tasks([])


def test_demonstrations_may_be_in_several_files(tmp_path):
    chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": name}] for name in "ab"]
    for name, messages in zip("ab", chats, strict=True):
        write(tmp_path / f"{name}.jsonl.gz", json.dumps({"messages": messages}))
    assert read_demonstrations(tmp_path / "*.gz").contents == chats


def test_the_fingerprint_is_that_of_the_rows_however_they_are_split(tmp_path):
    whole = write(tmp_path / "t.jsonl", LINES)
    parts = [write(tmp_path / f"{n}.jsonl.gz", line) for n, line in enumerate(LINES.splitlines())]
    stored = hashlib.sha256(b'{"q": "\\u00e9"}{"q": "b"}').hexdigest()
    assert fingerprint_rows(whole, read_tasks(whole)) == {"name": str(whole), "fingerprint": stored}
    assert fingerprint_rows(parts, read_tasks(parts))["fingerprint"] == stored
