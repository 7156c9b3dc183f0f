"""A model card: where a model came from, how it scores, and exactly how to ask it.

Users' words go only into indented blocks, where Markdown leaves them as they are.
"""

import dataclasses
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
from ofax.models.lessons import Lesson, Usual
from ofax.models.options import Decoding
from ofax.models.traits import Traits
from ofax.records import Example, Inputs, Target
from ofax.replies.boxes import MARK, NOTHING
from ofax.tasks import get_task, task_names
from ofax.tasks.general import General
from ofax.verdict import few_templates, guesses_in, lead_table, validated_guesses, verdict

CARD = "README.md"
_ANSWERS = {"accuracy": "accuracy", "lenient_accuracy": "lenient"}
_SCORED = {**_ANSWERS, "filtered/meteor": "METEOR", "filtered/cider": "CIDEr"}
_SCORED["filtered/bertscore"] = "BERTScore"
_VALIDATED = {**_ANSWERS, "bertscore": "BERTScore"}
_OF_BOXES = {"pointing": "pointing", "boxes_found": "boxes found"}
_CHOICES = ("FIRST", "SECOND", "THIRD", "FOURTH")
_SAMPLE_SIZE = (640, 480)
_SAMPLE_BOX = (64, 120, 320, 360)
_READ = ("image", "context", "question", "choices", "boxes", "instruction")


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
    explains = not set(tasks) <= set(model.traits.bare_tasks)
    reply = model.traits.reply_format.write(Target("ANSWER", "EXPLANATION" if explains else ""))
    caveat = "An explanation is what the model says, which need not be how it reached its answer."
    parts = [
        "# A model that explains its answers",
        _block(textwrap.fill(_verdict(notes, scores or {}), 100)),
        f'It replies to a question about a picture with "{reply}". '
        + (caveat if explains else "It was taught no reasons."),
        "## Base and data",
        _block(table(["", ""], list(_origin(model, notes)), labels=2).strip("\n")),
        "## Scores",
        *(list(_scores(notes, scores or {})) or ["These weights have not been scored."]),
        "## What to ask it",
        *(text for task in tasks for text in _asking(model, task)),
        *_decoding(model.traits),
        *_boxes(model),
        *(() if adapter else _commands(model.traits)),
        "## Using it",
        *_usage(model, tasks[0], _base(notes) if adapter else None),
    ]
    write_text(folder / CARD, "\n\n".join(parts) + "\n")


def _verdict(notes: Mapping[str, Any], scores: Mapping[str, Any]) -> str:
    """By the test rows if those were scored, which played no part in choosing the weights."""
    tested = (re.fullmatch(r"test/([^/]+)/guess", name) for name in scores)
    guesses = {match[1]: json.loads(scores[match[0]]) for match in tested if match}
    validated = validated_guesses(notes)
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
    points = any(f"{place}/unfiltered/pointing" in scores for place in scored)
    columns = _SCORED | {f"unfiltered/{name}": _OF_BOXES[name] for name in _OF_BOXES if points}
    rows = [
        [
            *place.split("/"),
            scores[f"{place}/protocol"],
            scores.get(f"{place}/decoding", "greedy"),
            _count(scores.get(f"{place}/rows")),
            *(
                figure(float(v) if (v := scores.get(f"{place}/{n}")) is not None else v)
                for n in columns
            ),
        ]
        for place in scored
    ]
    if rows:
        yield (
            "Lenient accuracy forgives case, punctuation and articles. Explanations are scored "
            "where the answer was right. A dash did not run, or had no such rows."
        )
        header = ["split", "task", "protocol", "decoding", "rows", *columns.values()]
        yield _block(table(header, rows, 4))
    for place in scored:
        if count := scores.get(f"{place}/pictures_in_train"):
            yield f"{_count(count)} of the pictures of `{place}` are also in train."
    if validation := notes.get("validation"):
        points = any("pointing" in found for found in validation["tasks"].values())
        columns = _VALIDATED | (_OF_BOXES if points else {})
        rows = [
            [task, f"{found['examples']:,}", *(figure(found.get(n)) for n in columns)]
            for task, found in validation["tasks"].items()
        ]
        yield "These weights' validation in training, in which every row is scored:"
        heading = f"protocol ofax, judged by {validation['criterion']}"
        yield _block(f"{heading}\n{table(['task', 'rows', *columns.values()], rows)}")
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


def sample_row(traits: Traits, task: str, usual: Usual | None = None) -> Example:
    """One of the model's own questions where it has any, with stand-ins for all that varies."""
    lesson = traits.lessons.get(task, Lesson(inputs=traits.inputs))
    usual = usual or (*lesson.questions, lesson.usual)[0]
    has_context = usual.has_context if usual.question else lesson.inputs.context
    return Example(
        "",
        task,
        usual.question or ("Someone is surfing." if task == "esnlive" else "What is this?"),
        (b"?",) * lesson.inputs.most_pictures,
        usual.choices or (_CHOICES if usual.has_choices or task == "vcr" else ()),
        typed=True,
        context="CONTEXT" if has_context else "",
        instruction=usual.instruction,
    )


