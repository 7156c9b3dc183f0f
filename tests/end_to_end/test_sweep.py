"""Real Ray Tune sweeps. Each runs in a network namespace that has only loopback, where it can."""

import json
import os
import shutil
import signal
from contextlib import ExitStack

import psutil
import pytest

from ofax.common.cache import DiskCache
from ofax.errors import OfaxError
from ofax.tracking.store import connect
from tests.helpers import (
    ROOT,
    flags,
    losses,
    ofax,
    run,
    settings,
    started,
    wait_until,
)
from tuning.axes import parse_axis
from tuning.cluster import place, private_ray
from tuning.folder import Trial, objective
from tuning.space import Range, Space
from tuning.summary import describe, summarise

SMALL = {
    "task": "vqax",
    "explanations": False,
    "lr": None,
    "batch_size": None,
    "max_steps": 24,
    "eval_every": 8,
    "save_every": 4,
}


def offline():
    """A prefix for a command, where this machine allows it."""
    possible = shutil.which("ip") and run("unshare", "-n", "true").returncode == 0
    return (
        ("unshare", "-n", "sh", "-c", 'ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"', "-")
        if possible
        else ()
    )


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


@pytest.mark.long
def test_ray_starts_and_ends_from_any_thread():
    script = """
from concurrent.futures import ThreadPoolExecutor
from tuning.cluster import ray_session

def session():
    with ray_session(None) as ray:
        answer = ray.get(ray.put(7))
    return answer, ray.is_initialized()

print(ThreadPoolExecutor().submit(session).result())
"""
    done = run(*offline(), "python", "-c", script)

    assert done.stdout.strip() == "(7, False)", done.stderr[-2000:]


def test_a_larger_batch_takes_fewer_steps_over_the_same_examples(tmp_path):
    base = settings("shards", None, max_steps=400, eval_every=100, warmup_steps=40)
    space = Space(
        base,
        {
            "lr": parse_axis("lr", ["1e-4:1e-2"]),
            "batch_size": parse_axis("batch_size", ["8:40"]),
        },
    )

    config = space.config({"lr": 0.5, "batch_size": 32}, tmp_path)

    assert space.axes == {"lr": Range(1e-4, 1e-2), "batch_size": [8, 16, 32]}
    assert (config.max_steps, config.eval_every, config.warmup_steps, config.lr) == (
        100,
        25,
        10,
        0.5,
    )


def test_loss_breaks_ties_and_is_minimised_when_it_is_the_metric():
    def rate(score, loss, metric="score"):
        return objective({"score": score, "loss": loss, "tasks": {"vcr": {"loss": loss}}}, metric)

    assert rate(50.01, 9) > rate(50, 1) > rate(50, 2)
    assert rate(0, 1, "vcr/loss") > rate(99, 2, "vcr/loss")


def test_resources_that_no_node_can_supply_are_refused():
    nodes = [{"CPU": 3, "GPU": 2}, {"CPU": 8}]

    assert place(nodes, 2, 2, 0).at_once == 2
    for ranks, cpus, gpus in ((3, 1, None), (1, 9, 0), (2, 2, 1)):
        with pytest.raises(OfaxError, match="have room for"):
            place(nodes, ranks, cpus, gpus)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lr", "1e-4:1e-2"], "--trials N"),
        (["--lr", "1e-2:1e-4"], "is no range"),
        (["--lr", "fast"], "lr: Input should be a valid number"),
        (["--vary", "dropuot=0,1"], "no such setting"),
        (["--metric", "vcr/accuracy"], "There is no metric"),
        (["--batch-size", "3", "--ranks-per-trial", "2"], "Try --batch-size 4"),
    ],
)
def test_a_mistake_is_told_before_ray_starts(shards, tmp_path, capsys, arguments, message):
    assert ofax("sweep", *flags(shards, tmp_path / "s", **SMALL), *arguments) == 1

    assert message in capsys.readouterr().err


