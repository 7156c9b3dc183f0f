"""Reads an export of Mechanical Turk, on which the paper's study ran.

A row holds five items. Their answers are one JSON object in `Answer.taskAnswers`, whose keys
`task1_...` to `task5_...` belong to the columns `Input...._0` to `Input...._4`.
"""

import dataclasses
import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ofax.common.csv_files import from_cell, read_table
from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.study.protocol import SHORTCOMINGS, SIDES, VERDICTS, Judgement, Rating

PER_PAGE = 5
_INPUTS = (
    "id",
    "answer",
    "output_explanation",
    "explanation",
    "first",
    "task",
    "statement",
    "answer0",
)


def read_export(path: Path) -> Iterator[Rating]:
    """Every rating in an assignment that was not rejected."""
    needed = ("WorkerId", "AssignmentStatus", "Answer.taskAnswers", "Input.id_0", "Input.answer_0")
    optional = [f"Input.{name}_{place}" for name in _INPUTS for place in range(PER_PAGE)]
    optional.append("WorkTimeInSeconds")
    for line, cells in read_table(path, {n: (n,) for n in needed}, {n: (n,) for n in optional}):
        origin = f"{path}, line {line}"
        if cells["AssignmentStatus"].strip().lower() == "rejected":
            continue
        answers = parse_json(cells["Answer.taskAnswers"], f"{origin}, Answer.taskAnswers")
        if not (isinstance(answers, list) and len(answers) == 1 and isinstance(answers[0], dict)):
            raise OfaxError(
                f"{origin}: Answer.taskAnswers must be a list of one object. Export it again."
            )
        items = sum(bool(cells.get(f"Input.id_{place}", "").strip()) for place in range(PER_PAGE))
        spent = cells.get("WorkTimeInSeconds", "").strip()
        for place in range(PER_PAGE):
            inputs = {
                n: cells[key].strip() for n in _INPUTS if (key := f"Input.{n}_{place}") in cells
            }
            prefix = f"task{place + 1}_"
            own = {
                key.removeprefix(prefix): v
                for key, v in answers[0].items()
                if key.startswith(prefix)
            }
            if inputs.get("id"):
                rating = _rating(inputs, own, cells["WorkerId"].strip(), origin)
                seconds = int(spent) / items if spent.isdigit() else None
                yield dataclasses.replace(rating, seconds=seconds)


def _rating(inputs: dict[str, str], answers: dict[str, Any], rater: str, origin: str) -> Rating:
    def ticked(name: str, known: Sequence[str] | None = None) -> str | None:
        group = answers.get(name, {})
        chosen = [key for key, on in group.items() if on] if isinstance(group, dict) else [None]
        if len(chosen) > 1 or (
            chosen and (chosen[0] is None or (known and chosen[0] not in known))
        ):
            raise OfaxError(
                f"{origin}: {name} is {group!r:.80}, not one ticked choice. Export it again."
            )
        return chosen[0] if chosen else None

    sides = SIDES[::-1] if inputs.get("first") == SIDES[1] else SIDES  # The paper's never swaps.
    judgements = {
        side: Judgement(
            ticked(f"explanation{place}_explanation_justifies_answer", list(VERDICTS)),
            tuple(
                name for name in SHORTCOMINGS if ticked(f"explanation{place}_shortcomings_{name}")
            ),
        )
        for place, side in enumerate(sides, 1)
    }
    preferences = {"expl_1": sides[0], "expl_2": sides[1], "no_preference": "neither"}
    given = ticked("answer") or ticked("image_statement_relationship")
    return Rating(
        task=inputs.get("task")
        or ("esnlive" if "statement" in inputs else "vcr" if "answer0" in inputs else "vqax"),
        example=from_cell(inputs["id"]),
        rater=rater,
        answered_right=given == inputs.get("answer", ""),
        judgements=judgements,
        preference=preferences.get(ticked("preference", list(preferences)) or ""),
        explanation=html.unescape(inputs.get("output_explanation", "")),
        references=tuple(filter(None, [html.unescape(inputs.get("explanation", ""))])),
    )
