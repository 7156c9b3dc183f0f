"""Every cell, row, sheet and file is used as it looks, or is kept and named, or stops the job."""

import json
import logging
import shutil

import openpyxl
import pandas as pd
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

import ofax
from datasets_wds.stream import stream
from ofax.common.console import log
from ofax.jobs.splits import Selection
from tests import helpers

CASES = helpers.SAMPLES / "cases"
IMAGES = CASES / "trainset-names/images"
BALL = {"image": "0.png", "question": "Which?", "answer": "teal"}


def sharded(source, out, images=IMAGES, **options):
    shutil.rmtree(out, ignore_errors=True)
    result = ofax.shard(task="mine", source=source, images=images, out=out, **options)
    examples = [e for split in Selection(out).open().values() for e in stream(split)]
    return result.readings["mine"], sorted(examples, key=lambda e: (e.file, e.question))


@pytest.fixture
def shard(tmp_path):
    return lambda source, **options: sharded(source, tmp_path / "out", **options)[1]


def case(shard, file):
    return shard(CASES / file, images=(CASES / file).parent)


def to_xls(frame, path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet1")
    for row, cells in enumerate([list(frame.columns), *frame.astype(object).to_numpy().tolist()]):
        for column, cell in enumerate(cells):
            if not pd.isna(cell):
                sheet.write(row, column, cell)
    book.save(path)


WAYS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig"),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.ods": lambda frame, path: frame.to_excel(path, index=False, engine="odf"),
    "t.xls": to_xls,
}
ANSWERS = [
    {"5 MW": "5 MW", "5 mW": "5 mW", "CO": "CO", "Co": "Co", "Paris": "Paris", "n/a": "n/a"},
    {True: "true", False: "false"},
    {2.0: "2", 2.5: "2.5", -4.0: "-4", 0.125: "0.125"},
    {7: "7", 0: "0"},
]
"""A column's cells, and how each looks."""
TEXT = st.text("abZ5é猫 ,;\"'", min_size=1, max_size=8).map(lambda text: f"x{text}y")
FIELDS = {"context": "context", "instruction": "instruction", "reason": "explanations"}
OTHERS = ("hint", "site", "text")


@st.composite
def tables(draw):
    looks = draw(st.sampled_from(ANSWERS))
    names = draw(st.sets(st.sampled_from([*FIELDS, *OTHERS])))
    rows = [
        {"image": f"{n}.png", "question": draw(TEXT), "answer": draw(st.sampled_from(list(looks)))}
        | {name: draw(TEXT | st.none()) for name in sorted(names)}
        for n in range(draw(st.integers(1, 6)))
    ]
    return rows, looks


class Warnings(logging.Handler):
    def emit(self, record):
        assert record.levelno < logging.WARNING, record.getMessage()


@settings(max_examples=12)
@given(tables())
def test_every_cell_is_used_or_named_however_the_table_is_saved(tmp_path_factory, table):
    rows, looks = table
    folder = tmp_path_factory.mktemp("ways")
    for name, save in WAYS.items():
        save(pd.DataFrame(rows), folder / name)
    fingerprints = set()
    log.addHandler(handler := Warnings())
    try:
        for source in (rows, pd.DataFrame(rows), *(folder / name for name in WAYS)):
            reading, examples = sharded(source, folder / "out")

            for row, example in zip(rows, examples, strict=True):
                assert example.image == (IMAGES / row["image"]).read_bytes()
                assert (example.question, *example.answers) == (
                    row["question"],
                    looks[row["answer"]],
                )
                for name in filter(row.get, FIELDS):
                    assert getattr(example, FIELDS[name]) in (row[name], (row[name],))
                for name in filter(row.get, OTHERS):
                    assert example.columns[name] == row[name] and name in reading.unseen
            fingerprints.add(
                json.loads((folder / "out/mine/manifest.json").read_text())["fingerprint"]
            )
    finally:
        log.removeHandler(handler)
    assert len(fingerprints) == 1


MISHAPS = {
    "row 2.*after": lambda rows: rows[1].update(after="9.png"),
    "row 2.*blank": lambda rows: rows[1].update(image=[None, "9.png"]),
    "row 1.*row 3": lambda rows: rows.append(rows[0] | {"answer": "another"}),
    "row 2.*choices": lambda rows: (
        rows[1].update(A="red", B="blue") or rows[0].update(A="red", B="teal")
    ),
    "row 2.*nest": lambda rows: rows[1].update(note=json.loads("[" * 500 + "]" * 500)),
    "row 2.*'BAD'": lambda rows: rows[1].update(choices="w | x | y | z", answer="BAD"),
    "row 2.*#N/A": lambda rows: rows[1].update(context="#N/A"),
    "row 2.*answer": lambda rows: rows[1].update(answer={"choices": ["teal"]}),
}


