"""The layouts in which public data sets store demonstrations, and their marks."""

import contextlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import tiny_tokenizer
from support.projects import write_rows

from etude import DataError
from etude.data import read_demonstrations
from etude.data.conversations import Turn, read_turns
from etude.gateway import ChatTokenizer
from etude.gateway.chat.message_parser import parse_tools

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Add\n1 and 2"}
ASSISTANT = {"role": "assistant", "content": "Três"}
ASK, SAY = USER["content"], ASSISTANT["content"]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ADD = {"name": "add", "arguments": {"a": 1}}
CALL = {"id": "", "type": "function", "function": ADD}
RESULT = {"role": "tool", "content": '{"sum": 3}'}


def sharegpt(*turns):
    return [{"from": name, "value": value} for name, value in turns]


def parts(*given, key="text"):
    return [{"type": kind, key: value} for kind, value in given]


def read(tmp_path, *rows):
    write_rows(tmp_path / "d.jsonl", rows)
    return read_demonstrations(tmp_path / "d.jsonl")


PLAIN = {
    "messages": {"id": 1, "messages": [SYSTEM, USER, ASSISTANT]},
    "as JSON text": {"messages": json.dumps([SYSTEM, USER, ASSISTANT])},
    "ShareGPT": {"system": "Be brief.", "conversations": sharegpt(("human", ASK), ("gpt", SAY))},
    "capitals": {"conversations": sharegpt(("System", "Be brief."), ("User", ASK), ("Assistant", SAY))},
    "its own system message wins": {"system": "Other.", "conversation": [SYSTEM, USER, ASSISTANT]},
    "exchanges": {"system": "Be brief.", "conversation": [{"human": ASK, "assistant": SAY}]},
    "Alpaca": {"system": "Be brief.", "instruction": "Add", "input": "1 and 2", "output": SAY, "text": "x"},
    "Alpaca with no input": {"system": "Be brief.", "instruction": ASK, "input": "", "output": SAY},
    "Dolly": {"system": "Be brief.", "instruction": "Add", "context": "1 and 2", "response": SAY},
    "OpenOrca": {"system_prompt": "Be brief.", "question": ASK, "response": SAY},
    "input and output": {"input": [SYSTEM, USER], "output": SAY},
    "a worked solution": {"system": "Be brief.", "problem": ASK, "solution": SAY, "answer": "3"},
    "prompt and completion": {"system": "Be brief.", "prompt": ASK, "completion": SAY},
    "as messages": {"prompt": [SYSTEM, USER], "completion": [ASSISTANT], "label": True},
    "a preference": {"prompt": [SYSTEM, USER], "chosen": [ASSISTANT], "rejected": [{"content": "4"}]},
    "whole preferences": {"prompt": ASK, "chosen": [SYSTEM, USER, ASSISTANT], "rejected": []},
    "with no prompt": {"chosen": [SYSTEM, USER, ASSISTANT]},
    "ShareGPT's preference": {"conversations": [SYSTEM, USER], "chosen": {"from": "gpt", "value": SAY}},
    "parts": {
        "messages": [
            SYSTEM,
            USER | {"content": parts(("text", "Add\n"), ("input_text", "1 and 2"))},
            ASSISTANT | {"content": parts(("text", SAY), key="value"), "tool_calls": None},
        ]
    },
}


@pytest.mark.parametrize("layout", PLAIN)
def test_each_layout_gives_the_same_turn(layout):
    assert read_turns(PLAIN[layout]) == [Turn([SYSTEM, USER], ASSISTANT)]


