"""One chat completion through langchain-openai, on clients that the episodes of a process share."""

import asyncio
import functools
import ssl
from typing import Any

import openai
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from etude import LLM
from etude.recipes.sql.prompts import Messages

# A client scans all its connections for each request, so one client is slow with hundreds of episodes.
_CLIENTS = 32
_tls_context = functools.cache(ssl.create_default_context)  # loading certificates costs several calls' time


async def chat(llm: LLM, role: str, messages: Messages, max_tokens: int) -> str:
    """The model's reply. The role goes in the `model` field, and the episode's key in this request alone."""
    client = _client(asyncio.get_running_loop(), llm.base_url, hash(llm.api_key) % _CLIENTS)
    reply = await client.ainvoke(
        messages, model=role, max_tokens=max_tokens, extra_headers={"Authorization": f"Bearer {llm.api_key}"}
    )
    return str(reply.text)


async def reply_to(task: dict[str, Any], llm: LLM) -> str:
    """An agent whose task is one call: `messages` and `max_tokens`."""
    return await chat(llm, "write", task["messages"], task["max_tokens"])


@functools.lru_cache(maxsize=4 * _CLIENTS)
def _client(_loop: asyncio.AbstractEventLoop, base_url: str, _number: int) -> ChatOpenAI:
    """Never shared between event loops, since open connections belong to the loop that made them."""
    return ChatOpenAI(
        base_url=base_url,
        api_key=SecretStr("set for each request"),
        # A retry would be recorded as a second call, and a call may wait out a whole weight update.
        max_retries=0,
        timeout=None,
        # The gateway is local, so a proxy named in the environment must not get its requests.
        http_async_client=openai.DefaultAsyncHttpxClient(
            trust_env=False, timeout=None, verify=_tls_context()
        ),
        openai_proxy=None,
        use_responses_api=False,
        disable_streaming=True,
    )
