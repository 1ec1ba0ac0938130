"""Serves the page and its data. It has no route that changes anything."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from etude.dashboard.episodes import EpisodeRange, Episodes
from etude.dashboard.page import as_json, build_page
from etude.dashboard.run import Run
from etude.errors import ConfigError, EtudeError, RunError
from etude.gateway.listener import bind, url_of
from etude.store.images import FILE_NAME


@contextlib.asynccontextmanager
async def serving(runs: list[Run], host: str, port: int) -> AsyncIterator[str]:
    """Serves the dashboard while the context is open, and yields its URL."""
    routes = _Routes(runs, host)
    app = web.Application(middlewares=[routes.guard])
    app.on_response_prepare.append(routes.add_headers)
    app.router.add_get("/", routes.page)
    app.router.add_get("/api/runs", routes.overviews)
    app.router.add_get("/api/groups", routes.groups)
    app.router.add_get("/api/search", routes.search)
    app.router.add_get("/api/episode", routes.episode)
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
        """Only the state of each run whose version the page already has."""
        known = request.query.get("known", "").split(",")
        return await _answer(
            lambda: [
                {"name": run.name, "state": run.state()} if run.version() in known else run.overview()
                for run in self._runs
            ]
        )

    async def groups(self, request: web.Request) -> web.Response:
        episodes, wanted = self._episodes_of(request), _read_range(request)
        return await _answer(lambda: episodes.groups(wanted))

    async def search(self, request: web.Request) -> web.Response:
        episodes, wanted = self._episodes_of(request), _read_range(request)
        return await _answer(lambda: episodes.search(request.query.get("text", ""), wanted))

    async def episode(self, request: web.Request) -> web.Response:
        episodes, number = self._episodes_of(request), _read_count(request, "number") or 0
        return await _answer(lambda: episodes.episode(number))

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


def _read_range(request: web.Request) -> EpisodeRange:
    return EpisodeRange(*(_read_count(request, name) for name in EpisodeRange._fields))


def _read_count(request: web.Request, name: str) -> int | None:
    given = request.query.get(name)
    if given and not (given.isdecimal() and len(given) < 19):
        raise web.HTTPBadRequest(text=f"The {name} must be a whole number, 0 or more.")
    return int(given) if given else None
