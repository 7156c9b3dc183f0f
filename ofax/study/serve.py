"""Hosts a study's form. The browser never learns whose explanation is whose, nor the right answer.

/rate/RATER_KEY/          the form; under it POST join, next, answer and rate, and GET images/
/results/RESULTS_KEY/     progress: a page for browsers, else JSON; under it progress.json,
                          ratings.csv and participants.csv
"""

import re
import secrets
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Literal
from urllib.parse import quote

from pydantic import Field, StrictInt
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.config import Config
from ofax.common.web import Refusal, json_body, refusals
from ofax.errors import OfaxError
from ofax.pages import render_page
from ofax.study.database import Rater, Study
from ofax.study.export import format_ratings
from ofax.study.participants import format_participants, participants
from ofax.study.progress import progress, progress_page
from ofax.study.protocol import SHORTCOMINGS, VERDICTS, Judgement

_MAX_BODY_BYTES = 16 << 10
_PRIVATE = {"Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


PROLIFIC = "https://app.prolific.com/submissions/complete?cc={code}"


class _Join(Config):
    rater: str | None = None
    participant: str | None = None


class _Next(Config):
    rater: str = Field(pattern=r"^[\w-]{1,64}$")


class _Answer(_Next):
    assignment: str = Field(pattern=r"^[\w-]{1,64}$")
    option: StrictInt


class _Verdict(Config):
    verdict: str
    shortcomings: tuple[str, ...] = ()

    def checked(self) -> Judgement:
        if self.verdict not in VERDICTS or not set(self.shortcomings) <= set(SHORTCOMINGS):
            raise OfaxError("Rate both explanations.")
        if (VERDICTS[self.verdict] < 0.5) != bool(self.shortcomings):
            raise OfaxError(
                "After a weak no or a no, and only then, tick at least one shortcoming."
            )
        return Judgement(self.verdict, self.shortcomings)


class _Rate(_Next):
    assignment: str = Field(pattern=r"^[\w-]{1,64}$")
    judgements: tuple[_Verdict, _Verdict]
    preferred: Literal[0, 1] | None


def _known(study: Study, token: str) -> Rater:
    if not re.fullmatch(r"[\w-]{1,64}", token) or (rater := study.progress(token)) is None:
        raise Refusal(403, "This personal link is not known. Open the study's own link.")
    return rater


def _count(study: Study, rater: Rater) -> dict[str, int]:
    return {"rated": rater.rated, "total": study.terms_of(rater).items}


def _join(study: Study, sent: _Join) -> dict[str, Any]:
    if sent.participant is not None and not re.fullmatch(r"\w[\w.@-]{0,127}", sent.participant):
        raise OfaxError("This link lacks your participant id. Open it from the site that sent you.")
    token = study.join(sent.participant) if sent.participant else sent.rater or study.join()
    return {"rater": token, **_count(study, _known(study, token))}


def _ending(study: Study, rater: Rater) -> dict[str, Any]:
    if not rater.rated:
        return {"done": True, "code": None}
    _, shared, return_url = study.terms_of(rater)
    back = return_url or (PROLIFIC if shared and rater.participant else "")
    code = shared or rater.code
    return {"done": True, "code": code, "back": back.replace("{code}", quote(code, "")) or None}


def _act(
    study: Study, action: str, fields: dict[str, Any], excluded: Collection[str]
) -> dict[str, Any]:
    """Carries out one of the form's requests, and gives what the form should show next."""
    if action == "join":
        return _join(study, _Join.parse(fields, "the request"))
    forms: dict[str, type[_Next]] = {"next": _Next, "answer": _Answer, "rate": _Rate}
    if action not in forms:
        raise Refusal(404, "There is no such page.")
    sent = forms[action].parse(fields, "the request")
    _known(study, sent.rater)
    if isinstance(sent, _Answer):
        study.answer(sent.rater, sent.assignment, sent.option)
    elif isinstance(sent, _Rate):
        study.rate(
            sent.rater, sent.assignment, [j.checked() for j in sent.judgements], sent.preferred
        )
    rater = _known(study, sent.rater)
    count = _count(study, rater)
    if not rater.finished and {*excluded} & {rater.code, rater.participant}:
        return count | {"done": True, "code": None, "excluded": True}
    done = rater.finished or rater.rated >= count["total"]
    assignment = None if done else study.next_for(sent.rater, excluded)
    if assignment is None and not done and study.may_need(sent.rater, excluded):
        return count | {"done": False, "waiting": True}
    if assignment is None:
        if not rater.finished:  # A code that was given is never taken back.
            study.end(sent.rater, with_code=rater.rated > 0)
        return count | _ending(study, rater)
    item = assignment.item
    shown = {
        "assignment": assignment.id,
        "image": f"images/{item.image}",
        "boxes": item.boxes,
        "question": item.question,
        "options": item.options,
    }
    if assignment.answer is not None:
        shown |= {"explanations": [item.shown(side) for side in assignment.sides]}
    return {**count, "done": False, "answer": assignment.answer, **shown}


def _refuse(request: Request, error: Exception) -> Response:
    """A person gets a page, and a program JSON."""
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, "There is no such page.")
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        page = render_page("broken", title="This link does not work")
        return HTMLResponse(page, getattr(error, "status", 400))
    return refusals[OfaxError](request, error)


