import json

import pytest

from ofax.common.files import sha256
from ofax.tracking.store import connect
from tests.helpers import flags, free_port, ofax, settings
from trainer.loop import fit


@pytest.mark.long
def test_a_dry_run_forecasts_the_rest_of_a_run_and_leaves_it_untouched(shards, runs, capsys):
    long = {"task": "vqax", "max_steps": 9002, "eval_every": 1000, "register": "rehearsed"}
    fit(settings(shards, runs / "a", **long, stop_after=2, micro_batch_size=2))
    files = {path: sha256(path) for path in (runs / "a").rglob("*") if path.is_file()}
    capsys.readouterr()

    assert ofax("train", *flags(shards, runs / "a", **long), "--dry-run", "--json") == 0

    found = json.loads(capsys.readouterr().out)
    training_hours = 9000 * 8 / found["examples_per_second"] / 3600
    assert found["hours"] == pytest.approx(training_hours + found["validation_hours"])
    assert found["micro_batch_size"] == 2 and found["validation_hours"] > 0
    # Three checkpoints of weights and two moments, and three models, of 1,790,440 numbers each.
    assert found["disk_gb"] * 2**30 == pytest.approx(12 * 4 * 1_790_440, rel=0.1)
    assert files == {path: sha256(path) for path in (runs / "a").rglob("*") if path.is_file()}
    assert [path.name for path in runs.iterdir() if path.is_dir() and path.name != "mlruns"] == [
        "a"
    ]
    client = connect(f"sqlite:///{runs / 'mlflow.db'}")
    assert not client.search_registered_models() and len(client.search_runs(["1"])) == 1


def test_a_dry_run_fails_on_what_the_real_run_would_refuse(shards, runs, capsys):
    fit(settings(shards, runs / "a", stop_after=1))

    assert ofax("train", *flags(shards, runs / "a", lr=0.5), "--dry-run") == 1

    assert "--lr was 0.001" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dry_run_fails_if_mlflow_does_not_answer(shards, runs, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")

    assert ofax("train", *flags(shards, runs / "a", task="vqax"), "--dry-run") == 1

    assert "correct MLFLOW_TRACKING_URI" in capsys.readouterr().err
