"""With default settings, a score is true or the command stops."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ofax
from ofax.evaluation.reporting.scores import render_scores
from ofax.evaluation.row_scores import ROW_SCORES, RowScores
from ofax.evaluation.statistics.threshold import find_threshold
from tests import helpers
from tests.chat_server import chat_server, completion, question_in, refusal
from tests.helpers import SAMPLES, lines, score, scored_row
from tests.sharding.conftest import drawn_photo

CASES = SAMPLES / "cases"


def figures(predictions, **more):
    (found,) = ofax.score(predictions, **{"metrics": [], **more})["tasks"].values()
    return found


def table(count, **columns):
    """Rows about pictures of their own, all answered rightly unless `columns` say otherwise."""
    base = {"image": lambda n: f"{n}.png", "question": lambda n: f"What is {n}?"}
    base |= {"answer": lambda _: "red", "predicted_answer": lambda _: "red"}
    return [{name: cell(n) for name, cell in (base | columns).items()} for n in range(count)]


def sharded(folder, rows, **more):
    drawn = [row | {"image": drawn_photo(n)} for n, row in enumerate(rows)]
    return ofax.shard(task="mine", source=drawn, out=folder, split="test", **more)


def labelled(count, **columns):
    rows = table(count, id=lambda n: f"q{n}", **columns)
    return [{k: v for k, v in row.items() if k != "predicted_answer"} for row in rows]


@pytest.mark.parametrize(
    ("case", "protocol", "accuracy"),
    [
        ("predicted-letters", None, 75),
        ("lenient-numbers", "lenient", 20),
        ("lenient-numbers", None, 20),
        ("lenient-letter-a", "lenient", 100),
    ],
)
def test_a_right_answer_is_right_and_a_wrong_one_wrong(case, protocol, accuracy):
    found = figures(CASES / case / "answers.csv", protocol=protocol)

    assert found["accuracy"] == found["accuracies"]["lenient"] == accuracy
    assert all(label["recall"] for label in found.get("labels", {}).values())


@pytest.mark.parametrize("kind", ["xlsx", "parquet"])
@pytest.mark.parametrize("cells", [[True, False], [2.0, 3.5]])
def test_a_perfect_model_scores_100_whatever_program_saved_its_table(
    tmp_path, monkeypatch, kind, cells
):
    for n in range(2):
        (tmp_path / f"{n}.png").write_bytes(drawn_photo(n))
    frame = pd.DataFrame(labelled(2, answer=cells.__getitem__))
    source = tmp_path / f"rows.{kind}"
    (frame.to_excel if kind == "xlsx" else frame.to_parquet)(source, index=False)
    taught = ["true", "false"] if cells[0] is True else ["2", "3.5"]

    def reply(request):
        return completion(taught["What is 1" in question_in(request)])

    with chat_server(reply, monkeypatch):
        command = ("predict", "--model", "openai:m", "--task", "mine", "--input", source)
        assert helpers.ofax(*command, "--out", tmp_path / "said.csv") == 0

    assert figures(tmp_path / "said.csv", protocol="ofax")["accuracy"] == 100


def test_whole_replies_are_read_as_mmmu_saves_them(tmp_path):
    options = {"A": "Rome", "B": "Paris", "C": "Lima", "D": "Oslo"}
    replies = ["B", "(B) Paris", "B. Paris", "The answer is (B).", "Paris", "(A) Rome", "No idea"]
    rows = [
        {"id": f"val_{n}", "answer": "B", "index2ans": options, "response": reply}
        for n, reply in enumerate(replies)
    ]
    (path := tmp_path / "output.json").write_text(json.dumps(rows))

    assert figures(path)["accuracy"] == pytest.approx(100 * 5 / 7)


@pytest.mark.parametrize("written", ["0,{}5", "{}5%", "0.{}5"])
def test_a_confidence_is_read_as_a_spreadsheet_saves_it(written):
    rows = table(4, confidence=lambda n: written.format(n + 5))

    assert figures(rows)["calibration"]["ece"] == pytest.approx(100 - 70)


def test_an_untuned_model_is_scored_leniently_and_so_is_its_rival(
    trained, shards, tmp_path, monkeypatch
):
    asked = {"data": shards, "task": "vqax", "split": "test", "metrics": []}
    tuned = ofax.evaluate(model=trained, out=tmp_path / "tuned", **asked)
    rows = lines(tmp_path / "tuned/predictions.jsonl")
    answer = next(iter(rows[0]["gold_answers"]))
    with chat_server(lambda _: completion(f"The {answer.title()}."), monkeypatch):
        hosted = ofax.evaluate(model="openai:m", out=tmp_path / "hosted", **asked)

    credit = 100 * np.mean([row["gold_answers"].get(answer, 0) for row in rows])
    assert (tuned["protocol"], hosted["protocol"]) == ("ofax", "lenient")
    assert hosted["tasks"]["vqax"]["accuracy"] == pytest.approx(credit)
    assert "not tuned" in render_scores(hosted)
    compared = ofax.compare(tmp_path / "tuned", tmp_path / "hosted", metrics=[])
    assert compared["protocol"] == "lenient"
    assert figures(tmp_path / "hosted", protocol="paper")["accuracy"] == 0


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_training_rows_never_pass_for_a_test(column):
    rows = table(
        10,
        predicted_answer=lambda n: "red" if n < 8 else "blue",
        **{column: lambda n: "train" if n < 8 else "test"},
    )

    assert figures(rows, split="test")["accuracy"] == 0
    with pytest.raises(ofax.OfaxError, match="8 of train, 2 of test"):
        figures(rows)
    with pytest.raises(ofax.OfaxError, match="no rows of val"):
        figures(rows, split="val")
    with pytest.raises(ofax.OfaxError, match="does not say which"):
        figures(table(10), split="test")


@pytest.mark.parametrize("cell", ["test.", "", "extra"])
@pytest.mark.parametrize("column", ["split", "subset"])
def test_a_row_of_no_known_split_is_neither_dropped_nor_scored(column, cell):
    with pytest.raises(ofax.OfaxError, match="row 3: the split is none"):
        figures(table(3, **{column: ["train", "test", cell].__getitem__}), split="test")


@pytest.mark.parametrize(
    ("task", "choices", "gold", "said"),
    [
        ("mine", (), "B", "(B) pink"),
        ("mine", ("teal", "pink"), "pink", "B. pink"),
        ("vcr", ("Up.", "Down.", "In.", "Out."), "answer1", "Answer1: Down."),
    ],
)
def test_an_untuned_model_may_name_a_choice_by_its_label(task, choices, gold, said):
    answers = (said, said.replace("B", "A").replace("1", "0"))
    rows = [
        scored_row(str(n), task, answer, "", {gold: 1}, (), choices=choices, untuned=True)
        for n, answer in enumerate(answers)
    ]

    assert score(rows, metrics=[])["tasks"][task]["accuracy"] == 50


@pytest.mark.parametrize(
    ("choices", "gold", "right", "wrong"),
    [
        ("red | blue", "blue", ["b) blue", "B.blue", "[B]", "B. Option A is wrong"], ["Not (B)"]),
        (
            "red | blue | tan",
            "red",
            ["A."],
            ["A. red, B. blue", "(A) or (B)", "A. blue", "A) red B) blue", "(A) is wrong"],
        ),
        ("red | blue | tan", "AC", ["AC", "A, C.", "tan, red"], ["A", "red, blue"]),
        ("C. difficile | S. aureus | E. coli", "E. coli", ["C", "(C)"], ["C. diff"]),
    ],
)
def test_a_letter_counts_only_where_it_names_the_choice(choices, gold, right, wrong):
    def accuracy(said):
        cells = {"choices": choices, "answer": gold, "predicted_answer": said}
        return figures([table(1)[0] | cells])["accuracy"]

    assert [accuracy(said) for said in right + wrong] == [100] * len(right) + [0] * len(wrong)


def test_another_programs_untuned_answers_are_noticed():
    said = ["Answer1.", "answer1", "answer1", "answer1"]
    rows = [
        scored_row(str(n), "vcr", answer, "", {"answer1": 1}, (), choices=tuple("abcd"))
        for n, answer in enumerate(said)
    ]

    assert score(rows, metrics=[])["tasks"]["vcr"]["accuracy"] == 100
    assert score(rows[1:], metrics=[])["protocol"] == "ofax"


def test_a_file_that_answers_only_some_rows_stops_the_command(tmp_path):
    data = sharded(tmp_path, labelled(20))
    said = [{"id": f"q{n}", "answer": "red" if n < 2 else ""} for n in range(20)]

    assert figures(said, data=data)["accuracy"] == 10
    with pytest.raises(ofax.OfaxError, match=r"answers 2 rows .* lacks 18"):
        figures(said[:2], data=data)


def test_only_a_limited_evaluation_may_lack_rows(tmp_path, monkeypatch):
    data = sharded(tmp_path / "shards", labelled(6))
    with chat_server(lambda _: completion("red"), monkeypatch):
        asked = {"data": data, "task": "mine", "split": "test", "metrics": []}
        ofax.evaluate(model="openai:m", out=tmp_path / "few", limit=2, **asked)
        ofax.evaluate(model="openai:m", out=tmp_path / "all", **asked)

    assert figures(tmp_path / "few", data=data)["rows"] == 2
    saved = tmp_path / "all/predictions.jsonl"
    saved.write_text(saved.read_text().splitlines(keepends=True)[0])
    with pytest.raises(ofax.OfaxError, match="lacks 5"):
        figures(tmp_path / "all")


def test_a_system_never_leads_a_part_of_itself(tmp_path):
    whole = pd.DataFrame(table(24, predicted_answer=lambda n: "blue" if n < 12 else "red"))
    whole.to_csv(first := tmp_path / "whole.csv", index=False)
    whole[:11:-1].to_csv(second := tmp_path / "part.csv", index=False)

    compared = ofax.compare(first, second, metrics=[])["tasks"]["table"]
    assert (compared["rows"], compared["accuracy"]["difference"]) == (12, 0)
    listed = ofax.table({"whole": first, "part": second}, metrics=[])
    assert [s["table"]["accuracy"]["mean"] for s in listed.values()] == [100, 100]


def test_rows_pair_by_what_they_ask():
    def common(first, second):
        return ofax.compare(first, second, metrics=[])["tasks"]["table"]["rows"]

    north, south = (table(4, image=f"{line}/{{}}.png".format) for line in ("north", "south"))
    moved = table(4, image="/data/north/{}.png".format, answer=lambda _: "Red.")
    assert common(north, moved) == 4
    with pytest.raises(ofax.OfaxError, match="no row in common"):
        common(north, south)

    cases = table(4, image="case{}/scan.png".format, question=lambda _: "Sound?")
    assert common(cases[:2], cases) == common(cases, cases[:2]) == 2

    one = {"image": lambda _: "0.png", "question": lambda _: "Sound?", "id": str}
    hints = table(4, context="hint {}".format, **one)
    later = table(2, context=lambda n: f"hint {n + 2}", **one)
    hints[0]["predicted_answer"] = "blue"
    lead = ofax.compare(hints, later, metrics=[])["tasks"]["table"]["accuracy"]["difference"]
    assert (common(hints, later), lead) == (2, 0)

    ordered, turned = (table(4, choices=lambda _, c=c: c) for c in ("red | tan", "tan | red"))
    assert common(ordered, turned) == 4


def test_pictures_that_differ_only_in_a_higher_folder_stay_apart():
    scans = table(
        20,
        image="case{}/img/scan.png".format,
        question=lambda _: "Sound?",
        predicted_answer=lambda n: "red" if n < 12 else "blue",
    )
    moved = [row | {"image": f"/data/{row['image']}"} for row in reversed(scans)]

    whole, part = (ofax.compare(scans, rows, metrics=[]) for rows in (moved, moved[:5]))

    assert whole["tasks"]["table"]["accuracy"]["interval"] is None  # No row differs.
    assert whole["tasks"]["table"]["accuracy"]["difference"] == 0
    assert (part["tasks"]["table"]["rows"], part["tasks"]["table"]["accuracy"]["first"]) == (5, 0)


def test_both_factors_of_a_scaled_score_come_from_the_same_rows():
    rows = [scored_row(str(n), "mine", "a", "it is", {"a": 1}, ()) for n in range(9)]
    rows.append(scored_row("9", "mine", "b", "it is", {"a": 1}, ("it is",)))

    found = score(rows, metrics=["bertscore"])["tasks"]["mine"]

    assert found["accuracy"] == 90
    assert (found["unfiltered"]["bertscore"], found["scaled"]["bertscore"]) == pytest.approx(
        (100, 0), abs=1e-3
    )


def test_a_good_model_keeps_all_rows_though_some_of_its_surest_are_wrong():
    right = np.ones(300)
    right[[2, 9, 15, 22]] = 0
    right[100::10] = 0

    found = find_threshold(np.linspace(1, 0.5, 300), right, list(map(str, range(300))), 80)

    assert (found["confidence"], found["coverage"], found["accuracy"]) == (0, 100, 92)


def test_a_model_just_under_the_target_seldom_gets_a_threshold():
    rng, groups = np.random.default_rng(0), list(map(str, range(300)))

    found = [
        find_threshold(rng.random(300), 1.0 * (rng.random(300) < 0.799), groups, 80)["coverage"]
        for _ in range(400)
    ]

    assert 0 < np.mean(np.array(found) > 0) <= 0.1


@pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed")
@pytest.mark.parametrize(
    ("reference", "has_meteor"),
    [("das ist ein Talent von dem Mann", False), ("that is a talent of the man", True)],
)
def test_meteor_scores_only_english(reference, has_meteor):
    said = re.sub("(?i)talent", "Gift", reference)
    rows = [scored_row(str(n), "mine", "a", said, {"a": 1}, (reference,)) for n in range(3)]

    scores = score(rows, metrics=["meteor"])

    assert (scores["tasks"]["mine"]["unfiltered"]["meteor"] is not None) == has_meteor
    assert has_meteor or "English" in scores["missing"]["meteor"]


def test_the_data_that_is_named_is_what_counts(tmp_path, monkeypatch):
    wrong = labelled(4, answer=lambda n: ["red", "blue"][n % 2], site=lambda _: "nrth")
    asked = {"model": "openai:m", "task": "mine", "split": "test", "metrics": [], "by": "site"}
    asked |= {"out": tmp_path / "eval", "data": tmp_path / "shards"}
    with chat_server(lambda _: completion("red"), monkeypatch):
        sharded(tmp_path / "shards", wrong)
        assert ofax.evaluate(**asked)["tasks"]["mine"]["accuracy"] == 50
        sharded(tmp_path / "shards", [row | {"site": "north"} for row in wrong], replace=True)
        assert list(ofax.evaluate(**asked)["tasks"]["mine"]["by"]["site"]) == ["north"]
    data = sharded(tmp_path / "shards", labelled(4, site=lambda _: "south"), replace=True)

    found = figures(tmp_path / "eval", data=data, by="site")

    assert (found["accuracy"], list(found["by"]["site"])) == (100, ["south"])


@pytest.mark.parametrize("as_csv", [False, True])
def test_each_tag_is_a_slice_and_a_nested_field_can_be_named(tmp_path, as_csv):
    path = CASES / "tag-slices/answers.jsonl"
    if as_csv:
        pd.DataFrame(lines(path)).to_csv(path := tmp_path / "answers.csv", index=False)

    by = figures(path, by=["tags", "site", "metadata.site"])["by"]

    found = {c: {v: (s["rows"], round(s["accuracy"], 1)) for v, s in by[c].items()} for c in by}
    assert found["tags"] == {"count": (3, 66.7), "glare": (3, 33.3)}
    assert found["site"] == found["metadata.site"] == {"north": (2, 100), "south": (2, 0)}


def test_many_choices_and_long_cells_print_no_more_than_few_and_short_ones():
    choices = [f"bird {n}" for n in range(300)]
    rows = table(
        300,
        choices=lambda _: choices,
        answer=choices.__getitem__,
        predicted_answer=lambda n: choices[n - n % 2],
        site=lambda n: "north" if n else "long " * 10_000,
    )

    scores = ofax.score(rows, metrics=[], by="site")

    assert scores["tasks"]["table"]["accuracy"] == 50
    assert sum(map(len, scores["tasks"]["table"]["confusion"].values())) == 300
    assert len(render_scores(scores)) < 6000


def test_a_judge_that_fails_late_is_not_asked_anything_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = sharded(tmp_path / "shards", labelled(40))
    said = [{"id": f"q{n}", "answer": "red", "explanation": "it is"} for n in range(40)]
    rated, is_down = [], [True]

    def reply(request):
        if is_down and len(rated) >= 35:
            return refusal(400, "Over quota.")
        rated.append(question_in(request))
        return completion("70")

    with chat_server(reply, monkeypatch):
        with pytest.raises(ofax.OfaxError, match="Over quota"):
            figures(said, data=data, judge="openai:m")
        is_down.clear()
        assert figures(said, data=data, judge="openai:m")["unfiltered"]["judge"] == 70

    assert len(rated) == len(set(rated)) == 40
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_row_scores_are_appended_and_outlive_a_torn_line(tmp_path):
    path = tmp_path / ROW_SCORES
    RowScores(tmp_path).get("length", ["a", "bb"], lambda new: list(map(len, new)))
    before = path.read_bytes() + b'\n{"entries": {"torn'
    path.write_bytes(before)

    RowScores(tmp_path).get("length", ["bb", "ccc"], lambda new: [10 * len(each) for each in new])

    assert path.read_bytes().startswith(before)
    assert RowScores(tmp_path).get("length", ["a", "bb", "ccc"], pytest.fail) == [1, 2, 30]


def test_latex_shows_a_slices_name_as_text():
    names = ["[0, 10)", "*new", "<10 | >20", "a--b"]
    scores = ofax.score(table(4, size=names.__getitem__), metrics=[], by="size")

    latex = render_scores(scores, "latex")

    assert not re.search(r"(?m)^[\[*]|[<>|]|--", latex)
    assert "{}[0, 10) &" in latex and r"\textless{}10 \textbar{} \textgreater{}20 &" in latex


@pytest.mark.parametrize("form", ["text", "markdown", "latex", "csv"])
def test_no_escape_sequence_reaches_the_terminal(tmp_path, capsys, monkeypatch, form):
    loud = "\x1b[2J\x1b]0;title\x07\x9b"
    (path := tmp_path / "a.json").write_text(json.dumps(table(4, site=lambda _: loud)))
    (tmp_path / "0.png").write_bytes(drawn_photo(0))

    assert helpers.ofax("score", path, "--by", "site", "--format", form, "--metrics") == 0
    assert helpers.ofax("score", path, "--by", loud, "--metrics") == 1
    with chat_server(lambda _: completion(f"red because {loud}"), monkeypatch):
        asked = ("--task", "mine", "--image", tmp_path / "0.png", "--text", "What?")
        assert helpers.ofax("predict", "--model", "openai:m", *asked) == 0

    shown = "".join(capsys.readouterr())
    assert not re.search("[\x1b\x07\x9b]", shown) and r"red because \x1b[2J" in shown
    assert r"\r" + "\n" not in shown  # A CSV's own line ends stay as they are.


def test_replies_that_could_not_be_used_are_counted():
    said = ["Because.", "Right.", "left", "right"]
    rows = table(
        4,
        choices=lambda n: "left | right" if n else "left | right | both",
        answer=lambda _: "left",
        predicted_answer=said.__getitem__,
        explanation=lambda _: "it is",
        predicted_explanation=lambda n: "it is" * (n > 2),
    )

    found = figures(rows)

    assert (found["not_a_choice"], found["unexplained"]) == (1, 3)
    assert found["confusion"]["left"] == {"left": 1, "right": 2, "(other)": 1}


def test_notes_speak_only_of_what_was_asked_for():
    row = scored_row("1", "mine", "a", "it is", {"a": 1}, ("it is",))

    shown = render_scores(score([row, replace(row, picture="2")], metrics=["bertscore"]))

    assert "BERTScore" in shown and "did not run" not in shown
    assert "did not run" not in render_scores(ofax.score(table(2)))
