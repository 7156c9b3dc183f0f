"""What a reviewer decides is what the shards then hold, and what scores may rest on."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ofax
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from ofax.evaluation.reporting.scores import render_scores
from ofax.evaluation.rows import make_row
from ofax.jobs.review import open_review
from ofax.jobs.settings import Correcting
from ofax.jobs.splits import Selection
from ofax.records import Prediction
from ofax.review.decisions import Decision
from ofax.tasks import get_task
from tests.helpers import lines, score
from tests.review.conftest import BOX, SAID, photo

ACCEPTED = {"answer": "left", "reason": SAID, "evidence": {"spot": [BOX]}}
DRAWN = {"spot": [[50.0, 20.0, 90.0, 60.0]]}


def reviewing(table, **flags):
    return open_review(table, Correcting.parse(flags))


def decide(desk, view=None, **decision):
    view = view or desk.next_for("me", ())
    desk.decide(view["key"], view["revision"], Decision(**decision))
    return desk.show(view["key"])


def added(known):
    """What `shard --add` says, and then each row by its picture's number."""
    said = ofax.shard(task="mine", source=known.parent / "corrections.jsonl", out=known, add=True)
    rows = [row for own in Selection(known).open().values() for row in stream(own)]
    return said.describe(), {
        int(r.file.split("/")[-1].split("-")[0][:2].strip(".")): r for r in rows
    }


def test_an_accepted_reason_or_box_is_taught_and_only_a_written_one_is_a_reference(known, answers):
    with reviewing(answers([8, 9, 10, 11, 0], context="")) as (desk, _):
        decide(desk, **ACCEPTED)
        decide(desk, **ACCEPTED | {"reason": f"Because {SAID.upper()}!", "evidence": DRAWN})
        decide(desk, **ACCEPTED | {"reason": "one spot, far left"})
        decide(desk, answer="right", reason="no spot is on the left", evidence={})
        decide(desk, **ACCEPTED | {"evidence": DRAWN})

    _, rows = added(known)

    def parts(row):
        return row.explanations, row.model_explanation.lower(), row.evidence, row.model_evidence

    assert parts(rows[8]) == ((), SAID, None, {"spot": [BOX]})
    assert parts(rows[9]) == ((), f"{SAID}!", DRAWN, None)
    assert parts(rows[10]) == (("one spot, far left",), "", None, {"spot": [BOX]})
    assert parts(rows[11]) == (("no spot is on the left",), "", {}, None)
    assert parts(rows[0]) == ((), SAID, DRAWN, None) and rows[0].file == "0.jpg"
    assert [rows[n].best_answer for n in (8, 11, 0)] == ["left", "right", "left"]
    taught = get_task("mine").target(rows[8])
    assert (taught.explanation, taught.evidence) == (SAID, {"spot": [BOX]})
    assert make_row(rows[8], Prediction("")).references == []


@pytest.mark.parametrize("told_by", ["column", "data"])
def test_a_held_out_row_is_answered_blind_and_scores_count_what_changed(known, answers, told_by):
    table = answers([6, 7], context="", **({"split": "test"} if told_by == "column" else {}))
    with reviewing(table, data=str(known) if told_by == "data" else None) as (desk, _):
        first = desk.next_for("me", ())
        assert first["blind"] and not {"model", "label", "decided"} & first.keys()
        assert SAID not in json.dumps(first) and first["name"] == ""
        assert decide(desk, first, answer="left")["model"]["reason"] == SAID
        decide(desk, decide(desk, answer="right"), **ACCEPTED)

    said, rows = added(known)
    assert "2 val or test label(s) changed" in said
    scores = score([make_row(rows[n], Prediction("", "left")) for n in (6, 7)], metrics=[])

    assert [rows[n].columns["how_answered"] for n in (6, 7)] == ["blind", "blind, and then changed"]
    assert rows[6].explanations == () and rows[6].columns["outdated_answer"] == "right"
    found = scores["tasks"]["mine"]
    assert (found["labels_changed"], found["labels_not_blind"]) == (2, 1)
    assert "2 of these mine labels were changed in a review" in render_scores(scores)


def test_an_answer_that_was_given_in_sight_of_the_model_never_changes_a_test_label(known, answers):
    before = Selection(known, split="test").open()["mine", "test"].split.fingerprint
    with reviewing(answers([6, 1], context="")) as (desk, _):
        decide(desk, **ACCEPTED)
        decide(desk, **ACCEPTED)

    said, rows = added(known)

    assert "1 row(s) about val or test pictures are left out" in said
    assert (rows[6].best_answer, rows[1].best_answer) == ("right", "left")
    assert Selection(known, split="test").open()["mine", "test"].split.fingerprint == before


