import pytest

from etude.config import Config
from etude.runners import sizing


def limits(kind, cores, **agent):
    settings = {
        "run_dir": "r",
        "model": {"path": "m"},
        "data": {"train": "t"},
        "agent": {"function": "a:b", **agent},
    }
    return sizing.pool_limits(Config.model_validate(settings), kind, cores)


@pytest.mark.parametrize(("cores", "size"), [(1, 1), (2, 1), (16, 12), (256, 32)])
def test_agent_workers_follow_the_cores(cores, size):
    assert limits("agent", cores).size == size


@pytest.mark.parametrize("kind", ["agent", "scorer"])
def test_a_set_number_of_workers_is_never_passed(kind):
    fixed = limits(kind, 64, workers=3)
    assert (fixed.size, fixed.max_size) == (3, 3)


def test_a_container_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_CGROUP", tmp_path)
    monkeypatch.setattr(sizing.os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert sizing.usable_cores() == 64
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert sizing.usable_cores() == 3


def test_a_container_limit_bounds_the_memory_for_more_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 900\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert sizing.available_memory() > 4000
    (tmp_path / "memory.max").write_text("4000\n")
    assert sizing.available_memory() == 1000
