"""ACT-X, which has no questions: the original release, and NLX-GPT's version."""

from collections.abc import Iterator

from ofax.readers.layouts import SourceFile
from ofax.readers.rows import Row, keyed_rows
from ofax.records import Example

QUESTION = "What activity is this?"


def read_original(file: SourceFile) -> Iterator[Row]:
    for key, fields in keyed_rows(file.path):
        example = Example(
            key,
            "actx",
            QUESTION,
            answers={fields.text("ans"): 1.0},
            explanations=fields.texts("exp"),
        )
        yield Row(file.split, example, f"{fields.text('iid')}.jpg", fields.origin)


def read_nlxgpt(file: SourceFile) -> Iterator[Row]:
    for key, fields in keyed_rows(file.path):
        said = {fields.text("answers"): 1.0}
        example = Example(
            key, "actx", QUESTION, answers=said, explanations=fields.texts("explanation")
        )
        yield Row(file.split, example, fields.text("image_name"), fields.origin)
