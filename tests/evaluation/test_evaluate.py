"""`ofax evaluate` gives each example once, on any number of ranks, and loses no prediction."""

import json

import pytest

from ofax.predict import Predictor
from tests.helpers import lines, ofax, run
from trainer import evaluate

pytestmark = pytest.mark.xdist_group("evaluate")


def command(trained, shards, out, split="train"):
    what = ("--model", trained / "model", "--data", shards, "--task", "combined", "--split", split)
    return (
        "evaluate",
        *what,
        f"--out={out}",
        "--precision=fp32",
        "--protocol=paper",
        "--metrics=bleu1",
    )


@pytest.fixture(scope="module")
def alone(trained, shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert ofax(*command(trained, shards, out)) == 0
    return out


def test_two_ranks_give_the_predictions_and_scores_of_one(trained, shards, alone, tmp_path):
    done = run("ofax", *command(trained, shards, tmp_path), "--ranks", 2, "--json")

    assert done.returncode == 0, done.stderr
    rows = lines(tmp_path / "predictions.jsonl")
    assert rows == lines(alone / "predictions.jsonl")
    assert len({row["id"] for row in rows if row["task"] == "vqax"}) == 40
    assert (
        json.loads(done.stdout)["tasks"] == json.loads((alone / "scores.json").read_text())["tasks"]
    )


def test_an_interrupted_evaluation_goes_on_and_predictions_outlast_the_scorer(
    trained, shards, alone, tmp_path, monkeypatch
):
    predict, seen = Predictor.predict, []

    def counting(self, examples, size):
        if len(seen) == 2:
            seen.append(0)
            raise KeyboardInterrupt
        seen.append(len(examples))
        return predict(self, examples, size)

    monkeypatch.setattr(Predictor, "predict", counting)
    monkeypatch.setattr(evaluate, "score", lambda *_: 1 / 0)

    assert ofax(*command(trained, shards, tmp_path)) == 130
    assert not (tmp_path / "predictions.jsonl").exists()
    with pytest.raises(ZeroDivisionError):
        ofax(*command(trained, shards, tmp_path))

    assert lines(tmp_path / "predictions.jsonl") == lines(alone / "predictions.jsonl")
    assert sum(seen) == len(lines(alone / "predictions.jsonl"))


def test_a_folder_with_other_predictions_is_not_overwritten(trained, shards, alone, capsys):
    assert ofax(*command(trained, shards, alone, "val")) == 1
    assert ofax(*command(trained, shards, alone), "--resolution", 48) == 1

    messages = capsys.readouterr().err
    assert "differ from these in data" in messages and "differ from these in model" in messages