def test_data_without_a_val_split_is_refused(shards, tmp_path, capsys):
    copy = shutil.copytree(shards / "vqax", tmp_path / "data/vqax")
    manifest = json.loads((copy / "manifest.json").read_text())
    del manifest["splits"]["val"]
    (copy / "manifest.json").write_text(json.dumps(manifest))

    assert ofax("sweep", *flags(copy.parent, tmp_path / "s", **SMALL)) == 1

    assert "no val split" in capsys.readouterr().err


@pytest.mark.parametrize(
    "killed",
    [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.slow)],
)
def test_a_sweep_picks_the_good_rate_even_after_its_drivers_death(shards, runs, killed):
    data, out = shutil.copytree(shards, runs / "data"), runs / "sweep"
    for path in data.glob("*/test*"):
        path.unlink()
    grid = ("--lr", "3e-3", "1e4", *["1e-8"] * killed, "--batch-size", 8, "--register", "swept")
    command = (*offline(), "ofax", "sweep", *flags(data, out, **SMALL), *grid)

    if killed:
        with started(*command, log=runs / "log") as driver:
            wait_until(lambda: any(out.glob("*/checkpoints/step-*")) or driver.poll() is not None)
            family = psutil.Process(driver.pid).children(recursive=True)
            os.kill(driver.pid, signal.SIGKILL)
            wait_until(
                lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 120
            )
    DiskCache(out / "tower-cache", 1, "features", "a tower").put("a picture", b"its features")
    done = run(*command)

    assert done.returncode == 0, done.stderr
    assert not (out / "tower-cache").exists()
    summary = summary_of(out)
    statuses = {trial["lr"]: trial["status"] for trial in summary["trials"]}
    assert (summary["best"]["lr"], statuses[3e-3], statuses[1e4], len(statuses)) == (
        3e-3,
        "completed",
        "diverged",
        2 + killed,
    )
    assert [path.parent.name for path in out.glob("*/checkpoints")] == [summary["best"]["run"]]
    assert (out / "sweep.png").read_bytes().startswith(b"\x89PNG")

    client = connect(f"sqlite:///{runs}/mlflow.db")
    logged = client.search_runs([client.get_experiment_by_name("ofax").experiment_id])
    parents = {r.info.run_id: r.data.tags.get("mlflow.parentRunId") for r in logged}
    parent = summary["mlflow_run_id"]
    assert parents == {
        parent: None,
        **{trial["mlflow_run_id"]: parent for trial in summary["trials"]},
    }
    assert (
        client.search_model_versions("name = 'swept'")[0].run_id == summary["best"]["mlflow_run_id"]
    )

    assert ofax("train", "--config", out / "best.json", "--out", runs / "again") == 0
    assert losses(runs / "again") == pytest.approx(losses(out / summary["best"]["run"]), abs=1e-4)


@pytest.mark.slow
def test_if_every_trial_fails_so_does_the_command(shards, runs):
    search = ("--lr", "1e4:1e5", "--trials", 2)

    done = run(
        *offline(), "ofax", "sweep", *flags(shards, runs / "s", **SMALL), *search, "--batch-size", 8
    )

    assert done.returncode == 1 and "Every trial failed" in done.stderr
    assert [trial["status"] for trial in summary_of(runs / "s")["trials"]] == ["diverged"] * 2


