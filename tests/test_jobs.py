"""A researcher's everyday needs, from Python and from the command line."""

import csv
import json
from dataclasses import replace

import datasets
import pandas as pd
import pytest

import ofax as library
from datasets_wds.sampler import TemperatureSampler
from ofax.evaluation.predictions import write_predictions
from ofax.jobs import predict
from ofax.predict import Predictor
from ofax.tasks import TASKS
from ofax.tasks.general import General
from tests.helpers import QUICK, changed, ofax, scored_row, settings
from trainer.loop import fit

SHORT = {name: value for name, value in QUICK.items() if name not in ("max_steps", "warmup_steps")}


def test_epochs_set_the_length_each_task_has_its_loss_and_a_finished_run_says_how_to_go_on(
    shards, runs
):
    how = {**SHORT, "task": "vqax,vcr", "batch_size": 16, "data": shards, "out": runs / "a"}

    run = library.train(**how, epochs=1.5)

    stored = json.loads((run.folder / "config.json").read_text())
    assert (run.step, stored["warmup_steps"]) == (8, 1)  # 1.5 x 80 rows, in steps of 16.
    for row in run.history:
        assert (
            min(row["task_loss"].values())
            <= row["loss"] + 1e-9
            <= max(row["task_loss"].values()) + 2e-9
        )
    assert run.history[0]["task_loss"].keys() == {"vqax", "vcr"}
    with pytest.raises(library.OfaxError, match=f'give model="{run.folder}" and a new `out`'):
        library.train(**how, epochs=3)


def test_a_capped_task_gives_its_share_to_the_others():
    sampler = TemperatureSampler({"a": 100, "b": 3000, "c": 6000}, 1e9, 0).capped(2, 9000)

    assert [9000 * sampler.share(task) for task in "abc"] == pytest.approx(
        [200, 4400, 4400], abs=0.1
    )


def test_a_new_task_is_a_class_and_a_line(scenes, runs, monkeypatch):
    class Riddle(General):
        def frame(self, text):
            return f" riddle: {text}"

    monkeypatch.setitem(TASKS, "riddle", Riddle("riddle"))
    pictures = sorted(scenes.glob("vqax/images/*"))[:8]
    rows = [{"image": str(path), "question": "Why?", "answer": "so"} for path in pictures]
    data = library.shard(
        task="riddle", source=datasets.Dataset.from_list(rows), images=scenes, out=runs / "data"
    )

    fit(settings(data.folder, runs / "a", task="riddle", max_steps=1))

    assert "riddle: question" in (runs / "a/model/README.md").read_text()


def test_a_table_is_answered_with_its_columns_kept_and_resumes(
    trained, scenes, tmp_path, monkeypatch
):
    pictures = sorted(scenes.glob("vqax/images/*"))[:6]
    table = pd.DataFrame({"photo": [p.name for p in pictures], "query": "What shape is this?"})
    table["note"], table["offset"] = "=1+1", -2
    table.to_csv(tmp_path / "in.csv", index=False, sep=";")
    where = (
        "--input",
        tmp_path / "in.csv",
        "--images",
        pictures[0].parent,
        "--out",
        tmp_path / "out.csv",
    )
    command = ("predict", "--model", trained, "--task=vqax", *where, "--column=question=query")
    complete, seen = Predictor.complete, []

    def interrupted(self, prompts):
        seen.append(len(prompts) * (len(seen) != 1))
        if not seen[-1]:
            raise KeyboardInterrupt
        return complete(self, prompts)

    with monkeypatch.context() as patch:
        patch.setattr(predict, "_ROWS_PER_SAVE", 2)
        patch.setattr(Predictor, "complete", interrupted)
        assert [ofax(*command, "--batch-size=2", "--precision=fp32") for _ in range(2)] == [130, 0]
    assert ofax(*command, "--beams=2") == 1  # The answers stay.

    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(seen) == 6 and list(rows[0]) == [
        *table,
        "predicted_answer",
        "predicted_explanation",
        "confidence",
    ]
    assert (rows[0]["note"], rows[0]["offset"]) == ("'=1+1", "-2")
    asked = pd.DataFrame({"image": list(map(str, pictures)), "text": table["query"]})
    for row, said in zip(
        rows, library.load(trained, precision="fp32").ask_many(asked), strict=True
    ):
        assert (row["predicted_answer"], row["predicted_explanation"]) == (
            said.answer,
            said.explanation,
        )
        assert float(row["confidence"]) == pytest.approx(said.confidence, abs=1e-4)


