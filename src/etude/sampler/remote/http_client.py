"""The HTTP client for one vLLM or SGLang server. Every failure is raised as a `RemoteError`."""

import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from etude.errors import RunError
from etude.processes.services.instance import without_credentials

_KEEP_ALIVE_S = 3.0  # both engines close an idle connection after 5 s
_MAX_QUOTE_CHARS = 400


class RemoteError(RunError):
    """A server failed. The message has no subject: the caller puts the server's name before it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if the server gave no HTTP error


class ConnectionFailed(RemoteError):
    """The connection was refused or cut."""


class EngineTimeout(RemoteError):
    def __init__(self, timeout_s: float) -> None:
        super().__init__(f"sent nothing for {timeout_s:g} s. If it is only slow, raise sampler.timeout_s.")


class Misconfigured(RemoteError):
    """Trying again would not help. The message gives the fix."""


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(),
        trust_env=False,  # a proxy must neither hide the server nor answer for it
    )


class EngineHttpClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        self._session = session
        self._url = url
        self.timeout_s = timeout_s
        self.host = urlsplit(url).hostname or ""

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """The answer's JSON, or else its text."""
        timeout = aiohttp.ClientTimeout(total=self.timeout_s)
        with self._translate_errors(path):
            async with self._session.request(
                method, self._url + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                await _require_success(response, path)
                is_json = response.content_type == "application/json"
                return await (response.json() if is_json else response.text(errors="replace"))

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Server-sent events. Closing the generator hangs up, which makes the server drop the request."""
        with self._translate_errors(path):
            async with self._session.post(self._url + path, json=body, allow_redirects=False) as response:
                await _require_success(response, path)
                unfinished = b""
                async for data in response.content.iter_any():  # an event can outgrow aiohttp's line limit
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            event = json.loads(line.removeprefix(b"data: "))
                            if "error" in event:
                                raise RemoteError(f"failed during {path}: {_error_message(event)}.")
                            yield event

    @contextlib.contextmanager
    def _translate_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise EngineTimeout(self.timeout_s) from None
        except (aiohttp.ClientError, ValueError) as error:
            cause = _quote(without_credentials(str(error))) or type(error).__name__
            raise ConnectionFailed(f"did not answer {path}: {cause}.") from None


async def _require_success(response: aiohttp.ClientResponse, path: str) -> None:
    if response.status == 200:
        return
    if response.status in (401, 403):
        raise Misconfigured(
            f"refused {path} with status {response.status}. Put its key in an environment variable, and "
            "name that in sampler.api_key_env."
        )
    answer: Any = await response.text(errors="replace")
    with contextlib.suppress(ValueError):
        answer = json.loads(answer)
    raise RemoteError(
        f"answered {path} with status {response.status}: {_error_message(answer)}.", response.status
    )


def _error_message(answer: Any) -> str:
    for key in ("error", "error_message", "message", "detail"):
        if isinstance(answer, dict) and answer.get(key):
            answer = answer[key]
    return _quote(str(answer))


def _quote(text: str) -> str:
    return " ".join(text.split())[:_MAX_QUOTE_CHARS].rstrip(".")


def root_url(url: str) -> str:
    """Strips /v1, since users often give a server's OpenAI base URL."""
    return url.rstrip("/").removesuffix("/v1")
