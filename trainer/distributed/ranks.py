"""The processes of one job, and the few things that they do together."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ofax.common.hardware import local_device, select_device
from ofax.errors import OfaxError
from trainer.distributed import STORE_VARIABLE
from trainer.distributed.slurm import refuse_isolated_gpus

T = TypeVar("T")


class FailedElsewhere(Exception):
    """Another rank failed, and says why itself."""


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def on_this_machine(self) -> int:
        return _local_count(self.count)

    @property
    def store(self) -> distributed.Store:
        """The job's key-value store, which unlike a collective may be used from any thread."""
        world: Any = distributed.group.WORLD
        return world.get_group_store()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def max(self, value: int) -> int:
        if self.count == 1:
            return value
        tensor = torch.tensor(int(value), device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return int(tensor)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on the first rank while the others wait. All get its result."""
        try:
            result = action() if self.first else None
        except Exception:
            self.gather((False, None))
            raise
        succeeded, shared = self.gather((True, result))[0]
        if not succeeded:
            raise FailedElsewhere
        return shared  # type: ignore[return-value]


def join() -> Ranks:
    """Joins the job that the environment describes. Without a launcher, that is a job of one."""
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    device = local_device()
    select_device(device)
    if not distributed.is_initialized():
        _start_group(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device)
    return Ranks(distributed.get_rank(), distributed.get_world_size(), device)


def _local_count(count: int) -> int:
    local_master = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return int(stated or (count if local_master else 1))


def _start_group(rank: int, count: int, device: torch.device) -> None:
    # Groups that DeepSpeed adds take torch's defaults, so those are set rather than passed.
    timeout = timedelta(minutes=float(os.environ.get("DEEPSPEED_TIMEOUT", "30")))
    c10d: Any = distributed.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    here = _local_count(count)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // here))
    if here == count and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = distributed.get_default_backend_for_device(device)
    store = _store(rank, count, timeout)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=count, timeout=timeout
    )
    world: Any = distributed.group.WORLD
    refuse_isolated_gpus(os.environ, world.get_group_store())


def _store(rank: int, count: int, timeout: timedelta) -> distributed.Store | None:
    """Where the ranks meet. None leaves it to torch, which listens on every interface."""
    if count == 1:
        return distributed.HashStore()
    if path := os.environ.get(STORE_VARIABLE):
        return distributed.FileStore(path, count)
    address, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", "29500"))
    if address != "127.0.0.1" or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    try:
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
    except OSError as error:
        raise OfaxError(
            f"Cannot listen on port {port} ({error.strerror}). Give the launcher another, "
            f"such as --master_port {port + 1}."
        ) from None
    return distributed.TCPStore(address, port, count, rank == 0, timeout, master_listen_fd=listener)


def leave() -> None:
    """A group of one stays: DeepSpeed remembers it, and this process may train again."""
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        distributed.destroy_process_group()
