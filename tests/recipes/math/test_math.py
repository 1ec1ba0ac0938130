import json
import lzma
import random
from fractions import Fraction

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import invoke, succeed
from support.processes import async_test
from support.projects import write_rows
from support.scripted_model import scripted_model, tool_calls
from support.spider import data_file

import etude
from etude.config.loading import load_config
from etude.data import read_demonstrations
from etude.recipes.math import calculate, final_number
from etude.recipes.math.generated import generate_problems
from etude.recipes.math.template.agent import solve
from etude.recipes.math.template.scorer import score
from etude.recipes.tools.tool import ToolFailed
from etude.records import CallView

PROBLEMS = generate_problems(30, random.Random(1))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 9 * 2 = <<9*2=18>>18.\n#### 18", 18),
        ("#### $1,250.50", "1250.5"),
        ("#### 1,234,567 dollars, after 3 days", 1234567),
        ("#### -3", -3),
        ("It costs -$3.", -3),
        ("It falls by 16-3", 3),
        ("So it is 18.", 18),
        ("About .5 of them", "1/2"),
        ("So it is 3/4 of a cup.", "3/4"),
        ("$\\boxed{\\frac{3}{4}}$ of 12", "3/4"),
        ("\\boxed{\\$1{,}000}", 1000),
        ("#### 1. Add\n2 + 3 is 5\n#### Step 2\nSo 10", 10),
        ("#### 1) Add\n#### 2. **Double**\nSo 10", 10),
        ("#### 72 Clips in 2 months", 72),
        ("#### **18** (9 * 2)", 18),
        ("\\boxed{\\frac{-3}{4}}", "-3/4"),
        ("It is 1, 2, 3 or 4", 4),
        ("#### 7 or 8", 7),
        ("#### 7\nNo:\n#### 8", 8),
        ("I cannot say.", None),
        ("1/0", None),
        pytest.param("9" * 5000, None, id="endless"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (None if number is None else Fraction(number))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(12 + 3) * 4", "60"),
        ("0.1 + .2", "0.3"),
        ("2/3", "0.666666667"),
        ("10**30 + 1/2", f"1{'0' * 30}.5"),
        ("$1,200 x 05 =", "6000"),
        ("20% * 50", "10"),
        ("20 % 6 + 7 // 2", "5"),
        ("-2^3 + 9 ** 0.5", "-5"),
        ("1.05 * 100", "105"),
        ("1000 * (1 + .06/12)**240", "3310.20447581"),
        ("(1 + 1/10**20)**10**20", "2.71828183"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("abs(-1)", "only numbers"),
        ("(1).real", "only numbers"),
        ("(2)(3)", "only numbers"),
        ("...", "only numbers"),
        ("1e999999999", "only numbers"),
        ("", "only numbers"),
        ("9**9**9**9", "too many digits"),
        ("3**999.5", "too many digits"),
        ("1.5**10**30", "too many digits"),
        ("0.5**10**30", "too many digits"),
        ("(-8)**0.5", "no such root"),
        ("1/(2-2)", "division by zero"),
        pytest.param("(" * 500, "200 characters", id="deep"),
    ],
)
def test_the_calculator_takes_only_arithmetic(expression, message):
    with pytest.raises(ToolFailed, match=message):
        calculate(expression)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"0179+-*/%().,^ ", "**", "99", "0.5"]), max_size=14).map("".join))
def test_any_expression_gives_a_number_or_a_message(expression):
    try:
        result = calculate(expression)
    except ToolFailed:
        return
    assert len(result) > 100 or final_number(result) == Fraction(result)


