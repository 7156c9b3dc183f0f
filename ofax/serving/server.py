"""One model behind a page and a JSON endpoint. docs/serving.md lists the routes and limits."""

import socket
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.images import MAX_PIXELS
from ofax.common.web import json_body, only_by_local_names, refusals, run_server
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.request import MAX_BOXES, MAX_CHARACTERS, parse_request

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_MAX_CONNECTIONS = 64


def serve(predictor: Predictor, name: str, listener: socket.socket) -> None:
    page = render_page(
        "ask", title=f"Ask {name}", tasks=predictor.tasks, max_image_mb=_MAX_IMAGE_MB
    )
    limits = {
        "body_bytes": MAX_BODY_BYTES,
        "pixels": MAX_PIXELS,
        "characters": MAX_CHARACTERS,
        "boxes": MAX_BOXES,
    }

    def answer(fields: dict[str, Any]) -> Response:
        said = predictor.answer(parse_request(fields))
        return JSONResponse(
            {"answer": said.answer, "explanation": said.explanation, "text": said.text}
        )

    async def predict(request: Request) -> Response:
        return await run_in_threadpool(answer, await json_body(request, MAX_BODY_BYTES))

    routes = [
        Route("/", lambda _: HTMLResponse(page)),
        Route(
            "/health",
            lambda _: JSONResponse({"model": name, "tasks": predictor.tasks, "limits": limits}),
        ),
        Route("/predict", predict, methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers=refusals)
    run_server(only_by_local_names(app, listener), listener, _MAX_CONNECTIONS)
