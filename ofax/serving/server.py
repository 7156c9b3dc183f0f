"""One model behind a page and a JSON endpoint. docs/serving.md lists the routes and limits."""

import asyncio
import socket
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.hardware import is_gpu
from ofax.common.images import MAX_PIXELS, data_url, decode_image
from ofax.common.web import json_body, only_by_local_names, refusals, run_server
from ofax.models.options import MAX_BEAMS
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.request import MAX_BOXES, MAX_CHARACTERS, ignored_fields, parse_request, request_image
from ofax.serving.batching import Batcher

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_MAX_CONNECTIONS = 64


def serve(
    predictor: Predictor, name: str, listener: socket.socket, batch_size: int | None = None
) -> None:
    batcher = Batcher(
        predictor, batch_size or (predictor.batch_size if is_gpu(predictor.device) else 32)
    )
    trained = list(predictor.model.trained_tasks)
    page = render_page(
        "ask",
        title=f"Ask {name}",
        trained=trained,
        untrained=[task for task in predictor.tasks if task not in trained],
        decoding=predictor.decoding,
        max_beams=MAX_BEAMS,
        max_image_mb=_MAX_IMAGE_MB,
    )
    limits = {
        "body_bytes": MAX_BODY_BYTES,
        "pixels": MAX_PIXELS,
        "characters": MAX_CHARACTERS,
        "boxes": MAX_BOXES,
    }

    async def predict(request: Request) -> Response:
        fields = await json_body(request, MAX_BODY_BYTES)
        defaults = predictor.only_task, predictor.decoding
        question = await run_in_threadpool(parse_request, fields, *defaults)
        said = await asyncio.wrap_future(batcher.submit(question))
        ignored = ignored_fields(fields)
        return JSONResponse(said.as_json() | ({"ignored": ignored} if ignored else {}))

    async def picture(request: Request) -> Response:
        fields = await json_body(request, MAX_BODY_BYTES)
        return JSONResponse(await run_in_threadpool(_as_the_model_sees_it, fields))

    routes = [
        Route("/", lambda _: HTMLResponse(page)),
        Route(
            "/health",
            lambda _: JSONResponse(
                {
                    "model": name,
                    "tasks": predictor.tasks,
                    "trained_tasks": trained,
                    "limits": limits,
                }
            ),
        ),
        Route("/predict", predict, methods=["POST"]),
        Route("/picture", picture, methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers=refusals)
    run_server(only_by_local_names(app, listener), listener, _MAX_CONNECTIONS)


def _as_the_model_sees_it(fields: dict[str, Any]) -> dict[str, Any]:
    """Browsers turn some pictures by their EXIF tag and others not, and cannot show a TIFF."""
    image = decode_image(request_image(fields), "This file")
    width, height = image.size
    return {"width": width, "height": height, "preview": data_url(image, 1400, quality=85)}
