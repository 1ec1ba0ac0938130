from etude.processes import machine


def test_a_container_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.usable_cores() == 64
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert machine.usable_cores() == 3


def test_a_container_limit_bounds_the_memory_for_more_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 900\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.available_memory() > 4000
    (tmp_path / "memory.max").write_text("4000\n")
    assert machine.available_memory() == 1000
