"""Stand-ins for vLLM 0.26 and 0.30 and SGLang 0.5.17 and 1.0, with the routes and traps of their source.

`python -m support.engines vllm MODEL --port N [the engine's flags]` runs one as a process.
"""

import os

from aiohttp import web

from support.engines.sglang import SglangStandIn
from support.engines.vllm import VllmStandIn


async def serve(engine, model, *flags, environment=os.environ):
    """Listens on loopback until `crash` is called. `engine` may name the older release, as "vllm-0.26"."""
    name, _, release = engine.partition("-")
    server = {"vllm": VllmStandIn, "sglang": SglangStandIn}[name]([str(model), *flags], environment, release)
    app = web.Application(middlewares=[server.guard], client_max_size=2**26)
    app.add_routes(server.routes())
    server.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
    await server.runner.setup()
    await web.TCPSite(server.runner, "127.0.0.1", server.flags.port).start()
    server.port = server.runner.addresses[0][1]
    server.url = f"http://127.0.0.1:{server.port}"
    return server
