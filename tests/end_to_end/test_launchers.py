"""Real launchers, real signals and real crashes."""

import os
import random
import shutil
import signal
import time

import psutil
import pytest

from ofax.common.files import sha256
from tests.helpers import (
    EXACT,
    ROOT,
    flags,
    free_port,
    kill_tree,
    lines,
    losses,
    ofax,
    run,
    settings,
    started,
    wait_until,
)
from trainer.loop import fit

MAIN = ROOT / "trainer/main.py"


def two_ranks(*arguments):
    return ("deepspeed", "--num_gpus", 2, "--master_port", free_port(), MAIN, *arguments)


def steps_logged(out):
    log = out / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


@pytest.mark.long
def test_without_data_the_main_command_runs_the_demos_and_says_so(runs, scenes):
    shutil.copytree(scenes, runs / "combined-nano/source")  # Few scenes, to be quick.
    short = ("--max-steps", 2, "--warmup-steps", 1, "--eval-every", 0, "--no-test")

    done = run(
        "deepspeed", "--master_port", free_port(), MAIN, "--task=combined", *short, cwd=runs.parent
    )

    assert done.returncode == 0, done.stderr
    assert "No --data" in done.stderr.partition("Model nano")[0]
    assert len(losses(runs / "combined-nano")) == 2


