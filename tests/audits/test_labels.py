"""Planted wrong labels are found by models that never saw them."""

import json

import pytest

import ofax as library
from benchmarks.no_flags import tutorials_rows
from benchmarks.wrong_labels import flip, in_the_first_tenth
from ofax.jobs import label_audit
from ofax.jobs.review import open_review
from ofax.jobs.settings import Correcting
from ofax.jobs.splits import Selection
from tests.helpers import LORA, ofax, settings
from trainer.loop import fit


def short_runs(path, steps):
    path.write_text(json.dumps({"max_steps": steps, "resolution": 32, "workers": 0}))
    return path


@pytest.mark.long
def test_flipped_labels_of_every_split_come_first_after_an_interruption(
    tmp_path, runs, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs}/mlflow.db")
    rows = tutorials_rows(tmp_path)
    for number, row in enumerate(rows):
        row["split"] = ("train", "train", "train", "val", "test")[number % 5]
    flipped = flip(rows)
    data = library.shard(task="mine", source=rows, images=tmp_path / "photos", out=tmp_path / "s")
    how = {"resolution": 32, "max_steps": 2, "workers": 0}
    run = library.train(task="mine", data=data, model="nano", out=runs / "first", **how)
    command = ["audit", "labels", "--model", run.folder, "--data", data.folder, "--folds", 2]
    command += ["--config", short_runs(tmp_path / "short.json", 100)]
    trained = []
    train = label_audit._trained

    def interrupted_once(config, ranks):
        trained.append(config.model)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(config, ranks)

    monkeypatch.setattr(label_audit, "_trained", interrupted_once)

    assert ofax(*command) != 0 and ofax(*command) == 0
    assert "ofax review" in capsys.readouterr().out and ofax(*command, "--json") == 0

    audit = json.loads(capsys.readouterr().out)
    assert trained == ["nano"] * 3 and not audit["too_weak"]
    assert len(audit["rows"]) == 200 and in_the_first_tenth(audit, flipped) >= 9
    found = [row for row in audit["rows"][:20] if row["id"] in flipped]
    assert len({row["split"] for row in found}) > 1
    assert all({row["answer"], row["likelier"]} == {"yes", "no"} for row in found)
    with open_review(run.folder / "audit/mine-labels", Correcting()) as (desk, _):
        for doubt, key in zip(found, desk.waiting(), strict=False):
            assert desk.show(key)["blind"] == (doubt["split"] != "train")


@pytest.mark.long
def test_a_model_that_only_guesses_is_said_to_be_too_weak(shards, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs}/mlflow.db")
    config = short_runs(tmp_path / "short.json", 2)

    audit = library.audit(
        "labels", model="nano", data=shards, task="vqax", folds=2, config=config, out=tmp_path / "a"
    )

    assert audit["too_weak"] and "too weak to tell" in audit["conclusion"]
    assert [path.name for path in (tmp_path / "a").glob("[!.]*")] == ["labels.json"]


@pytest.mark.long
def test_the_folds_of_a_run_with_adapters_start_from_its_base_and_share_a_cache(
    shards, tiny_qwen, runs, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs}/mlflow.db")
    fit(settings(shards, runs / "a", model=str(tiny_qwen), **LORA, max_steps=2))
    (tmp_path / "short.json").write_text('{"max_steps": 2, "workers": 0, "max_new_tokens": 4}')
    configs, train = [], label_audit._trained
    monkeypatch.setattr(label_audit, "_trained", lambda c, n: configs.append(c) or train(c, n))
    how = {"data": shards, "task": "vqax", "folds": 2, "config": tmp_path / "short.json"}

    audit = library.audit("labels", model=runs / "a", **how)

    assert [config.model for config in configs] == [str(tiny_qwen)] * 2
    assert configs[0].cache_dir == configs[1].cache_dir is not None
    assert len(audit["rows"]) == sum(map(len, Selection(shards, "vqax").open().values()))
    assert all(row["too_weak"] and 0 <= row["probability"] <= 1 for row in audit["rows"])
