"""A user's function is a metric wherever metrics are taken."""

import json

import numpy as np
import pytest

import ofax as library
from ofax.evaluation.predictions import write_predictions
from tests.helpers import ofax, scored_row

CODE = "def words(example, prediction):\n    return len(prediction.explanation.split())\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Row n has n words, or twice as many, and no reference. The first 20 of 30 are right."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_measures.py").write_text(CODE)
    for name, times in (("a", 1), ("b", 2)):
        rows = [
            scored_row(str(n), "mine", "xy"[n >= 20], "w " * n * times, {"x": 1}, ())
            for n in range(30)
        ]
        write_predictions(tmp_path / f"{name}.jsonl", rows)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    "metric", ["my_measures.py:words", "my_measures:words", "the function itself"]
)
def test_it_is_the_rows_mean_in_each_view_with_an_interval(metric):
    if metric == "the function itself":
        exec(CODE, names := {})
        metric = names["words"]

    found = library.score("a.jsonl", metrics=[metric])["tasks"]["mine"]

    views = [found[view]["words"] for view in ("filtered", "unfiltered", "scaled")]
    assert views == pytest.approx([9.5, 14.5, 14.5 * 2 / 3])
    half = 1.96 * np.std(range(30)) / 30**0.5
    assert found["intervals"]["unfiltered"]["words"] == pytest.approx(
        [14.5 - half, 14.5 + half], abs=0.4
    )


@pytest.mark.usefixtures("files")
def test_compare_and_table_take_it(capsys):
    own = ("--metrics", "my_measures.py:words")

    assert ofax("compare", "a.jsonl", "b.jsonl", *own, "--json") == 0
    found = json.loads(capsys.readouterr().out)["tasks"]["mine"]
    assert found["unfiltered"]["words"]["difference"] == pytest.approx(14.5)
    assert found["both_right"]["words"]["second"] == pytest.approx(19)
    assert ofax("compare", "a.jsonl", "b.jsonl", *own) == 0 and "+14.5 [" in capsys.readouterr().out
    assert ofax("table", "both=a.jsonl,b.jsonl", *own) == 0
    assert "14.25 ± 6.718" in capsys.readouterr().out
    assert (
        library.table({"a": "a.jsonl"}, metrics=own[1:])["a"]["mine"]["filtered"]["words"]["mean"]
        == 9.5
    )


@pytest.mark.usefixtures("files")
def test_a_mistake_in_it_names_the_row():
    with pytest.raises(library.OfaxError, match=r"ZeroDivisionError.* on the mine example 0"):
        library.score("a.jsonl", metrics=[lambda example, _: 1 / int(example.id)])
    with pytest.raises(library.OfaxError, match="has no function word"):
        library.score("a.jsonl", metrics=["my_measures.py:word"])


def test_evaluate_gives_it_the_picture_and_reports_it(trained, shards, tmp_path):
    def has_picture(example, _prediction):
        return example.image[1:4] == b"PNG" or example.image[:2] == b"\xff\xd8"

    where = {"data": shards, "metrics": [has_picture]}
    evaluated = library.evaluate(model=trained, task="vqax", split="test", out=tmp_path, **where)

    for scores in (evaluated, library.score(tmp_path, **where)):
        assert scores["tasks"]["vqax"]["unfiltered"]["has_picture"] == 1
    assert "has_picture" in (tmp_path / "report.html").read_text()


def test_an_audit_runs_from_python(shards):
    assert library.audit("data", data=shards, task="vqax")["tasks"]["vqax"]["train"]["rows"] == 40
