"""Finds Spider, which is not part of this repository."""

import os
import tarfile
from pathlib import Path

import pytest

DATA = Path(os.environ.get("ETUDE_TEST_DATA") or Path(__file__).resolve().parents[3] / "shared" / "data")


def data_file(name):
    if not (DATA / name).is_file():
        pytest.skip(f"needs {name}: set ETUDE_TEST_DATA to the folder that holds it")
    return DATA / name


def unpack_spider(folder):
    with tarfile.open(data_file("spider.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / "spider"
