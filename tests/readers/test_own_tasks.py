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
from ofax.evaluation.predictions import write_predictions
from ofax.evaluation.rows import make_row
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.records import Prediction
from ofax.study.database import Study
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
        ({"answer": " "}, "only a row of the test split"),
        ({"answer": 2}, "its place from 0"),
        ({"question": "a" * 100_001}, "at most 100,000 characters"),
        ({"boxes": {"cat0": [1, 2, 3, 4]}}, "names 'cat0'"),
        ({"boxes": {"dog0": [0.1, 0.2, 0.5, 0.9]}}, "not fractions"),
        ({"answer": "['yes', 'no' 'maybe']"}, "a whole list"),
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

    # 3/4 of 72
    assert sum(row["examples"]["mine"] for row in lines(runs / "a/metrics.jsonl")) == 54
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
    asked = {"choices": ["yes", "no"]}  # Only one of its tasks takes choices.
    assert model.ask(picture, "Is it?", **asked) == model.ask(
        picture, "Is it?", task="mine", **asked
    )
    with pytest.raises(OfaxError, match="This model takes vqax, mine"):
        model.ask(picture, "Is it?", task="mien")


def read(path):
    return list(read_task("mine", [path], Assets([path.parent])))


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["2", "3"]', ["2", "3"]),
        ("['two', \"it's 2\"]", ["two", "it's 2"]),
        ('["YES"]', ["YES"]),
        ("[sic] Cat", ["[sic] Cat"]),
    ],
)
def test_a_cell_may_hold_a_list_as_json_or_pandas_writes_it(tmp_path, cell, answers):
    header = ["image", "question", "answer", "explanation"]
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["[Draft] Export"], header, ["a.jpg", "What?", cell, "it is"]])

    assert list(read(tmp_path / "a.csv")[0].example.answers) == answers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"image,question,answer,reason,\na,?,red, white,flag\nb,?,no,so,",
            "line 2: a cell stands under no header",
        ),
        (b"PK\3\4\xff", "Export its sheet as CSV"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)

    with pytest.raises(OfaxError, match=message):
        read(tmp_path / "a.csv")


def test_splits_in_folders_whose_ids_start_again_are_never_confused(rows, tmp_path, capsys):
    source, data = tmp_path / "folders", tmp_path / "data"
    for place, split in enumerate(("train", "val", "test")):
        (source / split).mkdir(parents=True)
        table = ["id,file_name,question,answer,explanation"]
        for number in range(3):
            picture = tmp_path / "source" / rows[2 * (3 * place + number)]["image"]
            shutil.copy(picture, source / split / f"{number}.jpg")
            table.append(
                f"{number},{number}.jpg,{split}?,yes,{'it' if split == 'val' else 'he'} is"
            )
        (source / split / "metadata.csv").write_text("\n".join(table))
    shard_task("mine", source, data)
    val = stream(open_data(settings(data, None, task="mine")).held_out("val")["mine"])
    said = Prediction("", "yes", "so it is", "")
    write_predictions(tmp_path / "predictions.jsonl", [make_row(e, said) for e in val])
    (tmp_path / "bare.jsonl").write_text('{"id": 0, "answer": "yes", "explanation": "it is"}')

    assert ofax("study", "build", tmp_path, "--data", data, "--out", tmp_path / "study") == 0
    assert {item.question for item in Study(tmp_path / "study").items.values()} == {"val?"}
    capsys.readouterr()
    bias = ("audit", "bias", "--data", data, "--predictions", tmp_path)
    assert ofax(*bias, "--json") == 0
    found = json.loads(capsys.readouterr().out)["tasks"]["mine"]
    assert (found["rows"], found["gender"]["references"]) == (3, 0)
    assert ofax(*bias, "--write-ids", tmp_path / "ids.csv") == 1
    assert ofax("score", tmp_path / "bare.jsonl", "--data", data) == 1
    assert "fits several rows of the data" in capsys.readouterr().err
