"""Inputs that were once misread or refused, and others of their kinds."""

import base64
import datetime
import json
import shutil
import tracemalloc
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ofax
from datasets_wds.stream import stream
from ofax.common.images import encode_image
from ofax.jobs.splits import Selection
from ofax.readers.fields.cells import parse_written
from tests import helpers

CASES = helpers.SAMPLES / "cases"
IMAGES = CASES / "empty-choice/images"
BALL = {"image": "0.png", "question": "What colour is the ball?", "explanation": "it is"}


@pytest.fixture
def shard(tmp_path):
    """Gives a source's examples, in the order of their pictures' names and their questions."""

    def examples(source, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        options = {"images": IMAGES, **options}
        examples.result = ofax.shard(task="mine", source=source, out=tmp_path / "out", **options)
        found = [e for split in Selection(tmp_path / "out").open().values() for e in stream(split)]
        return sorted(found, key=lambda e: (e.file, e.question, *e.answers))

    return examples


def answers(examples):
    return [answer for example in examples for answer in example.answers]


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        ("empty-choice/rows.jsonl", {}, ["teal", "pink"]),
        ("option-columns/train.tsv", {}, ["teal", "pink"]),
        ("reasoning-chats/train.json", {}, ["teal", "pink"]),
        ("merged-cells/sheet.xlsx", {}, ["teal", "pink", "navy"]),
        ("cell-formats/sheet.xlsx", {}, ["25%", "00042"]),
        ("keyed-json/problems.json", {"column": {"explanation": "solution"}}, ["teal", "pink"]),
        ("text-only-rows/rows.jsonl", {"skip_bad": True}, ["teal", "pink"]),
        ("chat-repeated-ids/train.json", {}, ["one", "teal"]),
        ("picture-in-message/train.jsonl", {}, ["teal", "pink"]),
        ("lists-without-commas/train.csv", {}, ["teal", "pink"]),
        ("inline-pictures/train.tsv", {}, ["pink", "teal"]),
    ],
)
def test_a_case_gives_its_answers(shard, file, options, expected):
    assert answers(shard(CASES / file, **options)) == expected


def test_the_cases_give_their_other_fields(shard):
    assert shard(CASES / "option-columns/train.tsv")[0].choices == ("pink", "teal", "navy")
    assert shard(CASES / "scored-explanation/train.json")[0].explanations == (
        "A teal ball on white paper.",
    )
    thought = shard(CASES / "reasoning-chats/train.json")[0].explanations
    assert thought == ("I look at the middle because the rim is in shadow.",)
    assert [e.id for e in shard(CASES / "keyed-json/problems.json")] == ["1", "2"]
    assert len({e.id for e in shard(CASES / "chat-repeated-ids/train.json")}) == 2


def test_a_row_without_a_picture_is_named_or_counted(shard):
    with pytest.raises(ofax.OfaxError, match=r"(?s)line 2: The row has no picture.*`skip_bad`"):
        shard(CASES / "text-only-rows/rows.jsonl")

    shard([{"question": "Why?", "answer": "so"}, BALL | {"answer": "a"}], skip_bad=True)

    assert sum(shard.result.dropped["mine"].values()) == 1


@pytest.mark.parametrize(
    ("reply", "answer", "explanation"),
    [
        ("Navy. This is because it is dark.", "Navy", "it is dark."),
        ("Navy, and that's because it is dark", "Navy", "it is dark"),
        ("Navy.\nBecause it is dark", "Navy", "it is dark"),
        ("Navy - because it is dark", "Navy", "it is dark"),
        ("Navy (because it is dark).", "Navy", "it is dark"),
        (
            "Navy. It looks black because of the shade.",
            "Navy",
            "It looks black because of the shade.",
        ),
        ("Green. It looks like grass.", "Green", "It looks like grass."),
        ("St. Louis because of the arch", "St. Louis", "of the arch"),
        ("3.5 because it says so", "3.5", "it says so"),
        (
            "<SUMMARY>Look.</SUMMARY><REASONING>It is\ndark.</REASONING>"
            "<CONCLUSION>Navy</CONCLUSION>",
            "Navy",
            "It is dark.",
        ),
        ("<think>It is dark.</think>\n\nNavy", "Navy", "It is dark."),
    ],
)
def test_a_reply_is_divided_where_a_person_would(shard, reply, answer, explanation):
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": reply}]

    (example,) = shard([{"image": "0.png", "conversations": turns}])

    assert (*example.answers, *example.explanations) == (answer, explanation)


