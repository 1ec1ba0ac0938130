import pytest

from etude.recipes.sql.matching import ResultMatcher
from etude.recipes.sql.voting import vote

UP, DOWN = "SELECT age FROM person ORDER BY age", "SELECT age FROM person ORDER BY age DESC"


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        (["SELECT 4", "SELECT count(*) FROM pet", "SELECT 1 + 2"], 1),
        (["SELECT 1", "SELECT 2", "SELECT 2", "SELECT 1"], 0),
        (["SELECT x", "SELECT x", "", "", None, None, "SELECT 1"], 6),
        (["SELECT 1", "SELECT name, age FROM person", "SELECT age, name FROM person"], 1),
        (["SELECT 1", "SELECT 1", UP, DOWN, DOWN], 3),
        (["SELECT 1", "SELECT 1 WHERE 0", "SELECT 2 WHERE 0"], 1),
        (["SELECT x", None], 0),
    ],
    ids=["results", "tie", "errors", "columns", "order", "empty", "none runs"],
)
def test_the_commonest_result_wins(database, answers, winner):
    assert vote(ResultMatcher(database), answers) == winner
