"""The manual's code runs: from a wheel, outside the checkout, in a real Jupyter kernel."""

import re
import shutil

import nbformat
from nbclient import NotebookClient

from ofax.cli.reference import reference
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
"""


def test_the_tutorial_takes_a_table_to_a_served_model(tmp_path, runs):
    run(
        "python", "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    ).check_returncode()
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "wheel", "zip")
    outside, port = {"PYTHONPATH": str(tmp_path / "wheel")}, free_port()
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(port))
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    *first, last = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    cells = list(map(nbformat.v4.new_code_cell, [BEFORE, *first, last, AFTER]))
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=400)

    with client.setup_kernel(cwd=str(tmp_path), env=environment(**outside)):
        for index, cell in enumerate(cells[:-2]):
            client.execute_cell(cell, index)
        with started(*command.split(), log=runs / "log", cwd=tmp_path, **outside) as server:
            wait_until(lambda: listening(port) or server.poll() is not None)
            for index in (-2, -1):
                client.execute_cell(cells[index], len(cells) + index)

    shown = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert "training: 100%" in shown and "{'train': 160, 'val': 20, 'test': 20}" in shown


def test_the_reference_of_commands_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference() + "\n", "Run `make docs`."


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, (page, file, anchor)
