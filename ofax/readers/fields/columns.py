"""Which of a table's columns holds which field."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ofax.common.csv_files import as_written, field_key
from ofax.errors import OfaxError
from ofax.readers.reviewed import REVIEW_OF

SPELLINGS = {
    "image": (
        "image",
        "image path",
        "image file",
        "image name",
        "file",
        "file name",
        "photo",
        "picture",
    ),
    "question": ("question",),
    "context": ("context",),
    "choices": ("choices", "options"),
    "boxes": ("boxes",),
    "answer": ("answer", "answers"),
    "answer_text": (),
    "answer_index": (),
    "explanation": ("explanation", "explanations", "rationale", "rationales", "reason"),
    "evidence": ("evidence",),
    "accepted_explanation": ("accepted explanation",),
    "accepted_evidence": ("accepted evidence",),
    "id": ("id",),
    "split": ("split",),
    "task": ("task",),
    "given_answer": ("given answer",),
    "instruction": ("instruction",),
    "predicted_answer": ("predicted answer",),
    "predicted_explanation": ("predicted explanation",),
    "predicted_choice": ("predicted choice",),
    "predicted_evidence": ("predicted evidence",),
    "confidence": ("confidence",),
}
EARLIER_TURNS = "earlier turns"
SECOND_CHOICES = {
    "image": ("images",),
    "question": ("text",),
    "context": (EARLIER_TURNS,),
    "choices": ("index2ans",),  # MMMU's name.
    "answer_text": ("answer text",),
    "answer_index": ("answer index", "answer idx", "correct choice idx"),
    "predicted_answer": ("prediction",),
}
"""Taken only where a table has none of a field's usual names."""

ANSWERS = ("answer", "answer_text", "answer_index")
QUESTION = ("image", "context", "question", "choices", "boxes")
_REASONS = ("explanation", "evidence", "accepted_explanation", "accepted_evidence")
TO_TRAIN = (*QUESTION, *ANSWERS, *_REASONS, "id", "split", "instruction")
TO_ASK = (*QUESTION, "task", "given_answer", "instruction")
"""The fields that each job has a use for."""
_ASIDES = ("context", "choices", "boxes", "instruction")
_OF_A_REVIEW = ("image", "answer", *_REASONS)
_OF_SEVERAL_COLUMNS = ("choices", "image")
_ONE_CHOICE = re.compile(r"(?:option|choice|op)?([a-z])|(?:option|choice)(\d+)")

Renames = Mapping[str, str | Sequence[str]]
"""The column of a field, or its several columns, where their names do not show that."""


class Remembered(NamedTuple):
    """What --column and --ignore-column said."""

    column: dict[str, list[str]]
    ignore_column: list[str]