@pytest.mark.parametrize(
    ("cells", "choices"),
    [
        ({"option_a": "teal", "option_b": "pink", "answer": "B"}, ("teal", "pink")),
        ({"choice1": "teal", "choice2": "pink", "answer": 2}, ("teal", "pink")),
        ({"choices": {"B": "pink", "A": "teal"}, "answer": "B"}, ("teal", "pink")),
        ({"choices": "teal | | pink", "answer": "C"}, ("teal", "pink")),
        ({"choices": np.array(["teal", "pink"]), "answer": np.int64(1)}, ("teal", "pink")),
        ({"A": 0.3, "B": 0.9, "answer": "pink"}, ()),  # Measurements.
    ],
)
def test_choices_come_in_many_forms(shard, cells, choices):
    (example,) = shard([BALL | cells])

    assert (example.choices, *example.answers) == (choices, "pink")


def test_several_columns_can_be_named_as_the_choices(shard):
    row = BALL | {"left": "teal", "right": "pink", "answer": 1}

    assert answers(shard([row], column={"choices": ["left", "right"]})) == ["pink"]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=30),
        min_size=1,
        max_size=12,
    )
)
def test_a_list_is_read_back_however_it_was_written(items):
    for text in (json.dumps(items), repr(items), str(np.array(items, dtype=object))):
        assert parse_written(text) == items


ROWS = [BALL | {"answer": "teal"}, BALL | {"image": "1.png", "answer": "pink"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"info": {"year": 2022}, "licenses": [{"name": "x"}], "questions": ROWS}),
        json.dumps({"train": ROWS[:1], "test": ROWS[1:]}, indent=1),
        json.dumps({"version": 1, "data": {"a": ROWS[0], "b": ROWS[1]}}),
        json.dumps(pd.DataFrame(ROWS).to_dict("list")),
        *(
            pd.DataFrame(ROWS).to_json(orient=each)
            for each in ("columns", "index", "split", "table")
        ),
    ],
)
def test_json_comes_in_many_shapes(shard, tmp_path, text):
    (tmp_path / "rows.json").write_text(text)

    assert answers(shard(tmp_path / "rows.json")) == ["teal", "pink"]


@pytest.mark.parametrize("opening", ["```json", "# exported on Monday", "// rows"])
def test_a_line_before_json_rows_is_named_and_not_taken_for_a_csv_header(shard, tmp_path, opening):
    row = json.dumps({"image": "a.png", "question": "Which?", "answer": "x", "explanation": "so"})
    (tmp_path / "t.jsonl").write_text(f"{opening}\n{row}\n")

    with pytest.raises(ofax.OfaxError, match=r"t\.jsonl.*line 1\b.*JSON"):
        shard(tmp_path / "t.jsonl")


def test_an_unknown_form_points_to_the_way_that_always_works(shard, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"old": ROWS, "new": ROWS}))

    with pytest.raises(ofax.OfaxError, match=r"keys old, new.*DataFrame"):
        shard(tmp_path / "rows.json")


