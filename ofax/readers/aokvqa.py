"""A-OKVQA, as multiple choice or with direct answers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from ofax.readers.layouts import SourceFile
from ofax.readers.rows import Dropped, Fields, Row, json_rows
from ofax.records import Example


def _read(
    file: SourceFile, task: str, complete: Callable[[Example, Fields], Example | Dropped]
) -> Iterator[Row | Dropped]:
    for fields in json_rows(file.path):
        if file.split == "test" and fields.get("rationales") is None:
            yield Dropped("test rows, whose answers are not published")
            continue
        asked = Example(
            fields.id("question_id"),
            task,
            fields.text("question"),
            explanations=fields.texts("rationales"),
        )
        example, image = complete(asked, fields), f"{fields.id('image_id'):0>12}.jpg"
        yield (
            example
            if isinstance(example, Dropped)
            else Row(file.split, example, image, fields.origin)
        )


def read_choices(file: SourceFile) -> Iterator[Row | Dropped]:
    def complete(asked: Example, fields: Fields) -> Example:
        choices = fields.texts("choices")
        right = choices[fields.index("correct_choice_idx", len(choices))]
        return dataclasses.replace(asked, choices=choices, answers={right: 1.0})

    return _read(file, "aokvqa", complete)


def read_direct(file: SourceFile) -> Iterator[Row | Dropped]:
    def complete(asked: Example, fields: Fields) -> Example | Dropped:
        if file.split != "train" and fields.get("difficult_direct_answer"):
            return Dropped("difficult rows, which direct-answer accuracy skips")
        votes = dict(Counter(fields.texts("direct_answers")).most_common())
        if not votes:
            fields.refuse("direct_answers", "a list of answers")
        return dataclasses.replace(
            asked, votes=votes, answers={a: min(1.0, n / 3) for a, n in votes.items()}
        )

    return _read(file, "aokvqa-direct", complete)
