"""One model behind a page and a JSON endpoint. docs/serving.md lists the routes and limits."""

import ipaddress
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.errors import OfaxError
from ofax.images import MAX_PIXELS
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.request import MAX_BOXES, MAX_CHARACTERS, parse_request
from ofax.text import parse_json

MAX_BODY_BYTES = 32 << 20
_MAX_IMAGE_MB = 24  # What base64 turns into that.
_MAX_CONNECTIONS = 64


def _refuse(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)


def create_app(predictor: Predictor, name: str, *, loopback: bool) -> Starlette:
    page = render_page("ask", title=f"Ask {name}", max_image_mb=_MAX_IMAGE_MB)
    too_large = (
        f"The request is over {MAX_BODY_BYTES >> 20} MB. Send a picture under {_MAX_IMAGE_MB} MB."
    )

    def answer(body: bytes) -> Response:
        try:
            fields = parse_json(body.decode("utf-8-sig", "surrogateescape"), "The request")
            if not isinstance(fields, dict):
                raise OfaxError("The request must be a JSON object with task, text and image.")
            (said,) = predictor.predict([parse_request(fields)])
        except OfaxError as error:
            return _refuse(400, str(error))
        return JSONResponse(
            {"answer": said.answer, "explanation": said.explanation, "text": said.text}
        )

    async def predict(request: Request) -> Response:
        # Another site's page cannot send this type without asking first, which we never grant.
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            return _refuse(415, "Send JSON, with the header Content-Type: application/json.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _refuse(413, too_large)
        body = bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    return _refuse(413, too_large)
        except ClientDisconnect:
            return _refuse(400, "The request was cut short.")
        return await run_in_threadpool(answer, bytes(body))

    limits = {
        "body_bytes": MAX_BODY_BYTES,
        "pixels": MAX_PIXELS,
        "characters": MAX_CHARACTERS,
        "boxes": MAX_BOXES,
    }
    routes = [
        Route("/", lambda _: HTMLResponse(page)),
        Route("/health", lambda _: JSONResponse({"model": name, "limits": limits})),
        Route("/predict", predict, methods=["POST"]),
    ]
    # On loopback, refusing other names keeps a site from reaching us by pointing its DNS here.
    hosts = ["localhost", "127.0.0.1", "[::1]"] if loopback else ["*"]
    return Starlette(
        routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]
    )


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise OfaxError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port."
        ) from None


def serve(predictor: Predictor, name: str, listener: socket.socket) -> None:
    app = create_app(
        predictor, name, loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    )
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_CONNECTIONS)
    uvicorn.Server(config).run([listener])
