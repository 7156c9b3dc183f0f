"""A row means the same through every door, and what one command writes, the next can read."""

import base64
import csv
import dataclasses
import json
from decimal import Decimal

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ofax
from datasets_wds.stream import stream
from ofax.jobs.splits import Selection
from ofax.predict.local import LocalModel
from ofax.request import parse_request
from ofax.tasks import get_task
from tests import helpers
from tests.helpers import SAMPLES, lines

CASES = SAMPLES / "cases"
QUICK = {"precision": "fp32", "max_new_tokens": 12}
few = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(scope="module")
def pictures(scenes):
    return sorted(scenes.glob("vqax/images/*"))


@pytest.fixture
def predict(trained, pictures, tmp_path_factory):
    """Runs `ofax predict --input`, and gives the file that it wrote."""

    def run(table, *more, suffix=".jsonl", model=trained, status=0):
        out = tmp_path_factory.mktemp("predicted") / f"out{suffix}"
        how = ["--model", model, "--precision=fp32", "--max-new-tokens=12", "--input", table]
        images = [] if "--images" in more else ["--images", pictures[0].parent]
        assert helpers.ofax("predict", *how, "--out", out, *images, *more) == status
        return out

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The token ids and the picture of each prompt that reaches a model."""
    seen, in_batches = [], LocalModel.in_batches

    def noting(predictor, work, given, *arguments):
        rows = sorted(predictor.model.processor.encode_all(given))
        seen.extend((row.encoded.source, row.encoded.picture.key) for row in rows)
        return in_batches(predictor, work, given, *arguments)

    monkeypatch.setattr(LocalModel, "in_batches", noting)
    return seen


def save(rows, path):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".xlsx":
        pd.DataFrame(rows).map(lambda cell: str(cell) if isinstance(cell, list) else cell).to_excel(
            path, index=False
        )
    else:
        getattr(pd.DataFrame(rows), f"to_{path.suffix[1:]}")(path, index=False)
    return path


WORDS = st.sampled_from(
    ["red", "Green", "café", "cafe\u0301s", "two words", "it's", "3.5", "-2 °C", 'a "b"']
)
FORMS = {
    "list": list,
    "json": json.dumps,
    "bars": " | ".join,
    "numpy": lambda words: str(pd.Series(words).to_numpy(object)),
}


@few
@given(
    questions=st.lists(
        st.lists(WORDS, min_size=1, max_size=4).map(" ".join), min_size=2, max_size=3
    ),
    choices=st.none() | st.lists(WORDS, min_size=2, max_size=4, unique=True),
    names=st.tuples(
        st.sampled_from(["image", "Photo", "file_name"]),
        st.sampled_from(["question", "text", "Question"]),
        st.sampled_from(["choices", "options"]),
    ),
    form=st.sampled_from(list(FORMS)),
    suffix=st.sampled_from([".csv", ".jsonl", ".parquet", ".xlsx"]),
)
def test_a_row_gives_the_same_prompt_and_answer_through_every_door(
    questions, choices, names, form, suffix, trained, pictures, predict, prompts, tmp_path_factory
):
    folder, model = tmp_path_factory.mktemp("doors"), ofax.load(trained, **QUICK)
    image, question, options = names
    rows = [
        {"id": number, image: pictures[number].name, question: f" {text}? "}
        | ({options: FORMS[form](choices)} if choices else {})
        for number, text in enumerate(questions)
    ]
    table, task, images = save(rows, folder / f"rows{suffix}"), "aokvqa", pictures[0].parent
    ofax.shard(task="mine", source=table, images=images, split="test", out=folder / "shards")
    (stored,) = Selection(folder / "shards").open().values()

    def over_the_wire(row):
        picture = base64.b64encode((images / row[image]).read_bytes()).decode()
        return model.answer(parse_request(json.loads(json.dumps(row | {image: picture})), task))

    doors = {
        "shard": lambda: model.predict([dataclasses.replace(e, task=task) for e in stream(stored)]),
        "ask": lambda: [
            model.ask(images / r[image], r[question], task=task, choices=r.get(options, ()))
            for r in rows
        ],
        "ask_many": lambda: model.ask_many(pd.DataFrame(rows), task=task, images=images),
        "request": lambda: list(map(over_the_wire, rows)),
    }
    prompts.clear()
    expected = (
        [row["predicted_answer"] for row in lines(predict(table, "--task", task))],
        list(prompts),
    )
    for name, door in doors.items():
        prompts.clear()
        assert ([said.answer for said in door()], prompts) == expected, name


@few
@given(
    task=st.sampled_from(["vqax", "esnlive", "vcr", "mine"]),
    suffix=st.sampled_from([".csv", ".jsonl"]),
    with_ids=st.booleans(),
    order=st.randoms(),
)
def test_whatever_predict_writes_score_reads_with_the_accuracy_of_evaluate(
    task, suffix, with_ids, order, trained, shards, predict, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("scored")
    (dataset,) = Selection(shards, "vqax" if task == "mine" else task, "train").open().values()
    rows = []
    for number, example in enumerate(stream(dataset)):
        (folder / example.file).parent.mkdir(exist_ok=True)
        (folder / example.file).write_bytes(example.image)
        gold = max(example.answers, key=example.answers.get)
        cells = {
            "image": example.file,
            "question": example.question,
            "explanation": example.explanations[0],
        }
        cells["answer"] = example.choices[int(gold[-1])] if example.choices else gold
        cells |= (
            {"choices": example.choices, "boxes": json.dumps(example.boxes)}
            if example.choices
            else {}
        )
        rows.append(({"id": example.id if task != "mine" else number} if with_ids else {}) | cells)
    order.shuffle(rows)
    table, data, model = save(rows, folder / f"rows{suffix}"), shards, trained
    if task == "mine":
        data = ofax.shard(task=task, source=table, split="train", out=folder / "shards")
        how = {**helpers.QUICK, "task": task, "max_steps": 1, "lr": 1e-6, "model": trained}
        model = ofax.train(**how, data=data, out=trained.parent / folder.name).model
    where = {"data": data, "task": task, "split": "train", "out": folder / "eval", "metrics": []}
    expected = ofax.evaluate(model=model, **where, **QUICK)["tasks"][task]

    written = predict(table, "--task", task, "--images", folder, suffix=suffix, model=model)

    assert 0 < expected["accuracy"] < 100
    for how in ({"data": data}, {"task": task}, {}):
        (found,) = ofax.score(written, metrics=[], **how)["tasks"].values()
        assert (found["accuracy"], found["rows"]) == (
            pytest.approx(expected["accuracy"]),
            len(rows),
        )


def test_another_systems_csv_is_scored(shards, tmp_path):
    (dataset,) = Selection(shards, "esnlive", "test").open().values()
    gold = {e.id: next(iter(e.answers)) for e in stream(dataset)}
    said = pd.DataFrame({"ID": list(gold), "Answer": "yes", "truth": gold.values()})
    said.to_csv(tmp_path / "a.csv", sep=";", index=False)
    right = 100 * list(gold.values()).count("entailment") / len(gold)
    named = {"answer": "truth", "predicted_answer": "Answer"}

    for how in ({"data": shards}, {"task": "esnlive", "column": named}):
        (found,) = ofax.score(tmp_path / "a.csv", metrics=["bleu1"], protocol="paper", **how)[
            "tasks"
        ].values()
        assert found["accuracy"] == pytest.approx(right) and found["unfiltered"]["bleu1"] is None


def test_rows_of_several_splits_are_told_apart(pictures, tmp_path):
    rows = [{"image": p.name, "question": "What?", "answer": "red"} for p in pictures[:20]]
    data = ofax.shard(task="mine", source=rows, images=pictures[0].parent, out=tmp_path)
    said = [{"image": row["image"], "question": "What?", "predicted_answer": "Red"} for row in rows]

    test = ofax.score(said, data=data, split="test", metrics=[])["tasks"]["mine"]

    assert (test["rows"], test["accuracy"]) == (2, 100)
    with pytest.raises(ofax.OfaxError, match="several splits: 16 of train"):
        ofax.score(said, data=data, metrics=[])


def test_a_typed_vcr_question_is_spaced_as_the_stored_one(trained, shards, prompts):
    (dataset,) = Selection(shards, "vcr", "test").open().values()
    model, stored = ofax.load(trained, **QUICK), dataset[0]
    real = dataclasses.replace(
        stored,
        question="Why isn ' t thing0 , a T - shirt , red ?",
        choices=("No , it ' s blue .", "It is 3 . 5 .", "thing0 ' s wet .", "Red ."),
    )
    typed = (
        "Why isn\u2019t thing0, a T-shirt, red?",
        ["No, it's blue.", "It is 3.5", "thing0's wet.", "Red"],
    )

    model.predict([real])
    said = model.ask(
        stored.image,
        typed[0],
        task="vcr",
        choices=typed[1],
        boxes=stored.boxes,
        answer="no, it's blue",
    )

    assert prompts[0] == prompts[1] and said.choice == "No, it's blue."
    assert get_task("vcr").text(dataclasses.replace(stored, question="A, b?")).startswith("A, b? ")


def test_a_rows_instruction_counts_at_every_door(trained, pictures, predict, prompts, tmp_path):
    model = ofax.load(trained, **QUICK)
    row = {
        "image": str(pictures[0]),
        "question": "What?",
        "instruction": "Be brief.",
        "task": "vqax",
    }

    model.ask(pictures[0], "What?", task="vqax", instruction="Be brief.")
    model.ask_many([row], instruction="Take your time.")
    predict(save([row], tmp_path / "a.csv"))
    model.ask(pictures[0], "What?", task="vqax")

    assert prompts[0] == prompts[1] == prompts[2] != prompts[3]


def test_ask_many_finds_pictures_as_shard_does(trained, pictures, monkeypatch):
    model, row = ofax.load(trained, **QUICK), {"image": pictures[0].name, "question": "What?"}
    monkeypatch.chdir(pictures[0].parents[1])

    assert model.ask_many([row]) == [model.ask(pictures[0], "What?")]
    with pytest.raises(ofax.OfaxError, match=r"row 2: gone\.png is missing"):
        model.ask_many([row, row | {"image": "gone.png"}])


def test_a_request_never_names_a_file(pictures):
    for cell in (
        str(pictures[0]),
        pictures[0].as_uri(),
        {"path": str(pictures[0])},
        [str(pictures[0])],
    ):
        with pytest.raises(ofax.OfaxError, match=r"base64|is not a JPEG"):
            parse_request({"task": "vqax", "text": "What?", "photo": cell})


def test_predict_takes_chats_and_a_task_column_that_means_something_else(predict):
    chats = predict(
        CASES / "predict-chats/test.json", "--task=vqax", "--images", CASES / "predict-chats"
    )
    other = CASES / "predict-task-column"
    (row,) = lines(predict(other / "new.jsonl", "--task=vqax", "--images", other))

    assert row["task"] == "closed choice" and row["predicted_answer"]
    assert lines(chats)[0]["answer text"] == "teal"
    assert ofax.score(chats, metrics=[])["tasks"]["table"]["accuracy"] == 0


def test_predict_keeps_every_cell_as_it_came(pictures, predict, tmp_path):
    header = ["#", "", "image", "question", "note", "note", "%", "cold", "sum"]
    cells = ["1", "x", pictures[0].name, "What?", "first", "second", "25", "-2 °C", "-2+3"]
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([header, cells])
    row = {
        "image": pictures[0].read_bytes(),
        "question": "What?",
        "price": Decimal("1.50"),
        "answer": "red",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")

    with predict(tmp_path / "a.csv", "--task=vqax", suffix=".csv").open() as file:
        written_header, written = (line[: len(header)] for line in csv.reader(file))
    inline = predict(tmp_path / "a.parquet", "--task=vqax")

    assert (written_header, written) == (header, [*cells[:-1], "'-2+3"])
    assert lines(inline)[0]["price"] == "1.50"
    data = ofax.shard(task="mine", source=tmp_path / "a.parquet", out=tmp_path / "shards")
    assert ofax.score(inline, data=data, metrics=[])["tasks"]["mine"]["rows"] == 1


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        ({"given_answer": "very " * 30}, [], "over the limit of 12"),
        (
            {"choices": list("abcdefghijklmnopq")},
            ["--rank-answers", "--rotate-choices"],
            "17 choices",
        ),
    ],
)
def test_a_row_that_cannot_be_answered_is_named_before_any_is(
    pictures, predict, prompts, tmp_path, capsys, cells, flags, message
):
    good = {"image": pictures[0].name, "question": "What?"}

    out = predict(
        save([good, good | cells], tmp_path / "a.jsonl"), "--task=aokvqa", *flags, status=1
    )

    error = capsys.readouterr().err
    assert "a.jsonl, line 2" in error and message in error
    assert not prompts and not list(out.parent.iterdir())


def test_saved_progress_never_lets_predict_replace_a_file(trained, pictures, tmp_path):
    table = save([{"image": str(pictures[0]), "question": "What?"}], tmp_path / "a.csv")
    (tmp_path / "out.csv").write_text("mine")
    (tmp_path / ".out.csv.progress").touch()

    status = helpers.ofax(
        "predict",
        "--model",
        trained,
        "--task=vqax",
        "--input",
        table,
        "--out",
        tmp_path / "out.csv",
    )

    assert (status, (tmp_path / "out.csv").read_text()) == (1, "mine")


def test_a_table_without_ids_is_matched_or_says_which_column_is_missing(pictures, tmp_path):
    rows = [{"image": p.name, "question": "What?", "answer": "red"} for p in pictures[:4]]
    data = ofax.shard(
        task="mine", source=rows, images=pictures[0].parent, out=tmp_path, split="test"
    )
    theirs = [
        row | {"answer": answer} for row, answer in zip(rows, ["red", "a", "b", "c"], strict=True)
    ]

    assert ofax.score(theirs, data=data, metrics=[])["tasks"]["mine"]["accuracy"] == 25
    with pytest.raises(ofax.OfaxError, match="the image is missing"):
        ofax.score([{"Img": "a", "question": "What?", "predicted_answer": "red"}], data=data)
    with pytest.raises(ofax.OfaxError, match="lacks the right answers"):
        ofax.score([{"truth": "a", "explanation": "b", "predicted_answer": "a"}])
