"""Hands out the rows to any number of reviewers, and takes their decisions."""

import threading
import time
from collections.abc import Collection
from typing import Any

from ofax.common.images import preview
from ofax.common.web import Refusal
from ofax.errors import OfaxError
from ofax.review.cases import Case, Cases
from ofax.review.corrections import Corrections
from ofax.review.decisions import Decision, cells_of

_HELD_SECONDS = 300
"""For so long, a row that one reviewer has open goes to others only if no other row is left."""

View = dict[str, Any]
"""What the page shows next."""


class Desk:
    """Threads may share it."""

    def __init__(self, cases: Cases, corrections: Corrections) -> None:
        self._cases = cases
        self._corrections = corrections
        self._open: dict[str, tuple[str, float]] = {}
        """By reviewer: the key of their row, and since when they have had it."""
        self._turn = threading.Lock()

    def waiting(self) -> list[str]:
        return [key for key in self._cases if key not in self._corrections]

    def next_for(self, reviewer: str, skipped: Collection[str]) -> View:
        with self._turn:
            now = time.monotonic()
            self._open = {
                other: (key, since)
                for other, (key, since) in self._open.items()
                if other != reviewer and now - since < _HELD_SECONDS
            }
            taken = {key for key, _ in self._open.values()}
            wanted = [key for key in self.waiting() if key not in skipped]
            if not wanted:
                return self._counts()
            key = next((key for key in wanted if key not in taken), wanted[0])
            self._open[reviewer] = key, now
        return self.show(key)

    def show(self, key: str) -> View:
        """A row that cannot be opened can still be skipped."""
        try:
            case = self._case(key)
            pictures = list(map(preview, case.example.pictures))
        except OfaxError as error:
            return {**self._counts(), "key": key, "problem": str(error)}
        with self._turn:
            cells = self._corrections.get(key)
            revision = self._corrections.revision(key)
        example = case.example
        is_blind = case.is_held_out and cells is None
        name = " ".join(filter(None, (example.id, example.file)))
        view = {
            **self._counts(),
            "key": key,
            "revision": revision,
            "name": "" if is_blind else name,  # A folder may be named after the label.
            "pictures": pictures,
            "context": example.context,
            "question": example.question,
            "choices": example.choices,
            "boxes": example.boxes,
            "blind": is_blind,
        }
        if is_blind:
            return view
        decided = Decision.stored_in(cells).model_dump() if cells else None
        return {**view, **_proposals(case), "decided": decided}

    def decide(self, key: str, revision: str, decision: Decision) -> None:
        """It is on disk when this returns. Sending the same again changes nothing."""
        case = self._case(key)
        with self._turn:
            earlier = self._corrections.get(key)
            cells = cells_of(case, decision, earlier)
            if revision != self._corrections.revision(key):
                if earlier and Decision.stored_in(earlier) == Decision.stored_in(cells):
                    return
                raise Refusal(409, "Someone has decided this row meanwhile, in another window.")
            try:
                self._corrections.put(key, case.example, cells)
            except OSError as error:
                message = f"This is not saved: {error.strerror}. Mend that, and send it again."
                raise Refusal(507, message) from None

    def _case(self, key: str) -> Case:
        if key not in self._cases:
            raise Refusal(404, "That row is not in this review. Reload the page.")
        return self._cases[key]()

    def _counts(self) -> View:
        out = self._corrections.path.name
        return {"left": len(self.waiting()), "total": len(self._cases), "out": out}


def _proposals(case: Case) -> View:
    """The model's reply, and the row's own label if it has one."""
    said, example = case.said, case.example
    model = {"answer": said.answer, "reason": said.explanation, "evidence": said.evidence}
    label = {
        "answer": example.best_answer,
        "reason": next(iter(example.explanations), example.model_explanation),
        "evidence": example.model_evidence if example.evidence is None else example.evidence,
    }
    remarks = {"confidence": said.confidence, "unfamiliar": said.unfamiliar, "cut": said.cut}
    return {
        "model": model | remarks | {"guess": case.is_guess},
        "label": label if example.answers else None,
    }
