"""Real MCP servers, over each transport."""

import asyncio
import contextlib
import json
import socket
import sys

import pytest
import uvicorn
from support import served_tools
from support.images import as_url, image_part, image_url, text_part
from support.processes import async_test, is_alive, until
from support.scripted_model import scripted_model, tool_calls, tool_results

from etude import LLM, ConfigError, RunError
from etude.recipes.tools import ToolAgent
from etude.recipes.tools.agent import ToolsOptions, run_calls

LOCAL = {"command": sys.executable, "args": [served_tools.__file__]}


def agent_with(folder, functions=(), **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return ToolAgent(folder / "mcp.json", functions)


async def results_of(agent, *calls, options=None, services=None):
    async with scripted_model([tool_calls(*calls), "done"]) as model:
        assert await agent({"question": "?"}, model.llm(options, services)) == "done"
    return tool_results(model.calls[1])


@contextlib.asynccontextmanager
async def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0))
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def test_a_local_server_is_shared_survives_failures_and_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "sesame")
    agent = agent_with(tmp_path, local={**LOCAL, "env": {"WORD": "open ${SECRET}"}})

    async def use_it():
        cancelled = asyncio.create_task(agent({"question": "?"}, LLM("", "")))
        await asyncio.sleep(0.05)
        cancelled.cancel()  # the episode that started the server
        pids = await asyncio.gather(*(results_of(agent, ("pid", {})) for _ in range(3)))
        assert pids == [pids[0]] * 3
        calls = [("variable", {"name": "WORD"}), ("refuse", {}), ("picture", {}), ("hang", {}), ("pid", {})]
        assert await results_of(agent, *calls, options={"tool_timeout_s": 1}) == [
            "open sesame",
            "Error: Error executing tool refuse: not today",
            "[image left out]",
            "Error: hang took longer than 1 s.",
            *pids[0],
        ]
        with pytest.raises(RunError, match="'local' was lost during a call"):
            await results_of(agent, ("crash", {}))
        (restarted,) = await results_of(agent, ("pid", {}))
        assert [restarted] != pids[0]
        return int(restarted)

    assert not is_alive(asyncio.run(use_it()))  # checked after the event loop has closed


@async_test
async def test_an_excluded_tool_cannot_be_called_and_a_misspelt_one_is_refused(tmp_path):
    agent = agent_with(tmp_path, local={**LOCAL, "disabledTools": ["crash"]})
    crashed, picture = await results_of(agent, ("crash", {}), ("picture", {}))
    assert (crashed.startswith("Error:"), picture) == (True, "[image left out]")
    with pytest.raises(ConfigError, match="has no tool 'crahs'"):
        await results_of(agent_with(tmp_path, local={**LOCAL, "excludeTools": ["crahs"]}), ("pid", {}))


@async_test
async def test_images_reach_the_model_only_if_asked_for_and_a_broken_one_is_not_its_fault(tmp_path):
    def plot():
        return image_url()

    async with serving(served_tools.server.streamable_http_app()) as url:
        agent = agent_with(tmp_path, [plot], remote={"url": f"{url}/mcp"})
        assert await results_of(agent, ("pages", {})) == ["first\n[image left out]\nsecond\n[image left out]"]
        with pytest.raises(RunError, match="image of a task or a tool cannot be used"):
            await results_of(agent, ("pages", {}), options={"images": True})
        calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in ("pages", "plot")]
        options = ToolsOptions(images=True, max_result_chars=8)
        pages, plotted = await run_calls(calls, await agent._toolbox.tools({}), options)
    assert plotted["content"] == [image_part(image_url())]
    assert pages["content"] == [
        text_part("first\n"),
        image_part(as_url(b"one")),
        text_part("sec\n[3 more characters left out]\n"),
        image_part(as_url(b"two", "image/jpeg")),
    ]


@async_test
async def test_streamable_http_by_url_and_by_service(tmp_path):
    def header(name: str):
        return "a function"

    async with serving(served_tools.server.streamable_http_app()) as url:
        first = {"url": f"{url}/mcp", "headers": {"x-key": "one"}, "tools": ["header", "pid"]}
        second = {"service": "search", "headers": {"x-key": "two"}, "tools": ["header"]}
        agent = agent_with(tmp_path, [header], a=first, b=second)
        calls = [(name, {"name": "x-key"}) for name in ("a-header", "b-header", "header", "crash")]
        assert await results_of(agent, *calls, services={"search": url}) == [
            "one",
            "two",
            "a function",
            "Error: there is no tool 'crash'. Use one of: header, pid, a-header, b-header.",
        ]
        with pytest.raises(ConfigError, match="needs the service 'search'"):
            await results_of(agent, ("pid", {}))
        with pytest.raises(ConfigError, match=r"has no tool 'pit'. Choose among: pid"):
            await results_of(agent_with(tmp_path, a={**first, "tools": ["pit"]}), ("pid", {}))
        with pytest.raises(RunError, match=r"Cannot connect to the MCP server 'a'.*Check its url"):
            await results_of(agent_with(tmp_path, a={"url": f"{url}/elsewhere"}), ("pid", {}))
    with pytest.raises(RunError, match="was lost during a call"):
        await results_of(agent, ("pid", {}), services={"search": url})


@async_test
async def test_rl_factorys_file_means_sse_and_prefixed_names(tmp_path):
    async with serving(served_tools.server.sse_app()) as url:
        servers = {"search": {"url": f"{url}/sse", "headers": {"x-key": "three"}}}
        (tmp_path / "tools.pydata").write_text(repr([{"mcpServers": servers}]))
        agent = ToolAgent(tmp_path / "tools.pydata")
        assert await results_of(agent, ("search-header", {"name": "x-key"})) == ["three"]


@async_test
async def test_a_server_that_does_not_start_is_named(tmp_path):
    agent = agent_with(tmp_path, broken={"command": "false"})
    with pytest.raises(RunError, match=r"Cannot connect to the MCP server 'broken'.*agent's log"):
        await results_of(agent, ("pid", {}))
