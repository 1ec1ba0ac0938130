import os
import signal
import subprocess
import sys

import psutil
from support.processes import is_alive, wait_until

from etude.processes.scratch import ScratchFolder, remove_tree

RUN = """
import sys, time
from pathlib import Path
from etude.processes.scratch import ScratchFolder
path = ScratchFolder(Path(sys.argv[1]), "test").path
(path / "file").touch()
print(path, flush=True)
time.sleep(600)
"""
# Root may ignore permissions, unless it gives up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []


def test_locked_and_deep_trees_are_removed_and_no_link_is_followed(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch(0o400)
    script = f"""
        mkdir -p tree/a/b tree/{"d/" * 1500}; ln -s {kept} link; ln -s {kept} tree/a/b/link
        ln {kept}/file tree/a/b/hard; chmod 500 {kept} tree/a/b; chmod 0 tree/a tree
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    code = "from etude.processes.scratch import *; remove_tree(Path('tree').absolute())"
    subprocess.run([*UNPRIVILEGED, sys.executable, "-c", code], cwd=tmp_path, check=True)
    for name in ("link", "missing"):
        remove_tree(tmp_path / name)
    assert list(tmp_path.iterdir()) == [kept]
    assert [path.stat().st_mode & 0o777 for path in (kept, kept / "file")] == [0o500, 0o400]


def test_the_next_run_removes_a_folder_whose_cleaner_was_killed_too(tmp_path):
    live = ScratchFolder(tmp_path, "test")
    with subprocess.Popen([sys.executable, "-c", RUN, tmp_path], stdout=subprocess.PIPE, text=True) as run:
        abandoned = tmp_path / run.stdout.readline().strip()
        (cleaner,) = psutil.Process(run.pid).children()
        cleaner.send_signal(signal.SIGKILL)
        run.kill()
    wait_until(lambda: not is_alive(cleaner))
    assert (abandoned / "file").exists()
    ScratchFolder(tmp_path, "test").remove()
    assert list(tmp_path.iterdir()) == [live.path]
    live.remove()
    assert not list(tmp_path.iterdir())
