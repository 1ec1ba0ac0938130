"""Each wall of the sandbox, with real bubblewrap, on files and loopback servers that the tests make."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import venv

import psutil
import pytest
from support.processes import async_test, is_alive, until

from etude.errors import ConfigError, RunError
from etude.processes.tree import Output, ProcessTree
from etude.rollout.workspace.limits import MAX_FILE_BYTES, MAX_TASKS

SECRET = "only-the-trainer-knows"
AGENT = """
    import json, os, socket, sys, urllib.request

    task = json.load(sys.stdin)
    body = json.dumps({"model": "solver", "messages": [{"role": "user", "content": "x" * 300}]}).encode()
    for url in (os.environ["OPENAI_BASE_URL"], os.environ["AGL_OPENAI_BASE_URL"]):
        headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, headers)).read()
    open(os.environ["ETUDE_WORKSPACE"] + "/file", "w").close()
    print(json.dumps(eval(task["code"])))
"""


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def private_files(rig, tmp_path_factory, monkeypatch):
    home = rig.folder / "home"
    monkeypatch.setenv("HOME", str(home))
    names = ["unused.jsonl", "run/episodes", "home/.ssh/key", "repos/other/file"]
    for name in names:
        rig.write(name, SECRET)
    return [rig.folder / name for name in names]


@async_test
async def test_it_sees_no_private_file_variable_or_process(rig, opened, private_files, monkeypatch):
    monkeypatch.setenv("TRAINER_KEY", SECRET)
    rig.write(".env", SECRET)
    async with opened(2, sandbox=True, copy="repos/{repo}") as (workspace, other):
        await other.run_async(f"echo {SECRET} | tee file /tmp/file")
        for path in [*private_files, rig.folder / ".env", other.path / "file", "/tmp/file"]:
            result = await workspace.run_async(["cat", path])
            assert (result.stdout, result.exit_code) == ("", 1), path
        assert (await workspace.run_async("ls ..")).stdout == f"{workspace.path.name}\n"
        variables = await workspace.run_async("env; cat /proc/[0-9]*/environ")
        assert "ETUDE_WORKSPACE" in variables.stdout and SECRET not in variables.stdout
        assert (await workspace.run_async("echo /proc/[0-9]*")).stdout == "/proc/1 /proc/2\n"
        assert "shadow" not in (await workspace.run_async("ls /etc")).stdout


@pytest.mark.parametrize("shown_by", ["setting", "python"])
@async_test
async def test_private_files_stay_hidden_inside_a_visible_folder(
    rig, opened, private_files, temporary, shown_by, tmp_path_factory, monkeypatch
):
    """As when a project is in /usr/src, or in a virtual environment's own lib."""
    rig.write("notes", "public")
    alias = tmp_path_factory.mktemp("prefix") / "lib"
    alias.symlink_to(rig.folder.parent)
    if shown_by == "python":
        monkeypatch.setattr(sys, "prefix", str(alias.parent))
    visible = {"visible": [str(alias), "."]} if shown_by == "setting" else {}
    async with opened(2, sandbox=True, copy="repos/{repo}", **visible) as (workspace, other):
        (other.path / "file").write_text(SECRET)
        (alias.parent / "beside").write_text("public")
        assert workspace.run(["cat", alias.parent / "beside"]).stdout == "public"
        assert workspace.run(["cat", rig.folder / "notes"]).stdout == ("public\n" if visible else "")
        paths = [*private_files, other.path / "file"]
        paths += [alias / path.relative_to(rig.folder.parent) for path in paths]
        assert all(path.exists() for path in paths)
        covers = [rig.folder, rig.folder / "run", rig.folder / "unused.jsonl", temporary]
        script = f"umount {shlex.join(map(str, covers))}; cat {shlex.join(map(str, paths))}"
        assert workspace.run(script).stdout == ""


