"""Images that tasks and demonstrations name or hold."""

import json
import pickle
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.images import as_url, image_file, image_part, image_url, text_part
from support.projects import write_rows

from etude import DataError, read_tasks
from etude.data import read_demonstrations
from etude.data.image_files import load_images
from etude.data.tasks import open_tasks
from etude.records import Call, Episode
from etude.store.episodes import as_json
from etude.store.identity import fingerprint_rows

A, B = image_url(0), as_url(image_file(1, format="JPEG"), "image/jpeg")
HELD = [{"bytes": image_file(0), "path": "a.png"}, {"bytes": image_file(1, format="JPEG"), "path": None}]
REPLY = {"role": "assistant", "content": "Two"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    for name, held in zip(("a.png", "pics/b é.jpg"), HELD, strict=True):
        (tmp_path / name).write_bytes(held["bytes"])
    (tmp_path / "cut.png").write_bytes(image_file()[:300])
    return tmp_path


def write(path, *rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
    else:
        write_rows(path, rows)
    return path


def test_named_and_held_images_make_the_same_tasks(folder):
    expected = [{"q": "a.png", "image": A, "pages": [B, A]}]
    files = [
        write(
            folder / "t.jsonl", {"q": "a.png", "image": "a.png", "pages": ["pics/b é.jpg", {"path": "a.png"}]}
        ),
        write(folder / "pics" / "t.jsonl", {"q": "a.png", "image": "../a.png", "pages": [B, A]}),
        write(folder / "t.parquet", {"q": "a.png", "image": HELD[0], "pages": HELD[::-1]}),
        write(
            folder / "u.parquet",
            {"q": "a.png", "image": image_file(0), "pages": [HELD[1], HELD[0] | {"bytes": None}]},
        ),
    ]
    assert [read_tasks(file, ["image", "pages"]) for file in files] == [expected] * 4
    assert read_tasks(files[2]) == expected
    prints = {fingerprint_rows(file, open_tasks(file, ["image", "pages"]))["fingerprint"] for file in files}
    assert len(prints) == 1


def test_a_name_stays_a_name_unless_its_field_is_listed(folder):
    row = {"image": "a.png", "file": {"path": "a.png"}}
    assert read_tasks(write(folder / "t.jsonl", row)) == read_tasks(write(folder / "t.parquet", row)) == [row]
    (folder / "t.csv").write_text("Question,Image\nWhat?,a.png\nWhy?,\n")
    assert [task["image"] for task in read_tasks(folder / "t.csv", ["image"])] == [A, ""]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "A.png"}, "line 2.*no such file. Did you mean a.png"),
        ({"image": "pics\\b é.jpg"}, "line 2.*with / in place of"),
        ({"image": "pics"}, "line 2.*this is a folder"),
        ({"image": "cut.png"}, "line 2.*cut.png.*cut short"),
        ({"image": "t.jsonl"}, "line 2.*not a PNG, JPEG, WebP or GIF"),
        ({"image": "a\0.png"}, "line 2.*no such file"),
        ({"image": "http://127.0.0.1/a.png"}, "line 2, 'image'.*fetches no URL"),
        ({"image": A[:-99]}, "line 2, 'image'.*not valid Base64"),
        ({"image": A.partition(",")[2]}, "line 2, 'image': The image is Base64 with no header"),
        ({"image": [7]}, "line 2, 'image': 7 is no image"),
        ({"imgae": "a.png"}, "data.images names 'image'.*Did you mean 'imgae'"),
    ],
)
def test_a_bad_image_stops_the_reading_and_is_named(folder, row, message):
    with pytest.raises(DataError, match=message):
        open_tasks(write(folder / "t.jsonl", {"q": "?"}, row), ["image"])


def test_parquet_names_the_row_of_a_bad_image(folder):
    for data, message in [(image_file()[:300], "cut short"), (image_file(format="BMP"), "nor a PNG")]:
        with pytest.raises(DataError, match=f"row 2: .*{message}"):
            open_tasks(write(folder / "t.parquet", {"image": HELD[0]}, {"image": HELD[0] | {"bytes": data}}))


def test_a_changed_image_makes_other_tasks_and_is_noticed_during_a_run(folder):
    file = write(folder / "t.jsonl", {"image": "a.png"})
    tasks = open_tasks(file, ["image"])
    (folder / "a.png").write_bytes(image_file(2))
    assert fingerprint_rows(file, tasks) != fingerprint_rows(file, open_tasks(file, ["image"]))
    with pytest.raises(DataError, match=r"a\.png: The image has changed"):
        load_images(tasks[0])


