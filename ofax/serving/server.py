"""One model behind a page and a JSON endpoint. docs/serving.md lists the routes and limits."""

import asyncio
import functools
import socket
from contextlib import closing
from typing import Any

from PIL import Image
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.hardware import is_gpu
from ofax.common.images import MAX_PIXELS, data_url, decode_image, large_in_turn
from ofax.common.web import json_body, only_by_local_names, refusals, run_server, unless_hung_up
from ofax.models.options import MAX_BEAMS
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.records import MAX_PICTURES
from ofax.request import MAX_BOXES, MAX_CHARACTERS, ignored_fields, parse_request, request_pictures
from ofax.serving.admission import Admission
from ofax.serving.batching import Batcher

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_BODY_BUDGET_BYTES = 4 * MAX_BODY_BYTES
_MAX_CONNECTIONS = 64


def serve(
    predictor: Predictor, name: str, listener: socket.socket, batch_size: int | None = None
) -> None:
    # Blocks this large go back to the system when freed. Smaller ones stay with their thread.
    Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]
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
        max_pictures=MAX_PICTURES,
        inputs=predictor.model.inputs,
        reason_first=predictor.model.processor.reason_first,
        max_image_mb=_MAX_IMAGE_MB,
    )
    limits = {
        "body_bytes": MAX_BODY_BYTES,
        "pixels": MAX_PIXELS,
        "characters": MAX_CHARACTERS,
        "boxes": MAX_BOXES,
        "pictures": MAX_PICTURES,
    }

    parse = functools.partial(
        parse_request,
        task=predictor.only_task,
        decoding=predictor.decoding,
        optional_pictures=predictor.takes_no_picture,
    )
    admission = Admission(_BODY_BUDGET_BYTES, MAX_BODY_BYTES)

    async def predict(request: Request) -> Response:
        async with admission.room_for(request):
            fields = await json_body(request, MAX_BODY_BYTES)
            said = await unless_hung_up(request, answer(fields))
            return JSONResponse(said)

    async def answer(fields: dict[str, Any]) -> dict[str, Any]:
        question = await run_in_threadpool(parse, fields)
        ignored = ignored_fields(fields)
        fields.clear()  # The question has its own copy of the picture.
        said = await asyncio.wrap_future(batcher.submit(question))
        return said.as_json() | ({"ignored": ignored} if ignored else {})

    async def picture(request: Request) -> Response:
        async with admission.room_for(request):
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
    data = request_pictures(fields)[0]
    with large_in_turn(data, name="This file"), closing(decode_image(data, "This file")) as image:
        preview = data_url(image, 1400, quality=85)
        return {"width": image.width, "height": image.height, "preview": preview}