@pytest.mark.parametrize("told", MISHAPS)
def test_what_can_be_neither_used_nor_kept_stops_the_job(shard, tmp_path, told):
    rows = [dict(BALL), BALL | {"image": "1.png"}]
    MISHAPS[told](rows)
    (tmp_path / "t.json").write_text(json.dumps(rows))

    with pytest.raises(ofax.OfaxError, match=told):
        shard(tmp_path / "t.json")


def test_a_stray_quote_swallows_no_rows(shard, tmp_path):
    lines = ["image,question,answer", '0.png,Long?,"6 inch', "1.png,Long?,7", '2.png,Long?,8"']
    (tmp_path / "t.csv").write_text("\n".join(lines))

    with pytest.raises(ofax.OfaxError, match="line 2: a cell opens with a quote"):
        shard(tmp_path / "t.csv")


def test_a_unit_s_case_counts_in_a_score():
    said = {"5 MW": "5 mW", "6 MW": "6 MW", "7 cm": "7 CM", "Yes": "true"}
    rows = [BALL | {"answer": gold, "predicted_answer": answer} for gold, answer in said.items()]

    assert ofax.score(rows, metrics=[])["tasks"]["table"]["accuracy"] == 75


def test_only_variants_of_a_word_are_made_one(shard):
    typed = ["Yes", "yes", "YES", "yes", "No", "NO", "No", "5 MW", "5 mW", "5 Mb", "5 MB", "A", "a"]
    rows = [BALL | {"question": f"{n:02}?", "answer": answer} for n, answer in enumerate(typed)]

    assert [e.best_answer for e in shard(rows)] == ["yes"] * 4 + ["No"] * 3 + typed[7:]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1251", "Есть ли трещина?"),
        ("cp1250", "Czy widać pęknięcie złącza?"),
        ("gbk", "焊缝上有裂缝吗"),
    ],
)
def test_a_code_page_is_decoded_and_a_row_shows_how(tmp_path, encoding, question):
    lines = [f"{n}.png,{question if n > 5 else 'Which?'},a" for n in range(12)]
    (tmp_path / "t.csv").write_bytes("\n".join(["image,question,answer", *lines]).encode(encoding))

    reading, examples = sharded(tmp_path / "t.csv", tmp_path / "out")

    assert {example.question for example in examples} == {"Which?", question}
    assert [row.prompt for row in reading.rows] == ["Which?", question]


def test_every_sheet_and_file_is_read_or_named_or_stops_the_job(shard, tmp_path, capsys):
    (source := tmp_path / "source").mkdir()
    pd.DataFrame([BALL]).to_csv(source / "a.csv")
    (source / "more.txt").write_text("image\tquestion\tanswer")
    (source / "march").mkdir()
    (source / "march/week2.csv").touch()
    book = openpyxl.Workbook()
    sheets = {"Rows": [list(BALL), ["1.png", "Which?", "pink"]], "Notes": [["Read me"]]}
    sheets |= {"Old": [["a"]], "Empty": [], "June": [["Foto", "Frage"], ["2.png", "Welche?"]]}
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in ("Old", "Empty") else "visible"
        for cells in rows:
            sheet.append(cells)
    book.save(source / "b.xlsx")

    with pytest.raises(ofax.OfaxError, match=r"sheet June lacks the columns.*Foto, Frage"):
        shard(source)
    book["June"].sheet_state = "hidden"
    book.save(source / "b.xlsx")
    capsys.readouterr()

    assert [example.best_answer for example in shard(source)] == ["teal", "pink"]
    told = capsys.readouterr().err
    assert all(name in told for name in ("more.txt", "week2.csv", "Notes", "Old", "June"))
    assert "Empty" not in told and "warning" not in told


def test_an_old_workbook_is_read_as_it_looks(shard, tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Rows")
    for column, name in enumerate(BALL):
        sheet.write(0, column, name)
    sheet.write_merge(1, 2, 1, 1, "How much?")
    for row, (value, number_format) in enumerate([(10 / 3, "0.00"), (0.25, "0%")], 1):
        sheet.write(row, 0, f"{row}.png")
        sheet.write(row, 2, value, xlwt.easyxf(num_format_str=number_format))
    book.save(tmp_path / "t.xls")

    found = [(e.question, e.best_answer) for e in shard(tmp_path / "t.xls")]

    assert found == [("How much?", "3.33"), ("How much?", "25%")]


def test_a_split_under_a_json_key_is_never_passed_over(shard, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"train": [BALL], "testset": [{"q": "Which?"}]}))

    with pytest.raises(ofax.OfaxError, match="testset, row 1: the question is missing"):
        shard(tmp_path / "t.json")


