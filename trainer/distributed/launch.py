"""Runs a job's body on each rank, so that a failure's cause is the last thing that ofax prints."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ofax.common.console import configure, owns_process, quieten_other_ranks
from ofax.common.doors import python_door, speaking_to_python
from ofax.errors import OfaxError
from trainer.distributed import STORE_VARIABLE
from trainer.distributed.signals import handling_stop_signals
from trainer.distributed.slurm import launcher_variables

T = TypeVar("T")

_JOB = "job.pickle"
_MESSAGES = "messages.jsonl"
_listeners: list[Callable[[Any], None]] = []
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting|Application timeout"
    r"|remote process exited"
)


def tell_caller(message: Any) -> None:
    """From the first rank to the program that launched the job, if that is `listening`."""
    if _listeners:
        _listeners[-1](message)


@contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """`listener` runs in this very process, however many ranks a job has. Messages are JSON."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def run_rank(body: Callable[..., T], *arguments: Any) -> T:
    """Runs this process's part of a job."""
    os.environ.update(launcher_variables(os.environ))
    quieten_other_ranks()

    from trainer.distributed import ranks

    try:  # A command's standard output is for its result, whatever a library prints.
        with redirect_stdout(sys.stderr) if owns_process() else nullcontext():
            result = body(*arguments)
    except (ranks.FailedElsewhere, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _LOST_PEER.search(str(error)):
            raise
        # On the failed rank's machine the launcher ends us meanwhile, and the cause stays last.
        time.sleep(5)
        raise OfaxError(
            f"Rank {os.environ['RANK']} stops, because another rank failed or cannot be reached. "
            "That rank's output has the cause. The same command resumes."
        ) from None
    ranks.leave()
    return result


def launch(count: int, body: Callable[..., T], *arguments: Any) -> T:
    """Runs a job of `count` ranks on this machine. One rank runs in this very process.

    Returns the first rank's result, or raises the error of the rank that failed first.
    """
    if count < 1:
        raise OfaxError(f"A job needs at least one rank, not {count}.")
    if count == 1:
        return run_rank(body, *arguments)
    with tempfile.TemporaryDirectory(prefix="ofax-") as scratch:
        # cloudpickle also carries functions that were written in a notebook.
        Path(scratch, _JOB).write_bytes(cloudpickle.dumps((body, arguments, speaking_to_python())))
        Path(scratch, _MESSAGES).touch()
        command = [sys.executable, "-P", "-m", __name__, scratch]
        sizes = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        shared = {**os.environ, **sizes, STORE_VARIABLE: f"{scratch}/rendezvous"}
        shared["PYTHONPATH"] = os.pathsep.join(sys.path)  # The ranks import what we import.
        processes = [
            subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(count))
        ]

        def pass_on(number: int, _frame: object) -> None:
            for process in processes:
                process.send_signal(number)

        try:
            with handling_stop_signals(pass_on):
                return _supervise(processes, Path(scratch))
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _supervise(processes: list["subprocess.Popen[bytes]"], scratch: Path) -> Any:
    """Waits until all have ended, or one has failed."""
    heard = 0
    while True:
        codes = [process.poll() for process in processes]
        heard = _pass_on_messages(scratch / _MESSAGES, heard)
        for rank, code in enumerate(codes):
            if code and code < 0:
                raise OfaxError(
                    f"rank {rank} was ended by {signal.Signals(-code).name}. If memory ran out, "
                    "`ofax plan` shows settings that fit. The same command resumes."
                )
            if code and (cause := scratch / f"outcome-{rank}").exists():
                raise pickle.loads(cause.read_bytes())
            if code:
                raise OfaxError(f"rank {rank} could not start. Its output above says why.")
        if None not in codes:
            return pickle.loads((scratch / "outcome-0").read_bytes())
        time.sleep(0.1)


def _pass_on_messages(path: Path, offset: int) -> int:
    """Returns where the whole lines end."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                break
            tell_caller(json.loads(line))
            offset += len(line)
    return offset


def _run_child(scratch: Path) -> int:
    """All pickles in `scratch` are this job's own."""
    configure()

    def write(message: Any) -> None:
        with (scratch / _MESSAGES).open("a") as file:
            file.write(json.dumps(message) + "\n")

    try:
        body, arguments, for_python = pickle.loads((scratch / _JOB).read_bytes())
        with listening(write), python_door() if for_python else nullcontext():
            outcome = run_rank(body, *arguments)
    except (OfaxError, OSError, KeyboardInterrupt) as error:
        outcome = error
    except Exception:
        outcome = RuntimeError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
    (scratch / f"outcome-{os.environ['RANK']}").write_bytes(pickle.dumps(outcome))
    return int(isinstance(outcome, BaseException))


if __name__ == "__main__":
    # The loop tells the module of this name, and not `__main__`.
    from trainer.distributed.launch import _run_child as run_child

    sys.exit(run_child(Path(sys.argv[1])))
