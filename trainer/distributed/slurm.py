"""Makes the tasks of one `srun` the ranks of one job."""

import re
from collections.abc import Mapping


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


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],cpu1`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _tasks_per_node(counts: str) -> list[int]:
    """`4(x2),3` is [4, 4, 3]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
