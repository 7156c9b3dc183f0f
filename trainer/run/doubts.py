"""Reasons to doubt a finished run, each with what to change."""

from ofax.models.store import is_pretrained, model_notes
from ofax.verdict import validated_guesses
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
    notes = model_notes(run.model)
    bare = notes.get("bare_tasks", ())
    unexplained = sum(tasks[task].get("unexplained", 0) for task in tasks if task not in bare)
    if settings["explanations"] and 2 * unexplained > rows:
        found.append(
            f"At the end, the model gave no reason for {unexplained:,} of {rows:,} val rows. Train "
            "longer, or with a higher --lr. If most of your rows have no explanation, `ofax label` "
            "can write them, and --ask-why asks for one."
        )
    guesses = validated_guesses(notes)
    is_behind = any(guess["verdict"] == "no_better" for guess in guesses.values())
    if is_behind and not is_pretrained(run.model):
        found.append(
            "This model started from random weights, which is enough only for simple drawings. For "
            "photographs, give --model HuggingFaceTB/SmolVLM-256M-Instruct or a larger one."
        )
    elif settings.get("stop_when_learnt") and steps == settings["max_steps"]:
        found.append(
            f"The run ended at its cap. The same command with --max-steps {2 * steps} goes on."
        )
    return found
