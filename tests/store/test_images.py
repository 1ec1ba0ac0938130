import contextlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import succeed
from support.images import as_url, image_file, image_part, image_url, text_part

from etude import RunError
from etude.records import Call, Episode
from etude.store.episode_reader import open_reader
from etude.store.episodes import as_json
from etude.store.images import ImageStore
from etude.store.run_folder import RunFolder

FILES = [image_file(seed, (64, 64), format) for seed, format in enumerate(["PNG", "JPEG", "WEBP"])]
CHART, SCREEN, DRAWN = map(as_url, FILES)  # two with a wrong type, as a task or an answer may have


def make_group():
    asked = [{"role": "user", "content": [image_part(CHART), text_part("Which bar?")]}]
    told = [*asked, {"role": "tool", "content": [image_part(SCREEN)]}]
    calls = [Call("c", "solver", messages, "B", "stop", 1.0, 8) for messages in (asked, told)]
    task = {"image": CHART, "again": [as_url(FILES[0], "image/x-png")]}
    return [Episode(f"e{n}", "g", "train", task, 1, answer={"drawn": DRAWN}, calls=calls) for n in range(3)]


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.checkpoints.folder.mkdir(parents=True)
    folder.rewind(None, {}, {})
    folder.episodes.put(1, "train", "rl", make_group())
    return folder


def test_each_image_is_in_the_folder_once_and_comes_back_whole(folder):
    with contextlib.closing(folder.inbox) as inbox:
        assert inbox.read(inbox.append(make_group()[0], 0) - 1, 1) == {1: make_group()[0]}
    moved = shutil.copytree(folder.path, folder.path.with_name("moved"))
    assert list(RunFolder(moved).episodes.read()) == make_group()
    assert succeed("episodes", moved).stdout.splitlines() == list(map(as_json, make_group()))

    folder.rewind(None, {}, {})
    folder.episodes.put(1, "train", "rl", make_group())
    everything = b"".join(path.read_bytes() for path in folder.path.rglob("*") if path.is_file())
    assert [everything.count(data) for data in FILES] == [1, 1, 1]
    assert not any(url[100:200].encode() in everything for url in (CHART, SCREEN, DRAWN))
    set_aside = json.loads(next(folder.path.glob("rewound/*/episodes.jsonl")).read_text().splitlines()[0])
    assert (folder.path / "images" / set_aside["task"]["image"].partition(",")[2]).read_bytes() == FILES[0]


def test_a_search_finds_text_beside_an_image_and_not_in_it(folder):
    name = next(folder.path.glob("images/*.png")).name
    with open_reader(folder.episodes.path, lambda: False) as reader:
        found = [
            len(reader.search(text, reader.numbers()))
            for text in ("which BAR", CHART[40:50], name[:10], "png")
        ]
    assert found == [3, 0, 0, 0]


def test_a_lost_or_cut_image_is_named_and_is_written_again_when_it_is_next_seen(folder):
    file = next(folder.path.glob("images/*.jpeg"))
    for damage in (file.unlink, lambda: file.write_bytes(FILES[1][:99])):
        damage()
        with pytest.raises(RunError, match=f"{file.name}.*Restore it"):
            list(folder.episodes.read())
        folder.episodes.put(2, "train", "rl", make_group())
        assert list(folder.episodes.read(1)) == make_group()


REFERENCE = f"data:image/png;file,{'0' * 64}.png"
STARTS = ["data:", "data:image/png;base64,", image_url(), image_url().upper(), image_url()[:62], REFERENCE]
STARTS += [image_url().replace("base64", "BASE64"), "data:text/html;base64,PGI+"]


@settings(max_examples=100, deadline=None)
@given(st.sampled_from(STARTS), st.text("AB=!\n,é", max_size=4))
def test_any_text_comes_back_exactly(tmp_path_factory, start, rest):
    store = ImageStore(tmp_path_factory.getbasetemp() / "any-text")
    with store.storing() as pack:
        stored = pack({"text": [start + rest]})
    assert store.restoring()(stored) == {"text": [start + rest]}
