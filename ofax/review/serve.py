"""The review's page and its three requests, under the rules of `ofax serve` for keys and hosts."""

import socket
from typing import Any

from pydantic import Field
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.config import Config
from ofax.common.web import (
    Refusal,
    api_key,
    json_body,
    only_by_local_names,
    refusals,
    require_key,
    run_server,
)
from ofax.pages import render_page
from ofax.review.decisions import Decision
from ofax.review.desk import Desk, View

_MAX_BODY_BYTES = 4 << 20
_MAX_CONNECTIONS = 64


class _Next(Config):
    reviewer: str = Field(max_length=64)
    skipped: frozenset[str] = frozenset()


class _Show(Config):
    key: str


class _Decide(_Show):
    revision: str
    decision: Decision


def _act(desk: Desk, action: str, fields: dict[str, Any]) -> View:
    if action == "next":
        asked = _Next.parse(fields, "the request")
        return desk.next_for(asked.reviewer, asked.skipped)
    if action == "show":
        return desk.show(_Show.parse(fields, "the request").key)
    if action == "decide":
        sent = _Decide.parse(fields, "the request")
        desk.decide(sent.key, sent.revision, sent.decision)
        return {"saved": True}
    raise Refusal(404, "There is no such page.")


def serve(desk: Desk, listener: socket.socket) -> None:
    key = api_key(listener)
    page = render_page("review", title="Review", needs_key=bool(key))

    async def act(request: Request) -> Response:
        require_key(request, key)
        fields = await json_body(request, _MAX_BODY_BYTES)
        view = await run_in_threadpool(_act, desk, request.path_params["action"], fields)
        return JSONResponse(view)

    routes = [Route("/", lambda _: HTMLResponse(page)), Route("/{action}", act, methods=["POST"])]
    app = Starlette(routes=routes, exception_handlers=refusals)
    run_server(app if key else only_by_local_names(app, listener), listener, _MAX_CONNECTIONS)
