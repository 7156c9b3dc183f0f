"""A model knows how it was asked in training, and every door asks it so."""

import base64
import csv
import json
import math
import random
import re
import shutil
import textwrap
import urllib.error
import urllib.request

import openai
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ofax
from ofax.models.store import model_notes
from ofax.models.tensors import WEIGHTS, read_tensors, write_tensors
from tests import helpers, planted
from tests.helpers import MARKUP, free_port, lines, listening, started, wait_until

pytestmark = pytest.mark.xdist_group("taught")

AFTER, SAME, BOX = "What is after?", f"Is it the same? {MARKUP} /a/b", "What is in the box?"
CHOICES = {AFTER: list(planted.COLOURS), SAME: ["same", "changed"]}


def _train(folder):
    """Two tasks. One has two columns of pictures and choices; the other a column of notes."""
    rng, pairs, notes = random.Random(0), [], []
    (folder / "photos").mkdir()
    for number in range(60):
        colours = {name: rng.choice(planted.COLOURS) for name in ("Before", "After", "photo")}
        files = {name: f"{name}{number}.png" for name in colours}
        for name, colour in colours.items():
            (folder / "photos" / files[name]).write_bytes(planted.drawn(colour, rng))
        split = {"split": "val" if number < 20 else "train", "explanation": "it looks so"}
        same = "same" if colours["Before"] == colours["After"] else "changed"
        for question, answer in ((AFTER, colours["After"]), (SAME, same)):
            asked = {"prompt": question, "choices": CHOICES[question], "answer": answer}
            pairs.append({"Before": files["Before"], "After": files["After"], **asked, **split})
        note = f"it is {colours['After']}."
        asked = {"question": BOX, "note": note, "answer": colours["After"]}
        notes.append({"photo": files["photo"], "mask": files["After"], **asked, **split})
    where = {"images": folder / "photos", "out": folder / "shards"}
    columns = {"image": ["Before", "After"], "question": "prompt"}
    ofax.shard(task="pairs", source=pairs, column=columns, **where)
    ofax.shard(
        task="notes", source=notes, column={"context": "note"}, ignore_column=["mask"], **where
    )
    how = helpers.QUICK | {"task": "pairs,notes", "max_steps": 60, "eval_every": 60, "lr": 3e-3}
    how |= {"rotate_choices": True, "beams": 2, "max_new_tokens": 12}
    ofax.train(**how, data=folder / "shards", out=folder / "run")


@pytest.fixture(scope="module")
def folder(once, _empty_store):
    return once("taught", lambda folder: (shutil.copy(_empty_store, folder), _train(folder)))


@pytest.fixture(scope="module")
def model(folder):
    return ofax.load(folder / "run")


@pytest.fixture(scope="module")
def address(folder):
    port = free_port()
    with started("ofax", "serve", "--model", folder / "run", f"--port={port}", log=folder / "log"):
        wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def registered(folder):
    import mlflow

    from ofax.tracking.store import as_global_store

    version = ofax.register(folder / "run", name="taught")
    with as_global_store(f"sqlite:///{folder}/mlflow.db"):
        return mlflow.pyfunc.load_model(version.uri)


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def post(address, body, route="predict"):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/{route}", json.dumps(body).encode(), headers)
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as refusal:
        return {"status": refusal.code, **json.load(refusal)}


def chat(address, files, text, earlier=(), **extra):
    urls = [{"url": f"data:image/png;base64,{encoded(file)}"} for file in files]
    parts = [
        *({"type": "image_url", "image_url": url} for url in urls),
        {"type": "text", "text": text},
    ]
    return openai.OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions.create(
        model="any", messages=[*earlier, {"role": "user", "content": parts}], extra_body=extra
    )


def pair(folder, number=0):
    return [folder / f"photos/{name}{number}.png" for name in ("Before", "After")]