@pytest.mark.slow
def test_two_rank_trials_on_a_two_node_cluster_through_ray_job_submit(shards, runs):
    if not offline():
        pytest.skip("Ray starts a second node only if it may look outside, so it needs a namespace")
    search = ("--lr", "3e-3", "1e-8", "--batch-size", 8, "--ranks-per-trial", 2, "--zero-stage", 2)
    sweep = ("python", ROOT / "tuning/sweep.py", *flags(shards, runs / "s", **SMALL), *search)
    with private_ray() as private, ExitStack() as stack:
        private |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": "lo"}
        private["HF_HUB_OFFLINE"] = "1"

        def start(name, *command):
            process = stack.enter_context(started(*command, log=runs / name, **private))
            wait_until(lambda: "started" in (runs / name).read_text() or process.poll() is not None)
            assert process.poll() is None, (runs / name).read_text()
            return process

        network = start("network", *offline(), "sh", "-c", "echo started; sleep 1000")
        ray = ("nsenter", f"--target={network.pid}", "--net", "ray")
        run(*ray, "get-auth-token", "--generate", **private).check_returncode()
        node = (*ray, "start", "--block", "--num-cpus=1", f"--object-store-memory={10**8}")
        start("head", *node, "--node-ip-address=127.0.0.2", "--head", "--disable-usage-stats")
        other = ("--address=127.0.0.2:6379", "--dashboard-agent-listen-port=52366")
        start("other", *node, "--node-ip-address=127.0.0.3", *other)

        submit = (*ray, "job", "submit", "--address=http://127.0.0.1:8265", "--")
        done = run(*submit, *sweep, **private)

    assert done.returncode == 0, done.stdout + done.stderr
    summary = summary_of(runs / "s")
    hardware = json.loads((runs / "s" / summary["best"]["run"] / "run.json").read_text())[
        "hardware"
    ]
    assert (summary["best"]["lr"], hardware["ranks"], hardware["zero_stage"]) == (3e-3, 2, 2)
    assert {trial["status"] for trial in summary["trials"]} <= {"completed", "stopped"}


def test_seeds_are_repeats_and_the_best_mean_wins(tmp_path):
    base = settings("shards", tmp_path, eval_every=4)
    space = Space(base, {"lr": [0.1, 0.2, 0.3], "batch_size": [8], "seed": [0, 1, 2]})
    scores = {0.1: [10, 90, 20], 0.2: [50, 60, 55], 0.3: [99, None, 99]}
    for point in space.grid(None):
        trial, value = Trial.at(tmp_path, point), scores[point["lr"]][point["seed"]]
        trial.mark("completed" if value else "diverged", "Its cause.", point=point)
        trial.run.append("validation.jsonl", {"step": 4, "score": value, "loss": 1, "tasks": {}})
        (trial.path / "config.json").write_text(json.dumps(point))

    summary = summarise(tmp_path, space, "score", None)

    assert [summary["best"][key] for key in ("lr", "seed", "score", "sd")] == [0.2, 0, 55, 5]
    assert "55.00 ± 5.00" in describe(summary, list(space.axes))
    assert [point["seed"] for point in space.grid(1)] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("search", [("--lr", "3e-3", "1e-8"), ("--lr", "1e-8:3e-3", "--trials", 2)])
def test_every_seed_of_every_setting_runs_to_its_end(shards, runs, search):
    arguments = (*flags(shards, runs / "s", **SMALL), *search, "--vary", "seed=0,1")

    done = run(*offline(), "ofax", "sweep", *arguments, "--batch-size", 8)

    assert done.returncode == 0, done.stderr
    summary = summary_of(runs / "s")
    assert [trial["status"] for trial in summary["trials"]] == ["completed"] * 4
    assert [setting["seeds"] for setting in summary["settings"]] == [[0, 1], [0, 1]]


@pytest.mark.slow
def test_asha_stops_a_trial_that_lags(shards, runs):
    search = ("--lr", "3e-3", "1e-7", "1e-8", "1e-9", "--batch-size", 8, "--metric", "loss")

    done = run(*offline(), "ofax", "sweep", *flags(shards, runs / "s", **SMALL), *search)

    assert done.returncode == 0, done.stderr
    summary = summary_of(runs / "s")
    stopped = [trial for trial in summary["trials"] if trial["status"] == "stopped"]
    assert stopped and summary["best"]["lr"] == 3e-3
    assert all(len(losses(runs / "s" / trial["run"])) < SMALL["max_steps"] for trial in stopped)