@async_test
async def test_the_agent_repeats_a_demonstration_and_is_paid(tmp_path):
    succeed("init", "math", tmp_path)
    options = load_config(tmp_path / "config.toml", []).agent.options
    train, val = (etude.read_tasks(tmp_path / f"{name}.jsonl") for name in ("train", "val"))
    assert not {task["answer"] for task in train} & {task["answer"] for task in val}
    shown = read_demonstrations(tmp_path / "demonstrations.jsonl").kept
    task, turns = next(
        (task, each.turns) for task, each in zip(train, shown, strict=True) if len(each.turns) == 3
    )

    def sampled(reply):
        functions = [call["function"] for call in reply.get("tool_calls", [])]
        return reply["content"] + tool_calls(*((f["name"], json.loads(f["arguments"])) for f in functions))

    async with scripted_model([sampled(turn.reply) for turn in turns]) as model:
        answer = await solve({"question": task["question"]}, model.llm(options))
    assert [m["content"] for m in model.calls[-1].messages] == [m["content"] for m in turns[-1].history]
    assert model.calls[-1].tools == turns[-1].tools
    episode = etude.EpisodeView(
        "e", "train", [CallView("c", "agent", [], "", c.tool_calls) for c in model.calls]
    )
    assert score(task, answer, episode) == {"reward": True, "calculations": 2}
    assert not score(task, answer + "0", episode)["reward"] and not score(task, "", episode)["reward"]


@pytest.mark.parametrize(
    "name", ["grade_school_math/data/{}.jsonl", "main/{}-00000-of-00001.parquet", "gsm8k_{}.jsonl.xz"]
)
def test_gsm8k_is_read_as_it_is_published_and_its_test_set_is_kept_apart(tmp_path, name):
    for split, rows in (("train", PROBLEMS[:20]), ("test", PROBLEMS[20:]), ("train_socratic", PROBLEMS)):
        path = tmp_path / "gsm8k" / name.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_rows(path, rows)
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        if path.suffix == ".xz":
            path.write_bytes(lzma.compress(path.read_bytes()))
    succeed("init", "math", tmp_path / "p", "--gsm8k", tmp_path / "gsm8k")
    config = load_config(tmp_path / "p" / "config.toml", [])
    train, val = etude.read_tasks(config.data.train), etude.read_tasks(config.data.val)
    assert len(val) == 2 and sorted(train + val, key=PROBLEMS.index) == PROBLEMS[:20]
    assert etude.read_tasks(tmp_path / "p" / "test.jsonl") == PROBLEMS[20:]
    shown = read_demonstrations(config.warm_start.data).kept
    assert [each.turns[0].history[1]["content"] for each in shown] == [task["question"] for task in train]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.jsonl": PROBLEMS}, "has no training file"),
        ({"train.jsonl": PROBLEMS, "train.json": PROBLEMS}, "may hold the same problems"),
        ({"train.jsonl": [PROBLEMS[0], {"question": "?", "answer": "No"}]}, "problem 2 has no number"),
        ({"train.jsonl": PROBLEMS, "test.jsonl": [{"answer": "1"}]}, "problem 1 has no text for 'question'"),
    ],
)
def test_a_wrong_folder_is_explained_and_nothing_is_written(tmp_path, files, message):
    for name, rows in files.items():
        write_rows(tmp_path / name, rows)
    assert message in str(invoke("init", "math", tmp_path / "p", "--gsm8k", tmp_path).exception)
    assert "belongs to" in str(invoke("init", tmp_path / "p", "--gsm8k", tmp_path).exception)
    assert not (tmp_path / "p").exists()


def test_every_answer_of_gsm8k_is_read_and_its_calculations_agree(tmp_path):
    succeed("init", "math", tmp_path, "--gsm8k", data_file("gsm8k_train.jsonl.xz").parent)
    tasks = etude.read_tasks([tmp_path / f"{name}.jsonl" for name in ("train", "val", "test")])
    assert len(tasks) == 7473 + 1319
    for task in tasks:
        assert final_number(task["answer"]) == int(task["answer"].rpartition("####")[2].replace(",", ""))
        for marked in task["answer"].split("<<")[1:]:
            expression, _, result = marked.partition(">>")[0].rpartition("=")
            assert float(calculate(expression)) == pytest.approx(float(final_number(result)), rel=1e-6)
