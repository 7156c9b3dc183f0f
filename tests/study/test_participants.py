"""Whom to pay, whom to leave out, and which side won."""

import csv
import io
import json
import time
import urllib.request

import pytest

import ofax as library
from datasets_wds.stream import stream
from ofax.jobs.splits import Selection
from ofax.jobs.study import open_study
from ofax.study.build import _picture
from ofax.study.database import Study
from ofax.study.participants import participants
from ofax.study.progress import progress, progress_page
from ofax.study.protocol import Judgement
from ofax.study.serve import _act
from tests.helpers import SAMPLES, free_port, ofax
from tests.study.test_hosting import built, hosted, post, rate_one


def rate(study, participant, count, ours="yes", *, rightly=True):
    token = study.join(participant)
    for _ in range(count):
        found = study.next_for(token)
        study.answer(token, found.id, found.item.right if rightly else int(not found.item.right))
        verdicts = {"model": ours, "reference": "weak_yes"}
        study.rate(token, found.id, [Judgement(verdicts[side], ()) for side in found.sides], None)
    return token


def test_the_researcher_sees_whom_to_pay_and_an_excluded_rater_gets_no_code(
    shards, tmp_path, page, capsys
):
    (study, _), port = built(shards, tmp_path, 4, 3), free_port()
    rate(study, "done", 6)
    rate(study, "halfway", 2)
    rate(study, "careless", 3, "no")
    (tmp_path / "out.txt").write_text("careless")
    how = ("--per-rater=6", "--completion-code=PAY", "--exclude-raters", tmp_path / "out.txt")
    results = f"http://127.0.0.1:{port}/results/{study.settings['results_key']}/"

    def download(name):
        return urllib.request.urlopen(results + name).read().decode()

    with hosted(study, port, *how) as link:
        for participant, words in (("done", "PAY"), ("careless", "has ended your part")):
            page.goto(f"{link}?PROLIFIC_PID={participant}")
            page.wait_for_selector(f"#end:has-text('{words}')")
        assert "PAY" not in page.content()
        page.goto(results)
        assert "2 of 6" in page.inner_text("main")
        people = list(csv.DictReader(io.StringIO(download("participants.csv"))))
        (tmp_path / "ratings.csv").write_text(download("ratings.csv"))
        for broken in (link[:-5] + "/", link[:-30]):
            page.goto(broken)
            assert page.inner_text("h1") == "This link does not work"

    assert [(p["participant"], p["status"], p["completion_code"]) for p in people] == [
        ("done", "finished", "PAY"),
        ("halfway", "in progress", ""),
        ("careless", "sent away", ""),
    ]
    capsys.readouterr()
    for source in (study.path, tmp_path / "ratings.csv"):
        assert ofax("study", "score", source, "--json", "--metrics") == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["model"]["rating"] == 100 and "3 ratings by excluded" in err
        assert json.loads(out)["difference"] == pytest.approx(100 / 3)
    (tmp_path / "out.txt").write_text("halfway")
    assert ofax("study", "score", study.path, *how[2:], "--metrics") == 0
    out, err = capsys.readouterr()
    assert "lets back in:\n  careless" in err and "paired difference" in out and "\nall " in out


def test_a_study_whose_items_were_all_given_up_is_not_called_complete(shards, tmp_path):
    study, _ = built(shards, tmp_path, 1, 1)
    for participant in "abc":
        rate(study, participant, 3, rightly=False)

    shown = progress_page(progress(study, ()), 1)

    assert "3 of 3 items were given up" in shown and "is complete." not in shown


