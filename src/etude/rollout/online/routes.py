"""AReaL's routes for opening, rewarding and ending an episode, in its proxy's form and in its v2 form."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from etude.errors import RunError
from etude.gateway import Gateway
from etude.gateway.errors import ClientError
from etude.gateway.handler import json_response, record_error
from etude.gateway.listener import read_body
from etude.gateway.request import Json
from etude.gateway.server import MAX_REWARD, episode_keys, has_key, keys_in_headers
from etude.rollout.online.sessions import SessionManager


class _StartSessionBody(BaseModel):
    task_id: str = Field(min_length=1, max_length=256)
    api_key: str | None = None
    group_size: int | None = Field(None, ge=1)


class _SetRewardBody(BaseModel):
    reward: float = Field(allow_inf_nan=False, ge=-MAX_REWARD, le=MAX_REWARD)
    interaction_id: str | None = None


_Body = TypeVar("_Body", bound=BaseModel)


class OnlineRoutes:
    def __init__(self, sessions: SessionManager, admin_key: str, workers: int) -> None:
        self._sessions = sessions
        self._admin_key = admin_key
        self._workers = workers

    def add_to(self, gateway: Gateway) -> None:
        gateway.refuse_keys = self._sessions.refuse
        for method, path, handler in (
            ("GET", "/health", self._health),
            ("POST", "/rl/start_session", self._start),
            ("POST", "/rl/set_reward", self._set_reward),
            ("POST", "/rl/end_session", self._end),
        ):
            gateway.add_route(method, path, partial(_answer, handler))

    async def _health(self, http: web.BaseRequest) -> web.Response:
        return json_response({"status": "ok", "workers": self._workers})

    async def _start(self, http: web.BaseRequest) -> web.Response:
        if not has_key(keys_in_headers(http), self._admin_key):
            raise ClientError(
                "This route needs the admin key, as a Bearer token: ETUDE_ADMIN_KEY, or the one that "
                "`etude serve` printed.",
                status=401,
            )
        body = _parse(_StartSessionBody, await read_body(http))
        # Both forms' clients can send the same request, and one accepts only 200 and the other only 201.
        is_v2 = http.path.startswith("/v2/") or body.group_size is not None
        opened = await self._sessions.start(body.task_id, body.api_key, body.group_size or 1, is_v2)
        sessions = [episode.session for episode in opened]
        reply: Json = {"session_id": sessions[0].spec.episode_id, "api_key": sessions[0].key}
        reply["group_id"] = sessions[0].spec.group_id
        reply["sessions"] = [{"session_id": s.spec.episode_id, "session_api_key": s.key} for s in sessions]
        return json_response(reply, 201 if is_v2 else 200)

    async def _set_reward(self, http: web.BaseRequest) -> web.Response:
        episode = self._sessions.find(episode_keys(http))
        body = _parse(_SetRewardBody, await read_body(http))
        if episode.session.closed:  # while the body was on its way
            raise self._sessions.refuse([episode.session.key])
        await self._sessions.reward(episode, body.reward, body.interaction_id)
        reply: Json = {"message": "success"}
        if episode.ends_with_reward:
            session = episode.session
            reply |= {"session_id": session.spec.episode_id, "interaction_count": len(session.replies)}
            reply |= {"trajectory_id": 0, "trajectory_ready": True, "ready_transition": True}
        return json_response(reply)

    async def _end(self, http: web.BaseRequest) -> web.Response:
        replies = await self._sessions.end_by_key(episode_keys(http))
        return json_response({"message": "success", "interaction_count": replies})


async def _answer(
    handler: Callable[[web.BaseRequest], Awaitable[web.Response]], http: web.BaseRequest
) -> web.Response:
    try:
        return await handler(http)
    except RunError:  # the run stops, and says why
        return json_response({"detail": "The server's disk failed, so this request was not stored."}, 503)
    except Exception as cause:
        error = record_error(None, cause)
        response = json_response({"detail": str(error)}, error.status)
        if error.status == 429:
            response.headers["Retry-After"] = "1"
        return response


def _parse(kind: type[_Body], body: bytes) -> _Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        place = problem["loc"][0] if problem["loc"] else "The body"
        required, *optional = kind.model_fields
        fields = f"{required} and optionally {' and '.join(optional)}"
        raise ClientError(
            f"{place}: {problem['msg']}. Send a JSON object with {fields}.", status=422
        ) from None
