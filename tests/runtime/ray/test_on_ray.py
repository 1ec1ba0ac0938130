"""One real cluster on loopback. Its head has three CPUs, and tests add the nodes that they lose."""

import asyncio
import contextlib
import ipaddress
import os
import random
import re
import shutil
import signal
import socket
import statistics
from pathlib import Path

import psutil
import pytest
from support.processes import async_test, is_alive, until, wait_until
from support.projects import descendants, find_processes
from support.ray_cluster import ray_cluster
from support.samplers import ScriptedSampler

from etude.config.loading import load_config
from etude.errors import ConfigError, RunError
from etude.gateway import ChatTokenizer, Gateway, SamplerBackend
from etude.processes.child import start_module
from etude.records import EpisodeSpec
from etude.rollout.episodes import EpisodeRunner
from etude.runtime.placement import choose_placement

TESTS = Path(__file__).parents[2]
PAGE = TESTS.parent / "docs" / "scaling.md"


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(head_cpus=3) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def head_alone(cluster):
    yield
    for node in cluster.added():
        cluster.lose(node)
    wait_until(lambda: cluster.alive() == 1)


def configure(cluster, project, *overrides):
    return load_config(project.config, [f"cluster.address={cluster.address}", *overrides])


@contextlib.asynccontextmanager
async def placed(config, with_model=True):
    placement = choose_placement(config, with_model)
    try:
        await placement.start()
        yield placement
    finally:
        await placement.stop()


async def start_echo(launch, folder):
    env = {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
    return await launch("The echo", "support.echo_child", folder / "echo.log", folder, env)


async def ask(channel, message):
    channel.send(message)
    return await channel.receive()


def test_a_model_learns_on_two_nodes_and_outlives_its_agents_node(cluster, project):
    agent_node = cluster.add_node(2)
    (project.folder / "hold-20").touch()
    learning = ["train.steps=24", "train.tasks_per_step=4", "train.group_size=8", "agent.retries=0"]
    with project.training(*learning, f"cluster.address={cluster.address}", "cluster.devices=2") as run:
        wait_until(lambda: (project.folder / "held").exists() or run.poll() is not None, 240)
        assert len(find_processes(cluster.raylet(cluster.head), "etude.runtime.model_process")) == 2, (
            project.output
        )
        assert len(find_processes(cluster.raylet(agent_node), "etude.rollout.worker")) == 2
        assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in cluster.hosts())
        cluster.lose(agent_node)
        (project.folder / "hold-20").unlink()
        assert run.wait(240) == 0, project.output
    rows = project.run.metrics.read()
    assert statistics.mean(row["reward_mean"] for row in rows[:3]) < 0.45
    assert statistics.mean(row["reward_mean"] for row in rows[-3:]) > 0.8
    assert [row["episodes_scored"] for row in rows] == [32] * 24
    assert sum(episode.attempts == 2 for episode in project.run.episodes.read()) >= 1
    assert "went away" in project.output
    assert not find_processes(cluster.raylet(cluster.head), "etude.")


def test_a_run_whose_models_node_is_lost_restarts_on_another(cluster, project):
    first = cluster.add_node(4)  # only it has room for all ranks
    (project.folder / "hold-4").touch()
    settings = ["cluster.devices=4", "train.save_every=1", "train.steps=3"]
    with project.training(*settings, f"cluster.address={cluster.address}") as run:
        wait_until(lambda: project.saved() == ["step-000002"] or run.poll() is not None, 240)
        assert len(find_processes(cluster.raylet(first), "etude.runtime.model_process")) == 4, project.output
        cluster.lose(first)
        (project.folder / "hold-4").unlink()
        wait_until(lambda: "Waiting for more" in project.output or run.poll() is not None, 60)
        cluster.add_node(2)  # the ranks must now span two nodes
        assert run.wait(240) == 0, project.output
    assert re.search(r"Rank \d was lost: Ray node .* went away", project.output)
    assert "Restarting from step-000002 (1 of 3)" in project.output
    assert project.steps() == [1, 2, 3]


