"""What a person decided about a row, as the cells that `shard` reads.

A reason or a box that is the model's goes in a column of its own. It is then taught, and is never
a reference in a score.
"""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Annotated, Any

from pydantic import Field

from ofax.common.config import Config
from ofax.common.images import upright_size
from ofax.common.text import plain
from ofax.errors import OfaxError
from ofax.readers.fields.answers import choice_meant
from ofax.readers.fields.cells import looks_like_list
from ofax.readers.fields.columns import names_a_field
from ofax.readers.fields.evidence import fits, has_area, read_evidence
from ofax.readers.reviewed import BLIND, HOW_ANSWERED, IN_SIGHT, REMOVED, REVISED
from ofax.records import Evidence, Example, boxes_in, lacking_phrases
from ofax.review.cases import Case, as_lists
from ofax.tasks.sameness import same_answer
from ofax.tasks.spelling import visible

Cells = dict[str, Any]
_MOSTLY_THE_SAME = 0.6
_Text = Annotated[str, Field(max_length=10_000)]


class Decision(Config):
    answer: _Text
    reason: _Text = ""
    evidence: dict[str, list[list[float]]] | None = None

    @classmethod
    def stored_in(cls, cells: Mapping[str, Any]) -> "Decision":
        reason = cells.get("explanation") or cells.get("accepted_explanation") or ""
        evidence = cells.get("evidence", cells.get("accepted_evidence"))
        return cls(answer=_first(cells["answer"]), reason=_first(reason), evidence=evidence)


def _first(cell: str | Sequence[str]) -> str:
    return cell if isinstance(cell, str) else cell[0]


def _cell(texts: Sequence[str]) -> str | list[str]:
    return texts[0] if len(texts) == 1 and not looks_like_list(texts[0]) else list(texts)


def cells_of(case: Case, decision: Decision, earlier: Cells | None) -> Cells:
    """All of its row, but for the pictures. `earlier` is the row that it had so far."""
    example = case.example
    answer = _checked_answer(example, decision.answer)
    is_label = answer in example.answers
    reason = re.sub(r"(?i)^because\b\s*", "", " ".join(plain(decision.reason).split()))
    asked = {
        "id": example.id,
        "split": case.split,
        "context": example.context,
        "question": example.question,
        "choices": list(example.choices),
        "boxes": {name: list(box) for name, box in example.boxes.items()},
        "instruction": example.instruction,
    }
    reasons = _reason_cells(case, reason, is_label=is_label)
    boxes = _box_cells(case, decision.evidence, reason, is_label=is_label)
    was_shown = is_label and not (case.is_held_out and earlier is None)
    emptied = {
        "explanation": (example.explanations or example.model_explanation) and not reasons,
        "evidence": (example.evidence or example.model_evidence) and not boxes,
    }
    return {
        **{f"kept_{n}" if names_a_field(n) else n: cell for n, cell in example.columns.items()},
        **{name: cell for name, cell in asked.items() if cell},
        "answer": _cell(list(dict.fromkeys([answer, *(example.answers if is_label else ())]))),
        **reasons,
        **boxes,
        REMOVED: [field for field, is_gone in emptied.items() if was_shown and is_gone],
        HOW_ANSWERED: _how_answered(case, answer, earlier),
    }


def _checked_answer(example: Example, typed: str) -> str:
    typed = " ".join(plain(typed).split())
    if not visible(typed):
        raise OfaxError("Give an answer, or skip this row.")
    if not example.choices:
        return next((label for label in example.answers if same_answer(typed, label)), typed)
    if choice := choice_meant(typed, example.choices):
        return choice
    raise OfaxError("That answer is none of the choices. Pick one, or skip this row.")


def _how_answered(case: Case, answer: str, earlier: Cells | None) -> str:
    if earlier is None:
        return BLIND if case.is_held_out else IN_SIGHT
    if earlier[HOW_ANSWERED] == BLIND and answer != _first(earlier["answer"]):
        return REVISED
    return str(earlier[HOW_ANSWERED])


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _reason_cells(case: Case, reason: str, *, is_label: bool) -> Cells:
    """A change of letter case or punctuation does not make a reason the person's own. Where it
    would be scored against, nor does a change of a few words.
    """
    example = case.example
    if not _words(reason):
        return {}
    if is_label and reason in example.explanations:
        return {"explanation": _cell(example.explanations)}
    models = (case.said.explanation, example.model_explanation)
    likeness = max(SequenceMatcher(None, _words(reason), _words(text)).ratio() for text in models)
    if likeness >= (_MOSTLY_THE_SAME if case.is_held_out else 1):
        return {"accepted_explanation": _cell([reason])}
    unseen = example.explanations[1:] if is_label else ()
    return {"explanation": _cell([reason, *unseen])}


def _box_cells(case: Case, drawn: Evidence | None, reason: str, *, is_label: bool) -> Cells:
    """If even one box is the model's, they all count as accepted."""
    example = case.example
    if not all(len(box) == 4 and has_area(box) for box in boxes_in(drawn)):
        raise OfaxError("A box needs its left before its right, and its top before its bottom.")
    stated = read_evidence(drawn, "corners")
    if stated is None or not example.image or not (reason or drawn):
        return {}
    width, height = upright_size(example.image)
    if not all(fits(box, (width, height)) for box in boxes_in(drawn)):
        raise OfaxError(f"A box goes outside its picture, which is {width} x {height}.")
    evidence = as_lists(stated.in_pixels((width, height)))
    if lacking := lacking_phrases(evidence, reason):
        raise OfaxError(
            f'A box is for "{lacking[0]}", and the reason does not have those words. Change the '
            "box's words, or delete it."
        )
    if is_label and example.evidence is not None and evidence == as_lists(example.evidence):
        return {"evidence": evidence}
    proposed = [own for own in (case.said.evidence, example.model_evidence) if own is not None]
    models = [_rounded(box) for own in proposed for box in boxes_in(own)]
    is_accepted = evidence in proposed or any(_rounded(b) in models for b in boxes_in(evidence))
    return {"accepted_evidence" if is_accepted else "evidence": evidence}


def _rounded(box: Sequence[float]) -> list[float]:
    return [round(edge, 2) for edge in box]