def create_app(study: Study, excluded: Collection[str] = ()) -> Starlette:
    page = render_page(
        "rate", title="Rate two explanations", verdicts=VERDICTS, shortcomings=SHORTCOMINGS
    )
    images = {item.image for item in study.items.values()}

    def route(
        area: str, tail: str, handle: Callable[[Request], Awaitable[Response]], method: str = "GET"
    ) -> Route:
        key = study.settings["rater_key" if area == "rate" else "results_key"].encode()

        async def guarded(request: Request) -> Response:
            if not secrets.compare_digest(request.path_params["key"].encode(errors="replace"), key):
                raise Refusal(403, "This link is not valid.")
            response = await handle(request)
            response.headers.update(_PRIVATE)
            return response

        return Route(f"/{area}/{{key}}/{tail}", guarded, methods=[method])

    async def form(_: Request) -> Response:
        return HTMLResponse(page)

    async def image(request: Request) -> Response:
        if request.path_params["name"] not in images:
            raise Refusal(404, "There is no such picture.")
        return FileResponse(study.path.parent / "images" / request.path_params["name"])

    async def act(request: Request) -> Response:
        fields = await json_body(request, _MAX_BODY_BYTES)
        return JSONResponse(
            await run_in_threadpool(_act, study, request.path_params["action"], fields, excluded)
        )

    async def figures(_: Request) -> Response:
        return JSONResponse(await run_in_threadpool(progress, study, excluded))

    async def overview(request: Request) -> Response:
        if "text/html" not in request.headers.get("accept", ""):
            return await figures(request)
        found = await run_in_threadpool(progress, study, excluded)
        return HTMLResponse(progress_page(found, study.settings["raters"]))

    async def export(_: Request) -> Response:
        ratings = await run_in_threadpool(study.gathered)
        found = await run_in_threadpool(participants, study, excluded)
        statuses = {each["rater_code"]: each["status"] for each in found}
        return Response(format_ratings(ratings, excluded, statuses), media_type="text/csv")

    async def people(_: Request) -> Response:
        found = await run_in_threadpool(participants, study, excluded)
        return Response(format_participants(found), media_type="text/csv")

    routes = [
        route("rate", "", form),
        route("rate", "images/{name}", image),
        route("rate", "{action}", act, "POST"),
        route("results", "", overview),
        route("results", "progress.json", figures),
        route("results", "ratings.csv", export),
        route("results", "participants.csv", people),
    ]
    return Starlette(routes=routes, exception_handlers={OfaxError: _refuse, HTTPException: _refuse})
