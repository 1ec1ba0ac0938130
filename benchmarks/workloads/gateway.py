"""512 agents with 4 KB prompts and an instant sampler, on Etude's gateway and on Agent Lightning's."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import time

import aiohttp

from workloads import gateway_servers

AGENTS, GROUP_SIZE = 512, 4
PROMPT_BYTES, SHARED_BYTES = 4096, 3584
_WARM_UP_S, _TIMED_S = 5, 15
_WORDS = "select name from table where year count order group join city price total the of and".split()  # noqa: SIM905


def _text(seed, size):
    return " ".join(random.Random(seed).choices(_WORDS, k=size // 3))[:size]


def _bodies(agent, shared_bytes, group_size):
    """As in training, a group's agents send the same prompt. Each call's is new but for `shared_bytes`."""
    group = agent // group_size
    start, pool = _text(group, shared_bytes), _text(-1 - group, 2 * PROMPT_BYTES)
    for turn in range(10**9):
        own = f"\nTurn {turn} of {group}: {pool[turn * 37 % PROMPT_BYTES :]}"
        messages = [{"role": "user", "content": (start + own)[:PROMPT_BYTES]}]
        yield json.dumps({"model": "solver", "messages": messages}).encode()


async def _load(targets, shared_bytes, group_size):
    begin = time.monotonic() + _WARM_UP_S
    latencies, errors = [], 0

    async def agent(number, url, key):
        nonlocal errors
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        for body in _bodies(number, shared_bytes, group_size):
            sent = time.monotonic()
            async with client.post(url, data=body, headers=headers) as response:
                await response.read()
            if response.status != 200:
                errors += 1
            elif time.monotonic() > begin:
                latencies.append(time.monotonic() - sent)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WARM_UP_S + _TIMED_S), asyncio.TaskGroup() as agents:
                for number, target in enumerate(targets):
                    agents.create_task(agent(number, *target))
    return {
        "calls_per_s": len(latencies) / _TIMED_S,
        "median_s": statistics.median(latencies),
        "errors": errors,
    }


def _measure(serve, *settings, agents=AGENTS, shared_bytes=SHARED_BYTES, group_size=GROUP_SIZE):
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, agents, *settings))
    server.start()
    theirs.close()
    try:
        return asyncio.run(_load(ours.recv(), shared_bytes, group_size))
    finally:
        ours.close()
        server.join()


def run(arguments):
    if hasattr(os, "sched_setaffinity"):  # the agents and the server share two cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    result = _measure(gateway_servers.serve_etude)
    result["etude_s"] = 1 / result["calls_per_s"]
    result["nothing_shared"] = _measure(gateway_servers.serve_etude, shared_bytes=0, group_size=1)
    if not arguments.no_peer:
        if "agl_server" not in arguments.peer:
            raise SystemExit(
                """Give Agent Lightning 1.0's server, --peer 'agl_server="PATH"', or --no-peer."""
            )
        server = (gateway_servers.serve_agent_lightning, arguments.peer["agl_server"], arguments.scratch)
        peer = _measure(*server)
        result |= {"peer": peer, "peer_s": 1 / peer["calls_per_s"]}
        # It slows down as agents are added, so its rate under a light load is shown too.
        result["peer_with_16_agents"] = _measure(*server, agents=16)
    return result
