"""One model behind a page, a JSON endpoint and OpenAI's protocol. See docs/serving.md."""

import asyncio
import functools
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from PIL import Image
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route

from ofax.common.console import show
from ofax.common.hardware import is_gpu
from ofax.common.images import MAX_PIXELS, data_url, decode_image, large_in_turn
from ofax.common.privacy import without_secrets
from ofax.common.web import (
    is_loopback,
    json_body,
    only_by_local_names,
    refusals,
    refusing,
    require_key,
    run_server,
    unless_hung_up,
)
from ofax.errors import OfaxError
from ofax.models.options import MAX_BEAMS
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.records import MAX_PICTURES
from ofax.request import MAX_BOXES, MAX_CHARACTERS, ignored_fields, parse_request, request_pictures
from ofax.serving import chat
from ofax.serving.admission import Admission
from ofax.serving.batching import Batcher

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_BODY_BUDGET_BYTES = 4 * MAX_BODY_BYTES
_MAX_CONNECTIONS = 64
_CPU_BATCH_SIZE = 32


def serve(
    predictor: Predictor, name: str, listener: socket.socket, *, has_batch_size: bool = False
) -> None:
    if not predictor.local:
        raise OfaxError(f"{name} is behind an address already. Give a model that runs here.")
    name = without_secrets(name)
    key = os.environ.get("OFAX_API_KEY", "").strip()
    if not key and not is_loopback(listener):
        key = secrets.token_urlsafe(24)
        show(f"Its API key is {key}\nTo choose one that lasts, set OFAX_API_KEY.")
    # Blocks this large go back to the system when freed. Smaller ones stay with their thread.
    Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]
    is_chosen = has_batch_size or is_gpu(predictor.local.device)
    batcher = Batcher(predictor, predictor.local.batch_size if is_chosen else _CPU_BATCH_SIZE)
    trained = list(predictor.traits.trained_tasks)
    page = render_page(
        "ask",
        title=f"Ask {name}",
        trained=trained,
        untrained=[task for task in predictor.tasks if task not in trained],
        decoding=predictor.decoding,
        max_beams=MAX_BEAMS,
        max_pictures=MAX_PICTURES,
        inputs=predictor.traits.inputs,
        answer_leads=predictor.traits.reply_format.answer_leads,
        max_image_mb=_MAX_IMAGE_MB,
        needs_key=bool(key),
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

    @asynccontextmanager
    async def admitted(request: Request) -> AsyncIterator[dict[str, Any]]:
        require_key(request, key)
        async with admission.room_for(request):
            yield await json_body(request, MAX_BODY_BYTES)

    async def predict(request: Request) -> Response:
        async with admitted(request) as fields:
            return JSONResponse(await unless_hung_up(request, answer(fields)))

    async def complete_chat(request: Request) -> Response:
        async with admitted(request) as body:
            fields, stream = chat.as_fields(body), body.get("stream") is True
            fields["task"] = fields.get("task") or predictor.tasks[0]
            if fields["image"] is None and not predictor.takes_no_picture:
                raise OfaxError("The chat needs an image: an image_url part with a data: URL.")
            body.clear()
            said = await unless_hung_up(request, answer(fields))
            return chat.as_completion(said, name, stream=stream)

    def models(request: Request) -> Response:
        require_key(request, key)
        return JSONResponse(chat.listed_model(name, predictor.traits))

    async def answer(fields: dict[str, Any]) -> dict[str, Any]:
        question = await run_in_threadpool(parse, fields)
        ignored = ignored_fields(fields)
        fields.clear()  # The question has its own copy of the picture.
        said = await asyncio.wrap_future(batcher.submit(question))
        return said.as_json() | ({"ignored": ignored} if ignored else {})

    async def picture(request: Request) -> Response:
        async with admitted(request) as fields:
            return JSONResponse(await run_in_threadpool(_as_the_model_sees_it, fields))

    of_openai = [
        Route("/models", models),
        Route("/chat/completions", complete_chat, methods=["POST"]),
    ]
    routes = [
        Mount("/v1", Starlette(routes=of_openai, exception_handlers=refusing(chat.as_error))),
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
