"""The listening socket and HTTP server, set up for hundreds of agents with long-lived connections."""

import io
import logging
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from etude.errors import RunError
from etude.gateway.errors import ClientError
from etude.processes.machine import raise_open_file_limit

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 * 2**20
_BACKLOG = 4096
_KEEPALIVE_S = 365 * 86_400  # closing an idle connection races with the client's next request


def bind(host: str, port: int = 0) -> socket.socket:
    """Opens a listening socket. Clients can connect at once, and wait until a server accepts them."""
    try:
        family = min(found[0] for found in socket.getaddrinfo(host or None, port))  # IPv4 if it has both
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:  # the second is for a name that cannot be encoded
        where = f"port {port} of {host}" if port else host
        raise RunError(f"Cannot listen on {where}: {error}. Choose another.") from error


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Listener:
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._handler = handler
        self._runner: web.ServerRunner | None = None
        self.url = ""

    async def start(self, listening: socket.socket) -> None:
        """Serves on the socket, which `stop` closes."""
        raise_open_file_limit()
        logger.addFilter(_hide_raw_request)
        server = web.Server(  # no Application: the gateway routes by itself, which costs less
            self._handler,
            handler_cancellation=True,  # a client that leaves cancels its call
            keepalive_timeout=_KEEPALIVE_S,
            auto_decompress=False,
            access_log=None,
            logger=logger,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, listening, backlog=_BACKLOG).start()
        self.url = url_of(listening)

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.cleanup()


def is_connected(http: web.BaseRequest) -> bool:
    return http.transport is not None and not http.transport.is_closing()


async def read_body(http: web.BaseRequest, limit: int = MAX_BODY_BYTES) -> bytes:
    try:
        if (http.content_length or 0) <= limit:
            if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
                http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # curl waits for it
            body = io.BytesIO()  # which hands over its bytes with no copy
            while body.tell() <= limit:
                if http.content.at_eof():
                    return body.getvalue()
                body.write(await http.content.readany())
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise ClientError("The body was cut off or badly framed.", code="invalid_json") from None
    raise too_large(limit)


def too_large(limit: int, counted: str = "") -> ClientError:
    return ClientError(
        f"The body{counted} is larger than {limit // 2**20} MiB; shorten the prompt.",
        code="request_too_large",
        status=413,
    )


def _hide_raw_request(record: logging.LogRecord) -> bool:
    """Keeps API keys out of the log: aiohttp quotes any line that it cannot parse."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "A client sent malformed HTTP (%s)", (type(error).__name__,)
        record.exc_info = None
    return True
