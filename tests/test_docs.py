"""The links of every page, and the examples that no part's own tests run."""

import contextlib
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import DOCS, succeed
from support.projects import forked_etude

from etude.recipes.sql.presets import PRESETS
from etude.store.run_folder import RunFolder

ROOT = DOCS.parent
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", DOCS / "agents.md"], ids=lambda page: page.name)
def test_the_first_agent_runs_under_the_python_example(page, model_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    succeed("init", ".")
    Path("agent.py").write_text(blocks(page, "python")[0])
    config = Path("config.toml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_dir))
    config = re.sub(r"(tasks_per_step|group_size|max_tokens) = \d+", r"\1 = 2", config)
    Path("config.toml").write_text(config)

    (example,) = blocks(DOCS / "runs.md", "python")
    exec(example.replace("steps=20", "steps=1"), {})
    assert capsys.readouterr().out.startswith("1 ")
    (step,) = RunFolder(Path("runs/sums")).metrics.read()
    assert step["episodes_scored"] == 4


def test_the_tutorial_runs_from_its_first_file_to_a_served_answer(model_dir, tmp_path, monkeypatch):
    """With a tiny model and one step, so only the words of each command's last line are compared."""

    def last_words(output):
        return re.sub(r"\d[\d.]*", "", output.replace(str(tmp_path), "...").splitlines()[-1])

    page = DOCS / "tutorial.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for text in blocks(page, "python") + blocks(page, "toml"):
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_dir))
        Path(text.split()[1]).write_text(re.sub(r"\bsteps = \d+", "steps = 1", text))
    *commands, (serve, _), (ask, _) = re.findall(r"^\$ (.*)\n([^$]*)", "".join(blocks(page, "console")), re.M)
    for command, shown in commands:
        program, *arguments = shlex.split(command)
        if program == "python":
            subprocess.run([program, *arguments], check=True)
        else:
            done = forked_etude(*arguments, cwd=tmp_path)
            assert done.returncode == 0, done.stdout + done.stderr
            assert last_words(done.stdout) == last_words(shown)

    serve = f"exec env {serve.replace('8000', '0')}"
    with subprocess.Popen(serve, shell=True, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())[1]
            subprocess.run(ask.replace("8000", port), shell=True, check=True)
        finally:
            server.terminate()


def test_the_sql_example_gives_the_verdicts_that_it_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sqlite3.connect("pets.sqlite")) as database:
        database.executescript("CREATE TABLE pet (kind); INSERT INTO pet VALUES ('dog'), ('dog');")
    (example,) = blocks(DOCS / "sql.md", "python")
    exec(
        example.replace("\nexecution_match(", "\nverdicts += execution_match(").replace("  #", ",  #"),
        names := {"verdicts": ()},
    )
    assert [str(verdict) for verdict in names["verdicts"]] == re.findall(r"# (\w+)", example) != []


def test_the_settings_of_the_spider_result_are_the_presets():
    assert blocks(DOCS / "sql.md", "toml") == [PRESETS["smol-1.7b"].settings.lstrip()]