TAGGED = f"<tool_call>\n{json.dumps(ADD)}\n</tool_call>"
WITH_TOOLS = {
    "OpenAI": (
        {"tools": TOOLS},
        [{"role": "assistant", "reasoning": "Hm.", "tool_calls": [CALL, CALL]}, RESULT, RESULT],
    ),
    "calls as JSON text": (
        {"tools": [json.dumps(FUNCTION)]},
        [
            {"role": "assistant", "content": None, "thinking": "Hm.", "tool_calls": json.dumps([ADD, ADD])},
            *[{"role": "ipython", "content": {"sum": 3}}] * 2,
        ],
    ),
    "ShareGPT": (
        {"tools": json.dumps([FUNCTION])},
        sharegpt(
            ("function_call", f"<think>\nHm.\n</think>\n\n{json.dumps([ADD, ADD])}"),
            *[("observation", RESULT["content"])] * 2,
        ),
    ),
    "Hermes": (
        {"tools": json.dumps(TOOLS)},
        [
            {"from": "gpt", "value": f"{TAGGED}\n{TAGGED}\n", "reasoning_content": "Hm."},
            {"from": "tool", "value": f"<tool_response>\n{RESULT['content']}\n</tool_response>\n" * 2},
        ],
    ),
    "ms-swift": (
        {"tools": json.dumps(TOOLS)},
        [
            {"role": "assistant", "content": "", "reasoning_content": "Hm."},
            *[{"role": "tool_call", "content": json.dumps(ADD)}] * 2,
            *[RESULT | {"role": "tool_response"}] * 2,
        ],
    ),
    "parts": (
        {"functions": [FUNCTION]},
        [
            {
                "role": "assistant",
                "content": parts(("reasoning", "Hm."), *[("tool_call", json.dumps(ADD))] * 2, key="value"),
            },
            *[{"role": "function", "content": parts(("text", RESULT["content"]))}] * 2,
        ],
    ),
}


@pytest.mark.parametrize("layout", WITH_TOOLS)
def test_each_layout_gives_the_same_tool_calls(layout):
    tools, messages = WITH_TOOLS[layout]
    calling = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL, CALL]}
    assert read_turns(tools | {"conversations": [USER, *messages, ASSISTANT]}) == [
        Turn([USER], calling, TOOLS),
        Turn([USER, calling, RESULT, RESULT], ASSISTANT, TOOLS),
    ]


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_a_tool_keeps_its_parameters_under_another_name(key):
    tools = [{"name": "add", key: FUNCTION["parameters"]}]
    [turn] = read_turns({"messages": [USER, ASSISTANT], "tools": tools})
    assert parse_tools(turn.tools) == TOOLS


@pytest.mark.parametrize(
    "notes",
    [
        {"episode_id": "e", "calls": 2},
        {"system": 3},
        {"system": {"os": "linux"}},
        {"functions": ["add", "main"]},
        {"chosen": True},
        {"image": "python:3.12"},
    ],
    ids=str,
)
def test_a_data_sets_own_fields_beside_messages_change_nothing(tmp_path, notes):
    [kept] = read(tmp_path, notes | {"messages": [USER, ASSISTANT, USER]}).kept
    assert kept.turns == [Turn([USER], ASSISTANT)]


def test_a_deprecated_function_call_is_a_tool_call():
    [turn] = read_turns({"messages": [USER, {"role": "assistant", "content": None, "function_call": ADD}]})
    assert turn.reply == {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_weight": 0.0},
        {"loss_scale": 0},
        {"step_loss_mask": 0},
        {"train": False},
        {"training": False},
        {"masked": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"loss": False, "weight": 1},
    ],
    ids=str,
)
def test_a_marked_turn_is_only_context(tmp_path, mark):
    mistake = {"role": "assistant", "content": "5"}
    found = read(tmp_path, {"messages": [USER, mistake | mark, USER | mark, ASSISTANT | {"weight": None}]})
    assert found.kept[0].turns == [Turn([USER, mistake, USER], ASSISTANT)]
    assert found.left_out == {"turns that are only context": 1}


def test_a_marked_call_makes_its_whole_turn_context():
    call = {"role": "tool_call", "content": json.dumps(ADD), "loss": False}
    turns = read_turns({"messages": [USER, ASSISTANT, call, RESULT, ASSISTANT | {"loss_weight": 0.5}]})
    assert [turn.weight for turn in turns] == [0, 0.5]


def test_alpacas_history_is_learned_and_a_prompts_is_not():
    alpaca = read_turns({"instruction": ASK, "output": SAY, "history": [[ASK, SAY]]})
    prompted = read_turns({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]})
    assert alpaca == [Turn([USER], ASSISTANT), Turn([USER, ASSISTANT, USER], ASSISTANT)]
    assert prompted == [Turn([USER], ASSISTANT, weight=0), alpaca[1]]


def test_rows_with_nothing_to_copy_are_counted(tmp_path):
    good = {"messages": [USER, ASSISTANT]}
    bad = [
        good | {"label": False},
        {"images": ["a.png"], "messages": [USER | {"content": [{"type": "image"}]}, ASSISTANT]},
        {"image": "a.png", "conversations": sharegpt(("human", "<image>\nWhat is it?"), ("gpt", SAY))},
        {"messages": [USER, ASSISTANT | {"loss": False}]},
    ]
    found = read(tmp_path, *bad, good | {"label": 0})
    assert [each.place for each in found.kept] == [f"{tmp_path / 'd.jsonl'}, line 5"]
    assert list(found.left_out.values()) == [1, 2, 1]
    assert "holds the right answer, rename it" in found.warning and not read(tmp_path, good).warning
    with pytest.raises(DataError, match=r"all was left out \(rows labelled false: 1; rows with images"):
        read(tmp_path, *bad)


