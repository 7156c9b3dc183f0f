"""A version's tags belong to its weights, whatever happened before, and go where MLflow is told."""

import base64
import shutil
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from mlflow import MlflowClient

import ofax as library
from ofax.tracking.store import connect
from tests.helpers import flags, ofax, settings
from trainer.loop import fit


@pytest.mark.long
def test_scores_of_earlier_weights_are_not_registered_and_a_test_replaces_them(
    shards, runs, capsys
):
    arguments = flags(shards, runs / "a", task="vqax", max_new_tokens=3)
    assert ofax("train", *arguments, "--stop-after=1") == 0
    where = ("--data", shards, "--task=vqax", "--split=test", "--out", runs / "a/eval/vqax-test")
    assert ofax("evaluate", "--model", runs / "a", *where, "--precision=fp32", "--metrics") == 0
    assert ofax("train", *arguments) == 0
    client = connect(f"sqlite:///{runs}/mlflow.db")

    assert ofax("register", runs / "a", "--name=m") == 0
    assert "test/vqax/accuracy" not in client.get_model_version("m", 1).tags
    assert "is of another model" in capsys.readouterr().err

    assert ofax("train", *arguments, "--test", "--register=m") == 0
    assert client.get_model_version("m", 1).tags["test/vqax/protocol"] == "ofax"
    assert (runs / "a/eval/vqax-test.earlier-1/predictions.jsonl").exists()


class Killed(BaseException):
    pass


def test_a_kill_leaves_one_whole_version_and_a_finished_run(trained, runs, monkeypatch):
    run = shutil.copytree(trained, runs / "a")
    shutil.copy(trained.parent / "mlflow.db", runs)
    (run / "model/.model.safetensors.1234.partial").write_text("What a killed export left.")
    client, create = connect(f"sqlite:///{runs}/mlflow.db"), MlflowClient.create_model_version

    def dying(self, name, source, run_id, *arguments, **options):
        create(self, name, source, run_id, *arguments, **options)
        assert client.get_run(run_id).info.status == "FINISHED"
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(MlflowClient, "create_model_version", dying)
        ofax("register", run, "--name=m")
    assert ofax("register", run, "--name=m") == 0

    (version,) = client.search_model_versions("name = 'm'")
    assert "val/score" in version.tags
    stored = client.get_logged_model(version.source.removeprefix("models:/")).artifact_location
    names = {path.name for path in Path(stored.removeprefix("file://")).glob("artifacts/model/*")}
    assert "model.safetensors" in names and not any(name.endswith("partial") for name in names)


def test_the_experiment_and_the_registry_are_the_ones_that_are_named(
    shards, runs, monkeypatch, capsys
):
    registry = f"sqlite:///{shutil.copy(runs / 'mlflow.db', runs / 'registry.db')}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    fit(settings(shards, runs / "a"))
    tracking = connect(store := f"sqlite:///{runs}/mlflow.db", registry=store)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.chdir(runs.parent)

    assert ofax("register", runs / "a", "--name=m") == 0

    assert (
        tracking.get_experiment_by_name("ofax") is None and not tracking.search_registered_models()
    )
    assert library.load("models:/m/1").tasks[0] == "vqax"

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    tracking.delete_experiment(identity := tracking.get_experiment_by_name("mine").experiment_id)
    assert ofax("register", runs / "a", "--name=m") == 1
    assert f"mlflow experiments restore -x {identity}" in capsys.readouterr().err


def test_the_mlflow_model_reads_a_row_as_the_other_doors_do(trained, scenes, runs, monkeypatch):
    picture = min(scenes.glob("vqax/images/*"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs}/mlflow.db")
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the version's code.
    version = library.register(shutil.copytree(trained, runs / "a"), name="doors")
    common = {
        "task": "aokvqa",
        "photo": base64.b64encode(picture.read_bytes()).decode(),
        "question": "Which?",
    }
    rows = [
        common | {"options": "red | green", "answer": "green"},
        common | {"options": ["red", "green"]},
        common | {"A": "red", "B": "green"},
    ]
    served = mlflow.pyfunc.load_model(version.uri)

    said = [
        served.predict(pd.DataFrame([row]), params={"rank_answers": True}).iloc[0] for row in rows
    ]

    expected = library.load(trained).ask(
        picture, "Which?", task="aokvqa", choices=["red", "green"], rank_answers=True
    )
    assert [(s.answer, s.confidence) for s in said] == [
        (expected.answer, pytest.approx(expected.confidence))
    ] * 3
    with pytest.raises(mlflow.MlflowException, match=r"Row 1: .*(base64|not a JPEG)"):
        served.predict(pd.DataFrame([common | {"photo": str(picture)}]))
