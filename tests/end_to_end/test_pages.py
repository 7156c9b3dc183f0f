"""The report and the serving page in a real browser, and the endpoint behind the page."""

import base64
import dataclasses
import http.client
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import ofax as library
from datasets_wds.stream import stream
from ofax.common.web import listen
from ofax.evaluation.reporting.report import write_report
from ofax.evaluation.rows import make_row
from ofax.models.store import model_notes
from ofax.models.tensors import WEIGHTS, read_tensors, write_tensors
from ofax.records import Example, Prediction
from tests.helpers import MARKUP, free_port, lines, listening, score, settings, started, wait_until
from trainer.data import open_data

pytestmark = pytest.mark.xdist_group("pages")


def test_the_report_filters_draws_boxes_and_keeps_markup_as_text(page, trained, shards, tmp_path):
    examples = [e for d in open_data(settings(shards, None)).train.values() for e in stream(d)]
    said = [Prediction(e.id, next(iter(e.answers)), "plain", "", confidence=0.7) for e in examples]
    said[-1] = Prediction(examples[-1].id, MARKUP, MARKUP, "", confidence=0.2)
    twice = dict.fromkeys(("thing0", "thing1"), examples[-1].boxes["thing0"])
    examples[-1] = dataclasses.replace(examples[-1], boxes=twice)
    examples[-2] = dataclasses.replace(examples[-2], answers={said[-2].answer: 0.5})
    rows = list(map(make_row, examples, said))
    training = lines(trained / "metrics.jsonl"), lines(trained / "validation.jsonl")
    write_report(
        tmp_path / "r.html",
        score(rows, "paper", ["bleu1"]),
        rows,
        examples,
        "train",
        training,
        {"Model": MARKUP},
    )

    page.goto((tmp_path / "r.html").as_uri())

    assert page.inner_text(".count") == f"1 to 24 of {len(rows)}"
    assert "96.2" in page.locator("table").first.inner_text()  # 38.5 of VCR's 40
    assert MARKUP in page.inner_text("dl") and "ECE" in page.text_content("details")
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    page.select_option("#task", "vcr")
    page.click("#below .next")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("text=25 to 40 of 40")
    assert page.input_value("#task") == "vcr"
    page.select_option("#verdict", "wrong")
    assert f"{MARKUP} because {MARKUP}" in page.inner_text(".card") and page.title() != "ran"
    picture, box = (
        page.locator(selector).bounding_box() for selector in (".picture", ".box >> nth=0")
    )
    left = 96 * (box["x"] - picture["x"]) / picture["width"]
    assert left == pytest.approx(examples[-1].boxes["thing0"][0], abs=0.5)
    page.locator(".picture").press("Enter")
    assert page.locator("dialog img").bounding_box()["width"] > 1.5 * picture["width"]
    tops = sorted(tag.bounding_box()["y"] for tag in page.locator("dialog .tag").all())
    assert len(tops) == 2 and tops[1] - tops[0] >= 15  # The two boxes are the same.
    page.evaluate("void (window.wentBack = new Promise((f) => addEventListener('popstate', f)))")
    page.keyboard.press("Escape")
    page.evaluate(
        "wentBack.then(() => new Promise((f) => setTimeout(f)))"
    )  # It restores the filters.
    page.select_option("#verdict", "")
    for sought in ("BOLD", "partly right", "because </script>"):
        page.fill("#search", sought)
        assert page.locator(".card").count() == 1


def test_published_rows_stand_beside_a_full_test_set_only(scenes, tmp_path):
    image = next(scenes.glob("vqax/images/*")).read_bytes()
    examples = [
        Example(str(i), "vqax", "?", (image,), answers={"a": 1}, explanations=("b",))
        for i in range(1968)
    ]

    def report(chosen):
        rows = [make_row(example, Prediction("", "a", "b", "")) for example in chosen]
        write_report(tmp_path / "r.html", score(rows, "paper", (), samples=0), rows, chosen, "test")
        return (tmp_path / "r.html").read_text()

    assert "NLX-GPT" in report(examples) and "NLX-GPT" not in report(examples[1:])