@pytest.mark.parametrize("place", ["home/.venv", ".venv", "."])
def test_a_virtual_environment_in_the_home_or_the_project_runs(rig, private_files, place):
    venv.create(rig.folder / place, symlinks=True)
    rig.write(".env", SECRET)
    files = shlex.join(map(str, [*private_files, rig.folder / ".env"]))
    rig.write(
        "main.py",
        f"""
        import sys
        from pathlib import Path
        from etude.rollout.workspace.folder import AttemptFolder
        from etude.rollout.workspace.mounts import View
        from etude.rollout.workspace.sandbox import Sandbox

        Path("work").mkdir()
        folder = AttemptFolder(Path("work").absolute(), 60, Sandbox(View(private=(".",)), False, 2**30))
        print(folder.run("cat {files}; python -c 'import sqlite3, ssl, sys; print(sys.prefix)'").stdout)
        """,
    )
    command, env = [rig.folder / place / "bin/python", "main.py"], {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(command, cwd=rig.folder, env=os.environ | env, text=True)
    assert output.strip() == str(rig.folder / place)


@async_test
async def test_it_writes_only_to_its_workspace(rig, opened, temporary):
    rig.write("tools/file", "as it was")
    async with opened(sandbox=True, visible=["tools"]) as (workspace,):
        assert workspace.run(f"cp {rig.folder}/tools/file . && chmod 0 .").exit_code == 0
        script = f"mount -o remount,rw {rig.folder}/tools; echo x > {rig.folder}/tools/file"
        assert "Read-only file system" in workspace.run(script).stderr
        workspace.run(f"touch ../file {rig.folder}/file {temporary}/file")
        assert list(temporary.rglob("file")) == [workspace.path / "file"]
        # These only ask for permission.
        places = ["/", "/usr", "/etc", "/dev", f"{sys.prefix}/lib", "/proc/sys/kernel/hostname"]
        assert [place for place in places if workspace.run(["test", "-w", place]).exit_code != 1] == []
        assert workspace.run("grep CapEff /proc/self/status").stdout.split()[1] == "0" * 16
        assert workspace.run("echo x > /dev/null && echo y > /dev/stdout && mktemp").exit_code == 0
    assert rig.lines("tools/file") == ["as", "it", "was"] and not (rig.folder / "file").exists()


@pytest.mark.parametrize("network", [False, True])
@async_test
async def test_it_has_a_network_only_if_that_is_asked_for(opened, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        async with opened(sandbox=True, network=network) as (workspace,):
            result = await workspace.run_async(python(code))
    assert (result.exit_code == 0) == network and ("Connection refused" in result.stderr) != network


@async_test
async def test_a_command_agent_reaches_the_gateway_and_nothing_else(rig, private_files, monkeypatch):
    monkeypatch.setenv("TRAINER_KEY", SECRET)
    rig.write("agent.py", AGENT)
    settings = {"command": [sys.executable, "-S", "agent.py"], "env_map": {"OWN": "value"}, "retries": 0}
    workspace = {"sandbox": True, "memory_gib": 0.25}
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with rig.started(scorer="files.py:score", workspace=workspace, **settings):
            reach = f"socket.socket().connect_ex({server.getsockname()})"
            seen = f"[{reach}, socket.if_nameindex(), os.listdir(), os.getcwd(), dict(os.environ)]"
            episode = await rig.launch(code=seen, check="test -f file")
            reader = await rig.launch(code="open('unused.jsonl').read()")
            fill = "for n in 1 2 3; do head -c 100M /dev/zero > /tmp/$n; done; sleep 600"
            greedy = await rig.launch(code=f"os.system({fill!r})")
            killed = await rig.launch(code="os.kill(os.getpid(), 9)")
    assert (episode.reward, len(episode.calls)) == (1, 2), episode.error
    refused, interfaces, files, cwd, variables = json.loads(episode.answer)
    assert refused and "lo" in dict(interfaces).values() and (files, cwd) == (["agent.py"], str(rig.folder))
    assert variables["OWN"] == "value" and SECRET not in episode.answer
    assert reader.outcome == "failed" and "FileNotFoundError" in reader.error and "visible" in reader.error
    assert greedy.outcome == "failed" and "more than 0.25 GiB" in greedy.error
    assert killed.outcome == "unscored" and "killed by SIGKILL" in killed.error


@async_test
async def test_the_relay_holds_many_connections_and_its_failure_is_not_the_agents(opened):
    async def greet(reader, writer):
        writer.write(b".")
        await reader.read()
        writer.close()

    async with opened(sandbox=True) as (workspace,), await asyncio.start_server(greet, "127.0.0.1") as server:
        address = server.sockets[0].getsockname()
        code = f"import socket; held = [socket.create_connection({address}, 20) for _ in range(100)]\n"
        code += "assert all(each.recv(1) for each in held)"

        def run_agent():
            tree = ProcessTree(Output(), Output())
            return workspace.run_agent(tree, python(code), {}, "", f"http://127.0.0.1:{address[1]}/v1")

        assert await run_agent() == 0
        server.close()
        with pytest.raises(RunError, match=r"The sandbox failed.*ConnectionRefused"):
            await run_agent()


@async_test
async def test_an_agent_class_runs_in_it_too(rig, private_files):
    rig.write(
        "lightning_agent.py",
        """
        import json, os, urllib.request

        class Agent:
            def run(self):
                inside = os.path.isdir(os.environ["ETUDE_WORKSPACE"]) and not os.path.exists("unused.jsonl")
                event = {"event_type": "reward", "data": {"value": int(inside)}}
                urllib.request.urlopen(os.environ["AGL_EVENT_URL"], json.dumps(event).encode())
        """,
    )
    async with rig.started(scorer=None, agent_class="lightning_agent.py:Agent", workspace={"sandbox": True}):
        episode = await rig.launch()
    assert episode.reward == 1, episode.error


@async_test
async def test_its_limits(opened):
    async with opened(sandbox=True, memory_gib=0.125) as (workspace,):
        run = workspace.run_async
        assert (await run(python("b'x' * 80_000_000"))).exit_code == 0
        assert "MemoryError" in (await run(python("b'x' * 200_000_000"))).stderr
        holder = shlex.join(python("import time; x = b'x' * 80_000_000; time.sleep(600)"))
        together = await run(f"{holder} & {holder}")
        assert together.exit_code == 137 and "more than 0.125 GiB of memory" in together.stderr
        assert (await run(["truncate", "-s", str(MAX_FILE_BYTES + 1), "sparse"])).exit_code != 0
    async with opened(sandbox=True) as (workspace,):
        many = await workspace.run_async(f"for n in $(seq {MAX_TASKS + 10}); do sleep 600 & done; wait")
        expected = f"more than {MAX_TASKS} processes" if os.getuid() == 0 else "fork"
        assert many.exit_code not in (0, 124) and expected in many.stderr


@pytest.mark.parametrize(
    "code",
    [
        "x = b'x' * 70_000_000; os.fork(); os.fork()",
        "f = open('/dev/shm/f', 'w+b'); f.truncate(70_000_000); x = mmap.mmap(f.fileno(), 0); x.find(b'x')",
    ],
    ids=["forks", "a mapped file"],
)
@async_test
async def test_shared_memory_is_counted_once(opened, code):
    async with opened(sandbox=True, memory_gib=0.125) as (workspace,):
        result = await workspace.run_async(python(f"import mmap, os, time; {code}; time.sleep(1)"))
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("name", ["unused.jsonl", "run"])
@async_test
async def test_showing_what_always_stays_hidden_is_refused(opened, private_files, name):
    with pytest.raises(ConfigError, match=f"{name} is always hidden"):
        async with opened(sandbox=True, visible=[name]):
            pass


@async_test
async def test_no_process_outlives_its_command(opened):
    async with opened(sandbox=True) as (workspace,):
        daemon = "setsid sh -c 'touch ready; exec sleep 654' >/dev/null 2>&1 &"
        script = f"{daemon} while [ ! -e go ]; do sleep 0.02; done"
        running = asyncio.create_task(workspace.run_async(script))

        def find():
            return [p for p in psutil.Process().children(recursive=True) if is_alive(p) and sleeps(p)]

        (process,) = await until(find)
        (workspace.path / "go").touch()
        assert (await running).exit_code == 0 and not is_alive(process)


def sleeps(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline() == ["sleep", "654"]


@async_test
async def test_what_it_leaves_cannot_misdirect_the_scorer(rig, opened, private_files):
    tasks = private_files[0]
    script = f"""
        mkdir -p sub/inner locked; echo own > sub/file; ln -s sub/file good; ln -s "$PWD/sub" absolute
        ln -s {sys.executable} python; ln -s later dangling
        ln -s {tasks} answer; ln -s answer chain; ln -s .. up; ln -s /proc/self/cwd/unused.jsonl proc
        ln -s sub/inner deep; ln -s deep/../../x turn; ln -s . here; ln -s here/.. back; mkfifo pipe
        ln -s {tasks} locked/answer; chmod 100 locked; ln {tasks} hard
        mkdir -p {"d/" * 1200}; ln -s {tasks} {"d/" * 1200}answer
    """
    async with opened(sandbox=True) as (workspace,):
        result = await workspace.run_async(script)
        left = {path.name for path in workspace.path.iterdir() if path.exists()}
        assert left == {"sub", "locked", "good", "absolute", "python", "deep", "here", "d"}
        assert (workspace.path / "dangling").is_symlink() and not (workspace.path / "turn").is_symlink()
        assert not any((workspace.path / name).exists() for name in ("locked/answer", "d/" * 1200 + "answer"))
        assert (workspace.path / "good").read_text() == "own\n"
    assert "[Removed 'answer': it is a link that leads out of the workspace.]" in result.stderr
    assert tasks.read_text() == f"{SECRET}\n"


@async_test
async def test_a_failure_of_the_sandbox_is_not_taken_for_the_commands(rig, opened, monkeypatch):
    rig.write("tools/file")
    async with opened(sandbox=True, visible=["tools"]) as (workspace,):
        assert workspace.run("echo 'bwrap: no' >&2; exit 1").exit_code == 1
        shutil.rmtree(rig.folder / "tools")
        with pytest.raises(RunError, match=r"The sandbox failed.*tools"):
            workspace.run("true")
        monkeypatch.setenv("PATH", str(rig.folder))
        with pytest.raises(RunError, match="no bubblewrap"):
            workspace.run("true")


@pytest.mark.parametrize("state", ["missing", "not allowed"])
@async_test
async def test_without_bubblewrap_the_run_stops_with_the_fix(rig, monkeypatch, state):
    (rig.folder / "bin").mkdir()
    if state == "not allowed":  # the real one, where the kernel refuses it new namespaces
        real = shutil.which("bwrap")
        outer = f"{real} --unshare-user --disable-userns --cap-drop ALL --dev-bind / /"
        rig.write("bin/bwrap", f'#!/bin/sh\nexec {outer} {real} "$@"')
        (rig.folder / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(rig.folder / "bin"))
    fix = (
        "apt-get install bubblewrap"
        if state == "missing"
        else "namespace.*Allow unprivileged user namespaces"
    )
    with pytest.raises(ConfigError, match=fix):
        async with rig.started("files.py:solve", None, workspace={"sandbox": True}):
            pass
