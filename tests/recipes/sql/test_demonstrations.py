import re

import pytest

from etude.recipes.sql import execution_match
from etude.recipes.sql.agent import solve
from etude.recipes.sql.data.demonstrations import DemonstrationPlan, make_demonstrations
from etude.recipes.sql.data.mistakes import list_mistakes, tidy
from etude.recipes.sql.data.sources import Record
from etude.recipes.sql.options import SqlOptions

GOLD = "SELECT pet.name FROM pet JOIN person ON owner = id WHERE age > 35 AND kind = 'dog'"


def record(database, question="Which dogs?", query=GOLD):
    return Record("questions", 1, database, database.stem, question, query)


def conversations(records, seed=0, plan=None, **options):
    rows = make_demonstrations(records, SqlOptions(**options), plan or DemonstrationPlan(), seed)
    return [row["messages"] for row in rows]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("check", ["model", "execution"])
def test_demonstrations_are_what_the_agent_would_send(model, database, check, seed):
    shown = conversations([record(database)], seed, check=check)
    mistake = re.search("Query: (.*)", shown[-1][1]["content"])[1]
    assert not execution_match(database, GOLD, mistake, keep_distinct=True)
    if check == "model":
        write, approval, rejection, rewrite = shown
        shown = [write, rejection, rewrite, approval]
    replies = [messages[-1]["content"] for messages in shown]
    task = {"database": str(database), "question": "Which dogs?"}
    assert replies[0] == model.run(solve, task, [mistake, *replies[1:]], check=check) == GOLD
    assert [request["messages"] for request in model.requests["key"]] == [messages[:-1] for messages in shown]
    assert all(
        [message["role"] for message in messages] == ["system", "user", "assistant"] for messages in shown
    )


def test_one_turn_needs_only_write(database):
    assert len(conversations([record(database)], max_turns=1)) == 1


def test_the_seed_decides_the_mistakes(database):
    records = [record(database)] * 12
    assert conversations(records, seed=1) == conversations(records, seed=1) != conversations(records, seed=2)


def test_whole_databases_are_left_for_rl(make_database):
    records = [record(make_database(name=f"{n}.sqlite"), question=f"about {n}") for n in range(10)] * 2
    shown = conversations(records, plan=DemonstrationPlan(unseen_share=0.3), max_turns=1)
    assert len(shown) == 14 and len({messages[1]["content"] for messages in shown}) == 7


def test_with_one_database_whole_queries_are_left_for_rl(database):
    records = [record(database, query=f"SELECT {n}") for n in range(10)] * 2
    shown = conversations(records, plan=DemonstrationPlan(unseen_share=0.3), max_turns=1)
    assert len(shown) == 14 and len({messages[2]["content"] for messages in shown}) == 7


def test_tidy_leaves_quoted_text_alone():
    assert tidy("SELECT  a ,  [b  c] -- it's\n FROM t WHERE x  =  'p ,  q;' ;") == (
        "SELECT a, [b  c] FROM t WHERE x = 'p ,  q;'"
    )


def test_a_dropped_clause_ends_at_its_own_subquery():
    mistakes = list_mistakes("SELECT a FROM t WHERE a IN (SELECT b FROM u WHERE b) ORDER BY a", tables=[])
    assert [mistake.query for mistake in mistakes if mistake.reason == "missing filter"] == [
        "SELECT a FROM t ORDER BY a",
        "SELECT a FROM t WHERE a IN (SELECT b FROM u ) ORDER BY a",
    ]
