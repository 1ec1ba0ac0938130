import contextlib
import tempfile

import pytest

from etude.rollout.workspace.manager import WorkspaceManager


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The folder in which this test's workspaces are made."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def opened(rig):
    """Workspaces in the test's own process, with no workers."""

    @contextlib.asynccontextmanager
    async def open_workspaces(count=1, **settings):
        manager = WorkspaceManager(rig.configure("files.py:solve", workspace=settings), shared=False)
        manager.start()
        try:
            async with contextlib.AsyncExitStack() as stack:
                yield [await stack.enter_async_context(manager.open()) for _ in range(count)]
        finally:
            await manager.stop()

    return open_workspaces
