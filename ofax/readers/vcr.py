"""Official VCR, divided by e-ViL's or NLX-GPT's lists where they are present."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ofax.common.console import log
from ofax.common.text import parse_json, plain
from ofax.errors import OfaxError, abridge
from ofax.readers.assets import Assets
from ofax.readers.layouts import SourceFile, preferred
from ofax.readers.rows import (
    Dropped,
    Fields,
    Row,
    at_least_one,
    is_number,
    is_text,
    json_line_rows,
    json_rows,
    keyed_rows,
)
from ofax.records import Box, Example
from ofax.tasks.vcr import CHOICES, choice_name

_OFFICIAL = "official VCR"
_LISTS = ("e-ViL's VCR split list", "NLX-GPT's VCR")
"""These serve for membership alone: the one has no boxes, and the other no wrong choices."""
LAYOUTS = (_OFFICIAL, *_LISTS)


def read(files: Sequence[SourceFile], assets: Assets) -> Iterator[Row | Dropped]:
    lists = preferred(files, _LISTS)
    official = [file for file in files if file.layout == _OFFICIAL] or _beside_the_images(assets)
    for file in (*lists, *official):
        log.info(f"{file.path}: {file.layout}")
    listed = _listed_splits(lists)
    unseen = set(listed)

    @functools.lru_cache(maxsize=16)  # An image's rows follow one another.
    def metadata(name: str) -> Fields:
        return Fields(parse_json(assets.read(name).decode("utf-8-sig", "replace"), name), name)

    for file in official:
        if (
            file.named_split == "test"
            and "answer_label" not in next(json_line_rows(file.path)).values
        ):
            log.info(f"{file.path} is not used: the official test split has no answers.")
            continue
        for fields in at_least_one(json_line_rows(file.path), file.path):
            example_id = fields.id("annot_id")
            unseen.discard(example_id)
            if split := listed.get(example_id) if listed else file.split:
                yield Row(split, _example(fields, metadata), fields.text("img_fn"), fields.origin)
            else:
                yield Dropped("rows in none of the split lists")
    if unseen:
        raise OfaxError(
            f"{lists[0].path} and its like name rows that are in neither train.jsonl nor "
            "val.jsonl, which hold the choices and boxes. Add the folder of those official files "
            f"with another --source.{abridge(sorted(unseen))}"
        )


def _beside_the_images(assets: Assets) -> list[SourceFile]:
    folders = {folder for root in assets.roots for folder in (root, root.parent)}
    paths = sorted(folder / f"{split}.jsonl" for folder in folders for split in ("train", "val"))
    return [SourceFile(path, _OFFICIAL, path.stem) for path in paths if path.is_file()]


def _listed_splits(lists: Sequence[SourceFile]) -> dict[str, str]:
    listed: dict[str, str] = {}
    for file in lists:
        by_evil = file.layout == _LISTS[0]
        name = "question_id" if by_evil else "annot_id"
        for fields in json_rows(file.path) if by_evil else (f for _, f in keyed_rows(file.path)):
            earlier = listed.setdefault(fields.id(name), file.split)
            if earlier != file.split:
                fields.refuse(name, f"in one split only, and {earlier} has it too")
    return listed


def _object_names(classes: tuple[str, ...]) -> list[str]:
    """person, dog, person become person0, dog0, person1."""
    seen: Counter[str] = Counter()
    names = []
    for name in map(str.lower, classes):
        names.append(f"{name}{seen[name]}")
        seen[name] += 1
    return names


def _example(fields: Fields, metadata: Callable[[str], Fields]) -> Example:
    names = _object_names(fields.texts("objects"))
    mentioned: set[int] = set()

    def sentence(field: str, tokens: Any) -> str:
        expected = f"made of words and of lists of object numbers below {len(names)}"
        if not isinstance(tokens, list) or not tokens:
            fields.refuse(field, expected)
        words = []
        for token in tokens:
            if is_text(token):
                words.append(plain(token))
            elif isinstance(token, list) and all(
                type(index) is int and 0 <= index < len(names) for index in token
            ):
                mentioned.update(token)
                words.append(" and ".join(names[index] for index in token))
            else:
                fields.refuse(field, expected)
        return " ".join(words)

    def options(field: str) -> list[Any]:
        value = fields.get(field)
        if not isinstance(value, list) or len(value) != CHOICES:
            fields.refuse(field, f"a list of {CHOICES} choices")
        return value

    question = sentence("question", fields.get("question"))
    choices = tuple(sentence("answer_choices", tokens) for tokens in options("answer_choices"))
    rationale = options("rationale_choices")[fields.index("rationale_label", CHOICES)]
    explanation = sentence("rationale_choices", rationale)
    metadata_name = fields.text("metadata_fn")
    try:
        canvas, boxes = _boxes(metadata(metadata_name), len(names))
    except OfaxError as error:
        raise OfaxError(
            f"{fields.origin}: {error} That file holds the row's boxes, and comes with "
            "vcr1images: give --images that folder or zip."
        ) from None
    return Example(
        id=fields.id("annot_id"),
        task="vcr",
        question=question,
        choices=choices,
        boxes={names[index]: boxes[index] for index in sorted(mentioned)},
        other_boxes={names[at]: box for at, box in enumerate(boxes) if at not in mentioned},
        canvas=canvas,
        answers={choice_name(fields.index("answer_label", CHOICES)): 1.0},
        explanations=(explanation,),
    )


def _boxes(metadata: Fields, count: int) -> tuple[tuple[float, float], list[Box]]:
    for side in ("width", "height"):
        if not is_number(metadata.get(side)) or metadata.get(side) <= 0:
            metadata.refuse(side, "a number of pixels")
    width, height = float(metadata.get("width")), float(metadata.get("height"))
    boxes = metadata.get("boxes")
    if not (
        isinstance(boxes, list)
        and len(boxes) == count
        and all(
            isinstance(box, list) and len(box) >= 4 and all(map(is_number, box)) for box in boxes
        )
    ):
        metadata.refuse("boxes", f"one [x1, y1, x2, y2] for each of the {count} objects")

    def clamp(value: float, side: float) -> float:
        return float(min(max(value, 0), side))

    return (width, height), [
        (clamp(x1, width), clamp(y1, height), clamp(x2, width), clamp(y2, height))
        for x1, y1, x2, y2, *_confidence in boxes
    ]
