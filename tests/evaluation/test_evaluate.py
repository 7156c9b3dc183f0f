"""`ofax evaluate` gives each example once, on any number of ranks, and loses no prediction."""

import json
import shutil

import pytest

from ofax.jobs import generating
from ofax.predict import Predictor
from ofax.records import Target
from ofax.tasks import COMBINED, get_task
from sharding.writer import shard_task
from tests.helpers import SAMPLES, flags, lines, ofax, run, settings
from trainer.data import open_data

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


@pytest.mark.long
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

    def counting(self, examples):
        if len(seen) == 2:
            seen.append(0)
            raise KeyboardInterrupt
        seen.append(len(examples))
        return predict(self, examples)

    monkeypatch.setattr(Predictor, "predict", counting)
    monkeypatch.setattr(generating, "score", lambda *_, **__: 1 / 0)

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


def test_an_evaluation_goes_on_over_shards_of_another_size(
    trained, scenes, shards, alone, tmp_path
):
    out = shutil.copytree(alone, tmp_path / "out")
    rows = (out / "predictions.jsonl").read_text().splitlines()
    (out / "predictions.jsonl").unlink()
    (out / ".parts").mkdir()
    (out / ".parts/vqax-0.jsonl").write_text("\n".join(rows[:6]))  # The first small shard's.
    for task in COMBINED:
        shard_task(task, scenes / task, tmp_path / "shards")

    assert ofax(*command(trained, tmp_path / "shards", out)) == 0

    assert lines(out / "predictions.jsonl") == [  # Other batches round otherwise.
        {**row, "confidence": pytest.approx(row["confidence"], rel=1e-4)}
        for row in lines(alone / "predictions.jsonl")
    ]


@pytest.mark.parametrize("name", ["scores.json", "evaluation.json"])
def test_a_later_releases_results_are_refused(trained, shards, alone, tmp_path, capsys, name):
    out = shutil.copytree(alone, tmp_path / "out")
    (out / name).write_text(
        json.dumps({**json.loads((out / name).read_text()), "format_version": 2})
    )

    assert ofax(*command(trained, shards, out)) == 1
    assert ofax("compare", out, alone, "--metrics") == 1

    assert f"{name} has format version 2" in capsys.readouterr().err


def test_rows_without_labels_are_predicted_and_can_be_joined_to_their_table(runs, capsys):
    source = SAMPLES / "cases/partly-labelled/rows.csv"
    assert ofax("shard", "--task=mine", "--source", source, "--out", runs / "data") == 0
    train = open_data(settings(runs / "data", None, task="mine")).train["mine"]
    capsys.readouterr()

    assert (
        ofax(
            "train",
            *flags(runs / "data", runs / "a", task="mine", max_new_tokens=4),
            "--test",
            "--json",
        )
        == 0
    )

    targets = {e.id: get_task("mine").target(e) for e in (train[0], train[1])}
    assert targets == {
        "7": Target("yes", "it has no corners", points=True),
        "8": Target("yes", "", points=True),
    }
    scores = json.loads(capsys.readouterr().out)["scores"]["tasks"]["mine"]
    assert (scores["rows"], scores["unlabelled"], scores["accuracy"]) == (0, 1, None)
    assert (
        ofax(
            "train",
            *flags(runs / "data", runs / "a", task="mine", max_new_tokens=4),
            "--test",
            "--json",
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["scores"]["tasks"]["mine"] == scores
    (row,) = lines(runs / "a/eval/mine-test/predictions.jsonl")
    assert (row["id"], row["question"], row["file"]) == ("9", "Is it large?", "a.png")
    assert row["columns"]["category"] == "size"


def test_outputs_that_reach_the_limit_are_counted_and_the_limit_can_be_raised(
    trained, shards, tmp_path, capsys
):
    def cut(limit):
        out = tmp_path / str(limit)
        assert ofax(*command(trained, shards, out, "val"), "--max-new-tokens", limit) == 0
        return sum(row.get("cut", False) for row in lines(out / "predictions.jsonl"))

    assert cut(300) == 0 and "cut off" not in capsys.readouterr().err
    count = cut(2)
    assert count > 15 and f"{count} output(s) were cut off at 2 tokens" in capsys.readouterr().err


def test_scoring_a_limited_evaluation_again_still_says_so(trained, shards, tmp_path, capsys):
    assert ofax(*command(trained, shards, tmp_path, "val"), "--limit=2") == 0
    capsys.readouterr()

    assert ofax("score", tmp_path, "--metrics") == 0

    assert "on each task's first 2 rows" in capsys.readouterr().out
