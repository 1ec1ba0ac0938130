"""Loads the user's agent or scorer, checks its signature, calls it, and reports the result as `JobDone`."""

import asyncio
import copy
import inspect
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from etude.errors import ConfigError, DataError, EtudeError, RunError
from etude.records import LLM
from etude.rollout.protocol import CancelJob, JobDone, Score, StartJob, WorkerSpec
from etude.rollout.worker.command import ClassAgent, CommandAgent
from etude.rollout.worker.lit_agent import adapt_lit_agent, is_lit_agent
from etude.rollout.worker.loading import as_base_error, load_named, require_callable
from etude.rollout.worker.results import NotJSON, copy_as_json, read_score
from etude.rollout.worker.tracebacks import describe, first_cause, is_full_disk, log, shorten, source_file
from etude.rollout.workspace.setup import prepare

_PARAMETERS = {"agent": ("task", "llm"), "scorer": ("task", "answer"), "setup": ("workspace", "plan")}
_EXTRAS = {"agent": (), "scorer": ("options", "episode", "workspace"), "setup": ()}


class UserFunction:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        if spec.sandbox:
            spec.sandbox.require_working()  # in every worker, since a cluster's nodes may differ
        function, self._filename = _load_program(spec)
        self._function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.extras = self._check_signature()

    def call(self, job: StartJob) -> JobDone:
        try:
            result = self._function(*job.args, **job.kwargs)
            if inspect.isawaitable(result):  # an async function behind a plain decorator
                result = asyncio.run(_awaited(result))
            return self._returned(job, result)
        except BaseException as error:
            return self._raised(job, error)

    async def call_async(self, job: StartJob, cancelled: Callable[[], CancelJob | None]) -> JobDone:
        try:
            return self._returned(job, await self._function(*job.args, **job.kwargs))
        except BaseException as error:
            if not (message := cancelled()):
                return self._raised(job, error)
            return self._raised(job, error, "ran out of time") if message.timed_out else JobDone(job.job_id)

    def _check_signature(self) -> tuple[str, ...]:
        kind, reference = self._spec.kind, self._spec.reference
        if inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function):
            raise ConfigError(f"{self._spec.setting}: {reference} yields. Make it return its result.")
        try:
            signature = inspect.signature(self._function, follow_wrapped=False)
            if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
                signature = inspect.signature(self._function)  # a decorator that passes everything on
        except ValueError:  # compiled code may have none
            return ()
        extras = tuple(name for name in _EXTRAS[kind] if name in signature.parameters)
        if "workspace" in extras and not self._spec.has_workspace:
            if signature.parameters["workspace"].default is inspect.Parameter.empty:
                raise ConfigError(
                    f"{self._spec.setting}: {reference} takes a workspace, and the config has none. "
                    "Add a [workspace] section."
                )
            extras = tuple(name for name in extras if name != "workspace")
        try:
            signature.bind(*_PARAMETERS[kind], **dict.fromkeys(extras))
        except TypeError:
            raise ConfigError(
                f"{self._spec.setting}: {reference} takes ({', '.join(signature.parameters)}). "
                f"Make it take ({', '.join(_PARAMETERS[kind])})"
                + "".join(f", then optionally {name}" for name in _EXTRAS[kind])
                + "."
            ) from None
        return extras

    def _returned(self, job: StartJob, result: object) -> JobDone:
        score = read_score(result, self._spec.kind) if self._spec.returns_reward else None
        if self._spec.kind == "scorer":
            return JobDone(job.job_id, score=score)
        try:
            return JobDone(job.job_id, copy_as_json(result), score)
        except NotJSON as error:
            if score and score.reward is None:
                return JobDone(job.job_id, score=score)
            reason = f"The agent's answer is not a JSON value: {shorten(str(error))}."
            return JobDone(job.job_id, error=f"{reason} Return text, a number, a list or a dict.")

    def _raised(self, job: StartJob, error: BaseException, event: str = "raised") -> JobDone:
        details = "".join(traceback.format_exception(error)) if self._filename else repr(error)
        log(_hide_key(f"Episode {job.episode_id} {event}:\n{details}", job))
        if isinstance(cause := first_cause(error), EtudeError):  # its message is written to stand alone
            reason = shorten(_hide_key(str(cause), job)) or type(cause).__name__
            unscored = Score(problem=reason) if isinstance(cause, RunError) else None
            return JobDone(job.job_id, score=unscored, error=reason)
        what, where = describe(error, self._filename)
        reason = f"{shorten(_hide_key(what, job))} (in the {self._spec.kind}{where})"
        if is_full_disk(error):
            reason = f"A disk is full: {reason}. Free some space, as on the disk of run_dir and its logs."
            return JobDone(job.job_id, score=Score(problem=reason), error=reason)
        return JobDone(job.job_id, error=reason)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _hide_key(text: str, job: StartJob) -> str:
    llm = job.args[1]
    return text.replace(llm.api_key, "<key>") if isinstance(llm, LLM) else text


def _load_program(spec: WorkerSpec) -> tuple[Callable[..., Any], str | None]:
    """Returns the function to call for any kind of agent or scorer, and its file if it runs in-process."""
    if spec.kind == "setup":
        return prepare, None
    if spec.command:
        return CommandAgent(spec), None
    if spec.setting == "agent.agent_class":
        return ClassAgent(spec), None
    found = load_named(spec.reference, spec.setting)
    if spec.kind == "agent" and is_lit_agent(found):
        return adapt_lit_agent(found, spec), source_file(found)
    if spec.kind == "agent" and isinstance(found, type) and hasattr(found, "run"):
        raise ConfigError(
            f"agent.function: {spec.reference} is a class with run(). Name it as agent.agent_class instead."
        )
    function = require_callable(found, spec.reference, spec.setting)
    _check_options(function, spec)
    return function, source_file(function)


def _check_options(function: object, spec: WorkerSpec) -> None:
    try:
        if check := getattr(function, "check_options", None):
            check(copy.deepcopy(spec.options))
    except (ConfigError, DataError) as error:
        raise as_base_error(error) from None
    except Exception as error:
        log(traceback.format_exc())
        what, _ = describe(error, None)
        raise ConfigError(f"agent.options: {spec.reference} refused them with {shorten(what)}") from None
