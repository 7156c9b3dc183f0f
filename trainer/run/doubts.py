"""Reasons to doubt a finished run, each with what to change."""

from ofax.models.calibration import FEWEST_ROWS
from ofax.models.store import model_notes
from trainer.run.folder import VALIDATIONS, RunFolder

_FEWEST_STEPS = 15


def doubts(run: RunFolder) -> list[str]:
    steps = run.info()["step"]
    found = []
    if steps < _FEWEST_STEPS:
        found.append(
            f"This run took only {steps} step(s), which is too short to learn much. Raise --epochs "
            "or --max-steps, or lower --batch-size."
        )
    validations = run.rows(VALIDATIONS)
    if not validations:
        return found
    settings, tasks = run.settings(), validations[-1]["tasks"]
    rows = sum(task["examples"] for task in tasks.values())
    bare = model_notes(run.model).get("bare_tasks", ())
    unexplained = sum(tasks[task].get("unexplained", 0) for task in tasks if task not in bare)
    if settings["explanations"] and 2 * unexplained > rows:
        found.append(
            f"At the end, the model gave no reason for {unexplained:,} of {rows:,} val rows. Train "
            "longer, or with a higher --lr. If most of your rows have no explanation, `ofax label` "
            "can write them, and --ask-why asks for one."
        )
    if settings.get("stop_when_learnt") and steps == settings["max_steps"]:
        found.append(
            f"The run ended at its cap. The same command with --max-steps {2 * steps} goes on."
        )
    if rows < FEWEST_ROWS:
        found.append(
            f"Validation had only {rows} row(s), which is too few to judge the model by, or to "
            f"calibrate its confidence. That takes at least {FEWEST_ROWS} val rows: add rows, or "
            "hold more out with a split column."
        )
    return found
