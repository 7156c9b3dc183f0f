"""Starts an embedded Ray that talks to nobody, or joins a cluster, and sizes the trials to it."""

import functools
import logging
import os
import signal
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ofax.errors import OfaxError
from trainer.distributed.signals import handling_stop_signals
from trainer.settings.groups import GPU_WORKERS

SUPERVISOR_CPUS = 0.01
"""What a trial of several ranks holds for itself. A whole core could starve its own ranks."""

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # A trial may end before its first validation.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",  # Trials start in the order in which they are proposed.
    "TUNE_WARN_THRESHOLD_S": "600",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def private_ray() -> Iterator[dict[str, str]]:
    """The variables under which Ray stays on loopback and contacts no outside address.

    Left alone it finds its IP through a socket to 8.8.8.8, and asks cloud metadata addresses where
    it is, even with usage statistics off, unless HOME holds a cluster config.
    """
    with tempfile.TemporaryDirectory(prefix="ofax-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        yield {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "HF_HOME": os.environ.get("HF_HOME") or f"{cache}/huggingface",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
        }


@contextmanager
def ray_session(address: str | None) -> Iterator[Any]:
    """The `ray` module, connected. An embedded Ray's processes have all ended when this does."""
    earlier = set(psutil.Process().children(recursive=True))
    # Ray sets handlers of its own, and the caller's come back at the end.
    stop_tidily = functools.partial(handling_stop_signals, signal.default_int_handler)
    with stop_tidily(), private_ray() as private, environment(_TUNE):
        with environment({} if address else private):
            import ray

            local = {
                "address": "local",
                "include_dashboard": False,
                "_node_ip_address": "127.0.0.1",
            }
            try:
                ray.init(
                    **({"address": address} if address else local),
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            except ConnectionError as error:
                raise OfaxError(
                    f"Cannot join Ray at {address}: {error}\nCheck --address and RAY_ADDRESS."
                ) from None
        try:
            with stop_tidily():
                yield ray
        finally:
            ours = set(psutil.Process().children(recursive=True)) - earlier
            ray.shutdown()
            for process in ours:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(list(ours), timeout=5)


@dataclass(frozen=True)
class Placement:
    ranks: int
    cpus: float
    """For each rank,"""
    gpus: int
    """as is this."""
    at_once: int

    @property
    def loader_workers(self) -> int | None:
        """With a GPU, one for each reserved core but the rank's own."""
        return min(max(int(self.cpus) - 1, 0), GPU_WORKERS) if self.gpus else None


def place(
    nodes: list[Mapping[str, float]],
    ranks: int,
    cpus: float | None,
    gpus: int | None,
    workers: int = GPU_WORKERS,
) -> Placement:
    """Refuses at once what `nodes` could never supply, for which Ray would wait forever."""
    gpus = int(any(node.get("GPU") for node in nodes)) if gpus is None else gpus
    if cpus is None:
        per_gpu = [node.get("CPU", 0) // node["GPU"] for node in nodes if gpus and node.get("GPU")]
        cpus = max(min(1 + workers, *per_gpu), 1) if per_gpu else 1
    room = sum(
        int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpus else 1e9)) for node in nodes
    )
    if room < ranks:
        total = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
        raise OfaxError(
            f"A trial needs {ranks} rank(s), each with {cpus:g} CPU and {gpus} GPU on one node. "
            f"The cluster's {total['CPU']:g} CPUs and {total['GPU']:g} GPUs have room for {room}. "
            "Lower --ranks-per-trial, --cpus-per-rank or --gpus-per-rank, or add nodes."
        )
    return Placement(ranks, cpus, gpus, room // ranks)