def on_the_page(page):
    page.click("#ask")
    page.wait_for_selector("#answer, #error:not(:empty)")
    return page.inner_text("#error") or page.inner_text("#result")


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    number=st.integers(0, 19),
    question=st.sampled_from([AFTER, SAME, BOX]),
    typed=st.sampled_from([str, str.upper, lambda text: f" {text.lower().rstrip('?')}"]),
    labelled=st.booleans(),
)
def test_one_bare_row_gets_the_same_answer_and_confidence_from_every_door(
    number,
    question,
    typed,
    labelled,
    folder,
    model,
    address,
    registered,
    page,
    tmp_path_factory,
    capsys,
):
    text, scratch, photos = typed(question), tmp_path_factory.mktemp("door"), folder / "photos"
    if question == BOX:
        task, names, cells = "notes", ["photo"], {"question": text, "note": f"it is {number}."}
    else:
        task, names, cells = "pairs", ["Before", "After"], {"prompt": text}
    files = [photos / f"{name}{number}.png" for name in names]
    context = cells.get("note")
    row = {name: file.name for name, file in zip(names, files, strict=True)} | cells
    row |= {"answer": "no such answer"} if labelled else {}
    sent = row | {name: encoded(file) for name, file in zip(names, files, strict=True)}
    in_full = {
        "task": task,
        "choices": CHOICES.get(question, ()),
        "rotate_choices": True,
        "beams": 2,
    }
    expected = model.ask(files, question, context=context, **in_full)

    def by_command():
        flags = [f"--image={file}" for file in files] + [f"--context={context}"] * bool(context)
        capsys.readouterr()
        assert (
            helpers.ofax("predict", "--model", folder / "run", f"--text={text}", *flags, "--json")
            == 0
        )
        return json.loads(capsys.readouterr().out)

    def by_table():
        pd.DataFrame([row]).to_csv(scratch / "rows.csv", index=False)
        where = ("--input", scratch / "rows.csv", "--images", photos, "--out", scratch / "a.jsonl")
        assert helpers.ofax("predict", "--model", folder / "run", *where) == 0
        (written,) = lines(scratch / "a.jsonl")
        return written | {"answer": written["predicted_answer"]}

    def by_address():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENAI_BASE_URL", f"{address}/v1")
            return ofax.load("openai:any").ask_many([row], images=photos)[0].as_json()

    doors = {
        "command": by_command,
        "table": by_table,
        "ask": lambda: model.ask(files, text, context=context).as_json(),
        "ask_many": lambda: model.ask_many([row], images=photos)[0].as_json(),
        "/predict": lambda: post(address, sent | {"answer": None}),
        "/v1/chat": lambda: chat(address, files, text, context=context).to_dict(),
        "openai:": by_address,
        "MLflow": lambda: registered.predict(pd.DataFrame([sent])).iloc[0].to_dict(),
    }
    for name, door in doors.items():
        said = door()
        assert (said["answer"], bool(said.get("needs_review"))) == (expected.answer, False), name
        assert said["confidence"] == pytest.approx(expected.confidence, abs=1e-5), name
    page.goto(address)
    page.select_option("#task", task)
    page.set_input_files("#file", files)
    page.get_by_label(question).check()
    if context:
        page.fill("#context", context)
    assert f"{100 * expected.confidence:.1f}% likely" in on_the_page(page)
    assert page.inner_text("#answer") == expected.answer and page.title() != "ran"


def test_it_answers_its_val_rows_as_validation_did(folder, tmp_path):
    where = {"data": folder / "shards", "task": "pairs,notes", "split": "val", "out": tmp_path}

    scores = ofax.evaluate(model=folder / "run", **where, metrics=[])

    validated = lines(folder / "run/validation.jsonl")[-1]["tasks"]
    assert scores["decoding"] == "ranked answers, rotated choices, 2 beams"
    for task in ("pairs", "notes"):
        assert scores["tasks"][task]["accuracy"] == pytest.approx(validated[task]["accuracy"])


def test_a_row_with_too_few_pictures_is_refused_at_every_door(folder, model, address, registered):
    first, _ = pair(folder)
    told = r"needs 2 pictures \(Before, After\), and got 1"

    with pytest.raises(ofax.OfaxError, match=told):
        model.ask(first, AFTER)
    with pytest.raises(ofax.OfaxError, match=told):
        model.ask_many([{"image": first, "question": AFTER}])
    with pytest.raises(Exception, match=told):
        registered.predict(pd.DataFrame([{"Before": encoded(first), "After": None, "text": AFTER}]))
    assert "blank before" in post(address, {"After": encoded(first), "text": AFTER})["error"]
    with pytest.raises(openai.BadRequestError, match=told):
        chat(address, [first], AFTER)
    assert re.search(told, post(address, {"image": encoded(first), "text": AFTER})["error"])


def test_the_hint_for_a_renamed_picture_names_only_columns_that_the_table_has(folder, model):
    row = {"Before": "Before0.png", "Later": "After0.png", "prompt": AFTER}
    where = {"images": folder / "photos"}

    with pytest.raises(ofax.OfaxError, match=re.escape('{"image": ["Before", "Later"]}')):
        model.ask_many([row], **where)

    (said,) = model.ask_many([row], **where, column={"image": ["Before", "Later"]})
    assert said == model.ask(pair(folder), AFTER)


