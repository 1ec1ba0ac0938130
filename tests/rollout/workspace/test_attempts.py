"""Each attempt's folder, from its copy to its removal, with real workers."""

import errno
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from support.processes import async_test, is_alive, until

from etude.config.loading import load_as
from etude.config.online import OnlineConfig
from etude.errors import ConfigError, DataError, RunError
from etude.rollout.workspace.source import CopySource

FILES = ("files.py:solve", "files.py:score")


def attempts_in(temporary):
    return list(temporary.glob("*/*"))


@pytest.mark.parametrize("sandbox", [False, True])
@async_test
async def test_each_attempt_is_copied_set_up_and_seen_by_its_scorer(rig, temporary, sandbox):
    rig.write("repos/a/sub/file", "of a")
    rig.write("repos/7/setup.sh", "echo its own script >&2; exit 3")
    rig.write("setup.sh", "cat > task.json")
    (rig.folder / "repos/a").chmod(0o555)
    workspace = {"copy": "repos/{repo}", "setup": ["sh", "setup.sh"], "sandbox": sandbox}
    async with rig.started(*FILES, hidden=["repo"], workspace=workspace):
        commands = ["cat task.json", "echo more >> sub/file; cat sub/file; ls -A"]
        task = {"repo": "a", "commands": commands, "check": "grep -q more sub/file"}
        plain, retried = await rig.launch(**task), await rig.launch(**task, do="raise_run_error", once=True)
        broken, outside = await rig.launch(repo=7), await rig.launch(repo="../repos/a")
        assert not attempts_in(temporary)
    assert (plain.reward, retried.reward, retried.attempts) == (1, 1, 2)
    assert json.loads(plain.answer[0][0]) == task
    assert plain.answer[1] == retried.answer[1] == ["of a\nmore\nsub\ntask.json\n", "", 0]
    assert len(set(rig.lines("workspaces"))) == 3
    assert (broken.outcome, broken.attempts) == ("unscored", 2)
    assert broken.error == "workspace.setup exited with code 3: its own script"
    assert outside.outcome == "unscored" and "could lead outside" in outside.error
    assert (rig.folder / "repos/a/sub/file").read_text() == "of a\n"
    assert not list(temporary.iterdir())


@async_test
async def test_a_folder_is_removed_however_its_attempt_ends(rig, temporary, monkeypatch):
    monkeypatch.setattr("etude.rollout.workspace.manager._SWEEP_EVERY_S", 0.1)
    rig.write("kept/file", "the user's")
    litter = [f"mkdir -p a/b; ln -s {rig.folder / 'kept'} a/b/link; chmod 0 a/b a"]
    workspace = {"setup": ["sh", "-c", "! grep -q slow || { echo got this far; sleep 600; }"]}
    async with rig.started(*FILES, workspace=workspace, timeout_s=1.5, retries=0):
        slow_setup, late = rig.launch(slow=True), rig.launch(do="write_late", ask=1)
        hung_tests = rig.launch(check="sleep 600")
        assert (await slow_setup).outcome == "unscored" and "setup ran out of time" in (
            await slow_setup
        ).error
        assert (await late).outcome == "failed"
        assert ((await hung_tests).outcome, (await hung_tests).reward) == ("scored", 0)
        await until((rig.folder / "wrote_late").exists)
        assert "SIGKILL" in (await rig.launch(commands=litter, do="crash")).error
        cancelled = rig.launch(until="never", commands=["touch started; sleep 600"])
        await until(lambda: list(temporary.glob("*/*/started")))
        cancelled.cancel()
        await until(lambda: not attempts_in(temporary))
    assert rig.lines("kept/file") == ["the", "user's"]
    assert "workspace.setup wrote:\ngot this far" in rig.logs()


@async_test
async def test_128_sandboxed_attempts_at_once_leave_nothing_behind(rig, temporary):
    (rig.folder / "repo").mkdir()
    (rig.folder / "repo/kept").write_text("start ")
    async with rig.started(
        "files.py:meet", "files.py:score_kept", workspace={"copy": "repo", "sandbox": True}
    ):
        running = [rig.launch() for _ in range(128)]
        await until(lambda: len(list(temporary.glob("*/*/waiting"))) == 128, 120)
        sleeping = [each for each in psutil.Process().children(recursive=True) if name_of(each) == "sleep"]
        (rig.folder / "go").touch()
        assert [(await each).reward for each in running] == [1] * 128
        assert len(sleeping) == 128 and not any(map(is_alive, sleeping))
        assert not attempts_in(temporary)
    assert not list(temporary.iterdir())


def name_of(process):
    return process.name() if is_alive(process) else None


@async_test
async def test_a_command_agent_is_told_its_workspace(rig):
    command = ["sh", "-c", 'pwd; echo written > "$ETUDE_WORKSPACE/file"']
    async with rig.started(scorer=FILES[1], command=command, workspace={}):
        episode = await rig.launch(check="grep -q written file")
    assert (episode.answer, episode.reward) == (str(rig.folder), 1)


@async_test
async def test_a_scorer_is_given_a_workspace_only_if_there_is_one(rig):
    with pytest.raises(ConfigError, match=r"takes a workspace.*Add a \[workspace\]"):
        async with rig.started("agents.py:plain", FILES[1]):
            pass
    async with rig.started("agents.py:plain", "files.py:own_default"):
        episode = await rig.launch(do="evaluate", code="llm.workspace is None")
    assert (episode.answer, episode.reward) == (True, 7)


