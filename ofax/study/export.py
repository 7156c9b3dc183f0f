"""ratings.csv: every rating of a study, one to a row. `ofax study score` reads it back."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ofax.common.csv_files import format_table, from_cell, read_table
from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.study.protocol import SHORTCOMINGS, SIDES, UNNAMED, VERDICTS, Judgement, Rating, Ratings
from ofax.study.raters import is_among

_NEEDED = (
    *("task", "id", "rater_code", "answered_right", "preference", "model_explanation"),
    *(f"{side}_{part}" for side in SIDES for part in ("verdict", "shortcomings")),
)
_OPTIONAL = (
    *("participant", "seconds", "reference_explanation", "references"),
    *("study", "model_name", "reference_name", "excluded", "status"),
)
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def format_ratings(ratings: Ratings, excluded: Collection[str], statuses: Mapping[str, str]) -> str:
    """`statuses` are by rater's code."""
    rows = [
        [
            *(r.task, r.example, r.rater, r.answered_right, r.preference, r.explanation),
            *(
                c
                for s in SIDES
                for c in (r.judgements[s].verdict, " ".join(r.judgements[s].shortcomings))
            ),
            *(r.participant, r.seconds, r.other_explanation, json.dumps(r.references)),
            *(ratings.study, *(ratings.names[side] for side in SIDES)),
            *(is_among(r, excluded), statuses.get(r.rater)),
        ]
        for r in ratings.rows
    ]
    return format_table([*_NEEDED, *_OPTIONAL], rows)


def read_ratings(path: Path) -> Ratings:
    rows = []
    sources = set()
    excluded = set()
    for line, raw in read_table(
        path, *({n: (n,) for n in names} for names in (_NEEDED, _OPTIONAL))
    ):
        cells = dict.fromkeys(_OPTIONAL, "") | {k: from_cell(v.strip()) for k, v in raw.items()}
        rows.append(_rating(cells, f"{path}, line {line}"))
        if cells["excluded"].lower() not in ("", *_TRUTH):
            raise OfaxError(f"{path}, line {line}: excluded must be true, false or empty.")
        if _TRUTH.get(cells["excluded"].lower()):
            excluded.add(rows[-1].participant or rows[-1].rater)
        sources.add((cells["model_name"], cells["reference_name"]))
        if len(sources) > 1:
            raise OfaxError(f"{path}, line {line} is about other models. Score each study alone.")
    named = dict(zip(SIDES, sources.pop(), strict=True)) if sources else {}
    names = {side: named.get(side) or UNNAMED[side] for side in SIDES}
    return Ratings(
        cells["study"] or path.stem if rows else path.stem, names, rows, frozenset(excluded)
    )


def _rating(cells: dict[str, str], origin: str) -> Rating:
    def word(name: str, text: str, known: tuple[str, ...]) -> str:
        if (found := text.lower()) not in known:
            choices = ", ".join(filter(None, known))
            raise OfaxError(f"{origin}: {name} is {text!r:.40}. Make it one of {choices}.")
        return found

    judgements = {
        side: Judgement(
            word(f"{side}_verdict", cells[f"{side}_verdict"], ("", *VERDICTS)) or None,
            tuple(
                word("a shortcoming", s, (*SHORTCOMINGS,))
                for s in cells[f"{side}_shortcomings"].split()
            ),
        )
        for side in SIDES
    }
    references = parse_json(cells["references"] or "[]", f"{origin}, references")
    if not re.fullmatch(r"(\d+([.,]\d*)?)?", spent := cells["seconds"]):
        raise OfaxError(f"{origin}: seconds is {spent!r:.40}. Make it a number, or empty.")
    if not isinstance(references, list) or not all(isinstance(text, str) for text in references):
        raise OfaxError(f"{origin}: references is no list of texts. Download the file again.")
    return Rating(
        cells["task"].lower(),
        cells["id"],
        cells["rater_code"],
        _TRUTH[word("answered_right", cells["answered_right"], (*_TRUTH,))],
        judgements,
        word("preference", cells["preference"], ("", "neither", *SIDES)) or None,
        cells["model_explanation"],
        tuple(references),
        cells["participant"] or None,
        float(spent.replace(",", ".")) if spent else None,
        cells["reference_explanation"],
    )
