import socket

import openai
import pytest

from etude import ConfigError, DataError, RunError
from etude.recipes.sql.agent import solve

GOOD = "SELECT count(*) FROM pet"
BROKEN = "SELECT count(*) FROM pets"


@pytest.fixture
def task(database):
    return {"database": str(database), "question": "How many pets?"}


def test_an_approved_query_is_the_answer(model, task):
    replies = [f"```sql\n{GOOD};\n```", "Yes."]
    assert model.run(solve, task, replies, query_max_tokens=70, check_max_tokens=9) == GOOD
    assert model.roles() == ["write", "check"]
    write, check = model.requests["key"]
    assert (write["max_completion_tokens"], check["max_completion_tokens"]) == (70, 9)
    assert set(write) == {"model", "messages", "max_completion_tokens", "stream"} and not write["stream"]
    assert "1 row: 3" in check["messages"][-1]["content"]


def test_a_rewrite_sees_the_error_and_the_review_even_if_the_model_approved(model, task):
    assert model.run(solve, task, [BROKEN, "yes, lovely", GOOD, "yes"]) == GOOD
    assert model.roles() == ["write", "check", "rewrite", "check"]
    prompt = model.requests["key"][2]["messages"][-1]["content"]
    assert BROKEN in prompt and "no such table: pets" in prompt and "lovely" in prompt


@pytest.mark.parametrize("turns", [1, 3, 12])
def test_unclear_verdicts_use_every_turn(model, task, turns):
    replies = [reply for turn in range(turns) for reply in (f"SELECT {turn}", "zq ##")]
    assert model.run(solve, task, replies, max_turns=turns) == f"SELECT {turns - 1}"
    assert model.roles() == ["write", *["check", "rewrite"] * (turns - 1)]


def test_checking_by_execution_rewrites_until_a_query_runs(model, task):
    assert model.run(solve, task, [BROKEN, "", "-- hm", GOOD], check="execution", max_turns=9) == GOOD
    assert model.roles() == ["write", "rewrite", "rewrite", "rewrite"]


def test_episodes_that_share_a_client_keep_their_own_keys(model, task):
    scripts = {f"key-{n}": [f"SELECT x{n}", f"SELECT {n}"] for n in range(30)}
    assert model.run_together(solve, task, scripts, check="execution") == [f"SELECT {n}" for n in range(30)]
    for n in range(30):
        assert f"no such column: x{n}\n" in model.requests[f"key-{n}"][1]["messages"][-1]["content"]


def test_a_failed_call_is_not_retried(model, task):
    with pytest.raises(openai.InternalServerError):
        model.run(solve, task, [500, GOOD, "yes"])
    assert model.roles() == ["write"]


def test_a_proxy_in_the_environment_is_not_used(model, task, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "OPENAI_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert model.run(solve, task, [GOOD], max_turns=1) == GOOD


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_turn": 2}, "max_turn is not an option.*max_turns"),
        ({"max_turns": 0}, "max_turns is 0"),
        ({"max_turns": "2"}, "max_turns is '2'"),
        ({"check": "llm"}, "'model' or 'execution'"),
    ],
)
def test_bad_options_are_refused_before_any_call(model, task, options, message):
    with pytest.raises(ConfigError, match=message):
        model.run(solve, task, [GOOD], **options)
    assert model.roles() == []


@pytest.mark.parametrize("change", [{"database": "gone.sqlite"}, {"question": None}])
def test_a_bad_task_fails_before_any_call_so_the_policy_is_not_blamed(model, task, change):
    with pytest.raises(DataError):
        model.run(solve, task | change, [GOOD])
    assert model.roles() == []


def test_a_database_that_goes_missing_after_a_reply_is_left_to_the_scorer(model, task, database):
    def replies():
        database.unlink()
        yield GOOD

    assert model.run(solve, task, replies()) == GOOD
    assert model.roles() == ["write"]


def test_a_sandbox_that_keeps_dying_is_left_to_the_scorer(model, task, monkeypatch):
    async def die(*args, **kwargs):
        raise RunError("The process that runs SQL ended twice")

    monkeypatch.setattr("etude.recipes.sql.agent.run_query_async", die)
    assert model.run(solve, task, [GOOD]) == GOOD
