"""A run's state and settings: from real runs that go wrong, to the page."""

import contextlib
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from support.dashboards import new_run, served, visit, write_curve, write_run
from support.projects import Project, find_processes, forked_etude

from etude.config import Config
from etude.dashboard.state import find_state
from etude.records import Evaluation
from etude.store.checkpoints import TrainState
from etude.store.settings import split_secrets
from etude.store.validations import Validation

BREAKING_SCORER = """
def score_until_step_3(task, answer, episode):
    if int(episode.id.split("-")[1]) >= 4:
        raise KeyError("the scorer broke")
    return score(task, answer)
"""


def expect_state(page, name, *texts):
    expect(page.locator(".summary .state")).to_have_text(name)
    for text in texts:
        expect(page.locator(".status")).to_contain_text(text)


def test_a_scorer_that_breaks_in_mid_run(page, project):
    with (project.folder / "agent.py").open("a") as agent:
        agent.write(BREAKING_SCORER)
    assert forked_etude("train", project.config, "agent.scorer=agent.py:score_until_step_3").returncode == 1
    with served(project.run.path) as url:
        visit(page, url)
        expect_state(page, "failed", "the scorer broke", "Step 2 of 6", f"Logs: {project.run.logs}")
        visit(page, url, view="episodes")
        expect(page.locator("#top .state")).to_have_text("failed")
        expect(page.locator(".error").first).to_contain_text("the scorer broke")


def test_an_agent_that_never_imports(page, project):
    (project.folder / "agent.py").write_text("import no_such_package\n")
    assert forked_etude("train", project.config).returncode == 1
    with served(project.run.path) as url:
        visit(page, url)
        expect_state(page, "failed", "No module named 'no_such_package'", "Step 0 of 6")


@pytest.mark.parametrize(
    ("victim", "number", "name", "cause"),
    [
        ("model", signal.SIGKILL, "failed", "SIGKILL"),
        ("command", signal.SIGKILL, "failed", "ended without recording a cause"),
        ("command", signal.SIGINT, "stopped", "The same command resumes it"),
    ],
)
def test_a_live_run_of_epochs_and_how_it_ends(page, project, monkeypatch, victim, number, name, cause):
    monkeypatch.setattr("etude.dashboard.state._RECENT_S", 0)
    (project.folder / "hold-2").touch()
    project.run.logs.mkdir(parents=True)
    with served(project.run.path) as url, project.training("train.epochs=2") as process:
        visit(page, url)
        expect(page.locator(".status")).to_contain_text("collecting step 2", timeout=120_000)
        expect_state(page, "training", "Step 1 of 6", re.compile(r"\d s left"))
        if victim == "model":
            (process,) = find_processes(process.pid, "model_process")
        process.send_signal(number)
        expect_state(page, name, cause, "Step 1 of 6")


NOW = 1_000_000


@pytest.mark.parametrize(
    ("status", "holds_lock", "step_s", "name", "cause"),
    [
        ({"state": "starting"}, True, [], "starting", None),
        ({"idle_s": 100}, True, [1], "training", None),
        ({"idle_s": 200}, True, [1], "stalled", "for 3 minutes. Still collecting step 4: 2 episodes"),
        ({"idle_s": 200}, True, [150], "training", None),
        ({"updated_at": NOW - 600}, True, [1], "stalled", "written nothing for 10 minutes"),
        ({"updated_at": NOW - 2}, False, [1], "training", None),  # another user's process
        ({"updated_at": NOW - 60}, False, [1], "failed", "without recording a cause"),
        ({"updated_at": NOW - 60, "host": "elsewhere"}, False, [1], "training", None),
        ({"updated_at": NOW - 600, "host": "elsewhere"}, False, [1], "stalled", "on elsewhere"),
        ({"updated_at": 0, "state": "finished"}, False, [1], "finished", None),
    ],
)
def test_silence_is_judged_by_the_host_the_lock_and_the_usual_step(status, holds_lock, step_s, name, cause):
    live = {"state": "training", "host": socket.gethostname(), "updated_at": NOW}
    doing = {"activity": "collecting step 4", "waiting_for": "2 episodes"}
    state = find_state(live | doing | status, holds_lock, NOW, {"step": 3, "steps": 9, "step_s": step_s})
    assert state["name"] == name
    assert cause in state["cause"] if cause else "cause" not in state


def test_a_stall_and_a_report_of_an_unfinished_run_say_so(page, show, medium, tmp_path):
    folder = new_run(tmp_path / "run")
    with folder.claim():
        status = {"state": "training", "updated_at": time.time(), "idle_s": 300, "activity": "loading"}
        folder.status.path.write_text(json.dumps(status))
        visit(page, show(folder.path))
        expect_state(page, "stalled", "Nothing has moved for 5 minutes. Still loading")
    expect(page.get_by_text("It does not update")).to_have_count(int(medium == "report"))
    expect(page.locator(".status").get_by_text("as of")).to_have_count(int(medium == "report"))


@pytest.mark.parametrize("text", ["", "[]", '{"state": "training"}', "\udcff"])
def test_a_damaged_status_costs_only_the_cause(tmp_path, text):
    folder = new_run(tmp_path)
    folder.logs.mkdir()
    folder.status.path.write_bytes(text.encode(errors="surrogateescape"))
    assert folder.status.read() is None


@pytest.fixture(scope="module")
def resumed_and_other(tmp_path_factory, model_dir):
    def train(project, *commands):
        for overrides in commands:
            assert forked_etude("train", project.config, "agent.options.turns=3", *overrides).returncode == 0
        return project.run.path

    folder = tmp_path_factory.mktemp("settings")
    first = ["train.steps=1", "agent.options.token=first-secret"]
    later = ["train.steps=2", "train.lr=0.001", "agent.options.token=second-secret"]
    with ThreadPoolExecutor() as pool:
        projects = [Project(folder / name, model_dir) for name in "ab"]
        resumed = pool.submit(train, projects[0], first, later)
        return resumed.result(), train(projects[1], [*later, "agent.options.token=third-secret"])


