"""Makes the tasks of one `srun` the ranks of one job."""

import re
from collections.abc import Mapping
from typing import Any

from ofax.errors import OfaxError


def launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torch and DeepSpeed expect of a launcher, for a task that srun started.

    Empty if another launcher has set them, as in `srun torchrun`, or if this is no such task: a
    batch script and an interactive shell also have some of Slurm's variables.
    """
    count = int(environment.get("SLURM_STEP_NUM_TASKS", "1"))
    if count == 1 or "RANK" in environment or "SLURM_PTY_PORT" in environment:
        return {}
    per_node = _tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
    # With --gpus-per-task, each task sees its own GPU alone.
    sees_one_gpu = re.fullmatch("[^,]+", environment.get("CUDA_VISIBLE_DEVICES", ""))
    step = 16 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    first = first_host(environment["SLURM_STEP_NODELIST"]) if len(per_node) > 1 else "127.0.0.1"
    # Two jobs may share a node, so the port is the step's own, below those that Linux hands out.
    overridable = {"MASTER_ADDR": first, "MASTER_PORT": str(15_000 + step % 15_000)}
    if cores := environment.get("SLURM_CPUS_PER_TASK"):
        overridable["OMP_NUM_THREADS"] = cores
    return {
        **{name: environment.get(name, value) for name, value in overridable.items()},
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(count),
        "LOCAL_RANK": "0" if sees_one_gpu else environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(per_node[int(environment["SLURM_NODEID"])]),
    }


def refuse_isolated_gpus(environment: Mapping[str, str], store: Any) -> None:
    """With --gpus-per-task under cgroups, each task of a node knows its own GPU as number 0, and
    cannot open its neighbours'. NCCL then fails with "invalid device ordinal" (NVIDIA/nccl#1066).

    Every rank calls it. They compare through the job's store, as a collective would be NCCL's.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    sees_one_gpu = re.fullmatch(r"\d+", visible)
    if "SLURM_NODEID" not in environment or "NCCL_P2P_DISABLE" in environment:
        return
    place = f"{environment['SLURM_NODEID']}/{visible}" if sees_one_gpu else ""
    store.set(f"gpu/{environment['RANK']}", place)
    everyone = [store.get(f"gpu/{rank}") for rank in range(int(environment["WORLD_SIZE"]))]
    places = [each for each in everyone if each]
    if len(set(places)) < len(places):
        raise OfaxError(
            "Several tasks of one node each see a single GPU under the same number, so NCCL "
            "cannot connect them. Ask Slurm for --gpus-per-node in place of --gpus-per-task, or "
            "add --gpu-bind=none."
        )


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],cpu1`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _tasks_per_node(counts: str) -> list[int]:
    """`4(x2),3` is [4, 4, 3]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