@pytest.mark.parametrize(
    ("kills", "steps", "stage"),
    [
        pytest.param(1, 8, 2, marks=pytest.mark.long),
        pytest.param(20, 70, 3, marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_at_random_moments_logs_the_losses_of_an_undisturbed_one(
    shards, runs, kills, steps, stage
):
    options = {
        "max_steps": steps,
        "save_every": 2,
        "workers": 1,
        "zero_stage": stage,
        "dropout": 0.1,
    }

    def command(folder):
        return "ofax", "train", "--ranks=2", *flags(shards, folder, **options)

    assert run(*command(runs / "calm")).returncode == 0
    rng, out, during_a_save = random.Random(0), runs / "killed", 0

    def saving():
        return any(path not in scraps for path in out.glob("checkpoints/.step-*.partial/*"))

    for kill in range(kills):
        target = max(steps_logged(out), 2) + rng.randint(1, 3)  # There is a checkpoint by then.
        scraps = set(out.glob("checkpoints/.*/*"))
        with started(*command(out), log=runs / "log") as job:
            wait_until(lambda: steps_logged(out) >= target or job.poll() is not None)  # noqa: B023
            assert job.poll() is None, (runs / "log").read_text()
            if kill % 2 == 0:
                wait_until(saving, pause=0.001)
            else:
                time.sleep(rng.random() / 4)
            os.killpg(job.pid, signal.SIGKILL)
        during_a_save += any(out.glob("checkpoints/.step-*.partial"))
    done = run(*command(out))

    assert done.returncode == 0 and during_a_save, done.stderr
    assert [row["step"] for row in lines(out / "metrics.jsonl")] == list(range(1, steps + 1))
    assert losses(out) == losses(runs / "calm")
    assert sha256(out / "model/model.safetensors") == sha256(runs / "calm/model/model.safetensors")


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("Ctrl-C to ofax train", marks=pytest.mark.long),
        pytest.param("SIGTERM to deepspeed alone", marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_at_the_next_step_and_nobody_else_may_use_the_folder(
    shards, runs, capsys, how
):
    arguments = flags(shards, runs / "a", max_steps=5000, save_every=0, workers=1)
    interactive = how.startswith("Ctrl-C")
    command = ("ofax", "train", "--ranks", 2, *arguments) if interactive else two_ranks(*arguments)
    with started(*command, log=runs / "log") as job:
        wait_until(lambda: steps_logged(runs / "a") >= 2 or job.poll() is not None)
        family = psutil.Process(job.pid).children(recursive=True)
        listeners = [
            c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert ofax("train", *arguments) == 1 and "Another job" in capsys.readouterr().err

        if interactive:
            os.killpg(job.pid, signal.SIGINT)
            assert job.wait(120) == 130
        else:
            job.terminate()
        wait_until(lambda: gone(family), 120)

    step = steps_logged(runs / "a")
    assert [path.name for path in (runs / "a/checkpoints").iterdir()] == [f"step-{step}"]
    output = (runs / "log").read_text()
    assert f"at step {step:,}. The same command resumes" in output and "Traceback" not in output
    assert set(listeners) == {"127.0.0.1"}


@pytest.mark.slow
def test_when_one_rank_fails_its_cause_is_the_last_thing_printed(shards, runs):
    from trainer.data import open_data

    damaged = shutil.copytree(shards, runs / "damaged")
    data = open_data(settings(damaged, None, task="vqax"))
    record = data.sampler.at(1).example // 2  # The second rank's first example; two share an image.
    shard, offset = (
        data.train["vqax"].shard_name(record),
        data.train["vqax"].records["offset"][record],
    )
    with (damaged / shard).open("r+b") as file:
        file.seek(int(offset) + 600)
        file.write(b"damage")

    done = run(
        "ofax",
        "train",
        "--ranks=2",
        *flags(damaged, runs / "a", task="vqax", batch_size=2, workers=2),
    )

    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"{shard} is cut or altered" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_torchrun_trains_the_same_model(shards, runs):
    fit(settings(shards, runs / "alone", **EXACT))
    meeting = ("--master-addr", "127.0.0.1", "--master-port", free_port())

    done = run(
        "torchrun", "--nproc-per-node", 2, *meeting, MAIN, *flags(shards, runs / "a", **EXACT)
    )

    assert done.returncode == 0, done.stderr
    assert losses(runs / "a") == pytest.approx(losses(runs / "alone"), abs=1e-4)


@pytest.fixture
def machines():
    """Two network namespaces with one cable between them, and no way out."""
    names = [f"ofax{os.getpid()}{end}" for end in "ab"]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        run("ip", "netns", "add", names[1])
        cable = ("type", "veth", "peer", "name", "cable", "netns", names[1])
        run("ip", "link", "add", "cable", "netns", names[0], *cable).check_returncode()
        for number, name in enumerate(names, 1):
            run("ip", "-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            for device in ("cable", "lo"):
                run("ip", "-n", name, "link", "set", device, "up").check_returncode()
        yield names
    finally:
        for name in names:
            run("ip", "netns", "delete", name)


@pytest.mark.slow
def test_two_machines_train_one_model_and_survive_the_loss_of_one(shards, runs, machines):
    options = {**EXACT, "max_steps": 30, "save_every": 3, "lr": 2e-4}
    fit(settings(shards, runs / "alone", **options))
    (runs / "hosts").write_text("first slots=1\nsecond slots=1\n")

    def launcher(index):
        where = (
            "--hostfile",
            runs / "hosts",
            "--no_ssh",
            "--node_rank",
            index,
            "--master_addr",
            "10.77.0.1",
        )
        command = ("ip", "netns", "exec", machines[index], "deepspeed", *where, MAIN)
        variables = {"GLOO_SOCKET_IFNAME": "cable", "HF_HUB_OFFLINE": "1"}
        return started(
            *command, *flags(shards, runs / "a", **options), log=runs / f"log{index}", **variables
        )

    with launcher(0) as first, launcher(1) as second:
        wait_until(lambda: steps_logged(runs / "a") >= 5 or first.poll() is not None)
        kill_tree(second)
        assert first.wait(120) != 0
    assert "another rank failed or cannot be reached" in (runs / "log0").read_text()
    with launcher(0) as first, launcher(1) as second:
        assert (first.wait(300), second.wait(300)) == (0, 0)

    assert "Resuming" in (runs / "log0").read_text()
    assert losses(runs / "a") == pytest.approx(losses(runs / "alone"), abs=1e-4)