def test_an_unfamiliar_question_needs_review_and_says_why(folder, model, address, registered, page):
    files, text = pair(folder), "Is this leukaemia?"
    body = {"image": list(map(encoded, files)), "text": text, "task": "pairs"}

    replies = [
        model.ask(files, text, task="pairs", min_confidence=0).as_json(),
        post(address, body),
        chat(address, files, text, task="pairs").to_dict(),
        registered.predict(pd.DataFrame([body])).iloc[0].to_dict(),
    ]

    for said in replies:
        assert said["needs_review"] and AFTER in said["unfamiliar"]
    assert "Needs review" in replies[2]["choices"][0]["message"]["content"]
    assert "several tasks" in post(address, body | {"task": None})["error"]
    page.goto(address)
    page.set_input_files("#file", files)
    page.get_by_label("Another").check()
    page.fill("#text", text)
    assert "not trained on this question" in on_the_page(page)


def test_the_server_names_its_questions_and_never_echoes_a_rows_answer(folder, address):
    body = {"image": list(map(encoded, pair(folder))), "text": AFTER}
    health = json.load(urllib.request.urlopen(f"{address}/health"))

    listed = health["lessons"]["pairs"]["questions"]
    assert {each["question"]: each["choices"] for each in listed} == CHOICES
    refused = post(address, body | {"answer": "red"})
    assert refused["status"] == 400 and "given_answer" in refused["error"]
    assert post(address, body | {"given_answer": "green"})["answer"] == "green"


def test_what_the_model_never_read_changes_no_answer(folder, model, address):
    files = pair(folder)
    bare = model.ask(files, AFTER)
    earlier = [{"role": "user", "content": SAME}, {"role": "assistant", "content": "changed"}]

    posted = post(address, {"image": list(map(encoded, files)), "text": AFTER, "context": "blue"})
    (row,) = model.ask_many([{"image": files, "question": AFTER, "context": "blue"}])

    assert row == bare and posted["ignored"] == ["context"]
    for confidence in (posted["confidence"], chat(address, files, AFTER, earlier).confidence):
        assert confidence == pytest.approx(bare.confidence, abs=1e-5)
    assert "context" in model.ask(files, AFTER, context="blue").unfamiliar


@pytest.mark.parametrize("field", ["instruction", "context", "given_answer", "choices", "boxes"])
def test_a_blank_cell_is_no_cell_at_any_door(folder, model, address, field):
    files = pair(folder)
    bare = model.ask(files, AFTER)

    replies = [
        post(address, {"image": list(map(encoded, files)), "text": AFTER, field: ""}),
        chat(address, files, AFTER, **{field: ""}).to_dict(),
        model.ask_many([{"image": files, "question": AFTER, field: ""}])[0].as_json(),
    ]
    if field in ("instruction", "context"):
        replies += (model.ask(files, AFTER, **{field: blank}).as_json() for blank in ("", math.nan))

    for said in replies:
        assert said["confidence"] == pytest.approx(bare.confidence, abs=1e-5)
        assert said["answer"] == bare.answer and "needs_review" not in said


