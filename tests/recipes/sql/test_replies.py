import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.recipes.sql.replies import approves, extract_query

STEP = "SELECT max(age) FROM person"
OTHER = "SELECT name FROM person ORDER BY age DESC LIMIT 1"
ANSWER = f"SELECT name FROM person WHERE age = ({STEP})"


def fenced(query):
    return f"\n```sql\n{query};\n```\n"


REPLIES = [
    "{}",
    "{}\n\nThis query finds the oldest person's name.",
    "{}\nExplanation: it compares ages",
    "{}\n\n### Why\nIt's simple",
    "The query is: {}",
    "You can use {}. It finds the oldest.",
    "**SQL:** {}",
    "The `SELECT` statement is `{}`, which finds the oldest.",
    "Select the name from the oldest row.\n{}",
    "Select rows by age:\n{}",
    "The SELECT clause takes names FROM the table.\n{}",
    "<sql>{}</sql>",
    "[SQL] {} [/SQL]",
    "<result>{}</result>",
    "<reasoning>\n" + OTHER + ";\n</reasoning>\n<answer>{}</answer>",
    "<answer>" + fenced("{}") + "</answer>" + fenced(OTHER),
    "```postgresql\n{}\n```",
    "First the age:" + fenced(STEP) + "Then the name:" + fenced("{}"),
    "A first try:" + fenced(OTHER) + "That misses ties." + fenced("{}") + "It returns:\n```\nDi\n```",
    "First:\n" + STEP + ";\nThen:\n{};",
    "```sql\n-- Step 1\n" + STEP + ";\n-- Final query\n{};\n```",
    "Step 1:" + fenced(STEP) + "So the final query is: {}",
    "Step 1:" + fenced(STEP) + "Step 2:\n```sql\n{};",
    "Start from `" + OTHER + "`, and keep ties:" + fenced("{}"),
    fenced("{}") + "The subquery finds the age:" + fenced(STEP),
    fenced("{}") + "Alternatively, sort:" + fenced(OTHER),
    fenced("{}") + "If you want one row:" + fenced(OTHER),
    fenced("{}") + "Here `SELECT name` picks the column.",
    fenced("{}") + "Again:\n```sql\nSELECT age FR",
    "The final query:" + fenced("{}") + "This one misses ties:" + fenced(OTHER),
    "{};\nQuestion: Who is youngest?\nAnswer:\n" + OTHER,
]


@pytest.mark.parametrize("reply", REPLIES, ids=range(len(REPLIES)))
def test_the_query_is_the_one_that_a_reader_would_take(reply):
    assert extract_query(reply.format(ANSWER)) == ANSWER


def test_a_query_in_json():
    query = 'SELECT "a b"\nFROM t'
    reply = json.dumps({"why": "It selects.", "sql": query})
    assert extract_query(reply) == extract_query(f"```json\n{reply}\n```") == query


@given(
    st.lists(
        st.sampled_from(
            ["Name", "T1.Age", "'a; b. The end.'", "'\nThis is text.\n'", "1.", '"Final: SELECT x"', "'</b>'"]
        ),
        min_size=1,
    ),
    st.sampled_from([" ", "\n", "\n\n  ", " -- Note: it's here.\n"]),
    st.sampled_from([str.upper, str.lower, str.title]),
    st.sampled_from(["{}", "{};", "Here it is:\n{}", fenced("{}")]),
)
def test_a_query_is_never_cut_or_changed(columns, gap, case, reply):
    clauses = [
        case("select"),
        f",{gap}".join(columns) + " AS x",
        case("from"),
        "Person",
        case("where a is null"),
    ]
    query = gap.join(clauses)
    assert extract_query(reply.format(query)) == query


@pytest.mark.parametrize(
    ("reply", "query"),
    [
        (" SELECT 1;\nThis selects one.", "SELECT 1"),
        ("Here:\n```sql\nSELECT 1\n```\nor ```SELECT 2```", "SELECT 1"),
        ("```SELECT 1```", "SELECT 1"),
        ("```sqlite\nSELECT name FR", "SELECT name FR"),
        ("The query is:\n\nselect 1", "select 1"),
        ("SELECT 'a;b', '```'; SELECT 2", "SELECT 'a;b', '```'"),
        ("<think>SELECT 0;</think>\nSELECT 1", "SELECT 1"),
        ("With pleasure:\n```sql\nSELECT 1\n```", "SELECT 1"),
        ("WITH t AS (\nSELECT 1)\nSELECT * FROM t\n```", "WITH t AS (\nSELECT 1)\nSELECT * FROM t"),
        ("With these tables, the query is:\nSELECT 1", "SELECT 1"),
        ("So:\nwith recursive n(x) as (\nSELECT 1) SELECT 2", "with recursive n(x) as (\nSELECT 1) SELECT 2"),
        ('So:\nWITH -- one\n"a b" AS (\nSELECT 1) SELECT 2', 'WITH -- one\n"a b" AS (\nSELECT 1) SELECT 2'),
        ("no\0idea; sorry", "no\0idea"),
        ("", ""),
    ],
    ids=ascii,
)
def test_extract_query(reply, query):
    assert extract_query(reply) == query


def test_only_a_leading_yes_approves():
    assert all(map(approves, ["yes", "**Yes**, it is.", ' "YES"']))
    assert not any(map(approves, ["", "no, yes would be wrong", "yesterday", "qzx"]))