def test_systems_are_tabled_as_mean_and_spread_in_every_format(tmp_path, capsys):
    for right in (5, 6, 7, 9):
        rows = [
            scored_row(str(i), "vcr", "ab"[i >= right], "x", {"a": 1}, ("x",)) for i in range(10)
        ]
        write_predictions(tmp_path / f"{right}.jsonl", rows)
    seeds = ",".join(str(tmp_path / f"{right}.jsonl") for right in (5, 6, 7))
    command = ("table", f"my_base={seeds}", f"large={tmp_path}/9.jsonl", "--protocol=paper")

    def shown(*more):
        assert ofax(*command, *more, "--metrics=rouge_l") == 0
        return capsys.readouterr().out

    found = json.loads(shown("--json"))
    assert found["my_base"]["vcr"]["accuracy"] == pytest.approx({"mean": 60, "sd": 10, "runs": 3})
    assert found["large"]["vcr"]["accuracy"]["sd"] is None
    for form, cell in {
        "text": "60.0 ± 10.0",
        "markdown": "| 60.0 ± 10.0 |",
        "latex": r"60.0 $\pm$ 10.0",
        "csv": "60.0,10.0,3",
    }.items():
        assert cell in (text := shown(f"--format={form}")) and "paper" in text

    write_predictions(tmp_path / "0.jsonl", [changed(row, answer="b") for row in rows])
    assert ofax("table", f"a={tmp_path}/0.jsonl", "--protocol=paper", "--metrics=rouge_l") == 0
    assert "see --view unfiltered" in capsys.readouterr().out
    write_predictions(tmp_path / "7.jsonl", [replace(row, decoding="3 beams") for row in rows])
    assert ofax(*command, "--metrics=rouge_l") == 1
    assert "decoded in different ways" in capsys.readouterr().err


def test_bare_explanations_are_scored_and_get_no_accuracy():
    rows = [{"explanation": "it is cracked", "references": ["it is badly cracked"]}]

    (found,) = library.score(pd.DataFrame(rows), protocol="paper", metrics=["bleu1"])[
        "tasks"
    ].values()

    assert found["unfiltered"]["bleu1"] == pytest.approx(100 * 2.718282 ** (1 - 4 / 3), abs=0.01)
    assert found["accuracy"] is None


@pytest.mark.long
def test_two_ranks_from_python_take_a_lambda_as_reward_and_call_back_here(trained, shards, runs):
    how = {**QUICK, "model": trained, "data": shards, "max_new_tokens": 8, "samples": 3}

    heard = []
    how |= {"reward": lambda _, said: len(said.text), "callbacks": [heard.append]}

    one, two = (library.train(**how, out=runs / str(n), ranks=n) for n in (1, 2))

    assert two.finished and heard == one.history + two.history
    for name in ("reward", "loss", "grad_norm"):  # In later steps, rounding can change a sample.
        assert two.history[0][name] == pytest.approx(one.history[0][name], rel=1e-3)


@pytest.mark.long
def test_calling_train_again_on_a_finished_run_gives_the_same_scores(shards, runs):
    how = {**QUICK, "data": shards, "out": runs / "a", "max_new_tokens": 4, "test": True}

    first = library.train(**how)
    written = {path: path.stat().st_mtime_ns for path in runs.glob("a/eval/*/scores.json")}
    again = library.train(**how)

    assert "combined" in first.scores and again.scores == first.scores
    assert len(written) == 3 and all(path.stat().st_mtime_ns == at for path, at in written.items())


def test_a_run_that_was_not_tested_says_how_to_test_it(trained, capsys):
    assert ofax("table", f"mine={trained}") == 1 and "with --test" in capsys.readouterr().err
