"""One row's cells to an example."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping

from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.readers.own.answers import AnswerReader
from ofax.readers.own.columns import Named
from ofax.readers.own.lists import several
from ofax.readers.rows import Fields
from ofax.records import Box, Example, checked_box
from ofax.tasks.own import visible


def boxes_of(fields: Fields, text: str) -> dict[str, Box]:
    value = fields.get("boxes") or {}
    if isinstance(value, str):
        value = parse_json(value, f"{fields.origin}, boxes") if value.strip() else {}
    if not isinstance(value, Mapping):
        fields.refuse("boxes", 'named boxes in pixels, like {"dog0": [10, 20, 110, 220]}')
    try:  # Parquet gives every row every name, with None where it has no such box.
        return {
            name: checked_box(name, box, text)
            for name, box in sorted(value.items())
            if box is not None
        }
    except OfaxError as error:
        raise OfaxError(f"{fields.origin}: {error}") from None


def make_example(task: str, fields: Named, image: str, read_answers: AnswerReader) -> Example:
    question, choices = fields.text("question"), several(fields, "choices", "|")
    if len(set(map(visible, choices))) < len(set(choices)):
        fields.refuse("choices", "texts that differ in more than their spacing")
    answers, explanations = read_answers(fields, choices), several(fields, "explanation")
    example = Example(
        id="",
        task=task,
        question=question,
        choices=choices,
        boxes=boxes_of(fields, " ".join([question, *choices, *explanations])),
        answers=dict.fromkeys(answers, 1.0),
        explanations=tuple(re.sub(r"(?i)^because\s+", "", text) for text in explanations),
    )
    if "id" in fields.values:
        return dataclasses.replace(example, id=fields.id("id"))
    content = repr((image, question, choices, answers, example.explanations, example.boxes))
    return dataclasses.replace(example, id=hashlib.sha256(content.encode()).hexdigest()[:12])
