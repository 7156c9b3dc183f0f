"""The OFA-X authors' TSVs: no header, no quoting, and each row's image inline, in base64.

VQA-X       id, image id, question, scored answers, explanation, (empty), image
the others  id, image id, image, text, explanation, answer
"""

import base64
import binascii
import dataclasses
import re
from collections.abc import Iterator

from ofax.common.console import log
from ofax.common.text import read_lines
from ofax.errors import OfaxError
from ofax.readers import esnlive
from ofax.readers.assets import Assets
from ofax.readers.layouts import SourceFile
from ofax.readers.rows import Dropped, Fields, Row
from ofax.records import Box, Example
from ofax.tasks.vcr import CHOICES, choice_name

SINGLE, UNIFIED = "the OFA-X authors' TSV", "the OFA-X authors' unified TSV"

_COLUMNS = {
    6: ("id", "image_id", "image", "text", "explanation", "answer"),
    7: ("id", "image_id", "text", "answer", "explanation", "unused", "image"),
}
_OBJECT = re.compile(
    r"((?:\bteddy |\bhot )?\w+\d) \( <bin_(\d+)> <bin_(\d+)> <bin_(\d+)> <bin_(\d+)> \)"
)
_CHOICES = re.compile(
    " ".join(
        [r"(.*?)", r"answer0: (.*?)\.", r"answer1: (.*?)\.", r"answer2: (.*?)\.", r"answer3: (.*)"]
    )
)
_QUOTED = re.compile(r'"(?:[^"]++|"")*"')
_BINS = (999.0, 999.0)


def _cells(line: str) -> list[str]:
    """A spreadsheet that saves such a file quotes the cells with quotes in them, or every cell."""
    cells = line.rstrip("\t\n").split("\t")
    return [
        cell[1:-1].replace('""', '"')
        if _QUOTED.fullmatch(cell) and ('""' in cell or line.startswith('"'))
        else cell
        for cell in cells
    ]


def _task_of(line: str) -> str:
    """The files have no column for it."""
    row_id = line[: line.find("\t")]
    return "esnlive" if "#" in row_id else "vcr" if "-" in row_id else "vqax"


def narrow(file: SourceFile, task: str) -> SourceFile | None:
    """Tells a unified TSV from one task's, and gives None for another task's."""
    if file.layout != SINGLE:
        return file
    tasks: set[str] = set()
    for count, (_, line) in enumerate(read_lines(file.path), 1):
        tasks.add(_task_of(line))
        # Files may have been joined end to end, so only the whole of one can rule the task out.
        if len(tasks) > 1 or (count >= 200 and task in tasks):
            break
    if len(tasks) > 1 or "unified" in file.path.name.lower():
        return dataclasses.replace(file, layout=UNIFIED)
    return file if task in tasks else None


def read(task: str, assets: Assets, file: SourceFile) -> Iterator[Row | Dropped]:
    if task == "vqax" and file.split != "train":
        log.warning(
            f"{file.path} keeps one of VQA-X's three references, so scores on it will be lower."
        )
    last_cell = image = None
    for number, line in read_lines(file.path):
        cells = _cells(line)
        origin = f"{file.path}, line {number} (id {cells[0]:.60})"
        if len(cells) not in _COLUMNS:
            raise OfaxError(
                f"{origin}: expected 6 or 7 cells between tabs, and found {len(cells)}. A line "
                "break or a tab in a text does this: replace it with a space."
            )
        if _task_of(line) != task:
            yield Dropped("rows of other tasks")
            continue
        fields = Fields(dict(zip(_COLUMNS[len(cells)], cells, strict=True)), origin)
        if image is None or fields.get("image") != last_cell:
            last_cell, image = fields.get("image"), assets.keep(_image(fields))
        if task == "esnlive":
            yield Row(
                file.split,
                esnlive.example(fields, fields.id("id"), "text", "answer"),
                image,
                origin,
            )
        elif task == "vcr":
            yield Row(file.split, _vcr(fields), image, origin)
        else:
            yield Row(file.split, _vqax(fields), image, origin, one_of_several=True)


def _image(fields: Fields) -> bytes:
    try:
        return base64.b64decode(fields.get("image").strip(), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        fields.refuse("image", "the whole file in base64, without b'...' around it")


def _vqax(fields: Fields) -> Example:
    answers = {}
    for entry in fields.text("answer").split("&&"):
        scored = re.fullmatch(r"(1|1\.0*|0?\.\d+)\|!\+(.*)", entry)
        if not scored:
            fields.refuse("answer", "a score and an answer, like 0.6|!+no")
        answers[scored[2].strip()] = float(scored[1])
    question, explanations = fields.text("text"), (fields.text("explanation"),)
    return Example(
        fields.id("id"),
        "vqax",
        question,
        answers=dict(sorted(answers.items())),
        explanations=explanations,
    )


def _vcr(fields: Fields) -> Example:
    """The text is already rendered. Its boxes are taken out again, on their scale of 999."""
    boxes: dict[str, Box] = {}

    def take_box(match: re.Match[str]) -> str:
        x1, y1, x2, y2 = map(float, match.groups()[1:])
        boxes[match[1]] = (x1, y1, x2, y2)
        return match[1]

    parts = _CHOICES.fullmatch(_OBJECT.sub(take_box, fields.text("text")))
    if not parts:
        fields.refuse("text", "a question, and then answer0: to answer3: with the choices")
    if fields.text("answer") not in map(choice_name, range(CHOICES)):
        fields.refuse("answer", "one of answer0 to answer3")
    explanation = _OBJECT.sub(take_box, fields.text("explanation"))
    return Example(
        id=fields.id("id"),
        task="vcr",
        question=parts[1],
        choices=parts.groups()[1:],
        boxes=boxes,
        canvas=_BINS,
        answers={fields.text("answer"): 1.0},
        explanations=(explanation,),
    )
