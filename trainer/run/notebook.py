"""A run's curves and scores, as a notebook shows them."""

import time
from pathlib import Path
from typing import Any

from trainer.run.result import Run

_SECONDS_BETWEEN_DRAWINGS = 20


class LiveView:
    """One output of the cell, which is drawn anew as training goes on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._output: Any = None
        self._drawn = time.monotonic()

    def __call__(self, line: dict[str, Any]) -> None:
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWINGS:
            self.show(Run(self._folder, line["step"], finished=False))

    def show(self, run: Run) -> None:
        from IPython.display import display

        if self._output is None:
            self._output = display(run, display_id=True)
        else:
            self._output.update(run)
        self._drawn = time.monotonic()
