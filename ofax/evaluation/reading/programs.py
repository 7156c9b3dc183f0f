"""The files of results that other programs write."""

from collections.abc import Sequence
from dataclasses import replace

from ofax.evaluation.predictions import any_text, parse_row, scores_field, unique
from ofax.evaluation.rows import Results, Row, make_row
from ofax.readers.rows import Fields
from ofax.records import Example, Prediction
from ofax.tasks.esnlive import LABELS
from ofax.tasks.vcr import CHOICES, choice_name

NO_ANSWERS = "The rows hold explanations, and no right answers."
ONLY_RIGHT = "The file holds only rows that were answered correctly."
OF_ANSWERS = ("accuracies", "filtered", "scaled")
_NOT_EXPLAINED = "The file holds no explanation after a wrong answer."


def read_bare(entries: Sequence[Fields]) -> Results:
    """Explanations and their references, without questions or answers."""
    rows = []
    for number, entry in enumerate(entries, 1):
        given = {name: value for name, value in entry.values.items() if value is not None}
        blank = {"id": number, "task": "explanations", "answer": "", "gold_answers": {}}
        rows.append(parse_row(Fields(blank | given, entry.origin)))
    return Results(unique(rows), dict.fromkeys(OF_ANSWERS, NO_ANSWERS))


def read_captions(entries: Sequence[Fields]) -> Results:
    """COCO-caption results, whose ids are questions'. `divide_captions` follows the data."""
    said = (Prediction(entry.id("image_id"), text=any_text(entry, "caption")) for entry in entries)
    pairs = zip(said, entries, strict=True)
    return Results(unique(Row(Example(s.id, "", ""), s, origin=e.origin) for s, e in pairs))


def divide_captions(results: Results) -> Results:
    """Each is "answer because explanation", or each is the explanation alone."""
    rows = results.rows
    answered = 2 * sum("because" in row.said.text.split()[:8] for row in rows) > len(rows)
    if answered:
        rows = [replace(row, said=row.rules.parse(row.id, row.said.text)) for row in rows]
    else:
        said = (Prediction(row.id, row.example.best_answer, row.said.text) for row in rows)
        rows = [replace(row, said=own) for row, own in zip(rows, said, strict=True)]
    withheld = {} if answered else dict.fromkeys(OF_ANSWERS, NO_ANSWERS)
    if results.absent and (not answered or all(row.credit for row in rows)):
        withheld = dict.fromkeys(("accuracies", "unfiltered", "scaled"), ONLY_RIGHT)
    return replace(results, rows=rows, withheld=withheld)


def read_evil(entries: Sequence[Fields]) -> Results:
    """e-ViL's gen_test.json, which spells a missing explanation "None"."""
    rows = []
    withheld = {}
    for entry in entries:
        explanation = any_text(entry, "generated_explanation")
        if explanation == "None":
            explanation = ""
            withheld = dict.fromkeys(("unfiltered", "scaled"), _NOT_EXPLAINED)
        index = entry.get("prediction")
        answer = choice_name(index) if type(index) is int else any_text(entry, "prediction")
        example = _evil_example(entry)
        row = make_row(example, Prediction(example.id, answer, explanation))
        rows.append(replace(row, origin=entry.origin))
    return Results(unique(rows), withheld)


def _evil_example(entry: Fields) -> Example:
    """Its right answer shows the task."""
    gold = entry.get("gt")
    if isinstance(gold, dict):
        task, answers = "vqax", scores_field(entry, "gt", 1)
    elif gold in LABELS.values():
        task, answers = "esnlive", {gold: 1.0}
    else:
        task, answers = "vcr", {choice_name(entry.index("gt", CHOICES)): 1.0}
    references = entry.texts("correct_explanations")
    return Example(entry.id("question_id"), task, "", answers=answers, explanations=references)