def _asking(model: Backbone, task: str) -> Iterator[str]:
    def text(example: Example) -> str:
        return model.processor.question(get_task(task).prompt(example), (1, 1))

    lesson = model.traits.lessons.get(task, Lesson(inputs=model.traits.inputs))
    turn = f"The user's turn has {_pictures_taken(lesson.inputs)}"
    if lesson.questions:
        yield (
            f"For `{task}` it knows only these questions. ofax adds their choices, and marks any "
            "other question with `needs_review`."
        )
        yield _block("\n".join(each.question for each in lesson.questions))
        yield f"Without ofax, give it the whole prompt. {turn}, and then one of these texts:"
        yield from (_block(text(sample_row(model.traits, task, q))) for q in lesson.questions)
    else:
        example = dataclasses.replace(sample_row(model.traits, task), question="QUESTION")
        yield f"{turn}. For `{task}` this text follows, which must be kept to the letter:"
        yield _block(text(example))
        if isinstance(get_task(task), General) and not example.choices:
            yield from (
                "With choices:",
                _block(text(dataclasses.replace(example, choices=_CHOICES))),
            )
    if columns := [
        [field, ", ".join(lesson.column[field])] for field in _READ if field in lesson.column
    ]:
        yield "It reads these columns of a table, and takes its pictures in this order:"
        yield _block(table(["field", "columns"], columns, labels=2))


def _decoding(traits: Traits) -> Iterator[str]:
    how = Decoding.parse(traits.decoding).describe()
    limit = f"A reply has up to {traits.max_new_tokens:,} tokens."
    if how:
        yield f"{limit} ofax decodes with {how}, as in validation. Plain generation may differ."
    else:
        yield f"{limit} Decode greedily."


def _boxes(model: Backbone) -> Iterator[str]:
    if not model.traits.pointing_tasks:
        return
    form = model.processor.box_form
    scale = model.processor.box_scale(_SAMPLE_SIZE, 1)
    written = form.write({"PHRASE": [_SAMPLE_BOX]}, _SAMPLE_SIZE, scale)
    tasks = ", ".join(f"`{task}`" for task in model.traits.pointing_tasks)
    yield "## Its boxes"
    yield (
        f'In {tasks} the reason is followed by "{MARK}", and then boxes for phrases of the reason, '
        f'or "{NOTHING}". {form.scale_in_words} Boxes are of the first picture, turned upright as '
        "a viewer shows it. ofax takes them out of the text, and gives them in pixels."
    )
    width, height = _SAMPLE_SIZE
    right, bottom = scale
    yield (
        f"Without ofax, scale them yourself. In one picture of {width} x {height} pixels, a number "
        f"for the right edge would be {right:.5g}, and for the bottom edge {bottom:.5g}. So the "
        f"box with the corners {list(_SAMPLE_BOX)} in pixels is written:"
    )
    yield _block(model.traits.reply_format.write(Target("ANSWER", f"EXPLANATION{MARK} {written}")))


def _pictures_taken(inputs: Inputs) -> str:
    if inputs.fewest_pictures == inputs.most_pictures:
        return "the picture" if inputs.most_pictures == 1 else f"{inputs.most_pictures} pictures"
    return f"from {inputs.fewest_pictures} to {inputs.most_pictures} pictures"


def _usage(model: Backbone, task: str, base: Base | None) -> Iterator[str]:
    example = sample_row(model.traits, task)
    folder = 'folder = "."  # This one.\n\n'
    if base is None:
        files = picture_names(len(example.pictures))
        asked = f"{files[0] if len(files) == 1 else files!r}, {example.question!r}, task={task!r}"
        asked += f", choices={list(_CHOICES)}" if example.choices == _CHOICES else ""
        asked += ", context='CONTEXT'" if example.context else ""
        yield "With ofax, which builds the prompt:"
        yield _block(f"import ofax\n\n{folder}print(ofax.load(folder).ask({asked}).text)")
    if base and base.name.startswith(("./", "models:/")):
        yield "The base is on no hub. Get it from the adapter's maker, and put it where this says."
    if plain := model.plain_usage(get_task(task).prompt(example), base):
        imports, _, rest = plain.partition("\n\n")
        yield "With plain transformers and PEFT:" if base else "With plain transformers:"
        yield _block(f"{imports}\n\n{folder.strip()}\n{rest}")


def _commands(traits: Traits) -> Iterator[str]:
    lessons = traits.lessons.values()
    is_simple = traits.inputs.most_pictures == 1 and not traits.inputs.context
    takes_a_folder = is_simple and any(lesson.questions for lesson in lessons)
    source = "photos/" if takes_a_folder else "rows.csv"
    yield "In this folder, these commands answer many rows, and serve a page to ask on:"
    yield _block(f"ofax predict --model . --input {source} --out answers.csv\nofax serve --model .")
