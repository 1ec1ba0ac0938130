"""Lets a command agent with no network reach the gateway, and nothing else.

The sandbox has a loopback interface of its own. Its first program listens there, hands the socket out to the
worker, and then becomes the agent. The worker accepts the agent's connections, and joins each to the gateway.
"""

import asyncio
import contextlib
import socket
import sys
from urllib.parse import urlsplit

# More wait their turn, so that one agent cannot use up the worker's open files. Idle ones count too.
_MAX_CONNECTIONS = 1024
_LISTEN = """\
import os, signal, socket, sys
_, descriptor, port, *command = sys.argv
with socket.socket(fileno=int(descriptor)) as out, socket.create_server(("127.0.0.1", int(port))) as server:
    socket.send_fds(out, [b"."], [server.fileno()])
for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the agent would inherit that
    signal.signal(number, signal.SIG_DFL)
os.execvp(command[0], command)
"""


def tunnel_url(gateway_url: str) -> str:
    """The gateway's URL inside the sandbox."""
    parts = urlsplit(gateway_url)
    return parts._replace(netloc=f"127.0.0.1:{parts.port}").geturl()


class Tunnel:
    """Put `command` before the agent's own, pass it `descriptor`, and run `serve` meanwhile."""

    def __init__(self, gateway_url: str) -> None:
        self._gateway = urlsplit(gateway_url)
        self._ours, self._theirs = socket.socketpair()
        self.descriptor = self._theirs.fileno()
        self.command = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _LISTEN,
            str(self.descriptor),
            str(self._gateway.port),
        ]

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONNECTIONS)
        with await self._receive_server() as server:
            async with asyncio.TaskGroup() as connections:
                while await slots.acquire():
                    agent, _ = await loop.sock_accept(server)
                    connections.create_task(self._join(agent)).add_done_callback(lambda _: slots.release())

    async def _receive_server(self) -> socket.socket:
        loop, has_come = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._ours, has_come.set)
        try:
            await has_come.wait()
        finally:
            loop.remove_reader(self._ours)
        server = socket.socket(fileno=socket.recv_fds(self._ours, 1, 1)[1][0])
        server.setblocking(False)
        return server

    async def _join(self, agent: socket.socket) -> None:
        """A failure to reach the gateway is raised, since it is not the agent's."""
        with contextlib.ExitStack() as closing:
            from_agent, to_agent = await asyncio.open_connection(sock=agent)
            closing.callback(to_agent.close)
            from_gateway, to_gateway = await asyncio.open_connection(
                self._gateway.hostname, self._gateway.port
            )
            closing.callback(to_gateway.close)
            closing.callback(asyncio.create_task(_forward(from_agent, to_gateway)).cancel)
            await _forward(from_gateway, to_agent)


async def _forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    with contextlib.suppress(OSError):
        writer.write_eof()  # this is how the gateway learns that a client gave up on a call
