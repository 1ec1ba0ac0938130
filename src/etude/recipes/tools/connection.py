"""A connection to one MCP server, which all the episodes of a process share."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import json
import logging
import sys
from typing import Any

import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from etude import ConfigError, EtudeError, RunError
from etude.recipes.tools.server_file import McpServerSettings
from etude.recipes.tools.tool import Block, Tool, ToolFailed, ToolImage, as_text

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 120.0


@dataclasses.dataclass
class _Session:
    """One open connection, which lasts until `lost` is set."""

    client: mcp.Client
    tools: list[mcp.Tool]
    lost: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class McpConnection:
    """Connects on first use, and again after a disconnection. A local server ends with this process."""

    def __init__(self, name: str, server: McpServerSettings, url: str | None) -> None:
        self.name = name
        self._server = server
        self._url = url
        self._opening: asyncio.Future[_Session] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def tools(self) -> list[Tool]:
        listed, wanted = (await self._open()).tools, self._server.tools
        names = [tool.name for tool in listed]
        excluded = self._server.exclude_tools
        if unknown := [name for name in (*wanted, *excluded) if name not in ("*", *names)]:
            raise ConfigError(
                f"The MCP server {self.name!r} has no tool {unknown[0]!r}. Choose among: {', '.join(names)}."
            )
        return [
            Tool(
                tool.name, tool.description or "", tool.input_schema, functools.partial(self._call, tool.name)
            )
            for tool in listed
            if {"*", tool.name} & set(wanted) and not {"*", tool.name} & set(excluded)
        ]

    async def _call(self, tool: str, arguments: dict[str, Any]) -> list[Block]:
        session = await self._open()
        try:
            result = await session.client.call_tool(tool, arguments)
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError) as error:
            session.lost.set()
            raise RunError(f"The MCP server {self.name!r} was lost during a call. {self._hint()}") from error
        except mcp.MCPError as error:
            raise ToolFailed(error.message) from None
        blocks = list(map(_as_block, result.content))
        if not as_text(blocks) and result.structured_content is not None:
            blocks = [json.dumps(result.structured_content, ensure_ascii=False)]
        if result.is_error:
            raise ToolFailed(as_text(blocks))
        return blocks

    async def _open(self) -> _Session:
        if self._opening is None or _is_over(self._opening):
            self._opening = asyncio.get_running_loop().create_future()
            # Started outside the episode's context, so that the episode's deadline does not cancel it.
            task = contextvars.Context().run(asyncio.create_task, self._hold_open(self._opening))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(self._opening)

    async def _hold_open(self, opening: asyncio.Future[_Session]) -> None:
        """Holds a session open. The SDK's context must be entered and left by the same task."""
        session = None
        try:
            async with asyncio.timeout(START_TIMEOUT_S) as starting, contextlib.AsyncExitStack() as stack:
                client = await stack.enter_async_context(mcp.Client(await self._transport(stack)))
                session = _Session(client, await _list_tools(client))
                starting.reschedule(None)
                opening.set_result(session)
                stack.callback(session.lost.set)
                await session.lost.wait()
        except Exception as error:
            logger.warning("The connection to the MCP server %r failed", self.name, exc_info=error)
            if not session:
                opening.set_exception(self._explain(error))
        finally:
            opening.cancel()

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        server = self._server
        if not self._url:
            parameters = mcp.StdioServerParameters(
                **server.model_dump(include={"command", "args", "env", "cwd"})
            )
            return mcp.stdio_client(parameters, errlog=sys.stderr)
        if server.uses_sse:
            return sse_client(self._url, server.headers, sse_read_timeout=float("inf"))
        # Each call has a time limit of its own, and must not queue behind other episodes' calls.
        http = httpx2.AsyncClient(
            headers=server.headers, timeout=None, limits=httpx2.Limits(max_connections=None)
        )
        await stack.enter_async_context(http)
        return streamable_http_client(self._url, http_client=http, keep_open_on_network_error=True)

    def _explain(self, error: BaseException) -> EtudeError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = f"no answer in {START_TIMEOUT_S:.0f} s" if isinstance(error, TimeoutError) else str(error)
        return RunError(
            f"Cannot connect to the MCP server {self.name!r}: {cause or repr(error)}. {self._hint()}"
        )

    def _hint(self) -> str:
        return (
            "Check its url, type and headers, and its log."
            if self._url
            else "Its output is in the agent's log."
        )


def _is_over(opening: asyncio.Future[_Session]) -> bool:
    return opening.done() and bool(
        opening.cancelled() or opening.exception() or opening.result().lost.is_set()
    )


async def _list_tools(client: mcp.Client) -> list[mcp.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _as_block(block: Any) -> Block:
    """An image, or the text of a block or its embedded resource. Other content becomes a short note."""
    if block.type == "image":
        return ToolImage(f"data:{block.mime_type};base64,{block.data}")
    text = getattr(getattr(block, "resource", block), "text", None)
    return text if text is not None else f"[{block.type} {getattr(block, 'uri', 'left out')}]"
