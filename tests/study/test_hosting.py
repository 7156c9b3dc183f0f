"""The form in a real browser, and the server under many raters and a crash."""

import csv
import html
import http.client
import io
import json
import random
import re
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from datasets_wds.stream import stream
from ofax.errors import OfaxError
from ofax.evaluation.predictions import write_predictions
from ofax.evaluation.rows import make_row
from ofax.records import Example, Prediction
from ofax.study.build import _options, sample
from ofax.study.database import Study
from ofax.study.mturk import read_export
from ofax.study.progress import progress
from ofax.study.protocol import Judgement
from tests.helpers import MARKUP, free_port, listening, ofax, settings, started, wait_until
from trainer.data import open_data

SAID = f"=1+1 {MARKUP}"


def built(shards, folder, size, raters, seed=0):
    """Every third row was answered wrongly."""
    examples = [
        e for dataset in open_data(settings(shards, None)).train.values() for e in stream(dataset)
    ]
    rows = [
        make_row(e, Prediction("", next(iter(e.answers)) if i % 3 else "?", SAID, ""))
        for i, e in enumerate(examples)
    ]
    folders = [folder / task for task in ("vqax", "esnlive", "vcr")]  # As --test writes them.
    for each in folders:
        write_predictions(each / "predictions.jsonl", [r for r in rows if r.task == each.name])
    options = ("--size", size, "--raters", raters, "--seed", seed)
    where = ("--data", shards, "--out", folder / f"study{seed}", "--names", "ours")
    assert ofax("study", "build", *folders, *where, *options) == 0
    return Study(folder / f"study{seed}"), {(row.task, row.id) for row in rows if row.credit}


@contextmanager
def hosted(study, port, *more):
    with started(
        "ofax", "study", "serve", study.path, "--port", port, *more, log=study.path.parent / "log"
    ):
        wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}/rate/{study.settings['rater_key']}/"


def test_the_sample_is_seeded_right_and_never_overwritten(shards, tmp_path):
    def drawn(folder, seed):
        study, right = built(shards, tmp_path / folder, 6, 5, seed)
        keys = [(item.task, item.id) for item in study.items.values()]
        assert len(set(keys)) == 18 and set(keys) <= right
        return keys

    assert drawn("a", 0) == drawn("b", 0) != drawn("a", 1)
    assert (
        ofax("study", "build", tmp_path / "a/vcr", "--data", shards, "--out", tmp_path / "a/study0")
        == 1
    )


def test_a_rater_completes_each_task_by_keyboard_on_a_phone_without_learning_whose_is_whose(
    shards, tmp_path, page
):
    (study, _), port, received = built(shards, tmp_path, 4, 1), free_port(), []
    by_image = {item.image: item for item in study.items.values()}
    page.set_viewport_size({"width": 375, "height": 700})
    page.on("response", lambda r: r.request.method == "POST" and received.append(r.json()))

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    with hosted(study, port) as link:
        page.goto(link)
        page.wait_for_selector("text=up to 12 pictures")
        press("Enter")
        for rated in range(12):
            page.wait_for_selector(f"text=Item {rated + 1} of at most 12")
            page.wait_for_selector("#onward")
            item = by_image[page.get_attribute("#photo", "src").removeprefix("images/")]
            press("Space", *["ArrowDown"] * item.right, "Enter")
            page.wait_for_selector("#ratings")
            if rated == 5:
                assert page.url == link and page.inner_text("#own").startswith(f"{link}#")
                page.goto("about:blank")
                page.goto(link)  # Coming back finds the same item, at the same point.
                page.wait_for_selector("#ratings")
            ours_first = page.inner_text("#explanation0") == f"because {SAID.lower()}"
            praise, blame = ("Space", "Tab"), ("ArrowUp", "Tab", "Space", "Tab", "Tab", "Tab")
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            press(
                *(praise + blame if ours_first else blame + praise),
                "Space" if ours_first else "ArrowDown",
                "Enter",
            )
        page.wait_for_selector("text=Your completion code")
        results = f"http://127.0.0.1:{port}/results/{study.settings['results_key']}/"
        exported = list(
            csv.DictReader(
                io.StringIO(urllib.request.urlopen(results + "ratings.csv").read().decode())
            )
        )

    assert page.title() != "ran" and page.inner_text("#code") == exported[0]["rater_code"]
    assert not re.search("model|reference|ours|right", json.dumps(received))
    assert not any(reply.get("explanations") for reply in received if reply.get("answer") is None)
    assert Counter(row["task"] for row in exported) == {"vqax": 4, "esnlive": 4, "vcr": 4}
    columns = (
        "answered_right",
        "model_verdict",
        "reference_verdict",
        "reference_shortcomings",
        "preference",
        "model_explanation",
    )
    assert {tuple(row[name] for name in columns) for row in exported} == {
        ("True", "yes", "no", "incorrect_description", "model", f"'{SAID}")
    }