def test_a_double_tap_ticks_nothing_on_the_next_form(shards, tmp_path, page):
    (study, _), port = built(shards, tmp_path, 1, 1), free_port()

    with hosted(study, port) as link:
        page.goto(link)
        page.click("#start")
        page.check("#options input >> nth=0")
        # A click at the same spot, as soon as the next form is there.
        page.evaluate(
            """() => new Promise((done) => {
              const at = { detail: 1, bubbles: true, cancelable: true, screenX: 900, screenY: 900 };
              const tap = (target) => target.dispatchEvent(new MouseEvent("click", at));
              const tapped = performance.now();
              new MutationObserver(() => {
                const second = new MouseEvent("click", at);
                Object.defineProperty(second, "timeStamp", { value: tapped + 200 });
                done($("ratings").querySelector("input").dispatchEvent(second));
              }).observe($("ratings"), { attributes: true });
              tap($("onward"));
            })"""
        )

        assert not page.locator("#ratings input:checked").count()
        page.check("#ratings input >> nth=0")


def test_a_second_server_changes_nothing_and_a_restart_rewrites_no_finishers_record(
    shards, tmp_path
):
    (study, _), port = built(shards, tmp_path, 2, 3), free_port()
    token = rate(study, "early", 2)
    (tmp_path / "out.txt").write_text("early")

    with hosted(study, port, "--per-rater=2", "--completion-code=OLD") as link:
        assert post(link + "next", rater=token)["code"] == "OLD"
        for other in (port, free_port()):
            excluding = ("--exclude-raters", tmp_path / "out.txt", "--port", other)
            assert ofax("study", "serve", study.path, *excluding) == 1
    with open_study(study.path, per_rater=3, completion_code="NEW") as (later, excluded):
        tokens = [token, rate(later, "late", 3)]
        codes = [_act(later, "next", {"rater": each}, excluded)["code"] for each in tokens]

    assert codes == ["OLD", "NEW"] and not excluded
    people = [(p["completion_code"], p["of"]) for p in participants(Study(study.path), ())]
    assert people == [("OLD", 2), ("NEW", 3)]


def test_nobody_is_sent_away_while_idle_raters_hold_what_is_needed(shards, tmp_path, monkeypatch):
    study, _ = built(shards, tmp_path, 1, 1)
    for idle in "abc":
        study.next_for(study.join(idle))
    keen = {"rater": study.join("keen")}

    assert _act(study, "next", keen, ())["waiting"]
    later = time.time() + 121
    monkeypatch.setattr(time, "time", lambda: later)
    assert "assignment" in _act(study, "next", keen, ())


@pytest.mark.parametrize(
    ("better", "words"), [(1, "neither side is shown"), (11, "ours is ahead of the dataset")]
)
def test_the_scores_say_in_words_who_is_ahead(shards, tmp_path, capsys, better, words):
    study, _ = built(shards, tmp_path, 4, 1)
    rate(study, "one", better, "yes")
    rate(study, "other", 12 - better, "weak_yes")

    assert ofax("study", "score", study.path, "--metrics") == 0

    assert f"Over all tasks, {words}" in capsys.readouterr().out


def test_an_object_that_only_the_model_names_has_its_box(tmp_path):
    data = library.shard(task="vcr", source=SAMPLES / "vcr", out=tmp_path / "shards")
    rows = (row for own in Selection(data).open().values() for row in stream(own))
    example = next(row for row in rows if row.other_boxes)
    name, (left, *_) = next(iter(example.other_boxes.items()))

    _, boxes = _picture(example, [f"{name.title()} is waving"])

    assert name not in example.boxes and boxes[name][0] == round(1000 * left / example.canvas[0])


@pytest.mark.long
def test_a_slow_send_says_so_and_takes_no_change_that_it_would_drop(shards, tmp_path, page):
    (study, _), held = built(shards, tmp_path, 1, 1), []
    page.route("**/rate", lambda route: held.append(route), times=1)

    with hosted(study, free_port()) as link:
        page.goto(link)
        page.click("#start")
        rate_one(page, study)
        page.wait_for_selector("#send:text-is('Sending...')")
        other = page.locator("[name=preferred]").last
        other.click(force=True)
        assert not other.is_checked()
        held[0].continue_()
        page.wait_for_selector("text=Item 2 of")