def test_a_table_of_pictures_gets_each_question_and_can_be_sharded_again(folder, tmp_path):
    (tmp_path / "new.csv").write_text("before,after\nBefore30.png,After31.png\n")
    where = ("--input", tmp_path / "new.csv", "--images", folder / "photos", "--task=pairs")

    assert (
        helpers.ofax("predict", "--model", folder / "run", *where, "--out", tmp_path / "a.csv") == 0
    )

    with (tmp_path / "a.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["question"]: json.loads(row["choices"]) for row in rows} == CHOICES
    pd.DataFrame(rows).assign(answer=lambda t: t.predicted_answer).to_csv(
        tmp_path / "b.csv", index=False
    )
    data = shutil.copytree(folder / "shards", tmp_path / "shards")
    added = ofax.shard(
        task="pairs", source=tmp_path / "b.csv", images=folder / "photos", out=data, add=True
    )
    assert added.readings["pairs"].growth.added == 2


def test_score_reads_what_predict_wrote_under_the_users_own_columns(folder, tmp_path):
    cells = [{"Before": f"Before{n}.png", "After": f"After{n}.png"} for n in range(20)]
    pd.DataFrame(row | {"prompt": q} for row in cells for q in CHOICES).to_csv(tmp_path / "a.csv")
    where = (
        "--input",
        tmp_path / "a.csv",
        "--images",
        folder / "photos",
        "--out",
        tmp_path / "b.csv",
    )
    assert helpers.ofax("predict", "--model", folder / "run", *where) == 0

    found = ofax.score(tmp_path / "b.csv", data=folder / "shards", metrics=[])["tasks"]["pairs"]
    alone = pd.read_csv(tmp_path / "b.csv").assign(answer=["red", "same"] * 20)

    validated = lines(folder / "run/validation.jsonl")[-1]["tasks"]["pairs"]
    assert found["accuracy"] == pytest.approx(validated["accuracy"])
    guess = ofax.score(alone, metrics=[])["tasks"]["table"]["guess"]
    assert {each["question"] for each in guess["questions"]} == set(CHOICES)


def test_a_folder_of_pictures_gets_the_models_questions_or_the_given_one(folder, tmp_path, capsys):
    photos = tmp_path / "photos"
    (photos / "day 2").mkdir(parents=True)
    for name in ("b.PNG", "day 2/a.png", ".hidden.png"):
        shutil.copy(pair(folder)[0], photos / name)
    (photos / "notes.txt").write_text("No table.")

    def predict(name, *flags):
        where = ("--input", photos, "--out", photos / name)
        return helpers.ofax("predict", "--model", folder / "run", *where, *flags)

    assert predict("own.jsonl", "--task=notes", "--context=it is red.") == 0
    assert predict("again.jsonl", "--task=notes") == 0
    assert predict("other.jsonl", "--task=notes", "--text=Is it wet?") == 0
    assert predict("pairs.jsonl", "--task=pairs") == 1

    own, again, other = (lines(photos / f"{name}.jsonl") for name in ("own", "again", "other"))
    assert [(row["image"], row["question"]) for row in own] == [
        ("b.PNG", BOX),
        ("day 2/a.png", BOX),
    ]
    assert "needs_review" not in own[0] and "context" in again[0]["unfamiliar"]
    assert [(row["question"], row["needs_review"]) for row in other] == [("Is it wet?", True)] * 2
    assert "b.PNG: This model needs 2 pictures" in capsys.readouterr().err


def test_an_exports_card_runs_and_names_all_that_it_takes(
    folder, model, tmp_path, monkeypatch, capsys
):
    export = ofax.export(folder / "run", out=tmp_path / "export")
    card = (export / "README.md").read_text()
    for name, file in zip(("photo.jpg", "photo2.jpg"), pair(folder), strict=True):
        shutil.copy(file, export / name)
    monkeypatch.chdir(export)
    capsys.readouterr()

    exec(textwrap.dedent(card.rpartition("builds the prompt:")[2]), {})

    assert capsys.readouterr().out.strip() == model.ask(pair(folder), SAME).text
    for words in (f"{AFTER} choices: red; green", BOX, "Before, After", "note", "2 beams"):
        assert words in card


def test_a_model_without_these_notes_is_asked_as_it_always_was(folder, tmp_path):
    old = shutil.copytree(folder / "run/model", tmp_path / "old")
    notes = {k: v for k, v in model_notes(old).items() if k not in ("lessons", "decoding")}
    tensors = read_tensors(old / WEIGHTS)
    write_tensors(old / WEIGHTS, tensors.items(), len(tensors), notes)

    said = ofax.load(old).ask(pair(folder)[0], "Is this leukaemia?", task="pairs")

    assert (said.needs_review, said.probabilities) == (None, None)


@pytest.mark.parametrize("width", [1200, 375])
def test_the_page_has_a_named_slot_for_each_picture(folder, address, page, width):
    files = pair(folder)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(address)

    def drop(*dropped):
        make = """files => { const data = new DataTransfer();
            for (const [name, all] of files) data.items.add(new File([new Uint8Array(all)], name));
            return data; }"""
        data = page.evaluate_handle(
            make, [[file.name, list(file.read_bytes())] for file in dropped]
        )
        page.dispatch_event("h1", "drop", {"dataTransfer": data})
        page.wait_for_selector("#ask:enabled")
        return page.locator(".chosen:visible").all_inner_texts()

    page.wait_for_selector("#ask")
    assert page.locator(".name:visible").all_inner_texts() == ["Before", "After"]
    assert not page.is_visible("#context") and not page.is_visible("#choices")
    assert drop(*files) == ["Before0.png", "After0.png"]
    page.get_by_label("Remove Before").click()
    assert on_the_page(page) == 'Choose a file for "Before" first.'
    assert drop(files[1]) == ["After0.png"] * 2
    assert drop(*files, files[0]) == ["After0.png"] * 2 and "those are 3" in page.inner_text(
        "#error"
    )
    plain = on_the_page(page)
    page.select_option("#task", "notes")
    assert page.locator(".name:visible").all_inner_texts() == ["Picture"]
    page.fill("#context", "it is blue.")
    page.select_option("#task", "pairs")
    assert on_the_page(page) == plain
    assert page.evaluate("document.documentElement.scrollWidth") <= width
