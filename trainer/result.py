"""What a training job came to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.run_folder import STEPS, VALIDATIONS, RunFolder


@dataclass(frozen=True)
class Run:
    """Only the first rank's has the scores and the registered version."""

    folder: Path
    step: int
    finished: bool
    signal: int = 0
    """The number of the signal that paused it, if one did."""
    scores: dict[str, Any] | None = None
    """On the test splits, with --test."""
    registered: str | None = None
    """The models:/ name of its version, if this job registered one."""

    @property
    def model(self) -> Path:
        return RunFolder(self.folder).model

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return RunFolder(self.folder).rows(STEPS)

    @property
    def validations(self) -> list[dict[str, Any]]:
        """The lines of validation.jsonl."""
        return RunFolder(self.folder).rows(VALIDATIONS)
