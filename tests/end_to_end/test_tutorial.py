"""The manual's code runs: from a wheel, outside the checkout, in a real Jupyter kernel."""

import itertools
import re
import shutil

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import ofax
from datasets_wds.stream import stream
from ofax.cli.keywords import keywords
from ofax.cli.reference import reference
from ofax.jobs.splits import Selection
from tests.helpers import ROOT, environment, free_port, listening, run, started, wait_until

BEFORE = """
import gc, logging, os, signal

def state():
    loggers = [logging.getLogger(name) for name in ("", "ofax")]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return [(each.level, each.propagate, each.handlers[:]) for each in loggers], handlers

before = state(), gc.get_threshold()
"""
AFTER = """
assert "/wheel/" in ofax.__file__
assert (state(), gc.get_threshold()) == before and "RANK" not in os.environ
assert scores["tasks"]["welds"]["accuracy"] >= 90
assert said.text == reply["text"] == "no because a crack runs across it"
assert sum(found["rows"] for found in checked["by"]["line"].values()) == 20
assert new.needs_review == (new.confidence < threshold)
"""


@pytest.mark.long
def test_the_tutorial_takes_a_table_to_a_served_model(tmp_path, runs):
    run(
        "python", "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    ).check_returncode()
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "wheel", "zip")
    outside, port = {"PYTHONPATH": str(tmp_path / "wheel")}, free_port()
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(port))
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    *first, request, last = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    cells = list(map(nbformat.v4.new_code_cell, [BEFORE, *first, request, last, AFTER]))
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=400)

    with client.setup_kernel(cwd=str(tmp_path), env=environment(**outside)):
        for index, cell in enumerate(cells[:-3]):
            client.execute_cell(cell, index)
        with started(*command.split(), log=runs / "log", cwd=tmp_path, **outside) as server:
            wait_until(lambda: listening(port) or server.poll() is not None)
            for index in (-3, -2, -1):
                client.execute_cell(cells[index], len(cells) + index)

    shown = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert "training: 100%" in shown and "{'train': 160, 'val': 20, 'test': 20}" in shown
    assert "mlflow ui --backend-store-uri" in shown
    for noise in ("UNEXPECTED", "collect2", "/ld:", "[WARNING]"):
        assert noise not in shown
    pages = [o.get("data", {}).get("text/html", "") for cell in cells for o in cell.outputs]
    assert any("Plot: Validation accuracy" in page and "finished" in page for page in pages)


@pytest.mark.slow
def test_the_readmes_lines_teach_a_model_to_give_reasons_from_24_rows(
    sample, tmp_path, monkeypatch
):
    data = ofax.shard(task="vqax", source=sample / "data/evil-mini/vqax", out=tmp_path / "all")
    splits = Selection(data, "vqax").open()
    rows = list(itertools.islice(stream(splits["vqax", "train"]), 24))
    new = list({e.image: e for e in stream(splits["vqax", "test"])}.values())[:8]
    for example in rows:
        (tmp_path / f"{example.id}.jpg").write_bytes(example.image)
    cells = [(f"{e.id}.jpg", e.question, e.best_answer, e.explanations[0]) for e in rows]
    table = pd.DataFrame(cells, columns=["image", "question", "answer", "reason"])
    table.to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "photo.jpg").write_bytes(new[0].image)
    monkeypatch.chdir(tmp_path)
    names = {}

    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)

    model = ofax.load(names["run"].model)
    said = [model.ask(example.image, example.question) for example in new]
    print(*(prediction.text for prediction in said), sep="\n")
    assert sum(len(prediction.explanation.split()) >= 2 for prediction in said) >= 7


def test_the_reference_of_commands_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference() + "\n", "Run `make docs`."
    assert (ROOT / "ofax/keywords.py").read_text() == keywords(), "Run `make docs`."


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, (page, file, anchor)