@async_test
async def test_the_policy_does_not_pay_for_a_silent_node(cluster, project, model_dir, monkeypatch):
    agent_node = cluster.add_node(1)
    config = configure(cluster, project, "agent.timeout_s=5", "agent.retries=0")
    monkeypatch.setattr("etude.runtime.ray.relay_client.MAX_SILENCE_S", 7)
    hold, held, crash = (project.folder / name for name in ("hold-1", "held", "crash"))
    gateway = Gateway(SamplerBackend(ScriptedSampler([2, 3]), ChatTokenizer.load(str(model_dir), {})), 9)

    async def silence_an_episode():
        hold.touch()
        held.unlink(missing_ok=True)
        spec = EpisodeSpec("train-1-0", "group", "train", {"number": 1}, 0, 1.0, 16)
        episode = asyncio.create_task(runner.run(spec, gateway))
        await until(held.exists)
        cluster.signal_node(agent_node, signal.SIGSTOP)
        hold.unlink()
        return episode

    async with placed(config, with_model=False) as placement, contextlib.AsyncExitStack() as stack:
        runner = EpisodeRunner(config, project.run.logs, placement.launch_worker, placement.worker_capacity)
        for part in (gateway, runner):
            stack.push_async_callback(part.stop)
            await part.start()

        running = await silence_an_episode()
        await asyncio.sleep(4.5)
        crash.touch()
        cluster.signal_node(agent_node, signal.SIGCONT)
        episode = await running
        assert episode.calls and episode.outcome == "unscored" and "the agent crashed" in episode.error
        crash.unlink()

        episode = await (await silence_an_episode())  # for longer than its deadline
        assert (episode.outcome, episode.attempts) == ("scored", 2)
        assert placement.worker_capacity().cores == 3


@async_test
async def test_an_agent_and_its_scorer_on_two_nodes_share_a_workspace(cluster, project, model_dir):
    nodes = [cluster.add_node(1), cluster.add_node(1)]
    shutil.copytree(TESTS / "rollout" / "programs", project.folder, dirs_exist_ok=True)
    settings = ["agent.function=files.py:solve", "agent.scorer=files.py:score", "workspace.sandbox=true"]
    config = configure(cluster, project, *settings, "cluster.agent_cpus=2")
    gateway = Gateway(SamplerBackend(ScriptedSampler([2, 3]), ChatTokenizer.load(str(model_dir), {})), 9)
    async with placed(config, with_model=False) as placement, contextlib.AsyncExitStack() as stack:
        runner = EpisodeRunner(config, project.run.logs, placement.launch_worker, placement.worker_capacity)
        for part in (gateway, runner):
            stack.push_async_callback(part.stop)
            await part.start()
        assert [len(find_processes(cluster.raylet(node), "etude.rollout.worker")) for node in nodes] == [1, 1]
        task = {"commands": ["pwd; touch file"], "check": "test -f file"}
        episode = await runner.run(EpisodeSpec("episode", "group", "train", task, 0, 1.0, 16), gateway)
    folder = Path(episode.answer[0][0].strip())
    assert episode.reward == 1 and folder.is_relative_to(project.run.path) and not folder.parent.exists()


