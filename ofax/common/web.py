"""What all our servers need: a socket, a key, JSON bodies of bounded size, and refusals as JSON."""

import asyncio
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ofax.common.console import show
from ofax.common.doors import without_flags
from ofax.common.text import parse_json
from ofax.errors import OfaxError

T = TypeVar("T")

_MAX_VALUES = 200_000
"""Millions would take seconds even to parse."""
_UPLOAD_SECONDS = 60
_SHUTDOWN_SECONDS = 10
"""After SIGTERM, requests that are under way get this long."""


class Refusal(OfaxError):
    """Any other OfaxError is answered with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def refusing(form: Callable[[str, int], Response]) -> dict[Any, Callable[..., Response]]:
    """An app's exception handlers, which put a message and a status into that form."""

    def refuse(_request: Request, error: Exception) -> Response:
        message = without_flags(str(error)).encode(errors="replace").decode()
        return form(message, getattr(error, "status", 400))

    return {OfaxError: refuse}


refusals = refusing(lambda message, status: JSONResponse({"error": message}, status))


def api_key(listener: socket.socket) -> str:
    """OFAX_API_KEY. Without it, a server that other machines can reach makes one up."""
    key = os.environ.get("OFAX_API_KEY", "").strip()
    if not key and not is_loopback(listener):
        key = secrets.token_urlsafe(24)
        show(f"Its API key is {key}\nTo choose one that lasts, set OFAX_API_KEY.")
    return key


def has_key(request: Request, key: str) -> bool:
    """Without a key, every request has it."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
    return not key or (scheme.lower() == "bearer" and is_right)


def require_key(request: Request, key: str) -> None:
    if not has_key(request, key):
        raise Refusal(401, "This server needs its API key, as a bearer token. Check the key.")


async def json_body(request: Request, limit: int) -> dict[str, Any]:
    # Another site's page cannot send this type without asking first, which we never grant.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise Refusal(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = Refusal(413, f"The request is over {limit / 2**20:.3g} MB. Send less.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The upload took over {_UPLOAD_SECONDS} seconds. Send less.") from None
    except ClientDisconnect:
        raise OfaxError("The request was cut short.") from None
    if body.count(b",") + body.count(b"{") > _MAX_VALUES:
        raise OfaxError(
            f"The request holds over {_MAX_VALUES:,} values. Send one row, with few pictures."
        )
    text = body.decode("utf-8-sig", "surrogateescape")
    fields = await run_in_threadpool(parse_json, text, "The request", in_file=False)
    if not isinstance(fields, dict):
        raise OfaxError("The request must be one JSON object.")
    return fields


async def unless_hung_up(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the client leaves. The request's body must have been read."""
    working = asyncio.ensure_future(work)
    hang_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise OfaxError("The client hung up.")
        return working.result()
    finally:
        working.cancel()
        hang_up.cancel()


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise OfaxError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port."
        ) from None
    # Connections inherit this. Without it, each body waits 40 ms for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket, host: str) -> str:
    """What to open in a browser."""
    name = f"[{host}]" if listener.family == socket.AF_INET6 else host
    return f"http://{name}:{listener.getsockname()[1]}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def only_by_local_names(app: ASGIApp, listener: socket.socket) -> ASGIApp:
    """On loopback, keeps a site from reaching a server without a key by pointing its DNS here."""
    if not is_loopback(listener):
        return app
    address = listener.getsockname()[0]
    names = ("localhost", address, f"[{address}]")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host", "") if scope["type"] == "http" else "localhost"
        if re.sub(r":\d+$", "", host) in names:
            return await app(scope, receive, send)
        message = (
            f"Without an API key, this server answers only to the host localhost or {address}. To "
            "reach it by another name, as from Docker, set OFAX_API_KEY and start it again."
        )
        error = {"message": message} if scope["path"].startswith("/v1") else message
        return await JSONResponse({"error": error}, 400)(scope, receive, send)

    return guarded


def run_server(app: ASGIApp, listener: socket.socket, connections: int) -> None:
    config = uvicorn.Config(
        app,
        log_level="warning",
        limit_concurrency=connections,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    uvicorn.Server(config).run([listener])
