"""Serves the page and its data. It has no route that changes anything."""

import asyncio
import contextlib
import ipaddress
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from aiohttp import web

from etude.dashboard.episodes import Episodes
from etude.dashboard.page import as_json, build_page
from etude.dashboard.run import Run
from etude.errors import ConfigError, EtudeError, RunError
from etude.gateway.listener import bind, url_of
from etude.store.episode_reader import EpisodeFilter
from etude.store.images import FILE_NAME

T = TypeVar("T")

_LONGEST_TEXT = 500


@contextlib.asynccontextmanager
async def serving(runs: list[Run], host: str, port: int) -> AsyncIterator[str]:
    """Serves the dashboard while the context is open, and yields its URL."""
    routes = _Routes(runs, host)
    app = web.Application(middlewares=[routes.guard])
    app.on_response_prepare.append(routes.add_headers)
    app.router.add_get("/", routes.page)
    app.router.add_get("/api/runs", routes.overviews)
    app.router.add_get("/api/episodes", routes.episodes)
    app.router.add_get("/api/group", routes.group)
    app.router.add_get("/api/image", routes.image)
    runner = web.AppRunner(app, shutdown_timeout=0.5, access_log=None)
    await runner.setup()
    try:
        try:
            listening = bind(host, port)
        except RunError as error:
            cause = error.__cause__
            raise ConfigError(f"Cannot listen on {host}: {cause}. Give another --host or --port.") from error
        await web.SockSite(runner, listening).start()
        yield f"{url_of(listening)}/"
    finally:
        await runner.cleanup()


class _Routes:
    def __init__(self, runs: list[Run], host: str) -> None:
        self._runs = runs
        self._episodes = {run.name: Episodes(run) for run in runs}
        self._page = build_page()
        self._names = {"localhost", host.lower(), socket.gethostname().lower()}

    @web.middleware
    async def guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if not self._is_ours(request.headers.get("Host", "")):
            raise web.HTTPForbidden(
                text="That is not this dashboard's name. Use the address that it printed."
            )
        try:
            return await handler(request)
        except (EtudeError, OSError) as error:
            return web.Response(status=500, body=str(error).encode(errors="replace"))

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(
            {
                "Content-Security-Policy": f"{self._page.policy}; frame-ancestors 'none'",
                "Cross-Origin-Resource-Policy": "same-origin",
                "X-Content-Type-Options": "nosniff",
                "Referrer-Policy": "no-referrer",
                "Cache-Control": "no-store",
            }
        )

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(text=self._page.html, content_type="text/html")

    async def overviews(self, request: web.Request) -> web.Response:
        """Null for each run whose version the page already has."""
        known = request.query.get("known", "").split(",")
        versions = zip(self._runs, known + [""] * len(self._runs), strict=False)
        return await _answer(lambda: [None if run.version() == v else run.overview() for run, v in versions])

    async def episodes(self, request: web.Request) -> web.Response:
        wanted = EpisodeFilter(
            step=_read(request, "step", _count),
            split=_read(request, "split", _text),
            stage=_read(request, "stage", _text),
            outcome=_read(request, "outcome", _text),
            min_reward=_read(request, "min_reward", _number),
            max_reward=_read(request, "max_reward", _number),
            before=_read(request, "before", _count),
            text=_read(request, "text", _text),
        )
        episodes, groups = self._episodes_of(request), _read(request, "groups", _count) or 1
        return await _answer(lambda: episodes.page(wanted, groups))

    async def group(self, request: web.Request) -> web.Response:
        episodes, step = self._episodes_of(request), _read(request, "step", _count) or 0
        return await _answer(lambda: episodes.group(step, request.query.get("group", "")))

    async def image(self, request: web.Request) -> web.Response:
        episodes, name = self._episodes_of(request), request.query.get("name", "")
        if not FILE_NAME.fullmatch(name):
            raise web.HTTPNotFound(text="A run has no image of such a name.")
        data = await asyncio.to_thread(episodes.images.read, name)
        return web.Response(body=data, content_type=f"image/{name.partition('.')[2]}")

    def _episodes_of(self, request: web.Request) -> Episodes:
        if episodes := self._episodes.get(request.query.get("run", "")):
            return episodes
        raise web.HTTPNotFound(text="This dashboard has no run of that name. Reload the page.")

    def _is_ours(self, host: str) -> bool:
        """Guards against DNS rebinding: the Host must be one of this machine's names, or an IP address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


async def _answer(read: Callable[[], Any]) -> web.Response:
    return web.json_response(text=await asyncio.to_thread(lambda: as_json(read())))


def _read(request: web.Request, name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(given) if (given := request.query.get(name)) else None
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"The filter {name} must be {error}.") from None


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise ValueError("a whole number, 0 or more")
    return int(text)


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError("a number")


def _text(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"at most {_LONGEST_TEXT} characters")
    return text
