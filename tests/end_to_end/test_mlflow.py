"""Tracking, registering and serving against real MLflow."""

import base64
import json
import os
import shutil
import urllib.request
from contextlib import contextmanager

import pytest

import ofax as library
from ofax.tracking.store import connect
from tests.helpers import (
    flags,
    free_port,
    listening,
    losses,
    ofax,
    run,
    settings,
    started,
    wait_until,
)
from trainer.engine import Engine
from trainer.loop import fit


@contextmanager
def mlflow_server(folder, port):
    store = (
        "--backend-store-uri",
        f"sqlite:///{folder}/mlflow.db",
        "--artifacts-destination",
        folder / "kept",
    )
    command = ("mlflow", "server", *store, "--host", "127.0.0.1", "--port", port, "--workers", 1)
    with started(
        *command, log=folder / "server.log", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
    ) as server:
        wait_until(lambda: listening(port))
        yield server


@pytest.mark.long
def test_from_training_through_an_outage_to_a_served_version(
    trained, shards, scenes, runs, monkeypatch, capsys
):
    from tests.helpers import kill_tree

    port, out, elsewhere = free_port(), runs / "a", runs / "elsewhere"
    uri = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    arguments = flags(shards, out, model=trained / "model", lr=1e-5)
    step, count = Engine.step, iter(range(1, 100))

    with mlflow_server(runs, port) as server:

        def outage(*inputs):
            if next(count) == 2:
                kill_tree(server)
            return step(*inputs)

        monkeypatch.setattr(Engine, "step", outage)
        assert ofax("train", *arguments) == 0
    assert "MLflow lacks some metrics" in capsys.readouterr().err

    picture = next((scenes / "vcr/vcr1images/drawn").glob("*.jpg"))
    choices = ["thing0 is red", "green", "blue", "yellow"]
    rows = [
        {"task": "vqax", "text": "What colour is the shape?"},
        {
            "task": "vcr",
            "text": "What colour is thing0 ?",
            "choices": json.dumps(choices),
            "boxes": '{"thing0": [5, 5, 60, 60]}',
        },
    ]
    extras = [], ["--box", "thing0=5,5,60,60", *(f"--choice={choice}" for choice in choices)]

    def predict(model):
        for row, extra in zip(rows, extras, strict=True):
            capsys.readouterr()
            asked = ("--task", row["task"], "--text", row["text"], "--image", picture, *extra)
            assert ofax("predict", "--model", model, *asked, "--json") == 0
            said = json.loads(capsys.readouterr().out)
            yield {"answer": said["answer"], "explanation": said["explanation"]}

    expected = list(predict(out / "model"))
    assert all(said["explanation"] for said in expected)
    with mlflow_server(runs, port):
        assert ofax("train", *arguments) == 0
        assert ofax("register", out, "--name", "shapes", "--alias", "champion") == 0
        version = connect(uri).get_model_version_by_alias("shapes", "champion")
        history = connect(uri).get_metric_history(version.run_id, "loss")
        assert [m.value for m in sorted(history, key=lambda m: m.step)] == losses(out)
        assert (
            version.tags["fingerprint"] == json.loads((out / "run.json").read_text())["fingerprint"]
        )

        shutil.rmtree(out)
        elsewhere.mkdir()
        monkeypatch.chdir(elsewhere)
        assert list(predict("models:/shapes@champion")) == expected

        serving, image = free_port(), base64.b64encode(picture.read_bytes()).decode()
        command = (
            "mlflow",
            "models",
            "serve",
            "-m",
            "models:/shapes@champion",
            "--env-manager=local",
        )
        with started(*command, "-h", "127.0.0.1", "-p", serving, log=runs / "serve.log") as process:
            wait_until(lambda: listening(serving) or process.poll() is not None)
            body = json.dumps(
                {"dataframe_records": [{**row, "image": image} for row in rows]}
            ).encode()
            request = urllib.request.Request(
                f"http://127.0.0.1:{serving}/invocations",
                body,
                {"Content-Type": "application/json"},
            )
            served = json.load(urllib.request.urlopen(request, timeout=120))["predictions"]
            assert [{name: said[name] for name in expected[0]} for said in served] == expected
            assert served[1]["choice"] in choices and 0 < served[0]["confidence"] < 1


@pytest.mark.long
def test_an_alias_moves_only_to_a_better_model_on_the_same_data(
    trained, shards, runs, capsys, monkeypatch
):
    good = shutil.copytree(trained, runs / "good")
    poor, other = (
        settings(shards, runs / name, max_steps=1, eval_every=1) for name in ("poor", "other")
    )
    fit(poor)
    fit(other.replace(task="vqax"))
    client = connect(f"sqlite:///{runs}/mlflow.db")

    def holder_after(folder):
        assert ofax("register", folder, "--name", "m", "--alias", "champion", "--if-better") == 0
        return int(client.get_model_version_by_alias("m", "champion").version)

    assert [holder_after(folder) for folder in (poor.out, good, poor.out, other.out)] == [
        1,
        2,
        2,
        2,
    ]
    assert (
        "it answers esnlive, vcr, and this one was not validated there" in capsys.readouterr().out
    )
    assert len(client.search_model_versions("name = 'm'")) == 3

    monkeypatch.chdir(runs.parent)  # Without MLFLOW_TRACKING_URI, the store is runs/mlflow.db.
    assert library.load("models:/m@champion").tasks[:3] == ["vqax", "esnlive", "vcr"]
    assert not (runs.parent / "mlflow.db").exists() and "MLFLOW_TRACKING_URI" not in os.environ

    script = (
        "import mlflow, sys\n"
        "model = mlflow.pyfunc.load_model('models:/m@champion')\n"
        "assert '/code/ofax/' in sys.modules['ofax'].__file__\n"
        "print(model.predict(model.input_example).to_json(orient='records'))"
    )
    done = run(
        "python",
        "-c",
        script,
        cwd=runs,
        MLFLOW_TRACKING_URI=f"sqlite:///{runs}/mlflow.db",
        HF_HUB_OFFLINE="1",
    )
    assert done.returncode == 0, done.stderr
    assert list(json.loads(done.stdout)[0])[:3] == ["answer", "explanation", "confidence"]
