"""Whether a model has learnt anything, in one sentence, and what to do next."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from ofax.common.console import figure, with_interval
from ofax.results import Guess, Lead, Verdict

Guesses = Mapping[str, Guess]
"""By task."""

_WORDS: dict[Verdict, str] = {
    "ahead": "ahead of guessing",
    "no_better": "no better than guessing",
    "too_few_rows": "too few rows to tell",
}
_NEXT: dict[Verdict, str] = {
    "no_better": "Do not rely on it there: check that the pictures show the answer and that the "
    "labels are right, and then add rows, train longer, or start from a larger pretrained model.",
    "too_few_rows": "Score it on more held-out pictures before you rely on it there.",
    "ahead": "Next, read its wrong answers in the report of `ofax evaluate`.",
}
"""The most urgent first."""
_MOST_NAMED = 2


def guesses_in(tasks: Mapping[str, Any]) -> dict[str, Guess]:
    """Of the tasks in scores or in a validation. Those of earlier releases have none."""
    return {task: found["guess"] for task, found in tasks.items() if found.get("guess")}


def validated_guesses(notes: Mapping[str, Any]) -> dict[str, Guess]:
    """From a model's notes."""
    return guesses_in((notes.get("validation") or {}).get("tasks", {}))


def verdict(guesses: Guesses, rows: str = "these") -> str:
    """Empty without guesses."""
    if not guesses:
        return ""
    return f"On {rows} rows, {_judged('the model', guesses)}. {_advice(guesses)}"


def cautions(validated: Guesses) -> dict[str, str]:
    """The verdict on each task in which a model, or one of its questions, only guesses."""
    alone = {task: {task: guess} for task, guess in validated.items()}
    return {
        task: verdict(own, "its val") for task, own in alone.items() if "no_better" in _kinds(own)
    }


def verdicts(systems: Mapping[str, Guesses]) -> str:
    """Of several systems, by their names."""
    each = "; ".join(_judged(name, guesses) for name, guesses in systems.items() if guesses)
    return each and f"On these rows, {each}."


def _judged(subject: str, guesses: Guesses) -> str:
    named: dict[Verdict, list[str]] = {kind: [] for kind in _WORDS}
    for name, lead in _worth_naming(guesses):
        accuracy = lead["accuracy"] + lead["lead"]
        named[lead["verdict"]].append(
            f"{name} ({accuracy:.1f}% right against {lead['accuracy']:.1f}%)"
        )
    clauses: list[str] = []
    for kind, names in named.items():
        if names:
            who = "it" if clauses else subject
            clause = f"{who} is {_WORDS[kind]}"
            if kind == "too_few_rows":
                clause = f"there are {_WORDS[kind]} whether {who} beats guessing"
            clauses.append(f"{clause} for {' and '.join(names)}")
    return ", but ".join(clauses[:2]) + "".join(f", and {clause}" for clause in clauses[2:])


def _advice(guesses: Guesses) -> str:
    return next(words for kind, words in _NEXT.items() if kind in _kinds(guesses))


def _kinds(guesses: Guesses) -> set[Verdict]:
    return {lead["verdict"] for _, lead in _worth_naming(guesses)}


def _worth_naming(guesses: Guesses) -> Iterator[tuple[str, Lead]]:
    for task, guess in guesses.items():
        yield task, guess
        for each in for_a_sentence(guess)["questions"]:
            yield f'"{each["question"]}"', each


def for_a_sentence(guess: Guess) -> Guess:
    """With only the questions whose failure the task's lead would hide. That fits in a tag."""
    failed = [each for each in guess.get("questions", ()) if each["verdict"] == "no_better"]
    worst = sorted(failed, key=lambda each: each["lead"])[:_MOST_NAMED] if guess["ahead"] else []
    return {
        **guess,
        "questions": [{**each, "question": _short(each["question"])} for each in worst],
    }


def _short(question: str) -> str:
    return textwrap.shorten(question, 60, placeholder="...")


def lead_table(guesses: Guesses) -> tuple[str, list[str], list[list[str]]]:
    """Its caption, header and rows."""

    def line(name: str, lead: Lead) -> list[str]:
        accuracies = map(figure, (lead["accuracy"] + lead["lead"], lead["accuracy"]))
        gain = with_interval(lead["lead"], lead["interval"], "+")
        return [name, f"{lead['rows']:,}", *accuracies, gain]

    rows = []
    for task, guess in guesses.items():
        rows.append(line(task, guess))
        rows += (line(f"- {_short(each['question'])}", each) for each in guess.get("questions", ()))
    from_train = all(guess["from_train"] for guess in guesses.values())
    source = "in training" if from_train else "in these rows"
    caption = f"Beside guessing, which gives each question its commonest answer {source}"
    if (looks := max((guess["looks"] for guess in guesses.values()), default=1)) > 1:
        caption += f". Training validated on these rows, so the intervals allow for {looks} tries"
    return caption, ["task", "rows", "accuracy", "guessing", "lead [95%]"], rows


def few_templates(tasks: Mapping[str, Any]) -> list[str]:
    return [
        f"The reasons of {task} are {found['templates']} fixed text(s), so their scores mean little"
        for task, found in tasks.items()
        if "templates" in found
    ]