@async_test
async def test_ranks_on_a_gpu_node_behave_as_local_processes_until_it_is_lost(cluster, project, monkeypatch):
    node = cluster.add_node(2, num_gpus=2, labels={"ray.io/accelerator-type": "H100"})  # in name only
    monkeypatch.setenv("JUDGE_KEY", "secret")
    settings = ["model.device=auto", "cluster.devices=2", 'cluster.forward_env=["JUDGE_KEY"]']
    with project.config.open("a") as file:
        file.write('[[services]]\nname = "env"\ncommand = ["serve", "{port}"]\n')
    config = configure(cluster, project, *settings, "cluster.wait_s=1")
    async with placed(config) as placement:
        assert placement.launch_worker is start_module  # where they reach the service
        ranks = [placement.place_rank(rank) for rank in range(2)]
        (first, channel), (second, other) = [await start_echo(rank.launch, project.folder) for rank in ranks]
        where = await ask(channel, "where")
        assert where["cwd"] == str(project.folder) and where["env"]["JUDGE_KEY"] == "secret"
        assert sorted(where["env"]["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        assert [rank.gpu for rank in ranks] == [0, 1]

        rng = random.Random(0)
        messages = [rng.randbytes(rng.choice([0, 10, 10, 1000, 300_000])) for _ in range(200)]
        for message in messages:
            channel.send(message)
            await asyncio.sleep(rng.choice([0, 0.001]))
        assert [await channel.receive() for _ in messages] == messages

        assert not await first.has_descendants()
        stray = await ask(channel, "spawn")
        assert await first.has_descendants()
        assert await ask(channel, "quit") == "final message"
        await first.wait()
        assert re.match(r"The echo on Ray node .* exited with code 3.\n  giving up", first.describe_exit())
        assert not first.is_lost and not is_alive(stray)

        assert await ask(other, 1) == 1
        cluster.lose(node)
        with pytest.raises(EOFError):
            await other.receive()
        assert second.is_lost and second.exit_code < 0 and "went away" in second.describe_exit()
    await until(lambda: cluster.alive() == 1)
    with pytest.raises(RunError, match=r"devices is 2, each needs a GPU.* 0 of 0 GPUs and 3 of 3 CPUs free"):
        async with placed(config):  # `auto` does not fall back on the CPUs
            pass


def test_a_killed_run_leaves_nothing(cluster, project, monkeypatch):
    agent = project.folder / "agent.py"
    stray = 'import subprocess\nsubprocess.Popen(["sleep", "600"], start_new_session=True)\n'
    agent.write_text(agent.read_text() + stray)
    (project.folder / "hold-0").touch()
    example = re.search(r"```toml\n(\[cluster\].*?)```", PAGE.read_text(), re.DOTALL)[1]
    project.config.write_text(project.config.read_text() + example)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)  # as in a Ray job
    with project.training("cluster.devices=1") as run:
        wait_until(lambda: (project.folder / "held").exists() or run.poll() is not None, 240)
        guards = find_guards(cluster)
        processes = [p for guard in guards for p in (guard.parent(), guard, *descendants(guard.pid))]
        assert [process.name() for process in processes].count("sleep") == 2, project.output
    wait_until(lambda: not any(map(is_alive, processes)))


def find_guards(cluster):
    return [p for p in cluster.processes_on(cluster.head) if is_alive(p) and "guard.py" in str(p.cmdline())]


@async_test
async def test_too_few_cpus_and_unseen_files_are_named(cluster, project):
    config = configure(cluster, project, "cluster.agent_cpus=9", "cluster.wait_s=0.5")
    with pytest.raises(RunError, match=r"they need 9 CPUs.* of 3 CPUs free.*lower cluster\.agent_cpus"):
        async with placed(config, with_model=False):
            pass
    placement = choose_placement(configure(cluster, project), with_model=False)
    (project.folder / "agent.py").unlink()  # as if only this machine had it
    with pytest.raises(ConfigError, match=r"^Ray node .* cannot see the file of agent\.function"):
        await placement.start()
    await placement.stop()


@async_test
async def test_no_cluster_is_ever_started(cluster, project, monkeypatch):
    before = set(psutil.Process().children())
    with socket.socket() as closed, pytest.raises(ConfigError, match="No Ray cluster answers at"):
        closed.bind(("127.0.0.1", 0))
        async with placed(
            configure(cluster, project, f"cluster.address=127.0.0.1:{closed.getsockname()[1]}")
        ):
            pass
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ConfigError, match="RAY_ADDRESS is 'local'"):
        choose_placement(configure(cluster, project, "cluster.address=auto"))
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("run_dir=session/runtime_resources/working_dir_files/job/run", "which Ray may delete"),
        ('cluster.forward_env=["NEVER_SET"]', "names NEVER_SET, which is not set"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(cluster, project, override, error):
    with pytest.raises(ConfigError, match=error):
        choose_placement(configure(cluster, project, override))
