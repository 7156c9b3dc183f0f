"""Hosts a study's form. The browser never learns whose explanation is whose, nor the right answer.

/rate/RATER_KEY/          the form; under it POST join, next, answer and rate, and GET images/
/results/RESULTS_KEY/     progress as JSON; under it ratings.csv
"""

import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic import Field, StrictInt
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ofax.common.config import Config
from ofax.common.text import format_table
from ofax.common.web import Refusal, json_body, refusals
from ofax.errors import OfaxError
from ofax.pages import render_page
from ofax.study.database import Study
from ofax.study.protocol import SHORTCOMINGS, SIDES, VERDICTS, Judgement

_MAX_BODY_BYTES = 16 << 10
_PRIVATE = {"Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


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


def _act(
    study: Study, action: str, fields: dict[str, Any], per_rater: int | None
) -> dict[str, Any]:
    """Carries out one of the form's requests, and gives what the form should show next."""
    if action == "join":
        return {"rater": study.join()}
    forms: dict[str, type[_Next]] = {"next": _Next, "answer": _Answer, "rate": _Rate}
    if action not in forms:
        raise Refusal(404, "There is no such page.")
    sent = forms[action].parse(fields, "the request")
    if study.progress(sent.rater) is None:
        raise Refusal(403, "This personal link is not known. Open the study's own link.")
    if isinstance(sent, _Answer):
        study.answer(sent.rater, sent.assignment, sent.option)
    elif isinstance(sent, _Rate):
        study.rate(
            sent.rater, sent.assignment, [j.checked() for j in sent.judgements], sent.preferred
        )
    code, rated = study.progress(sent.rater) or ("", 0)
    assignment = None if per_rater and rated >= per_rater else study.next_for(sent.rater)
    if assignment is None:
        return {"rated": rated, "done": True, "code": code if rated else None}
    item = assignment.item
    shown = {
        "assignment": assignment.id,
        "image": f"images/{item.image}",
        "question": item.question,
        "options": item.options,
    }
    if assignment.answer is not None:
        shown |= {"explanations": [item.shown(side) for side in assignment.sides]}
    return {"rated": rated, "done": False, "answer": assignment.answer, **shown}


def _ratings_csv(study: Study) -> str:
    header = ["task", "id", "rater_code", "answered_right", "preference", "model_explanation"]
    header += [f"{side}_{part}" for side in SIDES for part in ("verdict", "shortcomings")]
    rows = [
        [r.task, r.example, r.rater, r.answered_right, r.preference, r.explanation]
        + [
            cell
            for side in SIDES
            for cell in (r.judgements[side].verdict, " ".join(r.judgements[side].shortcomings))
        ]
        for r in study.ratings()
    ]
    return format_table(header, rows)


def _progress(study: Study) -> dict[str, Any]:
    ratings = study.ratings()
    per_item = Counter((rating.task, rating.example) for rating in ratings)
    return {
        "items": len(study.items),
        "items_complete": sum(count >= study.settings["raters"] for count in per_item.values()),
        "ratings": len(ratings),
        "export": "ratings.csv",
        "ratings_by_completion_code": Counter(rating.rater for rating in ratings),
    }


def create_app(study: Study, per_rater: int | None = None) -> Starlette:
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
            await run_in_threadpool(_act, study, request.path_params["action"], fields, per_rater)
        )

    async def progress(_: Request) -> Response:
        return JSONResponse(await run_in_threadpool(_progress, study))

    async def export(_: Request) -> Response:
        return Response(await run_in_threadpool(_ratings_csv, study), media_type="text/csv")

    routes = [
        route("rate", "", form),
        route("rate", "images/{name}", image),
        route("rate", "{action}", act, "POST"),
        route("results", "", progress),
        route("results", "ratings.csv", export),
    ]
    return Starlette(routes=routes, exception_handlers=refusals)
