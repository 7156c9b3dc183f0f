"""`srun` makes one job. The slow tests start a real Slurm of two nodes on loopback."""

import json
import os
import shutil
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from ofax.errors import OfaxError
from tests.helpers import EXACT, ROOT, flags, free_port, losses, run, settings, wait_until
from trainer.distributed.slurm import first_host, launcher_variables, refuse_isolated_gpus
from trainer.loop import fit

TASK = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_NODELIST": "gpu[09-10],big1",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "10",
    "SLURM_LOCALID": "2",
}


def test_a_task_learns_its_place_in_the_job():
    found = launcher_variables(TASK)

    port = found.pop("MASTER_PORT")
    assert found == {
        "MASTER_ADDR": "gpu09",
        "RANK": "10",
        "WORLD_SIZE": "11",
        "LOCAL_RANK": "2",
        "LOCAL_WORLD_SIZE": "3",
    }
    assert launcher_variables({**TASK, "SLURM_JOB_ID": "78"})["MASTER_PORT"] != port
    assert launcher_variables({**TASK, "CUDA_VISIBLE_DEVICES": "2"})["LOCAL_RANK"] == "0"
    assert launcher_variables({**TASK, "CUDA_VISIBLE_DEVICES": "0,1,2"})["LOCAL_RANK"] == "2"
    assert launcher_variables({**TASK, "MASTER_ADDR": "gpu09-ib"})["MASTER_ADDR"] == "gpu09-ib"
    assert first_host("r[2,4]n[01-08]-ib,a") == "r2n01-ib"


@pytest.mark.parametrize(
    "environment",
    [{**TASK, "RANK": "3"}, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}],
    ids=["srun torchrun", "a batch script"],
)
def test_other_processes_under_slurm_are_left_alone(environment):
    assert launcher_variables(environment) == {}


@pytest.mark.parametrize(
    ("visible", "refused"),
    [(["0", "0"], True), (["0", "1"], False), (["0,1", "0,1"], False), (["", ""], False)],
    ids=["--gpus-per-task under cgroups", "without cgroups", "--gpus-per-node", "CPUs"],
)
def test_tasks_that_cannot_reach_each_others_gpus_are_all_refused(visible, refused):
    store = torch.distributed.HashStore()

    def is_refused(rank):
        own = {"RANK": str(rank), "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": visible[rank]}
        try:
            refuse_isolated_gpus({**TASK, **own}, store)
        except OfaxError as error:
            return "--gpus-per-node" in str(error)
        return False

    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(is_refused, range(2))) == [refused] * 2


@pytest.fixture(scope="module")
def slurm():
    """The variable that points Slurm's commands at it."""
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun"))):
        pytest.skip("this needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    host, folder = socket.gethostname().partition(".")[0], Path(tempfile.mkdtemp(prefix="slurm"))
    nodes, variables = [host, f"{host}2"], {"SLURM_CONF": str(folder / "slurm.conf")}
    options = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.sock,cred_expire=10",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/control.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    lines = [
        f"NodeName={n} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2"
        for n in nodes
    ]
    lines += [f"{name}={value}" for name, value in options.items()]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    try:
        run("munged", "--force", f"--socket={folder}/munge.sock", *munge).check_returncode()
        for command in (("slurmctld", "-c"), *(("slurmd", "-N", node) for node in nodes)):
            run(*command, **variables).check_returncode()
        wait_until(lambda: run("sinfo", "-ho", "%D %t", **variables).stdout == "2 idle\n", 60, 0.5)
        yield variables
    finally:
        for file in folder.glob("*.pid"):
            with suppress(psutil.NoSuchProcess):
                daemon = psutil.Process(int(file.read_text()))
                for process in (*daemon.children(recursive=True), daemon):
                    process.send_signal(signal.SIGTERM)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.slow
def test_plain_srun_on_two_nodes_trains_one_model(slurm, shards, runs):
    fit(settings(shards, runs / "alone", **EXACT))
    command = ("python", ROOT / "trainer/main.py", *flags(shards, runs / "a", **EXACT))

    done = run("srun", "--nodes=2", "--ntasks=2", *command, **slurm)

    assert done.returncode == 0 and done.stderr.count("Model nano") == 1, done.stderr
    assert json.loads((runs / "a/run.json").read_text())["hardware"]["ranks"] == 2
    assert losses(runs / "a") == pytest.approx(losses(runs / "alone"), abs=1e-4)


@pytest.mark.slow
def test_the_example_pauses_at_its_time_limit_requeues_and_finishes(slurm, shards, runs):
    options = {**EXACT, "max_steps": 40, "lr": 2e-4, "save_every": 0}
    fit(settings(shards, runs / "alone", **options))
    example = (ROOT / "examples/slurm.sbatch").read_text()
    (runs / "job").write_text(example.replace("#SBATCH --gpus-per-node=4\n", ""))
    small = ("--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", f"--output={runs}/log")

    job = run(
        "sbatch", *small, runs / "job", *flags(shards, runs / "a", **options), cwd=runs, **slurm
    )
    wait_until(lambda: (runs / "a/metrics.jsonl").exists() and len(losses(runs / "a")) > 1)
    run("scancel", "--signal=TERM", job.stdout.strip(), **slurm).check_returncode()
    wait_until(lambda: not run("squeue", "-h", **slurm).stdout, 400, 1)

    log = (runs / "log").read_text()
    assert "Paused on SIGTERM" in log and "Resuming" in log and "Finished at step 40" in log, log
    assert losses(runs / "a") == pytest.approx(losses(runs / "alone"), abs=1e-4)
