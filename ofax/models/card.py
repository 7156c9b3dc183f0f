"""A model card: where a model came from, how it scores, and exactly how to ask it.

Users' words go only into indented blocks, where Markdown leaves them as they are.
"""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ofax.common.console import figure, table
from ofax.common.files import write_text
from ofax.common.privacy import for_sharing
from ofax.models.base import Backbone, Base
from ofax.records import Example, Inputs, Prompt, Target
from ofax.tasks import get_task, task_names
from ofax.tasks.general import General
from ofax.verdict import few_templates, guesses_in, lead_table, verdict

CARD = "README.md"
_ANSWERS = {"accuracy": "accuracy", "lenient_accuracy": "lenient"}
_SCORED = {**_ANSWERS, "filtered/meteor": "METEOR", "filtered/cider": "CIDEr"}
_SCORED["filtered/bertscore"] = "BERTScore"
_VALIDATED = {**_ANSWERS, "bertscore": "BERTScore"}
_CHOICES = ("FIRST", "SECOND", "THIRD", "FOURTH")


def write_card(
    folder: Path,
    model: Backbone,
    notes: Mapping[str, Any],
    scores: Mapping[str, Any] | None = None,
    *,
    adapter: bool = False,
) -> None:
    """`scores` have names like test/vqax/accuracy, as a registered version's tags do."""
    notes = for_sharing(dict(notes))
    tasks = task_names(notes.get("task") or "vqax")
    reply = model.traits.reply_format.write(Target("ANSWER", "EXPLANATION"))
    parts = [
        "# A model that explains its answers",
        _block(textwrap.fill(_verdict(notes, scores or {}), 100)),
        f'It replies to a question about a picture with "{reply}". An '
        "explanation is what the model says, which need not be how it reached its answer.",
        "## Base and data",
        _block(table(["", ""], list(_origin(model, notes)), labels=2).strip("\n")),
        "## Scores",
        *(list(_scores(notes, scores or {})) or ["These weights have not been scored."]),
        "## The prompt",
        "Asked in other words, it may answer otherwise, or give no reason. The user's turn has "
        f"{_pictures_taken(model.traits.inputs)}, and then this text:",
        *(text for task in tasks for text in _prompts(model, task)),
        "## Using it",
        *_usage(model, tasks[0], _base(notes) if adapter else None),
    ]
    write_text(folder / CARD, "\n\n".join(parts) + "\n")


def _verdict(notes: Mapping[str, Any], scores: Mapping[str, Any]) -> str:
    """By the test rows if those were scored, which played no part in choosing the weights."""
    tested = (re.fullmatch(r"test/([^/]+)/guess", name) for name in scores)
    guesses = {match[1]: json.loads(scores[match[0]]) for match in tested if match}
    validated = guesses_in((notes.get("validation") or {}).get("tasks", {}))
    said = verdict(guesses, "the test") or verdict(validated, "the val")
    return said or "These weights have not been compared with guessing. `ofax evaluate` does that."


def _block(text: str) -> str:
    return textwrap.indent(text, "    ")


def _base(notes: Mapping[str, Any]) -> Base:
    return Base(notes["base"], notes.get("base_dtype", "auto"), bool(notes.get("quantize")))


def _origin(model: Backbone, notes: Mapping[str, Any]) -> Iterator[list[str]]:
    first, *later = model.traits.lineage or [notes.get("converted_from") or "not recorded"]
    yield ["base", first]
    for name in later:
        yield ["then", name]
    if notes.get("quantize"):
        yield ["", "held in 4 bits (NF4) in training"]
    for task in task_names(notes["task"]) if notes.get("task") else ():
        rows = notes.get("examples", {}).get(task)
        yield ["trained on", f"{task}, {rows:,} rows" if rows else task]
    if notes.get("reward"):
        yield ["rewards", " ".join(notes["reward"])]
    for step in notes.get("reward_changed_after", ()):
        yield ["", f"a reward's code was changed after step {step:,}"]
    yield from ([name, str(notes[name])] for name in ("step", "fingerprint") if name in notes)


