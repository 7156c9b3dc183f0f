"""e-SNLI-VE: e-ViL's CSV and JSON, and NLX-GPT's version."""

from collections.abc import Iterator

from ofax.common.csv_files import read_table
from ofax.readers.layouts import SourceFile
from ofax.readers.rows import Fields, Row, json_rows, keyed_rows
from ofax.records import Example
from ofax.tasks.esnlive import LABELS

_COLUMNS = ("pairID", "Flickr30kID", "hypothesis", "gold_label", "explanation")


def example(fields: Fields, example_id: str, hypothesis: str, label: str) -> Example:
    """`hypothesis` and `label` are the fields' names. An id's last letter looks like the label,
    but often disagrees with it.
    """
    if fields.text(label).lower() not in LABELS.values():
        fields.refuse(label, "entailment, neutral or contradiction")
    if not fields.texts("explanation") or not all(fields.texts("explanation")):
        fields.refuse("explanation", "a text that is not empty")
    return Example(
        id=example_id,
        task="esnlive",
        question=fields.text(hypothesis),
        answers={fields.text(label).lower(): 1.0},
        explanations=fields.texts("explanation"),
    )


def read_csv(file: SourceFile) -> Iterator[Row]:
    for line, cells in read_table(file.path, {name: (name,) for name in _COLUMNS}):
        fields = Fields(cells, f"{file.path}, line {line}")
        found = example(fields, fields.id("pairID"), "hypothesis", "gold_label")
        yield Row(file.split, found, fields.text("Flickr30kID"), fields.origin)


def read_json(file: SourceFile) -> Iterator[Row]:
    for fields in json_rows(file.path):
        found = example(fields, fields.id("question_id"), "sent", "label")
        yield Row(file.split, found, found.id.partition("#")[0], fields.origin)


def read_nlxgpt(file: SourceFile) -> Iterator[Row]:
    for key, fields in keyed_rows(file.path):
        found = example(fields, key, "hypothesis", "answers")
        yield Row(file.split, found, fields.text("image_name"), fields.origin, id_within_split=True)
