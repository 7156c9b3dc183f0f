"""A reply format, a metric and a prediction's field are each added in one place.

They are added to a copy of the source, as the architecture page shows, and sought at every door.
"""

import base64
import csv
import json
import re
import shutil
import sys
from urllib.request import Request, urlopen

import pytest

from tests import helpers
from tests.helpers import ROOT, flags, lines

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("one-place")]

PACKAGES = ("ofax", "trainer", "tuning", "sharding", "datasets_wds")
QUESTION = "What colour is the shape?"


def insert(path, before, text):
    source = path.read_text()
    assert source.count(before) == 1
    path.write_text(source.replace(before, text + before))


def code_under(heading):
    section = (ROOT / "docs/architecture.md").read_text().partition(f"### {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


class Copy:
    def __init__(self, folder):
        self.folder = folder

    def python(self, *arguments):
        done = helpers.run(sys.executable, *arguments, cwd=self.folder, PYTHONPATH=str(self.folder))
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def ofax(self, *arguments):
        return self.python("-m", "ofax", *arguments)


@pytest.fixture(scope="module")
def copy(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("copy")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(ROOT / "ds_config.json", folder)
    replies, metrics = folder / "ofax/replies", folder / "ofax/evaluation/metrics"

    (replies / "since.py").write_text(code_under("A reply format"))
    insert(replies / "__init__.py", "\n__all__", "from ofax.replies.since import Since\n")
    insert(replies / "__init__.py", "REASON_FIRST)}", "Since(), ")

    (metrics / "length.py").write_text(code_under("A metric"))
    insert(metrics / "__init__.py", "meteor, rouge", "length, ")
    insert(metrics / "__init__.py", "bertscore.METRIC", "length.METRIC, ")

    insert(folder / "ofax/records.py", "    untuned: bool", "    attempts: int = 7\n")

    learnt = {"task": "vqax", "max_steps": 100, "lr": 4e-3, "warmup_steps": 10}
    training = flags(shards, "runs/run", reply_format="since", max_new_tokens=24, **learnt)
    Copy(folder).ofax("train", *training, "--register", "new")
    return Copy(folder)


@pytest.fixture(scope="module")
def picture(scenes):
    return sorted(scenes.glob("vqax/images/*"))[0]


def assert_new(said):
    assert said["explanation"] and said["text"] == f"{said['answer']} since {said['explanation']}"
    assert said["attempts"] == 7


def test_evaluations_and_their_tables_have_them(copy, shards):
    asked = ("--model", "runs/run", "--data", shards, "--task", "vqax", "--split", "test")
    scores = json.loads(copy.ofax("evaluate", *asked, "--out", "eval", "--json"))

    rows = lines(copy.folder / "eval/predictions.jsonl")
    for row in rows:
        assert_new(row)
    words = sum(len(row["explanation"].split()) for row in rows) / len(rows)
    assert scores["tasks"]["vqax"]["unfiltered"]["length"] == pytest.approx(words)
    assert "Words in an explanation" in (copy.folder / "eval/report.html").read_text()
    for command in (("score", "eval"), ("compare", "eval", "eval"), ("table", "one=eval")):
        assert "Length" in copy.ofax(*command, "--metrics", "length")
    assert "ANSWER since EXPLANATION" in (copy.folder / "runs/run/model/README.md").read_text()


def test_a_table_and_python_have_them(copy, picture):
    row = {"image": str(picture), "question": QUESTION}
    (copy.folder / "new.jsonl").write_text(json.dumps(row))
    copy.ofax("predict", "--model", "runs/run", "--input", "new.jsonl", "--out", "said.csv")
    asking = f"ofax.load('runs/run').ask({str(picture)!r}, {QUESTION!r})"

    said = json.loads(copy.python("-c", f"import json, ofax; print(json.dumps(vars({asking})))"))

    assert_new(said)
    (written,) = csv.DictReader((copy.folder / "said.csv").read_text("utf-8-sig").splitlines())
    assert (written["predicted_answer"], written["predicted_attempts"]) == (said["answer"], "7")


def test_the_server_and_a_client_of_it_have_them(copy, picture):
    port = helpers.free_port()
    address = f"http://127.0.0.1:{port}"
    command = (sys.executable, "-m", "ofax", "serve", "--model", "runs/run", "--port", port)
    place = {"cwd": copy.folder, "PYTHONPATH": str(copy.folder)}
    asked = {"text": QUESTION, "image": base64.b64encode(picture.read_bytes()).decode()}
    headers = {"Content-Type": "application/json"}

    with helpers.started(*command, log=copy.folder / "serve.log", **place):
        helpers.wait_until(lambda: helpers.listening(port))
        posted = urlopen(Request(f"{address}/predict", json.dumps(asked).encode(), headers))
        predict = ("predict", "--model", "openai:m", "--image", picture, "--text", QUESTION)
        hosted = helpers.run(
            *command[:3], *predict, "--json", OPENAI_BASE_URL=f"{address}/v1", **place
        )

        assert_new(json.load(posted))
        assert_new(json.loads(hosted.stdout))


def test_the_mlflow_model_has_them(copy, picture):
    row = {"text": [QUESTION], "image": [base64.b64encode(picture.read_bytes()).decode()]}
    script = f"""
import json, mlflow, pandas
mlflow.set_tracking_uri("sqlite:///runs/mlflow.db")
model = mlflow.pyfunc.load_model("models:/new/1")
said = model.predict(pandas.DataFrame({row!r})).to_dict("records")[0]
print(json.dumps([said, model.metadata.get_output_schema().input_names()]))
"""

    said, signature = json.loads(copy.python("-c", script))

    assert said["attempts"] == 7 and "attempts" in signature
    assert said["explanation"] and "since" not in said["answer"]
