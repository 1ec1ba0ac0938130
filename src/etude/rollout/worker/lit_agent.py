"""Adapts an Agent Lightning 0.3 `LitAgent` or `@rollout` function to a function of a task and an `LLM`.

Etude never imports `agentlightning` unless the agent has done so.
"""

import contextlib
import contextvars
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from etude.errors import ConfigError, EtudeError, RunError
from etude.records import LLM, Task
from etude.rollout.protocol import WorkerSpec
from etude.rollout.worker.command import url_with_key
from etude.rollout.worker.tracebacks import describe, shorten, source_file

_spans: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("spans")
_ROLE_HEADER = "X-Etude-Role"


def is_lit_agent(found: object) -> bool:
    base = getattr(sys.modules.get("agentlightning"), "LitAgent", None)
    return base is not None and issubclass(found if isinstance(found, type) else type(found), base)


def adapt_lit_agent(found: Any, spec: WorkerSpec) -> Callable[[Task, LLM], Any]:
    agents = _AgentPool(found, spec)
    _send_nodes_as_roles()

    def solve(task: Task, llm: LLM) -> object:
        with agents.borrow() as agent, _collecting_spans() as spans:
            method = agent.training_rollout if llm.split == "train" else agent.validation_rollout
            return _reward(method(task, **_arguments(task, llm, spec)), spans, spec)

    async def solve_async(task: Task, llm: LLM) -> object:
        with agents.borrow() as agent, _collecting_spans() as spans:
            method = agent.training_rollout_async if llm.split == "train" else agent.validation_rollout_async
            return _reward(await method(task, **_arguments(task, llm, spec)), spans, spec)

    return solve_async if agents.are_async else solve


class _AgentPool:
    """Agent Lightning gives an object one rollout at a time, so it may keep a rollout's state on `self`."""

    def __init__(self, found: Any, spec: WorkerSpec) -> None:
        self._runner = _TracerRunner()
        if isinstance(found, type):
            self._make = functools.partial(found, **_constructor_options(found, spec))
        else:
            self._make = functools.partial(copy.copy, found)
        try:
            self._idle = [self._make()]
        except Exception as error:
            what, where = describe(error, source_file(found))
            raise RunError(f"{shorten(what)}\n  raised{where} while making {spec.reference}") from None
        self.are_async: bool = self._idle[0].is_async()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Any]:
        try:
            agent = self._idle.pop()
        except IndexError:
            agent = self._make()
        agent.set_runner(self._runner)
        try:
            yield agent
        finally:
            self._idle.append(agent)


def _constructor_options(agent_class: type, spec: WorkerSpec) -> dict[str, Any]:
    parameters = inspect.signature(agent_class).parameters
    if spec.returns_reward:  # otherwise the rest may be the scorer's
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return spec.options
        if unknown := [name for name in spec.options if name not in parameters]:
            raise ConfigError(
                f"agent.options.{unknown[0]}: {spec.reference} takes ({', '.join(parameters)}). "
                "Use one of those."
            )
    return {name: value for name, value in spec.options.items() if name in parameters}


def _arguments(task: Task, llm: LLM, spec: WorkerSpec) -> dict[str, Any]:
    lightning = sys.modules["agentlightning"]
    model = lightning.LLM(
        endpoint=url_with_key(llm),
        model=spec.model,
        api_key=llm.api_key,
        sampling_parameters={"temperature": spec.temperatures[llm.split]},
    )
    common = {"rollout_id": llm.episode_id, "start_time": time.time(), "status": "running"}
    attempt = lightning.Attempt(**common, attempt_id="0", sequence_id=1)
    rollout = lightning.AttemptedRollout(**common, input=task, mode=llm.split, attempt=attempt)
    resources = {"main_llm": model} | ({"workspace": llm.workspace} if llm.workspace else {})
    return {"resources": resources, "rollout": rollout}


def _reward(result: object, spans: list[Any], spec: WorkerSpec) -> object:
    if not spec.returns_reward:
        return None
    if result is not None and not isinstance(result, list):
        return result
    if rewards := _final_rewards(result or spans):
        return rewards
    # Agent Lightning charges the policy for this, and its agents count on that.
    raise EtudeError(
        "The agent gave no reward. Return a number, call emit_reward, or see in its log why not."
    )


class _TracerRunner:
    """Replaces Agent Lightning's runner and tracer, to capture rewards. Create only one per process."""

    def __init__(self) -> None:
        self.tracer = importlib.import_module("agentlightning.tracer.dummy").DummyTracer()
        self._make_span = self.tracer.create_span
        vars(self.tracer).update(create_span=self._keep_span, get_langchain_handler=_no_op_handler)
        active = importlib.import_module("agentlightning.tracer.base")
        active.clear_active_tracer()
        active.set_active_tracer(self.tracer)

    def _keep_span(self, *args: Any, **kwargs: Any) -> Any:
        span = self._make_span(*args, **kwargs)
        if (spans := _spans.get(None)) is not None:
            spans.append(span)
        elif _final_rewards([span]):
            raise RunError(
                "emit_reward was called on a thread that belongs to no episode. "
                "Call it in the rollout itself, or start the thread with contextvars.copy_context().run."
            )
        return span


def _no_op_handler() -> Any:
    callbacks = sys.modules.get("langchain_core.callbacks")
    return callbacks.BaseCallbackHandler() if callbacks else None


@contextlib.contextmanager
def _collecting_spans() -> Iterator[list[Any]]:
    token = _spans.set([])
    try:
        yield _spans.get()
    finally:
        _spans.reset(token)


def _final_rewards(spans: list[Any]) -> dict[str, float] | None:
    """Returns the last reward in the spans, in the form that a scorer returns."""
    emitter = sys.modules["agentlightning.emitter.reward"]
    for span in reversed(spans):
        if (reward := emitter.get_reward_value(span)) is not None:
            return {each.name: each.value for each in emitter.get_rewards_from_span(span)[1:]} | {
                "reward": reward
            }
    return None


def _send_nodes_as_roles() -> None:
    """Makes the calling LangGraph node each call's role, by patching the `openai` clients' headers."""
    if importlib.util.find_spec("openai"):
        openai = importlib.import_module("openai")
        for client_class in (openai.OpenAI, openai.AsyncOpenAI):
            client_class.default_headers = _with_role(client_class.default_headers)


def _with_role(usual: property) -> property:
    def headers(client: Any) -> Any:
        node = _current_node() if client.base_url.path.startswith("/key/") else None
        role = {_ROLE_HEADER: node if node.isascii() else quote(node)} if node else {}
        return role | usual.__get__(client)

    return property(headers)


def _current_node() -> str | None:
    if "langgraph" not in sys.modules:
        return None
    try:
        config = importlib.import_module("langgraph.config").get_config()
    except RuntimeError:  # outside a graph
        return None
    node: str | None = config.get("metadata", {}).get("langgraph_node")
    return node
