"""One model behind a page, a JSON endpoint and OpenAI's protocol. See docs/serving.md."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route

from ofax.common.hardware import is_gpu
from ofax.common.images import MAX_PIXELS, preview
from ofax.common.privacy import without_secrets
from ofax.common.web import (
    api_key,
    has_key,
    json_body,
    only_by_local_names,
    refusals,
    refusing,
    require_key,
    run_server,
    unless_hung_up,
)
from ofax.errors import OfaxError
from ofax.predict import Predictor, Question
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK
from ofax.records import MAX_BOXES, MAX_PICTURES, Prediction
from ofax.request import (
    MAX_CHARACTERS,
    ignored_fields,
    question_of,
    request_pictures,
    request_row,
)
from ofax.serving import chat
from ofax.serving.admission import Admission
from ofax.serving.ask_page import ask_form, ask_page
from ofax.serving.batching import Batcher

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_BODY_BUDGET_BYTES = 4 * MAX_BODY_BYTES
_MAX_CONNECTIONS = 64
_CPU_BATCH_SIZE = 32


def serve(
    predictor: Predictor, name: str, listener: socket.socket, *, has_batch_size: bool = False
) -> None:
    local = predictor.local
    if local is None:
        raise OfaxError(f"{name} is behind an address already. Give a model that runs here.")
    name = Path.cwd().name if name == "." else without_secrets(name)
    key = api_key(listener)
    # Blocks this large go back to the system when freed. Smaller ones stay with their thread.
    Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]
    is_chosen = has_batch_size or is_gpu(local.device)
    batcher = Batcher(predictor, local.batch_size if is_chosen else _CPU_BATCH_SIZE)
    prompter = predictor.prompter
    page = ask_page(predictor, name, _MAX_IMAGE_MB, needs_key=bool(key))
    limits = {
        "body_bytes": MAX_BODY_BYTES,
        "pixels": MAX_PIXELS,
        "characters": MAX_CHARACTERS,
        "boxes": MAX_BOXES,
        "pictures": MAX_PICTURES,
    }
    about = {
        "model": name,
        "tasks": prompter.tasks,
        "trained_tasks": predictor.traits.trained_tasks,
        "limits": limits,
    }
    # What a client needs to ask it. The questions are the user's own, so these need the key.
    described = predictor.traits.as_json() | {
        "digest": predictor.answerer.digest,
        "precision": predictor.answerer.precision,
        "temperatures": dict(predictor.traits.temperatures),
        "decoding": predictor.decoding.model_dump(exclude_defaults=True),
    }
    admission = Admission(_BODY_BUDGET_BYTES, MAX_BODY_BYTES)

    @asynccontextmanager
    async def admitted(request: Request) -> AsyncIterator[dict[str, Any]]:
        require_key(request, key)
        async with admission.room_for(request):
            yield await json_body(request, MAX_BODY_BYTES)

    async def predict(request: Request) -> Response:
        async with admitted(request) as fields:
            said, ignored = await unless_hung_up(request, answer(fields))
            return JSONResponse(said.as_json() | ignored)

    async def complete_chat(request: Request) -> Response:
        async with admitted(request) as body:
            fields, wishes = chat.as_fields(body), chat.wishes_of(body)
            if fields["image"] is None and not predictor.traits.inputs.optional_pictures:
                raise OfaxError("The chat needs an image: an image_url part with a data: URL.")
            body.clear()
            said, ignored = await unless_hung_up(request, answer(fields))
            usage = chat.usage(said.prompt_tokens, said.reply_tokens)
            return chat.as_completion(said.as_json() | ignored, name, usage, wishes)

    def models(request: Request) -> Response:
        """There is one model, so any name will do."""
        require_key(request, key)
        model = chat.as_model(name) | described
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    def health(request: Request) -> Response:
        return JSONResponse(about | (described if has_key(request, key) else {}))

    async def answer(fields: dict[str, Any]) -> tuple[Prediction, dict[str, list[str]]]:
        """With the entry `ignored`, if the request has fields that mean nothing here."""
        question, ignored = await run_in_threadpool(_read, fields, predictor)
        fields.clear()  # The question has its own copy of the picture.
        said = await asyncio.wrap_future(batcher.submit(question))
        return said, {"ignored": ignored} if ignored else {}

    def form(request: Request) -> Response:
        require_key(request, key)
        return JSONResponse(ask_form(predictor))

    async def picture(request: Request) -> Response:
        async with admitted(request) as fields:
            return JSONResponse(await run_in_threadpool(_as_the_model_sees_it, fields))

    of_openai = [
        Route("/models", models),
        Route("/models/{name:path}", models),
        Route("/chat/completions", complete_chat, methods=["POST"]),
    ]
    routes = [
        Mount("/v1", Starlette(routes=of_openai, exception_handlers=refusing(chat.as_error))),
        Route("/", lambda _: HTMLResponse(page)),
        Route("/health", health),
        Route("/form", form, methods=["POST"]),
        Route("/predict", predict, methods=["POST"]),
        Route("/picture", picture, methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers=refusals)
    run_server(app if key else only_by_local_names(app, listener), listener, _MAX_CONNECTIONS)


def _read(fields: dict[str, Any], predictor: Predictor) -> tuple[Question, list[str]]:
    row = request_row(fields, predictor.prompter.reader())
    ignored = ignored_fields(row)
    if "answer" in ignored:
        raise OfaxError(
            "The request has an `answer`. To get the model's own, leave it out. To have it "
            "explained, call it `given_answer`."
        )
    return question_of(row, predictor.prompter, predictor.decoding), ignored


def _as_the_model_sees_it(fields: dict[str, Any]) -> dict[str, Any]:
    pictures = request_pictures(request_row(fields, RowReader(TO_ASK, strict=False)))
    return preview(pictures[0], "This file")
