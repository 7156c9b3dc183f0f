"""A model that was trained to point gives one box through every door, for a turned photo."""

import base64
import json
import re
import shutil
import urllib.request

import pandas as pd
import pytest
from PIL import Image, ImageDraw

import ofax
from benchmarks.spots import spots
from datasets_wds.stream import stream
from ofax.evaluation.metrics.boxes import match
from ofax.jobs.splits import Selection
from ofax.tracking.store import connect
from tests import helpers
from tests.helpers import free_port, lines, listening, started, wait_until

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("pointing")]
QUESTION = "What colour is the spot?"
SPOT = [480, 900, 840, 1260]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, _empty_store):
    """A fifth of its rows have unknown boxes."""
    folder = tmp_path_factory.mktemp("pointing")
    shutil.copy(_empty_store, folder)
    rows = spots(folder / "photos")
    for row in rows[::5]:
        del row["evidence"]
    data = ofax.shard(task="mine", source=rows, images=folder / "photos", out=folder / "shards")
    how = {"max_steps": 900, "eval_every": 900}
    ofax.train(task="mine", data=data, model="nano", out=folder / "run", **how)
    upright = Image.new("RGB", (960, 1440), (50, 50, 50))
    ImageDraw.Draw(upright).ellipse(SPOT, "red")
    exif = Image.Exif()
    exif[274] = 6
    upright.rotate(90, expand=True).save(folder / "phone.jpg", exif=exif)
    return folder


@pytest.fixture(scope="module")
def said(folder):
    return ofax.load(folder / "run").ask(folder / "phone.jpg", QUESTION)


@pytest.fixture(scope="module")
def address(folder):
    port = free_port()
    with started("ofax", "serve", "--model", folder / "run", "--port", port, log=folder / "log"):
        wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


def drawn_box(page, picture, box, width):
    outer, inner = (page.locator(each).first.bounding_box() for each in (picture, box))
    left, top = inner["x"] - outer["x"], inner["y"] - outer["y"]
    corners = left, top, left + inner["width"], top + inner["height"]
    return [x * width / outer["width"] for x in corners]


def test_it_finds_the_spot_in_a_turned_photo_and_a_notebook_draws_it(said, page):
    assert said.text == "red because the spot is red"
    assert match(said.evidence, {"spot": [SPOT]}).found == 1

    page.set_content(said._repr_html_())

    assert [drawn_box(page, "img", ".evidence", 960)] == [
        pytest.approx(box, abs=4) for box in said.evidence["spot"]
    ]


def test_the_server_its_page_and_its_clients_give_that_box(
    folder, said, address, page, monkeypatch
):
    def post(route, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(address + route, json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    picture = base64.b64encode((folder / "phone.jpg").read_bytes()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{picture}"}},
        {"type": "text", "text": QUESTION},
    ]
    chat = post("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})
    assert post("/predict", {"image": picture, "text": QUESTION})["evidence"] == said.evidence
    assert (chat["evidence"], chat["choices"][0]["message"]["content"]) == (
        said.evidence,
        said.text,
    )

    monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
    sent_smaller = ofax.load("openai:run", max_pixels=40_000).ask(folder / "phone.jpg", QUESTION)
    assert match(sent_smaller.evidence, {"spot": [SPOT]}).found == 1

    page.goto(address)
    page.set_input_files("#file", folder / "phone.jpg")
    page.wait_for_selector("#photo")
    page.click("#ask")
    page.wait_for_selector("#evidence .box")
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    drawn = drawn_box(page, "#evidence img", "#evidence .box", 960)
    assert drawn == pytest.approx(said.evidence["spot"][0], abs=6)
    assert page.inner_text("#explanation mark") == "spot"


def test_a_table_a_registered_model_and_an_export_give_that_box(folder, said, tmp_path):
    import mlflow

    row = {"image": str(folder / "phone.jpg"), "question": QUESTION}
    pd.DataFrame([row]).to_csv(tmp_path / "in.csv", index=False)
    how = ("--input", tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    assert helpers.ofax("predict", "--model", folder / "run", *how) == 0
    assert json.loads(pd.read_csv(tmp_path / "out.csv").predicted_evidence[0]) == said.evidence

    ofax.register(folder / "run", name="spots")
    store = connect(f"sqlite:///{folder}/mlflow.db")
    model = mlflow.pyfunc.load_model(store.get_model_version_download_uri("spots", "1"))
    asked = pd.DataFrame([row | {"image": (folder / "phone.jpg").read_bytes()}])
    assert json.loads(model.predict(asked).evidence[0]) == said.evidence

    ofax.export(model=folder / "run", out=tmp_path / "export")
    assert ofax.load(tmp_path / "export").ask(row["image"], QUESTION).evidence == said.evidence
    card = (tmp_path / "export/README.md").read_text()
    across = float(re.search(r"right edge would be ([\d.]+)", card)[1])
    left = int(re.search(r"<bin_(\d+)>", card)[1])
    assert 640 * left / across == pytest.approx(64, abs=640 / across)


def test_its_boxes_are_scored_reported_and_audited(folder, page, tmp_path):
    where = {"model": folder / "run", "data": folder / "shards", "task": "mine", "split": "test"}

    found = ofax.evaluate(**where, out=tmp_path, metrics=["pointing", "boxes_found"])
    audit = ofax.audit("faithfulness", **where, out=tmp_path / "audit", examples=40)

    boxes = found["tasks"]["mine"]["boxes"]
    assert boxes["boxes_found"]["value"] >= 85 and boxes["pointing"]["ahead"]
    assert ofax.score(tmp_path, metrics=["pointing"])["tasks"]["mine"]["boxes"] == boxes
    (validation,) = lines(folder / "run/validation.jsonl")
    assert "pointing" in validation["criterion"] and validation["tasks"]["mine"]["pointing"] > 50
    assert "Its answers rest on its boxes." in audit["tasks"]["mine"]["conclusion"]

    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".box.evidence").count() == 24 > page.locator(".box.truth").count() > 0
    page.goto((tmp_path / "audit/faithfulness.html").as_uri())
    assert page.locator("img[alt='With its boxes covered']").count()


def test_it_labels_rows_with_boxes_and_trains_on_the_reward(folder, tmp_path):
    rows = spots(tmp_path / "photos", 12, seed=1)
    bare = [{name: row[name] for name in ("image", "question", "answer")} for row in rows]
    data = ofax.shard(
        task="mine", source=bare, images=tmp_path / "photos", split="train", out=tmp_path / "bare"
    )

    ofax.label(model=folder / "run", data=data, task="mine", out=tmp_path / "labelled")
    how = {"reward": ["pointing"], "max_steps": 2, "eval_every": 0, "batch_size": 4}
    run = ofax.train(
        task="mine", data=folder / "shards", model=folder / "run", out=folder / "rewarded", **how
    )

    (dataset,) = Selection(tmp_path / "labelled").open().values()
    true = {row["image"]: {"spot": [row["evidence"]["spot"]]} for row in rows}
    labelled = [each for each in stream(dataset) if each.model_evidence]
    assert sum(match(each.model_evidence, true[each.file]).found for each in labelled) >= 8
    assert all(each.evidence is None for each in labelled)
    assert 0.3 < run.history[0]["rewards"]["pointing"] < 1