def test_hidden_settings_that_differ_and_changes_on_resume_are_named(page, show, resumed_and_other):
    visit(page, show(*resumed_and_other))
    expect(page.locator(".summary .state")).to_have_text(["finished"] * 2)
    page.get_by_role("link", name="Settings changed after step 1").click()
    changes, settings = (page.locator("tbody").nth(index) for index in (0, 1))
    expect(changes.locator("tr")).to_have_text(
        ["train.steps112", "train.lr10.0030.001", "agent.options.token1hiddenhidden"]
    )
    differing = settings.locator(".differs", has_text="agent.")
    expect(differing).to_have_text("agent.options.tokenhidden value 1hidden value 2")
    expect(settings.locator("tr", has_text="agent.options.turns")).to_have_text(re.compile("hiddenhidden$"))
    for path in resumed_and_other:
        assert "-secret" not in (path / "run.json").read_text()


def test_an_option_has_one_checksum_and_the_keys_inside_it_are_secret_too():
    def checksums(users):
        agent = {"function": "json:dumps", "scorer": "json:loads", "options": {"users": users}}
        given = {"run_dir": "run", "model": {"path": "a/b"}, "data": {"train": __file__}, "agent": agent}
        return split_secrets(Config.model_validate(given))[1]

    found = checksums({"key-1": "Ann", "key-2": "Bo"})
    assert list(found) == ["agent.options.users"]
    assert found == checksums({"key-2": "Bo", "key-1": "Ann"}) != checksums({"key-1": "Ann"})


def test_a_workspaces_setup_command_is_secret_as_other_commands_are():
    agent = {"function": "json:dumps", "scorer": "json:loads"}
    given = {"run_dir": "run", "model": {"path": "a/b"}, "data": {"train": __file__}, "agent": agent}
    shown, checksums = split_secrets(
        Config.model_validate(
            given | {"workspace": {"setup": ["git", "clone", "https://a-secret@host/repo"]}}
        )
    )
    assert "a-secret" not in str(shown) and "sandbox" in shown["workspace"]
    assert list(checksums) == ["workspace.setup"]


def test_the_best_of_a_tie_is_the_one_that_was_saved(page, show, tmp_path):
    folder = new_run(tmp_path / "run")
    for step in (10, 20, 30):
        folder.validation_log.append(Validation(Evaluation("rl", step, 0.5, 8, 0, 0, {})).as_row())
    folder.checkpoints.commit(folder.checkpoints.begin(), TrainState(0, 20))
    visit(page, show(folder.path))
    expect(page.locator(".summary")).to_contain_text("Best0.5step 20Episodes")


def test_the_scores_before_rl_are_told_apart(page, show, run_dir):
    visit(page, show(run_dir))
    expect(page.locator(".summary")).to_contain_text("untrained 0.333, warm start 0.667")


def test_a_narrow_window_shows_both_values_of_a_changed_setting(page, show, resumed_and_other):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, show(resumed_and_other[0]), view="settings")
    expect(page.get_by_role("cell", name="0.001").first).to_be_in_viewport(ratio=1)


def test_no_gain_is_claimed_between_validations_that_do_not_compare(page, show, tmp_path):
    for name, episodes in [("same", 8), ("changed", 4)]:
        log = new_run(tmp_path / name).validation_log
        log.append(Validation(Evaluation("untrained", 0, 0.25, 8, 0, 0, {})).as_row())
        log.append(Validation(Evaluation("rl", 9, 0.75, episodes, 0, 0, {})).as_row())
    visit(page, show(tmp_path / "same", tmp_path / "changed"))
    expect(page.locator(".summary", has_text="+0.5by RL").locator("h2")).to_have_text("same")


def test_a_stray_file_and_damaged_lines_cost_only_themselves(page, show, tmp_path):
    runs = tmp_path / "runs"
    damaged = write_curve(runs / "damaged", [0.1, 0.2, 0.3]) / "metrics.jsonl"
    wrong_types = '{"step": 4, "scores": 5}\n{"step": 5, "entropy": "high"}\n'
    damaged.write_text(damaged.read_text().replace('{"step": 2', "{") + wrong_types)
    (write_curve(runs / "lost", [0.5]) / "run.json").write_text("{")
    write_run(runs / "whole")
    (runs / "notes.txt").touch()
    visit(page, show(*sorted(runs.iterdir())))
    expect(page.locator(".summary h2")).to_have_text(["damaged", "whole"])
    expect(page.locator(".large .series").first.locator("circle")).to_have_count(2)
    notes = ["run.json is damaged", "notes.txt is not a run folder", "metrics.jsonl: line 2 is damaged"]
    expect(page.locator("#notice p")).to_contain_text([*notes, "step 4 is not whole", "step 5 is not whole"])


def test_a_lost_server_marks_the_page_as_old_and_its_return_mends_it(page, tmp_path):
    path = write_run(tmp_path / "run")
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(served(path))
        visit(page, url, view="episodes", split="train")
        expect(page.locator(".task h2")).to_have_text("Which city?")
        stack.close()
        page.locator(".row").nth(1).click()
        expect(page.locator(".opened")).to_contain_text("Could not load this")
        expect(page.locator("#notice")).to_contain_text(re.compile(r"not answering.*as of \d"))
        stack.enter_context(served(path, port=int(url.split(":")[2].strip("/"))))
        expect(page.locator(".task h2")).to_have_text("Up 50% in a_b?")
        expect(page.locator("#notice")).to_be_hidden()
