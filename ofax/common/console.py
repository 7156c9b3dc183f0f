"""What people see: results on standard output; progress, warnings and errors on standard error."""

import atexit
import gc
import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError

_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str) -> None:
    """Prints a result, which may quote a user's cell or a model's reply."""
    print(printable(text), flush=True)


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg = printable(without_secrets(record.getMessage()))
    record.args = None
    return True


log = logging.getLogger("ofax")
log.addFilter(_make_safe)

_is_program = False
_running_commands = 0


def owns_process() -> bool:
    """Whether ofax runs as a command, and not inside a caller's script or notebook."""
    return _is_program


def in_command() -> bool:
    """Whether the user gave flags, and not keywords."""
    return _running_commands > 0


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        write = tqdm.write if sys.stderr.isatty() or in_notebook() else print
        write(prefix + record.getMessage(), file=sys.stderr)


class _AsLines(io.StringIO):
    """Gives a progress bar's drawings lines of their own, as a log file needs: at first one every
    five seconds, and in a long job one a minute.
    """

    def __init__(self) -> None:
        super().__init__()
        self._began = self._printed = time.monotonic()
        self._held = ""

    def write(self, text: str) -> int:
        now = time.monotonic()
        self._held = text.replace("\x1b[A", "").strip() or self._held
        is_due = now - self._printed >= min(max((now - self._began) / 20, 5), 60)
        if self._held and (is_due or text == "\n"):  # A bar that stays ends its line.
            print(self._held, file=sys.stderr, flush=True)
            self._printed, self._held = now, ""
        return len(text)


def configure() -> None:
    """Shows our messages, and sets the libraries up. For programs, not for `import ofax`."""
    global _is_program
    _is_program = True
    for name, value in {
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # Lengths vary from pass to pass.
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors: far fewer page faults.
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
    }.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():  # They would redraw themselves all over a log file.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The libraries hold millions of lasting objects. Searching them for garbage, again and again
    # while they load and once more at exit, would take seconds.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may not know every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not log.handlers:
        log.addHandler(_AboveProgressBars())
        log.setLevel(logging.INFO)
        log.propagate = False
    quieten_other_ranks()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def quieten_other_ranks() -> None:
    """The first rank speaks for a job. The others show only their errors."""
    if not is_first_rank():
        log.setLevel(logging.ERROR)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows messages and bars while a Python caller waits, unless it has set up our logger."""
    if log.handlers or not log.propagate:
        yield
        return
    handler, level = _AboveProgressBars(), log.level
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


@contextmanager
def only_bars_and_warnings() -> Iterator[None]:
    """On the screen. A run's own log still gets every message."""
    screens = [handler for handler in log.handlers if isinstance(handler, _AboveProgressBars)]
    for handler in screens:
        handler.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for handler in screens:
            handler.setLevel(logging.NOTSET)


def run_command(command: Callable[[], int | None]) -> int:
    """Runs a program's body and returns its exit status. A user's mistake gets no traceback."""
    global _running_commands
    configure()
    _running_commands += 1
    try:
        return command() or 0
    except OfaxError as error:
        print(f"error: {printable(without_secrets(str(error)))}", file=sys.stderr)
    except OSError as error:
        if error.errno is None:
            raise
        place = printable(f"{error.filename}: ") if error.filename else ""
        print(
            f"error: {place}{error.strerror}. Mend that and run this again.",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        _running_commands -= 1
    return 1


def progress(label: str, total: int | None = None, **options: Any) -> "tqdm[Any]":
    live = sys.stderr.isatty() or in_notebook()
    return tqdm(
        desc=label,
        total=total,
        file=sys.stderr if live else _AsLines(),
        position=None if sys.stderr.isatty() else 0,  # Only a terminal can move up a line.
        dynamic_ncols=sys.stderr.isatty(),
        mininterval=0.2 if live else 1,
        miniters=0,
        delay=0.5,
        disable=not log.isEnabledFor(logging.INFO),
        **options,
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    from tabulate import tabulate

    cells = [list(map(printable, row)) for row in (header, *rows)]
    return tabulate(cells, (), "plain", preserve_whitespace=True, **alignment(header, labels))


def alignment(header: Sequence[str], labels: int) -> dict[str, Any]:
    """For tabulate: the first `labels` columns go to the left, and the figures to the right."""
    sides = ["left" if place < labels else "right" for place in range(len(header))]
    return {"colalign": sides, "disable_numparse": True}


def figure(value: float | None, digits: int = 1) -> str:
    """A dash stands for what was not measured."""
    return "-" if value is None else f"{value:.{digits}f}"


def with_interval(
    value: float | None, bounds: list[float] | None, sign: str = "", form: str = ".1f"
) -> str:
    if value is None or bounds is None:
        return "-" if value is None else f"{value:{sign}{form}}"
    return f"{value:{sign}{form}} [{bounds[0]:{sign}{form}}, {bounds[1]:{sign}{form}}]"


def duration(seconds: float) -> str:
    for unit, length in {"days": 86_400, "hours": 3600, "minutes": 60}.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.{int(seconds < 10 * length)}f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
