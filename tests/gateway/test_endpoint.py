"""Evaluation of an outside endpoint, played by a local server."""

import asyncio
from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from support.images import image_part, image_url, text_part
from support.processes import async_test
from support.tool_calls import FUNCTION, PARAMETERS, QUESTION, TOOLS

from etude.errors import ConfigError
from etude.gateway import EndpointBackend

KEY = "sk-outside-secret"
REPLY = (200, {"choices": [{"message": {"content": "42"}, "text": "plain", "finish_reason": "length"}]})


def error(status, message="no", **fields):
    return status, {"error": {"message": message, **fields}}


@pytest.fixture
def outside(serve):
    @asynccontextmanager
    async def outside(*answers, deadline_s=30, template_kwargs=None):
        """An answer is a status and a body, "hang" or "drop". The last one repeats."""
        received = []

        async def handle(request):
            received.append((request.path, request.headers.get("Authorization"), await request.json()))
            answer = answers[min(len(received), len(answers)) - 1]
            if answer == "drop":
                request.transport.close()
            if isinstance(answer, str):
                await asyncio.Event().wait()
            return web.json_response(answer[1], status=answer[0])

        app = web.Application()
        app.router.add_post("/{path:.*}", handle)
        async with TestServer(app) as server:
            url = str(server.make_url("/v1/"))
            backend = EndpointBackend(
                url, "big", KEY, template_kwargs, deadline_s=deadline_s, retry_waits_s=(0, 0)
            )
            async with serve(backend=backend) as s:
                yield s, received
            await backend.close()

    return outside


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /completions
@async_test
async def test_calls_are_forwarded_with_the_runs_settings(outside):
    async with outside(REPLY) as (s, received):
        reply = await s.chat("q", temperature=2, top_p=0.5, stop=";")
        plain = await s.client.completions.create(model="m", prompt="p", max_tokens=5)
    shared = {"model": "big", "temperature": 0.7}
    chat = {"messages": [{"role": "user", "content": "q"}], "stop": [";"], "max_tokens": 64}
    assert received == [
        ("/v1/chat/completions", f"Bearer {KEY}", shared | chat),
        ("/v1/completions", f"Bearer {KEY}", shared | {"prompt": "p", "max_tokens": 5}),
    ]
    assert (reply.choices[0].message.content, plain.choices[0].text) == ("42", "plain")
    call = s.session.calls[0]
    assert (call.role, call.reply, call.finish_reason, call.completion_ids) == ("solver", "42", "length", [])


@async_test
async def test_any_dialect_reaches_the_endpoint_as_chat_with_its_tools(outside):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    message = {"content": None, "reasoning": "Hm", "tool_calls": [call]}
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}]
    async with outside((200, {"choices": [{"message": message}]})) as (s, received), s.anthropic() as client:
        fields = {"model": "m", "max_tokens": 9, "messages": [QUESTION], "tool_choice": {"type": "any"}}
        async with client.messages.stream(**fields, tools=tools) as stream:
            thought, used = (await stream.get_final_message()).content
        assert len((await s.chat(n=2, response_format={"type": "json_object"})).choices) == 2
    forced, *as_json = (fields for *_, fields in received)
    assert (forced["tools"], forced["tool_choice"], "stream" in forced) == (TOOLS, "required", False)
    assert [fields["response_format"] for fields in as_json] == [{"type": "json_object"}] * 2
    assert (thought.thinking, used.id, used.input) == ("Hm", "c1", {"city": "Oslo"})
    assert s.session.calls[0].tool_calls == [call]


@async_test
async def test_vllms_fields_are_forwarded_or_reported(outside, caplog):
    prefill = [QUESTION, {"role": "assistant", "content": "It"}]
    async with outside(REPLY) as (s, received):
        await s.chat(extra_body={"guided_regex": "[0-9]+"})
        reply = await s.chat(extra_body={"guided_choice": ["a", "b"], "return_token_ids": True})
        for fields in ({"top_logprobs": 2}, {"messages": prefill, "continue_final_message": True}):
            with pytest.raises(openai.BadRequestError, match="outside endpoint"):
                await s.chat(extra_body=fields)
    forwarded = [fields["structured_outputs"] for *_, fields in received]
    assert forwarded == [{"regex": "[0-9]+"}, {"choice": ["a", "b"]}]
    assert reply.choices[0].token_ids == []
    assert "return_token_ids gets empty lists" in caplog.text


