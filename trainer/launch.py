"""Runs a job's body on each rank, so that a failure's cause is the last thing that ofax prints."""

import io
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ofax.console import run_command
from ofax.errors import OfaxError

Body = Callable[..., int | None]

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting|Application timeout"
    r"|remote process exited"
)


def run_rank(body: Body, *arguments: Any) -> int:
    """Runs this process's part of a job, and returns its exit status."""
    from trainer import ranks

    try:
        status = body(*arguments) or 0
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
    return status


def launch(count: int, body: Body, *arguments: Any) -> int:
    """Runs a job of `count` ranks on this machine. One rank runs in this very process."""
    if count < 1:
        raise OfaxError("--ranks must be 1 or more.")
    if count == 1:
        return run_rank(body, *arguments)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="ofax-") as scratch:
        processes = [
            context.Process(target=_child, args=(rank, count, Path(scratch), body, arguments))
            for rank in range(count)
        ]
        for process in processes:
            process.start()

        def pass_on(number: int, _frame: object) -> None:
            for process in processes:
                if process.pid and process.is_alive():
                    os.kill(process.pid, number)

        before = [(n, signal.signal(n, pass_on)) for n in (signal.SIGINT, signal.SIGTERM)]
        try:
            return _supervise(processes, Path(scratch))
        finally:
            for number, handler in before:
                signal.signal(number, handler)


def _supervise(processes: list[Any], scratch: Path) -> int:
    status, running = 0, {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        # A rank's loader workers hold its sentinel open, so it is asked directly as well.
        multiprocessing.connection.wait(running, timeout=0.5)
        for sentinel, rank in list(running.items()):
            code, cause = processes[rank].exitcode, scratch / f"cause-{rank}"
            if code is None:
                continue
            del running[sentinel]
            if code < 0 or cause.exists():
                for process in processes:
                    process.kill()
                    process.join()
                if cause.exists():
                    print(cause.read_text(), end="", file=sys.stderr)
                    return code
                raise OfaxError(
                    f"Rank {rank} was ended by {signal.Signals(-code).name}. If memory ran out, "
                    "`ofax plan` shows settings that fit. The same command resumes."
                )
            status = status or code
    return status


def _child(rank: int, count: int, scratch: Path, body: Body, arguments: tuple[Any, ...]) -> None:
    from trainer.ranks import STORE_VARIABLE

    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ[STORE_VARIABLE] = str(scratch / "rendezvous")
    cause = io.StringIO()
    try:
        status = run_command(lambda: run_rank(body, *arguments), errors=cause)
    except Exception:
        traceback.print_exc(file=cause)
        status = 1
    if cause.getvalue():
        (scratch / f"cause-{rank}").write_text(cause.getvalue())
    sys.exit(status)