@pytest.mark.parametrize("sandbox", [False, True])
@async_test
async def test_what_run_returns(opened, sandbox):
    async with opened(sandbox=sandbox) as (workspace,):
        run = workspace.run_async
        result = await run(r"printf 'é\377'; echo $ETUDE_WORKSPACE >&2; cat; exit 3")
        assert (result.stdout, result.stderr, result.exit_code) == ("é\ufffd", f"{workspace.path}\n", 3)
        assert workspace.run(["echo", "$HOME;", Path("a b")]).stdout == "$HOME; a b\n"
        assert (await run("python -c 'import sys; print(sys.prefix)'")).stdout == f"{sys.prefix}\n"
        codes = [(await run(each)).exit_code for each in (["no-such"], "kill -9 0", "a\0b", "x" * 200_000)]
        assert codes == [127, 137, 126, 126]
        slow = await run("echo begun; sleep 600", timeout_s=1)
        assert (slow.stdout, slow.exit_code) == ("begun\n", 124) and "longer than 1 s" in slow.stderr
        long = await run("echo first; head -c 3000000 /dev/zero; echo last")
        assert long.stdout.startswith("first\n") and long.stdout.endswith("last\n") and long.exit_code == 0
        assert f"[{3_000_011 - 2**20} bytes left out]" in long.stdout and len(long.stdout) < 2**20 + 50


@pytest.mark.parametrize("sandbox", [False, True])
@async_test
async def test_a_broken_machine_is_not_taken_for_a_missing_program(opened, sandbox, monkeypatch, temporary):
    async with opened(sandbox=sandbox) as (workspace,):
        with monkeypatch.context() as patch, pytest.raises(RunError, match="gone"):
            patch.setattr("tempfile.tempdir", str(temporary / "gone"))
            await workspace.run_async("true")
        for error in (OSError(errno.EMFILE, "Too many open files"), RuntimeError("can't start new thread")):
            with monkeypatch.context() as patch, pytest.raises(RunError, match=r"Lower agent\.concurrency"):
                patch.setattr("etude.rollout.workspace.folder.RunningTimeLoop", Mock(side_effect=error))
                workspace.run("true")
        workspace.path.rmdir()
        if sandbox:
            with pytest.raises(RunError, match=workspace.path.name):
                await workspace.run_async("true")
        else:  # the model can do that
            assert (await workspace.run_async("true")).exit_code == 127


@pytest.mark.parametrize("runner", ["workspace.run_async(fill)", "_run_command(fill, {}, {}, llm)"])
def test_a_full_disk_is_not_the_commands_failure(temporary, runner):
    code = f"""if True:
        import asyncio, pathlib
        from etude import LLM
        from etude.rollout.worker.command import _run_command
        from etude.rollout.workspace.folder import AttemptFolder
        workspace = AttemptFolder(pathlib.Path({str(temporary)!r}), 60)
        llm = LLM("", "key", workspace=workspace)
        print(workspace.run("head -c 1M /dev/zero > fits").exit_code)
        fill = ["sh", "-c", f"head -c 8M /dev/zero > {{workspace.path}}/file"]
        asyncio.run({runner})
    """
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(2**22), "--tmpfs", temporary]
    result = subprocess.run([*small_disk, sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "0\n" and "RunError: The disk of the workspace" in result.stderr


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        *((name, "could lead outside") for name in ("..", "../private", "a/../../private", "/etc")),
        *((name, "is not inside") for name in (".", "link", "link/sub", "a/up")),
        *((name, "needs the field 'repo'") for name in ("", None, True, 1.5, ["a"])),
        *((name, "there is no folder") for name in ("b", "a/file", "a\0", "x" * 5000, "loop", "~", "{repo}")),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_task_cannot_point_the_copy_outside_its_root(rig, repo, message):
    rig.write("repos/a/file")
    rig.write("private/sub/file")
    for name, target in {"link": "../private", "a/up": "../..", "loop": "loop", "alias": "a"}.items():
        (rig.folder / "repos" / name).symlink_to(target)
    source = CopySource(rig.configure(*FILES, workspace={"copy": "repos/{repo}"}))
    assert source.find({"repo": "a"}) == source.find({"repo": "alias"}) == rig.folder / "repos/a"
    with pytest.raises(DataError, match=message):
        source.find({"repo": repo})


def test_the_run_folder_is_never_copied(rig):
    rig.write("run/logs/file")
    with pytest.raises(DataError, match="would give the agent"):
        CopySource(rig.configure(*FILES, workspace={"copy": "{repo}"})).find({"repo": "run/logs"})
    for copy, message in ((".", "would give the agent"), ("missing/{repo}", "there is no folder")):
        with pytest.raises(ConfigError, match=message):
            CopySource(rig.configure(*FILES, workspace={"copy": copy}))


def test_settings_that_would_do_nothing_are_refused(rig):
    with pytest.raises(ConfigError, match="each outside agent"):
        load_as(OnlineConfig, {"run_dir": "run", "model": {"path": "m"}, "workspace": {}})
    with pytest.raises(ValueError, match="memory_gib would be ignored"):
        rig.configure(*FILES, workspace={"memory_gib": 1.0})
    with pytest.raises(ValueError, match="cannot reach the service 'env'"):
        services = [{"name": "env", "url": "http://127.0.0.1:1"}]
        rig.configure(command=["sh"], services=services, workspace={"sandbox": True})
