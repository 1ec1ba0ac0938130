"""An MCP server for the tests. Run as a script, it speaks stdio."""

import asyncio
import os

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests", log_level="WARNING")


@server.tool()
async def pid() -> int:
    return os.getpid()


@server.tool()
async def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
async def variable(name: str) -> str:
    return os.environ[name]


@server.tool()
async def refuse() -> str:
    raise ToolError("not today")


@server.tool()
async def picture() -> Image:
    return Image(data=b"", format="png")


@server.tool()
async def pages() -> list[str | Image]:
    return ["first", Image(data=b"one", format="png"), "second", Image(data=b"two", format="jpeg")]


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


@server.tool()
async def crash() -> str:
    os._exit(3)


if __name__ == "__main__":
    server.run()