def test_a_picture_may_be_anywhere_or_inline(shard, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    data = encode_image(Image.fromarray(noise))  # More than the csv module allows a cell at first.
    (tmp_path / "far").mkdir()
    (tmp_path / "far/a.png").write_bytes(data)
    (tmp_path / "tables").mkdir()
    encoded = base64.b64encode(data).decode()
    cells = [str(tmp_path / "far/a.png"), "../far/a.png", (tmp_path / "far/a.png").as_uri()]
    cells += [encoded, f"data:image/png;base64,{encoded}", repr({"bytes": data, "path": None})]
    rows = [
        BALL | {"image": cell, "question": f"{number}?", "answer": "a"}
        for number, cell in enumerate(cells)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "tables/rows.csv", index=False)

    assert [e.image for e in shard(tmp_path / "tables/rows.csv", images=None)] == [data] * len(
        cells
    )


def test_short_floats_and_decimals_keep_their_digits(shard, tmp_path):
    frame = pd.DataFrame([BALL]).assign(answer=np.float32(0.1))
    frame.to_parquet(tmp_path / "float.parquet")
    table = pyarrow.Table.from_pylist([BALL | {"answer": Decimal("1.50")}])
    pyarrow.parquet.write_table(table, tmp_path / "decimal.parquet")
    sources = [frame, tmp_path / "float.parquet", tmp_path / "decimal.parquet"]

    assert [answers(shard(source)) for source in sources] == [["0.1"], ["0.1"], ["1.50"]]


def workbook(path, answers, **cells):
    book = openpyxl.Workbook()
    book.active.append([*BALL, "answer", "note"])
    for number, (answer, number_format) in enumerate(answers):
        book.active.append(["0.png", f"Question {number}?", "it is", answer, "#N/A"])
        book.active.cell(number + 2, 4).number_format = number_format
    for address, value in cells.items():
        book.active[address] = value
    book.save(path)
    return path


def test_a_cell_that_holds_no_value_is_named(shard, tmp_path):
    formula = workbook(tmp_path / "a.xlsx", [("=1+1", "General")])
    pd.DataFrame([BALL | {"answer": "#DIV/0!"}]).to_csv(tmp_path / "a.csv")

    with pytest.raises(ofax.OfaxError, match="row 3: C3 holds the error #N/A"):
        shard(CASES / "error-cells/sheet.xlsx", split="test")
    with pytest.raises(ofax.OfaxError, match="D2 holds a formula that was never calculated"):
        shard(formula, split="test")
    with pytest.raises(ofax.OfaxError, match="line 2: the answer is the error #DIV/0!"):
        shard(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.125, "0.0%", "12.5%"),
        (10 / 3, "0.00", "3.33"),
        (2.675, "0.00", "2.68"),
        (3.7, "0", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (1.5, "0.0#", "1.5"),
        (1200.5, '"$"#,##0.00', "$1,200.50"),
        (-1200.5, "#,##0.00_);[Red](#,##0.00)", "(1,200.50)"),
        (-4, "0.00;[Red]0.00", "-4.00"),
        (9.5, "0.00\\ [$\u20ac-407]", "9.50 \u20ac"),
        (12, '0" mm"', "12 mm"),
        (12345, "0.00E+00", "1.23E+04"),
        (9.999, "0.00E+00", "1.00E+01"),
        (-0.001, "0.00", "0.00"),
        (0, '_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_)', "0"),
        (2.5, 'General" mm"', "2.5 mm"),
        (datetime.time(9, 5), 'h"h"mm', "9h05"),
        (datetime.date(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
        (datetime.date(2024, 3, 1), "mmmm yyyy", "March 2024"),
        (datetime.date(2024, 3, 4), "m/d", "3/4"),
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
    ],
)
def test_a_number_reads_as_it_is_shown(shard, tmp_path, value, number_format, shown):
    assert answers(shard(workbook(tmp_path / "a.xlsx", [(value, number_format)]))) == [shown]


def test_a_format_that_cannot_be_applied_is_named(shard, tmp_path):
    with pytest.raises(ofax.OfaxError, match=r"D2 has the format # \?/\?, .*Store it as text"):
        shard(workbook(tmp_path / "a.xlsx", [(0.75, "# ?/?")]))


def test_a_stray_cell_far_away_costs_no_memory(shard, tmp_path):
    path = workbook(tmp_path / "a.xlsx", [("teal", "General")] * 12, Z1048576=" ")
    shard(CASES / "merged-cells/sheet.xlsx")  # Imports what is needed.
    tracemalloc.start()
    try:
        assert len(shard(path)) == 12
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_sharding_shows_how_it_read_the_rows(tmp_path, capsys):
    common = {
        "query": "Is it sound?",
        "hint": "Line 4",
        "image_before": "2.png",
        "split": "test",
    }
    rows = [
        {"photo": "0.png", "answer": "Yes", "reason": "It is whole.", **common},
        {"photo": "1.png", "answer": "", **common},
        {"photo": "0.png", "answer": "No", "reason": "It has a crack.", **common},
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    where = {"source": tmp_path / "rows.csv", "images": IMAGES, "out": tmp_path / "out"}
    where |= {"conflicts": "both", "ignore_column": "image_before"}

    assert (
        helpers.ofax(
            "shard",
            "--task=mine",
            "--column=question=query",
            *(f"--{k.replace('_', '-')}={v}" for k, v in where.items()),
        )
        == 0
    )
    reading = ofax.shard(task="mine", column={"question": "query"}, **where).readings["mine"]

    shown = capsys.readouterr().out
    assert (
        str(reading) in shown
        and "image=photo, question=query, answer=answer, explanation=reason" in shown
    )
    assert "never shown to the model: hint, image_before" in shown
    assert reading.rows == [
        ("0.png", "Is it sound?", "Yes because It is whole"),
        ("1.png", "Is it sound?", None),
    ]
    assert (reading.without_answer, reading.conflicts) == (1, 2)
    assert [origin[-6:] for origin in reading.first_conflict] == ["line 2", "line 4"]


def test_more_rows_move_no_picture_between_splits(tmp_path):
    pictures = [encode_image(Image.new("RGB", (4, 4), (number, 0, 0))) for number in range(110)]

    def sharded(count):
        rows = [BALL | {"image": picture, "answer": "red"} for picture in pictures[:count]]
        result = ofax.shard(task="mine", source=rows, out=tmp_path)
        splits = Selection(tmp_path).open().items()
        return result, {e.image: split for (_, split), rows in splits for e in stream(rows)}

    _, before = sharded(100)
    result, after = sharded(110)

    assert before.items() <= after.items()
    assert result.examples["mine"] == {"train": 88, "val": 11, "test": 11}
    assert "100 pictures kept the splits" in result.describe()
