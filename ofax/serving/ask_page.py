"""The page on which a person asks the served model. It offers what the model was trained on."""

from typing import Any

from ofax.models.lessons import Lesson
from ofax.models.options import MAX_BEAMS
from ofax.pages import render_page
from ofax.predict import Predictor
from ofax.records import MAX_PICTURES, Inputs
from ofax.tasks import TASKS

_ANY_ROW = Lesson(inputs=Inputs(1, MAX_PICTURES, context=True))
_UNTUNED = "ofax has not trained this model, so its answers may be of no use."


def ask_page(predictor: Predictor, name: str, max_image_mb: int, *, needs_key: bool) -> str:
    """Anyone may get the page, so all that a key must guard comes from `ask_form`."""
    return render_page(
        "ask",
        title=f"Ask {name}",
        decoding=predictor.decoding,
        max_beams=MAX_BEAMS,
        answer_leads=predictor.traits.reply_format.answer_leads,
        max_image_mb=max_image_mb,
        needs_key=needs_key,
    )


def ask_form(predictor: Predictor) -> dict[str, Any]:
    tasks = predictor.traits.trained_tasks or tuple(TASKS)
    return {"tasks": [_form_of(predictor, task) for task in tasks]}


def _form_of(predictor: Predictor, task: str) -> dict[str, Any]:
    traits = predictor.traits
    is_tuned = bool(traits.trained_tasks)
    lesson = traits.lesson_of(task) if is_tuned else _ANY_ROW
    inputs = lesson.inputs
    names = lesson.column.get("image", [])
    if len(names) < max(inputs.most_pictures, 2):
        names = [f"Picture {number}" for number in range(1, inputs.most_pictures + 1)]
    needs_boxes = not lesson.questions or any(each.has_boxes for each in lesson.questions)
    return {
        "name": task,
        "caution": traits.cautions.get(task) if is_tuned else _UNTUNED,
        "slots": ["Picture"] if inputs.most_pictures == 1 else names[: inputs.most_pictures],
        "needed": inputs.fewest_pictures,
        "context": inputs.context,
        "takes_choices": task not in ("vqax", "esnlive"),
        "takes_boxes": task not in ("vqax", "esnlive") and needs_boxes,
        "questions": [each.model_dump() for each in lesson.questions],
        "usual": lesson.usual.model_dump(),
    }
