"""What is special to Responses and to Anthropic's Messages, and the frameworks built on the SDKs."""

import agents
import anthropic
import openai
import pydantic
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from support.processes import async_test
from support.tool_calls import PARAMETERS, QUESTION, hermes

CALLS = f"<think>\nHm\n</think>\n\nLet me see.\n{hermes('Oslo')}\n{hermes('Köln')}"
ASK = {"model": "m", "max_tokens": 400, "messages": [QUESTION]}


class Forecast(pydantic.BaseModel):
    degrees: int


def weather(city: str) -> str:
    """Today's weather"""
    return f"cold in {city}"


def assert_goes_on_from_the_first_call(s, base):
    first, second = s.session.calls
    shared = first.prompt_ids + first.completion_ids
    assert second.prompt_ids[: len(shared)] == shared
    assert "cold in Oslo\n</tool_response>\n<tool_response>\ncold in Köln" in base.decode(second.prompt_ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["responses", "responses by id", "chat"])
@async_test
async def test_the_agents_sdk_runs_tools_to_a_typed_answer(serve, templated, api, stream):
    agents.set_tracing_disabled(True)
    tokenizer, base = templated("qwen2_5" if api == "chat" else "qwen3")
    calls = CALLS.partition("\n\n")[2] if api == "chat" else CALLS
    async with serve((calls, '{"degrees": 3}'), tokenizer=tokenizer, max_tokens=400) as s:
        kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
        tools = [agents.function_tool(weather)]
        agent = agents.Agent(
            "a", instructions="Be brief.", model=kind("m", s.client), tools=tools, output_type=Forecast
        )
        options = {"auto_previous_response_id": api == "responses by id"}
        if stream:
            result = agents.Runner.run_streamed(agent, "Is it warm?", **options)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Is it warm?", **options)
    assert result.final_output == Forecast(degrees=3)
    assert_goes_on_from_the_first_call(s, base)


@pytest.mark.parametrize(
    "options", [{}, {"streaming": True}, {"use_responses_api": True, "streaming": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # between LangChain and the SDK
@async_test
async def test_langchain_binds_tools_and_asks_for_structured_output(serve, reference, options):
    calls = CALLS.partition("\n\n")[2].replace(": ", ":")
    async with serve((calls, "No.", '{"degrees": 3}'), max_tokens=400) as s:
        model = ChatOpenAI(model="m", base_url=s.gateway.base_url, api_key=s.session.key, **options)
        turn = await model.bind_tools([weather]).ainvoke([QUESTION])
        results = [ToolMessage(weather(**call["args"]), tool_call_id=call["id"]) for call in turn.tool_calls]
        assert (await model.bind_tools([weather]).ainvoke([QUESTION, turn, *results])).text == "No."
        assert_goes_on_from_the_first_call(s, reference)
        assert await model.with_structured_output(Forecast).ainvoke("How warm?") == Forecast(degrees=3)


@async_test
async def test_a_previous_response_belongs_to_its_episode_and_leaves_its_instructions_behind(serve):
    async with serve("0123456789") as s:
        create = s.client.responses.create
        first = await create(model="m", input="one", instructions="Be brief.", max_output_tokens=2)
        unstored = await create(model="m", input="two", previous_response_id=first.id, store=False)
        other = s.client.with_options(api_key=s.gateway.open(s.session.spec).key)
        for client, previous in ((s.client, unstored), (other, first)):
            with pytest.raises(openai.BadRequestError, match="stored response of this episode"):
                await client.responses.create(model="m", input="x", previous_response_id=previous.id)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [message["content"] for message in s.session.calls[1].messages] == ["one", "01", "two"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "file_search"}]}, "tools[0]"),
        ({"background": True}, "background"),
        ({"include": ["file_search_call.results"]}, "include"),
        ({"input": [{"type": "computer_call", "id": "x"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0]",
        ),
    ],
)
@async_test
async def test_responses_refuses_what_it_cannot_do(serve, fields, param):
    async with serve() as s:
        with pytest.raises(openai.BadRequestError) as caught:
            await s.client.responses.create(**{"model": "m", "input": "hi"} | fields)
    assert (caught.value.code, caught.value.param) == ("unsupported_parameter", param)


@async_test
async def test_anthropic_runs_tools_and_counts_tokens(serve, templated):
    tokenizer, base = templated("qwen3")
    fields = {"model": "m", "system": "Be brief.", "tools": [{"name": "weather", "input_schema": PARAMETERS}]}
    async with serve((CALLS, "No. END"), tokenizer=tokenizer, max_tokens=400) as s, s.anthropic() as client:
        turn = await client.messages.create(**ASK | fields)
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
            for call in turn.content[2:]
        ]
        fields["messages"] = [
            QUESTION,
            {"role": "assistant", "content": turn.content},
            {"role": "user", "content": results},
        ]
        counted = await client.messages.count_tokens(**fields)
        last = await client.messages.create(**ASK | fields, stop_sequences=["x", "END"])
    assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("No. ", "stop_sequence", "END")
    assert counted.input_tokens == last.usage.input_tokens == len(s.session.calls[1].prompt_ids)
    assert_goes_on_from_the_first_call(s, base)


@async_test
async def test_anthropic_continues_a_prefill_parses_output_and_lists_models(serve, reference):
    async with serve((" is.", '{"degrees": 3}')) as s, s.anthropic() as client:
        reply = await client.messages.create(
            **ASK | {"messages": [QUESTION, {"role": "assistant", "content": "It"}]}
        )
        parsed = await client.messages.parse(**ASK, output_format=Forecast)
        [model] = (await client.models.list()).data
        assert (
            (await client.models.retrieve("write")).id
            == (await s.client.models.retrieve("write")).id
            == "write"
        )
    type(model).model_validate(model.to_dict())
    assert (reply.content[0].text, reply.stop_reason, parsed.parsed_output) == (
        " is.",
        "end_turn",
        Forecast(degrees=3),
    )
    assert reference.decode(s.session.calls[0].prompt_ids).endswith("assistant\nIt")


@pytest.mark.parametrize(
    ("key", "content", "kind", "words"),
    [
        ("wrong", "hi", "authentication_error", "API key"),
        (None, "x" * 2048, "invalid_request_error", "prompt is too long"),
        (None, [{"type": "image", "source": {}}], "invalid_request_error", "fetches no URL"),
    ],
    ids=["key", "context", "image"],
)
@async_test
async def test_anthropic_gets_errors_in_its_own_form(serve, key, content, kind, words):
    async with serve() as s, s.anthropic(key) as client:
        with pytest.raises(anthropic.APIStatusError, match=words) as caught:
            await client.messages.create(**ASK | {"messages": [{"role": "user", "content": content}]})
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