def test_opened_tasks_do_not_hold_their_images(folder):
    files = [image_file(seed, (256, 256)) for seed in range(20)]
    path = write(folder / "t.parquet", *({"image": {"bytes": data, "path": None}} for data in files))
    open_tasks(path)  # the imports
    tracemalloc.start()
    try:
        tasks = open_tasks(path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < len(files[0])
    assert [load_images(task)["image"] for task in tasks] == list(map(as_url, files))


def asked(*content):
    return {"messages": [{"role": "user", "content": list(content)}, REPLY | {"content": [text_part("Two")]}]}


def llava(text):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Two"}]}


BASE64 = {"type": "base64", "media_type": "image/png", "data": A.partition(",")[2]}
BOTH = [image_part(A), text_part("or"), image_part(B)]
NAMES = ["a.png", "pics/b é.jpg"]


@pytest.mark.parametrize(
    ("name", "row", "content"),
    [
        ("d.jsonl", asked(image_part(A), "or", image_part(NAMES[1])), BOTH),
        (
            "d.jsonl",
            asked({"type": "image", "source": BASE64}, "or", {"type": "input_image", "image_url": B}),
            BOTH,
        ),
        (
            "d.jsonl",
            asked({"type": "image", "image": "a.png"}, "or", {"type": "image", "path": NAMES[1]}),
            BOTH,
        ),
        ("d.parquet", asked({"type": "image"}, text_part("or"), {"type": "image"}) | {"images": HELD}, BOTH),
        ("d.jsonl", llava("<image>or<image>") | {"images": NAMES}, BOTH),
        ("d.jsonl", llava("<image>\nor\n<image>") | {"image": NAMES}, BOTH),
        ("d.jsonl", llava("<image>\nor") | {"image": "a.png"}, BOTH[:2]),
        ("d.jsonl", {"question": "or", "answer": "Two", "image": "a.png"}, BOTH[:2]),
        ("d.parquet", {"question": "or", "answer": "Two", "image": HELD[0]}, BOTH[:2]),
        ("d.jsonl", llava("An SVG <image> tag"), "An SVG <image> tag"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_demonstrations_have_their_images_in_their_messages(folder, name, row, content):
    found = read_demonstrations(write(folder / name, row, row))
    assert [[(turn.history, turn.reply) for turn in each.turns] for each in found.kept] == [
        [([{"role": "user", "content": content}], REPLY)]
    ] * 2
    assert pickle.dumps(found.kept).count(A.encode()) == isinstance(content, list)
    assert fingerprint_rows(folder / name, found.contents)["fingerprint"]


def test_a_tools_result_may_have_a_marked_image(folder):
    row = llava("Look") | {"images": ["a.png"]}
    row["conversations"] += [{"from": "observation", "value": "<image>"}, {"from": "gpt", "value": "One"}]
    turn = read_demonstrations(write(folder / "d.jsonl", row)).kept[0].turns[1]
    assert turn.history[-1] == {"role": "tool", "content": [image_part(A)]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (llava("<image>") | {"image": "lost.png"}, "lost.png: no such file"),
        (llava("<image>") | {"image": "cut.png"}, "cut short"),
        (llava("<image>") | {"images": NAMES}, "marks 1 places for images, and has 2"),
        (asked(image_part("http://127.0.0.1/a.png")), "fetches no URL"),
        ({"prompt": "Draw", "completion": [REPLY | {"content": [image_part(A)]}]}, "only a user's message"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_counted_and_the_first_is_named(folder, row, cause):
    found = read_demonstrations(write(folder / "d.jsonl", llava("Hi"), row, row))
    assert +found.left_out == {"rows with images that cannot be used": 2}
    assert "d.jsonl, line 2" in found.warning and cause in found.warning
    with pytest.raises(DataError, match=f"all was left out.*{cause}"):
        read_demonstrations(write(folder / "d.jsonl", row))


def test_episodes_keep_their_images_and_a_validation_task_is_told_by_its_image(folder):
    def row(url):
        call = Call("c", "solver", [{"role": "user", "content": [image_part(url)]}], "Two", "stop", 1.0, 8)
        episode = Episode("e", "g", "train", {"image": url}, outcome="scored", reward=1, calls=[call])
        return json.loads(as_json(episode))

    val = open_tasks(write(folder / "val.jsonl", {"image": "a.png"}), ["image"])
    found = read_demonstrations(write(folder / "d.jsonl", row(A), row(B)), val=val)
    assert [each.turns[0].history for each in found.kept] == [[{"role": "user", "content": [image_part(B)]}]]
    assert found.left_out == {"episodes of tasks in data.val": 1}
