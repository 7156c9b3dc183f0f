"""Runs a job's body on each rank, so that a failure's cause is the last thing that ofax prints."""

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ofax.common.console import quieten_other_ranks, run_command
from ofax.errors import OfaxError
from trainer.distributed import STORE_VARIABLE
from trainer.distributed.slurm import launcher_variables

Body = Callable[..., int | None]

_JOB = "job.pickle"
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting|Application timeout"
    r"|remote process exited"
)


def run_rank(body: Body, *arguments: Any) -> int:
    """Runs this process's part of a job, and returns its exit status."""
    os.environ.update(launcher_variables(os.environ))
    quieten_other_ranks()

    from trainer.distributed import ranks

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
    if count == 1:
        return run_rank(body, *arguments)
    with tempfile.TemporaryDirectory(prefix="ofax-") as scratch:
        Path(scratch, _JOB).write_bytes(pickle.dumps((body, arguments)))
        command = [sys.executable, "-P", "-m", __name__, scratch]
        sizes = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        shared = {**os.environ, **sizes, STORE_VARIABLE: f"{scratch}/rendezvous"}
        processes = [
            subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(count))
        ]

        def pass_on(number: int, _frame: object) -> None:
            for process in processes:
                process.send_signal(number)

        before = [(n, signal.signal(n, pass_on)) for n in (signal.SIGINT, signal.SIGTERM)]
        try:
            status, cause = _supervise(processes, Path(scratch))
        finally:
            for number, handler in before:
                signal.signal(number, handler)
            for process in processes:
                process.kill()
                process.wait()
    print(cause, end="", file=sys.stderr)
    return status


def _supervise(processes: list["subprocess.Popen[bytes]"], scratch: Path) -> tuple[int, str]:
    """Waits until all have ended, or one has failed. Gives the exit status, and any cause."""
    while True:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code and code < 0:
                return 1, (
                    f"error: rank {rank} was ended by {signal.Signals(-code).name}. If memory ran "
                    "out, `ofax plan` shows settings that fit. The same command resumes.\n"
                )
            if code and (cause := scratch / f"cause-{rank}").exists():
                return code, cause.read_text()
            if code and code < 128:  # It failed before it could write a cause, and said why itself.
                return code, ""
        if None not in codes:
            return max(code or 0 for code in codes), ""
        time.sleep(0.1)


def _run_child(scratch: Path) -> int:
    def job() -> int:
        body, arguments = pickle.loads((scratch / _JOB).read_bytes())  # Written by `launch`.
        return run_rank(body, *arguments)

    cause = io.StringIO()
    try:
        status = run_command(job, errors=cause)
    except Exception:
        traceback.print_exc(file=cause)
        status = 1
    if cause.getvalue():
        (scratch / f"cause-{os.environ['RANK']}").write_text(cause.getvalue())
    return status


if __name__ == "__main__":
    sys.exit(_run_child(Path(sys.argv[1])))
