"""A bad request gets a standard 4xx, is the agent's own mistake, and never reaches the sampler."""

import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json
from support.models import CHAT_TEMPLATE, VOCAB_SIZE, tiny_tokenizer

from etude.gateway import ChatTokenizer
from etude.gateway.dialects import DIALECTS
from etude.gateway.errors import Refusal
from etude.gateway.listener import MAX_BODY_BYTES
from etude.gateway.messages import MAX_MESSAGES
from etude.gateway.openai_fields import MAX_NESTING

USER = {"role": "user", "content": "hi"}
HELLO = {"model": "m", "messages": [USER]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


async def refused(s, route="/chat/completions", status=400, **options):
    got, body = await s.post(route, **options)
    assert (got, body["error"]["type"]) == (status, "invalid_request_error")
    assert (s.session.refusal, s.session.fault, s.sampler.requests) == (body["error"]["message"], None, [])
    return body["error"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True}, "stream"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [USER, {"role": "tool", "content": "1"}]}, "messages[1]"),
        ({"messages": [{"role": "wizard", "content": "1"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": []}, "messages"),
        ({"messages": [USER] * (MAX_MESSAGES + 1)}, "messages"),
        ({"model": None}, "model"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": [1]}, "stop"),
        ({"temperature": float("nan")}, None),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
    ],
)
async def test_a_bad_field_is_named(serve, fields, param):
    async with serve() as s:
        assert (await refused(s, json=HELLO | fields))["param"] == param


@pytest.mark.parametrize("prompt", [None, "", [], [-1], [VOCAB_SIZE], [10**30], [True], [1.5], ["a", "b"]])
async def test_a_bad_prompt_is_refused(serve, prompt):
    async with serve() as s:
        assert (await refused(s, "/completions", json={"model": "m", "prompt": prompt}))["param"] == "prompt"


async def test_an_id_that_the_tokenizer_has_and_the_model_lacks_is_refused(serve):
    async with serve(vocab_size=258) as s:
        await refused(s, json=HELLO | {"messages": [{"role": "user", "content": "ab"}]})


@pytest.mark.parametrize("body", [b"", b"[]", b'{"model": ', b'{"model": "\xff"}', b"[" * 100_000], ids=len)
async def test_a_broken_body_is_refused(serve, body):
    async with serve() as s:
        assert (await refused(s, data=body))["code"] == "invalid_json"


async def test_the_stated_nesting_limit_is_the_real_one(serve):
    def nested(levels):
        return HELLO | {"metadata": json.loads("[" * (levels - 1) + "1" + "]" * (levels - 1))}

    async with serve() as s:
        await refused(s, json=nested(MAX_NESTING + 1))
        assert (await s.post(json=nested(MAX_NESTING)))[0] == 200


async def test_the_body_limit_holds_with_and_without_a_length(serve):
    body = json.dumps(HELLO).encode().ljust(MAX_BODY_BYTES)

    async def chunks():
        yield body
        yield b" "

    async with serve() as s:
        await refused(s, status=413, data=io.BytesIO(body + b" "))
        await refused(s, status=413, data=chunks())
        assert (await s.post(data=io.BytesIO(body)))[0] == 200


async def test_an_unknown_route_lists_the_real_ones(serve):
    async with serve() as s:
        assert "/v1/chat/completions" in (await refused(s, "/responses", 404, json=HELLO))["message"]


@pytest.mark.parametrize("failure", ["raise_exception('no system role')", "1 / 0"])
async def test_a_template_that_raises_is_a_400(serve, failure):
    strict = tiny_tokenizer()
    strict.chat_template = "{% if messages[0].role == 'system' %}{{ FAIL }}{% endif %}" + CHAT_TEMPLATE
    strict.chat_template = strict.chat_template.replace("FAIL", failure)
    async with serve(tokenizer=ChatTokenizer(strict, {})) as s:
        error = await refused(s, json=HELLO | {"messages": [{"role": "system", "content": "x"}]})
    assert "chat template" in error["message"]


words = st.sampled_from(["role", "content", "type", "text", "name", "user", "assistant", "tool_calls"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
messages = st.lists(st.dictionaries(words, values, max_size=2).map(lambda fields: USER | fields), max_size=2)
names = st.sampled_from(["model", "messages", "prompt", "stop", "max_tokens", "top_p", "n", "tools", "seed"])


@settings(max_examples=300)
@given(st.sampled_from(list(DIALECTS)), st.dictionaries(names, values | messages, max_size=2), st.data())
def test_any_json_parses_to_a_sound_request_or_is_refused(route, changes, data):
    valid = HELLO if "chat" in route else {"model": "m", "prompt": "hi"}
    role = data.draw(st.none() | st.text(st.characters(), max_size=3))
    try:
        request = DIALECTS[route].parse(json.dumps(valid | changes).encode(), role)
    except Refusal as refusal:
        to_json([str(refusal), refusal.param])
        return
    texts = [request.role, request.model, *request.stop, *(v for m in request.messages for v in m.values())]
    assert all(isinstance(text, str) for text in texts)
    to_json(texts)
    assert request.max_tokens is None or request.max_tokens >= 1
    assert request.messages or all(type(token) is int for token in request.prompt)


@settings(max_examples=200)
@given(st.integers(0, 70), st.integers(0, 3), st.binary(max_size=4))
def test_damaged_bytes_raise_nothing_but_a_refusal(at, removed, inserted):
    body = json.dumps(HELLO).encode()
    for dialect in DIALECTS.values():
        with suppress(Refusal):
            dialect.parse(body[:at] + inserted + body[at + removed :], None)