@pytest.fixture(scope="module")
def port(trained, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("serve") / "log"
    with started(
        "ofax", "serve", "--model", trained / "model", f"--port={port}", "--precision=fp32", log=log
    ):
        wait_until(lambda: listening(port))
        yield port


@pytest.fixture(scope="module")
def model(trained):
    return library.load(trained / "model", precision="fp32")


def post(port, body, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", "/predict", data, {"Content-Type": "application/json", **headers})
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_200_requests_from_8_clients_each_get_their_own_answer_and_a_bad_one_fails_alone(
    port, model, scenes
):
    pictures = sorted(scenes.glob("vqax/images/*"))[:5]
    cases = [
        (p, *asked)
        for p in pictures
        for asked in (("vqax", "What colour is the shape?"), ("esnlive", "The shape is old."))
    ]
    expected = [model.ask(picture, text, task=task).text for picture, task, text in cases]
    bodies = [
        {"task": task, "text": text, "image": base64.b64encode(p.read_bytes()).decode()}
        for p, task, text in cases
    ]

    with ThreadPoolExecutor(8) as clients:
        too_long = {**bodies[0], "given_answer": "a " * 300}  # Only the model finds that out.
        replies = list(
            clients.map(lambda body: post(port, body), [*bodies, too_long, *bodies * 19])
        )

    assert len(set(expected)) > 1 and replies.pop(len(bodies))[0] == 400
    assert [(status, json.loads(text)["text"]) for status, text in replies] == [
        (200, e) for e in expected
    ] * 20


def test_a_reply_is_not_held_back_until_its_headers_are_acknowledged():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_bad_request_gets_a_clear_4xx(port, scenes):
    picture = next(scenes.glob("vqax/images/*"))
    good = {
        "task": "vqax",
        "text": "Why?",
        "image": base64.b64encode(picture.read_bytes()).decode(),
    }
    cases = [
        (b"", {"Content-Length": str(10**9)}, 413, "over 32 MB"),
        (good, {"Content-Type": "text/plain"}, 415, "application/json"),
        (good, {"Host": "elsewhere.example"}, 400, "set OFAX_API_KEY"),
        ({**good, "image": ["a"] * 3_000_000}, {}, 400, "over 200,000 values"),
        ({**good, "image": ["a"] * 60_000}, {}, 400, "up to 8 pictures"),
        ({**good, "image": "[" + "'a' " * 3_000_000 + "]"}, {}, 400, "up to 8 pictures"),
        (b"{", {}, 400, "Correct the JSON"),
        (b"[" * 100_000, {}, 400, "Correct the JSON"),
        ({**good, "image": "aGVsbG8="}, {}, 400, "is not a JPEG"),
        ({**good, "image": str(picture)}, {}, 400, "not base64"),
        ({**good, "task": "\ud800"}, {}, 400, "It must be a text"),
        ({**good, "task": "vqa"}, {}, 400, "There is no task"),
        ({**good, "text": "a" * 10_001}, {}, 400, "10,000 characters"),
        ({**good, "text": "is it " * 1300}, {}, 400, "OFA reads only 1,022"),
        ({**good, "task": "vcr", "choices": ["a"]}, {}, 400, "needs 4 choices"),
        ({**good, "boxes": {"Why": [5, 5, 1, 1]}}, {}, 400, "X1 < X2"),
        ({**good, "boxes": {"Why": [1, 1, 10**400, 5]}}, {}, 400, "X1 < X2"),
        ({**good, "boxes": {"dog0": [1, 1, 5, 5]}}, {}, 400, "names 'dog0'"),
    ]
    for body, headers, status, message in cases:
        got, text = post(port, body, **headers)
        assert got == status and message in text, text

    said = json.loads(post(port, {**good, "given_answer": "green", "temperature": 2})[1])
    assert (said["answer"], said["ignored"]) == ("green", ["temperature"])
    assert "ignored" not in json.loads(post(port, good)[1])


def test_the_page_asks_about_a_drawn_box_and_keeps_markup_as_text(page, port, model, scenes):
    picture, choices = (
        next(scenes.glob("vcr/vcr1images/*/*.jpg")),
        ["red", "green", "blue", "yellow"],
    )
    page.goto(f"http://127.0.0.1:{port}/")
    page.set_input_files("#file", picture)
    page.select_option("#task", "vcr")
    page.fill("#kind", MARKUP)
    page.fill("#choices", "\n".join(choices))
    page.fill("#text", "What colour is thing0 ?")
    page.click("summary")
    page.check("#rank_answers")

    def drag_and_ask():
        area = page.locator("#photo").bounding_box()
        page.mouse.move(area["x"] + area["width"] / 4, area["y"] + area["height"] / 8)
        page.mouse.down()
        page.mouse.move(area["x"] + area["width"] / 2, area["y"] + area["height"] * 3 / 4)
        page.mouse.up()
        with page.expect_request("**/predict") as request:
            page.click("#ask")
        page.wait_for_selector("#answer, #error:not(:empty)")
        return request.value.post_data_json["boxes"]

    drag_and_ask()
    assert "<b>bold</b>" in page.inner_text("#error") and page.inner_text(".tag") == f"{MARKUP}0"
    page.click("#boxes button")
    page.fill("#kind", "thing")
    page.evaluate("scrollTo(0, 0)")
    boxes = drag_and_ask()

    assert boxes == {"thing0": [24, 12, 48, 72]}
    asked = {"task": "vcr", "choices": choices, "boxes": boxes, "rank_answers": True}
    said = model.ask(picture, "What colour is thing0 ?", **asked)
    assert page.inner_text("#answer") == said.choice
    assert page.inner_text("#explanation") == f"because {said.explanation}"
    assert page.locator("#result dd").all_inner_texts() == choices


def test_the_page_never_shows_an_answer_to_something_else(page, port, tmp_path):
    exif, held = Image.Exif(), []
    exif[274] = 6  # Turned by a quarter, which browsers ignore in a WebP.
    Image.new("RGB", (80, 40), "red").save(tmp_path / "turned.webp", exif=exif)
    (tmp_path / "notes.png").write_text("No picture.")
    page.goto(f"http://127.0.0.1:{port}/")

    page.set_input_files("#file", tmp_path / "notes.png")
    page.wait_for_selector("#error:has-text('is not a JPEG')")
    page.set_input_files("#file", tmp_path / "turned.webp")
    page.wait_for_selector("#photo")
    shape = page.locator("#photo").bounding_box()
    assert shape["height"] == pytest.approx(2 * shape["width"], abs=1)
    assert page.evaluate("getComputedStyle($('picture')).touchAction") == "auto"

    page.fill("#text", "What is this?")
    page.press("#text", "Enter")
    page.wait_for_selector("#answer")
    page.set_input_files("#file", tmp_path / "turned.webp")  # The same file again.
    page.wait_for_selector("#answer", state="detached")
    page.wait_for_selector("#photo")
    page.route("**/predict", lambda route: held.append(route))
    page.press("#text", "Enter")
    page.wait_for_selector("#result progress")
    with page.expect_event("requestfailed"):
        page.fill("#text", "What is that?")
    assert page.inner_text("#result") == "" and not page.is_visible("#error")
    assert page.locator("#task option").all_inner_texts() == ["vqax", "esnlive", "vcr"]


def test_the_report_sorts_filters_by_columns_and_back_closes_a_picture(page, scenes, tmp_path):
    image = next(scenes.glob("vqax/images/*")).read_bytes()
    examples = [
        Example(
            f"{n:02}",
            "mine",
            "Is the old weld sound?",
            (image,),
            answers={"ab"[n % 2]: 1},
            columns={"site": MARKUP if n < 5 else "b"},
        )
        for n in range(30)
    ]
    rows = [
        make_row(e, Prediction("", "a", "so", "", confidence=1 - (30 - n) * 1e-5))
        for n, e in enumerate(examples)
    ]
    scores = score(rows, "paper", (), by="site", target_accuracy=90, min_confidence=0.5)
    write_report(tmp_path / "r.html", scores, rows, examples, "test")
    page.set_viewport_size({"width": 375, "height": 700})

    page.goto(f"{(tmp_path / 'r.html').as_uri()}#task=gone&verdict=wrong&sort=surest")

    assert page.input_value("#task") == "" and page.inner_text("#task :checked") == "All tasks"
    assert "mine 29" in page.inner_text(".card") and "99.999" in page.inner_text(".card")
    for words in ("precision", "the worst first", "confidence from", "rows to review"):
        assert words in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.click("#to-examples")
    assert page.locator("#examples").bounding_box()["y"] < 50
    page.select_option("#column0", MARKUP)
    for sought, count in (("sound old", 2), ("question", 2), ("verdict", 0), ("", 2)):
        page.fill("#search", sought)
        assert page.locator(".card").count() == count
    page.click(".card .picture")
    page.go_back()
    page.wait_for_selector("dialog", state="detached")
    assert page.locator(".card").count() == 2 and page.title() != "ran"


def test_the_page_decodes_as_the_model_does_and_keeps_nothing_out_of_sight(
    page, port, scenes, tmp_path
):
    first, second = sorted(scenes.glob("vqax/images/*"))[:2]
    (tmp_path / "notes.png").write_text("No picture.")
    page.goto(f"http://127.0.0.1:{port}/")

    def choose(file):
        with page.expect_file_chooser() as chooser, page.expect_response("**/picture"):
            page.click(".choose")
            chooser.value.set_files(file)
        page.wait_for_selector("#ask:enabled")

    def ask():
        page.click("#ask")
        page.wait_for_selector("#answer, #error:not(:empty)")
        return page.inner_text("#error") or page.inner_text("#result")

    choose(first)
    page.select_option("#task", "vcr")
    page.fill("#text", "What colour is person0?")
    page.fill("#choices", "red.\ngreen.\nblue.\nyellow.")
    page.click("#typed")
    plain = ask()
    assert not page.locator("#result dt").count() and not page.is_visible("#context")
    page.click("summary")
    page.check("#rank_answers")
    assert ask() and page.locator("#result dt").count() == 4
    page.fill("#given", "purple")
    assert "red. / green." in ask() and "answer0" not in ask()
    page.fill("#given", "green")
    assert "You gave this answer" in ask() and page.inner_text("#answer") == "green."
    page.fill("#beams", "99")
    assert "Beams" in ask()
    page.click("summary")
    page.wait_for_selector("#error:empty", state="attached")
    assert ask() == plain
    page.click("summary")
    page.fill("#given", "green")
    page.fill("#boxes input >> nth=2", "5000")
    assert "outside the picture" in ask()
    choose(tmp_path / "notes.png")
    assert page.is_visible("#photo") and page.locator(".tag").count() == 1
    choose(second)
    assert page.input_value("#given") == "" and not page.locator(".tag").count()


def caution_on_the_page(page, model, log, tasks):
    port = free_port()
    with started("ofax", "serve", "--model", model, f"--port={port}", log=log):
        wait_until(lambda: listening(port))
        page.goto(f"http://127.0.0.1:{port}/")
        shown = []
        for task in tasks:
            page.select_option("#task", task)
            shown.append(" ".join(page.locator("#caution:visible").all_inner_texts()))
        return shown


def test_the_page_says_that_a_model_is_untuned(page, tmp_path):
    (shown,) = caution_on_the_page(page, "nano", tmp_path / "log", ["vqax"])

    assert "has not trained this model" in shown


def test_whoever_asks_is_told_where_a_model_only_guesses(page, trained, scenes, tmp_path, capsys):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    notes, tensors = model_notes(folder), read_tensors(folder / WEIGHTS)
    for task, lead, verdict in (("vqax", -2.0, "no_better"), ("esnlive", 40.0, "ahead")):
        found = {"accuracy": 50.0, "lead": lead, "ahead": lead > 0, "verdict": verdict}
        notes["validation"]["tasks"][task]["guess"] |= found | {"questions": []}
    write_tensors(folder / WEIGHTS, tensors.items(), len(tensors), notes)
    told = "no better than guessing for vqax (48.0% right against 50.0%)"
    model, picture = library.load(folder), next(scenes.glob("vqax/images/*"))

    guessing, able = caution_on_the_page(page, folder, tmp_path / "log", ["vqax", "esnlive"])

    assert told in guessing and not able
    model.ask(picture, "It is red.", task="esnlive")
    assert "guessing" not in capsys.readouterr().err
    model.ask_many([{"image": picture, "question": "What is it?"}] * 2, task="vqax")
    assert capsys.readouterr().err.count(told) == 1
