"""Tool calls: how they are offered, read and shown to the model again."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from support.demonstrations import encode_demonstration
from support.models import END_ID, tiny_tokenizer
from support.processes import async_test
from support.tool_calls import QUESTION, TOOLS, hermes, llama, result

from etude.errors import DataError
from etude.gateway import ChatTokenizer

BOTH = f"Let me see.\n{hermes('Oslo')}\n{hermes('Köln')}"


@pytest.mark.parametrize(("name", "text"), [("qwen2_5", BOTH), ("qwen3", BOTH), ("llama3_1", llama("Köln"))])
@async_test
async def test_a_native_format_gives_the_templates_own_prompt(serve, templated, name, text):
    tokenizer, base = templated(name)
    async with serve(text, tokenizer=tokenizer, max_tokens=400) as s:
        reply = await s.chat(messages=[QUESTION], tools=TOOLS)
        message = reply.choices[0].message
        results = [result(call.id, call.function.arguments) for call in message.tool_calls]
        await s.chat(messages=[QUESTION, message, *reversed(results)], tools=TOOLS)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    first, second = s.session.calls
    turn = message.to_dict()
    assert (first.reply, first.tools, first.tool_calls) == (text, TOOLS, turn["tool_calls"])
    assert reply.choices[0].finish_reason == "tool_calls"
    for call in turn["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    assert call["function"] == {"name": "weather", "arguments": {"city": "Köln"}}
    expected = base.apply_chat_template([QUESTION, turn, *results], TOOLS, add_generation_prompt=True)
    assert second.prompt_ids == expected["input_ids"]


@async_test
async def test_the_fallback_is_plain_turns(serve, reference):
    async with serve(BOTH, max_tokens=400) as s:
        message = (await s.chat(messages=[QUESTION], tools=TOOLS)).choices[0].message
        results = [
            result(call.id, text) for call, text in zip(message.tool_calls, ["cold", "mild"], strict=True)
        ]
        await s.chat(messages=[QUESTION, message, *results, {"role": "user", "content": "So?"}], tools=TOOLS)
    system, *turns = reference.decode(s.session.calls[1].prompt_ids).split("<|im_end|>\n<|im_start|>")
    assert json.dumps(TOOLS[0]["function"]) in system
    answers = "<tool_response>\ncold\n</tool_response>\n<tool_response>\nmild\n</tool_response>"
    assert turns == ["user\nIs it warm?", f"assistant\n{BOTH}", f"user\n{answers}\nSo?", "assistant\n"]


@async_test
async def test_a_template_with_no_system_role_gets_the_tools_from_the_user(serve, templated):
    tokenizer, base = templated("gemma")
    async with serve(tokenizer=tokenizer) as s:
        await s.chat(messages=[QUESTION], tools=TOOLS)
    assert "user\nYou can use these tools" in base.decode(s.session.calls[0].prompt_ids)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("smollm2", 'Hm. <tool_call>{"arguments":{"city" :"Oslo"},"name":"weather"}</tool_call> Done'),
        ("qwen3", f"<think>\nIt may be.\n</think>\n\n{hermes('Oslo').replace(': ', ':')}"),
        ("llama3_1", f"{llama('Oslo')}\n{llama('Rome')}"),
    ],
)
@async_test
async def test_a_resent_tool_call_keeps_its_sampled_text_unless_it_was_edited(serve, templated, name, text):
    tokenizer, base = templated(name)
    async with serve(text, tokenizer=tokenizer, max_tokens=400) as s:
        turn = (await s.chat(messages=[QUESTION], tools=TOOLS)).choices[0].message.to_dict()
        for arguments in ('{ "city":"Oslo" }', '{"city": "Bern"}'):
            turn["tool_calls"][0]["function"]["arguments"] = arguments
            await s.chat(messages=[QUESTION, turn, result(turn["tool_calls"][0]["id"], "cold")], tools=TOOLS)
    first, echoed, edited = s.session.calls
    shared = first.prompt_ids + first.completion_ids[:-1]
    assert echoed.prompt_ids[: len(shared)] == shared
    assert "Bern" in base.decode(edited.prompt_ids)


@pytest.mark.parametrize(
    ("text", "content", "names"),
    [
        (hermes("Oslo")[:40], hermes("Oslo")[:40], []),
        (f"{hermes('Oslo')}\n{hermes('Rome')[:40]}", f"\n{hermes('Rome')[:40]}", ["weather"]),
        (hermes("Oslo", "unheard_of"), None, ["unheard_of"]),
        (BOTH, "Let me see.", ["weather", "weather"]),
        (hermes("</tool_call>"), None, ["weather"]),
        (hermes("Oslo").removesuffix("</tool_call>"), None, ["weather"]),
        (hermes("\\ud800"), hermes("\\ud800"), []),
        ("", "", []),
    ],
)
@async_test
async def test_the_agent_can_go_on_from_any_reply_and_its_tokens_train(
    serve, reference, text, content, names
):
    async with serve(text, max_tokens=400) as s:
        message = (await s.chat(messages=[QUESTION], tools=TOOLS)).choices[0].message
        calls = message.tool_calls or []
        await s.chat(messages=[QUESTION, message, *(result(call.id, None) for call in calls)], tools=TOOLS)
    assert (message.content, [call.function.name for call in calls]) == (content, names)
    assert len({call.id for call in calls}) == len(calls)
    first = s.session.calls[0]
    assert (first.completion_ids, first.trainable) == ([*reference.encode(text), END_ID], True)


@async_test
async def test_calls_are_read_only_if_tools_are_on_offer_and_parallel_ones_can_be_turned_off(serve):
    async with serve(BOTH, max_tokens=400) as s:
        for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
            assert (await s.chat(**options)).choices[0].message.content == BOTH
        [call] = (await s.chat(tools=TOOLS, parallel_tool_calls=False)).choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Oslo"}'
    assert s.session.calls[0].prompt_ids == s.session.calls[1].prompt_ids


@async_test
async def test_tags_that_are_special_tokens_are_still_read(serve):
    base = tiny_tokenizer()
    base.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<tool_call>", "</tool_call>"]})
    async with serve(base.encode(f"<|im_start|>{hermes('Oslo')}"), tokenizer=ChatTokenizer(base, {})) as s:
        message = (await s.chat(tools=TOOLS)).choices[0].message
    assert (message.content, len(message.tool_calls)) == (None, 1)


@async_test
async def test_a_tool_result_past_the_context_is_refused_not_truncated(serve):
    async with serve(hermes("Oslo"), max_tokens=400) as s:
        message = (await s.chat(messages=[QUESTION], tools=TOOLS)).choices[0].message
        with pytest.raises(openai.BadRequestError) as caught:
            await s.chat(
                messages=[QUESTION, message, result(message.tool_calls[0].id, "x" * 2048)], tools=TOOLS
            )
    assert (caught.value.code, len(s.sampler.requests)) == ("context_length_exceeded", 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("smollm2", BOTH),
        ("qwen2_5", BOTH),
        ("qwen3", f"<think>\nHm\n</think>\n\n{BOTH}"),
        ("llama3_1", llama("Oslo")),
    ],
)
@async_test
async def test_a_demonstration_is_the_same_conversation_through_the_gateway(serve, templated, name, text):
    tokenizer, messages = templated(name)[0], [QUESTION]
    last = "<think>\nSo\n</think>\n\nNo." if name == "qwen3" else "No."
    async with serve((text, last), tokenizer=tokenizer, max_tokens=400) as s:
        for _ in range(2):
            turn = (await s.chat(messages=messages, tools=TOOLS)).choices[0].message.to_dict()
            messages += [turn, *(result(call["id"], "cold") for call in turn.get("tool_calls", []))]
    demonstration = [QUESTION | {"tools": TOOLS}, *messages[1:]]
    sampled = [(call.prompt_ids, call.completion_ids) for call in s.session.calls]
    assert encode_demonstration(tokenizer, demonstration) == sampled
    for call in messages[1]["tool_calls"]:  # as data sets usually hold them
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        del call["id"]
    assert encode_demonstration(tokenizer, demonstration) == sampled


def test_broken_tools_in_a_demonstration_are_a_data_error(tokenizer):
    with pytest.raises(DataError, match=r"tools\[0\]"):
        encode_demonstration(tokenizer, [QUESTION | {"tools": [{}]}, {"role": "assistant", "content": "x"}])