def test_each_question_of_a_chat_has_its_own_turns_picture(shard):
    found = case(shard, "picture-per-turn/train.json")

    assert [(e.file, len(e.pictures), e.best_answer) for e in found] == [
        (f"{n}.png", 1, colour) for n, colour in enumerate(["teal", "pink", "navy", "gold"])
    ]
    assert found[1].context.endswith("Assistant: teal because it is teal all over")


def test_a_question_without_a_picture_is_about_the_latest_one(shard):
    def turn(text):
        return [{"from": "human", "value": text}, {"from": "gpt", "value": "a"}]

    chat = [*turn("<image>1?"), *turn("2?"), *turn("<image><image>3?"), *turn("4?")]
    row = {"images": ["0.png", "1.png", "2.png"], "conversations": chat, "answer": "b"}

    assert [(e.file, e.best_answer) for e in shard([row])] == [
        ("0.png", "a"),
        ("0.png", "a"),
        ("1.png | 2.png", "a"),
        ("1.png | 2.png", "b"),
    ]
    with pytest.raises(ofax.OfaxError, match="has 2 pictures, and marks 3 places"):
        shard([row | {"images": ["0.png", "1.png"]}])


@pytest.mark.parametrize("name", ["explanation", "Reason", "why"])
def test_an_explanation_beside_a_chat_is_kept(shard, name):
    rows = helpers.lines(CASES / "chat-explanation-column/test.jsonl")
    rows = [{name: row.pop("explanation"), **row} for row in rows]

    found = shard(rows, column={"explanation": "why"} if name == "why" else None)

    assert [e.explanations for e in found] == [(f"it is {e.best_answer} all over",) for e in found]


def test_a_chat_is_the_same_in_a_data_frames_arrays(shard, tmp_path):
    rows = json.loads((CASES / "picture-per-turn/train.json").read_text())
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")

    assert shard(pd.read_parquet(tmp_path / "t.parquet")) == shard(rows)


def test_two_messages_of_the_user_are_one_question(shard):
    found = case(shard, "two-user-turns/train.jsonl")

    assert {(e.question, e.context, len(e.pictures)) for e in found} == {
        ("What colour is the ball?", "", 1)
    }
    assert {e.best_answer for e in found} == {"teal", "pink", "navy"}


def test_a_chat_without_a_reply_is_answered(tmp_path):
    source = CASES / "unanswered-chat/new.jsonl"
    how = ("--model=nano", "--task=mine", "--max-new-tokens=2", "--out", tmp_path / "said.jsonl")

    assert helpers.ofax("predict", "--input", source, *how) == 0

    (row,) = helpers.lines(tmp_path / "said.jsonl")
    assert row["question"] == "Is the ball round?" and "predicted_answer" in row


@pytest.mark.parametrize(
    ("file", "answers"),
    [
        ("multi-select/train.csv", ["round", "round, shiny", "round, striped"]),
        ("multi-select/train-swapped.csv", ["round, shiny", "round", "round, striped"]),
        ("leading-blank-choice/rows.csv", ["teal"]),
        ("label-studio-paths/train.json", ["teal", "pink"]),
    ],
)
def test_a_case_gives_its_answers(shard, file, answers):
    found = case(shard, file)

    assert [answer for example in found for answer in example.answers] == answers
    assert all(len(example.choices) == 3 for example in found if "csv" in file)


@pytest.mark.parametrize(
    ("choices", "answer", "meant"),
    [
        ("red | red, ripe | big", "C and A", "red, big"),
        ("red | red, ripe | big", "Big; red, ripe", "red, ripe, big"),
        ("red | ripe | big", "(b)", "ripe"),
        ("red | ripe | big", "2.0", "big"),
        ("| red | ripe |", 1, "ripe"),
        ("| | red | ripe", "C", "red"),
        ({"B": "red", "C": "ripe"}, "B", "red"),
        ('{"1": "red", "2": "ripe"}', 1, "red"),
        ("yes | no", "FALSE", "no"),
        ("red | ripe | big", "a,c", "red, big"),
        ("red | ripe | big", "B) ripe", "ripe"),
    ],
)
def test_an_answer_finds_its_choices(shard, choices, answer, meant):
    assert shard([BALL | {"choices": choices, "answer": answer}])[0].answers == {meant: 1}


@pytest.mark.parametrize(
    "path",
    [
        "http://localhost:8080/data/local-files/?d=lab/day%20one/ball%200.png",
        "/data/local-files/?d=ball%200.png",
        "day%20one/ball%200.png",
    ],
)
def test_a_path_is_found_however_a_labelling_tool_spells_it(shard, path):
    images = CASES / "label-studio-paths/images"

    (example,) = shard([BALL | {"image": path}], images=images)

    assert example.image == (images / "day one/ball 0.png").read_bytes()
