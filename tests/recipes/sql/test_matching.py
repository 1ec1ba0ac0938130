import itertools
import json
import lzma
import random
from collections import Counter

import pytest
from support.spider import data_file

from etude import DataError
from etude.recipes.sql import execution_match
from etude.recipes.sql.tables import same_table


@pytest.mark.parametrize(("keep_distinct", "field"), [(False, "match"), (True, "match_keep_distinct")])
def test_agrees_with_the_official_evaluator(spider, keep_distinct, field):
    with lzma.open(data_file("spider_verdicts.jsonl.xz"), "rt", encoding="utf-8") as file:
        pairs = [json.loads(line) for line in file]
    assert pairs
    for pair in pairs:
        database = spider / "database" / pair["db_id"] / f"{pair['db_id']}.sqlite"
        assert execution_match(database, pair["gold"], pair["pred"], keep_distinct) == pair[field], pair


@pytest.mark.parametrize(
    ("gold", "predicted", "default", "keeping_distinct"),
    [
        ("SELECT name, age FROM person", "SELECT age, name FROM person ORDER BY age", True, True),
        ("SELECT name FROM person ORDER BY age", "SELECT name FROM person", False, False),
        ("SELECT name FROM person ORDER  BY age", "SELECT name FROM person", True, True),
        ("SELECT DISTINCT kind FROM pet", "SELECT kind FROM pet", True, False),
        ("SELECT 'distinct'", "SELECT ''", False, False),
        ("SELECT 1", "SELECT 1; SELECT 2", True, False),
        ("SELECT 1", "SELECT 1 UNION ALL SELECT 1", False, False),
        ("SELECT 1", "SELECT 1, 1", False, False),
        ("SELECT 1", "SELECT 2 > = 1", True, True),
        ("SELECT 2020", "SELECT year( curdate() )", True, True),
        ("SELECT 1, 2", "SELECT 1.0, 2", True, True),
        ("SELECT 1, 10", "SELECT 1.0, 10", False, False),
        ("SELECT 'a'", "SELECT 'a' || CAST(x'fe' AS TEXT)", True, True),
        ("SELECT 1 WHERE 0", "SELECT 2, 3 WHERE 0", True, True),
        ("SELECT 1 WHERE 0", "SELECT nothing FROM nowhere", False, False),
        ("SELECT 1 WHERE 0", " \n", False, False),
        ("SELECT 1", "SELECT " + "(" * 2000, False, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rules(database, gold, predicted, default, keeping_distinct):
    assert execution_match(database, gold, predicted) is default
    assert execution_match(database, gold, predicted, keep_distinct=True) is keeping_distinct


@pytest.mark.parametrize("gold", ["SELECT * FROM nowhere", "", "-- to do"])
def test_a_failing_gold_query_raises(database, gold):
    with pytest.raises(DataError, match="gold query fails"):
        execution_match(database, gold, "")


def shuffled(rows, rng):
    order = rng.sample(range(len(rows[0])), len(rows[0]))
    return [tuple(row[column] for column in order) for row in rng.sample(rows, len(rows))]


@pytest.mark.parametrize("ordered", [False, True])
def test_same_table_equals_trying_every_column_order(ordered):
    rng = random.Random(0)
    collect = list if ordered else Counter
    verdicts = Counter()
    for _ in range(600):
        width = rng.randint(1, 5)
        left = [tuple(rng.choice([0, 1]) for _ in range(width)) for _ in range(rng.randint(1, 5))]
        right = shuffled(left, rng)
        right[0] = tuple(rng.sample(right[0], width))
        expected = any(
            collect(left) == collect(tuple(row[column] for column in order) for row in right)
            for order in itertools.permutations(range(width))
        )
        assert same_table(left, right, ordered) == expected, (left, right)
        verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) > 50


def rings(*sizes):
    """Every row and every column has two ones, so no count tells the columns apart."""
    starts = itertools.accumulate(sizes, initial=0)
    pairs = [
        (at + i, at + (i + 1) % size) for at, size in zip(starts, sizes, strict=False) for i in range(size)
    ]
    return [tuple(int(column in pair) for column in range(sum(sizes))) for pair in pairs]


def test_wide_tables_of_alike_columns_are_matched_without_trying_every_order():
    rng = random.Random(0)
    assert same_table(rings(24), shuffled(rings(24), rng), ordered=False)
    assert same_table(rings(5, 19), shuffled(rings(19, 5), rng), ordered=False)
    assert not same_table(rings(24), shuffled(rings(12, 12), rng), ordered=False)
    nulls = (None,) * 200
    assert not same_table([(*nulls, 1, 2), (*nulls, 2, 1)], [(1, 2, *nulls), (1, 2, *nulls)], ordered=False)
