"""A table of the user's own becomes a task, with no code."""

import csv
import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

import ofax as library
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from sharding.writer import shard_task
from tests.helpers import flags, lines, ofax, settings
from trainer.data import open_data


@pytest.fixture
def rows(scenes, tmp_path):
    shutil.copytree(scenes / "vqax/images", tmp_path / "source/photos")
    names = sorted(path.name for path in (tmp_path / "source/photos").iterdir())[:20]
    asked = (
        {"question": "How many, caf\u00e9?", "answer": 2},
        {"question": "Is dog0 here?", "answer": "Yes"},
    )
    extras = (
        {"choices": None, "boxes": None},
        {"choices": ["yes", "no"], "boxes": {"dog0": [1, 2, 30, 40]}},
    )
    return [
        {"image": f"photos/{name}", **question, "explanation": "Because it shows.", **extra}
        for name in names
        for question, extra in zip(asked, extras, strict=True)
    ]


def as_csv(rows, separator=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(["Photo", "Question ", "ANSWER", "Reason", "Options", "Boxes", "Notes"])
    for row in rows:
        *cells, choices, boxes = row.values()
        writer.writerow(
            [*cells, " | ".join(choices or []), json.dumps(boxes) if boxes else "", "x"]
        )
    return text.getvalue()


def test_every_format_gives_the_same_task_split_by_image(rows, tmp_path):
    source = tmp_path / "source"
    (source / "a.csv").write_text(as_csv(rows))
    (source / "b.csv").write_bytes(("Export\r\n\r\n" + as_csv(rows[::-1], ";")).encode("cp1252"))
    (source / "c.tsv").write_bytes(as_csv(rows, "\t").encode("utf-16"))
    (source / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = pyarrow.Table.from_pylist([{**row, "answer": str(row["answer"])} for row in rows])
    pyarrow.parquet.write_table(table, source / "e.parquet")

    manifests = [shard_task("mine", path, tmp_path / "out").manifest for path in source.glob("?.*")]

    assert len(manifests) == 5 and len({manifest.fingerprint for manifest in manifests}) == 1
    sizes = {name: (split.images, split.examples) for name, split in manifests[0].splits.items()}
    assert sizes == {"train": (16, 32), "val": (2, 4), "test": (2, 4)}
    examples = list(stream(open_data(settings(tmp_path / "out", None, task="mine")).train["mine"]))
    assert {(*e.answers, e.choices, tuple(e.boxes), e.explanations) for e in examples} == {
        ("2", (), (), ("it shows.",)),
        ("yes", ("yes", "no"), ("dog0",), ("it shows.",)),
    }


def test_parquet_may_hold_the_images_and_a_column_the_splits(rows, tmp_path):
    table = [
        {
            **row,
            "answer": "no",
            "split": "Validation" if index < 2 else "train",
            "image": {"bytes": (tmp_path / "source" / row["image"]).read_bytes()},
        }
        for index, row in enumerate(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "all.parquet")

    splits = shard_task("mine", tmp_path / "all.parquet", tmp_path / "out").manifest.splits

    assert {name: split.examples for name, split in splits.items()} == {"train": 38, "val": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "maybe"}, "one of the row's choices"),
        ({"answer": "no because"}, "without the word"),
        ({"explanation": " "}, "explanation is"),
        ({"question": "a" * 100_001}, "at most 100,000 characters"),
        ({"boxes": {"cat0": [1, 2, 3, 4]}}, "names 'cat0'"),
        ({"split": "holdout"}, "train, val or test"),
        ({"Photo": "b.jpg"}, "both image and Photo"),
    ],
)
def test_a_bad_row_is_named(rows, tmp_path, change, message):
    rows[1].update(change)
    (tmp_path / "source/a.jsonl").write_text("\n".join(map(json.dumps, rows)))

    with pytest.raises(OfaxError, match=f"a.jsonl, line 2: .*{message}"):
        shard_task("mine", tmp_path / "source", tmp_path / "out")


def test_it_mixes_by_weight_and_is_evaluated_and_answered(rows, shards, tmp_path, runs, capsys):
    (tmp_path / "source/a.csv").write_text(as_csv(rows))
    data = shutil.copytree(shards, tmp_path / "data")
    assert ofax("shard", "--task", "mine", "--source", tmp_path / "source", "--out", data) == 0
    mix = {
        "task": "vqax,mine",
        "weights": "mine=3,vqax=1",
        "max_steps": 9,
        "eval_every": 9,
        "explanations": False,
    }

    assert ofax("train", *flags(data, runs / "a", **mix)) == 0

    assert (
        sum(row["examples"]["mine"] for row in lines(runs / "a/metrics.jsonl")) == 54
    )  # 3/4 of 72
    where = ("--data", data, "--task", "mine", "--split", "test", "--out", runs / "e")
    assert (
        ofax("evaluate", "--model", runs / "a", *where, "--protocol", "paper", "--metrics", "bleu1")
        == 0
    )
    assert len(lines(runs / "e/predictions.jsonl")) == 4
    capsys.readouterr()
    assert (
        ofax("inspect", data, "--json") == 0
        and "mine" in json.loads(capsys.readouterr().out)["tasks"]
    )
    model, picture = library.load(runs / "a"), tmp_path / "source" / rows[0]["image"]
    assert model.ask(picture, "Is it?", task="mine", choices=["yes", "no"]).text is not None
    with pytest.raises(OfaxError, match="This model takes vqax, mine"):
        model.ask(picture, "Is it?", task="mien")