def test_tables_and_parquet_hold_them_too(tmp_path):
    (tmp_path / "d.csv").write_text(f"Instruction;Input;Output\nAdd;1 and 2;{SAY}\n", encoding="utf-8")
    rows = [{"messages": [USER, ASSISTANT | {"weight": weight}]} for weight in (0, None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    assert [each.turns for each in read_demonstrations(tmp_path / "d.*").kept] == [
        [Turn([USER], ASSISTANT)]
    ] * 2


@pytest.mark.parametrize(("label", "kept"), [("FALSE", 1), ("false", 1), ("TRUE", 2)])
def test_a_label_in_a_table_is_text(tmp_path, label, kept):
    (tmp_path / "d.csv").write_text(f"prompt,completion,label\nAdd 1,2,{label}\nAdd 2,3,true\n")
    assert len(read_demonstrations(tmp_path / "d.csv").kept) == kept


def test_the_fingerprint_of_messages_is_as_released(tmp_path):
    marked = ASSISTANT | {"thinking": "Hm.", "weight": 1}
    found = read(tmp_path, {"id": 7, "messages": [USER, marked], "tools": TOOLS})
    assert found.contents == [[USER | {"tools": TOOLS}, marked]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Messages": [USER, ASSISTANT]}, "Rename 'Messages'"),
        ({"messages": "Hi"}, "'messages' is no list"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": "[]", "chosen": SAY}, "nothing to learn"),
        ({"stage": "rl", "text": "Hi"}, "no prompt with its reply, among stage, text"),
        ({"instruction": ASK, "output": ""}, "'output' is empty"),
        ({"prompt": ASK, "responses": "3"}, "no 'response'. Rename 'responses'"),
        ({"prompt": ASK, "answer": 3}, "'answer' must be text"),
        ({"prompt": ASK, "output": SAY, "history": ["Hi"]}, "'history' is no list of pairs"),
        ({"messages": [USER, "Hi"]}, "message 2 is not an object"),
        ({"messages": [USER, ASSISTANT | {"content": None}]}, "message 2 has no text for 'content'"),
        ({"messages": [USER, ASSISTANT | {"role": "asistant"}]}, "'asistant', not 'assistant'"),
        ({"messages": [USER | {"role": ""}, ASSISTANT]}, "message 1 has the unknown role"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ASSISTANT]}, "part of type 'image'"),
        ({"messages": [USER, ASSISTANT | {"weight": "no"}]}, "has 'no' for 'weight'"),
        ({"messages": [USER, ASSISTANT | {"weight": -1}]}, "has -1 for 'weight'"),
        ({"conversations": sharegpt(("human", ASK), ("function_call", "add(1)"))}, "2 has a tool call that"),
        ({"messages": [USER, ASSISTANT], "tools": "[{'name': 'add'}]"}, "'tools' is no list of tools"),
        ({"messages": [ASSISTANT, USER]}, "nothing to learn"),
        ({"messages": [ASSISTANT, USER, ASSISTANT]}, "first message is the assistant's"),
    ],
)
def test_a_bad_demonstration_is_named(tmp_path, row, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        read(tmp_path, PLAIN["messages"], row)


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from places(item)


ROWS = [*PLAIN.values(), *(t | {"messages": [USER, *m, ASSISTANT]} for t, m in WITH_TOOLS.values())]
TOKENIZER = ChatTokenizer(tiny_tokenizer(), {})


@settings(max_examples=600)
@given(
    st.sampled_from(ROWS),
    st.integers(0, 99),
    st.sampled_from([None, 0, "", "x", "[]", [], [1], [[]], {}, {"a": 1}]),
)
def test_a_row_with_any_wrong_value_gives_turns_or_our_error(row, position, value):
    row = json.loads(json.dumps(row))
    found = list(places(row))
    holder, key = found[position % len(found)]
    holder[key] = value
    with contextlib.suppress(DataError):
        for turn in read_turns(row):
            assert TOKENIZER.encode_turn(turn)[1][-1] == TOKENIZER.end_id