def test_both_models_gave_the_answer_and_no_other_right_one_is_offered():
    example = Example("1", "vqax", "Is it?", answers={"yes": 1, "no": 0.3}, explanations=("a",))
    yes, no = (make_row(example, Prediction("", said, "so", "")) for said in ("yes", "no"))

    assert sorted(_options(example, no, ["yes", "no", "2"], random.Random(0))[0]) == ["2", "no"]
    own = Example("1", "mine", "Which?", answers={"red": 1})
    said = make_row(own, Prediction("", "Red", "so", ""))
    assert sorted(_options(own, said, ["red", "blue"], random.Random(0))[0]) == ["blue", "red"]
    with pytest.raises(OfaxError, match="nothing to rate"):
        sample([yes], {("vqax", "1"): no}, 1, 0)
    with pytest.raises(OfaxError, match="two explanations that differ"):
        sample([make_row(example, Prediction("", "yes", "A.", ""))], None, 1, 0)


def rate_one(page, study):
    page.wait_for_selector("#onward")
    image = page.get_attribute("#photo", "src").removeprefix("images/")
    right = next(item.right for item in study.items.values() if item.image == image)
    page.locator("#options input").nth(right).check()
    page.click("#onward")
    for name in ("verdict0", "verdict1", "preferred"):
        page.locator(f"[name={name}]").first.check()
    page.click("#send")