def test_a_written_reason_wins_over_an_accepted_one_and_shard_says_so(known, answers):
    theirs = "a dark patch is there"
    with reviewing(answers([0], context="", predicted_explanation=theirs)) as (desk, _):
        decide(desk, answer="right", reason=theirs, evidence={"patch": [BOX]})

    said, rows = added(known)

    assert "1 row(s) keep a reason that a person wrote" in said
    assert (rows[0].explanations, rows[0].model_explanation) == (("the spot is on the right",), "")
    assert rows[0].evidence == {"spot": [[70, 10, 90, 30]]}


def test_a_deleted_box_or_reason_stays_deleted_and_an_old_decision_undoes_nothing(known, answers):
    own = {"answer": "right", "explanation": "the spot is on the right", "context": ""}
    table = answers([0, 1], evidence='{"spot": [70, 10, 90, 30]}', **own)
    with reviewing(table, out=table.parent / "old.jsonl") as (desk, old):
        decide(desk, **ACCEPTED)
    with reviewing(table) as (desk, _):
        decide(desk, answer="right", reason=own["explanation"])
        decide(desk, answer="right")
    added(known)

    ofax.shard(task="mine", source=old, out=known, add=True)

    _, rows = added(known)
    assert (rows[0].best_answer, rows[0].explanations) == ("right", (own["explanation"],))
    assert rows[0].evidence is rows[1].evidence is None and rows[1].explanations == ()
    assert rows[2].evidence and rows[2].explanations


def test_a_new_picture_under_an_old_name_is_reviewed_and_a_known_one_is_decided_anew(answers):
    with reviewing(answers([8, 9])) as (desk, out):
        decide(desk, **ACCEPTED)
        decide(desk, **ACCEPTED)
    photo(out.parent / "photos/8.jpg", 88)

    with reviewing(answers([8, 9], confidence=0.7)) as (desk, _):
        decide(desk, answer="right")
        decide(desk, answer="right")

    found = sorted((row["image"].split("/")[1][0], row["answer"]) for row in lines(out))
    assert found == [("8", "left"), ("8", "right"), ("9", "right")]


def test_reviewers_get_different_rows_the_least_sure_first_and_overwrite_nothing(answers):
    table = answers(range(12))
    with reviewing(table) as (desk, out):
        views = [desk.next_for(str(reviewer), ()) for reviewer in range(8)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda view: decide(desk, view, **ACCEPTED), views))
        decide(desk, views[0], **ACCEPTED)  # As when an acknowledgement was lost.
        with pytest.raises(OfaxError, match="meanwhile"):
            decide(desk, views[0], answer="right")

    assert [view["name"] for view in views] == [f"{number}.jpg" for number in range(8)]
    assert [row["answer"] for row in lines(out)] == ["left"] * 8
    with reviewing(table) as (desk, _):
        view = desk.next_for("me", ())
        assert (view["name"], view["left"]) == ("8.jpg", 4)
        assert desk.next_for("me", {view["key"]})["name"] == "9.jpg"


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        ({"answer": "middle"}, "none of the choices"),
        ({"answer": " "}, "Give an answer"),
        (ACCEPTED | {"reason": "it is so"}, 'A box is for "spot"'),
        (ACCEPTED | {"evidence": {"spot": [[0, 0, 80, 120]]}}, "outside its picture"),
    ],
)
def test_a_decision_that_shard_would_refuse_is_refused_at_once(answers, decision, message):
    with reviewing(answers([8])) as (desk, out), pytest.raises(OfaxError, match=message):
        decide(desk, **decision)

    assert not out.exists()


def test_another_file_is_never_written_over_and_a_lost_picture_stops_only_its_row(answers):
    table = answers([8, 99, 9])
    (table.parent / "mine.jsonl").write_text('{"answer": "left"}\n')
    with (
        pytest.raises(OfaxError, match="no review wrote this"),
        reviewing(table, out=table.parent / "mine.jsonl"),
    ):
        pass

    with reviewing(table) as (desk, _):
        decide(desk, **ACCEPTED)
        lost = desk.next_for("me", ())
        assert "99.jpg is missing" in lost["problem"]
        assert desk.next_for("me", {lost["key"]})["name"] == "9.jpg"


def test_a_start_is_refused_only_if_no_row_opens(answers):
    with reviewing(answers([99, 8], confidence="\uff10\uff0e\uff17")) as (desk, _):
        lost, found = sorted(map(desk.show, desk.waiting()), key=len)
        assert "99.jpg is missing" in lost["problem"] and found["model"]["confidence"] == 0.7

    with pytest.raises(OfaxError, match="give --images"), reviewing(answers([98, 99])):
        pass
