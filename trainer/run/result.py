"""What a training job came to."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ofax.common.console import figure
from ofax.evaluation.reporting.formats import RENDERERS, Table
from ofax.evaluation.reporting.notes import describe_flattering
from ofax.results import Guess, Scores, StepLine, ValidationLine
from ofax.verdict import guesses_in, lead_table, verdict
from trainer.run.folder import STEPS, VALIDATIONS, RunFolder


@dataclass(frozen=True)
class Run:
    """A finished or paused run. Only the first rank's has the scores and the registered version."""

    folder: Path
    step: int
    finished: bool
    signal: int = 0
    """The number of the signal that paused it, if one did."""
    scores: Scores | None = None
    """On the test splits, with --test."""
    registered: str | None = None
    """The models:/ name of its version, if this job registered one."""

    @property
    def model(self) -> Path:
        return RunFolder(self.folder).model

    @property
    def history(self) -> list[StepLine]:
        """The lines of metrics.jsonl."""
        return cast(list[StepLine], RunFolder(self.folder).rows(STEPS))

    @property
    def validations(self) -> list[ValidationLine]:
        """The lines of validation.jsonl."""
        return cast(list[ValidationLine], RunFolder(self.folder).rows(VALIDATIONS))

    @property
    def guesses(self) -> dict[str, Guess]:
        """By task, on the test rows if it was tested, and else on the val rows of its model."""
        from ofax.models.store import model_notes

        judged = self.scores or model_notes(self.model).get("validation") or {"tasks": {}}
        return guesses_in(judged["tasks"])

    @property
    def verdict(self) -> str:
        """Whether its model beats guessing, and what to do next."""
        said = verdict(self.guesses, "the test" if self.scores else "the val")
        if not said and self.validations:
            return "This run has no comparison with guessing. `ofax evaluate` makes one."
        return said or (
            "Nothing was validated, so there are too few rows to tell whether the model beats "
            "guessing. Score it on held-out rows, with `ofax evaluate`."
        )

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from ofax.evaluation.reporting.plots import training_plots
        from ofax.evaluation.reporting.scores import score_tables
        from ofax.pages import render_fragment

        tables = [validation_table(self.validations[-1])] if self.validations else []
        return render_fragment(
            "run",
            heading=f"{self.folder}: {'finished ' if self.finished else ''}at step {self.step:,}",
            verdict=self.verdict if self.finished else "",
            curves=training_plots(self.history, self.validations) if self.history else {},
            tables=tables + (score_tables(self.scores) if self.scores else []),
        )


def describe_outcome(run: Run) -> str:
    tables = [Table(*lead_table(guesses))] if (guesses := run.guesses) else []
    return RENDERERS["text"](tables, [], run.verdict).rstrip() + "\n"


def validation_table(line: Mapping[str, Any]) -> Table:
    rows = []
    has_boxes = any("boxes" in found for found in line["tasks"].values())
    for task, found in line["tasks"].items():
        whole = f" of {found['sampled_from']:,}" if "sampled_from" in found else ""
        guessing = (found.get("guess") or {}).get("accuracy")
        figures = map(figure, (found["accuracy"], guessing, found["bertscore"]))
        rows.append([task, f"{found['examples']:,}{whole}", figure(found["loss"], 3), *figures])
        if has_boxes:
            floor = found["boxes"]["pointing"]["floor"] if "boxes" in found else None
            rows[-1] += map(figure, (found.get("pointing"), floor, found.get("boxes_found")))
    header = ["task", "rows", "loss", "accuracy", "guessing", "BERTScore"]
    header += ["pointing", "floor", "boxes found"] if has_boxes else []
    caption = f"Validation at step {line['step']:,}{describe_flattering(line['tasks'])}"
    return Table(caption, header, rows)
