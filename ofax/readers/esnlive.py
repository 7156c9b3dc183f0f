"""e-SNLI-VE as the e-ViL benchmark ships it: a CSV per split."""

from collections.abc import Iterator
from pathlib import Path

from ofax.readers.assets import Assets
from ofax.readers.rows import Fields, Row, at_least_one, split_files
from ofax.records import Example
from ofax.tasks.esnlive import LABELS
from ofax.text import read_table

FILES = {"esnlive_train.csv": "train", "esnlive_dev.csv": "val", "esnlive_test.csv": "test"}
COLUMNS = ("pairID", "Flickr30kID", "hypothesis", "gold_label", "explanation")


def read(source: Path, assets: Assets) -> Iterator[Row]:
    for split, path in split_files(source, FILES):
        for line, cells in at_least_one(read_table(path, COLUMNS), path):
            fields = Fields(cells, f"{path}, line {line}")
            # The last letter of pairID looks like the label, but often disagrees with it.
            label = fields.text("gold_label").lower()
            if label not in LABELS.values():
                fields.refuse("gold_label", "entailment, neutral or contradiction")
            example = Example(
                id=fields.id("pairID"),
                task="esnlive",
                question=fields.text("hypothesis"),
                answers={label: 1.0},
                explanations=(fields.text("explanation"),),
            )
            yield Row(split, example, fields.text("Flickr30kID"), fields.origin)