def _scores(notes: Mapping[str, Any], scores: Mapping[str, Any]) -> Iterator[str]:
    scored = [m[1] for name in scores if (m := re.fullmatch(r"(\w+/[^/]+)/protocol", name))]
    rows = [
        [
            *place.split("/"),
            scores[f"{place}/protocol"],
            scores.get(f"{place}/decoding", "greedy"),
            _count(scores.get(f"{place}/rows")),
            *(
                figure(float(v) if (v := scores.get(f"{place}/{n}")) is not None else v)
                for n in _SCORED
            ),
        ]
        for place in scored
    ]
    if rows:
        yield (
            "Lenient accuracy forgives case, punctuation and articles. Explanations are scored "
            "where the answer was right. A dash did not run, or had no such rows."
        )
        header = ["split", "task", "protocol", "decoding", "rows", *_SCORED.values()]
        yield _block(table(header, rows, 4))
    for place in scored:
        if count := scores.get(f"{place}/pictures_in_train"):
            yield f"{_count(count)} of the pictures of `{place}` are also in train."
    if validation := notes.get("validation"):
        rows = [
            [task, f"{found['examples']:,}", *(figure(found.get(n)) for n in _VALIDATED)]
            for task, found in validation["tasks"].items()
        ]
        yield "These weights' validation in training, in which every row is scored:"
        heading = f"protocol ofax, judged by {validation['criterion']}"
        yield _block(f"{heading}\n{table(['task', 'rows', *_VALIDATED.values()], rows)}")
        if guesses := guesses_in(validation["tasks"]):
            caption, header, rows = lead_table(guesses)
            yield _block(f"{textwrap.fill(caption, 100)}\n{table(header, rows)}")
        yield from (f"{note}." for note in few_templates(validation["tasks"]))
        for task, found in validation["tasks"].items():
            if count := found.get("pictures_in_train"):
                yield f"{count} of the pictures of `val/{task}` are also in train."


def _count(value: Any) -> str:
    """A registered version's tag may spell it with decimals."""
    return "-" if value is None else f"{float(value):,.0f}"


def picture_names(count: int) -> list[str]:
    return ["photo.jpg", *(f"photo{number}.jpg" for number in range(2, count + 1))][:count]


def _example(model: Backbone, task: str, question: str, *, choices: bool = False) -> Prompt:
    offered = _CHOICES if choices or task == "vcr" else ()
    pictures = (b"?",) * model.traits.inputs.most_pictures
    context = "CONTEXT" if model.traits.inputs.context else ""
    example = Example("", task, question, pictures, offered, typed=True, context=context)
    return get_task(task).prompt(example)


def _prompts(model: Backbone, task: str) -> Iterator[str]:
    for choices in (False, True) if isinstance(get_task(task), General) else (False,):
        yield f"For `{task}`, with choices:" if choices else f"For `{task}`:"
        prompt = _example(model, task, "QUESTION", choices=choices)
        yield _block(model.processor.question(prompt, (1, 1)))


def _pictures_taken(inputs: Inputs) -> str:
    if inputs.fewest_pictures == inputs.most_pictures:
        return "the picture" if inputs.most_pictures == 1 else f"{inputs.most_pictures} pictures"
    return f"from {inputs.fewest_pictures} to {inputs.most_pictures} pictures"


def _usage(model: Backbone, task: str, base: Base | None) -> Iterator[str]:
    question = "Someone is surfing." if task == "esnlive" else "What is this?"
    prompt = _example(model, task, question)
    folder = 'folder = "."  # This one.\n\n'
    if base is None:
        files = picture_names(model.traits.inputs.most_pictures)
        asked = f"{files[0] if len(files) == 1 else files!r}, {question!r}, task={task!r}"
        asked += f", choices={list(_CHOICES)}" if prompt.example.choices else ""
        asked += ", context='CONTEXT'" if prompt.example.context else ""
        asking = f"ofax.load(folder).ask({asked})"
        yield "With ofax, which builds the prompt:"
        yield _block(f"import ofax\n\n{folder}print({asking}.text)")
    if base and base.name.startswith(("./", "models:/")):
        yield "The base is on no hub. Get it from the adapter's maker, and put it where this says."
    if plain := model.plain_usage(prompt, base):
        imports, _, rest = plain.partition("\n\n")
        yield "With plain transformers and PEFT:" if base else "With plain transformers:"
        yield _block(f"{imports}\n\n{folder.strip()}\n{rest}")
