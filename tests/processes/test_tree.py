import asyncio
import contextlib
import os
import time

import psutil
import pytest
from support.processes import async_test

from etude.processes.tree import Output, ProcessTree


def started_with(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FOLDER") == str(folder):
                found.append(process)
    return found


@pytest.mark.parametrize("turns", range(1, 7))
@async_test
async def test_a_command_that_is_cancelled_as_it_starts_leaves_no_process(tmp_path, turns):
    tree, env = ProcessTree(Output(), Output()), {"PATH": os.defpath, "FOLDER": str(tmp_path)}
    running = asyncio.create_task(tree.run(["sh", "-c", "sleep 600 & wait"], env, ""))
    for _ in range(turns):
        await asyncio.sleep(0)
        time.sleep(0.05)  # the command gets ahead of a busy loop
    running.cancel()
    await asyncio.wait([running], timeout=10)
    left = started_with(tmp_path)
    for process in left:
        process.kill()
    assert running.cancelled() and not left