class Columns:
    def __init__(self, renames: Renames, fields: Collection[str], ignored: Collection[str]) -> None:
        """Only `fields` must be unambiguous. Any other is read if it can be."""
        self._renames = {
            field: [names] if isinstance(names, str) else list(names)
            for field, names in renames.items()
        }
        self._fields = fields
        self.ignored = {
            _key(name): name for name in ([ignored] if isinstance(ignored, str) else ignored)
        }
        self._seen: set[str] = set()
        self.stated = Remembered(self._renames, list(self.ignored.values()))
        self.remembered = Remembered({}, [])
        """Of the task's first table. It holds for any columns of those names."""
        self.among = functools.cache(self._among)
        self.identify = functools.cache(self._identify)
        for field, names in self._renames.items():
            if field not in SPELLINGS:
                raise OfaxError(
                    f"--column has no field {field!r}. Choose from {', '.join(SPELLINGS)}."
                )
            if len(names) != 1 and not (names and field in _OF_SEVERAL_COLUMNS):
                raise OfaxError(f"The {field} comes from one column. Give --column {field}= once.")
            if both := next(filter(self.is_ignored, names), None):
                raise OfaxError(f"--column and --ignore-column both name {both}. Drop one.")
        if len(set(renames) & set(ANSWERS)) > 1:
            raise OfaxError(f"Give --column only one of {', '.join(ANSWERS)}.")

    def _among(self, names: tuple[Any, ...]) -> "Columns":
        """For a row with these columns. A flag overrules what is remembered of them."""
        self._seen.update(map(_key, names))
        if not any(self.remembered):
            return self
        stated = {_key(name) for own in self._renames.values() for name in own}
        free = set(map(_key, names)) - stated - self.ignored.keys()
        has_answer = not self._renames.keys().isdisjoint(ANSWERS)
        renames = {
            field: own
            for field, own in self.remembered.column.items()
            if set(map(_key, own)) <= free and not (has_answer and field in ANSWERS)
        }
        ignored = [name for name in self.remembered.ignore_column if _key(name) in free]
        if REVIEW_OF in names:  # What it has under a field's own name is that field.
            renames = {f: own for f, own in renames.items() if f in _ASIDES and f not in names}
            ignored = [name for name in ignored if name not in _OF_A_REVIEW]
        return Columns(renames | self._renames, self._fields, [*self.ignored.values(), *ignored])

    def spellings(self, field: str, *, second_choices: bool = True) -> list[str]:
        """A column that --column names serves that field alone."""
        if field in self._renames:
            return self._renames[field]
        if field in ANSWERS and set(self._renames) & set(ANSWERS):
            return []
        taken = {_key(name) for names in self._renames.values() for name in names}
        names = [*SPELLINGS[field], *(SECOND_CHOICES.get(field, ()) if second_choices else ())]
        return [name for name in names if _key(name) not in taken and not self.is_ignored(name)]

    def place_for(self, field: str, found: Mapping[str, list[Any]]) -> Any:
        """The column that has the field, or under which it would be found."""
        if field in found:
            return found[field][0]
        if field in ANSWERS:
            field = next((name for name in ANSWERS if name in self._renames), field)
        return next(iter(self.spellings(field)), None)

    def _matches(self, field: str, names: Sequence[Any], *, second_choices: bool) -> list[Any]:
        keys = map(_key, self.spellings(field, second_choices=second_choices))
        return [name for key in keys for name in names if _key(name) == key]

    def _identify(self, names: tuple[Any, ...]) -> dict[str, list[Any]]:
        """Each field that has any columns, with those in the order of its spellings."""
        found = {field: self._matches(field, names, second_choices=False) for field in SPELLINGS}
        for field in SECOND_CHOICES:
            if not any(found[rival] for rival in (ANSWERS if field in ANSWERS else [field])):
                found[field] = self._matches(field, names, second_choices=True)
        for field in [field for field in ANSWERS if found[field]][1:]:
            found[field] = []  # One gives the answer, and the others are kept as columns.
        return {field: headers for field, headers in found.items() if headers}

    def rivals(self, found: Mapping[str, list[Any]]) -> str | None:
        """A field that several columns could be, if there is one."""
        for field, headers in found.items():
            if field in self._fields and len(headers) > len(self._renames.get(field, [field])):
                return field
        return None

    def is_renamed(self, field: str) -> bool:
        return field in self._renames

    def is_ignored(self, name: Any) -> bool:
        return bool(self.ignored) and _key(name) in self.ignored

    def require_ignored(self) -> None:
        """After a misspelling, the model would see the column that it must not."""
        for key, name in self.ignored.items():
            if key not in self._seen:
                raise OfaxError(f"There is no column {name}. Correct --ignore-column {name}.")

    def require_renamed(self, seen: Collection[Any], origin: str) -> None:
        """`seen` are the names of all the columns that a table had."""
        keys = set(map(_key, seen))
        for field, names in self._renames.items():
            for name in names:
                if _key(name) not in keys:
                    raise OfaxError(
                        f"{origin} has no column {name}. Correct --column {field}={name}."
                    )


def names_a_field(name: str) -> bool:
    spellings = itertools.chain(*SPELLINGS.values(), *SECOND_CHOICES.values())
    return _key(name) in map(_key, spellings)


@functools.lru_cache(64)
def choice_columns(names: tuple[Any, ...]) -> list[Any]:
    """Columns that each hold one choice: A, B, C; option_a, option_b; or choice1, choice2."""
    labelled = {}
    for name in names:
        if match := _ONE_CHOICE.fullmatch(_key(name)):
            labelled[match[1] or int(match[2])] = name
    for labels in ("abcdefghijklmnopqrstuvwxyz", range(26), range(1, 27)):
        run = list(itertools.takewhile(labelled.__contains__, labels))
        if len(run) > 1:
            return [labelled[label] for label in run]
    return []


def _key(name: Any) -> str:
    """A name such as # has no letters, and stands for itself."""
    return field_key(as_written(name)) or as_written(name)