@pytest.mark.parametrize("reasoning", ["Hm", [{"text": "Hm"}]])
@async_test
async def test_a_plain_chat_never_sends_the_endpoint_its_reasoning_back(outside, reasoning):
    answer = {"choices": [{"message": {"content": "42", "reasoning": reasoning}}]}
    async with outside((200, answer)) as (s, received):
        await s.chat(messages=[QUESTION, (await s.chat()).choices[0].message, QUESTION])
    assert received[1][2]["messages"][1] == {"role": "assistant", "content": "42"}


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
@async_test
async def test_template_variables_are_sent_if_there_are_any(outside, variables):
    async with outside(REPLY, template_kwargs=variables) as (s, received):
        await s.chat()
    assert received[0][2].get("chat_template_kwargs") == (variables or None)


@async_test
async def test_a_transient_failure_is_retried(outside):
    async with outside(error(429), "drop", REPLY) as (s, received):
        await s.chat()
    assert (len(received), len(s.session.calls), s.session.server_error) == (3, 1, None)


@async_test
async def test_the_newer_limit_field_is_used_once_the_older_is_refused(outside):
    async with outside(error(400, param="max_tokens", code="unsupported_parameter"), REPLY) as (s, received):
        await s.chat()
        await s.chat()
    assert [fields.get("max_completion_tokens") for *_, fields in received] == [None, 64, 64]


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [
        (error(503, "overloaded"), 3, "overloaded"),
        ("drop", 3, "cannot be reached"),
        (error(401, f"bad key {KEY}"), 1, "refused the API key"),
        (error(404, f"no such model for {KEY}"), 1, "no such model"),
        ((200, {"choices": []}), 1, "did not answer with a completion"),
    ],
)
@async_test
async def test_a_persistent_failure_is_a_server_error(outside, answer, tries, cause):
    async with outside(answer) as (s, received):
        with pytest.raises(openai.InternalServerError, match=cause):
            await s.chat()
    assert (len(received), s.session.calls, s.session.client_error) == (tries, [], None)
    assert cause in s.session.server_error
    assert KEY not in s.session.server_error


@async_test
async def test_an_endpoint_that_hangs_times_out(outside):
    async with outside("hang", deadline_s=0.05) as (s, _):
        with pytest.raises(openai.InternalServerError, match="no reply in"):
            await s.chat()


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (error(400, "This model's maximum context length is 8 tokens."), "context_length_exceeded"),
        (error(400, "Empty message.", param="messages[0].content"), "invalid_value"),
    ],
)
@async_test
async def test_the_agents_own_mistake_is_not_a_server_error(outside, answer, code):
    async with outside(answer) as (s, _):
        with pytest.raises(openai.BadRequestError) as caught:
            await s.chat()
    assert (caught.value.code, s.session.server_error) == (code, None)


def test_the_endpoint_must_be_a_url():
    with pytest.raises(ConfigError, match="must be a URL"):
        EndpointBackend("localhost:8000", "m", None)


@async_test
async def test_images_in_results_go_out_as_the_users_and_are_recorded_as_sent(outside):
    asked = {"role": "user", "content": [image_part(image_url(0)), text_part("Which?")]}
    shown = {"role": "tool", "tool_call_id": "1", "content": [text_part("See "), image_part(image_url(1))]}
    told = {"role": "tool", "tool_call_id": "2", "content": "done"}
    async with outside(REPLY) as (s, received):
        await s.chat(messages=[asked, shown, told])
    assert received[0][2]["messages"] == [
        asked,
        shown | {"content": "See [image in the next user message]"},
        told,
        {"role": "user", "content": [image_part(image_url(1))]},
    ]
    assert s.session.calls[0].messages == [asked, shown, told]