def test_a_participant_is_one_rater_on_any_device_through_errors_to_the_way_back(
    shards, tmp_path, page
):
    (study, _), port = built(shards, tmp_path, 2, 1), free_port()
    page.set_viewport_size({"width": 375, "height": 500})
    with hosted(study, port, "--per-rater=2", "--completion-code=C1 X") as link:
        page.goto(f"{link}?PROLIFIC_PID={{{{%PROLIFIC_PID%}}}}")
        page.wait_for_selector("text=lacks your participant id")
        page.goto(f"{link}?PROLIFIC_PID=5f3a&STUDY_ID=1&SESSION_ID=2")
        page.click("#start")
        page.wait_for_selector("#onward")
        page.route("**/rate", lambda r: r.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
        rate_one(page, study)
        page.wait_for_selector("text=could not answer (error 502)")
        assert page.locator("#error").bounding_box()["y"] < 500
        page.route("**/images/*", lambda route: route.abort(), times=1)
        page.click("#send")  # The form is still filled in.
        page.wait_for_selector("text=The picture did not load")
        assert not page.is_visible("#task") and not page.is_visible("#photo")
        page.click("#again")
        page.wait_for_selector("#onward")

        phone = page.context.browser.new_page()
        phone.goto(f"{link}?PROLIFIC_PID=5f3a&SESSION_ID=3")
        rate_one(phone, study)
        back = "https://app.prolific.com/submissions/complete?cc=C1%20X"
        phone.wait_for_selector("text=C1 X")
        assert phone.get_attribute("#back", "href") == back

    with hosted(study, port, "--per-rater=5"):
        phone.reload()
        phone.wait_for_selector("text=C1 X")
        page.goto(link)  # Another person, who then pastes the first one's personal link.
        page.wait_for_selector("#start")
        page.goto(f"{link}#{study.join('5f3a')}")
        page.wait_for_selector("text=C1 X")
        results = f"http://127.0.0.1:{port}/results/{study.settings['results_key']}/"
        page.goto(results)
        assert "4 more kept rating(s) are needed" in page.inner_text("main")
        assert "5f3a" in page.inner_text("main") and "ours" in page.inner_text("dl")
        assert json.load(urllib.request.urlopen(results))["items_complete"] == 2
        rows = list(
            csv.DictReader(
                io.StringIO(urllib.request.urlopen(results + "ratings.csv").read().decode())
            )
        )

    names = [(r["participant"], r["model_name"], r["reference_name"]) for r in rows]
    assert names == [("5f3a", "ours", "the dataset")] * 2


def test_items_are_handed_out_until_enough_ratings_will_be_kept(shards, tmp_path):
    study, _ = built(shards, tmp_path, 1, 1)

    def work(rightly, excluded=()):
        rater, count = study.join(), 0
        while found := study.next_for(rater, excluded):
            right = found.item.right if rightly(found.item) else int(not found.item.right)
            study.answer(rater, found.id, right)
            study.rate(rater, found.id, [Judgement("yes", ())] * 2, None)
            count += 1
        return count

    assert [work(lambda item: item.task == "vqax") for _ in range(4)] == [3, 2, 2, 0]
    found = progress(study, ())
    assert [found[n] for n in ("ratings", "kept", "items_complete", "items_given_up")] == [
        7,
        1,
        1,
        2,
    ]
    assert work(bool, excluded={r.rater for r in study.ratings() if r.task == "vqax"}) == 3


def post(url, **body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return json.load(urllib.request.urlopen(request, timeout=120))


@pytest.mark.long
def test_fifty_raters_and_a_crash_lose_and_double_nothing(shards, tmp_path):
    (study, _), port, acknowledged, firsts = built(shards, tmp_path, 12, 5), free_port(), [], []

    rights = {f"images/{item.image}": item.right for item in study.items.values()}

    def insist(url, **body):
        for _ in range(600):
            try:
                return post(url, **body)
            except urllib.error.HTTPError:
                raise
            except (OSError, http.client.HTTPException):
                time.sleep(0.1)
        raise TimeoutError

    def work(link):
        rater = insist(link + "join")["rater"]
        state = insist(link + "next", rater=rater)
        while not state["done"]:
            if state.get("waiting"):
                time.sleep(0.3)
                state = insist(link + "next", rater=rater)
                continue
            mine = {"rater": rater, "assignment": state["assignment"]}
            shown = insist(link + "answer", **mine, option=rights[state["image"]])
            firsts.append(shown["explanations"][0] == SAID.lower())
            for _ in range(2):  # As a browser does when an acknowledgement is lost.
                state = insist(
                    link + "rate", **mine, judgements=[{"verdict": "yes"}] * 2, preferred=None
                )
            acknowledged.append((study.progress(rater)[0], shown["image"]))

    with ThreadPoolExecutor(50) as raters:
        with hosted(study, port) as link:
            working = [raters.submit(work, link) for _ in range(50)]
            wait_until(lambda: len(acknowledged) > 40, pause=0.005)
        assert len(acknowledged) < 180
        with hosted(study, port):
            for rater in working:
                rater.result()

    images = {(item.task, item.id): f"images/{item.image}" for item in study.items.values()}
    stored = [(rating.rater, images[rating.task, rating.example]) for rating in study.ratings()]
    assert sorted(stored) == sorted(acknowledged) and len(set(stored)) == 180
    assert set(Counter(image for _, image in stored).values()) == {5}
    assert 50 < sum(firsts) < 130


def test_a_request_without_its_key_or_with_a_bad_rating_is_refused(shards, tmp_path):
    (study, _), port = built(shards, tmp_path, 1, 5), free_port()

    def status(call, *arguments, **body):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            call(*arguments, **body)
        return refusal.value.code

    with hosted(study, port) as link:
        root, get = f"http://127.0.0.1:{port}", urllib.request.urlopen
        one, other = (post(link + "join")["rater"] for _ in range(2))
        state = post(link + "next", rater=one)
        mine = {"rater": one, "assignment": state["assignment"]}
        assert (
            status(get, f"{root}/rate/guess/")
            == status(get, f"{root}/rate/guess/{state['image']}")
            == 403
        )
        assert status(get, f"{root}/results/{study.settings['rater_key']}/ratings.csv") == 403
        assert status(post, link + "next", rater="guess") == 403
        assert status(post, link + "answer", **{**mine, "rater": other}, option=0) == 400
        assert (
            status(post, link + "rate", **mine, judgements=[{"verdict": "yes"}] * 2, preferred=0)
            == 400
        )
        assert [post(link + "answer", **mine, option=option)["answer"] for option in (1, 0)] == [
            1,
            1,
        ]
        assert (
            status(post, link + "rate", **mine, judgements=[{"verdict": "no"}] * 2, preferred=0)
            == 400
        )
        assert study.ratings() == []
        post(link + "rate", **mine, judgements=[{"verdict": "yes"}] * 2, preferred=None)
        again = {"judgements": [{"verdict": "weak_yes"}] * 2, "preferred": None}
        assert status(post, link + "rate", **mine, **again) == 400

    assert [rating.judgements["model"].verdict for rating in study.ratings()] == ["yes"]


def test_the_export_of_a_batch_that_an_earlier_release_wrote_scores(tmp_path):
    cells, ticked = {}, {}
    for place, first in enumerate(("model", "reference")):
        inputs = {"task": "vcr", "id": place, "answer": "option2", "first": first}
        inputs |= {"output_explanation": html.escape(SAID), "explanation": "it is so"}
        cells |= {f"{name}_{place}": value for name, value in inputs.items()}
        ours, theirs = (1, 2) if first == "model" else (2, 1)
        own = {
            "answer": "option2",
            "preference": f"expl_{theirs}",
            f"explanation{ours}_explanation_justifies_answer": "weak_no",
            f"explanation{ours}_shortcomings_confusing_sentence": "selected",
        }
        ticked |= {f"task{place + 1}_{name}": {value: True} for name, value in own.items()}
    answers = json.dumps([ticked])
    row = {"WorkerId": "W", "AssignmentStatus": "Approved", "Answer.taskAnswers": answers}
    row |= {f"Input.{name}": value for name, value in cells.items()}
    with (tmp_path / "export.csv").open("w") as file:
        csv.writer(file).writerows([row, row.values()])

    ratings = list(read_export(tmp_path / "export.csv"))

    assert len(ratings) == 2
    for rating in ratings:
        assert (rating.answered_right, rating.preference, rating.explanation) == (
            True,
            "reference",
            SAID,
        )
        assert (rating.judgements["model"].verdict, rating.judgements["model"].shortcomings) == (
            "weak_no",
            ("confusing_sentence",),
        )
